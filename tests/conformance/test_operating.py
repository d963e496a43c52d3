"""What `doctor` finds, what an autoscaler is told, and how a flow shows its progress."""

import re

import pytest
from msgspec import structs

from jobyard import Spec, parallel
from jobyard.client.demand import claimable
from jobyard.model.times import MINUTE
from tests.support.driver import HOUR, Driver, specs
from tests.support.waiting import wait_until


def test_claimable_jobs_are_those_that_a_claim_then_gets(app):
    yard = Driver(app.store)
    queues = ("free", "paused", "narrow", "rated")
    yard.add(*(Spec("t", queue=queue) for queue in queues for _ in range(5)))
    yard.add(Spec("t", queue="free", delay=HOUR))
    yard.add(*[Spec("t", queue="groups", group="one")] * 3)
    yard.add(*[Spec("t", queue="groups", group="wide", group_limit=4)] * 6)
    yard.add(*[Spec("t", queue="tenants", group="a", group_limit=None)] * 6)
    yard.limit("tenants", group_rate=4, group_per=HOUR), yard.claim(1, ["tenants"])
    app.queue("paused").pause()
    yard.limit("narrow", concurrency=3), yard.limit("rated", rate=4, per=HOUR)
    yard.claim(1, ["narrow"]), yard.claim(1, ["rated"])

    counts = claimable(app.store, app.store.queries.stats())
    assert counts == {"free": 5, "paused": 0, "narrow": 2, "rated": 3, "groups": 5, "tenants": 3}
    assert counts == {queue: len(yard.claim(100, [queue])) for queue in counts}
    yard.claim(1, ["tenants"])  # This throttles the job that has just become ready.
    assert not any(claimable(app.store, app.store.queries.stats()).values())


def test_a_flows_progress_is_that_of_its_members(app):
    yard = Driver(app.store)
    flow = app.enqueue(parallel(specs("abc"), max_failures=1))
    assert flow.info().progress == (0, 3)
    yard.claim(), yard.complete("a"), yard.fail("b")
    assert flow.info().progress == (1, 3, "1 failed or cancelled")


@pytest.mark.stores("sqlite", "redis")
def test_doctor_names_unknown_tasks_and_overdue_schedules(fleet):
    app = fleet.app
    app.add_schedule("late", Spec("work"), every=HOUR)
    app.store.metadata.edit_schedule(
        "late", lambda old, now: structs.replace(old, next_at=now - 10 * MINUTE)
    )
    assert re.search(
        r"schedule late: its tick was due 1\d[.\d]* min ago", fleet.cli("doctor").stdout
    )
    assert "(overdue)" in fleet.cli("schedules").stdout

    (
        fleet.enqueue("renamed"),
        fleet.enqueue("renamed", delay=HOUR),
        fleet.enqueue("work", delay=HOUR),
    )
    fleet.start()
    fleet.enqueue("work").result(60)
    app.pause_schedule("late")
    report = fleet.cli("doctor")
    (problem,) = [line for line in report.stdout.splitlines() if line.startswith("PROBLEM")]
    assert "task renamed: " in problem and report.returncode == 1


@pytest.mark.stores("sqlite")
def test_doctor_says_why_jobs_of_a_known_task_are_deferred(project):
    source = """
        from dataclasses import dataclass

        @dataclass
        class Address:
            city: str{}

        @app.task
        def ship(to: Address): ...
    """
    old = project.load(source.format(""))
    job = old.ship.enqueue(old.Address("Oslo"))
    project.write(source.format("; zip: str"))
    project.start()
    note = wait_until(lambda: job.info().note)
    assert "cannot read the argument 'to' of ship" in note and "zip" in note
    assert wait_until(lambda: note in project.fleet.cli("doctor").stdout)
