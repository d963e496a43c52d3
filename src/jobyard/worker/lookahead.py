"""Reaching the jobs that lie behind a backlog of unknown tasks.

Each of those must be claimed and deferred, which takes about as long as running it. So that the
others need not wait for that, most claims read a window further on, and take only known tasks. The
rest read the head of the queue, where they defer jobs and meet any of a higher priority.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from time import monotonic

from msgspec import structs

from jobyard.model.records import Claim, ClaimedJob, ClaimWindow

PREFETCH_AT_HEAD = 200
"""While the window has jobs, a claim of the head is kept this small."""

_WINDOW_SEQS = 10_000
_BACKLOG = 500
"""So many jobs of unknown tasks, met one claim after another, are taken for a backlog."""
_LEAST_PER_CLAIM = 50
"""A claim counts for at least so many, since a limited queue gives only a few jobs at a time."""
_REWIND_SHARE = 0.1
"""How much of its time a worker spends on passing through windows again."""

# Seconds.
_TURN = 0.1
_REWIND_AFTER = 1


@dataclass
class _Scan:
    """How far the windows of one queue have come."""

    window: ClaimWindow
    rewind_at: float
    newest: int = 0
    next_turn: float = 0


class Lookahead:
    """One pool's windows, and whether its next claim reads one of those or the head."""

    def __init__(self, tasks: Collection[str], newest_ready: Callable[[str], int]) -> None:
        """`newest_ready(queue)` asks the store for the highest seq of a ready job."""
        self._tasks, self._newest_ready = tasks, newest_ready
        self._scans: dict[str, _Scan] = {}
        self._met: dict[str, int] = {}
        """By queue: the jobs of unknown tasks since a claim of its head last had none."""
        self._queue, self._turn_ends = "", 0.0
        self.has_jobs = False
        """Whether known jobs may be waiting in the window, or beyond it."""

    def next_window(self) -> ClaimWindow | None:
        """None if the next claim should read the head."""
        return self._scans[self._queue].window if monotonic() < self._turn_ends else None

    def note_head(self, jobs: list[ClaimedJob]) -> None:
        self.has_jobs = False
        if not jobs:
            return
        last, now = jobs[-1], monotonic()
        if not self._is_unknown(last):
            if self._met and not any(map(self._is_unknown, jobs)):
                self._met.pop(last.queue, None)
                self._scans.pop(last.queue, None)
            return
        met = self._met.get(last.queue, 0) + max(_LEAST_PER_CLAIM, sum(map(self._is_unknown, jobs)))
        self._met[last.queue] = met
        scan = self._scans.get(last.queue)
        if met < _BACKLOG or (scan and now < scan.next_turn):
            return
        if scan and scan.window.priority == last.priority and now < scan.rewind_at:
            scan.window = _moved(scan.window, max(last.seq, scan.window.after))
        else:  # A job that the window has passed may be ready again, after a retry.
            window = ClaimWindow(last.queue, last.priority, list(self._tasks), 0, 0)
            self._scans[last.queue] = _Scan(_moved(window, last.seq), now + _REWIND_AFTER)
        self._queue, self._turn_ends = last.queue, now + _TURN

    def _is_unknown(self, job: ClaimedJob) -> bool:
        """A grouped job does not count, since groups take turns with the other jobs."""
        return job.task not in self._tasks and job.group is None

    def note_window(self, window: ClaimWindow, claim: Claim, seconds: float) -> None:
        """Take the answer to a claim of the window, which took so long."""
        scan = self._scans[window.queue]
        taken = [job.seq for job in claim.jobs if job.queue == window.queue and not job.group]
        after = max(taken, default=window.after)
        self.has_jobs = bool(claim.jobs)
        if claim.has_emptied_window:
            if scan.newest <= window.until:
                scan.newest = self._newest_ready(window.queue)
            self.has_jobs = scan.newest > window.until
            if self.has_jobs:
                after = window.until
                scan.rewind_at += seconds / _REWIND_SHARE
            elif not taken:  # The last window stays where it is, since new jobs will join it.
                scan.next_turn = monotonic() + _TURN
        scan.window = _moved(window, after)
        if not self.has_jobs:
            self._turn_ends = 0


def _moved(window: ClaimWindow, after: int) -> ClaimWindow:
    return structs.replace(window, after=after, until=after + _WINDOW_SEQS)
