"""How often the tasks have run and failed, and how long they took and waited."""

from datetime import datetime

from msgspec import Struct

from jobyard.client import task_stats
from jobyard.model.fields import Key
from jobyard.model.run_stats import Period, TaskStats
from jobyard.server.operations.service import Service


class StatsQuery(Struct):
    period: Period = "hour"
    task: Key | None = None


class StatsSlice(Struct):
    since: datetime
    stats: TaskStats


class TaskStatsList(Struct):
    tasks: list[TaskStats]
    slices: list[StatsSlice]


def list_task_stats(service: Service, query: StatsQuery) -> TaskStatsList:
    """List the tasks that have run in a period. Given a `task`, also give its runs over time."""
    slices = task_stats.read(service.store, query.period, task := query.task or None)
    over_time = task_stats.over_time(slices, task) if task else []
    return TaskStatsList(task_stats.totals(slices, task), [StatsSlice(*one) for one in over_time])
