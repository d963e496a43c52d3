"""What only the MongoDB store has to get right."""

import contextlib
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import structs
from pymongo import MongoClient, WriteConcern, monitoring

from jobyard import App, Spec, StoreUnavailable, parallel
from jobyard.model import outcomes
from jobyard.model.errors import ConfigurationError
from jobyard.model.failures import ERRORS_KEPT, append_error, failure
from jobyard.model.records import ClaimRequest, LeaseStatus, Query
from jobyard.model.states import Pool, State
from jobyard.model.times import DAY
from jobyard.stores import open_store
from jobyard.stores.mongodb import connection, line, migrator, retrier
from jobyard.stores.mongodb.layout import Collections
from jobyard.stores.mongodb.transaction import MongoTransaction
from jobyard.stores.rules.database import MemberRange, ReadyRange
from tests.support.backends import running
from tests.support.fleet import Fleet
from tests.support.proxy import Proxy
from tests.support.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.stores("mongodb")

JOB = Spec("work")


def claim(store, count=1, lease=DAY, token="worker:1"):
    return store.transitions.claim(ClaimRequest(["default"], token, lease, count)).jobs


class Commands(monitoring.CommandListener):
    def __init__(self):
        self.sent = []

    def started(self, event):
        self.sent.append(event.command)

    def succeeded(self, event):
        pass

    failed = succeeded


@pytest.fixture
def commands(monkeypatch):
    """What stores opened from now on send."""
    listener = Commands()
    monkeypatch.setitem(connection._SETTINGS, "event_listeners", [listener])
    return listener.sent


def test_round_trips_do_not_grow_with_a_plain_batch(commands, app):
    def life_of(count):
        commands.clear()
        app.enqueue_many([JOB] * count)
        jobs = claim(app.store, count)
        assert app.store.transitions.heartbeat(jobs, DAY) == [LeaseStatus.HELD] * count
        assert not app.store.transitions.settle(
            [outcomes.completed(job, str(job.seq)) for job in jobs]
        )
        return [next(iter(command)) for command in commands]

    app.store.admin.migrate()
    assert life_of(1) == life_of(150)


def test_the_url_cannot_weaken_a_commit(commands, url, namespace):
    with contextlib.closing(App(f"{url}&w=1&journal=false", namespace=namespace)) as app:
        app.enqueue(JOB)
    (commit,) = [command for command in commands if "commitTransaction" in command]
    assert commit["writeConcern"] == {"w": "majority", "j": True}


def test_a_current_namespace_is_opened_without_a_write(commands, app, store):
    app.store.admin.migrate()
    commands.clear()
    store.queries.stats()
    assert {next(iter(command)) for command in commands} <= {"find", "aggregate"}


def test_a_namespace_that_was_dropped_while_in_use_is_made_again(app, backend, namespace):
    app.enqueue(JOB)
    backend.drop(namespace)
    assert app.enqueue(JOB).info().state == "ready"
    assert app.enqueue(JOB.using(group="g")).info().state == "ready"
    assert app.queue("default").stats().ready == 2


def examined(client):
    work = client.admin.command("serverStatus")["metrics"]["queryExecutor"]
    return work["scanned"] + work["scannedObjects"]


def test_a_workers_turn_reads_no_finished_scheduled_or_blocked_jobs(app, backend):
    app.enqueue_many([JOB] * 200)
    app.store.transitions.settle([outcomes.completed(job, "1") for job in claim(app.store, 200)])
    app.enqueue_many([JOB.using(delay=3600, expires=7200), JOB.using(group="g")] * 200)

    with backend.client() as client:
        before = examined(client)
        app.enqueue(JOB)
        jobs = claim(app.store, 5)
        app.store.transitions.settle([outcomes.completed(job, "1") for job in jobs])
        app.store.transitions.sweep(app.store.queries.now())
        app.store.queries.stats()
        assert len(jobs) == 2
        assert examined(client) - before < 200


