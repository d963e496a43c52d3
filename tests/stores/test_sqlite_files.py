"""A database file that is deleted, replaced or reached through a link."""

import contextlib
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobyard import App, Spec, StoreUnavailable
from jobyard.stores.sqlite import notifier
from tests.support.driver import race
from tests.support.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.stores("sqlite")

SAID = "was deleted or replaced while in use"


def labels_in(path, namespace):
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return [
            label for (label,) in db.execute(f"SELECT label FROM {namespace}_jobs ORDER BY seq")
        ]


def delete_it(path, namespace):
    path.unlink()


def delete_all(path, namespace):
    for one in path.parent.glob(f"{path.name}*"):
        one.unlink()


def replace_it(path, namespace):
    with contextlib.closing(App(f"sqlite:///{path}.copy", namespace=namespace)) as copy:
        copy.enqueue(Spec("work", {"key": "restored"}, label="restored"))
    Path(f"{path}.copy").rename(path)


@pytest.mark.parametrize("mishap", [delete_it, delete_all, replace_it])
def test_a_producer_and_a_worker_notice_and_open_the_file_again(fleet, namespace, caplog, mishap):
    path, worker = Path(fleet.app.store.admin.path), fleet.start()
    assert fleet.enqueue("work", {"key": "before"}).result(DEADLINE) == "before"
    mishap(path, namespace)
    assert fleet.enqueue("work", {"key": "after"}, label="after").result(DEADLINE) == "after"
    assert labels_in(path, namespace) == ["restored", "after"][mishap is not replace_it :]
    assert SAID in caplog.text and SAID in worker.log.read_text()
    fleet.wait_for_workers(1)


def test_new_processes_work_while_an_idle_one_has_the_deleted_file_open(fleet, namespace):
    path = Path(fleet.app.store.admin.path)
    fleet.app.enqueue_many([Spec("work")] * 50)
    path.unlink()
    done = race(3, lambda n: fleet.cli("enqueue", "work", "--label", "new"))
    assert [one.returncode for one in done] == [0] * 3, done
    fleet.enqueue("work", label="old")
    assert labels_in(path, namespace) == ["new"] * 3 + ["old"]


def test_a_new_process_does_not_apply_an_idle_ones_log_to_a_replaced_file(fleet, namespace):
    path = Path(fleet.app.store.admin.path)
    for _ in range(30):
        fleet.enqueue("work", label="lost")
    replace_it(path, namespace)
    assert fleet.cli("enqueue", "work", "--label", "new").returncode == 0
    fleet.enqueue("work", label="old")
    assert labels_in(path, namespace) == ["restored", "new", "old"]


def test_nor_does_one_that_comes_after_the_idle_one_has_closed(app, namespace):
    app.enqueue(Spec("a", label="lost"))
    path = Path(app.store.admin.path)
    replace_it(path, namespace)
    app.close()
    assert labels_in(path, namespace) == ["restored"]


def test_the_jobs_in_a_deleted_log_are_saved(fleet, namespace):
    path = Path(fleet.app.store.admin.path)
    fleet.enqueue("work", label="before", queue="unserved")
    fleet.start()
    fleet.wait_for_workers(1)
    for suffix in ("-wal", "-shm"):
        Path(f"{path}{suffix}").unlink()
    fleet.enqueue("work", label="after").result(DEADLINE)
    assert labels_in(path, namespace) == ["before", "after"]


def test_no_connection_opens_again_while_another_thread_has_the_lost_log(app):
    app.enqueue(Spec("a", label="before"))
    store, is_reading, has_read = app.store, threading.Event(), threading.Event()

    def read(transaction):
        is_reading.set()
        has_read.wait(DEADLINE)

    with ThreadPoolExecutor() as pool:
        pool.submit(store.admin.read, read)
        assert is_reading.wait(DEADLINE)
        for suffix in ("-wal", "-shm"):
            Path(store.admin.path + suffix).unlink()
        enqueued = pool.submit(app.enqueue, Spec("a", label="after"))
        wait([enqueued], timeout=0.2)
        has_read.set()
        assert enqueued.result().created
    assert Path(f"{store.admin.path}-shm").exists()  # Other processes find commits through it.
    assert labels_in(store.admin.path, store.namespace) == ["before", "after"]


def test_a_callers_connection_to_the_old_file_is_refused(app):
    app.store.admin.migrate()
    with contextlib.closing(sqlite3.connect(app.store.admin.path)) as caller:
        with caller:
            app.enqueue(Spec("before"), connection=caller)
        Path(app.store.admin.path).unlink()
        app.enqueue(Spec("after"))
        with pytest.raises(StoreUnavailable, match="deleted or replaced"):
            app.enqueue(Spec("lost"), connection=caller)


def test_a_file_that_was_moved_away_keeps_its_jobs(app, namespace):
    app.enqueue(Spec("a", label="before"))
    path = Path(app.store.admin.path)
    moved = path.rename(f"{path}.moved")
    app.enqueue(Spec("a", label="after"))
    assert (labels_in(moved, namespace), labels_in(path, namespace)) == (["before"], ["after"])


def test_without_its_folder_the_store_is_unavailable(store_name, tmp_path):
    (folder := tmp_path / "volume").mkdir()
    with contextlib.closing(App(f"sqlite:///{folder}/jobs.db")) as app:
        app.enqueue(Spec("a"))
        shutil.rmtree(folder)
        with pytest.raises(StoreUnavailable):
            app.enqueue(Spec("a"))


def test_a_link_is_followed_also_when_it_changes(store_name, tmp_path):
    (link := tmp_path / "jobs.db").symlink_to("one.db")
    with contextlib.closing(App(f"sqlite:///{link}")) as app:
        app.enqueue(Spec("a", label="first"))
        assert not any(finding.fix for finding in app.store.admin.diagnose())
        link.unlink()
        link.symlink_to("two.db")
        app.enqueue(Spec("a", label="second"))
    found = [labels_in(tmp_path / name, "jobyard") for name in ("one.db", "two.db")]
    assert found == [["first"], ["second"]]


def test_without_inotify_an_idle_watcher_seldom_asks_and_still_wakes(app, monkeypatch):
    monkeypatch.setattr(notifier, "sys", SimpleNamespace(platform="darwin"))
    app.store.admin.migrate()
    asked, woken, stopped = [], threading.Event(), threading.Event()

    def version():
        asked.append(notifier.monotonic())
        return app.store.queries.stats()

    arguments = (f"{app.store.admin.path}-wal", version, woken.set, stopped)
    threading.Thread(target=notifier._follow, args=arguments).start()
    try:
        wait_until(lambda: len(asked) >= 3)
        assert asked[2] - asked[1] > 0.2
        woken.clear()
        app.enqueue(Spec("a"))
        assert woken.wait(DEADLINE)
    finally:
        stopped.set()
