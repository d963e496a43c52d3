"""Celery's tasks on real workers."""

import math
from datetime import UTC, datetime
from decimal import Decimal
from itertools import pairwise

import pytest
from celery import chain, chord
from celery.exceptions import (
    ChordError,
    SoftTimeLimitExceeded,
    TaskRevokedError,
    TimeLimitExceeded,
    WorkerLostError,
)
from kombu.exceptions import ContentDisallowed

from jobyard import InvalidJob, Spec
from tests.support.driver import HOUR
from tests.support.waiting import DEADLINE, wait_until

on_sqlite = pytest.mark.stores("sqlite")


def test_results_progress_chords_and_revoking_need_only_the_store(shop, project):
    tasks = shop("""
        @task(name="slow", bind=True)
        def slow(self):
            self.update_state(state="PROGRESS", meta={"done": 1})
            wait_at("on")
            return {"done": 2}

        @task(name="total")
        def total(numbers):
            return sum(numbers)
    """)
    revoked = tasks.add.apply_async((1,), countdown=HOUR)
    revoked.revoke()
    slow = tasks.slow.delay()
    summed = chord([tasks.add.s(n, n) for n in range(3)], tasks.total.s())()
    project.start()
    wait_until(lambda: slow.state == "PROGRESS")
    assert slow.info == {"done": 1}
    project.open_gate("on")
    assert (slow.get(DEADLINE), summed.get(DEADLINE), revoked.state) == ({"done": 2}, 6, "REVOKED")
    assert tasks.app.job(slow.id).result() == {"done": 2}
    slow.forget()
    assert slow.state == "PENDING"


@on_sqlite
def test_values_come_back_as_celery_would_give_them(shop, project):
    tasks = shop("""
        @task(name="echo")
        def echo(value):
            return value
    """)
    values = [
        None,
        datetime.now(UTC),
        Decimal("1.10"),
        b"\xff",
        {"$jobyard": 1},
        "\0\ud800",
        math.inf,
    ]
    results = [tasks.echo.delay(value) for value in values]
    squeezed = tasks.echo.apply_async(["x"], compression="gzip")
    ignored = tasks.echo.apply_async([1], ignore_result=True)
    pickled = tasks.echo.apply_async([{1}], serializer="pickle")
    with pytest.raises(InvalidJob, match="4 MiB"):
        tasks.echo.delay("x" * 5 * 2**20)
    project.burst()
    assert [one.get(0) for one in (*results, squeezed)] == [*values, "x"]
    assert tasks.celery.AsyncResult(ignored.id).state == "PENDING"
    with pytest.raises(ContentDisallowed):
        pickled.get(0)
    info = tasks.app.job(results[0].id).info()
    assert (info.task, info.params["args"], info.params["kwargs"]) == ("echo", [None], {})


@on_sqlite
def test_retries_are_one_jobs_history_and_a_failed_job_can_be_retried(shop, project):
    tasks = shop("""
        @task(name="count", bind=True, max_retries=5)
        def count(self, left):
            if left:
                raise self.retry(args=[left - 1], exc=OSError(f"{left} left"), countdown=0.01)
            return self.request.retries

        @task(name="flaky", autoretry_for=(KeyError,), max_retries=2, default_retry_delay=0)
        def flaky():
            return {True: "fixed"}[is_open("fixed")]

        @task(name="rejecting", bind=True, acks_late=True)
        def rejecting(self):
            if not self.request.delivery_info["redelivered"]:
                raise errors.Reject("not now", requeue=True)
            return "again"
    """)
    counted, flaky, rejected = tasks.count.delay(2), tasks.flaky.delay(), tasks.rejecting.delay()
    project.burst()
    assert (counted.get(0), flaky.state, rejected.get(0)) == (2, "FAILURE", "again")
    assert len(list(tasks.app.jobs())) == 3
    assert [e.message for e in tasks.app.job(counted.id).info().errors] == ["2 left", "1 left"]
    failed = tasks.app.job(flaky.id).info()
    assert (failed.state, [error.type for error in failed.errors]) == ("failed", ["KeyError"] * 3)
    assert "in flaky" in failed.errors[-1].traceback

    project.open_gate("fixed")
    assert tasks.app.job(flaky.id).retry()
    project.burst()
    assert tasks.celery.AsyncResult(flaky.id).get(0) == "fixed"


