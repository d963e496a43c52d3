"""`connection=`: a job is part of its caller's transaction, through every kind of connection."""

import asyncio
import contextlib
import sqlite3
import subprocess
import sys
from importlib.util import find_spec

import pytest
import sqlalchemy

from jobyard import App, InvalidJob, QueueFull, Spec, StoreUnavailable, parallel, pipeline
from jobyard.model import outcomes
from jobyard.model.planning import plan
from jobyard.model.records import ScheduleRecord
from jobyard.model.tasks import Tasks
from jobyard.stores.metadata import Tick
from tests.support.callers import async_psycopg, callers_of, connect
from tests.support.driver import AWKWARD_KEYS, HOUR, Driver, names, race
from tests.support.processes import ROOT, missing
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres", "mysql")


class Abort(Exception):
    pass


@pytest.fixture
def caller(url):
    with contextlib.closing(connect(url)) as connection:
        yield connection


@pytest.fixture
def yard(app):
    return Driver(app.store)


def debounced(task):
    return Spec(task, unique="doc", debounce=0)


def counts(app):
    found = app.queue("default").stats()
    return found.ready, found.scheduled, found.blocked


def test_every_kind_of_connection_commits_and_rolls_back(app, url, store_name, subtests):
    text = "%s ? $1 '\\\" 😀"

    async def enqueue(transaction, name, ending):
        async with transaction(url) as connection:
            enqueue = app.aenqueue if "async" in name else app.enqueue
            specs = [
                Spec("plain", {"text": text}),
                Spec("first", id=f"{name}😀", unique=f"{name}😀", delay=HOUR),
                Spec("same key", unique=f"{name}😀"),
                pipeline(Spec("a"), Spec("b")).using(label=name),
            ]
            jobs = [enqueue(spec, connection=connection) for spec in specs]
            jobs = [await job if asyncio.iscoroutine(job) else job for job in jobs]
            if ending:
                raise ending
        return jobs

    for name, transaction in callers_of(store_name).items():
        with subtests.test(name):
            with pytest.raises(Abort):
                asyncio.run(enqueue(transaction, name, Abort))
            assert list(app.jobs()) == []
            assert counts(app) == (0, 0, 0)
            plain, first, same, _ = asyncio.run(enqueue(transaction, name, None))
            assert plain.info().params == {"text": text}
            assert first.id == same.id == f"{name}😀"
            assert counts(app) == (2, 1, 2)
        app.remove([job for job in app.jobs() if job.parent is None])


DJANGO = """
import asyncio, sys
from urllib.parse import urlsplit
import django
from django.conf import settings
from django.db import connection, connections, transaction
from jobyard import App, Spec

url, namespace = sys.argv[1:]
parts = urlsplit(url)
engine = parts.scheme.replace("sqlite", "sqlite3")
where = {"HOST": parts.hostname, "PORT": parts.port, "USER": parts.username, "NAME": parts.path[1:]}
settings.configure(DATABASES={"default": {"ENGINE": f"django.db.backends.{engine}", **where}})
django.setup()
app = App(url, namespace=namespace)
for name, given in (("proxy", connection), ("wrapper", connections["default"])):
    with transaction.atomic():
        app.enqueue(Spec("rolled back"), connection=given)
        transaction.set_rollback(True)
    with transaction.atomic():
        app.enqueue(Spec(name), connection=given)
app.enqueue(Spec("no transaction", delay=60), connection=connection)
asyncio.run(app.aenqueue(Spec("async"), connection=connection))
"""


def test_djangos_connection(app, url, namespace, store_name):
    if store_name == "mysql" and not find_spec("MySQLdb"):
        missing("mysqlclient")
    subprocess.run([sys.executable, "-c", DJANGO, url, namespace], check=True, cwd=ROOT)
    assert names(app.jobs()) == ["async", "no transaction", "wrapper", "proxy"]


