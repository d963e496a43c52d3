"""Redis against the fastest peer at each measure. Every server keeps an append-only file."""

import contextlib

from benchmarks.harness import System, latency, peer_python, throughput
from benchmarks.report import Row, medians
from benchmarks.sleepers import percent_of_ideal
from tests.support.backends import running


@contextlib.contextmanager
def redis(_folder):
    with running("redis") as backend:
        yield backend.url_for("jobyard")


def run(rounds):
    ours, ours_async = (System("jobyard", {"async": flag}, redis) for flag in (False, True))
    dramatiq, bullmq, celery = (
        System(name, {}, redis, peer_python(name)) for name in ("dramatiq", "bullmq", "celery")
    )
    m = medians(
        rounds,
        sync=lambda: throughput(ours, 100_000),
        dramatiq=lambda: throughput(dramatiq, 20_000, "single"),
        async_=lambda: throughput(ours_async, 100_000),
        bullmq=lambda: throughput(bullmq, 20_000),
        single=lambda: throughput(ours, 20_000, "single"),
        latency=lambda: latency(ours, idle_seconds=0.1),
        celery=lambda: latency(celery, idle_seconds=0.1),
        fleet=lambda: percent_of_ideal(redis),
    )

    def against(peer, measure, own, figure, unit, **target):
        return Row(measure, m[own][figure], unit, m[peer][figure], peer, **target)

    for kind, own in (("sync", "sync"), ("async", "async_")):
        yield against("dramatiq", f"Drain, {kind} tasks", own, "drain", "/s", at_least=6)
        yield against("dramatiq", f"CPU per job, {kind}", own, "cpu_us", "µs", at_most=1 / 3)
    yield against("dramatiq", "Drain of jobs enqueued singly", "single", "drain", "/s")
    yield against("bullmq", "Bulk enqueue", "sync", "enqueue", "/s", at_least=4)
    yield against("dramatiq", "Single enqueue", "single", "enqueue", "/s", at_least=1)
    yield against("celery", "Enqueue to start, p50", "latency", "p50_ms", "ms", at_most=1.25)
    yield against("celery", "Enqueue to start, p99", "latency", "p99_ms", "ms")
    yield Row("16 workers, 50 ms tasks", m["fleet"]["percent"], "% of ideal", at_least=90)
