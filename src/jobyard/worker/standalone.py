"""The worker whose runners are processes."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from jobyard.model.errors import ConfigurationError
from jobyard.worker.bodies import ProcessBody
from jobyard.worker.logs import log
from jobyard.worker.process import Launch
from jobyard.worker.supervisor import DEFAULT_CONCURRENCY, Supervisor

if TYPE_CHECKING:
    from jobyard.app import App

_FIRST_FOLDER = os.getcwd()
"""Runners import the app from where the command did, even if that import changes the folder."""


def process_worker(
    app: App,
    launch: Launch,
    *,
    queues: Iterable[str] | None = None,
    processes: int | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
) -> Supervisor:
    """`launch.target` must name `app`."""
    if app.unconnected_store().private:
        raise ConfigurationError(
            "memory:// is private to one process, and a worker has several; "
            "use app.worker() or a store such as sqlite:///jobyard.db"
        )
    for task in app.tasks.values():
        _ = task.signature  # Annotations that cannot be used are found now, not by each job.
    return Supervisor(
        app,
        lambda ends, shared: ProcessBody(app, launch, ends, shared, _FIRST_FOLDER),
        queues=queues,
        processes=processes or usable_cores(),
        concurrency=concurrency,
    )


def usable_cores(cpu_max: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """A container sees all its host's cores, and has a quota of only some."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # No such file, or the quota is "max".
        quota, period = map(int, cpu_max.read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def stop_on_signals(supervisor: Supervisor, grace: float) -> None:
    def stop(*_: object) -> None:
        if supervisor.stopping:
            supervisor.stop(0)
        else:
            supervisor.stop(grace)
            log.info("stopping: running jobs have %g s; signal again to skip the wait", grace)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
