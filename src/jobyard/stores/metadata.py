"""The operations on entries: settings, declarations, schedules, workers and counters."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec import UNSET, json

from jobyard.model.limits import Limits, LimitValues, RateWindow, group_limits
from jobyard.model.records import (
    Declared,
    GroupStats,
    NewJob,
    Retention,
    ScheduleRecord,
    WorkerRecord,
)
from jobyard.model.states import State
from jobyard.model.times import DAY, seconds, to_datetime
from jobyard.stores import errors
from jobyard.stores.entries import Change, Entries, EntryKind, Expected
from jobyard.stores.queues import GroupSettings, QueueSettings

_SCHEDULE_KINDS = (EntryKind.SCHEDULE, EntryKind.SCHEDULE_SPEC, EntryKind.SCHEDULE_OUTCOME)
_decode_schedule = json.Decoder(ScheduleRecord).decode


class Tick(NamedTuple):
    """A schedule's move from one record to the next, and the jobs that it adds."""

    before: ScheduleRecord | None
    after: ScheduleRecord
    jobs: Sequence[NewJob] = ()
    if_not_added: ScheduleRecord | None = None
    """The record in place of `after`, if another job has the unique key of its `last_job`."""


class Metadata:
    """It is written once for every store."""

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
        changes = [self._change_of(tick.after, tick.if_not_added) for tick in ticks]
        expected = [(kind, one.name, stored.get(one.name)) for one in changes]
        jobs = [job for tick in ticks for job in tick.jobs]
        if ticks and self._entries.compare_and_set(expected, changes, jobs):
            return {one.name for one in changes}
        # A tick that must wait for a unique key is not to hold up the others.
        if half := len(ticks) // 2:
            return self.advance_schedules(ticks[:half]) | self.advance_schedules(ticks[half:])
        return set()

    def _change_of(
        self, record: ScheduleRecord, if_not_added: ScheduleRecord | None = None
    ) -> Change:
        """A declared schedule is forgotten once it is overdue by the retention of failed jobs, or
        by a day if that is longer.
        """
        change = Change(EntryKind.SCHEDULE, record.name, json.encode(record).decode())
        if if_not_added and record.last_job:
            change = change._replace(
                if_not_added=(record.last_job, json.encode(if_not_added).decode())
            )
        if record.paused or record.is_added:
            return change._replace(due_at=record.due_at)
        return change._replace(lifetime=max(self._retention.failed, DAY), not_before=record.next_at)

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
