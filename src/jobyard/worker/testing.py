"""Running jobs in a test's own thread, on a fresh store whose clock skips every wait."""

from __future__ import annotations

import asyncio
import contextvars
import os
from collections import Counter
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from msgspec import UNSET

from jobyard.client.context import JobContext
from jobyard.client.task import BoundTask
from jobyard.model import codec, outcomes
from jobyard.model.definition import Mode
from jobyard.model.errors import InvalidJob, JobyardError
from jobyard.model.info import JobInfo
from jobyard.model.planning import plan
from jobyard.model.records import Claimed, ClaimRequest, Outcome, Retention
from jobyard.model.specs import Spec
from jobyard.model.times import DAY
from jobyard.stores.sql.sqlite import SqliteStore
from jobyard.worker.execution import Executor, outcome_of
from jobyard.worker.loading import import_included

T = TypeVar("T")

_FOR_EVER = 36_500 * DAY
_MOST_RUNS = 10_000


class _CalledContext(JobContext):
    """The context of a job that is not stored."""

    previous_json: str | None = None

    def _previous_json(self) -> str | None:
        return self.previous_json

    @property
    def cause(self) -> None:
        return None


class Testing(Executor):
    __test__ = False  # Not a test class, whatever pytest makes of the name.
    interruptions = (KeyboardInterrupt,)

    def __enter__(self) -> Self:
        import_included(self.app)
        namespace, retention = self.app.settings.namespace, Retention(_FOR_EVER, _FOR_EVER)
        self._store = SqliteStore("memory://", namespace, retention)
        self._real_store = self.app.swap_store(self._store)
        self._loop: asyncio.AbstractEventLoop | None = None
        return self

    def __exit__(self, *_: object) -> None:
        self.app.swap_store(self._real_store)
        if self._loop:
            self._await(self.scope.close_async())
            self._loop.close()
        self.scope.close()

    def enqueued(self, task: BoundTask[..., Any] | str | None = None) -> list[JobInfo]:
        """The jobs enqueued so far, oldest first, whether or not they have run."""
        name = task.name if isinstance(task, BoundTask) else task
        return list(self.app.jobs(task=name))[::-1]

    def run(self) -> int:
        """Run jobs until none is left, and return how many runs that took."""
        store, runs = self.app.store, Counter[str]()
        while True:
            swept = store.sweep()
            request = ClaimRequest(store.ready_queues(), f"test:{os.urandom(8).hex()}", DAY, 1)
            claim = store.claim(request)
            waits = [wait for wait in (claim.retry_in, claim.sweep_in) if wait is not None]
            if claim.jobs:
                (job,) = claim.jobs
                runs[job.id] += 1
                if runs[job.id] > _MOST_RUNS:
                    raise JobyardError(f"{job.task} has run {_MOST_RUNS:,} times without ending")
                store.settle([self._outcome(job, claim.now)])
            elif waits:
                self._store.time_skipped += min(waits)
            elif not swept.more:
                return runs.total()

    def _outcome(self, job: Claimed, now: int) -> Outcome:
        if job.task not in self.app.tasks:
            return outcomes.unknown_task(job, now)
        context = JobContext(self, job)
        if self.app.tasks[job.task].mode is Mode.ASYNC:
            return outcome_of(self.app, job, *self._await(self.aattempt(context)))
        self._open_resources()
        return outcome_of(self.app, job, *self.attempt(context))

    def call(self, spec: Spec[T], *, previous: Any = UNSET, attempt: int = 1) -> T:
        """Run one task now, storing nothing. Returns what it returns, and raises what it raises."""
        new = plan(spec, self.app.tasks)[0]
        profile = new.profile
        if spec.flow or profile.task not in self.app.tasks:
            raise InvalidJob(f"call() takes a spec of one of the app's tasks, not {profile.task!r}")
        ours = (profile.options, attempt - 1, profile.priority, profile.group)
        job = Claimed(0, new.id, profile.task, new.args, *ours, None, 0, profile.queue, "")
        context = _CalledContext(self, job)
        if previous is not UNSET:
            context.previous_json = codec.encode(previous, "previous")
        result: T
        if self.app.tasks[job.task].mode is Mode.ASYNC:
            result = self._await(self.ainvoke(context))
        else:
            self._open_resources()
            result = self.invoke(context, contextvars.copy_context())
        return result

    def report_progress(self, context: JobContext, progress: str) -> None:
        self._store.heartbeat([context.job], DAY, {context.job.key: progress})

    def _open_resources(self) -> None:
        if self.scope.lacks_async(self.app.resources):
            self._await(self.scope.open_async(self.app.resources))

    def _await(self, work: Coroutine[Any, Any, T]) -> T:
        loop = self._loop = self._loop or asyncio.new_event_loop()
        if asyncio._get_running_loop() is None:
            return loop.run_until_complete(work)
        # An async test already has a loop on this thread.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(
                contextvars.copy_context().run, loop.run_until_complete, work
            ).result()
