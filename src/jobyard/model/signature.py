"""A task's parameters and result: from a call to the stored arguments, and back to a call."""

import contextlib
import typing
from collections import abc
from collections.abc import Iterator, Mapping
from datetime import date, datetime, timedelta
from enum import Enum
from functools import partial
from inspect import Parameter
from types import MethodType, UnionType
from typing import Any

from msgspec import UNSET, defstruct, field, json, structs

from jobyard.model.annotations import Resolver
from jobyard.model.callables import (
    POSITIONAL,
    Function,
    Interface,
    inner_of,
    interface_of,
    is_required,
)
from jobyard.model.errors import InvalidJob
from jobyard.model.names import suggestion
from jobyard.model.specs import Spec
from jobyard.model.values import codec, shapes, text
from jobyard.model.values.codec import Codecs
from jobyard.model.values.containers import (
    Entries,
    Items,
    Union,
    Untyped,
    at,
    decode_object,
    object_of,
)
from jobyard.model.values.converters import (
    ANNOTATE,
    Converter,
    Lenient,
    Refusal,
    Unknown,
    changed,
    is_dict_subclass,
)
from jobyard.model.values.records import is_record
from jobyard.model.values.text import CODEC_ERRORS, MARK, MARK_TEXT
from jobyard.model.values.zones import holds_zone

Call = tuple[tuple[Any, ...], dict[str, Any]]


class UnknownArgument(InvalidJob):
    """A stored call has an argument or a field that this code lacks. Newer code may take it."""

    def __init__(self, message: str, name: str = "", reason: str = "") -> None:
        """`reason` is why an argument that this code has cannot be read."""
        super().__init__(message)
        self.name, self.reason = name, reason


