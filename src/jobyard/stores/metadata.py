"""What a store keeps besides jobs: queue settings, declarations, schedules, workers and counters.

Each is a small text under a kind and a name, called an entry. A store only reads and replaces
entries, and what they mean is written once, here.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

from msgspec import UNSET, Struct, UnsetType, field, json

from jobyard.model.limits import Limits, LimitValues, RateWindow, effective_limits, group_limits
from jobyard.model.records import (
    Declared,
    GroupStats,
    NewJob,
    QueueStats,
    Retention,
    ScheduleRecord,
    WorkerRecord,
)
from jobyard.model.states import State
from jobyard.model.times import DAY, SECOND, seconds, to_datetime
from jobyard.stores import errors

STORED = "stored"
"""Beside the counts by state, a queue that has a capacity counts all its jobs under this name."""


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
    """A text that an adapter of another job system keeps, such as a result."""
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


Expected = Sequence[tuple[EntryKind, str, str | None]]
"""The values that some entries must have. None expects that there is no such entry."""


GroupEntries = dict[tuple[EntryKind, str, str], str]
"""Values by (kind, queue, group)."""


class Tick(NamedTuple):
    """A schedule's move from one record to the next, and the jobs that it adds."""

    before: ScheduleRecord | None
    after: ScheduleRecord
    jobs: Sequence[NewJob] = ()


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


_SCHEDULE_KINDS = (EntryKind.SCHEDULE, EntryKind.SCHEDULE_SPEC, EntryKind.SCHEDULE_OUTCOME)
_decode_schedule = json.Decoder(ScheduleRecord).decode


