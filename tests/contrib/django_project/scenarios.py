"""Run inside the project by `manage.py shell`. Each fails by raising."""

import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import TestCase

from asgiref.sync import SyncToAsync, async_to_sync
from django.conf import settings
from django.db import transaction
from django.test import Client
from django.utils import timezone
from shop import tasks
from shop.models import Order

from jobyard import InvalidJob, QueueFull, Spec, StoreUnavailable, pipeline
from jobyard.client.context import running
from jobyard.contrib.django import app

check = TestCase()


def work(concurrency=1):
    command = ["manage.py", "jobyard", "worker", "--burst", "--processes", "1"]
    command += ["--concurrency", str(concurrency)]
    subprocess.run([sys.executable, *command, "--settings", "settings"], check=True)


@contextlib.contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def transactions():
    with rolled_back():
        tasks.ship.enqueue(Order.objects.create().id)
        async_to_sync(tasks.aship.aenqueue)(1)
    assert list(app.jobs()) == []

    with transaction.atomic():
        first, second = Order.objects.create(), Order.objects.create()
        jobs = [tasks.ship.enqueue(first.id), async_to_sync(tasks.aship.aenqueue)(second.id)]
        with rolled_back():
            tasks.ship.enqueue(-1)
        assert list(app.jobs()) == []
    jobs += [tasks.ship.enqueue(first.id), async_to_sync(tasks.aship.aenqueue)(second.id)]
    assert {job.id for job in app.jobs()} == {job.id for job in jobs}

    work()
    assert [job.result(0) for job in jobs] == [1] * 4
    assert [order.status for order in Order.objects.all()] == ["shipped"] * 2


def beside_a_busy_worker():
    with app.worker():
        for _ in range(20):
            with transaction.atomic():
                count = Order.objects.count()
                time.sleep(0.01)  # Room for the worker to write between this read and the write.
                job = tasks.ship.enqueue(Order.objects.create(id=count + 1).id)
        assert job.result(60) == 1


def stale_connections():
    id = Order.objects.create().id
    steps = [tasks.lose_connection.spec(), tasks.ship.spec(id)]
    flow = app.enqueue(pipeline(steps, tasks.alose_connection.spec(), tasks.aship.spec(id)))
    work()
    assert flow.result(0) == 1


def leftovers(kind):
    pairs = {
        what: (
            app.enqueue(Spec(f"{kind}.leave", {"what": what})),
            app.enqueue(Spec(f"{kind}.look")),
        )
        for what in ("locale", "autocommit", "atomic")
    }
    failing = app.enqueue(Spec(f"{kind}.leave", {"what": "atomic and error"}, max_attempts=1))
    pairs["error"] = (failing, app.enqueue(Spec(f"{kind}.look")))
    work()
    pid = pairs["locale"][0].result(0)
    seen = {what: look.result(0) for what, (_, look) in pairs.items()}
    check.assertEqual(
        seen, {what: [pid, False, True, settings.TIME_ZONE, "en-us"] for what in pairs}
    )
    assert {order.status for order in Order.objects.all()} == {job.id for _, job in pairs.values()}
    assert pairs["autocommit"][0].result(0) == pid
    (error,) = pairs["atomic"][0].info().errors
    assert "atomic() block" in error.message
    assert [error.type for error in failing.info().errors] == ["KeyError"]


def leftovers_beside_a_running_job():
    app.enqueue(Spec("stay"))
    steps = [Spec("async.leave", {"what": "autocommit"}), Spec("async.look"), Spec("let_go")]
    flow = app.enqueue(pipeline(*steps))
    work(concurrency=2)
    look = flow.children()[1]
    assert look.result(0)[1:3] == [False, True] and Order.objects.get().status == look.id


def housekeeping_is_no_part_of_a_job():
    seen = []

    class Observed(ThreadPoolExecutor):
        def submit(self, *arguments):
            seen.append(running.get())
            return super().submit(*arguments)

    SyncToAsync.single_thread_executor = Observed(1)
    with app.testing() as t:
        t.call(Spec("let_go"))
    assert seen == [None, None]


