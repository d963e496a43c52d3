"""Jobs through RabbitMQ against Celery on the same node, and what notices do for MariaDB."""

import contextlib
import sys
import uuid

from benchmarks.harness import System, latency, peer_python, throughput, trial
from benchmarks.report import Row, medians
from tests.support.backends import running
from tests.support.rabbitmq import running_rabbitmq


def fresh(module, url_for, python=sys.executable, **tuning):
    """A system with a namespace, or a queue, that no other trial has used."""
    name = f"b{uuid.uuid4().hex[:12]}"
    tuning["name"] = name
    return System(module, tuning, lambda _: contextlib.nullcontext(url_for(name)), python)


def through(system, n):
    """Producer, broker, store and worker all at once: from the first job's start to the last's."""
    system.tuning["beside"] = True
    with trial(system, n) as one, one.worker() as worker:
        one.produce("bulk")
        started, _ = one.finish(worker)
        return {"rate": (n - 1) / (max(started) - min(started))}


def run(rounds, jobs=40_000, waits=200):
    python = peer_python("celery")
    with running_rabbitmq() as rabbit:
        with running("redis") as redis:

            def ours():
                return fresh("jobyard_amqp", redis.url_for, broker=rabbit.url, storeless=True)

            def celery():
                return fresh("celery_amqp", lambda _: rabbit.url, python)

            m = medians(
                rounds,
                ours=lambda: through(ours(), jobs),
                celery=lambda: through(celery(), jobs // 10),
                ours_apart=lambda: throughput(ours(), jobs),
                celery_apart=lambda: throughput(celery(), jobs // 10),
            )
        rates = (m["ours"]["rate"], "/s", m["celery"]["rate"], "celery")
        yield Row("Through RabbitMQ into Redis and run, confirms on", *rates, at_least=2)
        for figure, measure in (
            ("enqueue", "Bulk enqueue alone"),
            ("drain", "Drain of a full broker"),
        ):
            yield Row(measure, m["ours_apart"][figure], "/s", m["celery_apart"][figure], "celery")

        with running("mysql") as mariadb:

            def wait(broker):
                system = fresh("jobyard_amqp", mariadb.url_for, broker=broker)
                return latency(system, waits, idle_seconds=0.1)

            m = medians(rounds, notices=lambda: wait(rabbit.url), poll=lambda: wait(None))
        medians_ms = (m["notices"]["p50_ms"], "ms", m["poll"]["p50_ms"], "no broker")
        yield Row("Enqueue to start on MariaDB with the broker, p50", *medians_ms, at_most=0.25)
