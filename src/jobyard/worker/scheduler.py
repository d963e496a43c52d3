"""Firing schedules. Every worker tries, and the stored cursor lets one succeed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, TypeVar
from zoneinfo import ZoneInfoNotFoundError

from msgspec import json, structs

from jobyard.client.enqueuer import CHUNK_BYTES, CHUNK_JOBS
from jobyard.client.parts import AppParts
from jobyard.model.ids import new_ids
from jobyard.model.planning import plan
from jobyard.model.records import NewJob, ScheduleRecord
from jobyard.model.schedules import Schedule, advanced, lies_ahead, restarted
from jobyard.model.times import MINUTE, SECOND, micros
from jobyard.stores.metadata import Tick
from jobyard.worker.logs import log

if TYPE_CHECKING:
    from jobyard.worker.declarations import Declarations

T = TypeVar("T")

_LONGEST_PAUSE = SECOND
_decode_jobs = json.Decoder(list[NewJob]).decode


class Scheduler:
    def __init__(self, app: AppParts, declarations: Declarations) -> None:
        self._app = app
        self._declarations = declarations
        self._looked_at = math.inf
        """When it last looked, by the store's clock, which may step back."""
        self._recheck_from: str | None = None
        """After such a step, the name at which to go on looking for records that lie ahead."""
        self._clashes: set[str] = set()
        self.has_fired = False
        """Whether its last look found any tick due."""

    def tick(self, present_since: float) -> float:
        """Fire what is due, and return the seconds until the next look."""
        self.has_fired = False
        due, first_due, now = self._app.store.metadata.due_schedules(CHUNK_JOBS)
        began = monotonic()
        since = now - micros(began - present_since)
        looks = [now + _LONGEST_PAUSE, *self._fire_declared(now, since)]
        if due:
            self._fire_added(due, now, since)
        if now + SECOND < self._looked_at < math.inf:
            self._recheck_from = ""
        if self._recheck_from is not None:
            self._restart_added(self._recheck_from)
            looks.append(now)
        self._looked_at = now
        looks += [] if first_due is None else [first_due]
        return max(0, (min(looks) - now) / SECOND - (monotonic() - began))

    def _fire_added(self, due: list[ScheduleRecord], now: int, since: int) -> None:
        """It fires as many as fit in one batch of bytes. The next look follows at once."""
        records = next(_batches(due, lambda record: (1, record.spec_size)))
        specs = self._app.store.metadata.schedule_specs([record.name for record in records])
        ticks = (
            _added_tick(one, specs[one.name], now, since) for one in records if one.name in specs
        )
        for batch in _batches(ticks, _size_of):
            self._advance(batch, is_fresh=True)

    def _restart_added(self, first: str) -> None:
        """Restart one page of the schedules that the clock has left ahead of it."""
        store = self._app.store
        names = store.metadata.schedule_names(first, CHUNK_JOBS + 1)
        records = store.metadata.schedules(names[:CHUNK_JOBS]) if names else []
        now = store.queries.now()
        self._recheck_from = names[CHUNK_JOBS] if names[CHUNK_JOBS:] else None
        ahead = [one for one in records if one.is_added and lies_ahead(one, now)]
        store.metadata.advance_schedules([Tick(one, restarted(one, now)) for one in ahead])

    def _fire_declared(self, now: int, since: int) -> list[int]:
        """Returns when to look again for each."""
        if not (declared := self._app.registry.schedules):
            return []
        stored = {one.name: one for one in self._app.store.metadata.schedules(list(declared))}
        schedules = [one for one in declared.values() if not self._was_added(stored.get(one.name))]
        if any(self._would_replace(one, stored.get(one.name)) for one in schedules):
            self._declarations.reconcile()  # A new worker may have changed it.
        due, looks = [], []
        for schedule in filter(self._is_in_force, schedules):
            record = stored.get(schedule.name)
            if tick := self._tick_of(schedule, record, now, since):
                due.append(tick)
            elif record and not record.paused:
                looks.append(record.next_at)
        for ticks in _batches(due, _size_of):
            moved = self._advance(ticks, is_fresh=False)
            looks += [one.after.next_at if one.after.name in moved else now for one in ticks]
        return looks

    def _was_added(self, record: ScheduleRecord | None) -> bool:
        if record and record.is_added and record.name not in self._clashes:
            self._clashes.add(record.name)
            log.error(
                "schedule %r is declared in code, but one of that name was added, and only that "
                "one fires; rename either, or remove the added one",
                record.name,
            )
        return bool(record and record.is_added)

    def _is_in_force(self, schedule: Schedule) -> bool:
        return self._declarations.decides(schedule.name, schedule.identity)

    def _would_replace(self, schedule: Schedule, record: ScheduleRecord | None) -> bool:
        return bool(record and self._is_in_force(schedule) and not schedule.goes_on_from(record))

    def _tick_of(
        self, schedule: Schedule, record: ScheduleRecord | None, now: int, since: int
    ) -> Tick | None:
        if record is None or not schedule.goes_on_from(record):
            return Tick(record, schedule.first(now, record), [])
        if record.paused:
            return None
        if record.next_at > now:
            # The record was read after the clock, and another worker may have fired it meanwhile.
            if now < self._looked_at and lies_ahead(record, now):
                now = self._app.store.queries.now()
                if lies_ahead(record, now):
                    return Tick(record, schedule.first(now, record))
            return None
        after, count = advanced(structs.replace(record, definition=schedule.definition), now, since)
        if count and self._app.enqueuer.lacks_routes(schedule.spec):
            self._app.enqueuer.learn_routes()
        return _tick(record, after, count, partial(plan, schedule.spec, self._app.tasks))

    def _advance(self, ticks: list[Tick], *, is_fresh: bool) -> set[str]:
        self.has_fired = True
        return self._app.store.metadata.advance_schedules(ticks, is_fresh=is_fresh)


