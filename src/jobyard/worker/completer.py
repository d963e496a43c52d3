"""Telling the store what has become of a worker's jobs."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from time import monotonic

from jobyard.client.parts import AppParts
from jobyard.model.planning import plan_on_failure
from jobyard.model.records import ClaimedJob, Outcome
from jobyard.model.states import State
from jobyard.model.times import micros
from jobyard.stores.settling import Refused, Settler
from jobyard.worker.leases import Leases
from jobyard.worker.logs import log
from jobyard.worker.pending import PendingOutcomes
from jobyard.worker.threads import LoopLock, start_thread

Observer = Callable[[list[Outcome]], None]

_Answer = tuple[list[Outcome], list[Outcome]]
"""The outcomes whose tokens were stale, and those whose jobs or flows were busy."""

_MOST_OUTCOMES = 2500
_MOST_BYTES = 8 * 2**20
# Seconds before an outcome is tried again.
_AFTER_REFUSAL = 1.5
_AFTER_BUSY = 0.01


class Completer:
    """It writes pending outcomes to the store in batches. Call it with the loop's lock."""

    def __init__(
        self, app: AppParts, pending: PendingOutcomes, leases: Leases, lock: LoopLock
    ) -> None:
        self._app, self._pending, self._leases, self._lock = app, pending, leases, lock
        self._settler = Settler(micros(app.settings.lease))
        self._batch_size = _MOST_OUTCOMES
        """It is halved while the store refuses a batch, until the outcome at fault is alone."""
        self._was_too_heavy = False
        self._refused: deque[tuple[float, Outcome]] = deque()
        """Outcomes that the store has refused alone, each with when to try it again."""
        self._busy: list[Outcome] = []
        """Outcomes whose jobs or flows another transaction had locked."""
        self._busy_until = 0.0
        self._under_way: tuple[list[Outcome], Future[_Answer]] | None = None
        self.observers: list[Observer] = []
        """Called on the supervisor's thread with each batch of outcomes that the store took."""

    @property
    def unsettled(self) -> int:
        return len(self._pending.outcomes) + len(self._refused) + len(self._busy)

    def jobs(self) -> Iterator[ClaimedJob]:
        """Those whose outcomes the store has yet to take."""
        refused = (outcome for _, outcome in self._refused)
        return (outcome.job for outcome in (*self._pending.outcomes, *refused, *self._busy))

    @property
    def is_settling(self) -> bool:
        """Whether a batch is under way, which no other may pass."""
        return self._under_way is not None

    @property
    def is_behind(self) -> bool:
        """Whether more outcomes wait than a batch takes, so that claiming would pile them up."""
        is_heavy = self._was_too_heavy and bool(self._pending.outcomes)
        return is_heavy or self.unsettled - len(self._busy) > 2 * _MOST_OUTCOMES

    @property
    def locked_queues(self) -> set[str]:
        """Those from which claiming would pile up outcomes that wait for a lock."""
        busy = self._busy if len(self._busy) > _MOST_OUTCOMES else ()
        return {outcome.job.queue for outcome in busy}

    @property
    def retry_at(self) -> float:
        """When `retry` will have something to do."""
        if self._under_way:
            return 0 if self._under_way[1].done() else math.inf
        refused_until = self._refused[0][0] if self._refused else math.inf
        return min(refused_until, self._busy_until if self._busy else math.inf)

    def settle(self) -> None:
        """Write one batch."""
        batch = self._next_batch()
        self._close(batch, partial(self._write, batch))

    def retry(self) -> None:
        """Take the answer to `start_settling`, and take up the outcomes that were not written."""
        if self._under_way:
            batch, answer = self._under_way
            if not answer.done():
                return
            self._under_way = None
            if not answer.cancelled():
                self._close(batch, answer.result)
        now = monotonic()
        if self._busy and self._busy_until <= now:
            count = max(1, _MOST_OUTCOMES - len(self._pending.outcomes))
            self._pending.outcomes += self._busy[:count]
            del self._busy[:count]
            self._busy_until = now + _AFTER_BUSY
        if self._refused and self._refused[0][0] <= now:
            self._pending.outcomes.insert(0, outcome := self._refused.popleft()[1])
            self._close([outcome], partial(self._write, [outcome]))

    def start_settling(
        self, most: int, run: Callable[[Callable[[], None]], None], on_end: Callable[[], None]
    ) -> None:
        """Write one batch from another thread, through `run`. `retry` takes the answer."""
        batch, answer = self._next_batch(most), Future[_Answer]()
        answer.add_done_callback(lambda _: on_end())

        def write() -> None:
            try:
                answer.set_result(self._write(batch))
            except Refused as refusal:
                answer.set_exception(refusal)

        def write_or_cancel() -> None:
            run(write)
            answer.cancel()  # Unless it has an answer, `run` has dealt with an outage.

        # An executor would refuse the work once the program's main thread has ended.
        start_thread("settle", write_or_cancel)
        self._under_way = batch, answer

    def _next_batch(self, most: int = _MOST_OUTCOMES) -> list[Outcome]:
        batch = self._pending.outcomes[: min(most, self._batch_size)]
        size = len(batch)
        self._pending.attach_logs(batch)
        self._was_too_heavy = len(_within_size(batch)) < size
        # A later claim of the job must not show this run's notes.
        if self._pending.notes:
            for outcome in batch:
                self._pending.notes.pop(outcome.job.seq, None)
        return batch

    def _write(self, batch: list[Outcome]) -> _Answer:
        busy: list[Outcome] = []
        if progress := self._pending.progress:
            self._leases.heartbeat([one.job for one in batch if one.job.seq in progress])
            unsent = set(progress)
            busy = [one for one in batch if one.job.seq in unsent]
            batch = [one for one in batch if one.job.seq not in unsent]
        for outcome in batch:
            if outcome.error:
                add_on_failure(self._app, outcome)
        return self._settler.settle(self._app.store, batch, busy), busy

    def _close(self, batch: list[Outcome], write: Callable[[], _Answer]) -> None:
        """Forget outcomes that the store has answered for. Until then they are kept."""
        try:
            with self._lock.released():
                stale, busy = write()
        except Refused:
            self._batch_size = max(1, len(batch) // 2)
            if len(batch) == 1:
                self._refused.append((monotonic() + _AFTER_REFUSAL, self._pending.outcomes.pop(0)))
            return
        self._batch_size = min(_MOST_OUTCOMES, 2 * self._batch_size)
        del self._pending.outcomes[: len(batch)]
        if busy and not self._busy:
            self._busy_until = monotonic() + _AFTER_BUSY
        self._busy += busy
        if stale:
            log.warning("the store no longer held %d jobs for this worker", len(stale))
        if unwritten := {*map(id, stale), *map(id, busy)}:
            batch = [outcome for outcome in batch if id(outcome) not in unwritten]
        if log.isEnabledFor(logging.DEBUG):
            for outcome in batch:
                log.debug("job %r is now %s", outcome.job.id, outcome.state)
        for observe in self.observers:
            with self._lock.released():
                observe(batch)


def add_on_failure(app: AppParts, outcome: Outcome) -> None:
    """Give a job that has failed the follow-up that its task has in this code."""
    job = outcome.job
    if outcome.state is State.FAILED and outcome.on_failure is None and job.task in app.tasks:
        try:
            outcome.on_failure = plan_on_failure(job, app.tasks)
        except Exception:  # The store then adds the declared follow-up, without the hooks.
            log.exception("the on_failure of job %r cannot be planned", job.id)


def _within_size(batch: list[Outcome]) -> list[Outcome]:
    while len(batch) > 1 and _weight(batch) > _MOST_BYTES:
        del batch[len(batch) // 2 :]
    return batch


def _weight(batch: list[Outcome]) -> int:
    return sum([len(o.result) if o.result and not o.log else _other_weight(o) for o in batch])


def _other_weight(outcome: Outcome) -> int:
    return sum(len(text or "") for text in (outcome.result, outcome.error, outcome.log)) + sum(
        len(job.args) + len(job.template.follow_ups or "") + 500 for job in outcome.children or ()
    )
