"""What is MySQL's own: locks, byte-exact keys, packets and TLS."""

import contextlib
import subprocess
import threading
from collections import Counter
from functools import partial

import pytest

from jobyard import App, InvalidJob, Spec, StoreUnavailable, parallel
from jobyard.model import outcomes
from jobyard.model.errors import ConfigurationError
from jobyard.model.failures import failure
from jobyard.model.planning import plan_returned
from jobyard.model.tasks import Tasks
from jobyard.stores import open_store
from jobyard.stores.mysql import diagnosis
from jobyard.stores.settling import Refused, Settler
from tests.support import backlog
from tests.support.backends import running
from tests.support.driver import LEASE, Driver, race
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("mysql")


def test_16_producers_and_16_workers_on_a_nearly_empty_queue(backend, url, namespace):
    assert backend.execute("SELECT @@global.tx_isolation") == [("REPEATABLE-READ",)]
    each, ran, drained = 20, [], threading.Event()

    def produce(yard, n):
        options = [{}, {"group": f"g{n % 3}"}, {}, {"label": "x"}]
        for i in range(each):
            yard.add(Spec(f"{n} {i}", unique=f"{n} {i}" if i % 5 == 0 else None, **options[i % 4]))

    def work(yard):
        while not drained.wait(0.01):
            jobs = yard.ask(2).jobs
            yard.settle(*(outcomes.completed(job, str(job.seq)) for job in jobs))
            ran.extend(job.task for job in jobs)
            if len(ran) >= 16 * each:
                drained.set()

    def take_part(n):
        with contextlib.closing(open_store(f"{url}?ssl=false", namespace)) as store:
            try:
                produce(Driver(store), n) if n < 16 else work(Driver(store))
            except BaseException:
                drained.set()
                raise

    race(32, take_part)
    assert Counter(ran) == {f"{n} {i}": 1 for n in range(16) for i in range(each)}


def test_groups_that_differ_in_case_or_a_trailing_space_are_three(store):
    yard = Driver(store)
    yard.add(*(Spec(f"in {group!r}", group=group) for group in ("a", "A", "a ")))
    assert len(yard.claim()) == 3
    assert list(yard.groups()) == ["A", "a", "a "]


def test_statements_use_their_indexes_whatever_the_statistics_say(backend, store, namespace):
    def rows_read():
        sql = "SHOW SESSION STATUS LIKE 'Handler_read%'"
        return sum(int(n) for _, n in store.admin.read(lambda transaction: transaction.query(sql)))

    store.admin.migrate()
    backend.execute(f"ALTER TABLE {namespace}_jobs STATS_AUTO_RECALC = 0")
    backlog.fill(store, 30_000)
    for _ in ("stale", "fresh"):
        before = rows_read()
        backlog.small_operations(store)
        assert 0 < rows_read() - before < 1000
        backend.execute(f"ANALYZE TABLE {namespace}_jobs")


def test_batches_larger_than_a_packet_are_split(app):
    text = "x" * (3 * 2**20)
    flow = app.enqueue(parallel(Spec("job", {"text": text}) for _ in range(4)))
    yard = Driver(app.store)
    yard.settle(*(outcomes.completed(job, f'"{text}"') for job in yard.ask().jobs))
    assert flow.result() == [text] * 4
    app.enqueue_many(Spec("job") for _ in range(4))
    jobs = yard.ask().jobs
    yard.settle(*(outcomes.completed(job, f'"{job.id}{text}"') for job in jobs))
    assert [app.job(job.id).result() for job in jobs] == [job.id + text for job in jobs]


