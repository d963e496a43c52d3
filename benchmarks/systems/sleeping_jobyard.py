"""Jobyard on tasks that sleep, one at a time in each worker. They note their ends in a file."""

import os
import sys
import time
from contextlib import asynccontextmanager

from benchmarks.probe import OPT, URL
from jobyard import App

app = App(URL)
_ledger = os.open("ended.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


@app.task
def nap(i: int) -> None:
    time.sleep(OPT["seconds"])
    os.write(_ledger, f"{i} {time.monotonic()} {os.getppid()}\n".encode())


@asynccontextmanager
async def producer():
    yield nap.enqueue, lambda ints: app.enqueue_many(map(nap.spec, ints))


def worker():
    command = ["-m", "jobyard", "worker", f"{__name__}:app", "--processes", "1"]
    os.execv(sys.executable, [sys.executable, *command])
