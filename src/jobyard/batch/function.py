"""A plain function as the only task of an app that lasts for one run."""

import ast
import functools
import hashlib
import inspect
import math
import sys
import textwrap
from collections.abc import Callable
from typing import Any, cast

from msgspec import Raw, Struct, json

from jobyard.app import App
from jobyard.batch.records import Record, index_of, now
from jobyard.client.context import current
from jobyard.client.task import Task
from jobyard.model.errors import ConfigurationError
from jobyard.model.limits import Limits
from jobyard.model.signature import Signature
from jobyard.model.specs import Spec
from jobyard.worker.loading import attribute_of, import_source

Function = Callable[..., Any]

QUEUE = "default"
# The store goes with its only worker, so nothing is ever to be rescued, even after a suspend.
_ENDLESS_LEASE = 365 * 86_400


class Options(Struct, frozen=True, kw_only=True):
    concurrency: int | None = None
    threads: bool = False
    max_attempts: int = 3
    timeout: float | None = 3600
    backoff: float = 1
    rate: float | None = None

    def __post_init__(self) -> None:
        if self.concurrency is not None and not 1 <= self.concurrency <= 100_000:
            raise ConfigurationError(f"concurrency is from 1 to 100,000, not {self.concurrency}")
        if self.rate is not None and not 0 < self.rate < math.inf:
            raise ConfigurationError(f"rate must be above 0, not {self.rate}")


def load_function(target: str) -> Function:
    source, _, name = target.rpartition(":")
    if not (source and name):
        raise ConfigurationError(f"name the function as module:name or file.py:name, not {target}")
    function: Function = attribute_of(import_source(source), name)
    if not callable(function):
        raise ConfigurationError(f"{target} is a {type(function).__name__}, not a function")
    return function


def full_name(target: str) -> str:
    """As the user named it, since closures and partials share the name of their code."""
    source, _, name = target.rpartition(":")
    return f"{import_source(source).__name__}.{name}"[-200:]


def target_of(function: Function) -> str | None:
    """How another process can load the function, if it can."""
    name = getattr(function, "__qualname__", "")
    module = sys.modules.get(getattr(function, "__module__", ""))
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if module is None or found != function:
        return None
    if module.__spec__:
        return f"{module.__spec__.name}:{name}"
    script = getattr(module, "__file__", "")
    return f"{script}:{name}" if script.endswith(".py") else None


def name_of(function: Function) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"[-200:]


def code_digest(function: Function) -> str:
    """Changes with the function's own code, but not with its comments or layout."""
    try:
        code = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(_code_of(function)))))
    except (OSError, TypeError, SyntaxError):
        return ""
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def build_app(function: Function, options: Options) -> App:
    limits = {}
    if options.rate is not None:
        whole = math.ceil(options.rate)
        limits[QUEUE] = Limits(rate=whole, per=whole / options.rate)
    app = App("memory://", limits=limits, lease=_ENDLESS_LEASE, keep_completed=0, keep_failed=0)
    declare = app.task(
        name=name_of(function).rpartition(".")[2],
        threaded=options.threads and not is_async(function),
        max_attempts=options.max_attempts,
        timeout=options.timeout,
        backoff=options.backoff,
    )
    declare(_recording(function))
    return app


def is_async(function: Function) -> bool:
    return inspect.iscoroutinefunction(_code_of(function))


def _code_of(function: Function) -> Function:
    """The `def` behind a task, a partial or a callable object."""
    if isinstance(function, Task):
        return _code_of(inspect.unwrap(function))
    if isinstance(function, functools.partial):
        return _code_of(function.func)
    if hasattr(function, "__qualname__") or hasattr(function, "__wrapped__"):
        return function
    return type(function).__call__


def result_decoder(function: Function) -> Callable[[Raw], Any]:
    """Brings a result back as the function's annotation describes it."""
    code = _code_of(function)
    if "return" not in getattr(code, "__annotations__", {}):
        return json.decode
    return Signature(name_of(function), code, Spec).decode_result


def _recording(function: Function) -> Function:
    """Takes the function's arguments and returns the whole record.

    The job's result is then the line of output, and the supervisor has nothing to format.
    """
    code = _code_of(function)
    if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
        raise ConfigurationError(f"{name_of(function)} is a generator; have it return a list")
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise ConfigurationError(
            f"{name_of(function)} does not say what it takes; call it from a function of your own"
        ) from None

    def call(*args: Any, **kwargs: Any) -> Record:
        return _record(now(), function(*args, **kwargs))

    async def acall(*args: Any, **kwargs: Any) -> Record:
        return _record(now(), await function(*args, **kwargs))

    task: Any = functools.update_wrapper(acall if is_async(function) else call, code, updated=())
    task.__signature__ = signature
    parameters = signature.parameters.values()
    task.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    return cast(Function, task)


def _record(started_at: int, result: Any) -> Record:
    job = current().job
    task = json.decode(job.args)
    return Record(index_of(job.id), job.id, started_at, now(), job.attempts + 1, task, "", result)
