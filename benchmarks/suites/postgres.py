"""PostgreSQL, on its default settings, against the fastest peer at each measure."""

import contextlib
import multiprocessing
import time

from benchmarks.databases import databases
from benchmarks.harness import TIMEOUT, System, latency, peer_python, throughput
from benchmarks.report import Row, medians, showing_fastest
from benchmarks.sleepers import percent_of_ideal
from jobyard import App, Spec

PEERS = ("gylo", "pgqueuer")
PRODUCERS = 64


def produce(url, barrier, seconds):
    app, spec = App(url), Spec("noop")
    app.store.admin.migrate()
    barrier.wait(TIMEOUT)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        app.enqueue(spec)


def many_producers(store, *, wakeups, seconds=3):
    """Each is a process that enqueues singly. One listener stands for a worker."""
    context = multiprocessing.get_context("fork")
    with store(None) as url, contextlib.closing(App(f"{url}?wakeups={wakeups}")) as app:
        arguments = (app.settings.url, context.Barrier(PRODUCERS), seconds)
        app.store.admin.migrate()
        producers = [context.Process(target=produce, args=arguments) for _ in range(PRODUCERS)]
        for producer in producers:
            producer.start()
        stop_listening = app.store.notifier.watch(lambda: None)
        for producer in producers:
            producer.join()
        stop_listening()
        if any(producer.exitcode for producer in producers):
            raise RuntimeError("a producer failed")
        return {"enqueue": app.queue("default").stats().ready / seconds}


def run(rounds, jobs=100_000, waits=200):
    with databases("postgres") as store:
        ours, ours_async = (System("jobyard", {"async": flag}, store) for flag in (False, True))
        gylo, pgqueuer = (System(name, {}, store, peer_python(name)) for name in PEERS)
        m = medians(
            rounds,
            sync=lambda: throughput(ours, jobs),
            gylo=lambda: throughput(gylo, jobs // 5),
            gylo_deep=lambda: throughput(gylo, jobs),
            pgqueuer=lambda: throughput(pgqueuer, jobs // 5),
            async_=lambda: throughput(ours_async, jobs),
            single=lambda: throughput(ours, jobs // 10, "single"),
            gylo_single=lambda: throughput(gylo, jobs // 10, "single"),
            latency=lambda: latency(ours_async, waits, idle_seconds=0.1),
            gylo_latency=lambda: latency(gylo, waits, idle_seconds=0.1),
            fleet=lambda: percent_of_ideal(store),
            waking=lambda: many_producers(store, wakeups=True),
            quiet=lambda: many_producers(store, wakeups=False),
        )

    def against(theirs, measure, own, figure, unit, **target):
        peer = theirs.partition("_")[0]
        return Row(measure, m[own][figure], unit, m[theirs][figure], peer, **target)

    for kind, own in (("sync", "sync"), ("async", "async_")):
        yield against("gylo", f"Drain, {kind} tasks", own, "drain", "/s", at_least=1.5)
        cpu = (f"CPU per job, {kind}", own, "cpu_us", "µs")
        yield from showing_fastest([against("gylo", *cpu), against("pgqueuer", *cpu, at_most=1)])
    yield against("gylo_deep", f"Drain, with {jobs:,} jobs on both sides", "sync", "drain", "/s")
    yield against("pgqueuer", "Bulk enqueue", "sync", "enqueue", "/s", at_least=1.3)
    yield against("gylo_single", "Single enqueue", "single", "enqueue", "/s", at_least=1)
    yield against("gylo_latency", "Enqueue to start, p50", "latency", "p50_ms", "ms", at_most=1.15)
    yield against("gylo_latency", "Enqueue to start, p99", "latency", "p99_ms", "ms")
    yield Row("16 workers, 50 ms tasks", m["fleet"]["percent"], "% of ideal", at_least=90)
    rates = (m["waking"]["enqueue"], "/s", m["quiet"]["enqueue"], "wake-ups off")
    yield Row(f"{PRODUCERS} producers, one job at a time", *rates, at_least=0.8)