def test_reading_several_ranges_at_once_reads_only_the_front_of_each(app, store, backend):
    queues, size = ["a", "b"], 150
    for queue in queues:
        job = JOB.using(queue=queue)
        app.enqueue_many([job, job.using(group="wide", group_limit=2)] * size)
        app.enqueue_many([job.using(group=f"g{n}") for n in range(size)])
    flows = [app.enqueue(parallel(*[JOB] * size)) for _ in queues]
    ranges = [
        ReadyRange(queue, grouped, Pool.UNKNOWN) for queue in queues for grouped in (False, True)
    ]
    lines = {(queue, "wide"): 2 for queue in queues}
    members = [MemberRange(flow.id, size - 10, 2) for flow in flows]
    ready = Query(states=[State.READY])
    reads = {
        "snapshot": lambda one: one.snapshot(queues, 2).ready,
        "ready": lambda one: one.lock_ready(dict.fromkeys(ranges, 2), "token", 0),
        "heads": lambda one: one.lock_groups({queue: ["g99", "wide"] for queue in queues}),
        "lines": lambda one: one.lock_lines(lines, "token"),
        "members": lambda one: one.lock_members(members),
        "find": lambda _: store.queries.find(ready, 2 * size, 1).jobs,
    }
    with backend.client() as client:
        for name, read in reads.items():
            before = examined(client)
            assert store.admin.write(read), name
            assert examined(client) - before < size, name


def test_a_large_read_finds_out_in_time_that_the_server_is_gone(backend, url, namespace):
    with contextlib.ExitStack() as stack:
        with Proxy(backend.port) as proxy:
            store = stack.enter_context(contextlib.closing(open_store(proxy.url(url), namespace)))
            store.queries.now()
        for _ in range(2):  # The driver learns of it during the first.
            started = time.monotonic()
            with pytest.raises(StoreUnavailable):
                store.queries.get([str(n) for n in range(100)])
            assert time.monotonic() - started < connection.LONG_COMMAND_DEADLINE / 2


def interrupted(monkeypatch, method, intruder):
    """Have `intruder` commit in the middle of the next transaction, once `method` has read."""
    read = getattr(MongoTransaction, method)

    def read_and_yield(*arguments):
        monkeypatch.setattr(MongoTransaction, method, read)
        found = read(*arguments)
        intruder()
        return found

    monkeypatch.setattr(MongoTransaction, method, read_and_yield)


def test_a_rescue_that_read_a_lease_before_its_renewal_takes_nothing(app, store, monkeypatch):
    job = app.enqueue(JOB)
    held = claim(store, lease=0)
    wait_until(lambda: store.transitions.sweep().lapsed)
    interrupted(monkeypatch, "lock_overdue", lambda: store.transitions.heartbeat(held, DAY))
    assert store.transitions.sweep(store.queries.now()).rescued == []
    assert job.info().state == "running"


def test_a_cancel_that_read_a_job_before_it_completed_is_refused(app, store, monkeypatch):
    job = app.enqueue(JOB)
    (held,) = claim(store)
    interrupted(
        monkeypatch,
        "lock_by_seq",
        lambda: store.transitions.settle([outcomes.completed(held, "1")]),
    )
    assert store.transitions.control("cancel", [job.id]) == ["wrong_state"]
    assert job.result(0) == 1


def test_a_claim_that_read_a_job_before_another_took_it_takes_the_next(app, store, monkeypatch):
    jobs, taken = app.enqueue_many([JOB] * 2), []
    interrupted(monkeypatch, "lock_ready", lambda: taken.extend(claim(store, token="other:1")))
    assert [job.id for job in claim(store) + taken] == [jobs[1].id, jobs[0].id]
    assert [job.info().worker for job in jobs] == ["other", "worker"]


def test_a_claim_that_locks_late_sees_a_job_that_joined_the_line_meanwhile(app, store, monkeypatch):
    wide = JOB.using(group="g", group_limit=2)
    app.enqueue(wide)
    joined = []
    interrupted(monkeypatch, "lock_ready", lambda: joined.append(app.enqueue(wide)))
    assert len(claim(store)) == 1
    assert joined[0].info().state == "ready"


def test_a_transaction_whose_client_stopped_does_not_hold_the_namespace(app, store, monkeypatch):
    has_lock, go_on = threading.Event(), threading.Event()
    store.admin.migrate()
    interrupted(monkeypatch, "expect_locks", lambda: (has_lock.set(), go_on.wait(DEADLINE)))
    with ThreadPoolExecutor(1) as thread:
        stopped = thread.submit(app.enqueue, JOB.using(group="g"))
        assert has_lock.wait(DEADLINE)
        try:
            store.metadata.configure_queue("other", paused=True)
        finally:
            go_on.set()
        assert stopped.result().info().state == "ready"


