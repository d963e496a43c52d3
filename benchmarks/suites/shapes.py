"""Loads that are not empty jobs in one nearby queue. The store is PostgreSQL unless one is named.

$ROWS picks among the names in `PARTS`, and $SCALE multiplies the numbers of jobs.
"""

import contextlib
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import usage
from benchmarks.databases import databases
from benchmarks.delay import delaying
from benchmarks.harness import ROOT, TIMEOUT, System, picked, sqlite_file, throughput, trial
from benchmarks.report import Row, medians
from benchmarks.suites.redis import redis
from benchmarks.suites.scale import BATCH, add, milliseconds
from jobyard import App, Spec
from tests.support.release import RELEASE, unpack_release
from tests.support.waiting import wait_until

SECONDS = 4
"""A drain is cut off after this long, and its rate is that of the jobs that have ended."""
LOADS = {
    "pipelines": ("three-step pipelines", 24_000),
    "group": ("one group of limit 100", 12_000),
    "groups": ("1,000 groups", 24_000),
    "limited": ("a queue of concurrency 100", 12_000),
}


def scaled(n):
    return max(3, round(n * float(os.environ.get("SCALE", 1))))


def shaped(store, shape="plain", **tuning):
    defaults = {"shape": shape, "workers": 1, "seconds": SECONDS}
    return System("shaped_jobyard", defaults | tuning, store)


@contextlib.contextmanager
def filled(system, n):
    with trial(system, scaled(n)) as one:
        one.produce("bulk")
        yield one


@contextlib.contextmanager
def working(one, ms=0):
    """Yields the ids of the workers' processes, which are `ms` away from the store."""
    with delaying(one.url, ms) as far, contextlib.ExitStack() as fleet:
        one.env["BENCH_FAR"] = far
        pids = [fleet.enter_context(one.worker()).pid for _ in range(one.system.tuning["workers"])]
        one.produce("await_workers")
        if "queues" not in one.system.tuning:  # Those queues are not paused, so they drain now.
            wait_until(partial(are_calm, pids), "the runners to start")
        yield pids


def are_calm(pids):
    before = sum(map(usage.cpu_seconds, pids))
    time.sleep(0.4)
    return sum(map(usage.cpu_seconds, pids)) - before < 0.04 + 0.01 * len(pids)


def drain(system, n, ms=0):
    with filled(system, n) as one:
        with working(one, ms) as pids:
            one.produce("drain")
            peak = usage.peak_mb(pids[0])
        one.produce("times")
        times, drained = one.read("times"), one.read("drain")
    if not drained["is_whole"]:
        times = [(start, end) for start, end in times if end <= drained["until"]]
    if not times:
        return {"drain": 1 / SECONDS, "peak_mb": peak}  # It is less, but a ratio needs a figure.
    starts, ends = zip(*times, strict=True)
    until = max(ends) if drained["is_whole"] else drained["until"]
    return {"drain": len(times) / (until - min(starts)), "peak_mb": peak}


def compared(title, m, figure, unit, other_name, **target):
    return Row(title, m["ours"][figure], unit, m["other"][figure], other_name, **target)


def release(rounds, postgres):
    with tempfile.TemporaryDirectory() as folder:
        source = unpack_release(folder)
        for shape, at_least in (("pipelines", 8), ("group", 25)):
            (title, n), now = LOADS[shape], shaped(postgres, shape)
            then = now._replace(source=source)
            m = medians(rounds, ours=partial(drain, now, n, 2), other=partial(drain, then, n, 2))
            yield compared(f"At 2 ms: {title}", m, "drain", "/s", RELEASE, at_least=at_least)


def workers(shape, rounds, postgres):
    title, n = LOADS[shape]
    for ms in (2, 20):
        eight, one = (partial(drain, shaped(postgres, shape, workers=k), n, ms) for k in (8, 1))
        m = medians(rounds, ours=eight, other=one)
        yield compared(f"8 workers at {ms} ms: {title}", m, "drain", "/s", "one", at_least=0.9)


def bystander(rounds, postgres):
    def measure(ms):
        system = shaped(postgres, "pipelines", workers=8)
        with filled(system, LOADS["pipelines"][1]) as one, working(one, ms):
            one.produce("stand_by")
            return one.read("bystander")

    for ms in (2, 20):
        m = medians(rounds, ours=partial(measure, ms))["ours"]
        title = f"A grouped enqueue beside 8 workers' pipelines at {ms} ms, p99"
        yield Row(title, m["busy_ms"], "ms", m["idle_ms"], "idle")
        yield Row("The same", m["busy_ms"], "ms", m["apart_ms"], "in another namespace")
        yield Row(f"{title}, over idle", m["added_ms"], "ms", at_most=50, is_shown=False)


