"""Django closes stale database connections around a request. This does so around a job."""

import threading
from collections.abc import Iterator

from asgiref.sync import SyncToAsync
from django.db import connections

from jobyard.client.context import JobContext
from jobyard.model.definition import Mode

_async_jobs: set[JobContext] = set()
_counting = threading.Lock()


def fresh_connections(job: JobContext) -> Iterator[None]:
    if job.app.tasks[job.task].mode is Mode.ASYNC:
        yield from _around_async(job)
        return
    _close(broken=True, old=True)
    try:
        yield
    finally:
        _close(broken=False, old=True)


def _around_async(job: JobContext) -> Iterator[None]:
    """Async jobs share one thread for queries, which works in order, so nothing need wait here.

    A connection that is merely old stays while another job may be iterating over it.
    """
    submit = SyncToAsync.single_thread_executor.submit
    with _counting:
        submit(_close, broken=True, old=not _async_jobs)
        _async_jobs.add(job)
    try:
        yield
    finally:
        with _counting:
            _async_jobs.remove(job)
            if not _async_jobs:
                submit(_close, broken=False, old=True)


def _close(*, broken: bool, old: bool) -> None:
    for connection in connections.all(initialized_only=True):
        if connection.in_atomic_block:  # A TestCase's, under `app.testing()`.
            continue
        if old:
            connection.close_if_unusable_or_obsolete()
        if broken and connection.connection is not None and not connection.is_usable():
            connection.close()
