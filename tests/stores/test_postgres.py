"""What is PostgreSQL's own: plans, wake-ups, poolers and the doctor."""

import contextlib
import json
import re
import shutil
import socket
import threading
import time

import psycopg
import pytest

from jobyard import App, Spec, StoreUnavailable
from jobyard.model.errors import ConfigurationError
from jobyard.model.records import Query
from jobyard.stores import open_store
from jobyard.stores.migrations import SCHEMA_VERSION
from jobyard.stores.postgres import diagnosis
from tests.support import backlog
from tests.support.backends import running
from tests.support.backends.postgres import UNPRIVILEGED
from tests.support.driver import Driver, race
from tests.support.fleet import Fleet
from tests.support.processes import Server, free_port, missing
from tests.support.proxy import Proxy
from tests.support.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.stores("postgres")

EXPLAINING = {
    "session_preload_libraries": "auto_explain",
    "auto_explain.log_min_duration": 0,
    "auto_explain.log_analyze": "on",
    "auto_explain.log_buffers": "on",
    "auto_explain.log_format": "json",
}


def plans_of(backend, work):
    start = backend.server.log.stat().st_size
    work()
    logged = backend.server.log.read_bytes()[start:].decode()
    return [json.loads(plan) for plan in re.findall(r"plan:\n(\t\{.*?\n\t\})", logged, re.S)]


def test_statements_use_their_indexes_whatever_the_statistics_say(backend, store, url, namespace):
    options = "%20".join(f"-c{name}={value}" for name, value in EXPLAINING.items())
    jobs = f"{namespace}_jobs"

    def explained():
        return contextlib.closing(open_store(f"{url}?options={options}", namespace))

    def check(one):
        # A session's first insert also reads the catalogue's pages on each index.
        one.transitions.control("remove", Driver(one).add(Spec("warm", queue="other")))
        plans = plans_of(backend, lambda: backlog.small_operations(one))
        assert len(plans) > 50
        for plan in plans:  # The smallest index of all the jobs has several hundred pages.
            pages = plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]
            assert pages < 150, plan["Query Text"][-300:]

    store.admin.migrate()
    backend.execute(f"ALTER TABLE {jobs} SET (autovacuum_enabled = off)")
    backend.execute(f"VACUUM ANALYZE {jobs}, {namespace}_entries")
    with explained() as planned_when_empty:
        backlog.small_operations(planned_when_empty)
        backlog.fill(store, 100_000)
        check(planned_when_empty)
    with explained() as planned_on_stale_statistics:
        check(planned_on_stale_statistics)
    backend.execute(f"ANALYZE {jobs}, {namespace}_entries")
    with explained() as planned_on_fresh_statistics:
        check(planned_on_fresh_statistics)


def listeners(backend, namespace):
    sql = "SELECT pid FROM pg_stat_activity WHERE query LIKE %s AND state = 'idle'"
    return [pid for (pid,) in backend.execute(sql, f'%LISTEN "jobyard_{namespace}"')]


def test_the_listener_comes_back_and_makes_up_for_the_gap(backend, store, namespace):
    woken = threading.Event()
    stop = store.notifier.watch(woken.set)
    try:
        assert woken.wait(DEADLINE)
        (pid,) = listeners(backend, namespace)
        woken.clear()
        backend.execute("SELECT pg_terminate_backend(%s)", pid)
        assert woken.wait(DEADLINE)
        woken.clear()
        Driver(store).add(Spec("after"))
        assert woken.wait(DEADLINE)
    finally:
        stop()
    wait_until(lambda: not listeners(backend, namespace), "the listener to leave")


def test_notices_are_merged_and_the_last_job_gets_one(app, url, namespace):
    with psycopg.connect(url, autocommit=True) as listener:
        listener.execute(f'LISTEN "jobyard_{namespace}"')
        race(8, lambda _: [app.enqueue(Spec("job")) for _ in range(100)])
        app.store.close()
        assert 0 < len(list(listener.notifies(timeout=0.5))) < 400
        app.enqueue(Spec("first"))
        for _ in range(20):  # Each comes just after a notice, so most must wait for their own.
            assert list(listener.notifies(timeout=DEADLINE, stop_after=1))
            app.enqueue(Spec("next"))


def test_a_quiet_producers_notice_shares_the_round_trip_of_its_job(backend, url, namespace):
    noticed = threading.Event()
    noticed.set()

    class HoldsRepliesUntilNotice(Proxy):
        def _lets_through(self, link, source, data):
            if source is link.client and b"NOTIFY" in data:
                noticed.set()
            return source is link.client or noticed.wait(DEADLINE)

    with (
        HoldsRepliesUntilNotice(backend.port) as proxy,
        psycopg.connect(url, autocommit=True) as listener,
        contextlib.closing(App(proxy.url(url), namespace=namespace)) as app,
    ):
        app.enqueue(Spec("first"))
        wait_until(lambda: app.store.notifier.is_quiet)
        listener.execute(f'LISTEN "jobyard_{namespace}"')
        noticed.clear()
        assert app.enqueue(Spec("job", id="one")).created
        assert list(listener.notifies(timeout=DEADLINE, stop_after=1))
        wait_until(lambda: app.store.notifier.is_quiet)
        assert app.enqueue(Spec("job", id="one")).created is False


