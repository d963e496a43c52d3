"""Which queues a claim reads, and for how many jobs, as far as its snapshot tells."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import json

from jobyard.model.limits import Limits, RateWindow
from jobyard.model.records import ClaimRequest
from jobyard.stores.queues import QueueSettings
from jobyard.stores.rules.database import LoneRange, QueueUse, ReadyRange, Snapshot

_NO_LIMITS = Limits()
_LEAST_COUNTED = 32
_FULLY_COUNTED_QUEUES = 8


def most_counted(request: ClaimRequest) -> int:
    """How far a snapshot counts the jobs of a range. Only a choice between queues needs counts."""
    if len(request.queues) < 2:
        return 1
    room = request.slots + request.prefetch
    share = _FULLY_COUNTED_QUEUES * room // len(request.queues)
    return max(1, min(room, max(_LEAST_COUNTED, share)))


class Share:
    """One queue's part in a claim."""

    def __init__(self, name: str, use: QueueUse, now: int) -> None:
        self.name = name
        self.ranges: list[ReadyRange] = []
        self.counted = 0
        """It has at least so many ready jobs."""
        self.is_exact = True
        """Whether it can give no more than those."""
        self.limit = 0
        """How many jobs the claim reads of it."""
        self.update(use, now)

    def update(self, use: QueueUse, now: int) -> None:
        self.settings, self.has_wide_groups = use.settings, use.has_wide_groups
        self.is_paused = self.has_moved_window = False
        self.window: RateWindow | None = None
        self.allowance: int | None = None
        """How many jobs its limits let it give, if it has any."""
        self.limits = _NO_LIMITS
        self.limits_groups = bool(use.has_group_entries)
        if not use.settings:
            return
        settings = QueueSettings.decode(use.settings)
        self.is_paused, self.limits = settings.paused, settings.limits
        self.limits_groups |= self.limits.group_rate is not None
        allowances = []
        if self.limits.concurrency is not None:
            allowances.append(max(0, self.limits.concurrency - use.running))
        if self.limits.rate is not None:
            self.window = json.decode(use.rate_window or "{}", type=RateWindow)
            self.has_moved_window = self.window.follow_clock(self.limits, now)
            allowances.append(self.window.allowance(self.limits, now))
        self.allowance = min(allowances, default=None)

    @property
    def is_limited(self) -> bool:
        return self.allowance is not None

    @property
    def is_open(self) -> bool:
        """A window that has followed the clock must be stored, even if it allows nothing."""
        return not self.is_paused and (self.allowance != 0 or self.has_moved_window)

    def opens_in(self, now: int) -> int | None:
        """When its rate lets a job through, if it lets none through now."""
        if self.is_paused or self.window is None or self.window.allowance(self.limits, now):
            return None
        return self.window.opens_in(self.limits, now)


def shares_of(snapshot: Snapshot, request: ClaimRequest) -> list[Share]:
    """For the queues that have jobs for this claim to read, in its order."""
    ranges, most = defaultdict[str, list[ReadyRange]](list), most_counted(request)
    for ready in snapshot.ready:
        ranges[ready.queue].append(ready)
    shares = []
    for name in dict.fromkeys(request.queues):
        if name in ranges and name in snapshot.queues:
            share = Share(name, snapshot.queues[name], snapshot.now)
            own = [ready for ready in ranges[name] if ready.pool in request.pool.reads]
            # Under a limit, a pool takes only the jobs that come before any of the other's.
            share.ranges = ranges[name] if share.is_limited and own else own
            counts = [snapshot.ready[ready] for ready in share.ranges]
            share.counted = sum(counts)
            share.is_exact = max(counts, default=0) < most and not share.has_wide_groups
            if counts:
                shares.append(share)
    return shares


def lone_range(shares: Sequence[Share]) -> LoneRange | None:
    """The first queue's only range, if one statement can claim from it and is worth a commit."""
    first = shares[0]
    if first.is_limited or first.ranges[1:] or first.ranges[0].is_grouped:
        return None
    return None if first.is_exact and shares[1:] else LoneRange(first.ranges[0], first.settings)


def split_off(shares: Sequence[Share], slots: int, room: int, turn: int) -> int:
    """Set the limits of the first shares, which should fill the room. Returns how many they are.

    In the first turn, a queue that has more jobs than were counted is expected to fill it. After
    that, none is asked for more than were counted, and ever more queues are read at once.
    """
    planned, overshoot = 0, 16 ** max(0, turn - 1)
    for index, share in enumerate(shares):
        if planned >= room * overshoot:
            return index
        most = min(slots * overshoot - planned, slots) if share.is_limited else room
        if turn == 0 and not share.is_limited:
            most -= planned
        is_open_ended = share is shares[-1] or (turn == 0 and not share.is_exact)
        most = most if is_open_ended else min(most, share.counted)
        if most <= 0 < slots:
            return index
        share.limit = max(0, most if share.allowance is None else min(most, share.allowance))
        planned += min(share.limit, share.counted) if share.is_exact else share.limit
    return len(shares)
