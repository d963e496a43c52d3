"""One runner as its supervisor sees it: the jobs it holds, their deadlines, and its death."""

from __future__ import annotations

import math
import selectors
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from time import monotonic
from typing import NamedTuple

from msgspec import json

from jobyard.client.parts import AppParts
from jobyard.model import outcomes
from jobyard.model.definition import Mode
from jobyard.model.failures import Crash, Stack, Timeout, with_stack
from jobyard.model.job_records import MAX_RECORD_BYTES, Operation, RecordSummary
from jobyard.model.records import ClaimedJob, Outcome
from jobyard.model.states import State
from jobyard.model.times import SECOND
from jobyard.worker import wire
from jobyard.worker.hosts import RunnerHost
from jobyard.worker.logs import log
from jobyard.worker.pending import PendingOutcomes, Question
from jobyard.worker.pipes import RunnerPipes

STOP_TIMEOUT = 2.0
"""Seconds that a job has to stop before it counts as stuck."""

# Seconds for which a shared runner's event loop has not answered.
_INTERRUPT_AFTER = 0.75
_KILL_AFTER = 10

_decode_request = json.Decoder(wire.Request).decode
_HAS_RECORDED = RecordSummary(size=MAX_RECORD_BYTES).encode()
"""A rerun under the same claim must read the records, which may by then be of any size."""

_STUCK = outcomes.Notes(
    "it has not stopped, and its process is killed once the other jobs there have ended", alone=True
)
_STUCK_FOR_GOOD = outcomes.Notes("it has not stopped, and an embedded worker cannot kill it")


class Reason(Enum):
    """Why a job is being stopped."""

    TIMEOUT = auto()
    CANCELLED = auto()
    SHUTDOWN = auto()
    LOST = auto()


class OrphanedJobs(NamedTuple):
    """The jobs that a dead runner leaves without an outcome."""

    unstarted: list[ClaimedJob]
    suspects: list[ClaimedJob]
    """Jobs that were running side by side, so that any of them may have killed it."""
    how: str


@dataclass
class _Stopping:
    """A job that has been told to stop, and has not yet."""

    reason: Reason
    stuck_at: float
    stack: Stack = field(default_factory=list)
    is_heard: bool = False
    was_held_up: bool = False
    """The event loop stood still before it could be told."""
    is_stuck: bool = False
    ending: wire.Ending | None = None
    """Its function has ended so, and only daemon threads of its own are left."""


