"""How one claim takes many jobs of a group whose limit is above 1."""

from collections import defaultdict, deque
from collections.abc import Callable

from jobyard.model.records import ClaimedJob, ClaimRequest
from jobyard.model.states import Pool, State
from jobyard.stores.contract import MAX_BATCH
from jobyard.stores.rules.database import Candidates, Group, Line, WaitingJob
from jobyard.stores.rules.groups import has_slot
from jobyard.stores.rules.shares import Share
from jobyard.stores.rules.unit_of_work import UnitOfWork

_LEAST = 8
"""How much of a line is read whatever its first job's limit, since the next may have a higher."""


class Lines:
    """The lines of groups whose limit is above 1, where starting a job makes the next one ready."""

    def __init__(
        self, work: UnitOfWork, request: ClaimRequest, is_allowed: Callable[[ClaimedJob], bool]
    ) -> None:
        self._work, self._request, self._is_allowed = work, request, is_allowed
        self._lines: dict[Group, _Line] = {}
        self._offered: dict[int, WaitingJob] = {}
        self.has_run_out = False
        """A line may go on beyond what was read of it, so no other group's turn can be told."""

    def load(self, shares: list[Share], found: Candidates) -> None:
        limits: dict[Group, int] = {}
        for share in shares:
            most = min(share.limit, self._request.slots)
            if not (share.has_wide_groups and most > 1):
                continue
            jobs = [job for one in share.ranges if one.is_grouped for job in found.get(one, ())]
            if len(jobs) < share.limit or len({job.priority for job in jobs}) > 1:
                for job in jobs:
                    limits[job.queue, job.group or ""] = min(most, max(_LEAST, job.group_limit))
        if limits:
            share_of_each = max(1, 2 * MAX_BATCH // len(limits))
            limits = {group: min(limit, share_of_each) for group, limit in limits.items()}
            lines = self._work.transaction.lock_lines(limits, self._request.token)
            self._lines |= {group: _Line(line, limits[group]) for group, line in lines.items()}

    def follower_of(self, started: ClaimedJob) -> ClaimedJob | None:
        line = self._lines.get((started.queue, started.group or ""))
        if line is None:
            return None
        line.ready_holders -= 1
        if line.ready_holders > 0:
            return None
        if not line.waiting:
            self.has_run_out |= line.may_go_on
            return None
        head, request, now = line.waiting[0], self._request, self._work.now
        is_ours = request.pool is Pool.UNKNOWN or (
            head.pool != request.pool.other and head.job.task not in request.skip
        )
        is_expired = head.expires_at is not None and head.expires_at <= now
        if is_expired or not is_ours:
            return None
        if not has_slot(line.holders, head.job.group_limit, head.state, head.job.due_at, now):
            return None
        if not self._is_allowed(head.job):
            return None
        line.holders, line.ready_holders = line.holders + 1, 1
        self._offered[head.job.seq] = line.waiting.popleft()
        return head.job

    def give_slots(self, started: list[ClaimedJob]) -> None:
        """Give slots to those of the jobs that came from a line."""
        by_state = defaultdict[str, list[int]](list)
        for job in started if self._offered else ():
            if waiting := self._offered.get(job.seq):
                job.due_at = self._work.now
                by_state[waiting.state].append(job.seq)
                self._work.count_move(job.queue, waiting.state, State.RUNNING)
        for state, seqs in by_state.items():
            self._work.transaction.give_slots(seqs, state)


class _Line:
    """A `Line` that a claim is working through."""

    def __init__(self, line: Line, limit: int) -> None:
        self.holders, self.ready_holders = line.holders, line.ready_holders
        self.waiting = deque(line.waiting)
        self.may_go_on = len(line.waiting) == limit