def a_running_jobs_transaction():
    holder = app.enqueue(Spec("hold_transaction"))
    app.enqueue(pipeline(Spec("end_meanwhile"), Spec("let_go")))
    work(concurrency=2)
    assert holder.result(0) is None and Order.objects.get().status == "held"


def a_neighbours_write_outlives_a_raw_rollback():
    a_neighbours_write_outlives_a_rollback(raw=True)


def a_neighbours_write_outlives_a_rollback(raw=False):
    jobs = app.enqueue_many([Spec("roll_back_later", {"raw": raw}), Spec("write_meanwhile")])
    work(concurrency=2)
    assert [job.info().state for job in jobs] == ["failed", "completed"]
    assert Order.objects.get().status == "kept"


def a_neighbour_iterates_on():
    Order.objects.bulk_create(Order() for _ in range(5))
    reader = app.enqueue(Spec("iterate"))
    app.enqueue(pipeline(Spec("take_the_connection"), Spec("let_go")))
    work(concurrency=2)
    assert reader.result(0) == 5


def stored():
    return sorted(job.params["order_id"] for job in app.jobs())


def after_the_commit():
    def enqueue_in_every_way(n):
        return [
            tasks.ship.enqueue(n),
            async_to_sync(tasks.aship.aenqueue)(n + 1),
            *app.enqueue_many([tasks.ship.spec(n + 2)]),
            *async_to_sync(app.aenqueue_many)([tasks.ship.spec(n + 3)]),
        ]

    with rolled_back():
        enqueue_in_every_way(10)
    with transaction.atomic():
        with transaction.atomic():
            jobs = enqueue_in_every_way(0)
        with rolled_back():
            enqueue_in_every_way(20)
        assert stored() == []
    assert [job.info().params["order_id"] for job in jobs] == stored() == [0, 1, 2, 3]
    assert {type(job.id) for job in jobs} == {str}

    with transaction.atomic():
        transaction.on_commit(lambda: tasks.ship.enqueue(4))
    async_to_sync(tasks.aship.aenqueue)(5)
    assert stored() == [0, 1, 2, 3, 4, 5]


def atomic_requests():
    client = Client(raise_request_exception=False, headers={"host": "localhost"})
    assert client.get("/ship/1/fails").status_code == 500
    assert client.get("/ship/2/works").status_code == 200
    assert stored() == [2]


def handles_follow_a_unique_key():
    once = tasks.ship.using(unique="once")
    first = once.enqueue(1)
    with transaction.atomic():
        jobs = [once.enqueue(2), async_to_sync(once.aenqueue)(3), *app.enqueue_many([once.spec(4)])]
        assert [job.created for job in jobs] == [None] * 3
    assert [job.created for job in jobs] == [False] * 3
    work()
    assert [(job.id, job.result(0)) for job in jobs] == [(first.id, 0)] * 3


def hooks_run_at_the_call():
    seen = []
    app.enqueuer.wrappers.append(lambda jobs: contextlib.nullcontext(seen.append(len(jobs))))
    with transaction.atomic():
        tasks.ship.enqueue(1)
        async_to_sync(tasks.aship.aenqueue)(2)
        assert seen == [1, 1]
    assert seen == [1, 1]


def a_swapped_store():
    with transaction.atomic(), app.testing():
        tasks.ship.enqueue(1)
    assert stored() == []
    with contextlib.ExitStack() as stack, transaction.atomic():
        tasks.ship.enqueue(2)
        testing = stack.enter_context(app.testing())
        transaction.on_commit(lambda: check.assertEqual(testing.enqueued(), []))
    assert stored() == [2]


