"""A converter turns the values of one annotation into JSON and back."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from enum import Enum
from functools import cached_property
from typing import Annotated, Any, NamedTuple, get_args

import msgspec
from msgspec import json

from jobyard.model.errors import InvalidJob
from jobyard.model.values import text
from jobyard.model.values.text import CODEC_ERRORS, MARK, MAX_PAYLOAD, NOT_FINITE, plain_scalar
from jobyard.model.values.zones import holds_zone, in_zone, zone_of

_encode = json.encode

ANNOTATE = "annotate its exact type, or use plain JSON"
AS_ANNOTATED = "give a value of the annotated type, or correct the annotation"
REGISTER = "use an id or plain JSON, or register its type with app.codec()"


class Refusal(Exception):
    """A value cannot be stored or read. The reason names types, since a value may be a secret."""

    def __init__(self, reason: str, fix: str = "", path: str = "") -> None:
        self.reason, self.fix, self.path = reason, fix, path

    def __copy__(self) -> Refusal:
        copied = Exception.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def under(self, step: str) -> Refusal:
        self.path = step + self.path
        return self

    def error(self, what: str) -> InvalidJob:
        where = f" - at `${self.path}`" if self.path else ""
        return InvalidJob(f"{what}: {self.reason}{where}{self.fix and f'; {self.fix}'}")


class SizeRefusal(Refusal):
    def __init__(self, size: int) -> None:
        super().__init__(text.too_large(size), "keep the data elsewhere, and use its address")


def refusal_of(error: Exception) -> Refusal:
    """Make a refusal from an error of msgspec's, or of code that a class runs as it is built."""
    reason, _, path = str(error).partition(" - at `$")
    reason = re.sub(r"^(Invalid (enum )?value) .*", r"\1", reason)  # The value may be a secret.
    if not isinstance(error, msgspec.MsgspecError):
        reason = f"{type(error).__name__}: {reason}"
    return Refusal(reason, AS_ANNOTATED, path.removesuffix("`"))


def changed(given: Any, back: Any, fix: str = AS_ANNOTATED) -> Refusal:
    before, after = type(given).__name__, type(back).__name__
    how = "changed" if before == after else f"as {after}"
    return Refusal(f"the {before} would come back {how}", fix)


def unstorable(value: Any) -> Refusal:
    return Refusal(f"a {type(value).__name__} cannot be stored as JSON", REGISTER)


def mismatch(expected: str, value: Any) -> Refusal:
    return Refusal(f"Expected `{expected}`, got `{type(value).__name__}`", AS_ANNOTATED)


def key_step(key: object) -> str:
    return f"[{key!r:.60}]" if isinstance(key, str | int) else "[...]"


def defines(kind: type, method: str) -> bool:
    return getattr(kind, method) is not getattr(object, method)


def is_dict_subclass(value: Any) -> bool:
    return type(value) is not dict and isinstance(value, dict)


def is_equal(given: Any, back: Any) -> bool:
    if isinstance(given, datetime) and isinstance(back, datetime):
        # `==` is false across zones within a repeated hour.
        return given.isoformat() == back.isoformat()
    try:
        answer = given == back
        if isinstance(answer, bool):
            return answer
        # An array compares item by item.
        return type(given) is type(back) and given.shape == back.shape and bool(answer.all())
    except (ValueError, TypeError, AttributeError):
        return False