def test_a_transaction_that_was_kept_waiting_goes_before_a_newcomer(
    app, store, backend, namespace, monkeypatch
):
    def someone_waits(client):
        return client.jobs[f"{namespace}.entries"].find_one({"kind": "line"})

    def let_another_wait():
        waiting.append(thread.submit(app.enqueue, JOB.using(group="g", id="waiter")))
        with backend.client() as client:
            wait_until(lambda: someone_waits(client))

    app.store.admin.migrate()
    waiting = []
    monkeypatch.setattr(retrier, "_STALLED", DEADLINE)
    monkeypatch.setattr(line, "_KEPT_FOR", DAY)
    with ThreadPoolExecutor(1) as thread:
        interrupted(monkeypatch, "expect_locks", let_another_wait)
        app.enqueue(JOB.using(group="g", id="holder"))
        app.enqueue(JOB.using(group="g", id="newcomer"))
        waiting[0].result()
    assert [job.id for job in app.jobs()] == ["newcomer", "waiter", "holder"]


def test_a_process_that_died_in_line_holds_up_nobody_for_long(app, backend, namespace):
    app.store.admin.migrate()
    with backend.client() as client:
        place = line.Place(Collections(client.jobs, namespace))
        place.give_way()
        wait_until(lambda: place.keep() or place.is_taken)
    assert app.enqueue(JOB.using(group="g")).info().state == "ready"


def test_a_commit_whose_reply_was_lost_is_asked_after_and_not_repeated(
    app, backend, url, namespace
):
    app.enqueue_many([JOB] * 3)
    with (
        Proxy(backend.port) as proxy,
        contextlib.closing(open_store(proxy.url(url), namespace)) as distant,
    ):
        proxy.drop_reply(lambda request: b"commitTransaction" in request)
        assert len(claim(distant)) == proxy.dropped == 1
        proxy.drop_reply(lambda request: b"commitTransaction" in request, times=1000)
        with pytest.raises(StoreUnavailable):
            claim(distant, token="worker:2")
    assert app.queue("default").stats().running == 2


def test_a_job_larger_than_a_document_is_kept_whole(app, store, backend, namespace):
    big = {"key": "x" * (4 * 2**20 - 100)}
    follow_up = Spec("work", big)
    job = app.enqueue(Spec("work", big, on_failure=follow_up, on_finish=follow_up))
    (held,) = claim(store)
    error, errors = failure("Error", "\x01" * 2000, "\x01" * 16_000), None
    for _ in range(ERRORS_KEPT):
        errors = append_error(errors, error.encode(), 0)
    store.admin.write(lambda transaction: transaction.update(["errors"], [(errors, held.seq)]))
    assert not store.transitions.settle([outcomes.failed(held, error)])
    assert (job.info().params, len(job.info().errors)) == (big, ERRORS_KEPT)
    assert [info.params == big for info in app.jobs(state="ready")] == [True, True]
    assert job.remove()
    with backend.client() as client:
        assert client.jobs[f"{namespace}.texts"].count_documents({}) == 0


def test_a_read_without_arguments_gives_all_the_rest(app, store):
    flow = app.enqueue(parallel(Spec("work", {"key": "x" * 5000})))
    (member,) = store.queries.children(flow.id, 0, 1)
    assert store.queries.children(flow.id, 0, 1, with_args=False)[0].args == ""
    assert store.queries.get([member.id], with_args=False) == [structs.replace(member, args="")]


def test_a_job_of_version_1_gets_a_pool_and_the_size_of_its_arguments(store, backend, namespace):
    old = {"task": "work", "queue": "default", "state": "ready", "created_at": 1, "lane": 100}
    args = [f'{{"key":"{text}"}}' for text in ("x", "\N{SNOWMAN}" * 5000)]
    with backend.client() as client:
        db = Collections(client.jobs, namespace)
        list(migrator.MongoMigrator(db, "").apply(1))
        db.jobs.insert_many(
            [old | {"_id": seq, "id": str(seq), "args": text} for seq, text in enumerate(args, 1)]
        )
    assert [(job.args, job.args_size) for job in claim(store, 2)] == [(args[0], 0), (args[1], 4096)]


def test_more_ids_than_one_command_holds(app, store):
    job = app.enqueue(JOB)
    ids = [f"{n:05}".ljust(255, "\N{SNOWMAN}") for n in range(23_000)]
    assert [record.id for record in store.queries.get([*ids, job.id])] == [job.id]