class Metadata:
    """The operations on entries, written once for every store."""

    def __init__(self, entries: Entries, retention: Retention) -> None:
        self._entries = entries
        self._retention = retention

    def _values(self, kind: EntryKind, names: Sequence[str] | None = None) -> dict[str, str]:
        return {name: entry.value for name, entry in self._entries.read(kind, names)[0].items()}

    def configure_queue(
        self,
        name: str,
        *,
        paused: bool | None = None,
        overrides: LimitValues | None = None,
        reset: bool = False,
        for_copy: bool = False,
    ) -> None:
        """`overrides` adds to the earlier ones, unless `reset`."""
        while True:
            stored = self._values(EntryKind.QUEUE, [name]).get(name)
            settings = QueueSettings.decode(stored)
            if paused is False:
                settings.paused_before_copy = UNSET
            elif for_copy and settings.paused_before_copy is UNSET:
                settings.paused_before_copy = settings.paused
            settings.paused = settings.paused if paused is None else paused
            settings.overrides = ({} if reset else settings.overrides) | (overrides or {})
            expected = [(EntryKind.QUEUE, name, stored)]
            if self._entries.compare_and_set(expected, settings.changes(name)):
                return self._follow_group_rate(name, stored, settings)

    def _follow_group_rate(self, queue: str, old: str | None, new: QueueSettings) -> None:
        """Jobs that were throttled under another rate get a fresh look from the next claim."""
        earlier = group_limits(QueueSettings.decode(old).limits, {})
        if earlier != group_limits(new.limits, {}):
            self._entries.release_groups(queue)

    def configure_group(
        self,
        queue: str,
        name: str,
        *,
        paused: bool | None = None,
        overrides: LimitValues | None = None,
        reset: bool = False,
    ) -> None:
        """As `configure_queue`. Ending a pause ends a hold too."""
        while True:
            stored = self._entries.read_groups(queue, [name])[0].get((EntryKind.GROUP, queue, name))
            settings = GroupSettings.decode(stored)
            settings.paused = settings.paused if paused is None else paused
            settings.overrides = ({} if reset else settings.overrides) | (overrides or {})
            new = None if settings == GroupSettings() else json.encode(settings).decode()
            if self._entries.set_group(queue, name, stored, new, lifts_hold=paused is False):
                return

    def with_limits(self, queue: str, groups: list[GroupStats]) -> list[GroupStats]:
        """Fill in each group's pause, rate and hold."""
        of_queue = QueueSettings.decode(self._values(EntryKind.QUEUE, [queue]).get(queue)).limits
        found, now = self._entries.read_groups(queue, [one.name for one in groups] or [""])
        for one in groups:
            settings = GroupSettings.decode(found.get((EntryKind.GROUP, queue, one.name)))
            limits = group_limits(of_queue, settings.overrides)
            one.paused, one.rate, one.per = settings.paused, limits.rate, seconds("", limits.per)
            held_until = int(found.get((EntryKind.GROUP_HOLD, queue, one.name), 0))
            one.held_until = to_datetime(held_until) if held_until > now else None
        return groups

    def allowances(self, limits: Mapping[str, Limits]) -> dict[str, int]:
        """By queue: how many more claims its rate allows now."""
        found, now = self._entries.read(EntryKind.RATE, list(limits))
        texts = {queue: found[queue].value if queue in found else "{}" for queue in limits}
        return {
            queue: json.decode(text, type=RateWindow).allowance(limits[queue], now)
            for queue, text in texts.items()
        }

    def group_allowances(self, queue: str, groups: Sequence[GroupStats]) -> dict[str, int]:
        """The same by group, for those that have a rate."""
        rated = [one for one in groups if one.rate]
        found, now = self._entries.read_groups(queue, [one.name for one in rated] or [""])
        return {
            one.name: json.decode(
                found.get((EntryKind.GROUP_RATE, queue, one.name), "{}"), type=RateWindow
            ).allowance(Limits(rate=one.rate, per=one.per), now)
            for one in rated
        }

    def declare(
        self, summary: str | None, texts: Mapping[Declared, str], limits: Mapping[str, LimitValues]
    ) -> bool:
        """Replace these texts and declared limits, unless the summary or those queues' settings
        have changed meanwhile.
        """
        stored = self._values(EntryKind.QUEUE, list(limits)) if limits else {}
        expected = [(EntryKind.DECLARED, Declared.SUMMARY.value, summary)]
        changes = [Change(EntryKind.DECLARED, name.value, text) for name, text in texts.items()]
        settings = {queue: QueueSettings.decode(stored.get(queue)) for queue in limits}
        for queue, values in limits.items():
            settings[queue].declared = values
            expected.append((EntryKind.QUEUE, queue, stored.get(queue)))
            changes += settings[queue].changes(queue)
        is_declared = self._entries.compare_and_set(expected, changes)
        for queue in limits if is_declared else ():
            self._follow_group_rate(queue, stored.get(queue), settings[queue])
        return is_declared

    def declared(self, names: Sequence[Declared]) -> dict[str, str]:
        """Those of the texts that are stored."""
        return self._values(EntryKind.DECLARED, names)

    def declared_text(self, name: Declared) -> str | None:
        return self.declared([name]).get(name)

    def declared_limits(self) -> dict[str, LimitValues]:
        """By queue, for each that has any."""
        stored = self._values(EntryKind.QUEUE)
        limits = {name: QueueSettings.decode(text).declared for name, text in stored.items()}
        return {name: values for name, values in limits.items() if values}

    def advance_schedules(self, ticks: Sequence[Tick], *, is_fresh: bool = False) -> set[str]:
        """For each tick whose `before` is still stored, store its `after` and add its jobs.

        Returns the names of those schedules. `is_fresh` says that this release wrote each `before`,
        and that it was only just read.
        """
        kind = EntryKind.SCHEDULE
        if is_fresh:
            stored = {tick.after.name: json.encode(tick.before).decode() for tick in ticks}
        else:  # The stored text is expected as it is, since an older release spelt it otherwise.
            stored = self._values(kind, [tick.after.name for tick in ticks])
            records = {name: _decode_schedule(text) for name, text in stored.items()}
            ticks = [tick for tick in ticks if records.get(tick.after.name) == tick.before]
        afters = [tick.after for tick in ticks]
        expected = [(kind, one.name, stored.get(one.name)) for one in afters]
        jobs = [job for tick in ticks for job in tick.jobs]
        if ticks and self._entries.compare_and_set(expected, [*map(self._change_of, afters)], jobs):
            return {one.name for one in afters}
        # A tick that must wait for a unique key is not to hold up the others.
        if half := len(ticks) // 2:
            return self.advance_schedules(ticks[:half]) | self.advance_schedules(ticks[half:])
        return set()

    def _change_of(self, record: ScheduleRecord) -> Change:
        """A declared schedule is forgotten once it is overdue by the retention of failed jobs, or
        by a day if that is longer.
        """
        kind, text = EntryKind.SCHEDULE, json.encode(record).decode()
        if record.paused:
            return Change(kind, record.name, text)
        if record.is_added:
            return Change(kind, record.name, text, due_at=record.next_at)
        return Change(kind, record.name, text, max(self._retention.failed, DAY), record.next_at)

    def edit_schedule(
        self,
        name: str,
        edit: Callable[[ScheduleRecord | None, int], ScheduleRecord | None],
        spec: str | None = None,
    ) -> bool:
        """Store what `edit` makes of the record and the time, and any new spec. None removes it.

        Returns whether there was a record.
        """
        while True:
            found, now = self._entries.read(EntryKind.SCHEDULE, [name])
            stored = found[name].value if name in found else None
            after = edit(_decode_schedule(stored) if stored else None, now)
            changes = [Change(kind, name, None) for kind in _SCHEDULE_KINDS]
            if after:
                changes = [self._change_of(after)]
                changes += [Change(EntryKind.SCHEDULE_SPEC, name, spec)] if spec else []
            if self._entries.compare_and_set([(EntryKind.SCHEDULE, name, stored)], changes):
                return stored is not None

    def schedules(self, names: Sequence[str] | None = None) -> list[ScheduleRecord]:
        """Those of these that are stored, or else all, by name."""
        stored = self._values(EntryKind.SCHEDULE, names)
        return [_decode_schedule(stored[name]) for name in sorted(stored)]

    def schedule_names(self, first: str, limit: int) -> list[str]:
        return self._entries.schedule_names(first, limit)

    def due_schedules(self, limit: int) -> tuple[list[ScheduleRecord], int | None, int]:
        """As `Entries.read_due`. They are all added ones."""
        values, first_due, now = self._entries.read_due(limit)
        return list(map(_decode_schedule, values)), first_due, now

    def schedule_specs(self, names: Sequence[str]) -> dict[str, str]:
        return self._values(EntryKind.SCHEDULE_SPEC, names)

    def schedule_outcomes(self, names: Sequence[str]) -> dict[str, State]:
        """By the id of the job."""
        stored = self._values(EntryKind.SCHEDULE_OUTCOME, names)
        return dict(json.decode(text, type=tuple[str, State]) for text in stored.values())

    def values(self, names: Sequence[str]) -> dict[str, str]:
        return self._values(EntryKind.VALUE, names)

    def set_value(self, name: str, text: str | None, lifetime: int | None = None) -> None:
        """None deletes it."""
        self._entries.compare_and_set([], [Change(EntryKind.VALUE, name, text, lifetime)])

    def compare_and_set(self, expected: Expected, changes: Sequence[Change]) -> bool:
        return self._entries.compare_and_set(expected, changes)

    def edit_value(self, name: str, edit: Callable[[str | None], str], lifetime: int) -> None:
        while True:
            stored = self.values([name]).get(name)
            change = Change(EntryKind.VALUE, name, edit(stored), lifetime)
            if self._entries.compare_and_set([(EntryKind.VALUE, name, stored)], [change]):
                return

    def init_counter(self, key: str, count: int) -> None:
        initial, _ = self._entries.use_counter(key, count, None)
        if initial is not None and initial != count:
            raise errors.counter_differs(key, initial)

    def ack_counter(self, key: str, child: str) -> int:
        """How many remained after this child's first ack."""
        initial, remaining = self._entries.use_counter(key, None, child)
        if initial is None:
            raise errors.counter_missing(key)
        if remaining is None:
            raise errors.counter_spent(key)
        return remaining

    def announce(self, worker: str, info: str, lifetime: int) -> None:
        """List a worker for `lifetime` more; 0 takes it off the list."""
        value = json.encode((info, lifetime)).decode()
        self._entries.compare_and_set([], [Change(EntryKind.WORKER, worker, value, lifetime)])

    def workers(self) -> list[WorkerRecord]:
        """By id."""
        entries, now = self._entries.read(EntryKind.WORKER, None)
        workers = []
        for id, (value, expires_at, _) in sorted(entries.items()):
            if expires_at and expires_at > now:
                info, lifetime = json.decode(value, type=tuple[str, int])
                workers.append(WorkerRecord(id, info, seen_at=expires_at - lifetime))
        return workers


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
