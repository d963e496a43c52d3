"""Durable steps, against DBOS and gylo."""

import contextlib
from functools import partial

import psycopg
from redis import Redis

from benchmarks.harness import System, latency, peer_python, trial
from benchmarks.report import Row, medians, showing_fastest
from benchmarks.stores import on_each_store
from jobyard import Spec
from jobyard.model.times import DAY
from jobyard.stores import open_store
from tests.support.driver import Driver, sleeping, waiting_in
from tests.support.waiting import wait_until

ASLEEP = 100_000


def stepping(system, jobs, steps):
    """From the first job's start to the last one's end."""
    with trial(system._replace(tuning=system.tuning | {"steps": steps}), 2 * jobs) as one:
        one.produce("bulk")
        with one.worker() as worker:
            times, _ = one.finish(worker)
    seconds = max(times) - min(times)
    return {"rate": jobs * steps / seconds, "ms": 1000 * seconds / steps}


def tidy(url):
    """Do now what the server would otherwise do beside the drain, after so many writes."""
    if url.startswith("postgres"):
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("VACUUM")
    elif url.startswith("redis"):
        with Redis.from_url(url) as client:

            def is_idle():
                return not client.info("persistence")["aof_rewrite_in_progress"]

            wait_until(is_idle), client.bgrewriteaof(), wait_until(is_idle)


def drain_beside_sleepers(system, asleep, jobs=100_000):
    with trial(system, jobs) as one:
        if asleep:
            with contextlib.closing(open_store(one.url, "jobyard")) as store:
                yard = Driver(store)
                for _ in range(asleep // 1000):
                    yard.add(*[Spec("sleeper")] * 1000)
                    yard.settle(*(waiting_in(job, sleeping(0, DAY)) for job in yard.ask(1000).jobs))
        one.produce("bulk")
        tidy(one.url)
        return one.drain()


def rows_on(name, store, rounds):
    ours, plain = System("stepping_jobyard", {}, store), System("jobyard", {"async": True}, store)
    peers = {}
    if name != "Redis":
        peers["DBOS"] = (
            System(
                "dbos", {"threads": 8 if "PostgreSQL" in name else 4}, store, peer_python("dbos")
            ),
            300,
        )
    if name.startswith("PostgreSQL"):
        peers["gylo"] = System("stepping_gylo", {}, store, peer_python("gylo")), 2000
    is_near = "ms" not in name
    measures = {"many": partial(stepping, ours, 5000, 10), "one": partial(stepping, ours, 1, 1000)}
    for peer, (system, jobs) in peers.items():
        measures[f"many {peer}"] = partial(stepping, system, jobs if is_near else jobs // 3, 10)
        measures[f"one {peer}"] = partial(stepping, system, 1, 1000)
    measures["signal"] = partial(latency, ours, idle_seconds=0.1)
    measures["start"] = partial(latency, plain, idle_seconds=0.1)
    if is_near:
        measures["long"] = partial(stepping, ours, 1, 10_000)
        measures["sleepers"] = partial(drain_beside_sleepers, plain, ASLEEP)
        measures["none"] = partial(drain_beside_sleepers, plain, 0)
    m = medians(rounds, **measures)

    least = {("PostgreSQL", "gylo"): 3, ("PostgreSQL", "DBOS"): 15, ("SQLite", "DBOS"): 30}
    rates, times = [], []
    for peer in peers or [""]:
        many, one = (m.get(f"{shape} {peer}", {}) for shape in ("many", "one"))
        title = f"{name}: many jobs of 10 steps"
        rates.append(
            Row(title, m["many"]["rate"], "/s", many.get("rate"), peer, least.get((name, peer)))
        )
        title, most = f"{name}: one job of 1,000, a step", 1 if peer == "DBOS" else None
        times.append(Row(title, m["one"]["ms"], "ms", one.get("ms"), peer, at_most=most))
    yield from showing_fastest(rates) + showing_fastest(times)
    p50 = (m["signal"]["p50_ms"], "ms", m["start"]["p50_ms"], "enqueue to start")
    yield Row(f"{name}: a signal to the next line, p50", *p50, at_most=2)
    if is_near:
        each = (m["long"]["ms"], "ms", m["one"]["ms"], "of 1,000")
        yield Row(f"{name}: one job of 10,000, a step", *each, at_most=1.2)
        drains = (m["sleepers"]["drain"], "/s", m["none"]["drain"], "none")
        yield Row(f"{name}: plain drain, {ASLEEP:,} jobs asleep", *drains, at_least=0.9)


def run(rounds):
    return on_each_store(rows_on, rounds)
