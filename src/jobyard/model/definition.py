"""A task's definition, which the producer and the worker share."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from jobyard.model import callables, names
from jobyard.model.annotations import Resolver
from jobyard.model.callables import Function
from jobyard.model.errors import ConfigurationError, InvalidJob, Retry, SoftTimeout, is_final
from jobyard.model.fields import TaskOptions
from jobyard.model.options import Options
from jobyard.model.policy import Policy
from jobyard.model.records import Route
from jobyard.model.specs import Spec, checked_spec
from jobyard.model.states import Pool

if TYPE_CHECKING:
    from jobyard.model.signature import Signature
    from jobyard.model.values.codec import Codecs


ExceptionTypes = type[BaseException] | Iterable[type[BaseException]]


class Mode(StrEnum):
    """Where a worker runs a task's jobs."""

    PROCESS = "process"
    THREAD = "thread"
    ASYNC = "async"


class Definition:
    """A task's function, with its name, its options and its signature."""

    is_stored = True
    """Whether its jobs last in a store, so that they can have members and take signals."""
    soft_timeout_error: type[Exception] = SoftTimeout

    def __init__(
        self,
        function: Function,
        codecs: Codecs,
        options: Mapping[str, Any],
        *,
        name: str | None = None,
        threaded: bool = False,
        keep_result: bool = True,
        keep_logs: bool = False,
        aliases: Iterable[str] = (),
        version: int = 0,
        retry_on: ExceptionTypes = BaseException,
        rerun: bool = True,
    ) -> None:
        self.function = self.call = function
        self.name = names.key("a task name", callables.name_of(function) if name is None else name)
        self._check_callable()
        aliases = [aliases] if isinstance(aliases, str) else aliases
        self.aliases = tuple(names.key("an alias", alias) for alias in aliases)
        self.keep_result, self.keep_logs = keep_result, keep_logs
        if type(version) is not int or not 0 <= version < 2**31:
            raise ConfigurationError(f"a version is a whole number, 0 or more, not {version!r:.50}")
        self.version = version
        self.retry_on = _exception_types(retry_on)
        if type(rerun) is not bool:
            raise ConfigurationError(f"rerun is True or False, not {rerun!r:.50}")
        self.rerun = rerun
        self.mode = _mode_of(self.name, function, threaded)
        self.is_replaced = False
        """Whether a later definition has taken its name."""
        given = Options({}).updated(options, allowed=TaskOptions.__optional_keys__).given
        policy = {key: given[key] for key in Policy.__struct_fields__ if key in given}
        self.policy = Policy(**policy)
        self.check_soft_timeout({"soft_timeout": self.policy.soft_timeout})
        self.on_failure: Spec[Any] | None = given.get("on_failure")
        self.queue: str = given.get("queue", "default")
        pool = Pool.SERIAL if self.mode is Mode.PROCESS else Pool.SHARED
        self.route = Route(self.queue, given.get("priority", 0), tuple(sorted(given)), pool, rerun)
        self.options = options_of(self.route)
        """These hold only the queue and the priority. The worker applies the other options."""
        self.codecs = codecs
        self._signature: Signature | None = None
        self._resolved: Signature | None = None
        """The signature, once all its annotations have been resolved."""

    def _check_callable(self) -> None:
        name, function = self.name, self.function
        if name == "<lambda>":
            raise ConfigurationError("a lambda has no name; give it one with app.task(name=...)")
        if isinstance(function, type):
            fix = "make a task of a function that uses it, or of an instance's method"
            raise ConfigurationError(f"{name} is a class; {fix}")
        parameters = check_runnable(name, function)
        owner = getattr(function, "__qualname__", "").rpartition(".")[0]
        if parameters[:1] in (["self"], ["cls"]) and owner and not owner.endswith("<locals>"):
            raise ConfigurationError(
                f"{name} takes {parameters[0]}, which a job cannot store. Make a task of a static "
                "method or of an instance's method, and use jobyard.current() to learn of the job"
            )

    def check_soft_timeout(self, given: Mapping[str, Any]) -> None:
        timeout = given.get("timeout", self.policy.timeout)
        Options({"timeout": timeout}).updated({"soft_timeout": given["soft_timeout"]})

    @property
    def signature(self) -> Signature:
        """It is made at first use, when most names in its annotations have been defined."""
        signature = self._signature
        if signature is None or (signature.resolver.missing and signature.resolver.has_found_any()):
            from jobyard.model.signature import Signature

            signature = Signature(self.name, self.function, self.codecs, self.keep_result)
            self._signature = signature
            self._resolved = None if signature.resolver.missing else signature
        return signature

    def forget_signature(self) -> None:
        self._signature = self._resolved = None

    def spec(self, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Spec[Any]:
        if self.is_replaced:
            raise InvalidJob(
                f"{self.name} has been defined again, and its jobs run the new definition; "
                "enqueue through that one, or give each its own name="
            )
        if "soft_timeout" in options.given:
            self.check_soft_timeout(options.given)
        signature = self._resolved or self.signature
        return checked_spec(self.name, signature.encode_call(args, kwargs), options)

    def is_worth_a_retry(self, error: BaseException) -> bool:
        """A group of exceptions is if each of them is."""
        if is_final(error):
            return False
        if isinstance(error, (Retry, *self.retry_on)):
            return True
        is_group = isinstance(error, BaseExceptionGroup)
        return is_group and all(map(self.is_worth_a_retry, getattr(error, "exceptions", ())))

    def decode_call(self, text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self._resolved or self.signature).decode_call(text)

    def encode_result(self, value: Any) -> str:
        if not self.keep_result:
            return "null"
        return (self._resolved or self.signature).encode_result(value)


def options_of(route: Route) -> Options:
    given = {"queue": route.queue, "priority": route.priority}
    return Options({name: given[name] for name in given if name in route.declared}, route.declared)


def _exception_types(given: Any) -> tuple[type[BaseException], ...]:
    kinds = tuple(given) if isinstance(given, tuple | list | set | frozenset) else (given,)
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise ConfigurationError(f"retry_on takes classes of exception, not {kind!r:.100}")
    return kinds


def _mode_of(name: str, function: Function, threaded: bool) -> Mode:
    if not threaded:
        return Mode.ASYNC if callables.is_async(function) else Mode.PROCESS
    if inspect.iscoroutinefunction(function):
        raise InvalidJob(f"{name} is async, and threaded=True is for def tasks")
    return Mode.THREAD


def check_runnable(name: str, function: Function) -> list[str]:
    """Refuse a function that no job could call, and otherwise return its parameters' names."""
    if callables.is_generator(function):
        raise InvalidJob(
            f"{name} is a generator, so calling it would run nothing; return a list instead"
        )
    try:
        return list(callables.interface_of(function, _Unresolved()).signature.parameters)
    except (ValueError, TypeError) as error:
        raise ConfigurationError(
            f"{name} does not say what it takes ({error}); call it from a function of your own"
        ) from None


class _Unresolved(Resolver):
    """A resolver that evaluates nothing, since the task's module is only half imported."""

    def resolve(self, annotation: Any, scope: dict[str, Any], inner: Mapping[str, Any]) -> Any:
        return Any
