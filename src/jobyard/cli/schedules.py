"""`jobyard schedules`."""

from functools import partial
from typing import Annotated

import cyclopts

from jobyard.cli.flags import DEFAULT_JOB, After, JobFlags, Name, Params, Rows, check_task
from jobyard.cli.output import AsJson, print_json, print_listing, print_more, print_table, text_of
from jobyard.cli.target import DEFAULT_TARGET, FLAG_ONLY, Target
from jobyard.client.overdue import OVERDUE_AFTER
from jobyard.client.schedules import infos, page
from jobyard.model import names
from jobyard.model.errors import InvalidJob
from jobyard.model.info import ScheduleInfo
from jobyard.model.states import Verdict
from jobyard.model.times import to_datetime
from jobyard.stores.contract import Store

schedules = cyclopts.App(name="schedules")


@schedules.default
@schedules.command(name="list")
def list_schedules(
    *,
    after: After = None,
    limit: Rows = 1000,
    as_json: AsJson = False,
    target: Target = DEFAULT_TARGET,
) -> None:
    """List schedules by name, with their ticks and last outcomes. --limit 0 lists all."""
    found, last = page(store := target.for_reading(), after or "", limit or 2**31)
    empty = "No schedules. One is listed once it is added, or a worker has declared it."
    print_listing(found, as_json, partial(_row, store.queries.now()), empty)
    if last is not None:
        print_more(last)


def _row(now: int, one: ScheduleInfo) -> dict[str, object]:
    when = f"{one.cron} ({one.tz})" if one.cron else f"every {one.every:.10g} s"
    row = {"name": one.name, "task": one.task, "when": when, "last": one.last_at}
    overdue = " (overdue)" if one.next_at < to_datetime(now - OVERDUE_AFTER) else ""
    return row | {
        "next": "paused" if one.paused else text_of(one.next_at) + overdue,
        "outcome": one.last_state,
        "skipped": one.skipped,
        "source": "added" if one.added else "code",
    }


@schedules.command
def show(name: Name, /, *, as_json: AsJson = False, target: Target = DEFAULT_TARGET) -> None:
    """Show one schedule, with the id of its last job."""
    if (one := _find(store := target.for_reading(), name)) is None:
        raise _not_found(name)
    if as_json:
        print_json(one)
    else:
        row = _row(store.queries.now(), one)
        print_table((row | {"catch up": one.catch_up, "last job": one.last_job}).items())


@schedules.command
def add(
    name: Name,
    task: Name,
    params: Params = "{}",
    /,
    *,
    cron: Annotated[str | None, FLAG_ONLY] = None,
    every: Annotated[float | None, FLAG_ONLY] = None,
    tz: Annotated[str, FLAG_ONLY] = "UTC",
    catch_up: Annotated[int, FLAG_ONLY] = 1,
    flags: JobFlags = DEFAULT_JOB,
    target: Target = DEFAULT_TARGET,
) -> None:
    """Store a schedule, in place of any of that name. Workers fire it until it is removed.

    Parameters
    ----------
    name
        The schedule's name.
    task
        The task that each tick enqueues.
    params
        Its arguments, as a JSON object.
    cron
        Five fields, from minute to weekday, or a word such as @daily.
    every
        Seconds between ticks, in place of --cron.
    tz
        The time zone of --cron.
    catch_up
        How many of the ticks that were missed while no worker ran still give a job.
    """
    spec = flags.spec(task, params)
    app = target.for_setting()
    check_task(target, app, spec)
    done = "replaced" if _find(app.store, name) else "added"
    app.add_schedule(name, spec, cron=cron, every=every, tz=tz, catch_up=catch_up)
    print(f"{text_of(name)} was {done}{_next_tick_words(app.store, name)}.")


@schedules.command
def remove(name: Name, /, *, target: Target = DEFAULT_TARGET) -> None:
    """Delete a schedule that was added. Its jobs stay."""
    _check(target.for_changing().remove_schedule(name), name)
    print(f"{text_of(name)} was removed.")


@schedules.command
def pause(name: Name, /, *, target: Target = DEFAULT_TARGET) -> None:
    """Enqueue nothing at a schedule's ticks."""
    _check(target.for_changing().pause_schedule(name), name)
    print(f"{text_of(name)} is paused.")


@schedules.command
def resume(name: Name, /, *, target: Target = DEFAULT_TARGET) -> None:
    """Go on with the next tick. Those of the pause are not caught up."""
    app = target.for_changing()
    _check(app.resume_schedule(name), name)
    print(f"{text_of(name)} is not paused{_next_tick_words(app.store, name)}.")


def _find(store: Store, name: str) -> ScheduleInfo | None:
    return next(iter(infos(store, [names.key("a schedule's name", name)])), None)


def _next_tick_words(store: Store, name: str) -> str:
    if (one := _find(store, name)) is None:
        return ""
    return "; it stays paused" if one.paused else f"; its next tick is at {text_of(one.next_at)}"


def _check(verdict: Verdict, name: str) -> None:
    if not verdict:
        raise _not_found(name)


def _not_found(name: str) -> InvalidJob:
    return InvalidJob(f"there is no schedule {name!r}")