def _added_tick(record: ScheduleRecord, spec: str, now: int, since: int) -> Tick:
    try:
        after, count = advanced(record, now, since)
    except ZoneInfoNotFoundError as error:  # The process that added it has newer zones.
        log.error("schedule %r waits a minute: %s; upgrade tzdata", record.name, error)
        return Tick(record, structs.replace(record, next_at=now + MINUTE))
    return _tick(record, after, count, partial(_renamed, spec))


def _tick(
    before: ScheduleRecord, after: ScheduleRecord, count: int, new_tree: Callable[[], list[NewJob]]
) -> Tick:
    if not count:
        return Tick(before, after)
    skipped = structs.replace(after, last_at=before.last_at, skipped=after.skipped + count)
    try:
        trees = [new_tree() for _ in range(count)]
    except Exception as error:  # An `on_enqueue` hook may raise anything.
        log.error("schedule %r skips a tick: %s", before.name, error, exc_info=error)
        return Tick(before, skipped)
    roots, jobs = [tree[0] for tree in trees], [job for tree in trees for job in tree]
    for root in roots:
        root.template = structs.replace(root.template, schedule=before.name)
    if roots[0].template.unique is None:
        return Tick(before, structs.replace(after, last_job=roots[-1].id), jobs)
    # They share one unique key, so at most the first is added.
    after = structs.replace(after, last_job=roots[0].id, skipped=skipped.skipped - 1)
    return Tick(before, after, jobs, if_not_added=skipped)


def _renamed(spec: str) -> list[NewJob]:
    jobs = _decode_jobs(spec)
    ids = list(new_ids(len(jobs)))
    for job, id in zip(jobs, ids, strict=True):
        job.id, job.parent = id, job.parent and ids[int(job.parent)]
    return jobs


def _size_of(tick: Tick) -> tuple[int, int]:
    return max(1, len(tick.jobs)), sum(len(job.args) for job in tick.jobs)


def _batches(items: Iterable[T], size_of: Callable[[T], tuple[int, int]]) -> Iterator[list[T]]:
    """`size_of` gives an item's jobs and its bytes."""
    batch: list[T] = []
    jobs = size = 0
    for item in items:
        batch.append(item)
        more_jobs, more_bytes = size_of(item)
        jobs, size = jobs + more_jobs, size + more_bytes
        if jobs >= CHUNK_JOBS or size >= CHUNK_BYTES:
            yield batch
            batch, jobs, size = [], 0, 0
    if batch:
        yield batch
