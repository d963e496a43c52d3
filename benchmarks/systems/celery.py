"""Celery's solo pool with late acknowledgements and a prefetch of 100, results off."""

from contextlib import asynccontextmanager

from celery import Celery

from benchmarks.probe import URL, hit

app = Celery("bench", broker=URL)
app.conf.update(
    task_ignore_result=True,
    task_acks_late=True,
    worker_prefetch_multiplier=100,
    worker_enable_remote_control=False,
)


@app.task(name="noop")
def noop(i):
    hit(i)


@asynccontextmanager
async def producer():
    def many(ints):  # chunks() would merge the jobs into one, which is not the same work
        with app.producer_or_acquire() as shared:
            for i in ints:
                noop.apply_async((i,), producer=shared)

    yield noop.delay, many


def worker():
    pool = ["--pool=solo", "--concurrency=1"]
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=WARNING"]
    app.worker_main(["worker", "--hostname=bench@localhost", *pool, *quiet])
