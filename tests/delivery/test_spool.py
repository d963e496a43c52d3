import asyncio
import contextlib
import json
import os
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from jobyard import InvalidJob, JobFailed, Limits, Spec, StoreUnavailable, parallel, pipeline
from jobyard.delivery.spool import Spool
from jobyard.delivery.trees import BATCH_TREES
from jobyard.model.planning import plan
from jobyard.model.tasks import Tasks
from tests.support.backends import SERVERS
from tests.support.proxy import Proxy
from tests.support.waiting import DEADLINE, wait_until

KILLED_PRODUCER = """
import os, sys
from jobyard import App, Spec
store, namespace, first, last = sys.argv[1:]
app = App(store, namespace=namespace, spool="spool.db")
for n in range(int(first), int(last)):
    app.enqueue(Spec("note", {"n": n}))
os.kill(os.getpid(), 9)
"""


def stored(app):
    return [job.params["n"] for job in app.jobs()][::-1]


def waiting(app):
    return app.backend.fallback.spool.count()


def test_spooled_jobs_run_once_in_order_with_their_ids(make_app, disk, spool):
    app = make_app(disk.url, spool=spool)
    jobs = [app.note.enqueue(0), asyncio.run(app.note.aenqueue(1))]
    jobs += app.enqueue_many(app.note.spec(n) for n in range(2, 1500))
    assert waiting(app) == 1500
    disk.mount()
    jobs += [app.note.enqueue(n) for n in range(1500, 1510)]  # Behind whatever is still spooled.
    with app.worker(concurrency=1):
        assert jobs[-1].result(DEADLINE) == 1509
    assert app.ran == list(range(1510))
    assert [info.id for info in app.jobs()][::-1] == [job.id for job in jobs]
    assert {type(job.id) for job in jobs} == {str}
    assert {info.attempts for info in app.jobs()} == {0}
    assert waiting(app) == 0


def test_an_idle_producer_sends_its_jobs_on_and_result_waits_for_them(make_app, disk, spool):
    app = make_app(disk.url, spool=spool)
    job = app.enqueue(pipeline(parallel(map(app.note.spec, (1, 2))), app.note.spec(3)))
    with make_app(disk.mount()).worker():
        assert job.result(DEADLINE) == 3


def test_no_job_is_spooled_while_the_store_answers(make_app, disk, spool):
    app = make_app(disk.mount(), spool=spool)
    assert app.note.enqueue(1).info().state == "ready"
    assert waiting(app) == 0


