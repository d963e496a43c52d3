"""`jobyard groups`."""

from typing import Annotated

import cyclopts

from jobyard.cli.flags import After, Limit, Name, Rows, limits_of
from jobyard.cli.output import AsJson, print_json, print_listing, print_more, print_table, text_of
from jobyard.cli.target import DEFAULT_TARGET, FLAG_ONLY, Target
from jobyard.client.groups import resume as resume_group
from jobyard.client.groups import stops_of
from jobyard.client.queue import Group
from jobyard.model import names
from jobyard.model.limits import LARGEST_LIMIT, Limits, limit_words
from jobyard.model.records import GroupStats

groups = cyclopts.App(name="groups")


@groups.command(name="list")
def list_groups(
    queue: Name,
    /,
    *,
    after: After = None,
    limit: Rows = 1000,
    as_json: AsJson = False,
    target: Target = DEFAULT_TARGET,
) -> None:
    """List a queue's groups that have jobs in flight or waiting, by name. --limit 0 lists all."""
    store, queue = target.for_reading(), names.queue_name(queue)
    most = min(limit or LARGEST_LIMIT, LARGEST_LIMIT - 1)
    found = store.queries.groups(queue, after and names.key("--after", after), most + 1)
    page = store.metadata.with_limits(queue, found[:most])
    print_listing(page, as_json, _row, f"No group of {queue} has jobs in flight or waiting.")
    if len(found) > most:
        print_more(page[-1].name)


def _row(stats: GroupStats) -> dict[str, object]:
    counts = {"in flight": stats.in_flight, "limit": stats.limit, "waiting": stats.waiting}
    return {"group": stats.name, **counts, "settings": ", ".join(_settings(stats)) or None}


def _settings(stats: GroupStats) -> list[str]:
    until = {"paused": "", "held": f" until {text_of(stats.held_until)}"}
    stops = [stop + until[stop] for stop in stops_of(stats)]
    return stops + limit_words(Limits(rate=stats.rate, per=stats.per))


@groups.command
def show(
    queue: Name, name: Name, /, *, as_json: AsJson = False, target: Target = DEFAULT_TARGET
) -> None:
    """Show one group's counts, and the pause, hold and rate that are in force."""
    stats = target.app_for_reading().queue(queue).group(name).stats()
    if as_json:
        print_json(stats)
    else:
        print_table(_row(stats).items())


@groups.command
def pause(queue: Name, name: Name, /, *, target: Target = DEFAULT_TARGET) -> None:
    """Start no more of a group's jobs, on any worker."""
    group = target.for_setting().queue(queue).group(name)
    group.pause()
    _report(group)


@groups.command
def resume(queue: Name, name: Name, /, *, target: Target = DEFAULT_TARGET) -> None:
    """End a group's pause, and any hold that a job has put on it."""
    group = target.for_changing().queue(queue).group(name)
    outcome = "is resumed" if resume_group(group) else "was not paused or held"
    print(text_of(f"{name} of {queue} {outcome}."))


@groups.command
def limit(
    queue: Name,
    name: Name,
    /,
    *,
    rate: Limit = "",
    per: Annotated[float | None, FLAG_ONLY] = None,
    reset: Annotated[bool, FLAG_ONLY] = False,
    target: Target = DEFAULT_TARGET,
) -> None:
    """Give one group a rate of its own, in place of its queue's --group-rate.

    Parameters
    ----------
    rate
        Claims in any window of --per seconds, or "off" for no limit.
    reset
        First go back to the queue's --group-rate and --group-per.
    """
    values = limits_of(rate=rate, per="" if per is None else str(per))
    app = target.for_setting() if reset or values else target.app_for_reading()
    group = app.queue(queue).group(name)
    if reset:
        group.reset_limits()
    if values:
        group.set_limits(**values)
    _report(group)


def _report(group: Group) -> None:
    """Print its settings, and say if it has no jobs, which may mean a mistyped name."""
    stats = group.stats()
    idle = "" if stats.in_flight or stats.waiting else " (it has no jobs in flight or waiting)"
    settings = ", ".join(_settings(stats)) or "no rate"
    print(text_of(f"{group.name} of {group.queue}: {settings}{idle}"))
