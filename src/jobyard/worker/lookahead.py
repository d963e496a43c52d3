"""Reaching the jobs that lie behind a backlog of unknown tasks.

Each of those must be claimed and deferred, which takes about as long as running it. So that the
others need not wait for that, most claims read a window further on, and take only known tasks. The
rest read the head of the queue, where they defer jobs and meet any of a higher priority.
"""

from collections.abc import Callable, Collection
from time import monotonic

from msgspec import structs

from jobyard.model.records import Claim, ClaimedJob, ClaimWindow

PREFETCH_AT_HEAD = 200
"""While the window has jobs, a claim of the head is kept this small."""

_WINDOW_SEQS = 10_000
_BACKLOG = 500
"""So many new jobs of unknown tasks, met one claim after another, are taken for a backlog."""
_REWIND_SHARE = 0.1
"""How much of its time a worker spends on passing through windows again."""

# Seconds.
_TURN = 0.1
_REWIND_AFTER = 1


class Lookahead:
    """One pool's window, and whether its next claim reads that or the head."""

    def __init__(self, tasks: Collection[str], newest_ready: Callable[[str], int]) -> None:
        """`newest_ready(queue)` asks the store for the highest seq of a ready job."""
        self._tasks, self._newest_ready = tasks, newest_ready
        self._window: ClaimWindow | None = None
        self._met: dict[str, int] = {}
        """By queue: the new jobs of unknown tasks since a claim of its head last had none."""
        self._newest = 0
        self._turn_ends = self._next_turn = self._rewind_at = 0.0
        self.has_jobs = False
        """Whether known jobs may be waiting in the window, or beyond it."""

    def next_window(self) -> ClaimWindow | None:
        """None if the next claim should read the head."""
        return self._window if monotonic() < self._turn_ends else None

    def note_head(self, jobs: list[ClaimedJob]) -> None:
        self.has_jobs = False
        if not jobs:
            return
        last, now = jobs[-1], monotonic()
        if not self._is_new_and_unknown(last):
            if self._met and not any(map(self._is_new_and_unknown, jobs)):
                self._met.pop(last.queue, None)
            return
        met = self._met.get(last.queue, 0) + sum(map(self._is_new_and_unknown, jobs))
        self._met[last.queue] = met
        if met < _BACKLOG or now < self._next_turn:
            return
        window, after = self._window, last.seq
        is_same = window and (window.queue, window.priority) == (last.queue, last.priority)
        if window and is_same and now < self._rewind_at:
            after = max(after, window.after)
        else:  # A job that the window has passed may be ready again, after a retry.
            self._newest, self._rewind_at = 0, now + _REWIND_AFTER
        tasks = list(self._tasks)
        self._window = ClaimWindow(last.queue, last.priority, tasks, after, after + _WINDOW_SEQS)
        self._turn_ends = now + _TURN

    def _is_new_and_unknown(self, job: ClaimedJob) -> bool:
        """Jobs that were deferred before fall due too slowly to hold up others."""
        return job.task not in self._tasks and job.group is None and job.notes is None

    def note_window(self, window: ClaimWindow, claim: Claim, seconds: float) -> None:
        """Take the answer to a claim of the window, which took so long."""
        taken = [job.seq for job in claim.jobs if job.queue == window.queue and not job.group]
        after = max(taken, default=window.after)
        self.has_jobs = bool(claim.jobs)
        if claim.has_emptied_window:
            if self._newest <= window.until:
                self._newest = self._newest_ready(window.queue)
            self.has_jobs = self._newest > window.until
            if self.has_jobs:
                after = window.until
                self._rewind_at += seconds / _REWIND_SHARE
            elif not taken:  # The last window stays where it is, since new jobs will join it.
                self._next_turn = monotonic() + _TURN
        self._window = structs.replace(window, after=after, until=after + _WINDOW_SEQS)
        if not self.has_jobs:
            self._turn_ends = 0
