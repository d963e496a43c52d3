"""huey on SQLite with fsync on, one thread, results off. It deletes a job before running it."""

from contextlib import asynccontextmanager

from huey import SqliteHuey

from benchmarks.probe import OPT, URL, hit

app = SqliteHuey(filename=URL.removeprefix("sqlite:///"), fsync=True, results=False)


@app.task()
def noop(i):
    hit(i)


@asynccontextmanager
async def producer():
    yield noop, noop.map


def worker():
    poll = OPT["poll"]
    app.create_consumer(workers=1, periodic=False, initial_delay=poll, max_delay=poll).run()