def test_the_first_use_may_come_after_the_callers_own_reads_and_writes(app, namespace, caller):
    cursor = caller.cursor()
    cursor.execute(f"CREATE TABLE {namespace}_orders (n INTEGER)")
    caller.commit()
    cursor.execute(f"INSERT INTO {namespace}_orders VALUES (1)")
    cursor.execute(f"SELECT * FROM {namespace}_orders")
    cursor.fetchall()
    job = app.enqueue(Spec("ship", unique="order 1", group="g"), connection=caller)
    caller.commit()
    assert job.info().task == "ship"


def test_a_job_by_name_learns_its_queue_through_the_callers_connection(project, caller):
    project.write("@app.task(queue='mail')\ndef send(): ...")
    project.burst()
    job = project.fleet.app.enqueue(Spec("send"), connection=caller)
    caller.commit()
    assert job.info().queue == "mail"


def test_without_a_transaction_a_flow_is_committed_whole(app, url):
    with contextlib.closing(connect(url, autocommit=True)) as connection:
        flow = app.enqueue(parallel(Spec("a"), Spec("b")), connection=connection)
        assert len(list(flow.children())) == 2
        app.queue("default").set_limits(capacity=3)
        with pytest.raises(QueueFull):
            app.enqueue(Spec("c"), connection=connection)
        app.enqueue(Spec("d", queue="other"), connection=connection)
        assert names(app.jobs(queue="other")) == ["d"]


def test_a_debounced_call_commits_and_rolls_back(app, yard, caller):
    def edit(name, ending):
        job = app.enqueue(debounced(name), connection=caller)
        ending()
        return job

    first = edit("a", caller.commit)
    assert edit("b", caller.commit).id == edit("undone", caller.rollback).id == first.id
    assert yard.claim() == ["b"]
    assert edit("c", caller.commit).id == edit("d", caller.commit).id != first.id
    edit("undone", caller.rollback)
    app.enqueue(debounced("d"))
    yard.sweep()
    assert yard.claim() == []
    yard.complete("b")
    assert yard.claim_when_due() == ["d"]
    yard.check_stats()


def test_stored_ids_and_held_keys_leave_the_transaction_usable(app, caller):
    held = app.enqueue(Spec("holder", unique="k"))
    app.enqueue(Spec("stored", id="x"))
    specs = [Spec("1", unique="k"), parallel(Spec("2")).using(id="x"), Spec("new", unique="j")]
    specs += [Spec("3", unique="j"), Spec("twice", id="y", delay=HOUR), Spec("4", id="y")]
    ids = [job.id for job in app.enqueue_many(specs, connection=caller)]
    caller.commit()
    assert ids == [held.id, "x", ids[2], ids[2], "y", "y"]
    assert names(app.jobs()) == ["twice", "new", "stored", "holder"]
    assert counts(app) == (3, 1, 0)


def test_awkward_keys_stay_apart(app, caller):
    specs = [Spec("job", id=key, unique=key, delay=HOUR) for key in AWKWARD_KEYS]
    for _ in range(2):
        assert [job.id for job in app.enqueue_many(specs, connection=caller)] == AWKWARD_KEYS
    caller.commit()
    assert counts(app) == (0, len(AWKWARD_KEYS), 0)


def test_flows_and_groups_run_after_the_commit_and_the_counts_hold(app, yard, caller):
    grouped = [Spec(name, group="g") for name in ("g1", "g2")]
    flow = pipeline(parallel(Spec("a"), Spec("b")), Spec("c"), parallel())
    jobs = app.enqueue_many([*grouped, flow], connection=caller)
    caller.commit()
    started = []

    def work():
        app.store.transitions.sweep()
        claimed = yard.ask().jobs
        started.extend(names(claimed))
        app.store.transitions.settle([outcomes.completed(job, "null") for job in claimed])
        return all(job.info().state == "completed" for job in jobs)

    wait_until(work)
    assert started.index("g1") < started.index("g2") and started.index("b") < started.index("c")
    assert counts(app) == (0, 0, 0)
    assert app.queue("default").stats().completed == 8