def groups(rounds, postgres):
    for name, store in {"SQLite": sqlite_file, "PostgreSQL": postgres, "Redis": redis}.items():
        grouped, plain = (
            partial(throughput, System("jobyard", tuning, store), scaled(50_000))
            for tuning in ({"groups": 1000}, {})
        )
        m = medians(rounds, ours=grouped, other=plain)
        yield compared(f"{name}: 1,000 groups", m, "drain", "/s", "plain", at_least=0.45)


def threads(rounds, _postgres):
    def measure(threads, n):
        with trial(shaped(sqlite_file, threads=threads), scaled(n)) as one:
            one.env["LD_PRELOAD"] = str(shim)
            one.produce("enqueue_on_threads")
            return {"enqueue": one.n / one.read("elapsed")}

    with tempfile.TemporaryDirectory() as folder:
        shim, source = Path(folder, "slow_flush.so"), ROOT / "benchmarks/slow_flush.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, source], check=True)
        m = medians(rounds, ours=partial(measure, 32, 3200), other=partial(measure, 1, 500))
    if m["other"]["enqueue"] > 500:
        raise RuntimeError("an enqueue took less than a slowed flush")
    title = "SQLite: 32 threads enqueueing, with a flush of 2 ms"
    yield compared(title, m, "enqueue", "/s", "one", at_least=8)


def preload(rounds, _postgres):
    def measure(*flags):
        tuning = {"nap": 0.001, "ballast_mb": 100, "processes": 4, "seconds": TIMEOUT / 2}
        system = shaped(sqlite_file, "naps", flags=flags, **tuning)
        with filled(system, 4000) as one, working(one) as pids:
            one.produce("drain")
            return {"pss_mb": usage.pss_mb(pids[0])}

    m = medians(rounds, ours=partial(measure, "--preload"), other=measure)
    title = "SQLite: proportional memory, four runners of a 100 MB app with `--preload`"
    yield compared(title, m, "pss_mb", "MB", "without", at_most=0.4)


def queues(rounds, postgres):
    many, few = (
        partial(drain, shaped(postgres, "queues", queues=count, flags=["-q", "t-*"]), 40_000, 2)
        for count in (2000, 4)
    )
    m = medians(rounds, ours=many, other=few)
    yield compared("`-q 't-*'` over 2,000 queues at 2 ms", m, "drain", "/s", "four", at_least=0.8)


def capacity(rounds, postgres):
    def measure(ready):
        with postgres(None) as url, contextlib.closing(App(url)) as app:
            spec = Spec("empty", {"i": 0})
            for start in range(0, ready, BATCH):
                add(app.store, spec, min(BATCH, ready - start))
            app.queue("default").set_limits(capacity=2_000_000)
            return {"ms": milliseconds(partial(app.enqueue, spec))}

    m = medians(rounds, ours=partial(measure, scaled(1_000_000)), other=partial(measure, 0))
    title = "An enqueue under a capacity, over 1,000,000 ready jobs"
    yield compared(title, m, "ms", "ms", "empty", at_most=2)


def behind(rounds, postgres):
    def measure(n):
        with filled(shaped(postgres, "naps", nap=1), n) as one, working(one):
            one.produce("start_behind")
            return one.read("start")

    m = medians(rounds, ours=partial(measure, 1_000_000), other=partial(measure, 0))
    title = "The start of an async job behind 1,000,000 slow `def` jobs"
    yield compared(title, m, "ms", "ms", "a few")
    yield Row(title, m["ours"]["ms"], "ms", at_most=1000, is_shown=False)


def large(rounds, postgres):
    def measure(size):
        system = shaped(postgres, size=size, seconds=TIMEOUT / 2)
        with filled(system, 200) as one, working(one) as pids:
            one.produce("drain")
            if not one.read("drain")["is_whole"]:
                raise RuntimeError(f"not every job of {size:,} bytes ran")
            return {"peak_mb": usage.peak_mb(pids[0])}

    m = medians(rounds, ours=partial(measure, 4_000_000), other=partial(measure, 1))
    yield compared("Peak memory, 200 async jobs of 4 MB", m, "peak_mb", "MB", "small jobs")
    yield Row("Peak memory", m["ours"]["peak_mb"], "MB", at_most=2**30 / 1e6, is_shown=False)


def unknown(rounds, postgres):
    beside, alone = (partial(drain, shaped(postgres, one), 20_000) for one in ("unknown", "plain"))
    m = medians(rounds, ours=beside, other=alone)
    title = "20,000 jobs among 200,000 of an unknown task"
    yield compared(title, m, "drain", "/s", "alone", at_least=0.8)
    yield compared("The same, peak memory", m, "peak_mb", "MB", "alone", at_most=1.25)


PARTS = {
    "release": release,
    **{f"workers-{shape}": partial(workers, shape) for shape in LOADS},
    **{
        part.__name__: part
        for part in (bystander, groups, threads, preload, queues, capacity, behind, large, unknown)
    },
}


def run(rounds):
    names = picked("ROWS", PARTS)
    with databases("postgres") as postgres:
        for name in names:
            yield from PARTS[name](rounds, postgres)