class Converter:
    """The base of all converters. Whatever `dump` returns, `load` turns into an equal value.

    Where msgspec understands the whole annotation, a value makes one round trip through it and is
    compared once. Otherwise, or if that fails, it is taken apart, which also finds the path.
    """

    is_native = True
    """Whether msgspec treats this level of the annotation as the converter does."""
    trusts_equality = True
    """Whether `==` at this level compares everything that is stored."""
    has_members = False
    """Whether it is a union of more than one type and None."""
    keys: frozenset[str] | None = None
    """The keys of the JSON object that it reads, if they are fixed."""

    def __init__(self, annotation: Any, parts: Sequence[Converter] = ()) -> None:
        self.annotation = annotation
        self.parts = parts

    def reachable(self) -> Iterator[Converter]:
        seen, pending = {self}, [self]
        while pending:
            yield (converter := pending.pop())
            pending += (new := set(converter.parts) - seen)
            seen |= new

    def names(self) -> Iterable[str]:
        """Return the fields or the choices that this level knows."""
        return self.keys or ()

    def unwritten_keys(self) -> Iterable[str]:
        """Return keys that this level reads, but may omit or spell otherwise when it writes."""
        return ()

    @cached_property
    def native_load(self) -> Callable[[bytes], Any] | None:
        if all(one.is_native for one in self.reachable()):
            with contextlib.suppress(Exception):  # msgspec cannot use the annotation.
                return json.Decoder(self.annotation).decode
        return None

    @cached_property
    def fast_load(self) -> Callable[[bytes], Any] | None:
        """This is `native_load`, where comparing its answer with `==` is a complete check."""
        return self.native_load if all(one.trusts_equality for one in self.reachable()) else None

    @cached_property
    def has_datetimes(self) -> bool:
        return any(one.annotation is datetime for one in self.reachable())

    def dump(self, value: Any) -> bytes:
        # A subclass of dict may equal the dict that comes back, and yet behave otherwise.
        if (load := self.fast_load) and not is_dict_subclass(value):
            try:
                data = _encode(value)
                is_same = (
                    len(data) <= MAX_PAYLOAD and load(data) == value and not text.has_mark(data)
                )
                if is_same and not (self.has_datetimes and holds_zone(value)):
                    return data
            except RecursionError:
                raise
            except Exception:
                data = b""
            if len(data) > MAX_PAYLOAD:
                raise SizeRefusal(len(data))
        return self._dump(value)

    def load(self, data: bytes) -> Any:
        try:
            if self.native_load and not text.has_mark(data):
                return self.native_load(data)
            if data.startswith(MARK):
                return self._load_marked(*text.unmarked(data))
            return self._load(data)
        except (Refusal, RecursionError):
            raise
        except Exception as error:
            raise refusal_of(error) from error

    def _dump(self, value: Any) -> bytes:
        raise unstorable(value)

    def _load(self, data: bytes) -> Any:
        return json.decode(data, type=self.annotation)

    def _load_marked(self, kind: str, detail: Any, data: bytes) -> Any:
        """Load a marked value. By default the mark is ignored, as made for another annotation."""
        return self.load(data)


def scalar_json(value: Any) -> bytes:
    if isinstance(value, float) and not math.isfinite(value):
        raise Refusal(NOT_FINITE, "use None, or a string")
    try:
        return _encode(value)
    except UnicodeError:
        raise Refusal("the str holds a lone surrogate", "use bytes") from None
    except CODEC_ERRORS:
        raise unstorable(value) from None


class Scalar(Converter):
    """A number, a string, a time or another single value that msgspec knows."""

    def names(self) -> Iterable[str]:
        is_enum = isinstance(self.annotation, type) and issubclass(self.annotation, Enum)
        return choice_names(self.annotation if is_enum else get_args(self.annotation))

    def _dump(self, value: Any) -> bytes:
        is_number = self.annotation in (int, float) and type(value) is bool
        plain = int(value) if is_number else plain_scalar(value)
        if isinstance(plain, os.PathLike):
            raise mismatch(getattr(self.annotation, "__name__", "another type"), value)
        data = scalar_json(plain)
        back = self.load(data)
        if not is_equal(value if isinstance(value, datetime) else plain, back):
            raise changed(value, back)
        zone = zone_of(plain) if isinstance(plain, datetime) else None
        return text.marked("zone", zone, data) if zone else data

    def _load_marked(self, kind: str, detail: Any, data: bytes) -> Any:
        value = self.load(data)
        return in_zone(value, detail) if kind == "zone" and isinstance(value, datetime) else value


class Choice(Converter):
    """An enum or a literal whose values msgspec does not take. A member is stored by name."""

    is_native = False

    def __init__(self, annotation: Any, values: Sequence[Any]) -> None:
        super().__init__(annotation)
        self._values = {_encode(_spelling(value)): value for value in values}

    def names(self) -> Iterable[str]:
        return choice_names(self._values.values())

    def _dump(self, value: Any) -> bytes:
        for data, choice in self._values.items():
            if type(choice) is type(value) and choice == value:
                return data
        raise Refusal(f"the {type(value).__name__} is not one of the choices", AS_ANNOTATED)

    def _load(self, data: bytes) -> Any:
        if (spelling := _encode(json.decode(data))) not in self._values:
            raise Refusal("it is not one of the choices", AS_ANNOTATED)
        return self._values[spelling]


def choice_names(choices: Iterable[Any]) -> list[str]:
    return [str(_spelling(choice)) for choice in choices]


