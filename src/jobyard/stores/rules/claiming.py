"""Which ready jobs a claim gets. It reads many queues and groups at once, and chooses in memory."""

from collections.abc import Iterable

from msgspec import json, structs

from jobyard.model.records import Claim, ClaimedJob, ClaimRequest
from jobyard.model.times import SECOND
from jobyard.stores.contract import MAX_BATCH
from jobyard.stores.entries import Entry, EntryKind
from jobyard.stores.rules import turns
from jobyard.stores.rules.database import Candidates, Collision, ReadyRange
from jobyard.stores.rules.groups import fill_slots, note_group
from jobyard.stores.rules.lines import Lines
from jobyard.stores.rules.shares import Share, split_off
from jobyard.stores.rules.throttling import Allowances
from jobyard.stores.rules.unit_of_work import UnitOfWork

AFTER_BUSY = SECOND // 100
"""When to ask again for what another transaction had locked."""
_LOOK_AHEAD = 16


def what_is_left(request: ClaimRequest, taken: list[ClaimedJob]) -> ClaimRequest:
    """The request for the other queues, once the first has given these jobs."""
    slots = max(0, request.slots - len(taken))
    prefetch = request.slots + request.prefetch - len(taken) - slots
    max_bytes = request.max_bytes and max(1, request.max_bytes - sum(j.args_size for j in taken))
    return structs.replace(request, slots=slots, prefetch=prefetch, max_bytes=max_bytes)


def retry_within(claim: Claim, wait: int | None) -> None:
    if wait is not None:
        claim.retry_in = min(wait, claim.retry_in or wait)


