"""Committing the steps of a worker's running jobs, many to a transaction, and reading them back."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic

from jobyard.client.parts import AppParts
from jobyard.model.job_records import OPERATION_KINDS, Operation, Record, summary_of
from jobyard.model.records import LeaseStatus, RecordReply
from jobyard.model.times import micros
from jobyard.stores.contract import MAX_BATCH
from jobyard.stores.settling import Refused, Settler
from jobyard.worker import wire
from jobyard.worker.leases import STOP_REASONS, Leases
from jobyard.worker.pending import Asker, PendingOutcomes, Question
from jobyard.worker.runner import Reason
from jobyard.worker.threads import LoopLock

_MOST_BYTES = 8 * 2**20
_BYTES_PER_RECORD = 400
"""So that a read is bounded in records too."""
# Seconds before a question is tried again.
_AFTER_REFUSAL = 1.5
_AFTER_BUSY = 0.002


class Recorder:
    """It answers the pending questions. Call it with the loop's lock."""

    def __init__(
        self, app: AppParts, pending: PendingOutcomes, leases: Leases, lock: LoopLock
    ) -> None:
        self._app, self._pending, self._leases, self._lock = app, pending, leases, lock
        self.to_stop: dict[tuple[int, str], Reason] = {}
        """The jobs that it has found to be cancelled or lost, for the supervisor to take."""
        self._settler = Settler(micros(app.settings.lease))
        self._batch_size = MAX_BATCH
        """It is halved while the store refuses a batch, until the record at fault is alone."""
        self._retry_at: dict[int, float] = {}
        """By seq: when to take up the job's questions again."""
        self.is_in_use = self._is_leaving = False
        """Whether the last `run` had questions, so that more are likely to be on their way."""

    @property
    def next_at(self) -> float:
        """When `run` will have something to do."""
        if not (questions := self._pending.questions) or not self._retry_at:
            return 0 if questions else math.inf
        return min(self._retry_at.get(one.job.seq, 0) for one in questions)

    def run(self, *, is_leaving: bool) -> None:
        """Answer one batch, with a call to the store for each kind of request in it."""
        self.is_in_use = bool(self._pending.questions)
        if not self.is_in_use:
            return
        now, self._is_leaving = monotonic(), is_leaving
        self._retry_at = {seq: at for seq, at in self._retry_at.items() if at > now}
        batch = self._next_batch()
        if writes := [one for one in batch if isinstance(one.request, Operation)]:
            self._try(self._write, writes)
        if reads := [one for one in batch if one.request is wire.Ask.RECORDS]:
            self._try(self._read, reads)
        if checks := [one for one in batch if one.request is wire.Ask.LEASE]:
            with self._lock.released():
                statuses = self._leases.heartbeat([one.job for one in checks])
            self._pass_on(checks, map(RecordReply, statuses))

    def _next_batch(self) -> list[Question]:
        """Only a job's first question is taken. So a rerun reads all that a dead runner wrote."""
        batch, size, seqs = list[Question](), 0, set(self._retry_at)
        # A step that has ended is worth recording even if its job has been stopped since.
        self._pending.questions[:] = [
            one
            for one in self._pending.questions
            if isinstance(one.request, Operation) or one.serial in one.asker.held
        ]
        for one in self._pending.questions:
            if size >= _MOST_BYTES or len(batch) >= self._batch_size:
                break
            if one.job.seq in seqs:
                continue
            seqs.add(one.job.seq)
            if one.request is wire.Ask.RECORDS and one.asker.is_receiving:
                self._retry_at[one.job.seq] = monotonic() + _AFTER_BUSY
                continue
            batch.append(one)
            if isinstance(one.request, Operation):
                size += len(one.request.text) + len(one.request.ending or "")
            elif one.request is wire.Ask.RECORDS:
                summary = summary_of(one.job.records)
                size += summary.size + _BYTES_PER_RECORD * summary.count
        return batch

    def _try(self, call: Callable[[list[Question]], None], batch: list[Question]) -> None:
        try:
            call(batch)
        except Refused as refusal:
            self._batch_size, first = max(1, len(batch) // 2), batch[0]
            if len(batch) == 1 and self._settler.is_hopeless(first.job):
                self._answer([(first, wire.Answer(first.serial, refusal=str(refusal)))])
            elif len(batch) == 1:
                self._retry_at[first.job.seq] = monotonic() + _AFTER_REFUSAL
        else:
            self._batch_size = min(MAX_BATCH, 2 * self._batch_size)
            self._settler.forgive(one.job for one in batch)

    def _write(self, batch: list[Question]) -> None:
        operations = [(one.job, one.request) for one in batch if isinstance(one.request, Operation)]
        store, jobs = self._app.store, (one.job for one in batch)
        with self._lock.released():
            replies = self._settler.call(store, jobs, partial(store.transitions.record, operations))
        for (job, _), reply in zip(operations, replies, strict=True):
            if reply.ending is not None:  # Only now is it known that a receive was recorded.
                job.attempts = 0
        self._pass_on(batch, replies)

    def _pass_on(self, batch: list[Question], replies: Iterable[RecordReply]) -> None:
        answers = list[tuple[Question, wire.Answer | None]]()
        for one, reply in zip(batch, replies, strict=True):
            if reply.status is LeaseStatus.HELD:
                answers.append((one, wire.Answer(one.serial, reply.ending)))
            elif reply.status is None:
                self._retry_at[one.job.seq] = monotonic() + _AFTER_BUSY
            else:
                self.to_stop[one.job.seq, one.job.token] = STOP_REASONS[reply.status]
                answers.append((one, None))
        self._answer(answers)

    def _read(self, batch: list[Question]) -> None:
        store, jobs = self._app.store, [one.job for one in batch]
        read = partial(store.queries.records, [job.seq for job in jobs], OPERATION_KINDS)
        with self._lock.released():
            found = self._settler.call(store, jobs, read)
        by_job = defaultdict[int, list[Record]](list)
        for record in found:
            by_job[record.job].append(record)
        self._answer([(one, wire.Answer(one.serial, None, by_job[one.job.seq])) for one in batch])

    def _answer(self, answers: list[tuple[Question, wire.Answer | None]]) -> None:
        """Until now the questions were kept, so that an outage loses none."""
        answered, questions = {id(one) for one, _ in answers}, self._pending.questions
        questions[:] = [one for one in questions if id(one) not in answered]
        by_asker = defaultdict[Asker, list[wire.Answer]](list)
        for question, answer in answers:
            if answer and question.serial in question.asker.held:
                answer.must_leave = self._is_leaving
                by_asker[question.asker].append(answer)
        for asker, some in by_asker.items():
            asker.answer(some)