def test_enqueues_that_add_nothing_send_few_notices(app, url, namespace):
    with psycopg.connect(url, autocommit=True) as listener:
        app.enqueue(Spec("job", id="one"))
        wait_until(lambda: app.store.notifier.is_quiet)
        listener.execute(f'LISTEN "jobyard_{namespace}"')
        for _ in range(300):
            app.enqueue(Spec("job", id="one"))
        assert len(list(listener.notifies(timeout=0.5))) < 250


def test_a_job_is_enqueued_although_the_answer_to_its_notice_is_lost(backend, url, namespace):
    is_armed, ready = threading.Event(), b"Z\0\0\0\5I"

    class EndsAfterInsert(Proxy):
        def _lets_through(self, link, source, data):
            if source is link.client or not (is_armed.is_set() and ready in data):
                return True
            is_armed.clear()
            link.client.sendall(data[: data.index(ready) + len(ready)])
            return False

    with (
        EndsAfterInsert(backend.port) as proxy,
        contextlib.closing(App(proxy.url(url), namespace=namespace)) as app,
    ):
        app.enqueue(Spec("first"))
        wait_until(lambda: app.store.notifier.is_quiet)
        is_armed.set()
        assert [app.enqueue(Spec("job")).created for _ in range(2)] == [True, True]
        assert app.queue("default").stats().ready == 3


def test_notices_cost_a_producer_no_second_connection(backend, url, namespace):
    with contextlib.closing(App(f"{url}?application_name={namespace}", namespace=namespace)) as app:
        for _ in range(500):
            app.enqueue(Spec("job"))
        sessions = "SELECT 1 FROM pg_stat_activity WHERE application_name = %s"
        assert len(backend.execute(sessions, namespace)) == 1


def test_no_notice_is_sent_from_a_callers_transaction_or_with_wakeups_off(app, url, namespace):
    with (
        psycopg.connect(url, autocommit=True) as listener,
        contextlib.closing(App(f"{url}?wakeups=false", namespace=namespace)) as quiet,
    ):
        listener.execute(f'LISTEN "jobyard_{namespace}"')
        quiet.enqueue(Spec("job"))
        with psycopg.connect(url) as caller:
            app.enqueue(Spec("job"), connection=caller)
        listener.execute(f"NOTIFY \"jobyard_{namespace}\", 'end'")
        assert [one.payload for one in listener.notifies(timeout=DEADLINE, stop_after=1)] == ["end"]


@pytest.fixture
def bouncer(backend):
    """The URL of a PgBouncer in transaction mode, with fewer sessions than clients."""
    port, config = free_port(), backend.folder / "pgbouncer.ini"
    config.write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={backend.port} user=jobyard\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
    )
    program = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
    url = backend.url.replace(str(backend.port), str(port))
    command = [program or missing("PgBouncer"), config]
    with Server(command, backend.folder, lambda: not psycopg.connect(url).close(), **UNPRIVILEGED):
        yield url


def test_everything_works_through_pgbouncer(url, bouncer, namespace, tmp_path):
    with Fleet(bouncer, namespace, tmp_path) as fleet:
        race(4, lambda _: fleet.app.store.admin.migrate())
        backlog.small_operations(fleet.app.store)
        fleet.start()
        fleet.start()

        def produce(n):
            jobs = [fleet.enqueue("awork", {"key": [n, i]}, group=f"g{n}") for i in range(5)]
            with psycopg.connect(bouncer, prepare_threshold=None) as caller:
                for i in range(5, 15):
                    spec = Spec("awork", {"key": [n, i]}, unique=f"{n} {i}")
                    jobs.append(fleet.app.enqueue(spec, connection=caller))
            return [job.result(DEADLINE) for job in jobs]

        keys = [[[n, i] for i in range(15)] for n in range(6)]
        assert race(6, produce) == keys
        assert sorted(fleet.keys()) == [key for some in keys for key in some]
        assert "pooler" in fleet.app.store.admin.diagnose()[0].detail
        with psycopg.connect(bouncer) as next_client:
            left = "SELECT current_setting('enable_seqscan'), count(*) FROM pg_prepared_statements"
            assert next_client.execute(left).fetchone() == ("on", 0)


def problems(store):
    return [f"{one.detail}: {one.fix}" for one in store.admin.diagnose() if one.fix]


