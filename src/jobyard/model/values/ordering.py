"""Sets that every process goes through in one order.

Python orders a set of texts by a hash that differs from process to process. A task that loops over
a step's result would then pair its recorded steps with other items after a restart.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Set
from enum import Enum
from functools import partial
from typing import Any

import msgspec

from jobyard.model.values.converters import defines
from jobyard.model.values.records import fields_of, is_record
from jobyard.model.values.text import JSON_SCALARS, MAX_DEPTH


class OrderedSet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=stable_text))


class OrderedFrozenset(frozenset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=stable_text))


def with_ordered_sets(value: Any) -> Any:
    """It changes a freshly decoded value in place, where it can."""
    kind = type(value)
    if kind in JSON_SCALARS:
        return value
    if kind is set or kind is frozenset:
        if not all(type(one) is int for one in value):
            return (OrderedSet if kind is set else OrderedFrozenset)(map(with_ordered_sets, value))
    elif isinstance(value, list | deque | dict):
        for key, item in value.items() if isinstance(value, dict) else list(enumerate(value)):
            if (ordered := with_ordered_sets(item)) is not item:
                value[key] = ordered
    elif isinstance(value, tuple):
        items = list(map(with_ordered_sets, value))
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(kind, "_make", kind)(items)
    else:
        assign = msgspec.structs.force_setattr if isinstance(value, msgspec.Struct) else None
        for name in _fields_of(kind):
            item = getattr(value, name, None)
            if (ordered := with_ordered_sets(item)) is not item:
                (assign or object.__setattr__)(value, name, ordered)
    return value


def _fields_of(kind: Any) -> list[str]:
    if is_record(kind):
        return [field.name for field in fields_of(kind)]
    return list(getattr(kind, "model_fields", ()))


def stable_text(value: Any, depth: int = 0) -> str:
    """Text that keeps the order of a list, but not that of a set, which differs by process."""
    inner = partial(stable_text, depth=depth + 1)
    if depth > MAX_DEPTH or callable(value):
        return ""
    if isinstance(value, Mapping):
        value = value.items()
    if isinstance(value, Set):
        return f"{{{','.join(sorted(map(inner, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(inner, value))}]"
    if isinstance(value, Enum):
        return str(value.name)
    if hasattr(value, "model_fields_set"):  # A default may be the time, or a random id.
        return inner({name: getattr(value, name) for name in value.model_fields_set})
    if is_record(type(value)):
        return inner({field.name: getattr(value, field.name) for field in fields_of(type(value))})
    has_address = not defines(type(value), "__repr__")
    return inner(getattr(value, "__dict__", None)) if has_address else repr(value)
