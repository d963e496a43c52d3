"""The app that the campaign's workers run. A job's outcome names the run that produced it."""

import asyncio
import contextlib
import os
import time
import zlib

from jobyard import App, Fail, ReceiveTimeout, Spec, current
from jobyard.client.context import without_loop
from jobyard.worker.tokens import claimed_at
from tests.chaos import freezing, ledger, rules

FOLDER = os.environ["CHAOS_FOLDER"]
DEPLOY = int(os.environ["CHAOS_DEPLOY"])

app = App(
    namespace=os.environ["CHAOS_NAMESPACE"],
    lease=float(os.environ["CHAOS_LEASE"]),
    limits={rules.METERED: rules.LIMITS, rules.TENANTS: rules.TENANT_LIMITS},
)
task = {"max_attempts": 50 + DEPLOY, "backoff": lambda attempt: 0.05}
freezing.install(os.environ["CHAOS_STORE"], FOLDER, os.environ["CHAOS_WORKER"])


@contextlib.contextmanager
def recorded_run(fate=None, place=None):
    job, run = current(), os.urandom(8).hex()
    where = (os.environ["CHAOS_WORKER"], os.getpid())
    times = (claimed_at(job.job), time.monotonic())
    ledger.write(FOLDER, ledger.Started(run, job.id, job.attempt, *where, *times, place))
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
    with recorded_run(fate, place) as run:
        await asyncio.sleep(seconds)
    return run


def blocking(seconds=0, fate=None, place=None, limit=None):
    with recorded_run(fate, place) as run:
        time.sleep(seconds)
    return run


app.task(name="in_process", **task)(blocking)
app.task(name="in_thread", threaded=True, **task)(blocking)
app.task(name=f"{rules.ONCE} in_process", rerun=False, **task)(blocking)
app.task(name=f"{rules.ONCE} in_thread", threaded=True, rerun=False, **task)(blocking)

# Each deploy adds a task, and moves one to the other kind of runner.
for number in range(DEPLOY + 1):
    app.task(name=f"{rules.SINCE} {number}", threaded=True, **task)(blocking)
app.task(name="moving", threaded=bool(DEPLOY % 2), **task)(blocking)


def weigh(text, checksum):
    if zlib.crc32(text.encode()) != checksum:
        raise Fail("the arguments have changed")
    return blocking(0.05)


app.task(name="large in_process", **task)(weigh)
app.task(name="large in_thread", threaded=True, **task)(weigh)


@app.task(**task)
async def delegate() -> Spec:
    with recorded_run() as run:
        return in_loop.spec().using(label=run)


async def saga(do):
    """`do(operation, name, ...)` runs one of the job's operations."""
    job = current()

    def effect(name, called):
        ledger.write(FOLDER, ledger.Stepped(job.id, name, value := os.urandom(8).hex(), called))
        return value

    async def seen(operation, name, *args, **kwargs):
        try:
            value = await do(operation, name, *args, **kwargs)
        except ReceiveTimeout:
            value = None
        ledger.write(FOLDER, ledger.Replayed(job.id, name, value, time.monotonic()))

    await seen("step", "first", effect, "first", time.monotonic())
    await seen("sleep", "nap", 0.05)
    for n in range(len(rules.SIGNALS)):
        await seen("receive", f"signal-{n}", topic="answers")
        await seen("step", f"after-{n}", effect, f"after-{n}", time.monotonic())
    await seen("receive", "silence", timeout=0.05)
    await seen("call", "child", in_loop.spec(0.02))
    await seen("step", "last", effect, "last", time.monotonic())


@app.task(name=f"{rules.SAGA} in_loop", **task)
async def saga_in_loop():
    await saga(
        lambda operation, *args, **kwargs: getattr(current(), f"a{operation}")(*args, **kwargs)
    )


def blocking_saga():
    async def do(operation, *args, **kwargs):
        return getattr(current(), operation)(*args, **kwargs)

    without_loop(saga(do))


app.task(name=f"{rules.SAGA} in_process", **task)(blocking_saga)
app.task(name=f"{rules.SAGA} in_thread", threaded=True, **task)(blocking_saga)

app.schedule("tick", in_loop.spec().using(queue=rules.TICKS), every=rules.TICK)
