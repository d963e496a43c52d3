"""All that release 0.1 stored is there after the upgrade, and runs to its end."""

import contextlib
from collections import Counter
from functools import partial

import pytest

from jobyard import CounterError, JobFailed, JobNotFound, QueueFull, Spec, State
from tests.support.callers import connect
from tests.support.waiting import DEADLINE, wait_until
from tests.upgrade.releases import QUICK, SCHEDULES, SQL, Release, migrate
from tests.upgrade.snapshot import snapshot

ECHOES = """lapsed rescued deferred expiring holder paused rated declared lifted live behind p0 p7
    g0 g4 w0 w3 completed cancelled"""
RESULTS = {name: name for name in ECHOES.split()} | {
    "pipeline": "second",
    "parallel": ["done", None, "left"],
    "nested": "x+y",
    "parent": "returned",
    "cancelled-flow": "resumed",
    "retried-flow": "again",
    "completed-flow": "whole",
    "large": 300_000,
}


def states(app, names):
    return " ".join(app.job(name).info().state for name in names.split())


def has_ended(app, id):
    try:
        return app.job(id).info().state.final
    except JobNotFound:
        return True


def holder_of(app, key):
    return app.enqueue(Spec("length", {"text": ""}, unique=key)).id


def check_what_is_held(app):
    assert [holder_of(app, key) for key in ("held", "running", "parent")] == [
        *("holder", "live", "parent")
    ]
    assert holder_of(app, "freed") != "failed"
    for queue in ("paused", "declared"):
        with pytest.raises(QueueFull):
            app.enqueue(Spec("length", {"text": ""}, queue=queue))
    app.enqueue(Spec("length", {"text": ""}, queue="lifted"))
    assert app.counter("pages").ack("early") == 2
    with pytest.raises(CounterError, match="initialised with 3"):
        app.counter("pages").init(4)


def run_to_the_end(fleet, live_token):
    def unfinished():
        found = app.jobs(state=["scheduled", "blocked", "ready", "running"])
        return {job.id for job in found if job.queue != "ticks"}

    def run_all_but(held_back):
        while left := unfinished() - held_back:
            for id in left:
                wait_until(partial(has_ended, app, id), f"{id} to end")

    app = fleet.app
    Release(fleet).start_worker("-q", "*", lease=4, **SCHEDULES)
    held_back = {"scheduled", "backing-off", "behind", "paused", "rated", "live"}
    run_all_but(held_back)
    assert states(app, "scheduled backing-off") == "scheduled scheduled"
    assert states(app, "behind paused rated live") == "blocked ready ready running"

    app.store.transitions.abandon(live_token)
    app.queue("paused").resume()
    app.queue("rated").reset_limits()
    app.cancel(["scheduled", "backing-off"])
    assert all(app.retry(["cancelled", "cancelled-flow", "failed-flow"]).values())
    run_all_but(set())


def check_the_end(fleet, ran_before):
    app = fleet.app
    assert {name: app.job(name).result(DEADLINE) for name in RESULTS} == RESULTS
    assert states(app, "cancel-pending cancelling expired") == "cancelled cancelled failed"
    assert {app.job(f"page{n}").result(DEADLINE) for n in range(2)} == {0, 1}
    assert [app.job(name).info().rescues for name in ("rescued", "lapsed")] == [1, 1]
    with pytest.raises(JobFailed, match="no use"):
        app.job("failed-flow").result(DEADLINE)
    wait_until(lambda: "remove-pending" not in [job.id for job in app.jobs(queue="running")])

    keys = fleet.keys()
    assert max(Counter(keys).values()) == 1
    assert not {"never", "stopping", "cancel-pending", "remove-pending", "expired"} & set(keys)
    ran = keys[ran_before:]
    assert {"failed failed", "holder completed", "pipeline completed"} <= set(ran)
    for order in (["g0", "g1", "g2", "g3", "g4"], ["p100", "p7", "p0", "p-1", "p-100"]):
        assert [key for key in ran if key in order] == order
    for key, former in (("held", "holder"), ("running", "live"), ("parent", "parent")):
        assert app.enqueue(Spec("echo", unique=key, delay=3600)).id != former


def check_counts(app):
    listed = Counter((job.queue, job.state) for job in app.jobs() if job.queue != "ticks")
    stats = [one for one in app.store.queries.stats() if one.name != "ticks"]
    assert (
        +Counter({(s.name, state): getattr(s, state) for s in stats for state in State}) == listed
    )
    assert [
        group for queue in ("default", "grouped", "later") for group in app.queue(queue).groups()
    ] == []


def test_everything_is_kept_and_runs_to_the_end(old, fleet, url, namespace):
    written = old.call("writing.everything", **SCHEDULES)
    before, ran_before = written["snapshot"], len(fleet.keys())
    assert {job["state"] for job in before["jobs"]} == set(State)

    migrate(fleet)
    assert snapshot(url, namespace) == before

    app = fleet.app
    often, yearly = app.schedules()
    check_what_is_held(app)
    run_to_the_end(fleet, written["live_token"])
    check_the_end(fleet, ran_before)
    check_counts(app)
    wait_until(lambda: app.schedules()[0].last_at > often.last_at, "a tick")
    assert app.schedules()[1] == yearly


@pytest.mark.stores(*QUICK)
def test_the_first_use_upgrades_one_namespace(old, url, namespace, other_namespace, look):
    before = old.call("writing.a_little")
    theirs = old.call("writing.a_little", SAMPLE_NAMESPACE=other_namespace)
    untouched = look(other_namespace)

    assert snapshot(url, namespace) == before
    assert look(other_namespace) == untouched
    assert old.call("snapshot.snapshot", url, other_namespace) == theirs


@pytest.mark.stores(*SQL)
def test_the_first_use_may_be_within_a_transaction(old, fleet, url, namespace):
    before = old.call("writing.a_little")
    with contextlib.closing(connect(url)) as connection:
        job = fleet.app.enqueue(Spec("echo", queue="new"), connection=connection)
        connection.commit()

    assert fleet.app.store.admin.version() == 2
    assert job.info().state == "ready"
    assert snapshot(url, namespace)["jobs"][1:] == before["jobs"]
