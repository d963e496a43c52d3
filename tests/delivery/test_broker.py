"""Jobs and notices through a RabbitMQ that is healthy."""

import asyncio
import json
import os
import re
import sqlite3
import threading

import pytest

from jobyard import ConfigurationError, InvalidJob, Limits, Spec, parallel, pipeline
from tests.support.processes import ROOT, free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("rabbitmq")


def request(n, **fields):
    return json.dumps({"task_name": "note", "task_params": {"n": n}, **fields})


def depth(rabbit, queue):
    return rabbit.look(queue).message_count


def test_a_producer_with_no_store_can_only_enqueue(make_app, rabbit):
    app = make_app(rabbit.url)
    job = app.note.enqueue(1)
    for call in (job.result, job.info, job.cancel, app.queues, app.worker().start):
        with pytest.raises(ConfigurationError, match="only a broker"):
            call()
    with pytest.raises(InvalidJob, match="unique"):
        app.note.using(unique="k").enqueue(2)
    with pytest.raises(InvalidJob, match="connection="):
        app.enqueue(app.note.spec(3), connection=sqlite3.connect(":memory:"))


def test_doctor_says_whether_the_broker_answers(rabbit, python):
    well = python("-m", "jobyard", "doctor", "--store", rabbit.url)
    assert (well.returncode, well.stdout.split()[:2]) == (0, ["ok", "broker:"])
    down = python(
        "-m", "jobyard", "doctor", "--broker", f"amqp://u:hunter2@127.0.0.1:{free_port()}"
    )
    *_, problem, fix = down.stdout.splitlines()
    assert (down.returncode, down.stderr, "hunter2" in down.stdout) == (1, "", False)
    assert problem.endswith("Connection refused") and "Fix: check that it is running" in fix


def test_a_job_that_cannot_be_waited_for_is_not_sent(rabbit, python, namespace):
    where = ("--store", rabbit.url, "--namespace", namespace)
    done = python("-m", "jobyard", "enqueue", "note", "--wait", *where)
    assert (done.returncode, "only a broker" in done.stderr) == (1, True)
    assert rabbit.look(f"{namespace}.jobs.0") is None


def test_the_message_is_persistent_json_that_the_service_takes(make_app, rabbit, namespace):
    job = make_app(rabbit.url).note.using(label="first").enqueue(1)
    ((properties, body),) = rabbit.take(f"{namespace}.jobs.0")
    assert (properties.delivery_mode, properties.content_type) == (2, "application/json")
    assert json.loads(body) == json.loads(request(1, id=job.id, queue="default", name="first"))


def test_queues_are_durable_in_two_classes_of_a_chosen_number(make_app, rabbit, namespace):
    app = make_app(f"{rabbit.url}?queues=3&lazy_queues=2")
    app.enqueue_many(app.note.spec(n).using(priority=n % 2) for n in range(6))
    app.enqueue_many(app.note.spec(n).using(priority=-1) for n in range(6))
    names = ["jobs.0", "jobs.1", "jobs.2", "lazy.0", "lazy.1"]
    assert [depth(rabbit, f"{namespace}.{name}") for name in names] == [2, 2, 2, 3, 3]
    listing = rabbit.control("list_queues", "name", "durable", "arguments")
    lines = {line.split()[0]: line for line in listing.splitlines()}
    for name in names:
        assert "\ttrue\t" in lines[f"{namespace}.{name}"]
        assert ('"lazy"' in lines[f"{namespace}.{name}"]) == name.startswith("lazy")


def test_a_group_keeps_its_order_over_several_queues_and_workers(make_app, rabbit, disk):
    broker, url = f"{rabbit.url}?queues=3&prefetch=5", disk.mount()
    one, other, producer = (
        make_app(url, broker=broker),
        make_app(url, broker=broker),
        make_app(broker),
    )
    other.ran = one.ran
    with one.worker(), other.worker():
        grouped = producer.note.using(group="g")
        jobs = producer.enqueue_many(grouped.using(priority=n % 3 - 1).spec(n) for n in range(40))
        wait_until(lambda: len(one.ran) == len(jobs))
    assert one.ran == list(range(40))