def test_a_change_wakes_a_watcher_also_after_its_connection_was_cut(app, backend, url, namespace):
    woken = threading.Event()
    with (
        Proxy(backend.port) as proxy,
        contextlib.closing(open_store(proxy.url(url), namespace)) as distant,
    ):
        stop = distant.notifier.watch(woken.set)
        assert woken.wait(DEADLINE)
        for _ in range(2):
            woken.clear()
            app.enqueue(JOB)
            assert woken.wait(DEADLINE)
            proxy.cut()
        stop()


def test_a_forked_child_and_its_parent_both_go_on(app):
    app.enqueue(JOB)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: (app.enqueue(JOB), app.close())
    )
    child.start()
    app.enqueue(JOB)
    child.join(DEADLINE)
    app.enqueue(JOB)
    assert (child.exitcode, app.queue("default").stats().ready) == (0, 4)


def test_diagnosis_of_a_healthy_server(store):
    findings = {finding.subject: finding for finding in store.admin.diagnose()}
    assert findings["server"].detail.startswith("MongoDB ")
    assert "only member" in findings["durability"].detail
    assert not any(finding.fix for finding in findings.values())


def test_a_wrong_password_is_named_and_not_shown(url):
    with (
        contextlib.closing(open_store(url.replace("//", "//someone:hunter2@"))) as store,
        pytest.raises(ConfigurationError, match="Authentication failed") as raised,
    ):
        store.queries.now()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("mongodb://someone:hun/ter2@127.0.0.1:{port}", "percent-encoded"),
        ("mongodb+srv://127.0.0.1:{port}", "port"),
    ],
)
def test_an_unusable_url_is_named(backend, address, cause):
    with pytest.raises(ConfigurationError, match=cause) as raised:
        open_store(address.format(port=backend.port)).queries.now()
    assert "ter2" not in str(raised.value)


def test_a_server_that_is_no_replica_set_is_refused_with_the_fix(store_name):
    with running(store_name, replica_set=False) as backend:
        with (
            contextlib.closing(App(backend.url_for("jobyard"))) as app,
            pytest.raises(ConfigurationError, match="--replSet"),
        ):
            app.enqueue(JOB)
        with backend.client() as client:
            assert client.jobs.list_collection_names() == []


def test_a_connection_made_before_the_server_was_ready_is_not_kept(store_name):
    with (
        running(store_name, initiate=False) as backend,
        contextlib.closing(App(backend.url_for("jobyard"))) as app,
    ):
        with pytest.raises(StoreUnavailable):
            app.enqueue(JOB)
        backend.initiate()

        def enqueue():
            with contextlib.suppress(StoreUnavailable):
                return app.enqueue(JOB)

        assert wait_until(enqueue).info().state == "ready"


@pytest.mark.timeout(400)
def test_a_failover_loses_nothing_and_the_worker_follows(store_name, namespace, tmp_path):
    with contextlib.ExitStack() as stack:
        members = [stack.enter_context(running(store_name, initiate=False)) for _ in range(3)]
        hosts = [f"127.0.0.1:{member.port}" for member in members]
        members[0].initiate(*members[1:])
        url = f"mongodb://{','.join(hosts)}/jobs?replicaSet=rs"
        client = stack.enter_context(MongoClient(url, serverSelectionTimeoutMS=120_000))
        client.jobs.probe.with_options(write_concern=WriteConcern(w=3)).insert_one({})
        fleet = stack.enter_context(Fleet(url, namespace, tmp_path))
        fleet.start()
        running_job = fleet.enqueue("awork", {"key": "running", "gate": "end"})
        fleet.wait_for_start(running_job)
        waiting = fleet.enqueue("awork", queue="unserved")

        next(member for member in members if member.port == client.primary[1]).stop()
        fleet.open_gate("end")

        def has_completed():
            with contextlib.suppress(StoreUnavailable):
                return running_job.info().state == "completed"

        wait_until(has_completed, deadline=120)
        assert waiting.info().state == "ready"
        assert fleet.enqueue("awork", {"key": "new"}).result(DEADLINE) == "new"
        assert fleet.keys() == ["running", "new"]


@pytest.mark.parametrize("option", ["maxStalenessSeconds=90", "readPreferenceTags=dc:east"])
def test_a_url_that_prefers_secondaries_still_reads_the_primary(url, namespace, option):
    url += f"{'&' if '?' in url else '?'}readPreference=secondary&{option}"
    with contextlib.closing(App(url, namespace=namespace)) as app:
        assert app.enqueue(JOB).info().state == "ready"
