"""Run inside the project by `manage.py shell`. Each fails by raising."""

import contextlib
import subprocess
import sys
import time
from datetime import timedelta

from asgiref.sync import async_to_sync
from django.db import transaction
from django.utils import timezone
from shop import tasks
from shop.models import Order

from jobyard import pipeline
from jobyard.contrib.django import app


def work():
    command = ["manage.py", "jobyard", "worker", "--burst", "--processes", "1", "--concurrency=1"]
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


def another_store():
    with rolled_back():
        job = tasks.ship.enqueue(1)
    assert job.info().state == "ready" and app.store.location.endswith("other.db")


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
    deferred = tasks.record.using(run_after=tomorrow).enqueue("deferred")
    low = tasks.record.using(priority=-5).enqueue("low", extra={1: (2, 3)})
    high = tasks.record.using(priority=5).enqueue("high")
    awaited = async_to_sync(tasks.arecord.using(queue_name="mail").aenqueue)("async")
    once, twice = tasks.reserve.enqueue(), tasks.reserve.using(backend="patient").enqueue()
    sent, unsent = welcome.enqueue("Ada"), welcome.enqueue("nobody")
    assert (low.status, low.attempts) == ("READY", 0)
    assert app.job(low.id).info().task == "shop.tasks.record"

    work()
    for result in (deferred, low, high, once, twice, sent, unsent):
        result.refresh()
    async_to_sync(awaited.arefresh)()
    ran = [order.status for order in Order.objects.order_by("id")]
    assert sorted(ran) == ["async", "high", "low", "welcome FAILED", "welcome SUCCESSFUL"]
    assert ran.index("high") < ran.index("low")
    assert deferred.status == "READY"
    assert tasks.record.get_result(deferred.id).task.run_after == tomorrow
    assert low.return_value == ["low", {"1": [2, 3]}] and low.attempts == 1
    assert low.enqueued_at <= low.started_at <= low.finished_at
    assert awaited.return_value == [1, awaited.id]
    assert (once.status, once.attempts) == ("FAILED", 1)
    assert once.errors[0].exception_class is tasks.OutOfStock
    assert "none left" in once.errors[0].traceback
    assert (twice.return_value, twice.attempts) == ("reserved", 2)
    assert sent.return_value == "sent" and unsent.errors[0].exception_class is KeyError