def test_other_connections_are_refused(app, url, tmp_path, store_name, backend, namespace):
    if store_name == "sqlite":
        elsewhere = f"sqlite:///{tmp_path / 'other.db'}"
    else:
        backend.execute(f"CREATE DATABASE {namespace}")
        elsewhere = f"{url.rpartition('/')[0]}/{namespace}"
    with contextlib.closing(App(elsewhere, namespace=namespace)) as twin:
        twin.store.admin.migrate()
    app.store.admin.migrate()
    with contextlib.closing(connect(elsewhere)) as other:
        with pytest.raises(InvalidJob, match="another database"):
            app.enqueue(Spec("job"), connection=other)
        other.cursor().execute("SELECT 1")
        with pytest.raises(InvalidJob, match="takes a connection of"):
            app.enqueue(Spec("job"), connection=other.cursor())
        with pytest.raises(InvalidJob, match="memory://"):
            App("memory://").enqueue(Spec("job"), connection=other)
    with contextlib.closing(sqlite3.connect(":memory:")) as memory, pytest.raises(InvalidJob):
        app.enqueue(Spec("job"), connection=memory)
    assert list(app.jobs()) == []


@pytest.mark.stores("sqlite")
def test_sqlalchemy_1_is_refused(app, url, monkeypatch):
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
        monkeypatch.setattr(sqlalchemy, "__version__", "1.4.54")
        with pytest.raises(InvalidJob, match="needs SQLAlchemy 2"):
            app.enqueue(Spec("job"), connection=connection)
    assert list(app.jobs()) == []


@pytest.mark.stores("postgres")
def test_an_async_connection_needs_aenqueue(app, url):
    async def enqueue():
        async with async_psycopg(url) as connection:
            app.enqueue(Spec("job"), connection=connection)

    with pytest.raises(InvalidJob, match="aenqueue"):
        asyncio.run(enqueue())


@pytest.mark.stores("postgres")
def test_the_callers_search_path_does_not_matter(app, caller):
    caller.execute("SET search_path = ''")
    job = app.enqueue(Spec("job"), connection=caller)
    caller.commit()
    assert job.info().state == "ready"


