"""What a store holds before its upgrade. Either release can write it, in a process of its own.

Jobs that must stay as they are wait in queues that nothing claims from here.
"""

import contextlib

from jobyard import parallel, pipeline
from jobyard.model import outcomes
from tests.support.driver import BOOM, HOUR, Driver, backing_off
from tests.support.waiting import wait_until
from tests.upgrade.snapshot import snapshot
from tests.upgrade.tasks import (
    app,
    count_down,
    crash,
    delegate,
    echo,
    give_up,
    join,
    length,
    report,
)

LARGE = 300_000
"""Characters. Every store treats arguments of this size in its own way."""


def _echo(key, **options):
    return echo.spec(key).using(**options)


def _named(key, queue, **options):
    return _echo(key, id=key, queue=queue, **options)


def _claim(queue, slots=1, **options):
    return Driver(app.store).ask(slots, [queue], **options).jobs


def _settle(*given):
    Driver(app.store).settle(*given)


def _transitions():
    return getattr(app.store, "transitions", app.store)  # Release 0.1 has one contract.


def _snapshot():
    return snapshot(app.settings.url, app.settings.namespace)


def _what_a_worker_leaves():
    with app.worker(["default"], concurrency=1):
        wait_until(lambda: list(app.jobs(queue="ticks")), "a tick")
    later = report.spec().using(queue="later")
    app.enqueue_many(
        [
            _named("completed", "default", label="é 😀", description="a\nb", meta={"k": "v"}),
            give_up.spec().using(id="failed", unique="freed", on_failure=later),
            crash.spec().using(id="backing-off", group="stuck", backoff=HOUR),
            delegate.spec().using(id="parent", unique="parent"),
            pipeline(_echo("first"), _echo("second", queue="later"), join.spec()).using(
                id="pipeline", on_finish=later
            ),
            parallel(
                _echo("done"),
                give_up.spec().using(on_failure=length.spec("cause").using(queue="later")),
                _echo("left", queue="later"),
                max_failures=1,
            ).using(id="parallel"),
            pipeline(
                parallel(_echo("x"), pipeline(_echo("y"), join.spec().using(queue="later"))),
                join.spec(),
            ).using(id="nested"),
            pipeline(_echo("kept"), give_up.spec(), _echo("never")).using(id="failed-flow"),
            pipeline(_echo("whole"), join.spec()).using(id="completed-flow"),
        ]
    )
    with app.worker(["default"], concurrency=1):
        wait_until(lambda: app.job("backing-off").info().attempts, "the first attempt")
        wait_until(lambda: not (one := app.queue("default").stats()).ready + one.running)


def _waiting_jobs():
    app.enqueue_many(
        [
            _named("scheduled", "later", delay=HOUR),
            _named("cancelled", "later"),
            _named("expiring", "later", expires=HOUR),
            _named("expired", "later", expires=0.001),
            _named("holder", "later", unique="held", on_finish=report.spec()),
            _named("behind", "default", group="stuck"),
            length.spec("é" * LARGE).using(id="large", queue="later"),
            *(_named(f"p{n}", "ranked", priority=n) for n in (0, -100, 100, -1, 7)),
            # A group's order is that of arrival, whatever the priority.
            *(_named(f"g{n}", "grouped", group="one", priority=50 * n - 100) for n in range(5)),
            *(_named(f"w{n}", "later", group="wide", group_limit=2) for n in range(4)),
            *(count_down.spec().using(id=f"page{n}", queue="later") for n in range(2)),
            pipeline(_echo("resumed"), join.spec()).using(id="cancelled-flow", queue="later"),
            pipeline(_echo("again"), join.spec()).using(id="retried-flow", queue="later"),
        ]
    )
    _settle(backing_off(*_claim("grouped")))
    app.cancel(["cancelled", "cancelled-flow", "retried-flow"])
    app.retry(["retried-flow"])
    app.counter("pages").init(3)
    app.counter("pages").ack("early")


def _running_jobs():
    """Returns the token of the one live lease."""
    names = ["rescued", "deferred", "lapsed", "cancel-pending", "remove-pending"]
    app.enqueue_many(
        [
            *(_named(name, "running") for name in names),
            pipeline(_echo("stopping"), _echo("never")).using(id="cancelling", queue="running"),
            _named("live", "running", unique="running"),
        ]
    )
    (rescued,) = _claim("running", lease=1)
    others = _claim("running", 5)
    (live,) = _claim("running")
    wait_until(lambda: _transitions().sweep(_now()).rescued == [rescued.id])
    _settle(outcomes.unknown_task(others[0], _now()))
    _transitions().heartbeat(others[1:], 1)
    app.cancel(["cancel-pending", "cancelling"])
    app.remove(["remove-pending"])
    return live.token


def _now():
    return getattr(app.store, "queries", app.store).now()


def _limited_queues():
    app.queue("ranked").set_limits(concurrency=1)
    app.queue("rated").set_limits(rate=1, per=HOUR)
    app.queue("paused").pause()
    app.queue("paused").set_limits(capacity=1)
    app.queue("lifted").set_limits(capacity=None)
    app.enqueue_many(
        [
            _named("within-rate", "rated"),
            *(_named(queue, queue) for queue in ("rated", "paused", "declared", "lifted")),
        ]
    )
    _settle(outcomes.completed(_claim("rated")[0], '"within-rate"'))


def everything():
    _what_a_worker_leaves()
    _limited_queues()
    live_token = _running_jobs()
    _waiting_jobs()
    return {"live_token": live_token, "snapshot": _snapshot()}


def a_little():
    app.queue("later").set_limits(capacity=10)
    app.enqueue_many(
        [
            _named("plain", "later", priority=-3),
            *(_named(f"g{n}", "later", group="one") for n in range(2)),
            pipeline(_echo("step"), join.spec()).using(id="flow", queue="later", unique="held"),
        ]
    )
    _settle(outcomes.failed(_claim("later")[0], BOOM))
    return _snapshot()


def large_flows(size):
    """Each is left in the middle of a phase, since one step cannot visit all of its members."""

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def add(name):
        return app.enqueue(parallel([length.spec("")] * size).using(id=name, queue=name))

    cancelling, retrying = add("cancelling"), add("retrying")
    retrying.cancel()
    # Each call would sweep until its flow is done, so this stands for Ctrl-C after the first step.
    app.store._sweep = interrupt
    for call in (retrying.retry, cancelling.cancel):
        with contextlib.suppress(KeyboardInterrupt):
            call()
    return a_little()


def two_jobs(to_remove):
    """Returns the highest row number that has been given out."""
    app.enqueue_many([_named("oldest", "later"), _named("newest", "default")])
    (newest,) = _claim("default")
    _settle(outcomes.completed(newest, "null"))
    app.remove(to_remove)
    return newest.key