def _spelling(value: Any) -> Any:
    if not isinstance(value, Enum):
        return value
    return value.value if type(value.value) in (str, int, float) else value.name


class FromScalar(Converter):
    """A class that is made from one plain value: a path, or a kind of string or number."""

    is_native = False

    def _dump(self, value: Any) -> bytes:
        plain = os.fspath(value) if isinstance(value, os.PathLike) else plain_scalar(value)
        data = scalar_json(plain)
        back = self.load(data)
        attributes = (getattr(one, "__dict__", None) or {} for one in (value, back))
        if not (back == value and next(attributes) == next(attributes)):
            raise changed(value, back)
        return data

    def _load(self, data: bytes) -> Any:
        base = next((one for one in (int, float) if issubclass(self.annotation, one)), None)
        is_text = issubclass(self.annotation, str | os.PathLike)
        kind: Any = str if is_text else base or bool | int | float
        return self.annotation(json.decode(data, type=kind))


class Unknown(Converter):
    """A class that has no JSON form. It is refused only when a value is given for it."""

    is_native = False

    def _dump(self, value: Any) -> bytes:
        raise self.refusal()

    def _load(self, data: bytes) -> Any:
        raise self.refusal()

    def refusal(self) -> Refusal:
        name = getattr(self.annotation, "__name__", self.annotation)
        return Refusal(f"its annotation, {name}, cannot be stored as JSON", REGISTER)


class Alias(Converter):
    """Another name for an annotation, perhaps with msgspec's constraints on it."""

    def __init__(self, annotation: Any, constraints: Sequence[object] = ()) -> None:
        super().__init__(annotation)
        self._constraints = constraints

    def _dump(self, value: Any) -> bytes:
        data = self.parts[0].dump(value)
        if self._constraints:
            self.load(data)
        return data

    def _load(self, data: bytes) -> Any:
        return self._checked(self.parts[0].load(data))

    def _checked(self, value: Any) -> Any:
        if self._constraints and type(value) in (list, tuple, set, frozenset, dict):
            msgspec.convert(value, Annotated[type(value), *self._constraints])
        return value

    def _load_marked(self, kind: str, detail: Any, data: bytes) -> Any:
        return self.parts[0]._load_marked(kind, detail, data)


class Lenient(Converter):
    """An annotation under a decorator. It takes other types too, as the decorator may convert."""

    def __init__(self, declared: Converter, other: Converter, *, reads_others: bool) -> None:
        super().__init__(declared.annotation, [declared])
        self.declared, self._other = declared, other
        self.reads_others = reads_others
        """Whether JSON from outside may be of the other types too."""
        self.is_native = not reads_others

    def _dump(self, value: Any) -> bytes:
        try:
            return self.declared.dump(value)
        except Refusal as refusal:
            with contextlib.suppress(Refusal):
                return text.marked("other", None, self._other.dump(value))
            raise refusal

    def _load(self, data: bytes) -> Any:
        try:
            return self.declared.load(data)
        except Refusal:
            if not self.reads_others:
                raise
        return self._other.load(data)

    def _load_marked(self, kind: str, detail: Any, data: bytes) -> Any:
        if kind == "other":
            return self._other.load(data)
        return self.declared._load_marked(kind, detail, data)


class TypeCodec(NamedTuple):
    """A type and its two functions, as they were given to `app.codec`."""

    type: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


class Custom(Converter):
    """A class that has a codec from `app.codec`."""

    is_native = False

    def __init__(self, annotation: Any, codec: TypeCodec) -> None:
        super().__init__(annotation)
        self._codec = codec

    def _dump(self, value: Any) -> bytes:
        name = self._codec.type.__name__
        if not isinstance(value, self._codec.type):
            raise mismatch(name, value)
        fix = f"correct the codec of {name}"
        try:
            encoded = self._codec.encode(value)
            data = text.encode(encoded, "its encoded form").encode()
            back = self._codec.decode(json.decode(data))
            if not self._is_same(value, back, encoded):
                raise changed(value, back, fix)
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(refusal_of(error).reason, fix) from error
        return data

    def _is_same(self, value: Any, back: Any, encoded: Any) -> bool:
        with contextlib.suppress(ValueError):  # The value holds an array.
            if isinstance(equal := value == back, bool) and defines(type(value), "__eq__"):
                return equal
        # The class compares by identity or, as an array does, item by item.
        return type(value) is type(back) and is_equal(encoded, self._codec.encode(back))

    def _load(self, data: bytes) -> Any:
        return self._codec.decode(json.decode(data))
