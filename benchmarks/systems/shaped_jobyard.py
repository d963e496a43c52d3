"""Jobyard for `suites/shapes.py`. Several workers may run, so the store's own times are used.

Workers and the bystander reach the store by $BENCH_FAR. What release 0.1 runs of this module must
keep to that release's names.
"""

import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from statistics import median

from benchmarks.probe import OPT, URL, N, report
from jobyard import App, Spec, pipeline

FAR = os.environ.get("BENCH_FAR", URL)
TIMEOUT = 60

app = App(URL)
queue = app.queue("default")
# These are many small objects, as an app's are, so a collection would copy a fork's pages.
ballast = [{"n": n} for n in range(OPT.get("ballast_mb", 0) * 4500)]


@app.task(name="empty")
async def empty(i: int, text: str = "") -> None: ...


@app.task(name="nap")
def nap(seconds: float) -> None:
    time.sleep(seconds)


@app.task(name="clock")
async def clock() -> float:
    return time.monotonic()


SHAPES = {
    "plain": lambda i: [empty.spec(i)],
    "pipelines": lambda i: [] if i % 3 else [pipeline(map(empty.spec, range(i, i + 3)))],
    "group": lambda i: [empty.using(group="one", group_limit=100).spec(i)],
    "groups": lambda i: [empty.using(group=f"g{i % 1000}").spec(i)],
    "limited": lambda i: [empty.spec(i)],
    "queues": lambda i: [empty.using(queue=f"t-{i % OPT['queues']}").spec(i)],
    "unknown": lambda i: [Spec("unknown", {"i": i})] * 10 + [empty.spec(i)],
    "naps": lambda _: [nap.spec(OPT["nap"])],
}


def many(ints):
    if size := OPT.get("size"):
        for i in ints:
            empty.enqueue(i, "x" * size)
    else:
        app.enqueue_many(spec for i in ints for spec in SHAPES[OPT["shape"]](i))


@asynccontextmanager
async def producer():
    queue.pause()  # No job starts until every worker is up.
    if OPT["shape"] == "limited":
        queue.set_limits(concurrency=100)
    yield lambda _: None, many


def worker():
    command = ["-m", "jobyard", "worker", f"{__name__}:app", "--store", FAR]
    flags = ["--processes", str(OPT.get("processes", 1)), *OPT.get("flags", [])]
    os.execv(sys.executable, [sys.executable, *command, *flags])


def _wait_until(condition, seconds):
    end = time.monotonic() + seconds
    while not (is_met := condition()) and time.monotonic() < end:
        time.sleep(0.2)
    return is_met


def _is_drained():
    every = app.store.queries.stats() if "queues" in OPT else [queue.stats()]
    if any(stats.failed for stats in every):
        raise RuntimeError("a job failed")
    return sum(stats.completed for stats in every) >= N


def _drain():
    queue.resume()
    return _wait_until(_is_drained, OPT["seconds"])


def _bystander_p99(is_over, **settings):
    bystander, waits = App(FAR, **settings), []
    spec = Spec("empty", {"i": 0}, queue="bystander", group="bystander")
    bystander.enqueue(spec)
    while not (waits and is_over()):
        began = time.monotonic()
        bystander.enqueue(spec)
        waits.append(1000 * (time.monotonic() - began))
        time.sleep(0.005)
    return sorted(waits)[math.ceil(0.99 * len(waits)) - 1]


def await_workers():
    if not _wait_until(lambda: len(app.workers()) == OPT["workers"], TIMEOUT):
        raise RuntimeError("not every worker started")


def drain():
    report("drain", {"is_whole": _drain(), "until": time.time()})


def stand_by():
    end = time.monotonic() + OPT["seconds"] / 2
    idle = _bystander_p99(lambda: time.monotonic() > end)
    App(FAR, namespace="apart").queues()
    with ThreadPoolExecutor() as threads:
        draining = threads.submit(_drain)
        # Another namespace shares the cores and the server, but no table or lock.
        apart = threads.submit(_bystander_p99, draining.done, namespace="apart")
        busy = _bystander_p99(draining.done)
    draining.result()
    waits = {"idle_ms": idle, "busy_ms": busy, "apart_ms": apart.result()}
    report("bystander", waits | {"added_ms": busy - idle})


def times():
    jobs = app.jobs(state="completed", task="empty")
    report("times", [(job.started_at.timestamp(), job.finished_at.timestamp()) for job in jobs])


def start_behind():
    def wait():
        began = time.monotonic()
        return 1000 * (clock.enqueue().result(TIMEOUT) - began)

    queue.resume()
    report("start", {"ms": median(wait() for _ in range(9))})


def enqueue_on_threads():
    def enqueue(first):
        for i in range(first, N, OPT["threads"]):
            empty.enqueue(i)

    queue.stats()  # This creates the schema before the clock starts.
    began = time.monotonic()
    with ThreadPoolExecutor(OPT["threads"]) as threads:
        list(threads.map(enqueue, range(OPT["threads"])))
    report("elapsed", time.monotonic() - began)
    if queue.stats().ready != N:
        raise RuntimeError("the jobs that are stored are not the jobs that were enqueued")


ROLES = {
    role.__name__: role
    for role in (await_workers, drain, stand_by, times, start_behind, enqueue_on_threads)
}