def test_only_the_first_enqueue_waits_for_a_store_that_hangs(make_app, disk, spool, monkeypatch):
    app = make_app(disk.mount(), spool=spool)
    app.note.enqueue(0)
    tries, add = [], app.store.transitions.add
    monkeypatch.setattr(
        app.store.transitions, "add", lambda *a, **k: tries.append(a) or add(*a, **k)
    )
    with contextlib.closing(sqlite3.connect(disk.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        for n in range(1, 20):
            app.note.enqueue(n)
        assert len(tries) == 1
    wait_until(lambda: stored(app) == list(range(20)))


@pytest.mark.stores(*SERVERS)
def test_a_write_whose_reply_was_lost_is_spooled_and_not_doubled(make_app, backend, url, spool):
    with Proxy(backend.port) as proxy:
        app, witness = make_app(proxy.url(url), spool=spool), make_app(url)
        app.note.enqueue(0)
        add = app.store.transitions.add

        def add_then_lose_the_reply(jobs, **options):
            del app.store.transitions.add
            add(jobs, **options)
            proxy.refuse()
            return add(jobs, **options)

        app.store.transitions.add = add_then_lose_the_reply
        app.note.enqueue(1)
        app.note.enqueue(2)
        assert (stored(witness), waiting(app)) == ([0, 1], 2)
        proxy.heal()
        wait_until(lambda: waiting(app) == 0)
        assert stored(witness) == [0, 1, 2]


def test_a_successor_sends_what_killed_producers_left(make_app, disk, spool, namespace, python):
    with ThreadPoolExecutor(2) as pool:
        spans = [(0, 50), (100, 150)]
        runs = pool.map(lambda s: python("-c", KILLED_PRODUCER, disk.url, namespace, *s), spans)
        assert [run.returncode for run in runs] == [-signal.SIGKILL] * 2
    app = make_app(disk.mount(), spool=spool)
    app.note.enqueue(200)
    found = wait_until(lambda: len(stored(app)) == 101 and stored(app))
    assert [n for n in found if n < 100] == list(range(50))
    assert [n for n in found if n >= 100] == [*range(100, 150), 200]
    assert found[-1] == 200


def test_the_flush_command(make_app, disk, namespace, python):
    def flush(*words):
        return python("-m", "jobyard", "spool", "flush", *words)

    python("-c", KILLED_PRODUCER, disk.url, namespace, 0, 3)
    where = ("--store", disk.url, "--namespace", namespace)
    assert "say where the jobs belong" in flush("spool.db").stderr
    assert "no spool file typo.db" in flush("typo.db", *where).stderr
    down = flush("spool.db", *where)
    assert (down.returncode, "3 jobs are still in the spool" in down.stderr) == (1, True)
    app = make_app(disk.mount())
    other = flush("spool.db", "--store", disk.url)
    assert (other.returncode, f"the namespace {namespace}" in other.stderr) == (1, True)
    done = flush("--spool", "spool.db", *where)
    assert (done.returncode, done.stdout, done.stderr) == (0, "Sent 3 jobs.\n", "")
    assert stored(app) == [0, 1, 2]


def test_doctor_names_jobs_that_wait_in_the_spool(disk, spool, namespace, python, tmp_path):
    def doctor(path):
        app = f"App({disk.url!r}, namespace={namespace!r}, spool={path!r})"
        (tmp_path / "own.py").write_text(f"from jobyard import App\napp = {app}")
        done = python("-B", "-m", "jobyard", "doctor", "--app", "own.py", "--json")
        return json.loads(done.stdout)[-1]

    unused = {"subject": "spool", "detail": f"0 jobs wait in {spool}", "cure": None}
    assert (doctor("spool.db"), spool.exists()) == (unused, False)
    python("-c", KILLED_PRODUCER, disk.url, namespace, 0, 3)
    found = doctor("spool.db")
    assert found["detail"].startswith("3 jobs wait") and "spool flush" in found["cure"]
    assert "folder" in doctor("nowhere/spool.db")["cure"]


def test_unique_is_refused_and_capacity_waived(make_app, disk, spool):
    app = make_app(disk.url, spool=spool, limits={"default": Limits(capacity=1)})

    async def both():
        calls = [app.note.using(unique="k").aenqueue(9), app.note.aenqueue(0)]
        return await asyncio.gather(*calls, return_exceptions=True)

    refusal, _ = asyncio.run(both())
    assert isinstance(refusal, InvalidJob) and isinstance(refusal, StoreUnavailable)
    assert "unique" in str(refusal)
    app.note.enqueue(1)
    disk.mount()
    wait_until(lambda: waiting(app) == 0)
    assert stored(app) == [0, 1]
    first = app.note.using(unique="k", queue="roomy").enqueue(2)
    assert app.note.using(unique="k", queue="roomy").enqueue(3) == first


def test_time_in_the_spool_counts(make_app, disk, spool):
    app, hour = make_app(disk.url, spool=spool), timedelta(hours=1)
    later = app.note.using(delay=hour)
    before = datetime.now(UTC)
    delayed, flow = later.enqueue(0), app.enqueue(pipeline(later.spec(1), later.spec(2)))
    stale = app.note.using(expires=0.001).enqueue(3)
    after = datetime.now(UTC)
    wait_until(lambda: datetime.now(UTC) > after + timedelta(milliseconds=2))
    disk.mount()
    with app.worker(), pytest.raises(JobFailed, match=r"(?i)expire"):
        stale.result(DEADLINE)
    first, second = app.store.queries.children(flow.id, 0, 2)
    assert before + hour <= delayed.info().run_at <= after + hour
    assert before + hour <= app.job(first.id).info().run_at <= after + hour
    assert second.due_at is None  # Its hour starts at its turn.


def test_a_transaction_is_never_spooled(make_app, disk, spool):
    app = make_app(disk.url, spool=spool)
    with contextlib.closing(sqlite3.connect(":memory:")) as mine:  # noqa: SIM117
        with pytest.raises((InvalidJob, StoreUnavailable)):
            app.enqueue(Spec("note"), connection=mine)
    assert waiting(app) == 0


def test_a_spool_that_cannot_be_written_hides_nothing(make_app, disk, tmp_path, caplog):
    app = make_app(disk.url, spool=tmp_path / "absent" / "spool.db")
    with pytest.raises(StoreUnavailable, match="the spool"):
        app.note.enqueue(0)
    disk.mount()
    wait_until(lambda: app.backend.fallback._is_store_up())
    assert app.note.enqueue(1).info().state == "ready"
    assert "no job can be spooled" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_spools_and_flushes_by_itself(make_app, disk, spool):
    app = make_app(disk.url, spool=spool)
    app.note.enqueue(0)
    closed, close = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.read(closed, 1)
            app.note.enqueue(1)
            disk.mount()
            wait_until(lambda: waiting(app) == 0)
            os._exit(0)
        finally:
            os._exit(1)
    app.close()
    os.write(close, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert stored(app) == [0, 1]


def test_close_ends_after_the_batch_that_is_being_sent_and_sends_no_other(make_app, disk, spool):
    app = make_app(disk.url, spool=spool)
    app.enqueue_many(map(app.note.spec, range(BATCH_TREES + 1)))
    fallback, add, began = app.backend.fallback, app.store.transitions.add, threading.Event()
    closed = fallback._recovery.get().closed

    def add_during_close(jobs, **options):
        if jobs:  # A probe of the store adds none.
            began.set()
            assert closed.wait(DEADLINE)
            time.sleep(0.3)  # The store is slow, so a close that did not wait would end first.
        return add(jobs, **options)

    app.store.transitions.add = add_during_close
    disk.mount()
    assert began.wait(DEADLINE)
    app.close()
    with contextlib.closing(fallback.spool):
        assert fallback.spool.count() == 1
    assert make_app(disk.url).queue("default").stats().ready == BATCH_TREES


def test_the_spool_is_sent_again_after_a_testing_block(make_app, disk, spool):
    app = make_app(disk.url, spool=spool)
    app.note.enqueue(0)
    with app.testing():
        app.note.enqueue(1)
    disk.mount()
    wait_until(lambda: waiting(app) == 0)
    assert stored(app) == [0]


def test_a_job_put_back_in_line_while_another_is_sent_is_not_lost(spool):
    def refuse(jobs):
        raise InvalidJob("too large")

    sent = []
    with contextlib.closing(Spool(str(spool), "ours", "memory://")) as file:
        file.append([plan(Spec("note"), Tasks(), "refused")])
        file.send_oldest(refuse)
        file.append([plan(Spec("note"), Tasks(), "later")])
        file.send_oldest(lambda _: file.restore_refused())  # As `jobyard spool flush` may.
        file.send_oldest(sent.extend)
    assert [job.id for job in sent] == ["refused"]


def test_two_stores_that_share_a_spool_each_get_their_own_jobs(make_app, disk, spool, tmp_path):
    other = type(disk)(tmp_path / "other")
    apps = [make_app(one.url, spool=spool) for one in (disk, other)]
    for n in range(6):
        assert apps[n % 2].note.enqueue(n).created is None
    other.mount()
    apps[1].note.enqueue(7)
    wait_until(lambda: waiting(apps[1]) == 0)
    assert (stored(apps[1]), waiting(apps[0])) == ([1, 3, 5, 7], 3)
    disk.mount()
    wait_until(lambda: waiting(apps[0]) == 0)
    assert stored(apps[0]) == [0, 2, 4]


def test_jobs_for_a_store_that_has_moved_are_named_and_can_follow_it(
    make_app, disk, spool, python, namespace, tmp_path, caplog
):
    with contextlib.closing(make_app(disk.url, spool=spool)) as before:
        before.note.enqueue(0)
    app = make_app(f"sqlite:///{tmp_path}/moved.db", spool=spool)
    app.note.enqueue(1)
    strays = f"1 jobs wait for the namespace {namespace} of {disk.url}"
    wait_until(lambda: strays in caplog.text)
    assert [one.detail for one in app.backend.fallback.diagnose() if one.fix] == [strays]
    flush = ["-m", "jobyard", "spool", "flush", spool, "--namespace", namespace]
    refused = python(*flush, "--store", app.settings.url)
    assert refused.returncode == 1 and strays in refused.stderr
    assert python(*flush, "--store", app.settings.url, "--from", disk.url).returncode == 0
    assert stored(app) == [1, 0]


def test_jobs_that_were_spooled_with_no_destination_go_first(make_app, disk, spool, namespace):
    app = make_app(disk.url, spool=spool)
    app.note.enqueue(0)
    with contextlib.closing(sqlite3.connect(spool)) as file, file:
        file.execute("UPDATE jobyard_spool SET namespace = ?", [namespace])  # As format 1 has it.
    app.note.enqueue(1)
    disk.mount()
    wait_until(lambda: waiting(app) == 0)
    assert stored(app) == [0, 1]


def test_a_spool_that_was_deleted_is_made_again(make_app, disk, spool):
    with contextlib.closing(make_app(disk.url, spool=spool)) as app:
        app.note.enqueue(0)
        spool.unlink()
        app.note.enqueue(1)
    successor = make_app(disk.mount(), spool=spool)
    successor.backend.fallback.flush()
    assert stored(successor) == [1]
