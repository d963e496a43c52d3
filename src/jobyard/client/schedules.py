"""Adding, changing and listing schedules at run time."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import json, structs

from jobyard.client.parts import AppParts
from jobyard.client.published import living_manifests
from jobyard.model import names
from jobyard.model.errors import InvalidJob
from jobyard.model.info import ScheduleInfo
from jobyard.model.planning import numbered, plan
from jobyard.model.records import ScheduleRecord
from jobyard.model.schedules import Schedule, restarted, schedule_info
from jobyard.model.states import State, Verdict
from jobyard.stores.contract import Store


def add(app: AppParts, schedule: Schedule) -> None:
    name = schedule.name
    if _is_declared(app, name):
        raise InvalidJob(f"schedule {name!r} is declared in code; give this one another name")
    if any(isinstance(value, datetime) for value in schedule.spec.options.given.values()):
        fix = "give delay or expires in seconds, which count from each tick"
        raise InvalidJob(f"schedule {name!r} has a fixed time for all its jobs; {fix}")
    if app.enqueuer.lacks_routes(schedule.spec):
        app.enqueuer.learn_routes()
    text = json.encode(numbered(plan(schedule.spec, app.tasks))).decode()
    app.store.metadata.edit_schedule(name, lambda old, now: schedule.added(text, now, old), text)


def remove(app: AppParts, name: str) -> Verdict:
    if _is_declared(app, _checked(name)):
        raise InvalidJob(f"schedule {name!r} is declared in code; take it out there, or pause it")
    return _verdict(app.store.metadata.edit_schedule(name, lambda *_: None))


def set_paused(store: Store, name: str, *, paused: bool) -> Verdict:
    def edit(record: ScheduleRecord | None, now: int) -> ScheduleRecord | None:
        if record and record.paused and not paused and record.next_at <= now:
            record = restarted(record, now)  # The ticks of a pause are not caught up.
        return record and structs.replace(record, paused=paused)

    return _verdict(store.metadata.edit_schedule(_checked(name), edit))


def infos(store: Store, only: Sequence[str] | None = None) -> list[ScheduleInfo]:
    records = store.metadata.schedules(only)
    states = _last_states(store, records)
    return [schedule_info(record, states.get(record.last_job or "")) for record in records]


def page(store: Store, after: str, limit: int) -> tuple[list[ScheduleInfo], str | None]:
    """The schedules after this name, and the name that the next page follows, if there is one."""
    found = store.metadata.schedule_names(names.least_after(after), limit + 1)
    shown = found[:limit]
    return infos(store, shown) if shown else [], shown[-1] if len(found) > limit else None


def _last_states(store: Store, records: Sequence[ScheduleRecord]) -> dict[str, State]:
    """By the id of each schedule's last job. The jobs are read first, as one may go meanwhile."""
    fired = {record.name: record.last_job for record in records if record.last_job}
    if not fired:
        return {}
    states = store.queries.states(list(fired.values()))
    gone = [name for name, id in fired.items() if id not in states]
    return (store.metadata.schedule_outcomes(gone) if gone else {}) | states


def _is_declared(app: AppParts, name: str) -> bool:
    """A name that was added stays so, even if some code has since declared it too."""
    if any(one.is_added for one in app.store.metadata.schedules([name])):
        return False
    return name in app.registry.schedules or any(
        name in manifest.schedules for manifest in living_manifests(app.store).values()
    )


def _checked(name: str) -> str:
    return names.key("a schedule's name", name)


def _verdict(was_there: bool) -> Verdict:
    return Verdict.OK if was_there else Verdict.NOT_FOUND
