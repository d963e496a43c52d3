"""What the tasks' runs of the last hour, day or week add up to."""

from datetime import datetime
from typing import get_args

from jobyard.model.errors import InvalidJob
from jobyard.model.run_stats import Period, Runs, RunsByTask, TaskStats, merge_into, stats_of
from jobyard.model.times import to_datetime
from jobyard.stores.contract import Store
from jobyard.stores.task_stats import Slice


def totals(slices: list[Slice], task: str | None = None) -> list[TaskStats]:
    """By name, for each task that has run, or just for this one."""
    runs = RunsByTask()
    for one in slices:
        merge_into(runs, one.runs)
    length = sum(one.length for one in slices)
    return [stats_of(name, runs[name], length) for name in sorted(runs) if task in (None, name)]


def over_time(slices: list[Slice], task: str) -> list[tuple[datetime, TaskStats]]:
    """By the start of each slice, oldest first."""
    return [
        (to_datetime(one.start), stats_of(task, one.runs.get(task, Runs()), one.length))
        for one in slices
    ]


def read(store: Store, period: Period, task: str | None = None) -> list[Slice]:
    if period not in get_args(Period):
        raise InvalidJob(f"period must be hour, day or week, not {period!r:.50}")
    return store.task_history.read(period, store.queries.now(), task)
