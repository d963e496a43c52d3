"""Jobyard's defaults: a process per core, or 100 threads for I/O. Results are stored."""

import os
import sys
from contextlib import asynccontextmanager

from benchmarks import work
from benchmarks.probe import URL
from jobyard import App

app = App(URL)


@app.task(threaded=work.LOAD == "io")
def job(i: int, text: str) -> None:
    work.work(i, text)


@asynccontextmanager
async def producer():
    def many(ints):
        app.enqueue_many(job.spec(i, work.TEXT) for i in ints)

    yield (lambda i: many([i])), many


def worker():
    os.execv(sys.executable, [sys.executable, "-m", "jobyard", "worker", f"{__name__}:app"])
