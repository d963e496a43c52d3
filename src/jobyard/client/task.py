"""Tasks: functions that can also be enqueued."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

from jobyard.client.job import Job
from jobyard.model.definition import Definition
from jobyard.model.errors import InvalidJob
from jobyard.model.options import JobOptions, Options
from jobyard.model.specs import Spec, checked_spec

if TYPE_CHECKING:
    from jobyard.client.client import Client

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class BoundTask(Generic[P, T]):
    """A task with options for the jobs that it makes. `T` is the type of their result."""

    def __init__(
        self, client: Client, definition: Definition, options: Options, connection: object = None
    ) -> None:
        self.name = definition.name
        self._client = client
        self._definition = definition
        self._options = options
        self._connection = connection

    def using(self, *, connection: object = None, **options: Unpack[JobOptions]) -> BoundTask[P, T]:
        """A copy with other options. With `connection`, it enqueues in that transaction."""
        connection = self._connection if connection is None else connection
        return BoundTask(self._client, self._definition, self._options.updated(options), connection)

    def spec(self, /, *args: P.args, **kwargs: P.kwargs) -> Spec[T]:
        if self._connection is not None:
            raise InvalidJob("a spec holds no connection; give connection= to app.enqueue")
        payload = self._definition.signature.encode_call(args, kwargs)
        return checked_spec(self.name, payload, self._options)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        return self._client.enqueue(self._spec(args, kwargs), connection=self._connection)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        return await self._client.aenqueue(self._spec(args, kwargs), connection=self._connection)

    def _spec(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Spec[T]:
        payload = self._definition.signature.encode_call(args, kwargs)
        return checked_spec(self.name, payload, self._options)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"


class Task(BoundTask[P, T], Generic[P, R, T]):
    """What `@app.task` gives. Calling it calls the function, which returns an `R`."""

    def __init__(self, client: Client, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        super().__init__(client, definition, definition.options)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._definition.function(*args, **kwargs)
        return result


Async = Coroutine[Any, Any, T]


class TaskDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Async[Spec[T]]], /) -> Task[P, Async[Spec[T]], T]: ...
    @overload
    def __call__(self, function: Callable[P, Async[T]], /) -> Task[P, Async[T], T]: ...
    @overload
    def __call__(self, function: Callable[P, Spec[T]], /) -> Task[P, Spec[T], T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Task[P, T, T]: ...
