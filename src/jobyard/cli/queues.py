"""`jobyard queues`."""

import cyclopts

from jobyard.cli.flags import Limit, limits_of
from jobyard.cli.output import AsJson, print_listing
from jobyard.cli.target import DEFAULT_TARGET, Target
from jobyard.model.limits import limit_words
from jobyard.model.records import QueueStats
from jobyard.model.states import State

queues = cyclopts.App(name="queues")


@queues.command(name="list")
def list_queues(*, as_json: AsJson = False, target: Target = DEFAULT_TARGET) -> None:
    """List queues with their counts and limits."""
    print_listing(target.for_reading().queries.stats(), as_json, _row, "No queues.")


def _row(stats: QueueStats) -> dict[str, object]:
    age = None if stats.oldest_ready_age is None else f"{stats.oldest_ready_age:,.0f} s"
    settings = ", ".join(["paused"] * stats.paused + limit_words(stats.limits))
    counts = {state.value: getattr(stats, state) for state in State}
    return {"queue": stats.name, **counts, "oldest ready": age, "settings": settings or None}


@queues.command
def pause(name: str, /, *, target: Target = DEFAULT_TARGET) -> None:
    """Start no more of a queue's jobs, on any worker."""
    target.for_setting().queue(name).pause()
    print(f"{name} is paused.")


@queues.command
def resume(name: str, /, *, target: Target = DEFAULT_TARGET) -> None:
    """Undo a pause."""
    target.for_setting().queue(name).resume()
    print(f"{name} is not paused.")


@queues.command
def limit(
    name: str,
    /,
    *,
    concurrency: Limit = "",
    rate: Limit = "",
    per: Limit = "",
    capacity: Limit = "",
    group_rate: Limit = "",
    group_per: Limit = "",
    reset: bool = False,
    target: Target = DEFAULT_TARGET,
) -> None:
    """Change a queue's limits across all workers. "off" clears one; those left out are kept.

    Parameters
    ----------
    concurrency
        Jobs running at once.
    rate
        Claims in any window of --per seconds.
    capacity
        Unfinished jobs.
    group_rate
        Claims of each group in any window of --group-per seconds.
    reset
        First go back to the limits declared in code.
    """
    given = {"concurrency": concurrency, "rate": rate, "per": per, "capacity": capacity}
    values = limits_of(**given, group_rate=group_rate, group_per=group_per)
    app = target.for_setting() if reset or values else target.app_for_reading()
    queue = app.queue(name)
    if reset:
        queue.reset_limits()
    if values:
        queue.set_limits(**values)
    print(f"{name}: {', '.join(limit_words(queue.stats().limits)) or 'no limits'}")