def test_a_burst_takes_what_the_broker_holds_with_flows_and_beyond_capacity(make_app, rabbit, disk):
    producer = make_app(rabbit.url)
    steps = pipeline(parallel(map(producer.note.spec, (1, 2))), producer.note.spec(3))
    flow = producer.enqueue(steps.using(on_finish=producer.note.spec(4)))
    asyncio.run(producer.aenqueue_many(map(producer.note.spec, range(5, 1200))))
    app = make_app(disk.mount(), broker=rabbit.url, limits={"default": Limits(capacity=1)})
    app.worker().run_until_idle()
    assert sorted(app.ran) == list(range(1, 1200))
    assert app.job(flow.id).result(0) == 3


def test_any_client_can_send_a_job_and_a_repeat_adds_nothing(make_app, rabbit, disk, namespace):
    app, queue = make_app(disk.mount(), broker=rabbit.url), f"{namespace}.jobs.0"
    app.worker().run_until_idle()
    rabbit.publish(queue, request(1, id="a"), request(1, id="a"))
    rabbit.publish(queue, request(2), request(2), message_id="b")
    rabbit.publish(queue, request(3), request(3), b"\xef\xbb\xbf" + request(4).encode() + b"\r\n")
    rabbit.publish(queue, json.dumps({"task_name": "of_a_later_release", "id": "c"}))
    app.worker(concurrency=1).run_until_idle()
    assert app.ran == [1, 2, 3, 3, 4]
    assert [app.job(id).result(0) for id in "ab"] == [1, 2]
    assert app.job("c").info().state == "scheduled"
    assert depth(rabbit, queue) == 0


def test_a_queue_that_exists_is_used_as_it_is(make_app, rabbit, disk, namespace):
    name = f"{namespace} of valet"
    with rabbit.channel() as channel:
        channel.queue_declare(name, durable=False)
    rabbit.publish(name, request(1, name="from valet"))
    app = make_app(disk.mount(), broker=f"{rabbit.url}?queue={namespace}%20of%20valet")
    app.worker().run_until_idle()
    assert app.ran == [1]


MALFORMED = {
    b"": "not valid JSON",
    b"\xff\xfe{\x00": "not valid JSON",
    b"[1]": "Expected `object`",
    b"{}": "task_name required",
    b'{"task_name": "note", "task_params": {"n": "one"}}': "$.n",
    b'{"task_name": "note", "queue": "no\\u0000 good"}': "queue name",
    b'{"task_name": "note", "run_at": "soon"}': "run_at",
    b'{"task_name": "note", "unique": "k"}': "unique",
    b'{"task_params": {"n": ' + b"[" * 100_000: "nested too deeply",
}


def test_a_malformed_message_goes_to_the_dead_letters_with_its_reason(
    make_app, rabbit, disk, namespace
):
    app, queue = make_app(disk.mount(), broker=rabbit.url), f"{namespace}.jobs.0"
    app.worker().run_until_idle()
    rabbit.publish(queue, request(1), *MALFORMED, request(2))
    app.worker(concurrency=1).run_until_idle()
    assert app.ran == [1, 2]
    letters = rabbit.take(f"{namespace}.dead")
    assert [body for _, body in letters] == list(MALFORMED)
    for properties, body in letters:
        assert MALFORMED[body] in properties.headers["jobyard-reason"]
    assert depth(rabbit, queue) == 0


def test_with_a_store_the_broker_carries_only_a_notice(make_app, rabbit, disk, namespace):
    app = make_app(disk.mount(), broker=rabbit.url)
    assert app.note.enqueue(1).info().state == "ready"
    wait_until(lambda: rabbit.look(f"{namespace}.lazy.0"))
    for n in range(50):
        app.note.enqueue(n)
    app.close()
    assert depth(rabbit, f"{namespace}.jobs.0") == 0
    assert rabbit.look(f"{namespace}.notices.default") is None  # With no worker, they go nowhere.


