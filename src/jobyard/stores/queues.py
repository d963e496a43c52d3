"""The stored settings of queues and groups, and a queue's stats."""

from collections.abc import Mapping

from msgspec import UNSET, Struct, UnsetType, field, json

from jobyard.model.limits import Limits, LimitValues, effective_limits
from jobyard.model.records import (
    QueueStats,
)
from jobyard.model.times import SECOND
from jobyard.stores.entries import Change, EntryKind

STORED = "stored"
"""Beside the counts by state, a queue that has a capacity counts all its jobs under this name."""


class QueueSettings(Struct):
    paused: bool = False
    declared: LimitValues = field(default_factory=dict)
    overrides: LimitValues = field(default_factory=dict)
    paused_before_copy: bool | UnsetType = UNSET
    """It is set while the queue is paused by `jobyard copy`."""

    @classmethod
    def decode(cls, text: str | None) -> "QueueSettings":
        return json.decode(text, type=cls) if text else cls()

    @property
    def limits(self) -> Limits:
        return effective_limits(self.declared, self.overrides)

    def changes(self, queue: str) -> list[Change]:
        capacity = self.limits.capacity
        return [
            Change(EntryKind.QUEUE, queue, json.encode(self).decode()),
            Change(EntryKind.CAPACITY, queue, None if capacity is None else str(capacity)),
        ]


class GroupSettings(Struct, omit_defaults=True):
    paused: bool = False
    overrides: LimitValues = field(default_factory=dict)

    @classmethod
    def decode(cls, text: str | None) -> "GroupSettings":
        return json.decode(text, type=cls) if text else cls()


def queue_stats(
    only: str | None,
    counts: Mapping[tuple[str, str], int],
    settings: Mapping[str, str],
    waits: Mapping[str, int],
) -> list[QueueStats]:
    """The answer of `Queries.stats`. `counts` are by (queue, state), and the others by queue."""
    counts = {key: count for key, count in counts.items() if count and key[1] != STORED}
    names = {only} if only else {*settings, *(queue for queue, _ in counts)}
    stats = {name: QueueStats(name) for name in sorted(names)}
    for (queue, state), count in counts.items():
        setattr(stats[queue], state, count)
    for queue, text in settings.items():
        decoded = QueueSettings.decode(text)
        stats[queue].paused, stats[queue].limits = decoded.paused, decoded.limits
    for queue, wait in waits.items():
        stats[queue].oldest_ready_age = max(0, wait) / SECOND
    return list(stats.values())
