"""Keeping the leases of a worker's jobs, and sending their progress and notes."""

import threading
from collections.abc import Callable, Iterable
from time import monotonic

from jobyard.client.parts import AppParts
from jobyard.model.records import ClaimedJob, LeaseStatus
from jobyard.model.times import micros
from jobyard.worker.pending import PendingOutcomes
from jobyard.worker.runner import Reason
from jobyard.worker.threads import LoopLock
from jobyard.worker.tokens import claimed_at

STOP_REASONS = {LeaseStatus.CANCELLED: Reason.CANCELLED, LeaseStatus.LOST: Reason.LOST}


class Leases:
    """Call it without the loop's lock."""

    def __init__(self, app: AppParts, pending: PendingOutcomes, lock: LoopLock) -> None:
        self._app, self._pending, self._lock = app, pending, lock
        self._lease = micros(app.settings.lease)
        self.renew_every = min(0.5, app.settings.lease / 4)
        self._sending = threading.Lock()
        """It keeps an older progress from being stored after a newer."""

    def renew(self, held: Callable[[], Iterable[ClaimedJob]]) -> dict[tuple[int, str], Reason]:
        """Renew all but the freshest leases, and return the jobs that must stop."""
        with self._lock:
            jobs = list(held())
        old = monotonic() - self.renew_every / 2
        by_token = {job.token: job for job in jobs}
        tokens = {token for token, job in by_token.items() if claimed_at(job) < old}
        jobs = [job for job in jobs if job.token in tokens]
        return {
            (job.seq, job.token): STOP_REASONS[status]
            for job, status in zip(jobs, self.heartbeat(jobs), strict=True)
            if status is not LeaseStatus.HELD
        }

    def heartbeat(self, jobs: list[ClaimedJob]) -> list[LeaseStatus]:
        """The texts of a job that another transaction has locked stay pending."""
        if not jobs:
            return []
        busy: list[ClaimedJob] = []
        unsent = (self._pending.progress, self._pending.notes)
        with self._sending:
            with self._lock:
                progress, notes = (
                    {j.seq: one[j.seq] for j in jobs if j.seq in one} for one in unsent
                )
            statuses = self._app.store.transitions.heartbeat(
                jobs, self._lease, progress, notes, busy
            )
            locked = {job.seq for job in busy}
            with self._lock:
                for noted, sent in zip(unsent, (progress, notes), strict=True):
                    for seq, text in sent.items():
                        if noted.get(seq) == text and seq not in locked:
                            del noted[seq]
        return statuses
