"""The converter of dataclasses, attrs classes, msgspec structs, typed dicts and named tuples."""

import re
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from msgspec import UNSET, Struct, json

from jobyard.model.values.containers import array_of, at, decode_array, decode_object, object_of
from jobyard.model.values.converters import (
    AS_ANNOTATED,
    Converter,
    Refusal,
    changed,
    is_equal,
    mismatch,
    refusal_of,
)


class RecordField(NamedTuple):
    name: str
    key: str
    """Its name in the JSON."""
    parameter: str | None
    """Its name in the constructor, if that takes it."""


def is_record(kind: type) -> bool:
    markers = ("__dataclass_fields__", "__attrs_attrs__", "__struct_fields__", "__required_keys__")
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or any(hasattr(kind, marker) for marker in markers)


def fields_of(kind: Any) -> list[RecordField]:
    if hasattr(kind, "__dataclass_fields__"):
        import dataclasses  # It is slow to import, but whoever made the class has done so.

        return [RecordField(f.name, f.name, None) for f in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [
            RecordField(f.name, f.name, f.alias if f.init else None) for f in kind.__attrs_attrs__
        ]
    if issubclass(kind, Struct):
        names = kind.__struct_fields__
        return list(map(RecordField, names, kind.__struct_encode_fields__, names))
    if issubclass(kind, dict):
        names = sorted(kind.__required_keys__ | kind.__optional_keys__)
    else:
        names = kind._fields
    return list(map(RecordField, names, names, names))


def compares_every_field(kind: Any) -> bool:
    """Whether `==` sees all fields. Only a generated `__eq__`, which has no file, surely does."""
    code = getattr(kind.__eq__, "__code__", None)
    declared = [
        *getattr(kind, "__dataclass_fields__", {}).values(),
        *getattr(kind, "__attrs_attrs__", ()),
    ]
    is_compared = (getattr(one, "compare", getattr(one, "eq", True)) for one in declared)
    return all(is_compared) and (code is None or code.co_filename.startswith("<"))


def subclass_refusal(value: Any, kind: type, lost: list[str]) -> Refusal:
    without = f", without {', '.join(lost)}" if lost else ""
    reason = f"the {type(value).__name__} would come back as {kind.__name__}{without}"
    return Refusal(reason, "annotate its own class, or a union of the classes")


class Record(Converter):
    """A class with fields. Their converters are set later in `parts`, as it may hold itself."""

    def __init__(self, annotation: Any, kind: Any) -> None:
        super().__init__(annotation)
        self.fields = fields_of(kind)
        self.trusts_equality = compares_every_field(kind)
        self._kind = kind
        self._may_convert = hasattr(kind, "__post_init__") or hasattr(kind, "__attrs_attrs__")
        self._is_dict = issubclass(kind, dict)
        config = getattr(kind, "__struct_config__", None)
        self.is_array = issubclass(kind, tuple) or bool(config and config.array_like)
        self._tag = {config.tag_field: config.tag} if config and config.tag is not None else {}
        self.keys = frozenset([*self._tag, *(field.key for field in self.fields)])

    def unwritten_keys(self) -> Iterable[str]:
        config = getattr(self._kind, "__struct_config__", None)
        return self.names() if config and config.omit_defaults else ()

    def _dump(self, value: Any) -> bytes:
        given = self._values_of(value)
        stored = {
            field: at(f".{field.name}", part.dump, given[field.name])
            for field, part in zip(self.fields, self.parts, strict=True)
            if given.get(field.name, UNSET) is not UNSET
        }
        entries = [(key, json.encode(tag)) for key, tag in self._tag.items()]
        entries += [(field.key, data) for field, data in stored.items()]
        data = array_of(data for _, data in entries) if self.is_array else object_of(entries)
        self._check_required(given.keys())
        if self._may_convert:
            self._check_built(given, stored)
        return data

    def _check_built(self, given: Mapping[str, Any], stored: Mapping[RecordField, bytes]) -> None:
        parts = dict(zip(self.fields, self.parts, strict=True))
        loaded = {field: parts[field].load(data) for field, data in stored.items()}
        try:
            back = self._values_of(self._build(loaded))
        except Exception as error:
            raise refusal_of(error) from error
        for field, part in parts.items():
            before, after = given.get(field.name, UNSET), back.get(field.name, UNSET)
            # Writing a record again would double the work at each level.
            has_records = any(isinstance(one, Record) for one in part.reachable())
            if (has_records and after is loaded.get(field)) or is_equal(before, after):
                continue
            if stored.get(field) != at(f".{field.name}", part.dump, after):
                fix = f"have {self._kind.__name__} leave a value alone that it has converted"
                raise changed(before, after, fix).under(f".{field.name}")

    def _check_required(self, names: Set[str]) -> None:
        for name in getattr(self._kind, "__required_keys__", set()) - names:
            raise Refusal(f"Object missing required field `{name}`", AS_ANNOTATED)

    def _values_of(self, value: Any) -> Mapping[str, Any]:
        names = [field.name for field in self.fields]
        if self._is_dict and isinstance(value, dict):
            for extra in value.keys() - names:
                reason = f"{self._kind.__name__} has no such key"
                raise Refusal(reason, AS_ANNOTATED, f"[{extra!r:.60}]")
            return value
        if type(value) is self._kind:
            return {name: getattr(value, name, UNSET) for name in names}
        if not self._is_dict and isinstance(value, self._kind):
            lost = [field.name for field in fields_of(type(value)) if field.name not in names]
            raise subclass_refusal(value, self._kind, lost)
        if isinstance(value, dict):
            raise Refusal(f"the dict would come back as {self._kind.__name__}", AS_ANNOTATED)
        raise mismatch(self._kind.__name__, value)

    def _load(self, data: bytes) -> Any:
        if self.is_array:
            keys = [*self._tag, *(field.key for field in self.fields)]
            stored = dict(zip(keys, decode_array(data), strict=False))
        else:
            stored = decode_object(data)
        if any(key in stored and json.decode(stored[key]) != tag for key, tag in self._tag.items()):
            raise Refusal(f"its tag is not that of {self._kind.__name__}")
        values = {
            field: at(f".{field.name}", part.load, bytes(stored[field.key]))
            for field, part in zip(self.fields, self.parts, strict=True)
            if field.key in stored
        }
        self._check_required(stored.keys())
        return self._build(values)

    def _build(self, values: Mapping[RecordField, Any]) -> Any:
        if hasattr(self._kind, "__dataclass_fields__"):
            return _dataclass_of(self._kind, {field.name: values[field] for field in values})
        made = self._kind(**{f.parameter: value for f, value in values.items() if f.parameter})
        for field, value in values.items():
            if field.parameter is None:
                object.__setattr__(made, field.name, value)  # It may be frozen.
        return made


def _dataclass_of(kind: Any, values: Mapping[str, Any]) -> Any:
    """Make a dataclass as msgspec does, without `__init__`, whose arguments may be any others."""
    from dataclasses import MISSING, fields

    made = object.__new__(kind)
    for field in fields(kind):
        if field.name in values:
            value = values[field.name]
        elif field.default is not MISSING:
            value = field.default
        elif field.default_factory is not MISSING:
            value = field.default_factory()
        else:
            raise Refusal(f"Object missing required field `{field.name}`", AS_ANNOTATED)
        object.__setattr__(made, field.name, value)
    if hasattr(made, "__post_init__"):
        made.__post_init__()
    return made


def has_init_vars(kind: type) -> bool:
    """Whether a dataclass has an `InitVar`, which is not kept, so that it cannot be made again."""
    declared = getattr(kind, "__dataclass_fields__", {}).values()
    return any(re.search(r"\bInitVar\b", str(field.type)) for field in declared)
