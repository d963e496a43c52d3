"""`jobyard tasks`."""

from datetime import datetime
from typing import Annotated

from msgspec import structs

from jobyard.cli.output import AsJson, print_json, print_listing
from jobyard.cli.target import DEFAULT_TARGET, FLAG_ONLY, Target
from jobyard.client import task_stats
from jobyard.model.run_stats import Period, TaskStats, duration_words


def tasks(
    name: Annotated[str | None, FLAG_ONLY] = None,
    /,
    *,
    period: Annotated[Period, FLAG_ONLY] = "hour",
    as_json: AsJson = False,
    target: Target = DEFAULT_TARGET,
) -> None:
    """Show how often each task has run and failed, and how long it took and waited.

    Parameters
    ----------
    name
        Show this task over time.
    period
        How far to look back.
    """
    store, empty = target.for_reading(), f"No run has ended in the last {period}."
    if name is None:
        print_listing(task_stats.totals(task_stats.read(store, period)), as_json, _task_row, empty)
        return
    over_time = task_stats.over_time(task_stats.read(store, period, name), name)
    slices = [one for one in over_time if one[1].runs]
    if as_json:
        print_json([{"since": since} | structs.asdict(stats) for since, stats in slices])
    else:
        print_listing(slices, as_json, _slice_row, empty)


def _task_row(stats: TaskStats) -> dict[str, object]:
    return {"task": stats.task} | _figures(stats)


def _slice_row(one: tuple[datetime, TaskStats]) -> dict[str, object]:
    return {"since": one[0]} | _figures(one[1])


def _figures(stats: TaskStats) -> dict[str, object]:
    row: dict[str, object] = {
        "runs": f"{stats.runs:,}",
        "a minute": f"{stats.per_minute:,.2f}",
        "failed": f"{stats.failures:,} ({stats.failure_rate:.1%})",
    }
    times = ("run_p50", "run_p95", "wait_p50", "wait_p95")
    return row | {name.replace("_", " "): duration_words(getattr(stats, name)) for name in times}
