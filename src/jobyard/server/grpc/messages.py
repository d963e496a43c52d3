"""Conversion between protobuf messages and the operations' types, whose fields share names."""

import sys
from datetime import datetime
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from msgspec import UNSET, Raw, json

from jobyard.model.errors import InvalidJob, JobyardError
from jobyard.model.requests import decode
from jobyard.model.specs import MAX_JOBS, MAX_MEMBERS
from jobyard.server.valet.views import Status

_JSON = "_json"
_DEEPEST = 1000
_READABLE_DEPTH = 32
"""Most protobuf parsers stop at 100 messages, and each level of an object takes three."""
_LARGEST_INT32 = 2**31 - 1


class Unrepresentable(JobyardError):
    """A stored value does not fit the message that should carry it."""


def fields_of(message: Any) -> dict[str, Any]:
    """The message as it would be in JSON."""
    fields = {}
    for field in message.DESCRIPTOR.fields:
        name, value = field.name, getattr(message, field.name)
        if field.has_presence and not message.HasField(name):
            continue
        if name.endswith(_JSON):
            if value:
                fields[name.removesuffix(_JSON)] = _parsed(name, value)
        elif _is_map(field):
            fields[name] = dict(value)
        elif field.is_repeated:
            if len(value) > MAX_JOBS:
                raise InvalidJob(f"{name}: one request holds at most {MAX_MEMBERS:,}")
            fields[name] = [_json_value(field, item) for item in value]
        else:
            fields[name] = _json_value(field, value)
    return fields | dict.fromkeys(fields.pop("unlimited", ()))


def _parsed(name: str, text: str) -> Any:
    try:
        return decode(text, object)
    except InvalidJob as error:
        raise InvalidJob(f"{name}: {error}") from None


def _json_value(field: Any, value: Any) -> Any:
    match field.message_type and field.message_type.full_name:
        case None:
            return value
        case "google.protobuf.Struct":
            try:
                return _with_ints(json_format.MessageToDict(value))
            except (ValueError, json_format.Error) as error:
                raise InvalidJob(f"{field.name}: {error}") from None
        case "jobyard.v1.Flow":
            return fields_of(value)["jobs"]
    return fields_of(value)


def _with_ints(value: Any) -> Any:
    """Turn a Struct's whole doubles into ints, which suit both `int` and `float` parameters."""
    match value:
        case dict():
            return {name: _with_ints(inner) for name, inner in value.items()}
        case list():
            return [_with_ints(inner) for inner in value]
        case float() if value.is_integer() and abs(value) < 2**63:
            return int(value)
    return value


def fill(message: Any, source: object, *, is_listed: bool = False) -> None:
    """Set each field of the message. One that the source lacks raises `AttributeError`."""
    for field in message.DESCRIPTOR.fields:
        name = field.name
        value = getattr(source, name.removesuffix(_JSON))
        if value is None or value is UNSET:
            continue
        if name.endswith(_JSON):
            setattr(message, name, json.encode(value).decode())
        elif _is_map(field):
            getattr(message, name).update(value)
        elif field.message_type is None and field.is_repeated:
            getattr(message, name).extend(value)
        elif field.message_type is None:
            setattr(message, name, _scalar(field, value))
        elif field.is_repeated:
            for item in value:
                if isinstance(item, dict):  # It names the few fields that it sets.
                    getattr(message, name).add(**item)
                else:
                    fill(getattr(message, name).add(), item, is_listed=True)
        elif isinstance(value, Raw):
            _fill_json(getattr(message, name), name, json.decode(value), is_listed)
        elif isinstance(value, datetime):
            getattr(message, name).FromDatetime(value)
        else:
            getattr(message, name).SetInParent()
            fill(getattr(message, name), value)


def _fill_json(part: Any, name: str, value: Any, is_listed: bool) -> None:
    """Set a JSON value. In a list, one that clients cannot parse is left out, or all would fail."""
    if _fits(value, _READABLE_DEPTH if is_listed else _DEEPEST):
        part.SetInParent()
        json_format.ParseDict(value, part, max_recursion_depth=_DEEPEST)
    elif not is_listed:
        fix = "use jobyard.v1 or HTTP"
        raise Unrepresentable(f"{name} holds a number too large for a double; {fix}")


def _fits(value: Any, depth: int) -> bool:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_fits(one, depth - 1) for one in inner)
    return not isinstance(value, int) or abs(value) <= sys.float_info.max


def _scalar(field: Any, value: Any) -> Any:
    if isinstance(value, Status):
        return list(Status).index(value) + 1
    return min(value, _LARGEST_INT32) if field.type == FieldDescriptor.TYPE_INT32 else value


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)
