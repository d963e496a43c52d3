"""Python values to JSON text and back, guided by annotations."""

import math
import os
from collections.abc import Mapping
from datetime import datetime
from enum import Enum
from typing import Any

import msgspec
from msgspec import inspect as types
from msgspec import json

from jobyard.model.errors import InvalidJob

MAX_PAYLOAD = 4 * 2**20
MAX_DEPTH = 100

CODEC_ERRORS = (msgspec.MsgspecError, TypeError, ValueError, OverflowError, RecursionError)


def _to_builtin(value: Any) -> Any:
    if hasattr(type(value), "model_validate_json"):  # pydantic, without importing it
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")


def _from_builtin(annotation: Any, value: Any) -> Any:
    if hasattr(annotation, "model_validate_json"):
        return annotation.model_validate_json(json.encode(value))
    if isinstance(annotation, type) and hasattr(annotation, "__fspath__"):
        return annotation(value)
    if annotation is object:
        return value
    raise TypeError(f"a {getattr(annotation, '__name__', annotation)} cannot be read from JSON")


_encode = json.Encoder(enc_hook=_to_builtin).encode


def decoder(annotation: Any) -> json.Decoder[Any]:
    return json.Decoder(annotation, dec_hook=_from_builtin)


def encode(value: Any, what: str) -> str:
    """JSON text within the limits on size and depth."""
    try:
        data = _encode(value)
        if len(data) > 2 * MAX_DEPTH:
            _check_limits(data, what)
    except RecursionError:
        raise _too_deep(what) from None
    except InvalidJob:
        raise
    except CODEC_ERRORS as error:
        raise InvalidJob(f"{what}: {error}") from None
    return data.decode()


def _check_limits(data: bytes, what: str) -> None:
    if len(data) > MAX_PAYLOAD:
        raise InvalidJob(f"{what}: {len(data):,} bytes of JSON is over the limit of 4 MiB")
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    level = [json.decode(data)]
    # The outermost object only names the arguments, so it is not counted.
    for _ in range(MAX_DEPTH + 1):
        level = [inner for outer in level for inner in _items(outer) if type(inner) in (list, dict)]
    if level:
        raise _too_deep(what)


def _too_deep(what: str) -> InvalidJob:
    return InvalidJob(f"{what}: nested more than {MAX_DEPTH} levels deep")


def _items(value: Any) -> Any:
    return value.values() if type(value) is dict else value if type(value) is list else ()


def check_finite(value: Any, text: str, what: str) -> None:
    """JSON writes NaN and infinity as null."""
    level = [msgspec.to_builtins(value, enc_hook=_to_builtin)] if "null" in text else []
    while level:
        if any(type(item) is float and not math.isfinite(item) for item in level):
            raise InvalidJob(f"{what}: NaN and infinity cannot be stored as JSON")
        level = [
            inner for outer in level for inner in (outer if type(outer) is tuple else _items(outer))
        ]


def is_loose(annotation: Any) -> bool:
    """Whether the annotation leaves the type of some part of a value open."""
    pending: list[Any] = [types.type_info(annotation)]
    seen = set()
    while pending:
        node = pending.pop()
        if isinstance(node, types.AnyType) or getattr(node, "cls", None) is object:
            return True
        if isinstance(node, tuple):
            pending += node
        elif isinstance(node, types.Type | types.Field) and id(node) not in seen:
            seen.add(id(node))
            pending += [getattr(node, name) for name in node.__struct_fields__]
    return False


def same(given: Any, back: Any, loose: bool) -> bool:
    """Whether a value came back unchanged. An annotation may turn a tuple into a list."""
    if isinstance(given, Mapping) and isinstance(back, dict):
        return given.keys() == back.keys() and all(same(given[k], back[k], loose) for k in back)
    if isinstance(given, list | tuple) and isinstance(back, list | tuple):
        if len(given) != len(back) or (loose and type(given) is not type(back)):
            return False
        return all(same(one, other, loose) for one, other in zip(given, back, strict=True))
    if type(given) is not type(back):
        return not isinstance(given, Enum) and bool(given == back)
    if isinstance(given, datetime):  # `==` is false across zones within a repeated hour.
        return bool(given.isoformat() == back.isoformat())
    if hasattr(given, "__dataclass_fields__"):
        import dataclasses  # Slow to import, and loaded already by whoever made this value.

        names = [field.name for field in dataclasses.fields(given)]
    elif isinstance(given, msgspec.Struct):
        names = list(given.__struct_fields__)
    else:
        return bool(given == back)
    return all(same(getattr(given, name), getattr(back, name), loose) for name in names)
