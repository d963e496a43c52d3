"""A task's parameters in the enqueue form, read from their JSON Schema."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import json

from jobyard.model.definition import Definition
from jobyard.model.errors import InvalidJob
from jobyard.server.operations.about import schema_of

Schema = dict[str, Any]

_DEEPEST = 3
"""The depth is bounded, since a type may hold itself."""
_BLANKS = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": [], "object": {}}


class Field(NamedTuple):
    path: str
    kind: str
    is_required: bool
    default: str | None


class _Digits(str):
    """A number with a fraction or an exponent, as it was typed."""


class Parameters:
    def __init__(self, task: Definition) -> None:
        self._schema = schema_of(task)
        self._annotations = {
            name: one.annotation for name, one in task.signature.parameters.items()
        }

    def fields(self) -> list[Field]:
        """Each parameter, followed by the fields of its class."""
        fields = list(self._fields(self._schema, "", _DEEPEST))
        # To a schema even a datetime is a string, so there the annotation says more.
        return [
            one._replace(kind=_name_of(self._annotations[one.path]))
            if one.path in self._annotations and "string" in one.kind
            else one
            for one in fields
        ]

    def blank(self) -> str:
        """JSON to fill in, with all that is required."""
        return json.format(json.encode(self._blank(self._schema, _DEEPEST + 1)).decode(), indent=2)

    def read(self, text: str) -> dict[str, Any]:
        """Decode what was typed. A number for a `Decimal` keeps its digits."""
        try:
            typed = json.Decoder(dict[str, Any], float_hook=_Digits).decode(text.strip() or "{}")
            return dict(self._exact(typed, [self._schema]))
        except InvalidJob:
            raise
        except (ValueError, RecursionError) as error:
            raise InvalidJob(f"the arguments must be a JSON object: {error}") from None

    def _choices(self, schema: Any) -> list[Schema]:
        """The members of a union, or the one type, with references followed."""
        if not isinstance(schema, dict):
            return []
        if "$ref" in schema:
            schema = self._schema.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
        members = schema.get("anyOf") or schema.get("oneOf")
        return [one for member in members for one in self._choices(member)] if members else [schema]

    def _fields(self, record: Schema, prefix: str, depth: int) -> Iterator[Field]:
        for name, schema in record.get("properties", {}).items():
            default = json.encode(schema["default"]).decode() if "default" in schema else None
            is_required = name in record.get("required", ())
            yield Field(prefix + name, self._kind(schema, _DEEPEST), is_required, default)
            for one in self._choices(schema) if depth > 1 else ():
                yield from self._fields(one, f"{prefix}{name}.", depth - 1)
                for item in self._choices(one.get("items")):
                    yield from self._fields(item, f"{prefix}{name}[].", depth - 1)

    def _kind(self, schema: Any, depth: int) -> str:
        words = []
        for one in self._choices(schema) if depth else ():
            if "enum" in one or "const" in one:
                words += [json.encode(v).decode() for v in one.get("enum") or [one.get("const")]]
            elif one.get("items"):
                words.append(f"list of {self._kind(one['items'], depth - 1)}")
            elif "properties" in one:
                words.append(one.get("title", "object"))
            else:
                words.append(str(one.get("format") or one.get("type") or "anything"))
        return " | ".join(words) or "anything"

    def _blank(self, schema: Any, depth: int) -> object:
        for one in self._choices(schema) if depth else ():
            if "enum" in one or "const" in one:
                return (one.get("enum") or [one.get("const")])[0]
            if "properties" in one:
                required = [name for name in one["properties"] if name in one.get("required", ())]
                return {name: self._blank(one["properties"][name], depth - 1) for name in required}
            return "0.00" if one.get("format") == "decimal" else _BLANKS.get(str(one.get("type")))
        return None

    def _exact(self, value: Any, schemas: list[Any]) -> Any:
        choices = [one for schema in schemas for one in self._choices(schema)]
        if isinstance(value, dict):
            return {
                key: self._exact(item, [_of_key(one, key) for one in choices])
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [
                self._exact(item, [_of_index(one, index) for one in choices])
                for index, item in enumerate(value)
            ]
        return _number(value, choices) if isinstance(value, _Digits) else value


def _name_of(kind: object) -> str:
    return kind.__name__ if isinstance(kind, type) else re.sub(r"\b[A-Za-z_]\w*\.", "", str(kind))


def _of_key(schema: Schema, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def _of_index(schema: Schema, index: int) -> Any:
    fixed = schema.get("prefixItems", ())
    return fixed[index] if index < len(fixed) else schema.get("items")


def _number(digits: _Digits, choices: list[Schema]) -> str | float:
    if any(one.get("format") == "decimal" for one in choices):
        return str(digits)
    number, types = float(digits), [one.get("type") for one in choices]
    # This is how pydantic describes a `Decimal`, but also `float | str`.
    if "number" in types and "string" in types and repr(number) != digits:
        raise InvalidJob(
            f'{digits:.50} would become {number}; to keep it exact, put it in "quotes"'
        )
    return number
