"""The progress bar of `jobyard worker --burst`."""

import contextlib
import logging
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from jobyard.model.errors import StoreUnavailable
from jobyard.model.records import QueueStats
from jobyard.worker.logs import Logging
from jobyard.worker.supervisor import Supervisor

_EVERY = 0.25


@contextlib.contextmanager
def burst_progress(supervisor: Supervisor, logs: Logging) -> Iterator[None]:
    """Counts the queues' jobs, so it includes what other workers do."""
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("jobs, {task.fields[failed]} failed"))
    bar = Progress(
        *columns, TimeElapsedColumn(), TimeRemainingColumn(), console=Console(stderr=True)
    )
    task = bar.add_task("", total=None, failed=0)
    before, finished = supervisor.queues.stats(), threading.Event()

    def update() -> None:
        with contextlib.suppress(StoreUnavailable):
            stats = supervisor.queues.stats()
            done = max(0, _ended(stats) - _ended(before))
            failed = sum(one.failed for one in stats) - sum(one.failed for one in before)
            total = done + sum(one.unfinished for one in stats)
            bar.update(task, completed=done, total=total, failed=max(0, failed))

    def follow() -> None:
        while not finished.wait(_EVERY):
            update()

    with bar:
        logs.apply(logging.StreamHandler())  # rich has replaced stderr, to print above the bar.
        update()
        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            finished.set()
            follower.join()
            update()


def _ended(stats: list[QueueStats]) -> int:
    return sum(one.completed + one.failed + one.cancelled for one in stats)
