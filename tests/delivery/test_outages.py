"""The broker, the store, or both are down."""

import contextlib
import json
import sqlite3
import threading
import time

import pytest

from jobyard import InvalidJob, Spec, StoreUnavailable
from jobyard.delivery.trees import BATCH_TREES
from jobyard.model.planning import plan
from tests.support.fleet import Fleet
from tests.support.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.xdist_group("rabbitmq")

OVER_THE_LIMIT = Spec("large", {"text": "x" * 2**20})


def spooled(app):
    return app.backend.fallback.spool.count()


def test_with_the_store_down_the_job_itself_goes_by_the_broker(make_app, rabbit, disk, namespace):
    producer = make_app(disk.url, broker=rabbit.url)
    job = producer.note.enqueue(1)
    assert rabbit.look(f"{namespace}.jobs.0").message_count == 1
    with pytest.raises(InvalidJob, match="unique"):
        producer.note.using(unique="k").enqueue(2)
    disk.mount()
    with pytest.raises(TimeoutError):
        job.result(0.05)  # It is on its way, which is not the same as not found.
    with make_app(disk.url, broker=rabbit.url).worker():
        assert job.result(DEADLINE) == 1


def test_with_the_broker_down_the_store_serves_alone(make_app, line, disk):
    line.stall()
    app = make_app(disk.mount(), broker=line.broker)
    with app.worker():
        jobs = [app.note.enqueue(n) for n in range(50)]  # Each would time out if it waited.
        assert [job.result(DEADLINE) for job in jobs] == list(range(50))


def test_with_both_down_the_error_names_both_and_no_password(make_app, line, disk, caplog):
    caplog.set_level("DEBUG")
    line.refuse()
    app = make_app(disk.url, broker=line.broker.replace(":guest@", ":hunter2@"))
    with pytest.raises(StoreUnavailable, match=r"jobs\.db.*; and the broker amqp://guest:\*\*\*@"):
        app.note.enqueue(1)
    line.heal()
    with pytest.raises(StoreUnavailable, match="ACCESS_REFUSED") as refusal:
        app.note.enqueue(1)
    assert "hunter2" not in str(refusal.value) + caplog.text
    disk.mount()
    assert app.note.enqueue(2).info().state == "ready"  # The very next call.


@pytest.mark.parametrize("first_back", ["store", "broker"])
def test_with_both_down_the_spool_keeps_the_order(make_app, line, disk, spool, first_back):
    line.refuse()
    broker = f"{line.broker}?queues=2"
    app = make_app(disk.url, broker=broker, spool=spool)
    jobs = [app.note.enqueue(n) for n in range(30)]
    assert spooled(app) == 30
    (disk.mount if first_back == "store" else line.heal)()
    wait_until(lambda: spooled(app) == 0)
    (line.heal if first_back == "store" else disk.mount)()
    with app.worker(concurrency=1):
        assert jobs[-1].result(DEADLINE) == 29
    assert app.ran == list(range(30))


def test_producer_and_worker_reconnect(make_app, line, disk):
    producer, app = make_app(line.broker), make_app(disk.mount(), broker=line.broker)
    line.refuse()
    with app.worker():
        for n in range(2):
            with pytest.raises(StoreUnavailable, match="the broker"):
                producer.note.enqueue(-1)
            refused = line.refused
            wait_until(lambda refused=refused: line.refused > refused + 3)
            line.heal()
            producer.note.enqueue(n)
            wait_until(lambda n=n: n in app.ran)
            line.refuse()
    assert app.ran == [0, 1]


def test_a_lost_confirmation_doubles_nothing(make_app, line, rabbit, disk, namespace):
    producer = make_app(line.broker)
    producer.note.enqueue(0)
    line.drop_reply(lambda data: b"task_name" in data)
    producer.note.enqueue(1)
    assert (line.dropped, rabbit.look(f"{namespace}.jobs.0").message_count) == (1, 3)
    app = make_app(disk.mount(), broker=rabbit.url)
    app.worker(concurrency=1).run_until_idle()
    assert app.ran == [0, 1]


