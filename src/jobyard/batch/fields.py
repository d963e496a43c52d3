"""The names that an item's columns or keys can fill, found from the function's signature."""

import inspect
import re
from typing import Any, NamedTuple, get_origin

from jobyard.batch.function import qualified_name
from jobyard.model.callables import Function
from jobyard.model.errors import ConfigurationError, InvalidJob
from jobyard.model.signature import Signature
from jobyard.model.values.codec import Codecs
from jobyard.model.values.containers import Entries, Union
from jobyard.model.values.converters import Alias, Converter, Lenient
from jobyard.model.values.records import Record

_SEPARATORS = re.compile(r"[\s_-]+")


class Field(NamedTuple):
    """A parameter of the function, or a field of a parameter's class."""

    name: str
    key: str
    """Its name in the JSON, which a model may spell otherwise."""
    converter: Converter
    is_required: bool

    def is_named(self, heading: str) -> bool:
        return spelling(heading) in (spelling(self.name), spelling(self.key))


class Schema(NamedTuple):
    """The fields that an item fills: the function's parameters, or one parameter's fields."""

    fields: list[Field]
    others: Converter | None = None
    """The converter of each other column, if those are taken too, as by `**kwargs`."""
    parameter: str | None = None
    """The parameter that takes the whole record, if one does."""
    is_array: bool = False
    """Whether that parameter's JSON holds the fields by position."""
    beside: tuple[Field, ...] = ()
    """The function's other parameters, which are all optional."""

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """Make the call's arguments from the values of `fields` and `beside`."""
        if not self.parameter:
            return given
        others = {field.key: given.pop(field.key) for field in self.beside if field.key in given}
        record = _by_position(self.fields, given) if self.is_array else given
        return {self.parameter: record} | others


def spelling(name: str) -> str:
    """Normalise a name, so that case and the kind of separator make no difference."""
    return _SEPARATORS.sub("_", name.strip()).casefold()


def item_parameter(function: Function, signature: Signature, advice: str) -> Field:
    """Return the parameter that takes the item, which is the first if no other needs a value."""
    if field := _sole_parameter(signature):
        return field
    name = qualified_name(function)
    if not signature.required:
        raise ConfigurationError(f"{name} has no named parameter to take an item")
    raise ConfigurationError(f"{name} needs {', '.join(signature.required)}; {advice}")


def schemas_of(signature: Signature) -> list[Schema]:
    """Return the schema of the parameters, and then that of the item's parameter if it has one."""
    others = signature.converters[signature.double_star] if signature.double_star else None
    parameters = Schema(_parameters_of(signature), others)
    field = _sole_parameter(signature)
    members = members_of(field.converter) if field else []
    if field and len(members) == 1 and (record := _record_schema(members[0])):
        taken = {spelling(name) for one in record.fields for name in (one.name, one.key)}
        beside = tuple(one for one in parameters.fields[1:] if spelling(one.name) not in taken)
        return [parameters, record._replace(parameter=field.name, beside=beside)]
    return [parameters]


def members_of(converter: Converter) -> list[Converter]:
    """Return the converters of the types that a value may have, other than None."""
    if isinstance(converter, Union | Alias | Lenient):
        return [member for part in converter.parts for member in members_of(part)]
    return [] if converter.annotation is type(None) else [converter]


def _by_position(fields: list[Field], given: dict[str, Any]) -> list[Any]:
    for field in fields[: len(given)]:
        if field.key not in given:
            raise InvalidJob(
                f"it has no {field.name}, and only a tuple's last fields may be left out"
            )
    return [given[field.key] for field in fields[: len(given)]]


def _parameters_of(signature: Signature) -> list[Field]:
    return [
        Field(name, name, signature.converters[name], name in signature.required)
        for name, one in signature.parameters.items()
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]


def _sole_parameter(signature: Signature) -> Field | None:
    fields = _parameters_of(signature)
    if not fields or fields[0].name != next(iter(signature.parameters)):
        return None
    return None if any(field.is_required for field in fields[1:]) else fields[0]


def _record_schema(converter: Converter) -> Schema | None:
    kind = get_origin(converter.annotation) or converter.annotation
    if isinstance(converter, Entries):
        return Schema([], others=converter.parts[1])
    if isinstance(converter, Record):
        required = _required_of(kind)
        fields = [
            Field(one.name, one.key, part, (one.parameter or one.name) in required)
            for one, part in zip(converter.fields, converter.parts, strict=True)
        ]
        if issubclass(kind, dict):  # `--column` takes them in the order in which they are declared.
            fields.sort(key=lambda field: list(kind.__annotations__).index(field.name))
        return Schema(fields, is_array=converter.is_array)
    if converter.keys is not None:  # It is a pydantic model.
        return _model_schema(kind)
    return None


def _required_of(kind: Any) -> set[str]:
    if issubclass(kind, dict):
        return set(kind.__required_keys__)
    return {
        one.name for one in inspect.signature(kind).parameters.values() if one.default is one.empty
    }


def _model_schema(model: Any) -> Schema:
    codecs, fields = Codecs(), []
    for name, one in model.model_fields.items():
        converter = codecs.converter(Any if _reads_text(model, name) else one.annotation)
        fields.append(Field(name, _key_of(name, one), converter, one.is_required()))
    return Schema(fields, codecs.untyped if model.model_config.get("extra") == "allow" else None)


def _reads_text(model: Any, name: str) -> bool:
    """Whether the field has a validator that is meant to see the cell as it was written."""
    validators = [one.info for one in model.__pydantic_decorators__.field_validators.values()]
    marks = {type(one).__name__ for one in model.model_fields[name].metadata}
    return bool(marks & {"BeforeValidator", "PlainValidator", "WrapValidator"}) or any(
        one.mode != "after" and name in one.fields for one in validators
    )


def _key_of(name: str, model_field: Any) -> str:
    alias = model_field.validation_alias
    choices = getattr(alias, "choices", [alias])
    return next((choice for choice in choices if isinstance(choice, str)), name)
