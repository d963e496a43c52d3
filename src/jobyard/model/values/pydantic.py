"""The converter of pydantic's models and types. It is imported only for an annotation of theirs."""

from collections import deque
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, get_args

from msgspec import DecodeError, Raw, json
from pydantic import VERSION, BaseModel, RootModel, TypeAdapter, ValidationError

from jobyard.model.values import text
from jobyard.model.values.converters import (
    AS_ANNOTATED,
    Alias,
    Converter,
    Refusal,
    changed,
    choice_names,
    is_equal,
    key_step,
    refusal_of,
    unstorable,
)
from jobyard.model.values.records import (
    compares_every_field,
    fields_of,
    is_record,
    subclass_refusal,
)
from jobyard.model.values.text import JSON_SCALARS, NOT_FINITE
from jobyard.model.values.zones import in_zone, zone_of

_EMPTY = (list, dict, set, tuple, frozenset)
_READS_BY_NAME = tuple(map(int, VERSION.split(".")[:2])) >= (2, 11)

Details = str | dict[str, Any]
"""What a value's JSON leaves out. For a datetime, its zone's name. For any other, the details of
its fields by name or of its items by key or position, and under "" a model's unset fields."""


class Pydantic(Converter):
    """A type of pydantic's. Every field is stored, since a default may differ at the worker."""

    is_native = False

    def __init__(self, annotation: Any) -> None:
        super().__init__(annotation)
        self.adapter = TypeAdapter[Any](annotation)
        is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        if is_model and not issubclass(annotation, RootModel):
            fields = annotation.model_fields
            self.keys = frozenset([*fields, *(one.alias for one in fields.values() if one.alias)])

    @cached_property
    def _schemas(self) -> list[dict[str, Any]]:
        return list(_parts_of(self.adapter.core_schema))

    def _fields(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for schema in self._schemas:
            if isinstance(fields := schema.get("fields"), dict):
                yield from fields.items()
            elif schema["type"] == "dataclass-field":
                yield schema["name"], schema

    def names(self) -> Iterator[str]:
        yield from (name for name, _ in self._fields())
        for schema in self._schemas:
            yield from choice_names(schema.get("members") or schema.get("expected") or ())

    def unwritten_keys(self) -> Iterator[str]:
        for name, field in self._fields():
            if alias := field.get("validation_alias"):
                keys = [name, alias]
                for key in keys:  # An alias may be a path, or a list of paths.
                    keys += key if isinstance(key, list) else ()
                yield from (key for key in keys if isinstance(key, str))

    @cached_property
    def _compares_fields(self) -> bool:
        kinds = [schema["cls"] for schema in self._schemas if isinstance(schema.get("cls"), type)]
        return all(
            kind.__eq__ is BaseModel.__eq__ or not _has_fields(kind) or compares_every_field(kind)
            for kind in kinds
        )

    @cached_property
    def _writes_constants(self) -> bool:
        """Whether a model is set to write a bare NaN or Infinity, which is not valid JSON."""
        configs = (schema.get("config") or {} for schema in self._schemas)
        return any(config.get("ser_json_inf_nan") == "constants" for config in configs)

    def dump(self, value: Any) -> bytes:
        try:
            return self._dump_form(value, exclude_unset=False)
        except Refusal:
            # A default is not validated, so it may fit only while it is left out.
            if any(schema.get("default_factory", list) not in _EMPTY for schema in self._schemas):
                raise
            return self._dump_form(value, exclude_unset=True)

    def _dump_form(self, value: Any, exclude_unset: bool) -> bytes:
        data = self._written(value, True, exclude_unset)
        try:
            self._check(value, data, by_name=False)
        except Refusal:
            if all(
                s.get("serialization_alias") == s.get("validation_alias") for s in self._schemas
            ):
                raise
            named = self._written(value, False, exclude_unset)
            self._check(value, named, by_name=True)
            data = text.marked("named", Raw(named), data)
        return text.marked("model", details, data) if (details := _details_of(value)) else data

    def _written(self, value: Any, by_alias: bool, exclude_unset: bool) -> bytes:
        try:
            data: bytes = self.adapter.serializer.to_json(
                value,
                by_alias=by_alias,
                exclude_unset=exclude_unset,
                round_trip=True,
                warnings=False,
            )
        except Exception as error:
            raise _unserializable(value, error) from error
        if self._writes_constants:
            try:
                json.decode(data, type=Raw)
            except DecodeError:
                raise Refusal(NOT_FINITE, "set ser_json_inf_nan to 'strings'") from None
        if text.has_mark(data):
            raise Refusal(f"the key {text.MARK_KEY!r} is Jobyard's own", "use another")
        return data

    def _check(self, value: Any, data: bytes, by_name: bool) -> None:
        back = self._validated(data, by_name)
        try:
            if self._compares_fields and (value == back) is True:
                return
        except ValueError:
            pass  # The value holds an array.
        _compare(value, back)

    def _validated(self, data: bytes, by_name: bool) -> Any:
        if by_name and not _READS_BY_NAME:
            reason = f"pydantic {VERSION} cannot read a field that it writes under another alias"
            raise Refusal(reason, "upgrade it to 2.11, or give the field one alias for both")
        try:
            if by_name:
                return self.adapter.validator.validate_json(data, by_alias=False, by_name=True)
            return self.adapter.validator.validate_json(data)
        except Exception as error:
            raise _refusal_of(error) from None

    def _load(self, data: bytes) -> Any:
        return self._validated(text.plain_json(data.decode()).encode(), by_name=False)

    def _load_marked(self, kind: str, detail: Any, data: bytes) -> Any:
        if kind == "named":
            return self._validated(json.encode(detail), by_name=True)
        value = self.load(data)
        return _with_details(value, detail) if kind in ("model", "zone") else value


class Constrained(Alias):
    """An ordinary type with pydantic's constraints. They check a value, and do not convert it."""

    is_native = False

    def __init__(self, annotation: Any, inner: Converter) -> None:
        super().__init__(inner.annotation, get_args(annotation)[1:])
        self.parts = [inner]
        self._adapter = TypeAdapter[Any](annotation)

    def _load_marked(self, kind: str, detail: Any, data: bytes) -> Any:
        return self._checked(super()._load_marked(kind, detail, data))

    def _checked(self, value: Any) -> Any:
        try:
            self._adapter.validate_python(value)
        except Exception as error:
            raise _refusal_of(error) from None
        return value


def _refusal_of(error: Exception) -> Refusal:
    if not isinstance(error, ValidationError):
        return refusal_of(error)
    first = error.errors()[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    return Refusal(first["msg"], AS_ANNOTATED, path)


def _parts_of(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        if isinstance(schema.get("type"), str):
            yield schema
            schema = {key: schema[key] for key in schema.keys() - {"default", "metadata"}}
        schema = list(schema.values())
    for part in schema if isinstance(schema, list | tuple) else ():
        yield from _parts_of(part)


def _has_fields(kind: type) -> bool:
    return issubclass(kind, BaseModel) or (is_record(kind) and not issubclass(kind, dict))


def _attributes(value: Any) -> dict[str, Any]:
    if not isinstance(value, BaseModel):
        return {field.name: getattr(value, field.name, None) for field in fields_of(type(value))}
    fields = {name: value.__dict__.get(name) for name in type(value).model_fields}
    return fields | (value.model_extra or {}) | (value.__pydantic_private__ or {})


def _steps(value: Any) -> dict[str, Any]:
    """Return what a value holds, by the step of the path that leads to each part."""
    if _has_fields(type(value)):
        return {f".{name}": inner for name, inner in _attributes(value).items()}
    if isinstance(value, list | tuple):
        return {f"[{index}]": item for index, item in enumerate(value)}
    return {key_step(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def _compare(given: Any, back: Any) -> None:
    """Raise for the first part that differs."""
    if _has_fields(type(given)) and _has_fields(type(back)):
        if _origin(given) is not _origin(back):
            lost = [name for name in _attributes(given) if name not in _attributes(back)]
            raise subclass_refusal(given, type(back), lost)
        before, after = _attributes(given), _attributes(back)
        pairs = [(f".{name}", before.get(name), after.get(name)) for name in before | after]
    elif isinstance(given, dict) and isinstance(back, dict) and given.keys() == back.keys():
        pairs = [(key_step(key), given[key], back[key]) for key in given]
    elif type(given) in (list, tuple) and type(given) is type(back) and len(given) == len(back):
        pairs = [(f"[{index}]", item, back[index]) for index, item in enumerate(given)]
    elif is_equal(given, back) or is_equal(text.plain_scalar(given), back):
        return
    elif hasattr(given, "get_secret_value"):
        reason = f"a {type(given).__name__} is written as asterisks"
        raise Refusal(reason, "have the task look the secret up, or use a plain str")
    elif type(given) is type(back):
        raise changed(given, back, "have its serializers and validators undo each other")
    else:
        raise changed(given, back)
    for step, one, other in pairs:
        try:
            _compare(one, other)
        except Refusal as refusal:
            if step.startswith("._") and not refusal.path:
                refusal.fix = "pydantic stores no private attribute, so use a field or a property"
            elif getattr(getattr(type(given), "model_fields", {}).get(step[1:]), "exclude", False):
                refusal.fix = "pydantic stores no field with exclude=True, so pass it separately"
            refusal.under(step)
            raise


def _origin(model: Any) -> type:
    """Return a model's class without type arguments, so that `Page[Item]` equals `Page`."""
    return getattr(model, "__pydantic_generic_metadata__", {}).get("origin") or type(model)


def _unserializable(value: Any, error: Exception) -> Refusal:
    """Find the part that pydantic cannot write, since its error names only the type."""
    pending = [("", value)]
    for path, part in pending:
        if repr(type(part)) in str(error):
            return unstorable(part).under(path)
        if len(pending) < text.MAX_PAYLOAD // 100:  # It may hold itself.
            pending += [(path + step, inner) for step, inner in _steps(part).items()]
    return Refusal(str(error).partition("\n")[0], AS_ANNOTATED)


def _details_of(value: Any) -> Details | None:
    if isinstance(value, datetime):
        return zone_of(value)
    details: dict[str, Any] = {}
    given = getattr(value, "__pydantic_fields_set__", None)
    parts = _parts_by_key(value) if given is None else value.__dict__
    if given is not None and (unset := parts.keys() - given):
        details[""] = sorted(unset)
    for key in parts if given is None else _fields_with_details(value.__class__):
        if type(part := parts.get(key)) not in JSON_SCALARS and (below := _details_of(part)):
            details[key] = below
    return details


@lru_cache(maxsize=1000)
def _fields_with_details(kind: Any) -> list[str]:
    """List the fields that can hold details, so that a long list of numbers is not searched."""
    return [name for name, field in kind.model_fields.items() if not _is_flat(field.annotation)]


def _is_flat(annotation: Any) -> bool:
    if arguments := get_args(annotation):
        return all(map(_is_flat, arguments))
    return any(annotation is one for one in JSON_SCALARS)


def _with_details(value: Any, details: Details) -> Any:
    """Restore the details of a value. It has just been loaded, so it is changed in place."""
    if isinstance(details, str):
        return in_zone(value, details) if isinstance(value, datetime) else value
    if isinstance(value, BaseModel):
        value.__pydantic_fields_set__.difference_update(details.get("", ()))
    parts = value.__dict__ if isinstance(value, BaseModel) else _parts_by_key(value)
    for key in details.keys() & parts.keys():
        parts[key] = _with_details(parts[key], details[key])
    if isinstance(value, dict) and len(parts) == len(value):
        value.update(zip(list(value), parts.values(), strict=True))
    elif type(value) in (list, tuple, deque):
        return type(value)(parts.values())
    elif hasattr(value, "_make"):  # It is a named tuple.
        return value._make(parts.values())
    elif hasattr(value, "__dataclass_fields__"):
        for name, part in parts.items():
            object.__setattr__(value, name, part)
    return value


def _parts_by_key(value: Any) -> dict[str, Any]:
    if hasattr(value, "__dataclass_fields__"):
        return _attributes(value)
    if isinstance(value, dict):  # Positions would not do, since pydantic reorders a typed dict.
        return {str(getattr(key, "value", key)): item for key, item in value.items()}
    is_ordered = isinstance(value, list | tuple | deque)
    return {str(position): item for position, item in enumerate(value)} if is_ordered else {}
