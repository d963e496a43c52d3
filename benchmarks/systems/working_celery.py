"""Celery with a process per core, and 100 threads in all for I/O. Late acks, results off."""

import os
from contextlib import asynccontextmanager

from celery import Celery

from benchmarks import work
from benchmarks.probe import URL, in_a_loop

app = Celery("bench", broker=URL)
app.conf.update(
    task_ignore_result=True,
    task_acks_late=True,
    worker_prefetch_multiplier=100,
    worker_enable_remote_control=False,
)
job = app.task(name="job")(work.work)


@asynccontextmanager
async def producer():
    def one(i):
        job.delay(i, work.TEXT)

    yield one, in_a_loop(one)


def worker():
    pool, size = "prefork", os.cpu_count()
    if work.LOAD == "io":  # A thread pool is one process, so start a worker for each core.
        pool, size = "threads", 100 // os.cpu_count()
        for _ in range(os.cpu_count() - 1):
            if os.fork() == 0:
                break
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=WARNING"]
    app.worker_main(["worker", f"--pool={pool}", f"--concurrency={size}", *quiet])
