"""One runner as its supervisor sees it: the jobs it holds, their deadlines, and its death."""

from __future__ import annotations

import math
import selectors
from collections.abc import Callable
from enum import Enum, auto
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from jobyard.model import outcomes
from jobyard.model.definition import Mode
from jobyard.model.failures import failure
from jobyard.model.records import Claimed, Outcome
from jobyard.model.states import State
from jobyard.worker import wire
from jobyard.worker.bodies import Body
from jobyard.worker.execution import outcome_of
from jobyard.worker.link import Link

if TYPE_CHECKING:
    from jobyard.app import App

PATIENCE = 2.0
"""Seconds that a job has to stop before its runner is killed."""


class Reason(Enum):
    TIMEOUT = auto()
    CANCELLED = auto()
    SHUTDOWN = auto()
    LOST = auto()


class Harvest:
    """What runners have produced and the store has yet to hear."""

    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []
        self.progress: dict[int, str] = {}


class Remains(NamedTuple):
    """The jobs that a dead runner leaves without an outcome."""

    unstarted: list[Claimed]
    suspects: list[Claimed]
    """They shared the runner, so any of them may be to blame."""
    culprit: Claimed | None
    how: str


class _Stopping(NamedTuple):
    reason: Reason
    kill_at: float


class Runner:
    def __init__(
        self,
        app: App,
        harvest: Harvest,
        selector: selectors.BaseSelector,
        embody: Callable[[wire.Ends], Body],
        slots: int | None,
    ) -> None:
        """`slots` is None for a serial runner."""
        self._app = app
        self._harvest = harvest
        self._link = Link(selector, self.read)
        try:
            self.body = embody(self._link.ends)
        except OSError:
            self._link.close()
            raise
        self._serial = slots is None
        self.slots = 1
        self.held: dict[int, Claimed] = {}
        """By serial, in the order sent, so those that have not begun are the last."""
        self._deadlines: dict[int, float] = {}
        self._stopping: dict[int, _Stopping] = {}
        self.is_up = False
        self.must_go = False
        self.is_blocked = False
        """A job holds up its event loop, so its free slots are of no use."""
        self.ended = self.busy_micros = 0
        """Jobs that ended, and the time they took, since the pool last looked."""
        if slots is not None:
            self.resize(slots)

    def resize(self, slots: int) -> None:
        self.slots = slots
        self._link.send(wire.Capacity(slots))

    @property
    def takes_jobs(self) -> bool:
        # A stop signal must find no other job to hit.
        return not (self.must_go or self.is_blocked or (self._serial and self._stopping))

    def give(self, jobs: list[Claimed]) -> None:
        self.held.update(zip(self._link.send_jobs(jobs), jobs, strict=True))

    def take_back(self) -> list[Claimed]:
        return [self.held.pop(serial) for serial in self._link.take_back()]

    def take_back_neglected(self) -> list[Claimed]:
        """For jobs that have waited too long."""
        self.is_blocked = not self._serial and self._link.has_unread_orders()
        return self.take_back()

    def first_unstarted(self) -> Claimed | None:
        started = len(self.held) - self._link.unstarted()
        return next(islice(self.held.values(), started, None), None)

    def read(self) -> None:
        reports = self._link.read_reports()
        held, found = self.held, self._harvest.outcomes
        before, micros = len(held), 0
        watched = self._deadlines or self._stopping
        for report in reports:
            micros += report.micros
            if report.kind == wire.COMPLETED and not watched:
                found.append(Outcome(held.pop(report.serial), State.COMPLETED, report.text))
            else:
                self._take_report(report)
                watched = self._deadlines or self._stopping
        self.ended += before - len(held)
        self.busy_micros += micros
        self.must_go |= self._link.hung_up

    def _take_report(self, report: wire.Report) -> None:
        if report.kind == wire.UP:
            self.is_up = True
        elif report.kind == wire.PROGRESS:
            if job := self.held.get(report.serial):
                self._harvest.progress[job.key] = report.text
        elif report.kind == wire.STOPPED and self._serial:
            self.must_go = True  # The job has stopped only once its subprocesses have.
        else:
            job = self.held.pop(report.serial)
            self._deadlines.pop(report.serial, None)
            stopping = self._stopping.pop(report.serial, None)
            if report.kind == wire.STOPPED:
                self._stopped(job, stopping.reason if stopping else Reason.SHUTDOWN)
            else:
                self._harvest.outcomes.append(outcome_of(self._app, job, report.kind, report.text))

    def _stopped(self, job: Claimed, reason: Reason) -> None:
        if reason is Reason.TIMEOUT:
            self._harvest.outcomes.append(outcomes.timed_out(job, self._app.policy_of(job)))
        elif reason is Reason.CANCELLED:
            self._harvest.outcomes.append(outcomes.cancelled(job))
        elif reason is Reason.SHUTDOWN:
            self._harvest.outcomes.append(outcomes.handed_back(job))

    def overdue(self, now: float) -> list[Claimed]:
        """Look over the running jobs. Only one that is seen by such a look gets a deadline."""
        self._link.flush()
        self.read()
        self.is_blocked = self.is_blocked and self._link.has_unread_orders()
        late = []
        for serial in islice(self.held, len(self.held) - self._link.unstarted()):
            deadline = self._deadlines.get(serial)
            if deadline is None:
                timeout = self._app.policy_of(self.held[serial]).timeout
                self._deadlines[serial] = monotonic() + (timeout or math.inf)
            elif deadline <= now and serial not in self._stopping:
                late.append(self.held[serial])
        ignored = any(stopping.kill_at <= now for stopping in self._stopping.values())
        self.must_go |= (ignored and self.body.killable) or self.body.has_ended()
        return late

    def stop(self, reasons: dict[tuple[int, str], Reason]) -> None:
        """Stop the jobs named by (key, token). Call `take_back` first, so that all have begun."""
        for serial, job in self.held.items():
            reason = reasons.get((job.key, job.token))
            if reason and serial not in self._stopping:
                self._stopping[serial] = _Stopping(reason, monotonic() + PATIENCE)
                if self._serial:
                    self.body.interrupt()
                else:
                    self._link.send(wire.Stop(serial))

    def bury(self) -> Remains:
        """Kill it, and account for every job that it held."""
        crashed = self._link.hung_up or self.body.has_ended()
        unstarted = self.take_back()
        how = self.body.kill()
        self.read()
        self._link.close()
        alone = len(self.held) == 1
        suspects, culprit = [], None
        for serial, job in self.held.items():
            stopping = self._stopping.get(serial)
            if stopping and (alone or not self._may_be_victim(job, stopping.reason)):
                self._stopped(job, stopping.reason)
            elif alone and crashed and self.body.killable:
                error = failure("Crash", f"the job's process {how}")
                outcome = outcomes.attempt_failed(job, error, self._app.policy_of(job))
                self._harvest.outcomes.append(outcome)
            else:
                suspects.append(job)
                continue
            culprit = job if alone else None
        self.held = {}
        return Remains(unstarted, suspects, culprit, how)

    def _may_be_victim(self, job: Claimed, reason: Reason) -> bool:
        """An async job can run out of time because a neighbour blocks the loop."""
        return reason is Reason.TIMEOUT and self._app.tasks[job.task].mode is Mode.ASYNC

    def dismiss(self) -> None:
        """Let it close its resources and leave."""
        self._link.send(wire.Leave())
        self._link.close()