def heavy(megabytes):
    text = "é" * (megabytes * 2**20 // 8)
    return Spec("heavy", on_finish=parallel(Spec("after", {"text": text}) for _ in range(4)))


def test_a_job_whose_statement_passes_a_packet_goes_in_pieces(backend, app):
    yard = Driver(app.store)
    with backend.connect() as connection:
        job = app.enqueue(heavy(15), connection=connection)
        connection.commit()
    (parent,) = yard.ask().jobs
    yard.settle(outcomes.delegated(parent, plan_returned(heavy(15), Tasks(), parent.id)))
    assert yard.claim() == ["heavy"]
    yard.complete("heavy")
    assert job.info().state == "completed"
    for _ in range(8):
        (after,) = yard.ask(1).jobs
        assert after.args.count("é") == 15 * 2**20 // 8


def test_what_a_small_packet_cannot_hold_stops_nothing_else(store_name):
    with (
        running(store_name, max_allowed_packet="1M") as backend,
        contextlib.closing(App(backend.url)) as app,
    ):
        yard = Driver(app.store)
        with backend.connect() as connection:
            with pytest.raises(InvalidJob, match="max_allowed_packet"):
                app.enqueue(parallel(Spec("light"), heavy(2)), connection=connection)
            app.enqueue_many([Spec("job")] * 4, connection=connection)
            connection.commit()
        fine, result, spec, erring = yard.ask().jobs
        reported = [
            outcomes.completed(result, f'"{"x" * 2**21}"'),
            outcomes.completed(fine, f'"{"x" * 900_000}"'),
            outcomes.delegated(spec, plan_returned(heavy(2), Tasks(), spec.id)),
        ]
        settler = Settler(LEASE)

        def is_settled(outcome):
            with contextlib.suppress(Refused):
                return settler.settle(app.store, [outcome]) == []

        for outcome in reported:
            wait_until(partial(is_settled, outcome))
        assert app.job(fine.id).result() == "x" * 900_000
        for job in (result, spec):
            assert "max_allowed_packet" in app.job(job.id).info().errors[0].message
        assert yard.counts() == {"completed": 1, "failed": 2, "running": 1}
        for n in range(20):
            yard.settle(outcomes.failed(erring, failure("Long", str(n), "😀" * 16_000)))
            app.job(erring.id).retry()
            (erring,) = yard.ask().jobs
        assert app.job(erring.id).info().errors[-1].message == "19"


def test_a_statement_may_take_longer_than_the_deadline(backend, app, namespace):
    app.store.admin.migrate()
    slow = f"AFTER INSERT ON {namespace}_jobs FOR EACH ROW SET @slept = SLEEP(5.5)"
    backend.execute(f"CREATE TRIGGER {namespace} {slow}")
    assert app.enqueue(Spec("job")).info().state == "ready"


def problems(store):
    return [f"{one.detail}: {one.fix}" for one in store.admin.diagnose() if one.fix]


def test_the_doctor_names_an_old_transaction(backend, store, namespace, monkeypatch):
    assert problems(store) == []
    monkeypatch.setattr(diagnosis, "OLD_SECONDS", 0)
    with backend.connect() as old:
        old.cursor().execute(f"SELECT * FROM {namespace}_entries")
        fix = f"KILL {old.thread_id()}"
        # The server refreshes its list only after 0.1 s in which nobody has read it.
        wait_until(lambda: threading.Event().wait(0.15) or fix in " ".join(problems(store)))


def certificate(folder, name):
    key, cert = folder / f"{name}.key", folder / f"{name}.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run(command, check=True, capture_output=True)
    return key, cert


def test_tls_by_url_on_a_server_with_odd_settings(store_name, tmp_path):
    (key, cert), (_, stranger) = certificate(tmp_path, "db"), certificate(tmp_path, "stranger")
    odd = {"innodb_flush_log_at_trx_commit": 2, "max_allowed_packet": "2M", "autocommit": 0}
    odd |= {"sql_mode": "ANSI,NO_BACKSLASH_ESCAPES", "default_time_zone": "+05:00"}
    with running(store_name, ssl_key=key, ssl_cert=cert, **odd) as backend:
        backend.execute("CREATE USER safe@'127.0.0.1' IDENTIFIED BY 'pä@ss' REQUIRE SSL")
        backend.execute("GRANT ALL ON jobyard.* TO safe@'127.0.0.1'")
        url = backend.url.replace("root", "safe:pä@ss")
        for options in (f"ssl_ca={cert}", "ssl-mode=required"):
            with contextlib.closing(App(f"{url}?{options}")) as app:
                params = {"text": "\\'\"" * 100_000}
                assert app.enqueue(Spec("job", params)).info().params == params
                with pytest.raises(InvalidJob, match="max_allowed_packet"):
                    app.enqueue(Spec("job", {"text": "x" * 2**21}))
                flush, packet = problems(app.store)
                assert "trx_commit = 1" in flush and "SET GLOBAL max_allowed_packet" in packet
        for options in (f"ssl_ca={stranger}", "ssl=true"):
            with pytest.raises(ConfigurationError, match="certificate"):
                open_store(f"{url}?{options}").admin.migrate()
        with pytest.raises(ConfigurationError, match="denied"):
            open_store(f"{url}?ssl_mode=disabled").admin.migrate()


def test_a_server_without_tls_is_refused_when_the_url_asks_for_it(url):
    with pytest.raises(ConfigurationError, match="SSL"):
        open_store(f"{url}?ssl_mode=required").admin.migrate()


@pytest.mark.parametrize("wait_point", ["AFTER_COMMIT", "AFTER_SYNC"])
def test_calls_end_while_a_semi_synchronous_replica_is_away(store_name, wait_point):
    with running(store_name, log_bin="log") as backend, contextlib.closing(App(backend.url)) as app:

        def set_globally(**settings):
            for name, value in settings.items():
                backend.execute(f"SET GLOBAL rpl_semi_sync_master_{name} = {value}")

        def refused(specs, reason="synchronous standby"):
            with pytest.raises(StoreUnavailable, match=reason):
                app.enqueue_many(specs)

        def replica():
            return [one.detail for one in app.store.admin.diagnose() if one.subject == "replica"]

        app.store.admin.migrate()
        set_globally(wait_point=wait_point, timeout=10**9, enabled=1)
        batches = [[Spec("a")], [Spec("a")] * 2, [Spec("a", group="g")]]
        race(len(batches), lambda n: refused(batches[n], "standby|holds a lock"))
        for _ in range(20):
            refused([Spec("a")])
        assert "waiting for a synchronous standby" in replica()[0]
        set_globally(enabled=0)
        # With AFTER_COMMIT a job shows while its commit still waits, so this watches the commits.
        others = "SELECT 1 FROM information_schema.processlist WHERE id != CONNECTION_ID()"
        wait_until(lambda: not backend.execute(f"{others} AND info IS NOT NULL"))
        assert app.queue("default").stats().ready
        set_globally(timeout=1, enabled=1)
        assert app.enqueue(Spec("a")).created
        assert "given up waiting" in replica()[0]
