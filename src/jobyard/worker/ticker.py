"""Firing an app's schedules. Every worker tries, and the stored cursor lets one succeed."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from jobyard.model.errors import InvalidJob
from jobyard.model.planning import plan
from jobyard.model.records import ScheduleRecord
from jobyard.model.times import SECOND, micros
from jobyard.worker.logs import log

if TYPE_CHECKING:
    from jobyard.app import App
    from jobyard.model.schedules import Schedule

_LONGEST_PAUSE = SECOND
_ABANDONED = 5 * SECOND


class Ticker:
    def __init__(self, app: App) -> None:
        self._app = app
        self._declared: dict[str, str] = {}

    def tick(self, present_since: float) -> float:
        """Fire what is due, and return the seconds until the next look."""
        pause = _LONGEST_PAUSE
        if schedules := list(self._app.declared_schedules.values()):
            store = self._app.store
            stored = {record.name: record for record in store.schedules()}
            now = store.now()
            since = now - micros(monotonic() - present_since)
            for schedule in schedules:
                next_at = self._advance(schedule, stored.get(schedule.name), now, since)
                pause = min(pause, max(0, next_at - now))
        return pause / SECOND

    def _advance(
        self, schedule: Schedule, record: ScheduleRecord | None, now: int, since: int
    ) -> int:
        count = 0
        if record is None or record.definition != schedule.definition:
            superseded = self._declared.get(schedule.name) == schedule.definition
            if record and superseded and record.next_at + _ABANDONED > now:
                return now + _LONGEST_PAUSE  # A newer worker has changed it, and still fires it.
            after = schedule.first(now, record.last_at if record else None)
        elif record.next_at <= now:
            after, count = schedule.advance(record, now, since)
        else:
            self._declared[schedule.name] = schedule.definition
            return record.next_at
        try:
            jobs = [job for _ in range(count) for job in plan(schedule.spec, self._app.tasks)]
        except InvalidJob as error:
            log.error("schedule %r skips a tick: %s", schedule.name, error)
            jobs = []
        if not self._app.store.advance_schedule(record, after, jobs):
            return now
        self._declared[schedule.name] = schedule.definition
        return after.next_at