class Runner:
    """The supervisor's record of one runner."""

    def __init__(
        self,
        app: AppParts,
        pending: PendingOutcomes,
        selector: selectors.BaseSelector,
        start_host: Callable[[wire.Ends], RunnerHost],
        slots: int | None,
    ) -> None:
        """`slots` is None for a serial runner."""
        self._app = app
        self._pending = pending
        self._pipes = RunnerPipes(selector, self.read)
        try:
            self.host = start_host(self._pipes.ends)
        except OSError:
            self._pipes.close()
            raise
        self._serial = slots is None
        self.slots = 1
        self.jobs_left = 0
        """How many more it will start before it retires."""
        self.held: dict[int, ClaimedJob] = {}
        """Its jobs by serial, in the order sent, so those that have not begun are the last."""
        self._deadlines: dict[int, float] = {}
        self._seen_at: dict[int, float] = {}
        """When a job was first seen running. A killed runner cannot say how long it ran."""
        self._stopping: dict[int, _Stopping] = {}
        self._waiting_for: dict[int, str] = {}
        self._raised: dict[int, wire.Ending] = {}
        """How functions have ended whose jobs only wait for their leftovers to stop."""
        self.has_warned = False
        """The operator has been told that it is slow to start."""
        self.started_at = self._heard_at = self._interrupted_at = monotonic()
        self.is_up = False
        self.fault: str | None = None
        """Why it could not load the app, if it has said."""
        self.must_be_killed = False
        self.is_retiring = False
        """It has reached a limit, or holds work that will not stop. So it takes no new jobs, and
        goes once its others have ended.
        """
        self.is_blocked = False
        """A job holds up its event loop, so its free slots are of no use."""
        self.held_up: list[ClaimedJob] = []
        """Jobs that ran out of time behind one that blocked the loop, and must run again."""
        self.ended = self.busy_micros = 0
        """Jobs that ended, and the time they took, since the pool last looked."""
        if slots is not None:
            self.resize(slots)

    def resize(self, slots: int) -> None:
        self.slots = slots
        self._pipes.send(wire.Capacity(slots))

    @property
    def takes_jobs(self) -> bool:
        # A stop signal must find no other job to hit.
        is_leaving = self.must_be_killed or self.is_retiring or (self._serial and self._stopping)
        return self.is_up and not (is_leaving or self.is_blocked)

    @property
    def is_receiving(self) -> bool:
        """Whether some of its jobs have yet to cross the pipe."""
        return self._pipes.is_sending

    @property
    def received_at(self) -> float:
        """When it last took in a part of such jobs."""
        return self._pipes.made_room_at

    def give(self, jobs: list[ClaimedJob]) -> None:
        self.held.update(zip(self._pipes.send_jobs(jobs), jobs, strict=True))
        self.jobs_left -= len(jobs)

    def take_back(self) -> list[ClaimedJob]:
        jobs = [self.held.pop(serial) for serial in self._pipes.take_back()]
        self.jobs_left += len(jobs)
        return jobs

    def take_back_neglected(self) -> list[ClaimedJob]:
        """Take back the prefetched jobs that have waited too long to start."""
        self.is_blocked = not self._serial and self._pipes.has_unread_orders()
        return self.take_back()

    def first_unstarted(self) -> ClaimedJob | None:
        started = len(self.held) - self._pipes.unstarted()
        return next(islice(self.held.values(), started, None), None)

    # Reports

    def read(self) -> None:
        reports = self._pipes.read_reports()
        held, found = self.held, self._pending.outcomes
        before, micros = len(held), 0
        watched = self._deadlines or self._stopping or self._waiting_for
        for report in reports:
            micros += report.micros
            if report.kind == wire.COMPLETED and not watched:
                job = held.pop(report.serial)
                job.run_time = report.micros
                found.append(Outcome(job, State.COMPLETED, report.text))
            else:
                self._take_report(report.serial, report.kind, report.text, report.micros)
                watched = self._deadlines or self._stopping or self._waiting_for
        self.ended += before - len(held)
        self.busy_micros += micros
        self.must_be_killed |= self._pipes.hung_up

    def _take_report(self, serial: int, kind: int, text: str, run_time: int) -> None:
        job = self.held.get(serial)
        if kind == wire.UP:
            self.is_up, self.jobs_left = True, (int(text) if text else sys.maxsize) - len(self.held)
        elif kind == wire.RETIRING:
            self.is_retiring = True
            log.debug("replacing a runner that %s", text)
        elif kind == wire.BROKEN:
            # A thread of its own may keep it from exiting.
            self.fault, self.must_be_killed = text, True
        elif job is None:  # A thread has reported progress after its job's end.
            return
        elif kind == wire.ASKS:
            request = _decode_request(text)
            if isinstance(request, Operation):
                job.records = _HAS_RECORDED
                if request.is_recorded_by(None):  # Its timeout may be decided before the reply.
                    job.attempts = 0
            self._pending.questions.append(Question(job, request, serial, self))
        elif kind == wire.PROGRESS:
            self._pending.progress[job.seq] = text
        elif kind == wire.LOGGED:
            self._pending.logs[job.seq, job.token].add(text)
        elif kind == wire.STACK:
            if stopping := self._stopping.get(serial):
                stopping.stack, stopping.is_heard = json.decode(text, type=Stack), True
        elif kind == wire.WAITING:
            self._waiting_for[serial] = text
            is_alone = outcomes.notes_of(job.notes).alone
            self._pending.note(job, outcomes.Notes(f"it waits for {text}", alone=is_alone))
        elif kind == wire.HAS_RAISED:
            self._raised[serial] = json.decode(text, type=wire.Ending)
        elif kind == wire.LINGERING:
            wait = STOP_TIMEOUT if self._serial else 0  # A serial runner leaves by itself.
            stopping = _Stopping(Reason.SHUTDOWN, monotonic() + wait, is_heard=True)
            self._stopping.setdefault(serial, stopping).ending = json.decode(text, type=wire.Ending)
        elif kind == wire.STOPPED and self._serial:
            self.must_be_killed = True  # The job has stopped only once its subprocesses have.
        else:
            self._end(serial, (kind, text), run_time)

    def answer(self, answers: list[wire.Answer]) -> None:
        self._pipes.send(wire.Answers(answers))

    def _end(self, serial: int, ending: wire.Ending, run_time: int) -> None:
        job, stopping = self.held.pop(serial), self._stopping.pop(serial, None)
        job.run_time = None if ending[0] == wire.DEFERRED else run_time
        self._seen_at.pop(serial, None)
        waited_for = self._waiting_for.pop(serial, None)
        self._deadlines.pop(serial, None)
        kind, text = (stopping and stopping.ending) or ending
        is_blocker = (kind, text) == (wire.STOPPED, wire.BLOCKING)
        if is_blocker:
            job.notes = outcomes.ALONE.encode()
        reason = stopping.reason if stopping else Reason.SHUTDOWN
        raised = self._raised.pop(serial, None)
        if kind != wire.STOPPED:
            self._pending.add(job, kind, text)
        elif raised and reason in (Reason.TIMEOUT, Reason.SHUTDOWN):
            self._pending.add(job, *raised)
        elif stopping and stopping.was_held_up and not is_blocker:
            if not self._pending.fail_unless_rerun(job, "another job blocked the job's event loop"):
                self.held_up.append(job)
        elif stopping and reason is Reason.TIMEOUT:
            message = outcomes.timeout_message(self._app.registry.policy_of(job))
            message += f", as it waited for {waited_for}" if waited_for else ""
            is_dumped = is_blocker or not stopping.is_heard
            stack = self._pipes.read_stack() if is_dumped else stopping.stack
            self._pending.add_failure(job, with_stack(Timeout(message), stack))
        elif reason is Reason.LOST:
            self._pending.logs.pop((job.seq, job.token), None)
        elif reason is Reason.CANCELLED:
            self._pending.outcomes.append(outcomes.cancelled(job))
        elif reason is Reason.SHUTDOWN and not self._pending.fail_unless_rerun(
            job, "the job's worker stopped it as it left"
        ):
            self._pending.outcomes.append(outcomes.handed_back(job))

    # Stopping

    def overdue(self, now: float) -> list[ClaimedJob]:
        """Find the running jobs that are out of time. A job gets its deadline when seen here."""
        self._pipes.flush()
        self.read()
        self.is_blocked = self.is_blocked and self._pipes.has_unread_orders()
        late = []
        for serial in islice(self.held, len(self.held) - self._pipes.unstarted()):
            deadline = self._deadlines.get(serial)
            if deadline is None:
                timeout = self._app.registry.policy_of(self.held[serial]).timeout
                self._seen_at[serial] = monotonic()
                self._deadlines[serial] = monotonic() + (timeout or math.inf)
            elif deadline <= now and serial not in self._stopping:
                late.append(self.held[serial])
        if self._stopping:
            self._watch_stopping(now)
        self.must_be_killed |= self.host.has_ended()
        return late

    def _watch_stopping(self, now: float) -> None:
        stuck = {serial: one for serial, one in self._stopping.items() if one.stuck_at <= now}
        if self._serial:
            self.must_be_killed |= bool(stuck)
            return
        if can_kill := self.host.killable:
            self.must_be_killed |= len(stuck) == len(self.held) or self._is_loop_stuck(now)
        for serial, stopping in stuck.items():
            if stopping.is_heard and not stopping.is_stuck:
                stopping.is_stuck, self.is_retiring = True, self.is_retiring or can_kill
                self._pending.note(self.held[serial], _STUCK if can_kill else _STUCK_FOR_GOOD)

    def _is_loop_stuck(self, now: float) -> bool:
        """Whether the event loop has stopped reading orders. This interrupts what blocks it."""
        self._heard_at = max(self._heard_at, self.received_at)
        if not self._pipes.has_unread_orders():
            self._heard_at = now
            self._pipes.send(wire.Capacity(self.slots))
        unheard = [serial for serial, one in self._stopping.items() if not one.is_heard]
        if now > max(self._heard_at, self._interrupted_at) + _INTERRUPT_AFTER:
            self._interrupted_at = now
            for serial in unheard if len(self.held) > 1 else ():
                self._stopping[serial].was_held_up = self._may_be_victim(serial)
            self._pipes.read_stack()  # An earlier stack dump would be taken for this one.
            self.host.interrupt()
        # Without an async job nothing blocks the loop, though busy threads may starve it.
        is_urgent = unheard and any(map(self._is_async, self.held))
        return now > self._heard_at + (STOP_TIMEOUT if is_urgent else _KILL_AFTER)

    def stop(self, reasons: dict[tuple[int, str], Reason]) -> None:
        """Stop the jobs named by (seq, token). Call `take_back` first, so that all have begun."""
        for serial, job in self.held.items():
            reason = reasons.get((job.seq, job.token))
            if reason and serial not in self._stopping:
                if not self._stopping:
                    self._heard_at = monotonic()
                self._stopping[serial] = _Stopping(reason, monotonic() + STOP_TIMEOUT)
                if self._serial:
                    self.host.interrupt()
                else:
                    self._pipes.send(wire.Stop(serial))

    def _is_async(self, serial: int) -> bool:
        return self._app.tasks[self.held[serial].task].mode is Mode.ASYNC

    def _may_be_victim(self, serial: int) -> bool:
        """Whether the job may have run out of time only because a neighbour blocked the loop."""
        return self._stopping[serial].reason is Reason.TIMEOUT and self._is_async(serial)

    # Leaving

    def reap(self) -> OrphanedJobs:
        """Kill it, and account for every job that it held."""
        crashed = self._pipes.hung_up or self.host.has_ended()
        unstarted = self.take_back()
        how = self.host.kill()
        self.read()
        is_alone, suspects, now = len(self.held) == 1, [], monotonic()
        for serial, job in list(self.held.items()):
            stopping = self._stopping.get(serial)
            job.run_time = int((now - self._seen_at.get(serial, now)) * SECOND)
            if not self._serial and (is_alone or (stopping and stopping.is_heard)):
                job.notes = outcomes.ALONE.encode()
            if stopping and (is_alone or stopping.is_heard or not self._may_be_victim(serial)):
                stopping.was_held_up = False
                self._end(serial, (wire.STOPPED, ""), job.run_time)
            elif self._pending.fail_unless_rerun(job, f"the job's process {how}"):
                continue
            elif is_alone and crashed and self.host.killable:
                self._pending.add_failure(job, Crash(f"the job's process {how}"))
            else:
                suspects.append(job)
        self.held = {}
        self._pipes.close()
        return OrphanedJobs(unstarted, suspects + self.held_up, how)

    def dismiss(self) -> None:
        """Let it close its resources and leave."""
        self._pipes.send(wire.Leave())
        self._pipes.close()