@on_sqlite
def test_celery_hears_of_endings_that_its_tracer_never_sees(shop, project):
    tasks = shop("""
        @task(name="sleep", soft_time_limit=0.2)
        def sleep():
            time.sleep(600)

        @task(name="stubborn")
        def stubborn():
            note("stubborn")
            time.sleep(600)

        @task(name="crash")
        def crash():
            os.kill(os.getpid(), 9)

        @task(name="crash_once", acks_late=True, reject_on_worker_lost=True)
        def crash_once():
            if not os.path.exists("crashed"):
                open("crashed", "w").close()
                os.kill(os.getpid(), 9)
            return "again"

        on(signals.task_failure, lambda sender, **_: note("failure", sender.name))
        on(signals.task_revoked, lambda **how: note("why", how["terminated"], how["expired"]))
    """)
    project.start("--queue", "celery", "--queue", "other", processes=2)
    terminated = tasks.stubborn.delay()
    project.wait_for_notes("stubborn")
    terminated.revoke(terminate=True)
    expected = [
        (terminated, TaskRevokedError),
        (tasks.add.apply_async([1], expires=-1), TaskRevokedError),
        (tasks.sleep.delay(), SoftTimeLimitExceeded),
        (tasks.stubborn.apply_async(time_limit=0.2, queue="other"), TimeLimitExceeded),
        (tasks.crash.delay(), WorkerLostError),
        (tasks.celery.AsyncResult(chord([tasks.crash.si()], tasks.add.si(1))().id), ChordError),
    ]
    for result, error in expected:
        with pytest.raises(error):
            result.get(DEADLINE)
    assert tasks.crash_once.delay().get(DEADLINE) == "again"
    project.fleet.wait_until_drained()
    assert sorted(project.notes("why")) == [[False, True], [True, False]]
    assert sorted(project.notes("failure")) == [["crash"], ["crash"], ["sleep"], ["stubborn"]]


@on_sqlite
def test_revoking_reaches_a_later_link_and_a_retry_but_not_a_run(shop, project):
    tasks = shop("""
        @task(name="gated", bind=True)
        def gated(self, retries):
            note("start")
            wait_at("on")
            if retries:
                raise self.retry(countdown=0)
            return 1

        @task(name="replaced", bind=True)
        def replaced(self):
            return self.replace(gated.s(False) | add.s())
    """)
    project.start(processes=4)
    replaced = tasks.replaced.delay()
    last = chain(tasks.gated.s(False), tasks.add.s(1))()
    retrying, running = tasks.gated.delay(True), tasks.gated.delay(False)
    project.wait_for_notes("start", 4)
    tasks.celery.control.revoke([last.id, replaced.id, retrying.id, running.id])
    project.open_gate("on")
    project.fleet.wait_until_drained()
    assert [one.state for one in (last, replaced, retrying, running)] == ["REVOKED"] * 3 + [
        "SUCCESS"
    ]
    assert len(project.notes("start")) == 4


@on_sqlite
def test_a_message_runs_although_its_id_has_been_used(shop, project):
    tasks = shop("""
        @task(name="replaced", bind=True)
        def replaced(self):
            note("ran")
            return self.replace(add.s(1, 2))
    """)
    results = [tasks.replaced.apply_async(task_id="same") for _ in range(2)]
    project.burst()
    assert (results[0].get(0), len(project.notes("ran"))) == (3, 2)


@on_sqlite
@pytest.mark.parametrize(("broker", "order"), [("redis://", [0, 5, 9]), ("amqp://", [9, 5, 0])])
def test_routes_and_priorities(shop, project, broker, order):
    source = """
        from kombu import Exchange, Queue
        topics = Exchange("topics", type="topic")
        celery.conf.task_queues = [Queue("celery"), Queue("feeds:eu", topics, "feed.#")]
        celery.conf.task_routes = {"mail": {"queue": "mail"}}

        @task(name="mail")
        def mail(n):
            note("mail", n)
    """
    tasks = shop(source, broker_url=broker)
    for priority in (5, 9, 0):
        tasks.mail.apply_async([priority], priority=priority)
    feed = tasks.add.apply_async([1], exchange="topics", routing_key="feed.new")
    with pytest.raises(InvalidJob, match="no queue is bound"):
        tasks.add.apply_async([1], exchange="topics", routing_key="other")
    project.burst()
    assert project.notes("mail") == [[n] for n in order]
    assert (feed.get(0), tasks.app.job(feed.id).info().queue) == (1, "feeds_eu")


@on_sqlite
def test_a_rate_limit_holds_across_workers_and_for_calls_by_name(shop, project):
    tasks = shop("""
        @task(name="limited", rate_limit="5/s")
        def limited(): ...
    """)
    project.start(), project.start()
    project.fleet.wait_for_workers(2)
    tasks.add.delay(1).get(DEADLINE)
    tasks.celery.tasks.unregister("limited")
    for _ in range(11):
        tasks.celery.send_task("limited")
    project.fleet.wait_until_drained()
    starts = sorted(job.started_at for job in tasks.app.jobs(task="limited", state="completed"))
    assert [(b - a).total_seconds() >= 1 for a, b in pairwise(starts[::5])] == [True, True]


@on_sqlite
def test_native_tasks_share_the_app_and_tests_need_no_worker(shop):
    tasks = shop("""
        @app.task
        def double(n: int) -> int:
            return 2 * n
    """)
    with tasks.app.testing():
        assert tasks.add.delay(1, 2).get() == 3
        assert tasks.double.enqueue(2).result() == 4
        assert tasks.app.enqueue(Spec("add", {"args": [1], "kwargs": {"b": 4}})).result() == 5
