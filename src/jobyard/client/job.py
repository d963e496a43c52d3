"""The handle on one job."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from jobyard.client import results, steps
from jobyard.client.context import running
from jobyard.client.control import control
from jobyard.client.logs import logs_of
from jobyard.client.waiting import why_it_waits
from jobyard.model.errors import JobNotFound, ResultTimeout, StoreUnavailable
from jobyard.model.fields import StoredJob
from jobyard.model.info import JobInfo, LogInfo, info_of
from jobyard.model.names import is_key
from jobyard.model.states import State, Verdict
from jobyard.model.steps import SignalInfo, StepInfo
from jobyard.model.times import Duration, seconds
from jobyard.stores.contract import Action

if TYPE_CHECKING:
    from jobyard.client.parts import AppParts
    from jobyard.client.watcher import Seen, Wait

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_UNFINISHED: Any = object()
_SUSPICIOUS_WAIT = 2.0


class Job(Generic[T_co]):
    __slots__ = ("_app", "_is_under_way", "_outage", "created", "id")

    _expected_until = -math.inf
    """Until then, a job that is not found is taken to be on its way to the store."""

    def __init__(self, app: AppParts, id: str, created: bool | None = False) -> None:
        self._app = app
        self.id = id
        self.created = created
        """Whether the call that gave this handle added the job. None if that is not known."""

    def info(self) -> JobInfo:
        return info_of(results.fetch(self._app.store, self.id))

    def result(self, timeout: Duration | None = None) -> T_co:
        """Wait for the job, also through an outage. Raises `JobFailed` or `JobCancelled`."""
        waits = self._waits(timeout)
        if self._app.backend.run_for_test and timeout != 0:
            self._app.backend.run_for_test(self.id)
        result = self._look()
        while result is _UNFINISHED:
            if (wait := next(waits, None)) is None:
                raise self._timed_out(timeout)
            result = self._outcome(wait.block(self._app))
        return result

    def children(self) -> list[Job[Any]]:
        """A flow's members in order, or the jobs of the specs that this one called or returned."""
        store = self._app.store
        flow = results.fetch(store, self.id, with_args=False)
        return [Job(self._app, one.id) for one in results.members(store, flow, with_args=False)]

    def cancel(self) -> Verdict:
        return self._control("cancel")

    def retry(self, *, from_step: str | None = None) -> Verdict:
        """Recorded steps are not run again, except `from_step` and those after it."""
        if from_step is None:
            return self._control("retry")
        return self._found(steps.retry_from(self._app.store, self.id, from_step))

    def send(
        self, topic: str, value: Any = None, *, id: str | None = None, type: Any = Any
    ) -> Verdict:
        """Give a value to the job's `receive`. A signal whose `id` it has had is dropped."""
        return steps.send(self._app, self.id, topic, value, id, type)

    def steps(self) -> list[StepInfo]:
        """What it has recorded, in order."""
        store = self._app.store
        return steps.steps_of(store, results.fetch(store, self.id, with_args=False))

    def logs(self) -> list[LogInfo]:
        """What its failed runs have logged, or with `keep_logs` all its runs, oldest first."""
        store = self._app.store
        return logs_of(store, results.fetch(store, self.id, with_args=False))

    def signals(self) -> list[SignalInfo]:
        """The signals that it has not read, oldest first."""
        store = self._app.store
        return steps.signals_of(store, results.fetch(store, self.id, with_args=False))

    def run_now(self) -> Verdict:
        """End the wait of a job that is delayed, snoozed, asleep or backing off."""
        store = self._app.store
        verdicts = store.transitions.control("run_now", [self.id] * is_key(self.id))
        return self._found(verdicts[0] if verdicts else Verdict.NOT_FOUND)

    def remove(self) -> Verdict:
        return self._control("remove")

    async def aresult(self, timeout: Duration | None = None) -> T_co:
        from jobyard.client.watcher import Wait, in_reader

        waits = self._waits(timeout)
        if self._app.backend.run_for_test and timeout != 0:
            await in_thread(partial(self._app.backend.run_for_test, self.id))
        now = time.monotonic()
        wait: Wait | None = Wait(self.id, now, now, self._is_expected)
        while wait:
            seen = await wait.suspend(self._app)
            if seen is None or (isinstance(seen, StoredJob) and seen.state.final):
                result = await in_reader(self._outcome, seen)
            else:
                result = self._outcome(seen)
            if result is not _UNFINISHED:
                return result
            wait = next(waits, None)
        raise await in_reader(self._timed_out, timeout)

    async def ainfo(self) -> JobInfo:
        return await in_thread(self.info)

    async def achildren(self) -> list[Job[Any]]:
        return await in_thread(self.children)

    async def acancel(self) -> Verdict:
        return await in_thread(self.cancel)

    async def aretry(self, *, from_step: str | None = None) -> Verdict:
        return await in_thread(partial(self.retry, from_step=from_step))

    async def asend(
        self, topic: str, value: Any = None, *, id: str | None = None, type: Any = Any
    ) -> Verdict:
        return await in_thread(partial(self.send, topic, value, id=id, type=type))

    async def asteps(self) -> list[StepInfo]:
        return await in_thread(self.steps)

    async def alogs(self) -> list[LogInfo]:
        return await in_thread(self.logs)

    async def asignals(self) -> list[SignalInfo]:
        return await in_thread(self.signals)

    async def arun_now(self) -> Verdict:
        return await in_thread(self.run_now)

    async def aremove(self) -> Verdict:
        return await in_thread(self.remove)

    def _look(self) -> T_co:
        self._outage: str | None = None
        try:
            job = results.fetch(self._app.store, self.id, with_args=False)
        except StoreUnavailable as error:
            return self._outcome(error)
        return self._outcome(job)

    def _outcome(self, seen: Seen) -> T_co:
        """The result, or `_UNFINISHED`. An outage or an unfinished job takes no I/O."""
        if seen is None:
            return self._look()
        result: T_co = _UNFINISHED
        self._outage = str(seen) if isinstance(seen, StoreUnavailable) else None
        if isinstance(seen, StoredJob):
            self._is_under_way = not (seen.state is State.READY or seen.size or seen.notes)
            try:
                if seen.state is State.COMPLETED:
                    result = results.result_value(self._app.store, self._app.tasks, seen)
                elif seen.state.final:
                    raise results.ending_error(self._app.store, seen)
            except StoreUnavailable as error:
                self._outage = str(error)
        return result

    def _is_expected(self) -> bool:
        return time.monotonic() <= self._expected_until

    def _waits(self, timeout: Duration | None) -> Iterator[Wait]:
        start = time.monotonic()
        end = math.inf if timeout is None else start + seconds("timeout", timeout)

        def waits() -> Iterator[Wait]:
            from jobyard.client.watcher import Wait  # Most producers never wait.

            waiter = running.get()
            while (now := time.monotonic()) < end:
                is_long = now >= start + _SUSPICIOUS_WAIT
                if waiter and is_long and not getattr(self, "_is_under_way", True):
                    _warn_of_deadlock(waiter.task, self.id)
                    waiter = None
                # A state cannot tell of a deadlock, so a task looks at the job now and then.
                until = min(end, now + _SUSPICIOUS_WAIT) if waiter else end
                yield Wait(self.id, start, until, self._is_expected)

        return waits()

    def _timed_out(self, timeout: Duration | None) -> ResultTimeout:
        limit = seconds("timeout", timeout)
        text = f"job {self.id} was not seen to end within {limit:g} s"
        # A caller that does not wait at all pays for no diagnosis.
        why = self._outage or (why_it_waits(self._app, self.id) if limit else None)
        return ResultTimeout(f"{text}: {why}" if why else text)

    def _control(self, action: Action) -> Verdict:
        return self._found(control(self._app.store, action, [self.id])[self.id])

    def _found(self, verdict: Verdict) -> Verdict:
        if verdict is Verdict.NOT_FOUND:
            raise JobNotFound(f"there is no job {self.id!r:.300}")
        return verdict

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Job {self.id}>"


def _warn_of_deadlock(task: str, awaited: str) -> None:
    from jobyard.log import log

    log.warning(
        "the task %r holds a slot while it waits for job %r, which may in turn be waiting "
        "for it. Use current().call or a pipeline, or return its spec",
        task,
        awaited,
    )


async def in_thread(work: Callable[[], T]) -> T:
    import asyncio  # asyncio is slow to import, and most producers never need it.

    return await asyncio.to_thread(work)
