"""What an app's code declares: tasks, resources, wrappers and schedules."""

from __future__ import annotations

import atexit
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, cast, overload

from jobyard.client.resources import Manager, Resource, Scope
from jobyard.client.task import Async, Task, TaskDecorator
from jobyard.model.definition import Definition
from jobyard.model.errors import ConfigurationError
from jobyard.model.options import TaskOptions
from jobyard.model.policy import DEFAULT_POLICY, Policy
from jobyard.model.records import Claimed
from jobyard.model.specs import Spec
from jobyard.model.times import Duration

if TYPE_CHECKING:
    from jobyard.client.client import Client
    from jobyard.model.schedules import Schedule

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Registry:
    def __init__(self) -> None:
        self.tasks: dict[str, Definition] = {}
        self.resources: list[Resource[Any]] = []
        self.wrappers: list[Manager] = []
        self.declared_schedules: dict[str, Schedule] = {}
        self.extra_queues: set[str] = set()
        """Names or globs that a worker serves by default, though no task names them."""
        self._scope: Scope | None = None

    @overload
    def task(self, function: Callable[P, Async[Spec[T]]], /) -> Task[P, Async[Spec[T]], T]: ...
    @overload
    def task(self, function: Callable[P, Async[T]], /) -> Task[P, Async[T], T]: ...
    @overload
    def task(self, function: Callable[P, Spec[T]], /) -> Task[P, Spec[T], T]: ...
    @overload
    def task(self, function: Callable[P, T], /) -> Task[P, T, T]: ...
    @overload
    def task(
        self, /, *, name: str | None = None, threaded: bool = False, **options: Unpack[TaskOptions]
    ) -> TaskDecorator: ...
    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        threaded: bool = False,
        **options: Unpack[TaskOptions],
    ) -> Any:
        """Make a function a task, as `@app.task` or `@app.task(queue=..., ...)`."""

        def declare(function: Callable[..., Any]) -> Task[..., Any, Any]:
            if not callable(function):
                raise ConfigurationError("@app.task takes its options by keyword, such as name=")
            definition = Definition(function, name, threaded, options)
            earlier = self.tasks.get(definition.name)
            if earlier and _origin(earlier.function) != _origin(function):
                raise ConfigurationError(
                    f"{_origin(earlier.function)} and {_origin(function)} are both the task "
                    f"{definition.name!r}; give one another with @app.task(name=...)"
                )
            self.tasks[definition.name] = definition
            return Task(cast("Client", self), definition)

        return declare if function is None else declare(function)

    def policy_of(self, job: Claimed) -> Policy:
        known = self.tasks.get(job.task)
        return (known.policy if known else DEFAULT_POLICY).for_job(job.options)

    def resource(
        self,
        function: Callable[[], AsyncIterator[T]]
        | Callable[[], Iterator[T]]
        | Callable[[], AbstractAsyncContextManager[T]]
        | Callable[[], AbstractContextManager[T]],
    ) -> Resource[T]:
        """Keep a context manager open in each process that runs jobs; `.get()` gives its value."""
        resource: Resource[T] = Resource(function, self._scope_outside_jobs)
        self.resources.append(resource)
        return resource

    def _scope_outside_jobs(self) -> Scope:
        if self._scope is None or self._scope.pid != os.getpid():
            self._scope = Scope()
            atexit.register(self._scope.close)
        return self._scope

    def around(self, function: F) -> F:
        """Wrap every job in a context manager. The first declared is the outermost."""
        wrapper = Manager(function)
        others = [other for other in self.wrappers if other.origin != wrapper.origin]
        self.wrappers = [*others, wrapper]
        return function

    def schedule(
        self,
        name: str,
        spec: Spec[Any],
        *,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str = "UTC",
        catch_up: int = 1,
    ) -> None:
        """Enqueue `spec` at each tick, once, however many workers declare it."""
        from jobyard.model.schedules import Schedule

        self.declared_schedules[name] = Schedule(name, spec, cron, every, tz, catch_up)


def _origin(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{getattr(function, '__qualname__', function)}"
