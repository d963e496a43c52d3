"""The promise Stopping, with real workers and real signals."""

import os
import signal
import socket

import pytest

from jobyard import JobCancelled, JobNotFound
from tests.support.processes import is_alive
from tests.support.waiting import DEADLINE, wait_until


def test_a_timeout_stops_a_def_task_however_it_hangs(fleet):
    ways = ("sleep", "spin", "subprocess", "deadlock")
    hung = [
        fleet.enqueue("work", {"do": do, "seconds": 600}, timeout=1, max_attempts=1) for do in ways
    ]
    after = fleet.enqueue("work", {"key": "after"})
    fleet.start(processes=2)
    for job in hung:
        assert [error.type for error in fleet.wait_for_state(job, "failed").errors] == ["Timeout"]
        assert not is_alive(fleet.wait_for_start(job)["pid"])
    assert not is_alive(*fleet.keys("child"))
    assert after.result(DEADLINE) == "after"


def test_a_timeout_stops_a_willing_job_without_touching_its_neighbour(fleet):
    neighbour = fleet.enqueue("awork", {"gate": "on"})
    late = [
        fleet.enqueue(task, {"do": do, "seconds": 600}, timeout=0.3, max_attempts=2, backoff=0)
        for task, do in (("awork", "await"), ("twork", "heed"))
    ]
    fleet.start()
    for job in late:
        assert [e.type for e in fleet.wait_for_state(job, "failed").errors] == ["Timeout"] * 2
    fleet.open_gate("on")
    neighbour.result(DEADLINE)
    assert len(fleet.events(job=neighbour)) == 1


def test_cancel_and_remove_stop_the_code_and_the_job_runs_until_they_have(fleet):
    stuck = fleet.enqueue("work", {"do": "deadlock"})
    waiting = fleet.enqueue("awork", {"do": "await", "seconds": 600})
    removed = fleet.enqueue("twork", {"do": "heed"})
    fleet.start()
    runner = fleet.wait_for_start(stuck)["pid"]
    fleet.wait_for_start(waiting), fleet.wait_for_start(removed)
    assert all([stuck.cancel(), waiting.cancel(), removed.remove()])

    for job in (stuck, waiting):
        with pytest.raises(JobCancelled):
            job.result(DEADLINE)
        assert job.info().attempts == 0
    assert not is_alive(runner)
    with pytest.raises((JobNotFound, JobCancelled)):
        removed.result(DEADLINE)
    wait_until(lambda: not fleet.app.store.queries.get([removed.id]))
    assert len(fleet.events()) == 3


def test_sigterm_lets_a_job_finish_and_keeps_its_lease_meanwhile(fleet):
    job = fleet.enqueue("work", {"do": "sleep", "seconds": 5})
    leaving = fleet.start(lease=1)
    runner = fleet.wait_for_start(job)["pid"]
    leaving.terminate()
    os.kill(runner, signal.SIGTERM)  # As a service manager does.
    wait_until(lambda: "stopping" in leaving.log.read_text())
    later = fleet.enqueue("awork")
    staying = fleet.start(lease=1)

    assert leaving.wait(DEADLINE) == 0
    assert (job.info().state, len(fleet.events(job=job))) == ("completed", 1)
    assert fleet.wait_for_start(later)["worker"] == staying.pid


@pytest.mark.parametrize("second_signal", [False, True])
def test_jobs_that_outlast_the_grace_are_handed_back(fleet, second_signal):
    jobs = [fleet.enqueue(task, {"gate": "closed"}) for task in ("work", "awork", "twork")]
    worker = fleet.start("--grace", "600" if second_signal else "0.5")
    runners = [fleet.wait_for_start(job)["pid"] for job in jobs]
    worker.terminate()
    if second_signal:
        wait_until(lambda: "stopping" in worker.log.read_text())
        worker.send_signal(signal.SIGINT)

    assert worker.wait(DEADLINE) == 0
    assert [(job.info().state, job.info().attempts) for job in jobs] == [("ready", 0)] * 3
    assert not any(map(is_alive, runners))
    assert fleet.app.workers() == []
    assert worker.log.read_text().count("the grace has run out") == 1


def test_an_endless_grace_still_stops_claiming(fleet):
    worker = fleet.start("--grace", "inf")
    fleet.wait_for_workers(1)
    worker.terminate()
    assert worker.wait(DEADLINE) == 0


@pytest.mark.stores("sqlite")  # It brings its own URL.
def test_an_idle_worker_leaves_without_waiting_for_an_outage_to_end(fleet):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"redis://127.0.0.1:{refusing.getsockname()[1]}"
        worker = fleet.start("--grace", "600", JOBYARD_STORE=url)
        wait_until(lambda: "out of reach" in worker.log.read_text())
        worker.terminate()
        assert worker.wait(DEADLINE) == 0