def test_a_message_is_acknowledged_only_once_it_is_stored(make_app, rabbit, disk, namespace):
    app, queue = make_app(disk.mount(), broker=f"{rabbit.url}?prefetch=2"), f"{namespace}.jobs.0"
    with app.worker():
        wait_until(lambda: getattr(rabbit.look(queue), "consumer_count", 0))
        with contextlib.closing(sqlite3.connect(disk.path, timeout=DEADLINE)) as other:
            other.execute("BEGIN IMMEDIATE")
            make_app(rabbit.url).enqueue_many(map(app.note.spec, range(5)))
            assert rabbit.look(queue).message_count >= 3
            # It gives them back, and leaves the queue to a worker that can reach the store.
            wait_until(lambda: rabbit.look(queue).message_count == 5)
        wait_until(lambda: len(app.ran) >= 5)
    assert sorted(app.ran) == list(range(5))


def test_a_redelivery_adds_nothing_even_with_no_id(make_app, line, rabbit, disk, namespace):
    app, queue = make_app(disk.mount(), broker=line.broker), f"{namespace}.jobs.0"
    app.worker().run_until_idle()
    twin = json.dumps({"task_name": "note", "task_params": {"n": 1}})
    rabbit.publish(queue, twin, twin, json.dumps({"task_name": "note", "task_params": {"n": 2}}))
    add = app.store.transitions.add

    def add_then_lose_the_broker(jobs, **options):
        del app.store.transitions.add
        ids = add(jobs, **options)
        line.cut()
        return ids

    app.store.transitions.add = add_then_lose_the_broker
    with app.worker():
        wait_until(lambda: 2 in app.ran)
        rabbit.publish(queue, json.dumps({"task_name": "note", "task_params": {"n": 3}}))
        wait_until(lambda: 3 in app.ran)
    assert sorted(app.ran) == [1, 1, 2, 3]


def test_a_message_that_is_stored_after_close_opens_no_publisher(make_app, rabbit, disk, namespace):
    app, queue = make_app(disk.mount(), broker=rabbit.url), f"{namespace}.jobs.0"
    add, broker = app.store.transitions.add, app.backend.fallback._broker
    listeners, closed = [], threading.Event()

    def add_after_close(jobs, **options):
        if jobs:  # A probe of the store adds none.
            listeners.append(threading.current_thread())
            assert closed.wait(DEADLINE)
        return add(jobs, **options)

    app.store.transitions.add = add_after_close
    make_app(rabbit.url).note.enqueue(1)
    with app.worker():
        wait_until(lambda: listeners)
    app.close()
    closed.set()
    wait_until(lambda: not listeners[0].is_alive())
    assert broker._publisher.peek() is None
    assert (app.queue("default").stats().ready, rabbit.look(queue).message_count) == (1, 0)


def test_a_deleted_queue_is_made_again(make_app, rabbit, disk, namespace):
    def delete():
        with rabbit.channel() as channel:
            channel.queue_delete(f"{namespace}.jobs.0")

    producer, app = make_app(rabbit.url), make_app(disk.mount(), broker=rabbit.url)
    producer.note.enqueue(0)
    delete()
    producer.note.enqueue(1)
    with app.worker():
        wait_until(lambda: app.ran)
        delete()
        producer.note.enqueue(2)
        wait_until(lambda: 2 in app.ran)
    assert app.ran == [1, 2]


def test_a_message_over_the_size_limit_is_refused_and_the_next_goes(make_app, rabbit, namespace):
    app = make_app(rabbit.url)
    with pytest.raises(InvalidJob, match="over the broker's limit of 1,048,576"):
        app.enqueue(OVER_THE_LIMIT)
    app.note.enqueue(1)
    assert rabbit.look(f"{namespace}.jobs.0").message_count == 1


def test_a_spooled_job_that_is_too_large_is_kept_and_holds_up_no_other(
    make_app, line, rabbit, disk, spool, namespace, python
):
    line.refuse()
    app = make_app(line.broker, spool=spool)
    _, large, _ = app.enqueue_many([app.note.spec(1), OVER_THE_LIMIT, app.note.spec(2)])
    line.heal()
    wait_until(lambda: spooled(app) == 1)
    app.close()
    words = ("-m", "jobyard", "spool", "flush", spool, "--namespace", namespace)
    refused = python(*words, "--broker", rabbit.url, "--from", line.broker)
    assert (refused.returncode, f"Kept job {large.id}" in refused.stdout) == (1, True)
    assert python(*words, "--store", disk.mount(), "--from", rabbit.url).stdout == "Sent 1 jobs.\n"
    worker = make_app(disk.url, broker=rabbit.url)
    worker.worker(concurrency=1).run_until_idle()
    assert (worker.ran, worker.job(large.id).info().task) == ([1, 2], "large")


