"""A task's parameters and result, as its annotations describe them."""

import inspect
import operator
import typing
from collections.abc import Callable, Mapping
from functools import reduce
from types import UnionType
from typing import Any

from msgspec import UNSET, Raw, ValidationError, defstruct, field, json, structs

from jobyard.model import codec
from jobyard.model.errors import InvalidJob

_Parameter = inspect.Parameter
_decode_fields = json.Decoder(dict[str, Raw]).decode


class Signature:
    """Arguments are the fields of a msgspec Struct, which binds and checks them at C speed.

    An argument that is left out stays out, so the default is the one that the worker's code has.
    `*args` is a list under its own name, and `**kwargs` are stored beside the named arguments.
    """

    def __init__(self, name: str, function: Callable[..., Any], spec_type: type) -> None:
        self._arguments_of = f"the arguments of {name}"
        self._result_of = f"the result of {name}"
        self._python = inspect.signature(function)
        kinds = {p.kind: p.name for p in self._python.parameters.values()}
        self._star = kinds.get(_Parameter.VAR_POSITIONAL)
        self.double_star = kinds.get(_Parameter.VAR_KEYWORD)
        self._simple = kinds.keys() <= {_Parameter.POSITIONAL_OR_KEYWORD}
        self._by_keyword = not (self._star or _Parameter.POSITIONAL_ONLY in kinds)
        try:
            hints = typing.get_type_hints(function, include_extras=True)
            self.result_type = _result_type(hints.get("return", Any), spec_type)
            self.parameter_types = {
                p.name: _stored_type(p, hints.get(p.name, Any))
                for p in self._python.parameters.values()
            }
            self.struct = self._define_struct(name)
            self._decode = codec.decoder(self.struct).decode
            self.decode_result = codec.decoder(self.result_type).decode
            self._loose = {n for n, t in self.parameter_types.items() if codec.is_loose(t)}
        except (NameError, TypeError) as error:
            raise InvalidJob(f"the annotations of {name} cannot be used: {error}") from None
        self._has_optional = bool(self.struct.__struct_defaults__)
        self._takes_none = self.result_type in (Any, type(None))

    def _define_struct(self, name: str) -> Any:
        fields: list[Any] = []
        for p in self._python.parameters.values():
            optional = p.default is not p.empty or p.name in (self._star, self.double_star)
            default = [field(default=UNSET)] if optional else []
            fields.append((p.name, self.parameter_types[p.name], *default))
        return defstruct(name, fields, kw_only=not self._simple, forbid_unknown_fields=True)

    def encode_call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
        try:
            if self._simple:
                given = self.struct(*args, **kwargs)
            else:
                given = self.struct(**self._python.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise InvalidJob(f"{self._arguments_of}: {error}") from None
        stored = _flat(given, self.double_star) if self.double_star else given
        payload = codec.encode(stored, self._arguments_of)
        try:
            back = self._decoded(payload)
        except InvalidJob:
            codec.check_finite(stored, payload, self._arguments_of)
            raise
        if self._loose or back != given:
            for name in self.parameter_types:
                self._check_same(name, getattr(given, name), getattr(back, name))
        return payload

    def encode_named(self, params: Mapping[str, Any]) -> str:
        """As `encode_call`, but an annotated argument may also be given in its JSON form."""
        payload = codec.encode(params, self._arguments_of)
        codec.check_finite(params, payload, self._arguments_of)
        back = _flat(self._decoded(payload), self.double_star)
        for name, as_json in json.decode(payload).items():
            if back[name] == as_json:  # No annotation turned it into anything else.
                self._check_same(name, params[name], back[name])
        return payload

    def _check_same(self, name: str, given: Any, back: Any) -> None:
        if not codec.same(given, back, name in self._loose or name not in self.parameter_types):
            raise changed(self._arguments_of, name, given, back)

    def _decoded(self, payload: str) -> Any:
        try:
            if self.double_star:
                extras: dict[str, Any] = _decode_fields(payload)
                names = (extras.keys() & self.parameter_types.keys()) - {self.double_star}
                named = {name: extras.pop(name) for name in names}
                if extras:
                    named[self.double_star] = extras
                return self._decode(json.encode(named))
            return self._decode(payload)
        except codec.CODEC_ERRORS as error:
            raise InvalidJob(f"{self._arguments_of}: {error}") from None

    def decode_call(self, payload: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = self._decoded(payload)
        if self._by_keyword:
            return (), (
                _flat(given, self.double_star) if self._has_optional else structs.asdict(given)
            )
        call = self._python.bind_partial()
        call.arguments.update(_flat(given, None))
        call.apply_defaults()
        return call.args, call.kwargs

    def encode_result(self, value: Any) -> str:
        if value is None and self._takes_none:
            return "null"
        text = codec.encode(value, self._result_of)
        codec.check_finite(value, text, self._result_of)
        if self.result_type is not Any:
            try:
                self.decode_result(text)
            except ValidationError as error:
                raise InvalidJob(f"{self._result_of} is not as annotated: {error}") from None
        return text


def encode_unchecked(name: str, params: Mapping[str, Any]) -> str:
    """Arguments for a task whose annotations are not at hand: they must be plain JSON."""
    what = f"the arguments of {name}"
    payload = codec.encode(params, what)
    codec.check_finite(params, payload, what)
    for argument, back in json.decode(payload).items():
        if not codec.same(params[argument], back, loose=True):
            raise changed(what, argument, params[argument], back)
    return payload


def changed(what: str, name: str, given: Any, back: Any) -> InvalidJob:
    # Only types are named: the values may be secrets.
    before, after = type(given).__name__, type(back).__name__
    how = f"the {before} would come back as {after}"
    if before == after:
        how = f"something in the {before} would come back changed"
    return InvalidJob(f"{what}: {name!r}: {how}; annotate its exact type, or pass plain JSON")


def _flat(given: Any, double_star: str | None) -> dict[str, Any]:
    named = {name: value for name, value in structs.asdict(given).items() if value is not UNSET}
    if double_star:
        named |= named.pop(double_star, {})
    return named


def _stored_type(parameter: inspect.Parameter, hint: Any) -> Any:
    if parameter.kind is _Parameter.VAR_POSITIONAL:
        return tuple[hint, ...]
    if parameter.kind is _Parameter.VAR_KEYWORD:
        return dict[str, hint]
    return hint


def _result_type(hint: Any, spec_type: type) -> Any:
    """A task that returns a `Spec[T]` has a result of type T."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is spec_type or hint in (typing.NoReturn, typing.Never):
        return Any
    if origin is spec_type:
        return arguments[0]
    if origin in (typing.Union, UnionType):
        members = [_result_type(argument, spec_type) for argument in arguments]
        return Any if Any in members else reduce(operator.or_, members)
    return hint
