"""The app that the campaign's workers run. A job's outcome names the run that produced it."""

import asyncio
import contextlib
import os
import time

from jobyard import App, Fail, Spec, current
from jobyard.worker.tokens import claimed_at
from tests.chaos import ledger, rules

FOLDER = os.environ["CHAOS_FOLDER"]

app = App(
    namespace=os.environ["CHAOS_NAMESPACE"],
    lease=float(os.environ["CHAOS_LEASE"]),
    limits={rules.METERED: rules.LIMITS},
)
task = {"max_attempts": 50, "backoff": lambda attempt: 0.05}


@contextlib.contextmanager
def recorded_run(fate=None):
    job, run = current(), os.urandom(8).hex()
    where = (os.environ["CHAOS_WORKER"], os.getpid())
    times = (claimed_at(job.job), time.monotonic())
    ledger.write(FOLDER, ledger.Started(run, job.id, job.attempt, *where, *times))
    yield run
    stumbles = fate == "stumbles" and job.attempt == 1
    ledger.write(FOLDER, ledger.Ended(run, stumbles, time.monotonic()))
    if stumbles:
        raise ValueError("the first attempt was meant to fail")
    if fate == "fails":
        raise Fail(run)


# A job's `place` in its group's line and the group's `limit` are there for the checker.


@app.task(**task)
async def in_loop(seconds=0, fate=None, place=None, limit=None):
    with recorded_run(fate) as run:
        await asyncio.sleep(seconds)
    return run


def blocking(seconds=0, fate=None, place=None, limit=None):
    with recorded_run(fate) as run:
        time.sleep(seconds)
    return run


app.task(name="in_process", **task)(blocking)
app.task(name="in_thread", threaded=True, **task)(blocking)


@app.task(**task)
async def delegate() -> Spec:
    with recorded_run() as run:
        return in_loop.spec().using(label=run)


app.schedule("tick", in_loop.spec().using(queue=rules.TICKS), every=rules.TICK)
