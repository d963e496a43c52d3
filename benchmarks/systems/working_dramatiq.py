"""dramatiq with a process per core, and 100 threads in all for I/O. Results off."""

import os
import sys
from contextlib import asynccontextmanager

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks import work
from benchmarks.probe import URL, in_a_loop

dramatiq.set_broker(RedisBroker(url=URL))
job = dramatiq.actor(work.work)


@asynccontextmanager
async def producer():
    def one(i):
        job.send(i, work.TEXT)

    yield one, in_a_loop(one)


def worker():
    threads = 100 // os.cpu_count() if work.LOAD == "io" else 1
    command = [sys.executable, "-m", "dramatiq", __name__, "--threads", str(threads)]
    os.execve(sys.executable, command, os.environ | {"dramatiq_queue_prefetch": "200"})
