"""Running jobs in a test's own thread, on a fresh store whose clock skips every wait."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any, Self, TypeVar

from msgspec import UNSET

from jobyard.client.context import JobContext
from jobyard.client.listing import jobs_matching, pages
from jobyard.client.parts import AppParts
from jobyard.client.task import BoundTask
from jobyard.model import outcomes
from jobyard.model.definition import Mode
from jobyard.model.errors import InvalidJob, JobyardError, ResultTimeout
from jobyard.model.fields import StoredJob
from jobyard.model.info import JobInfo
from jobyard.model.job_records import OPERATION_KINDS, Operation
from jobyard.model.planning import plan
from jobyard.model.records import (
    Claim,
    ClaimedJob,
    ClaimRequest,
    LeaseStatus,
    Outcome,
    Query,
    Retention,
)
from jobyard.model.specs import Spec
from jobyard.model.states import State
from jobyard.model.times import DAY, Duration, time_until
from jobyard.model.values import codec, text
from jobyard.stores.contract import MAX_BATCH
from jobyard.stores.sqlite import store_on
from jobyard.stores.sqlite.database import SqliteDatabase
from jobyard.worker import wire
from jobyard.worker.completer import add_on_failure
from jobyard.worker.declarations import Declarations
from jobyard.worker.execution import Executor, job_variables, outcome_of
from jobyard.worker.job_logs import JobLog
from jobyard.worker.loading import import_included
from jobyard.worker.stopping import Suspended
from jobyard.worker.wire import Ending

T = TypeVar("T")

_FOR_EVER = 36_500 * DAY
_MOST_RUNS = 10_000
"""Of one job, with no record made between them."""


class _CalledContext(JobContext):
    """The context of a job that is not stored."""

    previous_json: str | None = None

    def _read_previous(self, annotation: Any) -> str | None:
        return self.previous_json

    def _read_cause(self) -> None:
        return None

    def sleep(self, name: str, duration: Duration | datetime) -> None:
        """It is skipped."""

    def asleep(self, name: str, duration: Duration | datetime) -> Coroutine[Any, Any, None]:
        return asyncio.sleep(0)


class Testing(Executor):
    __test__ = False  # Not a test class, whatever pytest makes of the name.
    interruptions = (KeyboardInterrupt,)

    def __init__(self, app: AppParts, replay: bool = False) -> None:
        super().__init__(app)
        self._replays = replay
        self._logs = defaultdict[int, JobLog](JobLog)

    def __enter__(self) -> Self:
        import_included(self.app)
        namespace, retention = self.app.settings.namespace, Retention(_FOR_EVER, _FOR_EVER)
        self._database = SqliteDatabase("memory://", namespace)
        self._store = store_on(self._database, retention)
        self._outer_store = self.app.backend.swap_store(self._store)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._outer_run, self.app.backend.run_for_test = (
            self.app.backend.run_for_test,
            self._run_until_ended,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self.app.backend.run_for_test = self._outer_run
        self.app.backend.swap_store(self._outer_store)
        if self._loop:
            self._await(self.scope.close_async())
            self._loop.close()
        self.scope.close()

    def enqueued(self, task: BoundTask[..., Any] | str | None = None) -> list[JobInfo]:
        """The jobs enqueued so far, oldest first, whether or not they have run."""
        name = task.name if isinstance(task, BoundTask) else task
        return list(jobs_matching(self.app.store, Query(task=name, oldest_first=True)))

    def run(self, *, timeouts: bool = True) -> int:
        """Run jobs until none can go on, and return how many runs that took.

        With `timeouts=False`, a job also stays in a `receive` that has a timeout.
        """
        return self._run(lambda: False, timeouts)

    def _run_until_ended(self, id: str) -> None:
        """Run jobs until this one has ended, since a test waits for it and has no worker."""

        def has_ended() -> bool:
            return all(job.state.final for job in self.app.store.queries.get([id]))

        self._run(has_ended, timeouts=True)
        if has_ended():
            return
        waiting = (
            job for job in self._jobs_in(State.BLOCKED) if job.is_waiting and not job.is_flow
        )
        if job := next(waiting, None):
            why = f"job {job.id} ({job.task}) is stopped: {outcomes.notes_of(job.notes).note}"
            raise ResultTimeout(f"job {id} cannot end, as {why}. Send that first")
        if not self._jobs_in(State.RUNNING):
            raise ResultTimeout(f"job {id} cannot end, as a pause or a group holds up every job")

    def _jobs_in(self, state: State) -> list[StoredJob]:
        return [
            job for page in pages(self._store, Query(states=[state]), MAX_BATCH) for job in page
        ]

    def _run(self, is_done: Callable[[], bool], timeouts: bool) -> int:
        store, runs = self.app.store, Counter[tuple[str, str | None]]()
        declarations = Declarations(self.app)
        declarations.read_app([])
        declarations.reconcile()
        while not is_done():
            swept = store.transitions.sweep()
            request = ClaimRequest(
                store.queries.ready_queues(), f"test:{os.urandom(8).hex()}", DAY, 1
            )
            claim = store.transitions.claim(request)
            if claim.jobs:
                (job,) = claim.jobs
                runs[key := (job.id, job.records)] += 1
                if runs[key] > _MOST_RUNS:
                    raise JobyardError(f"{job.task} has run {_MOST_RUNS:,} times without ending")
                add_on_failure(self.app, outcome := self._outcome(job, claim.now))
                if written := self._logs.pop(job.seq, None):
                    written.keep_with(outcome, self.app.tasks[job.task])
                store.transitions.settle([outcome])
            elif (wait := self._next_wait(claim, timeouts)) is not None:
                self._database.time_skipped += wait
            elif not swept.more:
                break
        return runs.total()

    def _next_wait(self, claim: Claim, timeouts: bool) -> int | None:
        waits = [claim.retry_in, claim.sweep_in]
        if not timeouts:
            scheduled = self._jobs_in(State.SCHEDULED)
            waits[1:] = [time_until(job.wake_at, claim.now) for job in scheduled]
        return min((wait for wait in waits if wait is not None), default=None)

    def _outcome(self, job: ClaimedJob, now: int) -> Outcome:
        if job.task not in self.app.tasks:
            return outcomes.unknown_task(job, now)
        context = JobContext(self, job)
        if self.app.tasks[job.task].mode is Mode.ASYNC:
            ending = self._await(self.aattempt(context))
        else:
            self._open_resources()
            ending = self.attempt(context, job_variables()())
        context.has_ended = True
        if ending[0] == wire.STOPPED:  # The job has cancelled itself.
            return outcomes.cancelled(job)
        return outcome_of(self.app, job, *ending, now)

    def call(self, spec: Spec[T], *, previous: Any = UNSET, attempt: int = 1) -> T:
        """Run one task now, storing nothing. Returns what it returns, and raises what it raises."""
        new = plan(spec, self.app.tasks)[0]
        template = new.template
        if spec.flow or template.task not in self.app.tasks:
            raise InvalidJob(
                f"call() takes a spec of one of the app's tasks, not {template.task!r}"
            )
        identity = (0, new.id, template.task, new.args)
        ours = (template.options, attempt - 1, template.priority, template.group)
        job = ClaimedJob(*identity, *ours, None, None, 0, 0, 0, 0, 1, template.queue, "")
        context = _CalledContext(self, job)
        if previous is not UNSET:
            context.previous_json = self._as_stored(previous)
        result: T
        try:
            if self.app.tasks[job.task].mode is Mode.ASYNC:
                result = self._await(self.ainvoke(context))
            else:
                self._open_resources()
                result = self.invoke(context, job_variables()())
        except Suspended as suspended:
            error = suspended.__cause__
        else:
            return result
        raise error or JobyardError(f"{job.task} has to wait; enqueue it, and use run()")

    def ask(self, context: JobContext, request: wire.Request) -> wire.Answer:
        if isinstance(context, _CalledContext):
            return wire.Answer(0)
        if not isinstance(request, Operation):
            return wire.Answer(
                0, None, self._store.queries.records([context.job.seq], OPERATION_KINDS)
            )
        (reply,) = self._store.transitions.record([(context.job, request)])
        if reply.status is not LeaseStatus.HELD:
            context.is_stopped = True
        return wire.Answer(0, reply.ending)

    def after_record(self, context: JobContext) -> Ending | None:
        is_forced = self._replays and not isinstance(context, _CalledContext)
        return (wire.HANDED_BACK, "") if is_forced else None

    def _as_stored(self, value: Any) -> str:
        """The value as it would be read back. With no task at hand, its class is its annotation."""
        with contextlib.suppress(InvalidJob):
            return codec.dump(self.app.tasks.codecs.converter(type(value)), value, "previous")
        return text.encode(value, "previous")

    def report_progress(self, context: JobContext, progress: str) -> None:
        self._store.transitions.heartbeat([context.job], DAY, {context.job.seq: progress})

    def report_log(self, context: JobContext, text: str) -> None:
        if not isinstance(context, _CalledContext):
            self._logs[context.job.seq].add(text)

    def _open_resources(self) -> None:
        if self.scope.lacks_async(self.app.registry.resources):
            self._await(self.scope.open_async(self.app.registry.resources))

    def _await(self, work: Coroutine[Any, Any, T]) -> T:
        loop = self._loop = self._loop or asyncio.new_event_loop()
        here = asyncio._get_running_loop()
        if loop.is_running() and here is not loop:  # An async job awaits this one's result.
            return asyncio.run_coroutine_threadsafe(work, loop).result()
        run = asyncio.run if loop.is_running() else loop.run_until_complete
        if here is None:
            return run(work)
        # An async test, or an async job that blocks for a result, has a loop on this thread.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, run, work).result()