def test_work_goes_on_under_an_old_snapshot_and_the_doctor_names_it(
    backend, store, url, namespace, monkeypatch
):
    def index_pages_of_a_claim():
        sql = f"""EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT seq FROM {namespace}_jobs
            WHERE state = 'ready' AND queue = 'default' AND NOT is_grouped AND pool = 'unknown'
            ORDER BY priority DESC, seq LIMIT 1"""
        with psycopg.connect(url, options="-cenable_seqscan=off -cenable_sort=off") as connection:
            return connection.execute(sql).fetchone()[0][0]["Plan"]["Shared Hit Blocks"]

    store.admin.migrate()
    with psycopg.connect(url) as old:
        old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        old.execute("SELECT 1")
        backlog.pile_up(store, 20_000)
        backlog.work_off(store)
        assert Driver(store).counts() == {"completed": 20_000}
        assert index_pages_of_a_claim() > 100
        monkeypatch.setattr(diagnosis, "OLD_SECONDS", 0)
        assert any(f"pg_terminate_backend({old.info.backend_pid})" in p for p in problems(store))
    monkeypatch.undo()
    assert problems(store) == []

    def is_quick_after_vacuum():
        backend.execute(f"VACUUM {namespace}_jobs")
        return index_pages_of_a_claim() < 10

    wait_until(is_quick_after_vacuum)


def test_lax_server_settings_are_named_or_overruled(store_name):
    lax = {"fsync": "off", "autovacuum": "off", "synchronous_commit": "off"}
    lax["default_transaction_isolation"] = "serializable"
    with running(store_name, **lax) as backend, contextlib.closing(App(backend.url)) as app:
        fsync, autovacuum = problems(app.store)
        assert "SET fsync = on" in fsync and "SET autovacuum = on" in autovacuum
        backend.execute(
            """CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                NEW.label := current_setting('synchronous_commit'); RETURN NEW; END $$;
            CREATE TRIGGER note BEFORE INSERT ON jobyard_jobs
                FOR EACH ROW EXECUTE FUNCTION note()"""
        )
        app.enqueue(Spec("one"))
        app.enqueue_many([Spec("many")] * 2)
        race(4, lambda _: app.enqueue(Spec("grouped", group="g")))
        assert [job.label for job in app.store.queries.find(Query(), None, 10).jobs] == ["on"] * 7
        assert Driver(app.store).counts() == {"ready": 4, "blocked": 3}


def test_a_statement_may_take_longer_than_the_deadline(backend, app, namespace):
    app.store.admin.migrate()
    backend.execute(
        f"""CREATE FUNCTION {namespace}() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM pg_sleep(5.5); RETURN NULL; END $$;
        CREATE TRIGGER slow AFTER INSERT ON {namespace}_jobs EXECUTE FUNCTION {namespace}()"""
    )
    began = time.monotonic()
    assert app.enqueue(Spec("job")).info().state == "ready"
    assert time.monotonic() - began > 5


def test_a_locked_table_is_an_outage(app, url, namespace):
    app.store.admin.migrate()
    with psycopg.connect(url) as other:
        other.execute(f"LOCK TABLE {namespace}_jobs")
        with pytest.raises(StoreUnavailable):
            app.enqueue(Spec("job", id="x"))
    assert app.enqueue(Spec("job", id="x")).info().state == "ready"


def test_a_database_that_cannot_hold_all_text_is_refused(backend, url, namespace):
    backend.execute(f"CREATE DATABASE {namespace} ENCODING 'LATIN1' TEMPLATE template0")
    store = open_store(f"{url.rpartition('/')[0]}/{namespace}")
    with contextlib.closing(store), pytest.raises(ConfigurationError, match="UTF8"):
        store.admin.migrate()


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+asyncpg"])
def test_other_spellings_and_a_list_of_hosts(url, namespace, scheme):
    spelled = url.replace("postgresql", scheme).replace("@", f"@127.0.0.1:{free_port()},")
    with contextlib.closing(open_store(f"{spelled}?ssl=disable", namespace)) as store:
        assert store.admin.migrate() == SCHEMA_VERSION


def test_silent_hosts_share_one_deadline_and_leave_time_for_the_last(url, namespace):
    start, _, address = url.partition("@")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hosts = f"127.0.0.1:{silent.getsockname()[1]},"
        with contextlib.closing(open_store(f"{start}@{hosts}{address}", namespace)) as store:
            wait_until(lambda: _answers(store))
        began = time.monotonic()
        with pytest.raises(StoreUnavailable, match="does not answer"):
            open_store(f"{start}@{(hosts * 30)[:-1]}/db").admin.migrate()
        assert time.monotonic() - began < 30


def _answers(store):
    with contextlib.suppress(StoreUnavailable):
        return store.queries.now()


def test_the_follow_ups_of_many_endings_are_inserted_in_order_in_parts(store, monkeypatch):
    monkeypatch.setattr("jobyard.stores.sql.transaction._LARGEST_BATCH", 500)
    yard = Driver(store)
    yard.add(*(Spec(name, on_finish=Spec(name.upper(), {"text": "x" * 400})) for name in "abcde"))
    yard.complete(*yard.claim())
    assert yard.claim() == list("ABCDE")


def test_a_misspelt_option_value_is_no_outage(url):
    with pytest.raises(ConfigurationError, match="sslmode"):
        open_store(f"{url}?sslmode=requried").admin.migrate()
