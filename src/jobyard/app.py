"""The app: what users call. Its registry, its backend and its enqueuer do the work."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, overload

from jobyard.client import listing, task_stats
from jobyard.client.backend import Backend
from jobyard.client.control import control
from jobyard.client.job import Job, in_thread
from jobyard.client.parts import AppParts
from jobyard.client.queue import Counter, Queue
from jobyard.client.resources import Resource
from jobyard.client.settings import SettingsGiven
from jobyard.client.task import Async, Task, TaskDecorator
from jobyard.model import names
from jobyard.model.definition import ExceptionTypes
from jobyard.model.fields import TaskOptions
from jobyard.model.info import JobInfo, ScheduleInfo, WorkerInfo
from jobyard.model.pending import PendingJob
from jobyard.model.records import Query
from jobyard.model.run_stats import Period, TaskStats
from jobyard.model.specs import Spec
from jobyard.model.states import State, Verdict
from jobyard.model.times import Duration, aware, to_instant

if TYPE_CHECKING:
    from jobyard.worker.embedded import Worker
    from jobyard.worker.testing import Testing

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Hook = TypeVar("Hook", bound=Callable[[PendingJob], object])
Ids = Iterable[str | Job[Any] | JobInfo]


class App(AppParts):
    """`App(store)` connects at its first use. Without a URL it uses $JOBYARD_STORE, or else
    sqlite:///jobyard.db. It is safe across threads and `fork`.
    """

    def __init__(self, store: str | None = None, **settings: Unpack[SettingsGiven]) -> None:
        super().__init__(Backend({"store": store, **settings}))

    def configure(self, store: str | None = None, **settings: Unpack[SettingsGiven]) -> None:
        """Change settings, which is possible until the store is first used."""
        self.backend.configure({"store": store or self.settings.store, **settings})

    def close(self) -> None:
        """Drop the connections. The app can be configured and used again."""
        self.backend.close()

    # Declaring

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
        self,
        /,
        *,
        name: str | None = None,
        threaded: bool = False,
        keep_result: bool = True,
        keep_logs: bool = False,
        aliases: Iterable[str] = (),
        version: int = 0,
        retry_on: ExceptionTypes = BaseException,
        rerun: bool = True,
        **options: Unpack[TaskOptions],
    ) -> TaskDecorator: ...
    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        threaded: bool = False,
        keep_result: bool = True,
        keep_logs: bool = False,
        aliases: Iterable[str] = (),
        version: int = 0,
        retry_on: ExceptionTypes = BaseException,
        rerun: bool = True,
        **options: Unpack[TaskOptions],
    ) -> Any:
        """Make a function a task, as `@app.task` or `@app.task(queue=..., ...)`."""

        def declare(function: Callable[..., Any]) -> Task[..., Any, Any]:
            added = self.registry.add_task(
                function,
                options,
                name=name,
                threaded=threaded,
                keep_result=keep_result,
                keep_logs=keep_logs,
                aliases=aliases,
                version=version,
                retry_on=retry_on,
                rerun=rerun,
            )
            return Task(self.enqueuer, added)

        return declare if function is None else declare(function)

    def resource(
        self,
        function: Callable[[], AsyncIterator[T]]
        | Callable[[], Iterator[T]]
        | Callable[[], AbstractAsyncContextManager[T]]
        | Callable[[], AbstractContextManager[T]],
    ) -> Resource[T]:
        """Keep a context manager open in each process that runs jobs; `.get()` gives its value."""
        return self.registry.add_resource(function)

    def around(self, function: F) -> F:
        """Wrap every job in a context manager. The first declared is the outermost."""
        self.registry.add_wrapper(function)
        return function

    def on_enqueue(self, function: Hook) -> Hook:
        """Show it each job before that is stored. It may change the job's `meta`, or raise."""
        self.registry.add_enqueue_hook(function)
        return function

    def codec(
        self, type: type[T], /, *, encode: Callable[[T], Any], decode: Callable[[Any], T]
    ) -> None:
        """Let arguments and results be of this type. `encode` gives what JSON can hold."""
        self.registry.add_codec(type, encode, decode)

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
        self.registry.add_schedule(name, spec, cron=cron, every=every, tz=tz, catch_up=catch_up)

    # Enqueueing

    def enqueue(self, spec: Spec[T], *, connection: object = None) -> Job[T]:
        """Returns once the job is committed or, with `connection`, part of that transaction."""
        return self.enqueuer.enqueue(spec, connection)

    async def aenqueue(self, spec: Spec[T], *, connection: object = None) -> Job[T]:
        return await self.enqueuer.aenqueue(spec, connection)

    def enqueue_many(self, specs: Iterable[Spec[T]], *, connection: object = None) -> list[Job[T]]:
        """Store the specs in atomic chunks. An error's `stored` says how many were stored."""
        return self.enqueuer.enqueue_many(specs, connection)

    async def aenqueue_many(
        self, specs: Iterable[Spec[T]], *, connection: object = None
    ) -> list[Job[T]]:
        return await self.enqueuer.aenqueue_many(specs, connection)

    # Looking

    def job(self, id: str) -> Job[Any]:
        return Job(self, str(id))

    def jobs(
        self,
        *,
        state: State | str | Iterable[State | str] | None = None,
        queue: str | None = None,
        task: str | None = None,
        group: str | None = None,
        label: str | None = None,
        parent: str | None = None,
        schedule: str | None = None,
        text: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[JobInfo]:
        """Matching jobs, newest first, fetched as they are needed."""
        given = {"queue": queue, "task": task, "group": group, "label": label, "parent": parent}
        given |= {"schedule": schedule, "text": text}
        filters: dict[str, Any] = {
            name: names.key(name, value) for name, value in given.items() if value is not None
        }
        query = Query(
            states=listing.states_of(state),
            since=to_instant(aware("since", since)) if since else None,
            until=to_instant(aware("until", until)) if until else None,
            **filters,
        )
        return listing.jobs_matching(self.store, query)

    def queue(self, name: str) -> Queue:
        return Queue(self, name)

    def queues(self) -> list[Queue]:
        """The queues that have jobs or settings."""
        return [Queue(self, stats.name) for stats in self.store.queries.stats()]

    def counter(self, key: str) -> Counter:
        return Counter(self, key)

    def schedules(self) -> list[ScheduleInfo]:
        """Those that workers have declared and those that were added, by name."""
        from jobyard.client import schedules

        return schedules.infos(self.store)

    def workers(self) -> list[WorkerInfo]:
        return listing.workers_of(self.store)

    def task_stats(self, period: Period = "hour") -> list[TaskStats]:
        """The runs of each task that has run in the last hour, day or week, by name."""
        return task_stats.totals(task_stats.read(self.store, period))

    # Steering

    def cancel(self, ids: Ids) -> dict[str, Verdict]:
        return control(self.store, "cancel", _ids(ids))

    def retry(self, ids: Ids) -> dict[str, Verdict]:
        return control(self.store, "retry", _ids(ids))

    def remove(self, ids: Ids) -> dict[str, Verdict]:
        return control(self.store, "remove", _ids(ids))

    async def acancel(self, ids: Ids) -> dict[str, Verdict]:
        return await in_thread(partial(self.cancel, ids))

    async def aretry(self, ids: Ids) -> dict[str, Verdict]:
        return await in_thread(partial(self.retry, ids))

    async def aremove(self, ids: Ids) -> dict[str, Verdict]:
        return await in_thread(partial(self.remove, ids))

    # Schedules at run time

    def add_schedule(
        self,
        name: str,
        spec: Spec[Any],
        *,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str = "UTC",
        catch_up: int = 1,
    ) -> None:
        """Store a schedule, in place of any of that name. Workers fire it until it is removed."""
        from jobyard.client import schedules
        from jobyard.model.schedules import Schedule

        schedules.add(self, Schedule(name, spec, cron, every, tz, catch_up, self.tasks))

    def remove_schedule(self, name: str) -> Verdict:
        from jobyard.client import schedules

        return schedules.remove(self, name)

    def pause_schedule(self, name: str) -> Verdict:
        from jobyard.client import schedules

        return schedules.set_paused(self.store, name, paused=True)

    def resume_schedule(self, name: str) -> Verdict:
        """It goes on with its next tick. Those of the pause are not caught up."""
        from jobyard.client import schedules

        return schedules.set_paused(self.store, name, paused=False)

    async def aadd_schedule(
        self,
        name: str,
        spec: Spec[Any],
        *,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str = "UTC",
        catch_up: int = 1,
    ) -> None:
        add = partial(self.add_schedule, name, spec, cron=cron, every=every)
        await in_thread(partial(add, tz=tz, catch_up=catch_up))

    async def aremove_schedule(self, name: str) -> Verdict:
        return await in_thread(partial(self.remove_schedule, name))

    async def apause_schedule(self, name: str) -> Verdict:
        return await in_thread(partial(self.pause_schedule, name))

    async def aresume_schedule(self, name: str) -> Verdict:
        return await in_thread(partial(self.resume_schedule, name))

    # Running

    def worker(
        self, queues: Iterable[str] | None = None, concurrency: int = 100, grace: Duration = 25
    ) -> Worker:
        """A worker inside this process, for `with` or `async with`."""
        from jobyard.worker.embedded import Worker

        return Worker(self, queues, concurrency, grace)

    def testing(self, *, replay: bool = False) -> Testing:
        """Within `with`, jobs go to a fresh store and run only when the test says so.

        With `replay`, a job runs again from the top after each step that it records.
        """
        from jobyard.worker.testing import Testing

        return Testing(self, replay)


def _ids(given: Ids) -> list[str]:
    ones = [given] if isinstance(given, str) else given
    return [one.id if isinstance(one, Job | JobInfo) else str(one) for one in ones]
