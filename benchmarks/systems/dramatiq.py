"""dramatiq with one thread and a prefetch of 100, results off."""

import threading
from contextlib import asynccontextmanager

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.probe import URL, hit, in_a_loop

broker = RedisBroker(url=URL)
dramatiq.set_broker(broker)


@dramatiq.actor
def noop(i):
    hit(i)


@asynccontextmanager
async def producer():
    yield noop.send, in_a_loop(noop.send)


def worker():
    """What each child process of the `dramatiq` command runs."""
    broker.emit_after("process_boot")
    pool = dramatiq.Worker(broker, worker_threads=1, worker_timeout=10)
    pool.queue_prefetch = 100  # the same as $dramatiq_queue_prefetch
    pool.start()
    threading.Event().wait()