def a_full_queue_at_the_commit():
    small = tasks.ship.using(queue="small")
    app.queue("small").set_limits(capacity=1)
    with check.assertRaises(QueueFull) as raised, transaction.atomic():
        Order.objects.create()
        jobs = [small.enqueue(1), small.enqueue(2), tasks.ship.enqueue(3)]
        with rolled_back():
            tasks.ship.enqueue(4)
    assert stored() == [1, 3] and Order.objects.exists()
    assert [job.id in raised.exception.__notes__[0] for job in jobs] == [False, True, False]


def an_outage_at_the_commit():
    began = time.monotonic()
    with (
        check.assertLogs("jobyard", "ERROR") as logs,
        check.assertRaises(StoreUnavailable) as raised,
        transaction.atomic(),
    ):
        Order.objects.create()
        jobs = [tasks.ship.enqueue(n) for n in range(30)]
    assert time.monotonic() - began < 60, "each job waited for the store"
    assert Order.objects.exists() and "and 20 more" in raised.exception.__notes__[0]
    assert all(job.id in line for job, line in zip(jobs, logs.output, strict=True))


def a_callback_that_raises():
    with check.assertRaises(ZeroDivisionError), transaction.atomic():
        tasks.ship.enqueue(1)
        transaction.on_commit(lambda: 1 / 0)
        tasks.ship.enqueue(2)
        with rolled_back():
            tasks.ship.enqueue(3)
        tasks.ship.enqueue(4)
    assert stored() == [1, 2, 4]


def autocommit_off():
    transaction.set_autocommit(False)
    with check.assertRaisesRegex(InvalidJob, "autocommit off"), transaction.atomic():
        tasks.ship.enqueue(1)
    transaction.commit()
    tasks.ship.enqueue(2)
    assert stored() == [2]


def by_the_broker():
    with rolled_back():
        tasks.ship.enqueue(1)
    with transaction.atomic():
        tasks.ship.enqueue(2)


def django_tasks():
    from django.tasks import default_task_backend
    from django.tasks.exceptions import TaskResultDoesNotExist
    from shop.emails import welcome

    with rolled_back():
        lost = tasks.record.enqueue("lost")
    for unknown in (lost.id, tasks.ship.enqueue(0).id):
        with contextlib.suppress(TaskResultDoesNotExist):
            default_task_backend.get_result(unknown)
            raise AssertionError(unknown)

    tomorrow = timezone.now() + timedelta(days=1)
    delayed = tasks.record.using(run_after=tomorrow).enqueue("delayed")
    low = tasks.record.using(priority=-5).enqueue("low", extra={1: (2, 3)})
    high = tasks.record.using(priority=5).enqueue("high")
    awaited = async_to_sync(tasks.arecord.using(queue_name="mail").aenqueue)("async")
    once, twice = tasks.reserve.enqueue(), tasks.reserve.using(backend="patient").enqueue()
    sent, unsent = welcome.enqueue("Ada"), welcome.enqueue("nobody")
    assert (low.status, low.attempts) == ("READY", 0)
    assert app.job(low.id).info().task == "shop.tasks.record"

    work()
    for result in (delayed, low, high, once, twice, sent, unsent):
        result.refresh()
    async_to_sync(awaited.arefresh)()
    ran = [order.status for order in Order.objects.order_by("id")]
    assert sorted(ran) == ["async", "high", "low", "welcome FAILED", "welcome SUCCESSFUL"]
    assert ran.index("high") < ran.index("low")
    assert delayed.status == "READY"
    assert tasks.record.get_result(delayed.id).task.run_after == tomorrow
    assert low.return_value == ["low", {"1": [2, 3]}] and low.attempts == 1
    assert low.enqueued_at <= low.started_at <= low.finished_at
    assert awaited.return_value == [1, awaited.id]
    assert (once.status, once.attempts) == ("FAILED", 1)
    assert once.errors[0].exception_class is tasks.OutOfStock
    assert "none left" in once.errors[0].traceback
    assert (twice.return_value, twice.attempts) == ("reserved", 2)
    assert sent.return_value == "sent" and unsent.errors[0].exception_class is KeyError