class Claiming:
    """One claim. `grouped_first` remembers, between claims, whose turn it is in each queue."""

    def __init__(
        self,
        work: UnitOfWork,
        request: ClaimRequest,
        grouped_first: dict[str, bool],
        snapshot_at: int,
        *,
        has_begun: bool,
    ) -> None:
        """If it `has_begun`, an earlier transaction has taken the claim's first jobs."""
        self._work = work
        self._transaction = work.transaction
        self._request = request
        self._grouped_first = grouped_first
        self._snapshot_at = snapshot_at
        self._has_begun = has_begun
        self._skip = set(request.skip)
        self._room = request.slots + request.prefetch
        self._bytes_left = request.max_bytes
        self._no_prefetch = set(request.no_prefetch)
        self._allowances = Allowances(work)
        self._lines = Lines(work, request, self._allowances.allows_follower)
        self._windows: dict[tuple[EntryKind, str, str], Entry | None] = {}
        self._has_lost = False
        """Another claim has locked or taken what the snapshot showed."""
        self._read_to_end: set[ReadyRange] = set()
        """The ranges that have no more jobs in the request's window than were read."""
        self._claim = Claim([], 0)

    def run(self, shares: list[Share]) -> Claim:
        turn, jobs = 0, self._claim.jobs
        take_turns = all(share.is_limited or share.has_wide_groups for share in shares)
        while shares and len(jobs) < self._room:
            slots = max(0, self._request.slots - len(jobs))
            count = split_off(shares, slots, self._room - len(jobs), turn)
            self._serve(shares[:count])
            shares, turn = shares[count:], turn + 1
        self._start(jobs)
        self._claim.now = self._work.now
        self._claim.is_contended = take_turns and self._has_lost and not (jobs or self._has_begun)
        return self._claim

    def _serve(self, shares: list[Share]) -> None:
        self._claim.need_slots += [one.name for one in shares if one.allowance]
        shares = self._lock_limited([one for one in shares if one.limit or one.has_moved_window])
        limits = {ready: one.limit for one in shares for ready in one.ranges if one.limit}
        found = self._lock_ready(limits) if limits else {}
        self._has_lost |= bool(limits) and not any(found.values())
        limits_groups = any(share.limits_groups for share in shares)
        if limits_groups:
            self._look_past_closed_groups(shares, found, limits)
        if self._skip:
            unlimited = [ready for one in shares if not one.is_limited for ready in one.ranges]
            self._move_skipped(found, unlimited, limits)
            for ready in found.keys() - unlimited:
                if ready.pool is self._request.pool:
                    self._move(found[ready])
        if limits_groups and self._allowances.sift(shares, found) and self._allowances.busy:
            retry_within(self._claim, AFTER_BUSY)
        self._lines.load(shares, found)
        for share in shares:
            before = len(self._claim.jobs)
            self._take(share, found)
            if share.window:
                self._spend(share, len(self._to_run(self._claim.jobs[before:])))

    def _to_run(self, jobs: list[ClaimedJob]) -> list[ClaimedJob]:
        """Only these spend a rate."""
        unknown = self._request.unknown
        return [job for job in jobs if job.task not in unknown] if unknown else jobs

    def _lock_ready(self, limits: dict[ReadyRange, int]) -> Candidates:
        # The snapshot's time will do, and spares a round trip for the clock.
        window, token, now = self._request.window, self._request.token, self._snapshot_at
        narrowed = {ready: limits[ready] for ready in limits if self._is_in_window(ready)}
        if not (window and narrowed):
            return self._transaction.lock_ready(limits, token, now)
        found = self._transaction.lock_window(window, narrowed, token, now)
        self._read_to_end -= narrowed.keys()
        self._read_to_end |= {ready for ready in narrowed if len(found[ready]) < narrowed[ready]}
        others = {ready: limits[ready] for ready in limits if ready not in narrowed}
        return found | (self._transaction.lock_ready(others, token, now) if others else {})

    def _is_in_window(self, ready: ReadyRange) -> bool:
        window = self._request.window
        return window is not None and ready.queue == window.queue and not ready.is_grouped

    def _look_past_closed_groups(
        self, shares: list[Share], found: Candidates, limits: dict[ReadyRange, int]
    ) -> None:
        """Read further while most jobs are of closed groups, to throttle those in bulk."""
        full = [one for one in limits if one.is_grouped and len(found[one]) == limits[one]]
        reach, read = {ready: limits[ready] for ready in full}, 0
        while reach and read < MAX_BATCH:
            sample = {ready: list(found[ready]) for ready in reach}
            self._allowances.sift(shares, sample)
            short = [one for one in reach if 2 * len(sample[one]) < limits[one]]
            read = min(MAX_BATCH, _LOOK_AHEAD * sum(reach[one] for one in short))
            reach = {ready: limits[ready] + read // len(short) for ready in short}
            found |= self._lock_ready(reach) if reach else {}
            reach = {ready: most for ready, most in reach.items() if len(found[ready]) == most}

    def _lock_limited(self, shares: list[Share]) -> list[Share]:
        """The snapshot was made before the locks were taken, so the limits are read again."""
        if not (limited := [share for share in shares if share.is_limited]):
            return shares
        uses = self._transaction.lock_queues([share.name for share in limited])
        self._work.follow_clock()  # A rate's last spending must not seem to lie in the future.
        busy = {share.name for share in limited}.difference(uses)
        retry_within(self._claim, AFTER_BUSY if busy else None)
        self._has_lost |= bool(busy)
        for share in limited:
            if share.name in uses:
                share.update(uses[share.name], self._work.now)
                if share.allowance is not None:
                    share.limit = min(share.limit, share.allowance)
        return [share for share in shares if share.name not in busy and not share.is_paused]

    def _move_skipped(
        self, found: Candidates, ranges: list[ReadyRange], limits: dict[ReadyRange, int]
    ) -> None:
        """Move the jobs of skipped tasks to the other pool, where this one no longer meets them."""
        skip = self._skip
        mixed = [one for one in ranges if any(job.task in skip for job in found.get(one, ()))]
        if not mixed:
            return
        further = {ready: limits[ready] + MAX_BATCH // len(mixed) for ready in mixed}
        for ready, jobs in self._lock_ready(further).items():
            found[ready] = [job for job in jobs if job.task not in skip]
            self._move(jobs)
        self._claim.more = True

    def _move(self, jobs: list[ClaimedJob]) -> None:
        for job in jobs:
            if job.task in self._skip:
                self._work.change_unloaded(job.seq, {"pool": self._request.pool.other})

    def _take(self, share: Share, found: Candidates) -> None:
        claim = self._claim
        slots = max(0, self._request.slots - len(claim.jobs))
        room = slots if share.is_limited else self._room - len(claim.jobs)
        limit = max(0, min(share.limit, room))
        ungrouped, grouped = (
            turns.merged(
                [found.get(ready, []) for ready in share.ranges if ready.is_grouped == are_grouped],
                are_grouped=are_grouped,
            )
            for are_grouped in (False, True)
        )
        in_order: Iterable[ClaimedJob] = ungrouped or grouped
        if grouped and (ungrouped or share.has_wide_groups):
            first = self._grouped_first.get(share.name, True)
            in_order = turns.by_turns(ungrouped, grouped, first, self._lines.follower_of)
        jobs = self._within_bounds(in_order, slots, limit)
        claim.jobs += jobs
        if self._read_to_end and self._read_to_end == set(filter(self._is_in_window, share.ranges)):
            claim.has_emptied_window = len(ungrouped) == sum(not job.group for job in jobs)
        has_others = (limit < share.counted or not share.is_exact) and limit != share.allowance
        claim.more |= has_others and len(jobs) == limit < room
        if grouped and jobs:
            self._grouped_first[share.name] = jobs[-1].group is None
            for job in jobs:
                # A job may have joined its line since the snapshot.
                if job.group_limit > 1 or share.has_wide_groups:
                    note_group(self._work, share.name, job.group)

    def _within_bounds(
        self, jobs: Iterable[ClaimedJob], slots: int, limit: int
    ) -> list[ClaimedJob]:
        kept: list[ClaimedJob] = []
        skip, no_prefetch, lines = self._skip, self._no_prefetch, self._lines
        if (
            isinstance(jobs, list)
            and not no_prefetch
            and not any(job.no_prefetch or job.args_size or job.task in skip for job in jobs)
        ):
            return jobs[:limit]
        for index, job in zip(range(limit), jobs, strict=False):
            if job.task in skip or lines.has_run_out:
                break
            if index >= slots and (job.no_prefetch or job.task in no_prefetch):
                self._claim.need_slots.append(job.queue)
                break
            if job.args_size:
                if not self._request.max_bytes:
                    break
                is_first = not (kept or self._claim.jobs or self._has_begun)
                if job.args_size > self._bytes_left and not is_first:
                    self._claim.more, self._room = True, 0
                    break
                self._bytes_left -= job.args_size
            kept.append(job)
        self._claim.more |= lines.has_run_out
        lines.has_run_out = False
        return kept

    def _spend(self, share: Share, taken: int) -> None:
        assert share.window
        if taken:
            share.window.spend(share.limits, self._work.now, taken)
        if taken or share.has_moved_window:
            entry = Entry(json.encode(share.window).decode(), expires_at=None)
            self._windows[EntryKind.RATE, share.name, ""] = entry
        retry_within(self._claim, share.opens_in(self._work.now))

    def _start(self, jobs: list[ClaimedJob]) -> None:
        transaction, request = self._transaction, self._request
        self._lines.give_slots(jobs)
        if unread := [job for job in jobs if job.args_size]:
            args = transaction.args([job.seq for job in unread])
            if len(args) < len(unread):
                raise Collision("a job has been removed from its group's line")
            for job in unread:
                job.args = args[job.seq]
        self._claim.more |= self._allowances.close(self._to_run(jobs))
        if jobs:
            lease_until = self._work.now + request.lease
            transaction.start([job.seq for job in jobs], request.token, lease_until)
        if self._windows:
            transaction.put_entries(self._windows)
        fill_slots(self._work)
        self._work.close()
