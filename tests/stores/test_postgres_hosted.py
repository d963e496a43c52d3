"""PostgreSQL as hosts set it up: public roles, schemas for tenants, a synchronous standby."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from jobyard import App, Spec, StoreUnavailable
from jobyard.model.errors import ConfigurationError
from tests.support.backends import running
from tests.support.backends.postgres import programs
from tests.support.release import unpack_release
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")


@pytest.fixture(scope="module")
def server():
    with running("postgres", synchronous_commit="local") as made:
        yield made


@pytest.fixture
def connect(server, store_name, namespace):
    with contextlib.ExitStack() as stack:

        def make(path=None, user="jobyard"):
            url = server.url.replace("jobyard@", f"{user}@")
            url += f"?options=-csearch_path%3D{path}" if path else ""
            return stack.enter_context(contextlib.closing(App(url, namespace=namespace)))

        yield make


def privileges(server, role, namespace):
    sql = """SELECT relname FROM pg_class WHERE relname LIKE %s AND CASE relkind
        WHEN 'r' THEN has_table_privilege(%s, oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE')
        WHEN 'S' THEN has_sequence_privilege(%s, oid, 'USAGE, SELECT, UPDATE') END"""
    return server.execute(sql, f"{namespace}%", role, role)


def test_default_privileges_give_the_tables_to_nobody(server, connect, namespace):
    role = "any {one}?"
    server.execute(f'CREATE SCHEMA {namespace}; CREATE ROLE "{role}"')
    for kind in ("TABLES", "SEQUENCES"):
        grant = f'GRANT ALL ON {kind} TO "{role}", PUBLIC'
        server.execute(f"ALTER DEFAULT PRIVILEGES IN SCHEMA {namespace} {grant}")
    assert connect(namespace).enqueue(Spec("a")).created
    assert privileges(server, role, namespace) == []


def test_older_tables_lose_their_public_grants_and_keep_the_others(
    server, connect, namespace, tmp_path
):
    command = [sys.executable, "-m", "jobyard", "migrate", "--store", server.url]
    released = {"PYTHONPATH": str(unpack_release(tmp_path)), "JOBYARD_NAMESPACE": namespace}
    subprocess.run(command, env=released, check=True)
    tables = ", ".join(f"{namespace}_{name}" for name in ("jobs", "tallies", "entries"))
    server.execute(f"CREATE ROLE anon; CREATE ROLE {namespace} LOGIN")
    server.execute(f"GRANT ALL ON {tables} TO anon, {namespace}")
    connect().store.admin.migrate()
    assert connect(user=namespace).enqueue(Spec("a")).created
    assert privileges(server, "anon", namespace) == []
    granted = {name.removeprefix(namespace) for (name,) in privileges(server, namespace, namespace)}
    assert granted == {"_jobs", "_job_counts", "_entries", "_records"}


def test_the_first_schema_of_a_search_path_gets_tables_of_its_own(
    server, connect, namespace, caplog
):
    public, tenant = connect(), connect(f"{namespace},public")
    public.enqueue(Spec("public"))
    with pytest.raises(ConfigurationError, match=f"the schema {namespace}, which does not exist"):
        tenant.enqueue(Spec("tenant"))
    server.execute(f"CREATE SCHEMA {namespace}")
    assert not tenant.store.admin.version()
    tenant.enqueue(Spec("tenant"))
    with psycopg.connect(tenant.settings.url) as caller:
        tenant.enqueue(Spec("within"), connection=caller)
    assert [job.task for job in tenant.jobs()] == ["within", "tenant"]
    assert [job.task for job in public.jobs()] == ["public"]
    assert "The jobs in the schema 'public' are another store's" in caplog.text


def test_a_new_schema_of_the_users_name_hides_no_jobs(server, connect, namespace):
    server.execute(f"CREATE ROLE {namespace} LOGIN SUPERUSER")
    job = connect(user=namespace).enqueue(Spec("a"))
    server.execute(f"CREATE SCHEMA {namespace}")
    assert connect(user=namespace).job(job.id).info().task == "a"


def test_a_system_without_the_send_timeout_is_not_asked_for_it(server, connect, namespace):
    def timeout_on(system):
        version = f"$$SELECT 'PostgreSQL 15.1 on {system}'$$ LANGUAGE sql"
        server.execute(
            f"CREATE OR REPLACE FUNCTION {namespace}.version() RETURNS text AS {version}"
        )
        store = connect(f"{namespace},pg_catalog").store
        return store.admin.write(lambda transaction: transaction.query("SHOW tcp_user_timeout"))

    server.execute(f"CREATE SCHEMA {namespace}")
    assert timeout_on("aarch64-apple-darwin23") == [("0",)]
    assert timeout_on("x86_64-pc-linux-gnu") == [("4000",)]


@contextlib.contextmanager
def standby(server, name, folder):
    command = [programs() / "pg_receivewal", "--synchronous", "-D", folder]
    with subprocess.Popen([*command, "-d", f"{server.url}?application_name={name}"]) as process:
        try:
            is_in_step = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
            wait_until(lambda: server.execute(is_in_step), "the standby")
            yield
        finally:
            process.kill()


def require_standby(server, name):
    server.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
    server.execute("SELECT pg_reload_conf()")
    wait_until(lambda: server.execute("SHOW synchronous_standby_names") == [(name,)])


def durability(app):
    return [
        (one.detail, bool(one.fix))
        for one in app.store.admin.diagnose()
        if one.subject == "durability"
    ]


def test_commits_wait_for_the_standby_and_calls_end_while_it_is_away(store_name, tmp_path):
    with (
        running("postgres", synchronous_commit="local") as server,
        contextlib.closing(App(server.url)) as app,
    ):
        app.store.admin.migrate()
        require_standby(server, "copy")
        with standby(server, "copy", tmp_path):
            app.enqueue(Spec("a"))
            assert durability(app) == [
                ("each commit is flushed to disk, and waits for a standby", False)
            ]

        def refused(specs):
            with pytest.raises(StoreUnavailable, match="synchronous standby"):
                app.enqueue_many(specs)

        with ThreadPoolExecutor() as pool:
            list(pool.map(refused, [[Spec("a")], [Spec("a")] * 2, [Spec("a", group="g")]]))
        for _ in range(20):
            refused([Spec("a")])
        assert (
            server.execute("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
            == [(1,)] * 3
        )
        assert app.queue("default").stats().ready == 1
        assert [is_problem for _, is_problem in durability(app)] == [True]
        with standby(server, "copy", tmp_path):
            wait_until(lambda: app.queue("default").stats().ready == 5)
            assert app.enqueue(Spec("a")).created


def test_neons_settings_are_no_problem(store_name, tmp_path):
    with running("postgres", fsync="off") as server, contextlib.closing(App(server.url)) as app:
        assert [is_problem for _, is_problem in durability(app)] == [True]
        require_standby(server, "walproposer")
        with standby(server, "walproposer", tmp_path):
            assert durability(app) == [
                ("each commit waits for a quorum of Neon's safekeepers", False)
            ]