class Signature:
    """Arguments are stored as one JSON object, by name.

    An argument that is left out stays out, so the default is the one that the worker's code has.
    `*args` is a list under its own name, and `**kwargs` are stored beside the named arguments.
    """

    def __init__(self, name: str, function: Function, codecs: Codecs, keep_result: bool) -> None:
        self._arguments_of = f"the arguments of {name}"
        self._result_of = f"the result of {name}"
        self.resolver = resolver = Resolver()
        interface = interface_of(function, resolver)
        self._python, self.decorator = interface.signature, interface.decorator
        self.parameters = dict(self._python.parameters)
        kinds = {one.kind: one.name for one in self.parameters.values()}
        self._star = kinds.get(Parameter.VAR_POSITIONAL)
        self.double_star = kinds.get(Parameter.VAR_KEYWORD)
        self._positional = [p.name for p in self.parameters.values() if p.kind in POSITIONAL]
        self.converters = {
            name: _converter_for(one, interface, codecs, resolver)
            for name, one in self.parameters.items()
        }
        """Each parameter's converter. That of `**kwargs` converts one value."""
        self.required = [name for name, one in self.parameters.items() if is_required(one)]
        self._untyped = [name for name, one in self.converters.items() if isinstance(one, Untyped)]
        self._mappings = [
            name for name, one in self.converters.items() if one.fast_load and _may_be_dict(one)
        ]
        self.result = _result_converter(interface, codecs, resolver)
        self.result_type = self.result.annotation
        self._result_error = ""
        """If no result could be stored, each enqueue says so before any work is done."""
        if keep_result and isinstance(self.result, Unknown):
            self._result_error = f"{self.result.refusal().error(self._result_of)}{_OR_DROP}"
        self._takes_none = self.result_type in (Any, type(None))
        self._define_struct(name, kinds.keys())
        self._shape = shapes.shape_of(self.converters.values())
        self._start = text.marked("call", (0, self._shape), b"").decode().removesuffix("}")
        """How the usual call begins, if it has a shape."""
        self._is_simple = not (
            self._has_datetimes or self._result_error or self.decorator or self._shape
        )
        """Whether short arguments that pass the fast check are stored just as they are encoded."""

    def _define_struct(self, name: str, kinds: abc.Set[Any]) -> None:
        """Define the msgspec Struct by which most calls are bound, written and checked in C."""
        self._binds = kinds <= {Parameter.POSITIONAL_OR_KEYWORD}
        is_named = kinds <= {Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY}
        is_fast = is_named and all(one.fast_load for one in self.converters.values())
        fields: list[Any] = [
            (key, one.annotation, *([] if key in self.required else [field(default=UNSET)]))
            for key, one in self.converters.items()
        ]
        self._struct = defstruct(name, fields, kw_only=not self._binds, forbid_unknown_fields=True)
        self._fast_load = json.Decoder(self._struct).decode if is_fast else None
        self._has_datetimes = any(one.has_datetimes for one in self.converters.values())
        self._has_optional = len(self.required) < len(fields)

    # From a call

    def encode_call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
        try:
            if self._binds:
                given = self._struct(*args, **kwargs)
            else:
                given = self._struct(**self._python.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise self._explained(Refusal(str(error))) from None
        for name in self._untyped:
            if isinstance(value := getattr(given, name), Enum):  # The task expects its members.
                raise self._explained(changed(value, value.value, ANNOTATE).under(f".{name}"))
        try:
            load = self._fast_load
            data = json.encode(given) if load else b""
            is_done = load and (len(data) > text.MAX_PAYLOAD or load(data) == given)
            for name in self._mappings:
                is_done = is_done and not is_dict_subclass(getattr(given, name))
        except Exception:
            is_done = False  # The slow path below explains the error.
        if is_done and self._is_simple and len(data) <= text.SHORT and text.DOLLAR not in data:
            return data.decode()
        if not is_done or text.has_mark(data) or (self._has_datetimes and holds_zone(given)):
            data = self._dumped(_without_unset(given))
        if self._result_error:
            raise InvalidJob(self._result_error)
        payload = text.within_limits(data, self._arguments_of)
        if self.decorator and args:
            return text.marked("call", (len(args), self._shape), data).decode()
        return f"{self._start}{payload}}}" if self._shape else payload

    def _dumped(self, given: dict[str, Any]) -> bytes:
        extras = given.pop(self.double_star, {}) if self.double_star else {}
        with self._explaining():
            for name in extras.keys() & (self.parameters.keys() - {self.double_star}):
                raise Refusal(f"the keyword {name!r} is also a parameter's name", "use another")
            return object_of(
                (name, at(f".{name}", self._converter_of(name).dump, value))
                for name, value in (given | extras).items()
            )

    def encode_named(self, params: Mapping[str, Any]) -> str:
        """Encode arguments by name. Unlike in `encode_call`, each may be in its JSON form."""
        if self._result_error:
            raise InvalidJob(self._result_error)
        if self._fast_load and not any(is_dict_subclass(params.get(n)) for n in self._mappings):
            with contextlib.suppress(Exception):
                data = json.encode(params)
                if len(data) <= text.MAX_PAYLOAD and json.decode(data) == params:
                    self._fast_load(data)
                    if not text.has_mark(data):
                        return text.within_limits(data, self._arguments_of)
        with self._explaining():
            self._check_names(params.keys())
            data = object_of(
                (name, at(f".{name}", self._named_dump(name), params[name])) for name in params
            )
        return text.within_limits(data, self._arguments_of)

    def _named_dump(self, name: str) -> Function:
        converter = self._converter_of(name)
        declared = converter.declared if isinstance(converter, Lenient) else converter

        def dump(value: Any) -> bytes:
            try:
                return declared.dump(value)
            except Refusal as as_typed:
                try:
                    data = _PLAIN.dump(value)
                except Refusal:
                    if isinstance(converter, Lenient) and converter.reads_others:
                        return converter.dump(value)
                    raise as_typed from as_typed.__cause__
            converter.load(data)
            return data

        return dump

    # Back to a call

    def decode_call(self, payload: str) -> Call:
        """Raise `UnknownArgument` if other code may run the call, and `InvalidJob` if none can."""
        if self._shape and payload.startswith(self._start):
            payload = payload[len(self._start) : -1]
        if self._fast_load and MARK_TEXT not in payload:
            try:
                given = self._fast_load(payload)
            except Exception:
                pass  # The slow path below explains the error.
            else:
                return (), _without_unset(given) if self._has_optional else structs.asdict(given)
        data, by_position, shape = payload.encode(), 0, 0
        with self._explaining():
            try:
                if data.startswith(MARK):
                    _, (by_position, shape), data = text.unmarked(data)
                stored = decode_object(data)
            except CODEC_ERRORS as error:
                raise Refusal(str(error)) from None
            self._check_names(stored.keys())
            load = self._load if shape in (0, self._shape) else self._load_other_shape
            values = {name: load(name, bytes(one)) for name, one in stored.items()}
        return self._as_call(values, by_position)

    def _load(self, name: str, data: bytes) -> Any:
        return at(f".{name}", self._converter_of(name).load, data)

    def _load_other_shape(self, name: str, data: bytes) -> Any:
        """Load what other code wrote. If any of it would be lost, leave the job to that code."""
        try:
            value = self._load(name, data)
        except Refusal as refusal:
            message = str(self._explained(refusal))
            raise UnknownArgument(message, refusal.path[1:], refusal.reason) from None
        with contextlib.suppress(Refusal):  # A default may be no value that can be stored.
            if path := shapes.dropped_field(self._converter_of(name), data, value):
                raise self._unknown(name + path)
        return value

    def _unknown(self, name: str, hint: str = "") -> UnknownArgument:
        return UnknownArgument(f"{self._arguments_of}: unknown field `{name:.255}`{hint}", name)

    def _as_call(self, values: dict[str, Any], by_position: int) -> Call:
        rest = values.pop(self._star, ()) if self._star else ()
        count = len(self._positional) if rest else 0
        for index, name in enumerate(self._positional):
            needs_position = self.parameters[name].kind is Parameter.POSITIONAL_ONLY
            if name in values and (needs_position or index < by_position):
                count = max(count, index + 1)
        args = [values.pop(one, self.parameters[one].default) for one in self._positional[:count]]
        return (*args, *rest), values

    def _converter_of(self, name: str) -> Converter:
        return self.converters.get(name) or self.converters[self.double_star or ""]

    def _check_names(self, given: abc.Set[str]) -> None:
        for name in () if self.double_star else sorted(given - self.parameters.keys()):
            raise self._unknown(name, suggestion(name, self.parameters))
        for name in self.required:
            if name not in given:
                raise Refusal(f"Object missing required field `{name}`")

    # Results

    def encode_result(self, value: Any) -> str:
        if value is None and self._takes_none:
            return "null"
        try:
            return codec.dump(self.result, value, self._result_of)
        except InvalidJob as error:
            raise InvalidJob(f"{error}{self._unresolved()}{_OR_DROP}") from error.__cause__

    def decode_result(self, stored: str) -> Any:
        return codec.load(self.result, stored, f"{self._result_of} is not as annotated")

    # Errors

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            raise self._explained(refusal) from refusal.__cause__
        except RecursionError:
            raise text.too_deep(self._arguments_of) from None

    def _explained(self, refusal: Refusal) -> InvalidJob:
        message = f"{refusal.error(self._arguments_of)}{self._unresolved()}"
        if self.decorator and refusal.path:
            message += (
                f". If the decorator {self.decorator} converts it, annotate both types, as a union"
            )
        elif self.decorator:
            message += (
                f". If the decorator {self.decorator} supplies an argument, make that one"
                " keyword-only with a default, or give the wrapper a __signature__ without it"
            )
        return InvalidJob(message)

    def _unresolved(self) -> str:
        names = ", ".join(dict.fromkeys(name for name, _ in self.resolver.missing))
        note = f". An annotation is ignored if it names what is missing at run time: {names}"
        return note if names else ""


_OR_DROP = ". If nobody reads the result, declare the task with keep_result=False"
_PLAIN = Codecs().untyped


def _without_unset(given: Any) -> dict[str, Any]:
    return {name: value for name, value in structs.asdict(given).items() if value is not UNSET}


def _converter_for(
    parameter: Parameter, interface: Interface, codecs: Codecs, resolver: Resolver
) -> Converter:
    hint = parameter.annotation
    is_optional = parameter.default is None and hint is not Any
    converter = codecs.build(resolver, hint, *[None] * is_optional)
    if parameter.name in interface.renamed:
        other = codecs.build(resolver, *_scalar_types(), *interface.annotations, Any)
        converter = Lenient(converter, other, reads_others=True)
    elif interface.decorator and _is_row(hint):
        # The decorator may take an id, and pass on the row that the annotation describes.
        has_no_json = any(isinstance(one, Unknown) for one in (converter, *converter.parts))
        ids = codecs.build(resolver, *_scalar_types()[:3])
        converter = Lenient(converter, ids, reads_others=has_no_json)
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return Items(tuple[converter.annotation, ...], tuple, converter)  # type: ignore[name-defined]
    return converter


def _result_converter(interface: Interface, codecs: Codecs, resolver: Resolver) -> Converter:
    converter = codecs.build(resolver, *_result_types(interface.signature.return_annotation))
    if interface.decorator and converter.annotation is not Any:
        return Lenient(converter, codecs.untyped, reads_others=False)
    return converter


def step_converter(function: Function, codecs: Codecs) -> Converter:
    """The converter of what a step's function returns.

    With no annotation it also takes the common scalars, since nobody can annotate `uuid.uuid4`.
    """
    while isinstance(function, MethodType | partial):
        function = inner_of(function)
    if getattr(function, "__name__", None) == "<lambda>":
        function = _unannotated
    with contextlib.suppress(KeyError, TypeError):  # Not every callable can be a weak key.
        return codecs.of_steps[function]
    try:
        converter = _result_converter(interface_of(function, one := Resolver()), codecs, one)
    except (ValueError, TypeError):  # Many built-in functions do not say what they take.
        converter = codecs.untyped
    if converter.annotation is Any:
        scalars = codecs.converter(typing.Union[*_scalar_types()])
        converter = Lenient(converter, scalars, reads_others=False)
    with contextlib.suppress(TypeError):
        codecs.of_steps[function] = converter
    return converter


def _unannotated() -> Any:
    """It stands for every lambda, each of which is a new object at each run."""


def _scalar_types() -> list[type]:
    """List the common scalar types. The first three are those of ids."""
    # These are slow to import, and few tasks need them.
    from decimal import Decimal
    from pathlib import Path
    from uuid import UUID

    return [int, str, UUID, bool, float, Decimal, Path, bytes, datetime, date, timedelta]


def _may_be_dict(converter: Converter) -> bool:
    is_either = isinstance(converter, Union | Lenient) and any(map(_may_be_dict, converter.parts))
    return is_either or isinstance(converter, Untyped | Entries)


def _is_row(hint: Any) -> bool:
    """Whether the annotation may describe something that a decorator looks up by its id."""
    kind = typing.get_origin(hint) or hint
    if kind in (typing.Union, UnionType):
        return any(map(_is_row, typing.get_args(hint)))
    if kind is Any or not isinstance(kind, type) or codec.is_scalar(kind) or issubclass(kind, Enum):
        return False
    is_pydantic = hasattr(kind, "model_fields")
    is_list = issubclass(kind, abc.Iterable) and not issubclass(kind, Mapping)
    return is_record(kind) or is_pydantic or not (is_list or hasattr(kind, "__fspath__"))


def _result_types(hint: Any) -> list[Any]:
    """A task that returns a `Spec[T]`, or something to await, has a result of type T."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    kind = origin or hint
    if kind is typing.NoReturn or kind is typing.Never:
        return [Any]
    if kind is Spec or kind is abc.Awaitable or kind is abc.Coroutine:
        return _result_types(arguments[-1]) if arguments else [Any]
    if origin is typing.Union or origin is UnionType:
        return [one for argument in arguments for one in _result_types(argument)]
    with contextlib.suppress(Exception):  # It is no alias, or one that cannot be resolved.
        inner = arguments[0] if origin is typing.Annotated else hint.__value__
        if (typing.get_origin(inner) or inner) is Spec:
            return _result_types(inner)
    return [hint]
