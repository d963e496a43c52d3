"""What a worker's runners have produced, and the store has yet to hear."""

from __future__ import annotations

from collections import defaultdict
from time import monotonic
from typing import NamedTuple, Protocol

from msgspec import json

from jobyard.client.parts import AppParts
from jobyard.model import outcomes
from jobyard.model.failures import WorkerLost, failure_of
from jobyard.model.names import printable
from jobyard.model.records import ClaimedJob, Outcome
from jobyard.model.states import State
from jobyard.model.times import micros
from jobyard.worker import wire
from jobyard.worker.execution import outcome_of
from jobyard.worker.job_logs import JobLog
from jobyard.worker.logs import log, log_failure

_MOST_REASONS = 1000


class Asker(Protocol):
    """The runner of a job that asks."""

    held: dict[int, ClaimedJob]

    @property
    def is_receiving(self) -> bool: ...

    def answer(self, answers: list[wire.Answer]) -> None: ...


class Question(NamedTuple):
    """What a running job waits to be told."""

    job: ClaimedJob
    request: wire.Request
    serial: int
    asker: Asker


class PendingOutcomes:
    def __init__(self, app: AppParts, logs_failures: bool) -> None:
        self._app = app
        self._logs_failures = logs_failures
        self.outcomes: list[Outcome] = []
        self.questions: list[Question] = []
        self.progress: dict[int, str] = {}
        self.notes: dict[int, str] = {}
        self.logs = defaultdict[tuple[int, str], JobLog](JobLog)
        """By (seq, token)."""
        self.deferrals: set[str] = set()
        """The reasons for which this worker has deferred jobs."""
        self._clock_offset = 0

    def set_clock(self, store_now: int) -> None:
        self._clock_offset = store_now - micros(monotonic())

    def add(self, job: ClaimedJob, kind: int, text: str) -> None:
        """Add the outcome of an ending that a runner has reported, and has logged if it failed."""
        if kind == wire.DEFERRED:
            self.note_deferral(json.decode(text, type=tuple[str, str])[1])
        now = micros(monotonic()) + self._clock_offset
        self.outcomes.append(outcome_of(self._app, job, kind, text, now))

    def add_failure(self, job: ClaimedJob, error: Exception) -> None:
        """Log and add a failure that only the supervisor has seen, such as a crash."""
        policy = self._app.registry.policy_of(job)
        self.outcomes.append(outcome := outcomes.attempt_failed(job, failure_of(error), policy))
        if self._logs_failures:
            is_last = outcome.state is State.FAILED
            log_failure(job, error, str(error), None if is_last else policy.max_attempts)

    def fail_unless_rerun(self, job: ClaimedJob, how: str) -> bool:
        """For a job that has begun and was cut short. True if its task lets it not run again."""
        if self._app.tasks[job.task].rerun:
            return False
        error = WorkerLost(f"{how}, and its task has rerun=False")
        self.outcomes.append(outcomes.failed(job, failure_of(error)))
        if self._logs_failures:
            log_failure(job, error, str(error), None)
        return True

    def attach_logs(self, batch: list[Outcome]) -> None:
        for outcome in batch if self.logs else ():
            if written := self.logs.pop((outcome.job.seq, outcome.job.token), None):
                written.keep_with(outcome, self._app.tasks[outcome.job.task])

    def note(self, job: ClaimedJob, notes: outcomes.Notes) -> None:
        """Show this on a running job."""
        self.notes[job.seq] = job.notes = notes.encode()

    def note_deferral(self, reason: str) -> None:
        if reason not in self.deferrals and len(self.deferrals) < _MOST_REASONS:
            self.deferrals.add(reason)
            log.warning("deferring jobs, since this worker %s", printable(reason))