@pytest.mark.parametrize("pattern", ["mail.eu", "mail.*"])
def test_a_notice_wakes_one_of_the_workers_that_serve_the_queue(
    make_app, rabbit, namespace, pattern
):
    # Stores of their own, so that only the broker can wake them.
    woken, apps = [], [make_app("memory://", broker=rabbit.url) for _ in range(4)]
    stops = [
        app.backend.watch(
            lambda name=name: woken.append(name), lambda served=served: [served], app.tasks
        )
        for app, (name, served) in zip(
            apps, [("a", pattern), ("b", pattern), ("other", "x*")], strict=False
        )
    ]
    try:
        notices = f"{namespace}.notices"
        wait_until(lambda: getattr(rabbit.look(f"{notices}.{pattern}"), "consumer_count", 0) == 2)
        wait_until(lambda: getattr(rabbit.look(f"{notices}.x*"), "consumer_count", 0) == 1)
        woken.clear()  # Of what their stores said as the listeners tried them.
        for count in range(1, 5):
            apps[3].note.using(queue="mail.eu").enqueue(count)
            wait_until(lambda count=count: len(woken) >= count)
        assert sorted(woken) == ["a", "a", "b", "b"]
    finally:
        for stop in stops:
            stop()


def test_a_test_reaches_neither_broker_nor_spool(make_app, line, disk, spool):
    line.refuse()
    for url, broker in [(disk.url, line.broker), (line.broker, None)]:
        app = make_app(url, broker=broker, spool=spool)
        with app.testing() as test:
            job = app.note.using(unique="k").enqueue(1)
            asyncio.run(app.note.aenqueue(2))
            assert (test.run(), job.result(0)) == (2, 1)
    assert (line.refused, spool.exists()) == (0, False)


def test_jobs_spooled_before_a_test_stay_out_of_it(make_app, disk, spool):
    app = make_app(disk.url, spool=spool)
    app.note.enqueue(1)
    with app.testing() as test:
        app.note.enqueue(2)
        test.run()
    assert app.ran == [2]
    disk.mount()
    app.worker().run_until_idle()
    assert app.ran == [2, 1]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_children_share_a_producer(make_app, rabbit, namespace):
    app = make_app(rabbit.url)
    app.note.enqueue(0)

    def produce():
        for n in range(20):
            app.note.enqueue(n)

    threads = [threading.Thread(target=produce) for _ in range(3)]
    for thread in threads:
        thread.start()
    if (child := os.fork()) == 0:
        try:
            produce()
            app.close()
            os._exit(0)
        finally:
            os._exit(1)
    for thread in threads:
        thread.join()
    assert os.waitpid(child, 0)[1] == 0
    app.note.enqueue(0)
    ids = [json.loads(body)["id"] for _, body in rabbit.take(f"{namespace}.jobs.0")]
    assert len(ids) == len(set(ids)) == 82


def test_the_manuals_examples(make_app, rabbit, disk, namespace):
    page = (ROOT / "docs/broker.md").read_text()
    message = re.search(r"```json\n(.*?)```", page, re.S)[1]
    url, ran = disk.mount(), []
    for block in re.findall(r"```py\n(.*?)```", page, re.S):
        block = re.sub(r"mysql://[^\"]*", url, re.sub(r"amqp://[^\"]*", rabbit.url, block))
        exec(block, names := {"App": make_app, "Spec": Spec})
    app = make_app(url, broker=rabbit.url)
    app.task(name="resize")(lambda path, width: ran.append((path, width)))
    rabbit.publish(f"{namespace}.jobs.0", message, delivery_mode=2)
    app.worker(["*"]).run_until_idle()
    assert sorted(ran) == [("a.png", 200), ("b.png", 200)]
    assert names["job"].id in [job.id for job in app.jobs()]


def test_the_command_line_enqueues_by_the_broker(rabbit, namespace, python):
    words = ("enqueue", "note", "--store", rabbit.url, "--namespace", namespace)
    done = python("-m", "jobyard", *words)
    ((_, body),) = rabbit.take(f"{namespace}.jobs.0")
    assert (done.stdout, done.stderr) == (json.loads(body)["id"] + "\n", "")


def test_a_spec_by_name_needs_no_task(rabbit, make_app, disk):
    job = make_app(rabbit.url).enqueue(Spec("note", {"n": 3}, id="mine"))
    app = make_app(disk.mount(), broker=rabbit.url)
    app.worker().run_until_idle()
    assert (job.id, app.job("mine").result(0)) == ("mine", 3)