@pytest.mark.stores("postgres", "mysql")
class TestWhileItIsOpen:
    @pytest.mark.parametrize("commits", [True, False])
    def test_its_group_moves_on_and_the_job_waits_for_the_commit(self, app, yard, caller, commits):
        app.queue("default").set_limits(concurrency=5, capacity=10)
        app.enqueue(Spec("running", group="g"))
        (running,) = yard.ask().jobs
        app.enqueue_many([Spec("grouped", group="g"), Spec("plain")], connection=caller)
        assert app.store.transitions.settle([outcomes.completed(running, "null")]) == []
        app.enqueue(Spec("later", delay=HOUR))
        app.queue("default").set_limits(concurrency=6)
        app.store.transitions.sweep()
        assert yard.ask().jobs == []
        caller.commit() if commits else caller.rollback()
        app.store.transitions.sweep()
        assert sorted(names(yard.ask().jobs)) == (["grouped", "plain"] if commits else [])
        assert counts(app) == (0, 1, 0)

    def test_no_work_waits_for_the_rows_beside_its_own(self, app, yard, caller):
        def enqueue(name):
            flow = pipeline(Spec(f"{name} 1"), Spec(f"{name} 2"))
            return app.enqueue_many([flow, Spec(name, delay=HOUR)], connection=caller)

        flow, scheduled = enqueue("committed")
        caller.commit()
        enqueue("open")
        app.store.transitions.sweep()
        assert yard.claim() == ["committed 1"]
        app.store.transitions.abandon(yard.held["committed 1"].token)
        assert yard.drain() == [["committed 1"], ["committed 2"]]
        assert set(app.remove([flow, scheduled]).values()) == {"ok"}
        caller.commit()
        app.store.transitions.sweep()
        assert counts(app) == (1, 1, 2)

    def test_the_holder_of_its_key_can_end_and_a_snapshot_hides_nothing(self, app, yard, caller):
        first = app.enqueue(Spec("first", unique="k"))
        caller.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        assert app.enqueue(Spec("job", unique="k"), connection=caller).id == first.id
        app.store.transitions.settle([outcomes.completed(job, "null") for job in yard.ask().jobs])
        newer = app.enqueue(Spec("newer", unique="j"))
        assert app.enqueue(Spec("job", unique="j"), connection=caller).id == newer.id
        second = app.enqueue(Spec("second", unique="k"), connection=caller)
        assert app.enqueue(Spec("job", unique="k"), connection=caller).id == second.id
        caller.commit()
        assert names(app.jobs()) == ["second", "newer", "first"]

    @pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ"])
    def test_a_debounced_job_waits_for_it_and_a_running_one_can_end(self, app, yard, caller, level):
        def edit(name):
            caller.cursor().execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
            app.enqueue(debounced(f"{name} at first"), connection=caller)
            app.enqueue(debounced(name), connection=caller)

        app.enqueue(debounced("a"))
        edit("b")
        assert yard.claim() == []
        caller.commit()
        assert yard.claim() == ["b"]
        edit("c")
        yard.complete("b")
        yard.sweep()
        caller.commit()
        assert yard.claim_when_due() == ["c"]
        yard.check_stats()

    def test_a_debounced_follow_up_is_not_lost_to_it(self, app, yard, caller):
        yard.add(debounced("holder"), Spec("job", on_finish=debounced("follow-up")))
        yard.claim()
        yard.add(debounced("successor"))
        app.enqueue(debounced("undone"), connection=caller)
        yard.complete("job")
        caller.rollback()
        assert yard.claim() == ["follow-up"]

    @pytest.mark.parametrize("limit", [1, None])
    def test_a_job_that_it_replaces_keeps_its_place_in_its_group(self, app, yard, caller, limit):
        group = {"group": "g", "group_limit": limit}
        yard.add(Spec("first", **group), debounced("old").using(**group), Spec("last", **group))
        app.enqueue(debounced("new").using(**group), connection=caller)
        assert yard.drain() == [["first"]]
        caller.commit()
        yard.sweep()
        assert [name for claim in yard.drain() for name in claim] == ["new", "last"]

    def test_reusing_a_key_holds_up_no_plain_job(self, app, yard, caller):
        app.enqueue(Spec("first", unique="k"))
        app.enqueue(Spec("job", unique="k"), connection=caller)  # Takes a snapshot, on MySQL.
        assert yard.drain() == [["first"]]
        app.enqueue(Spec("second", unique="k"), connection=caller)
        app.enqueue(Spec("plain"))
        assert yard.drain() == [["plain"]]

    def test_its_key_wedges_no_worker(self, app, yard, caller):
        app.enqueue(Spec("job", on_finish=Spec("follow-up", unique="k")))
        held = app.enqueue(Spec("uncommitted", unique="k"), connection=caller)
        tick = (None, ScheduleRecord("s", "", None, 1), plan(Spec("tick", unique="k"), Tasks()))
        assert not app.store.metadata.advance_schedules([Tick(*tick)])
        assert (
            app.store.transitions.settle(
                [outcomes.completed(job, "null") for job in yard.ask().jobs]
            )
            == []
        )
        assert names(yard.ask().jobs) == ["follow-up"]
        with pytest.raises(StoreUnavailable, match="still open"):
            app.enqueue(Spec("rival", unique="k", group="g"))
        caller.commit()
        assert app.store.metadata.advance_schedules([Tick(*tick)])
        assert app.enqueue(Spec("rival", unique="k", group="g")).id == held.id


def test_racing_transactions_add_one_job(app, url):
    def enqueue(_):
        with contextlib.closing(connect(url)) as connection:
            job = app.enqueue(Spec("job", unique="k", delay=HOUR), connection=connection)
            connection.commit()
            return job.id

    app.store.admin.migrate()
    assert len(set(race(8, enqueue))) == 1
    assert counts(app) == (0, 1, 0)
