"""The converters of values that hold others, and of values that have no annotation."""

import contextlib
import copy
from collections import abc, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from itertools import islice, repeat
from typing import Any, get_origin

from msgspec import Raw, json

from jobyard.model.values import text
from jobyard.model.values.converters import (
    ANNOTATE,
    AS_ANNOTATED,
    Alias,
    Converter,
    Custom,
    Refusal,
    Scalar,
    SizeRefusal,
    TypeCodec,
    changed,
    key_step,
    mismatch,
    scalar_json,
    unstorable,
)
from jobyard.model.values.text import JSON_SCALARS, MARK_KEY, MAX_PAYLOAD, plain_scalar

decode_array = json.Decoder(list[Raw]).decode
decode_object = json.Decoder(dict[str, Raw]).decode


def at(step: str, convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert a part of a value, and put the step that leads to it in any refusal's path."""
    try:
        return convert(value)
    except Refusal as refusal:
        refusal.under(step)
        raise


def array_of(items: Iterable[bytes]) -> bytes:
    return b"[%b]" % _joined(items)


def object_of(entries: Iterable[tuple[str, bytes]]) -> bytes:
    return b"{%b}" % _joined(b"%b:%b" % (scalar_json(key), data) for key, data in entries)


def _joined(parts: Iterable[bytes]) -> bytes:
    kept, size = [], 0
    for part in parts:
        kept.append(part)
        if (size := size + len(part) + 1) > MAX_PAYLOAD:
            raise SizeRefusal(size)
    return b",".join(kept)


def _dump_items(converters: Iterable[Converter], items: Iterable[Any]) -> bytes:
    pairs = enumerate(zip(converters, items, strict=False))
    return array_of(at(f"[{index}]", one.dump, item) for index, (one, item) in pairs)


def _load_items(converters: Iterable[Converter], items: list[Raw]) -> list[Any]:
    pairs = enumerate(zip(converters, items, strict=False))
    return [at(f"[{index}]", one.load, bytes(item)) for index, (one, item) in pairs]


COLLECTIONS: dict[Any, tuple[Callable[[list[Any]], Any], Any]] = {
    **dict.fromkeys([list, abc.MutableSequence], (list, list | tuple)),
    abc.Sequence: (list, abc.Sequence),
    tuple: (tuple, list | tuple),
    deque: (deque, list | tuple | deque),
    **dict.fromkeys([set, abc.Set, abc.MutableSet], (set, abc.Set)),
    frozenset: (frozenset, abc.Set),
    **dict.fromkeys([abc.Collection, abc.Iterable], (list, abc.Iterable)),
    abc.Iterator: (iter, abc.Iterable),
}
"""By annotation: what builds the value that comes back, and which values may be given."""


class Items(Converter):
    """Any number of items of one type."""

    def __init__(self, annotation: Any, origin: Any, item: Converter) -> None:
        super().__init__(annotation, [item])
        self._build, self._accepted = COLLECTIONS[origin]
        self._name = origin.__name__
        self.is_native = origin not in (deque, abc.Iterable, abc.Iterator)
        is_list = annotation == list[item.annotation]  # type: ignore[name-defined]
        self._as_list = self if is_list else Items(list[item.annotation], list, item)  # type: ignore[name-defined]

    def _dump(self, value: Any) -> bytes:
        is_text = isinstance(plain_scalar(value), str | bytes | bytearray)
        if is_text or isinstance(value, Mapping) or not isinstance(value, self._accepted):
            raise mismatch(self._name, value)
        if isinstance(value, deque) and value.maxlen is not None:
            raise Refusal("the deque would come back without its maxlen", "use a list")
        if self._as_list is self and type(value) is list:
            return _dump_items(repeat(self.parts[0]), value)
        # An item takes at least two bytes, so an endless iterator is refused as too large.
        return self._as_list.dump(list(islice(value, MAX_PAYLOAD // 2)))

    def _load(self, data: bytes) -> Any:
        if self._as_list is not self:
            return self._build(self._as_list.load(data))
        return _load_items(repeat(self.parts[0]), decode_array(data))


class FixedTuple(Converter):
    def _dump(self, value: Any) -> bytes:
        if not isinstance(value, list | tuple):
            raise mismatch("tuple", value)
        return _dump_items(self.parts, self._of_right_length(value))

    def _load(self, data: bytes) -> Any:
        return tuple(_load_items(self.parts, self._of_right_length(decode_array(data))))

    def _of_right_length(self, items: Any) -> Any:
        if len(items) != len(self.parts):
            raise Refusal(f"Expected {len(self.parts)} items, got {len(items)}", AS_ANNOTATED)
        return items


_KEY_FIX = "annotate the type of the keys, or use strings"


def _check_lookup(value: Any) -> None:
    """Refuse a mapping that equals a dict but looks keys up otherwise, as Django's QueryDict."""
    kind = type(value)
    has_own_lookup = isinstance(value, dict) and kind.__getitem__ is not dict.__getitem__
    if has_own_lookup or kind.__name__.startswith("CaseInsensitive"):
        reason = f"the {kind.__name__} would come back as dict, which looks keys up in another way"
        raise Refusal(reason, "use a dict of what you need")


class Entries(Converter):
    """A mapping. A key whose JSON is no string is stored as the text of that JSON."""

    def __init__(self, annotation: Any, build: type, key: Converter, item: Converter) -> None:
        super().__init__(annotation, [key, item])
        self._build = build
        # msgspec cannot read every key that `_dump_key` can write.
        can_read = key.annotation not in (bool, type(None), datetime)
        self.is_native = build is dict and isinstance(key, Scalar | Untyped) and can_read

    def _dump(self, value: Any) -> bytes:
        if not isinstance(value, Mapping):
            raise mismatch("dict", value)
        _check_lookup(value)
        dump = self.parts[1].dump
        return object_of(
            (at(key_step(key), self._dump_key, key), at(key_step(key), dump, item))
            for key, item in value.items()
        )

    def _dump_key(self, key: Any) -> str:
        data = self.parts[0].dump(key)
        name: str = json.decode(data) if data.startswith(b'"') else data.decode()
        if name == MARK_KEY:
            raise Refusal(f"the key {MARK_KEY!r} is Jobyard's own", "use another")
        if isinstance(self.parts[0], Untyped) and not isinstance(plain_scalar(key), str):
            raise Refusal(f"as a key, the {type(key).__name__} would come back as str", _KEY_FIX)
        if (back := self._load_key(name)) != key:
            refusal = changed(key, back, _KEY_FIX)
            raise Refusal(f"as a key, {refusal.reason}", refusal.fix)
        return name

    def _load(self, data: bytes) -> Any:
        load = self.parts[1].load
        return self._build(
            {
                at(key_step(name), self._load_key, name): at(key_step(name), load, bytes(item))
                for name, item in decode_object(data).items()
            }
        )

    def _load_key(self, name: str) -> Any:
        forms = [json.encode(name), name.encode()]
        first, second = reversed(forms) if name.startswith(text.MARK_TEXT) else forms
        with contextlib.suppress(Refusal):
            return self.parts[0].load(first)
        return self.parts[0].load(second)


class Untyped(Converter):
    """With no annotation to say more, a value is plain JSON or of a type that has a codec."""

    def __init__(self, codecs: Mapping[type, TypeCodec], *, is_native: bool = True) -> None:
        super().__init__(Any)
        self.is_native = is_native
        self._codecs = codecs
        self._list = Items(list[Any], list, self)
        self._dict = Entries(dict[Any, Any], dict, self, self)
        self.native_load = self.fast_load = json.Decoder().decode

    def _dump(self, value: Any) -> bytes:
        if codec := codec_for(type(value), self._codecs):
            name = codec.type.__qualname__
            if self._named(name) is not codec:
                raise Refusal(f"two types that have codecs are named {name}", ANNOTATE)
            return text.marked("codec", name, Custom(codec.type, codec).dump(value))
        if isinstance(value, dict):
            return self._dict._dump(value)
        if isinstance(value, list):
            return self._list._dump(list(value))
        plain = plain_scalar(value)
        if type(plain) in JSON_SCALARS:
            return scalar_json(plain)
        try:
            back = json.decode(text.encode(value, ""))
        except text.CODEC_ERRORS:
            raise unstorable(value) from None
        raise changed(value, back, ANNOTATE)

    def _load(self, data: bytes) -> Any:
        if not text.has_mark(data):
            return json.decode(data)
        return (self._list if data.startswith(b"[") else self._dict)._load(data)

    def _load_marked(self, kind: str, detail: Any, data: bytes) -> Any:
        if kind != "codec":
            return self.load(data)
        if (codec := self._named(detail)) is None:
            raise Refusal(f"there is no codec for {detail!r:.100}", "register it with app.codec()")
        return Custom(codec.type, codec).load(data)

    def _named(self, name: str) -> TypeCodec | None:
        return next((one for one in self._codecs.values() if one.type.__qualname__ == name), None)


def codec_for(kind: type, codecs: Mapping[type, TypeCodec]) -> TypeCodec | None:
    return next((codecs[base] for base in kind.__mro__ if base in codecs), None)


class Union(Converter):
    """JSON is read as the first member that fits it. A value of any other member is marked."""

    def __init__(self, annotation: Any, members: Sequence[Converter]) -> None:
        # Untyped members and `str` come first, since they take JSON as it is.
        ranked = sorted(
            members, key=lambda one: (one.annotation is not Any, one.annotation is not str)
        )
        super().__init__(annotation, ranked)
        self._by_name = _by_name(self.parts)
        self._others = [one for one in self.parts if one.annotation is not type(None)]
        self.has_members = len(self._others) > 1

    def _dump(self, value: Any) -> bytes:
        if len(self._others) == 1 and value is not None:
            return self._others[0].dump(value)
        member, data = self._first_fit(value)
        if self.native_load and not data.startswith(text.MARK):
            return data
        with contextlib.suppress(Refusal):
            if not data.startswith(text.MARK):
                reader, back = self._read(data)
                if reader is member or (type(value) in JSON_SCALARS and type(back) is type(value)):
                    return data
        name = next(name for name, one in self._by_name.items() if one is member)
        return text.marked("member", name, data)

    def _first_fit(self, value: Any) -> tuple[Converter, bytes]:
        # A member that refuses an iterator would leave less of it for the next.
        given = list(islice(value, MAX_PAYLOAD // 2)) if isinstance(value, abc.Iterator) else value
        refusals = []
        for member in sorted(self.parts, key=lambda one: _distance(one, value)):
            try:
                return member, _unless_refused(member.dump, given, id(given))
            except SizeRefusal:
                raise
            except Refusal as refusal:
                refusals.append(refusal)
        nearest = min(_distance(member, value) for member in self.parts)
        if nearest < _UNRELATED or refusals[0].path:
            raise refusals[0]
        raise mismatch(" | ".join(self._by_name), value)

    def _load(self, data: bytes) -> Any:
        if len(self._others) == 1 and data != b"null":
            return self._others[0].load(data)
        return self._read(data)[1]

    def _read(self, data: bytes) -> tuple[Converter, Any]:
        members = self.parts
        if data.startswith(b"{") and any(member.keys is not None for member in members):
            given = decode_object(data).keys()  # Those that would drop the fewest keys go first.
            members = sorted(members, key=lambda one: len(given - (one.keys or given)))
        refusals = []
        for member in members:
            try:
                return member, _unless_refused(member.load, data, data)
            except Refusal as refusal:
                refusals.append(refusal)
        deepest = max(refusals, key=lambda refusal: len(refusal.path))
        raise deepest if deepest.path else Refusal(f"Expected `{' | '.join(self._by_name)}`")

    def _load_marked(self, kind: str, detail: Any, data: bytes) -> Any:
        if kind == "member" and detail in self._by_name:
            return self._by_name[detail].load(data)
        member = self._others[0] if len(self._others) == 1 else self._read(data)[0]
        return member._load_marked(kind, detail, data)


_UNRELATED = 2

_refused: ContextVar[dict[Any, tuple[Any, Refusal]] | None] = ContextVar("refused", default=None)


def _unless_refused(convert: Callable[[Any], Any], value: Any, key: object) -> Any:
    """Convert, and remember a refusal. In nested unions, each member would retry a bad part."""
    known = _refused.get()
    token = None
    if known is None:
        token = _refused.set(known := {})
    try:
        if earlier := known.get((convert, key)):
            raise copy.copy(earlier[1])
        return convert(value)
    except Refusal as refusal:
        known[convert, key] = value, copy.copy(refusal)  # Keeping the value reserves its id.
        raise
    finally:
        if token:
            _refused.reset(token)


def _distance(member: Converter, value: Any) -> int:
    """Rank a member for a value: 0 for its own class, 1 for a base class, and more otherwise."""
    while isinstance(member, Alias):
        member = member.parts[0]
    kind = get_origin(member.annotation) or member.annotation
    if kind is Any:
        return _UNRELATED + 1
    if kind is type(value):
        return 0
    with contextlib.suppress(TypeError):  # It is no class, or one that cannot be asked.
        if isinstance(value, kind):
            return 1
    return _UNRELATED


def _by_name(members: Sequence[Converter]) -> dict[str, Converter]:
    """Name each member, without its module if possible, so that moving a class breaks no job."""
    short = [getattr(member.annotation, "__name__", "") for member in members]
    named: dict[str, Converter] = {}
    for name, member in zip(short, members, strict=True):
        name = name if short.count(name) == 1 else str(member.annotation)
        while name in named:
            name += "'"
        named[name] = member
    return named