def test_a_frozen_broker_is_waited_for_once(make_app, line, rabbit, spool, namespace):
    app = make_app(line.broker, spool=spool)
    app.note.enqueue(0)
    line.stall()
    for n in range(1, 60):  # Far longer than a test may take, if each waited.
        app.note.enqueue(n)
    assert spooled(app) == 59
    line.heal()
    wait_until(lambda: spooled(app) == 0)
    sent = [json.loads(body) for _, body in rabbit.take(f"{namespace}.jobs.0")]
    assert list({one["id"]: one["task_params"]["n"] for one in sent}.values()) == list(range(60))


def test_under_a_memory_alarm_enqueue_raises_and_workers_drain(make_app, rabbit, disk, namespace):
    producer, app = make_app(rabbit.url), make_app(disk.mount(), broker=rabbit.url)
    producer.note.enqueue(0)
    rabbit.publish(f"{namespace}.jobs.0", b"no job")
    producer.note.enqueue(1)
    rabbit.control("set_vm_memory_high_watermark", "0")
    try:
        wait_until(lambda: _refusal(producer, "low on memory"))
        with app.worker():
            wait_until(lambda: {0, 1} <= set(app.ran))
    finally:
        rabbit.control("set_vm_memory_high_watermark", "0.4")
    wait_until(lambda: not _refusal(producer, ""))
    app.worker().run_until_idle()
    assert {body for _, body in rabbit.take(f"{namespace}.dead")} == {b"no job"}


def _refusal(producer, words):
    try:
        producer.note.enqueue(-1)
    except StoreUnavailable as error:
        return words in str(error)


def test_a_long_job_runs_once_and_an_idle_producer_keeps_its_connection(
    make_app, line, rabbit, disk, namespace, tmp_path
):
    def set_consumer_timeout(timeout, tick):
        setting = "application:set_env(rabbit, {}, {})".format
        calls = setting("consumer_timeout", timeout), setting("channel_tick_interval", tick)
        rabbit.control("eval", ", ".join(calls) + ".")

    producer = make_app(f"{line.broker}?heartbeat=1")
    set_consumer_timeout(1000, 100)
    try:
        with Fleet(disk.mount(), namespace, tmp_path) as fleet:
            fleet.start(JOBYARD_BROKER=rabbit.url)
            job = fleet.app.job(producer.enqueue(Spec("awork", {"gate": "go"})).id)
            fleet.wait_for_start(job)
            time.sleep(4)  # Idleness is the thing under test.
            fleet.open_gate("go")
            fleet.wait_for_start(producer.enqueue(Spec("awork")))
            fleet.wait_until_drained()
            assert len(fleet.events("start", job)) == 1
    finally:
        set_consumer_timeout(1_800_000, 60_000)


def test_confirmed_jobs_outlive_a_crash_of_the_broker(make_app, rabbit, disk):
    producer, app = make_app(rabbit.url), make_app(disk.mount(), broker=rabbit.url)
    producer.enqueue_many(producer.note.spec(n).using(priority=-(n % 2)) for n in range(100))
    rabbit.server.kill()
    with app.worker():
        rabbit.server.start()
        producer.note.enqueue(100)
        wait_until(lambda: len(app.ran) >= 101)
    assert sorted(app.ran) == list(range(101))


@pytest.mark.parametrize("first_spooled", [True, False])
def test_spooled_jobs_do_not_overtake_those_that_wait_in_the_broker(
    make_app, line, rabbit, disk, spool, first_spooled
):
    producer = make_app(disk.url, broker=line.broker, spool=spool)
    if first_spooled:
        line.refuse()
    else:
        producer.note.enqueue(0)
        line.refuse()
    producer.enqueue_many(map(producer.note.spec, range(not first_spooled, BATCH_TREES + 5)))
    producer.close()
    if first_spooled:  # A sender that ends after one batch, with the store still down.
        sender = make_app(disk.url, broker=rabbit.url, spool=spool)
        assert sender.backend.fallback.flush(deadline=0) == (BATCH_TREES, [])
    successor = make_app(disk.mount(), broker=rabbit.url, spool=spool)
    successor.backend.fallback.flush()
    successor.worker(concurrency=1).run_until_idle()
    assert successor.ran == list(range(BATCH_TREES + 5))

    successor.backend.fallback.spool.append([plan(successor.note.spec(-1), successor.tasks)])
    successor.backend.fallback.flush()
    assert successor.queue("default").stats().ready == 1  # The next outage starts afresh.
