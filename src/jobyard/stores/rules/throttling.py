"""The rates, holds and pauses of groups.

They are enforced in one place, at the claim. A ready job whose group is closed is throttled: it
keeps its slot and stops being ready, so that later claims do not meet it. The sweep wakes it when
its group should be open, and a change of the group's limits does so at once.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec import json, structs

from jobyard.model.fields import StoredJob
from jobyard.model.limits import Limits, RateWindow, group_limits
from jobyard.model.records import ClaimedJob, Outcome
from jobyard.model.states import State
from jobyard.model.times import micros, seconds
from jobyard.stores.entries import Entry, EntryKind, GroupEntries
from jobyard.stores.queues import GroupSettings
from jobyard.stores.rules.database import Candidates, Group, entry_scope, group_scope
from jobyard.stores.rules.shares import Share
from jobyard.stores.rules.unit_of_work import UnitOfWork


class _Allowance:
    """How many jobs one group may give to a claim."""

    def __init__(self, group: Group, of_queue: Limits, entries: GroupEntries, now: int) -> None:
        self.is_paused, self.limits = False, of_queue
        if stored := entries.get((EntryKind.GROUP, *group)):
            settings = GroupSettings.decode(stored)
            self.is_paused = settings.paused
            self.limits = structs.replace(of_queue, **settings.overrides)
        self.held_until = int(entries.get((EntryKind.GROUP_HOLD, *group), 0))
        self.window: RateWindow | None = None
        self.size: int | None = None
        self.has_changed = False
        if self.limits.rate is not None:
            self.window = _decode_window(entries.get((EntryKind.GROUP_RATE, *group), "{}"))
            self.has_changed = self.window.follow_clock(self.limits, now)
            self.size = self.window.allowance(self.limits, now)
        if self.is_paused or self.held_until > now:
            self.size = 0
        self.reserved = 0
        self.refused: list[ClaimedJob] = []

    def reserve(self, job: ClaimedJob) -> bool:
        if self.size is not None and self.reserved >= self.size:
            return False
        self.reserved += 1
        # Near its rate, a job that was claimed ahead and handed back would spend another's start.
        if self.size is not None and 2 * (self.size - self.reserved) < (self.limits.rate or 0):
            job.no_prefetch = True
        return True


_decode_window = json.Decoder(RateWindow).decode


class Allowances:
    """Those of the groups that one claim meets, in queues that have any limits on groups."""

    def __init__(self, work: UnitOfWork) -> None:
        self._work = work
        self._groups: dict[Group, _Allowance] = {}
        self.busy: set[Group] = set()
        """Another transaction has locked these, so their jobs are left as they are."""

    def sift(self, shares: Sequence[Share], found: Candidates) -> int:
        """Take out the jobs that their groups do not allow, and return how many they were."""
        limits = {share.name: share.limits for share in shares if share.limits_groups}
        ranges = [ready for ready in found if ready.is_grouped and ready.queue in limits]
        groups = {(job.queue, job.group or "") for ready in ranges for job in found[ready]}
        self._load(groups - self._groups.keys() - self.busy, limits)
        for group in groups - self.busy:
            self._groups[group].reserved, self._groups[group].refused = 0, []
        count = 0
        for ready in ranges:
            allowed = [job for job in found[ready] if self._allows(job)]
            count, found[ready] = count + len(found[ready]) - len(allowed), allowed
        return count

    def _load(self, groups: set[Group], limits: dict[str, Limits]) -> None:
        if groups:
            busy, entries = self._work.transaction.lock_group_entries(_by_queue(groups))
            self._work.follow_clock()  # A rate's last spending must not seem to lie in the future.
            self.busy |= busy
            defaults = {queue: group_limits(one, {}) for queue, one in limits.items()}
            for group in groups - busy:
                self._groups[group] = _Allowance(group, defaults[group[0]], entries, self._work.now)

    def _allows(self, job: ClaimedJob) -> bool:
        if (allowance := self._groups.get((job.queue, job.group or ""))) is None:
            return False
        if not (is_allowed := allowance.reserve(job)):
            allowance.refused.append(job)
        return is_allowed

    def allows_follower(self, job: ClaimedJob) -> bool:
        """For a job that the claim would take from its group's line."""
        allowance = self._groups.get((job.queue, job.group or ""))
        return allowance is None or allowance.reserve(job)

    def close(self, claimed: Sequence[ClaimedJob]) -> bool:
        """Count the claimed jobs, and throttle the refused. Returns whether there were any."""
        if not self._groups:
            return False
        taken, now = Counter((job.queue, job.group) for job in claimed), self._work.now
        windows = {}
        for group, one in self._groups.items():
            if one.window and (taken[group] or one.has_changed):
                one.window.spend(one.limits, now, taken[group])
                entry = Entry(json.encode(one.window).decode(), one.window.is_empty_at(one.limits))
                windows[EntryKind.GROUP_RATE, *group] = entry
            if one.refused and taken[group] == one.size:
                self._throttle(one)
        self._work.transaction.put_entries(windows)
        return any(one.refused for one in self._groups.values())

    def _throttle(self, one: _Allowance) -> None:
        now, opens_at, period = self._work.now, one.held_until, 0
        if one.window and not one.window.allowance(one.limits, now):
            opens_at = max(opens_at, now + one.window.opens_in(one.limits, now))
            period = micros(seconds("per", one.limits.per))
        state = State.BLOCKED if one.is_paused else State.SCHEDULED
        for place, job in enumerate(one.refused):
            changes: dict[str, object] = {"state": state, "is_throttled": True}
            if not one.is_paused:  # Waking them all in each window would only throttle most again.
                due_at = opens_at + place // (one.limits.rate or 1) * period
                changes |= {"due_at": due_at, "wake_at": due_at}
            self._work.count_move(job.queue, State.READY, state)
            self._work.change_unloaded(job.seq, changes)


def release(work: UnitOfWork, row: StoredJob) -> None:
    due_at = min(row.due_at or work.now, work.now)
    work.change(row, state=State.READY, is_throttled=False, due_at=due_at, wake_at=None)


def hold_groups(work: UnitOfWork, outcomes: Iterable[Outcome]) -> None:
    """A hold is never shortened. It has a lock of its own, so no outcome waits for a claim."""
    until = defaultdict[Group, int](int)
    for outcome in outcomes:
        if outcome.hold and (name := outcome.job.group) is not None:
            group = (outcome.job.queue, name)
            until[group] = max(until[group], work.now + outcome.hold)
    if not until:
        return
    work.transaction.lock([entry_scope(EntryKind.GROUP_HOLD, group_scope(*one)) for one in until])
    stored = work.transaction.group_entries(_by_queue(until))
    longer = {
        (EntryKind.GROUP_HOLD, *group): Entry(str(instant), expires_at=instant)
        for group, instant in until.items()
        if instant > int(stored.get((EntryKind.GROUP_HOLD, *group), 0))
    }
    if longer:
        work.transaction.put_entries(longer)


def _by_queue(groups: Iterable[Group]) -> dict[str, list[str]]:
    names = defaultdict[str, list[str]](list)
    for queue, name in groups:
        names[queue].append(name)
    return names
