"""What a store keeps besides jobs. Each is a small text under a kind and a name, called an entry.

A store only reads and replaces entries. What they mean is written once, in metadata.py.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

from jobyard.model.records import (
    NewJob,
)


class EntryKind(StrEnum):
    QUEUE = "queue"
    """A queue's `QueueSettings`."""
    CAPACITY = "capacity"
    """The capacity in those settings, if there is one, so that an insert can ask for it."""
    RECOUNTED = "recounted"
    """A queue with a capacity has had its jobs counted one by one, not long ago."""
    RATE = "rate"
    """A queue's `RateWindow`, which claims write."""
    DECLARED = "declared"
    """One of the `Declared` texts."""
    GROUP = "group"
    """A group's `GroupSettings`. This and the next two are named by queue, with a part a group."""
    GROUP_RATE = "group_rate"
    """A group's `RateWindow`, which claims write."""
    GROUP_HOLD = "group_hold"
    """The instant until which a job has asked that none of its group start."""
    SCHEDULE = "schedule"
    """A `ScheduleRecord`."""
    SCHEDULE_SPEC = "schedule_spec"
    """The jobs of each tick of a schedule that was added."""
    SCHEDULE_OUTCOME = "schedule_outcome"
    """The id and the final state of a schedule's last job, which outlast that job."""
    WORKER = "worker"
    COUNTER = "counter"
    VALUE = "value"
    """Any other text, such as a Celery result or a mark of `jobyard copy`."""
    TASK_STATS = "task_stats"
    """See task_stats.py."""
    UNFILLED = "unfilled"
    """Groups that may have a slot to give, and unique keys that may have a successor to start,
    which were locked when that came about.
    """


GROUP_KINDS = (EntryKind.GROUP, EntryKind.GROUP_RATE, EntryKind.GROUP_HOLD)


class Entry(NamedTuple):
    value: str
    expires_at: int | None
    """From then on the sweep may delete it."""
    due_at: int | None = None
    """When an added schedule's next tick is. It is only written."""


class WholeEntry(NamedTuple):
    """An entry with its key. Only those of groups and of counters have parts."""

    kind: EntryKind
    name: str
    part: str
    value: str
    expires_at: int | None = None
    due_at: int | None = None


class Change(NamedTuple):
    """A new value for an entry, or None to delete it."""

    kind: EntryKind
    name: str
    value: str | None
    lifetime: int | None = None
    not_before: int = 0
    """The lifetime counts from this instant, or from now if that is later."""
    due_at: int | None = None
    if_not_added: tuple[str, str] | None = None
    """A job's id, and the value to store instead if another job has that job's unique key."""


Expected = Sequence[tuple[EntryKind, str, str | None]]
"""The values that some entries must have. None expects that there is no such entry."""


GroupEntries = dict[tuple[EntryKind, str, str], str]
"""Values by (kind, queue, group)."""


class Entries(Protocol):
    """What `Metadata` needs of a store."""

    def read(self, kind: EntryKind, names: Sequence[str] | None) -> tuple[dict[str, Entry], int]:
        """The named entries of this kind, or all of them; and the time."""

    def compare_and_set(
        self, expected: Expected, changes: Sequence[Change], jobs: Sequence[NewJob] = ()
    ) -> bool:
        """If all is as expected, make the changes and add the jobs, waiving capacity."""

    def schedule_names(self, first: str, limit: int) -> list[str]:
        """In order, from this name on."""

    def read_due(self, limit: int) -> tuple[list[str], int | None, int]:
        """The values of the first schedules whose `due_at` has come; when the first of all is due;
        and the time.
        """

    def read_groups(self, queue: str, names: Sequence[str]) -> tuple[GroupEntries, int]:
        """Those of these groups' entries that exist; and the time."""

    def set_group(
        self, queue: str, name: str, old: str | None, new: str | None, *, lifts_hold: bool
    ) -> bool:
        """If a group's settings are `old`, replace them, and make its throttled jobs ready."""

    def release_groups(self, queue: str) -> None:
        """Make the throttled jobs of a queue ready, in bounded steps."""

    def use_counter(
        self, key: str, count: int | None, child: str | None
    ) -> tuple[int | None, int | None]:
        """Create a counter with this count, or else count this child, once.

        Returns the counter's first count, and what remained after the child. None stands for a
        counter that is missing, or spent. Any use keeps a counter as long as a failed job.
        """
