"""Schedules that are added, replaced, paused and removed at run time."""

import pytest
from msgspec import structs

from jobyard import InvalidJob, Spec, pipeline
from jobyard.client.schedules import page
from jobyard.model.states import Verdict
from jobyard.model.times import micros, to_instant
from tests.support.driver import AWKWARD_KEYS, HOUR
from tests.support.schedules import YEARLY, fill_schedules
from tests.support.waiting import DEADLINE, wait_until


def info_of(app, name):
    return next(one for one in app.schedules() if one.name == name)


def test_adding_again_keeps_the_next_tick_unless_the_timing_changes(app):
    app.add_schedule("s", Spec("t", {"n": 1}), every=HOUR)
    first = info_of(app, "s")
    assert app.pause_schedule("s") == Verdict.OK
    app.add_schedule("s", Spec("u", {"n": 2}), every=HOUR)
    second = info_of(app, "s")
    assert (second.task, second.next_at, second.added, second.paused) == (
        "u",
        first.next_at,
        True,
        True,
    )
    app.add_schedule("s", Spec("u"), every=3 * HOUR)
    assert (info_of(app, "s").next_at - first.next_at).total_seconds() >= 2 * HOUR

    assert app.remove_schedule("s") == Verdict.OK
    acts = (app.remove_schedule, app.pause_schedule, app.resume_schedule)
    assert [act("s") for act in acts] == [Verdict.NOT_FOUND] * 3
    assert app.schedules() == []


def test_pages_give_each_schedule_once(app):
    for name in AWKWARD_KEYS:
        app.add_schedule(name, Spec("t"), cron="@daily")
    found, after = [], ""
    while after is not None:
        infos, after = page(app.store, after, 7)
        found += [one.name for one in infos]
    assert found == sorted(AWKWARD_KEYS)


def test_workers_fire_each_tick_once_while_schedules_are_edited(fleet, store_name):
    # No tick is dropped, so they must come slower than MongoDB under emulation can run them.
    app, count, every = fleet.app, *((3, 8) if store_name == "mongodb" else (10, 0.25))
    fleet.start(), fleet.start()
    fleet.wait_for_workers(2)
    names = [f"s{n}" for n in range(count)]

    def add(name, key):
        app.add_schedule(name, Spec("awork", {"key": key}), every=every, catch_up=10_000)

    flow = pipeline(Spec("awork"), Spec("awork", {"do": "fail"}))
    app.add_schedule("flow", flow, every=max(1, every))
    added_from, added_by = {}, {}
    for name in names:
        added_from[name] = app.store.queries.now()
        add(name, "old")
        added_by[name] = app.store.queries.now()
    wait_until(lambda: all(one.last_job for one in app.schedules()))
    for name in names:
        add(name, f"new {name}")
    wait_until(lambda: {f"new {name}" for name in names} <= set(fleet.keys()))
    for name in (*names, "flow"):
        app.pause_schedule(name)
    fleet.wait_until_drained()

    for name in names:
        jobs, info = list(app.jobs(schedule=name)), info_of(app, name)
        start = to_instant(info.next_at) - micros(every) * (len(jobs) + 1)
        assert added_from[name] <= start <= added_by[name]
        assert (info.last_job, info.last_state, info.skipped) == (jobs[0].id, "completed", 0)
        assert {job.schedule for job in jobs} == {name}
    app.remove([info_of(app, "flow").last_job])
    assert info_of(app, "flow").last_state == "failed"


def test_due_schedules_among_many_give_one_job_each_under_five_workers(fleet, backlog):
    app, due = fleet.app, backlog // 10
    fill_schedules(app.store, backlog, due)
    for _ in range(5):
        fleet.start("--queue", "other")
    for n in range(0, 200, 10):
        app.add_schedule(f"s{n}", Spec("t", {"n": 2}), cron=YEARLY)
    wait_until(lambda: app.store.metadata.due_schedules(1)[0] == [])
    assert sorted(job.schedule for job in app.jobs()) == sorted(f"s{10 * n}" for n in range(due))


@pytest.mark.stores("sqlite")
def test_a_zone_that_the_worker_lacks_stops_no_other_schedule(fleet):
    def move_to_mars(record, now):
        return structs.replace(
            record, next_at=1, definition=record.definition.replace("UTC", "Mars")
        )

    fleet.app.add_schedule("lost", Spec("awork"), cron=YEARLY)
    fleet.app.store.metadata.edit_schedule("lost", move_to_mars)
    fleet.app.add_schedule("other", Spec("awork", {"key": "other"}), every=0.1)
    worker = fleet.start()
    wait_until(lambda: fleet.keys()[:2] == ["other"] * 2)
    assert worker.log.read_text().count("upgrade tzdata") == 1


def test_a_tick_is_skipped_while_the_last_job_has_its_key(fleet):
    app = fleet.app
    app.add_schedule("s", Spec("awork", {"gate": "on"}, unique="s"), every=0.3)
    fleet.start()
    wait_until(lambda: fleet.events())
    before = info_of(app, "s").skipped
    wait_until(lambda: info_of(app, "s").skipped >= before + 2)
    app.pause_schedule("s")
    (job,) = app.jobs(schedule="s")
    assert info_of(app, "s").last_job == job.id
    fleet.open_gate("on")
    wait_until(lambda: info_of(app, "s").last_state == "completed")


@pytest.mark.stores("sqlite", "redis")
def test_the_last_job_is_true_at_every_moment_while_workers_skip_ticks(fleet):
    app = fleet.app
    app.add_schedule("s", Spec("t", queue="unserved", unique="s"), every=0.1, catch_up=3)
    fleet.start(), fleet.start()
    (job,) = wait_until(lambda: list(app.jobs(schedule="s")))
    seen = [info_of(app, "s")]
    wait_until(lambda: seen.append(info_of(app, "s")) or seen[-1].skipped > seen[0].skipped + 10)
    assert {(one.last_job, one.last_at) for one in seen} == {(job.id, seen[0].last_at)}


def test_a_name_is_declared_or_added_but_never_both(fleet):
    worker = fleet.start(SAMPLE_EVERY=str(HOUR))
    wait_until(fleet.app.schedules)
    for act in (
        lambda: fleet.app.add_schedule("tick", Spec("t"), every=1),
        lambda: fleet.app.remove_schedule("tick"),
    ):
        with pytest.raises(InvalidJob, match="declared in code"):
            act()
    worker.terminate()
    worker.wait(DEADLINE)

    fleet.app.add_schedule("tick", Spec("awork", {"key": "added"}), every=0.5)
    worker = fleet.start(SAMPLE_EVERY="0.1")
    wait_until(lambda: len(fleet.keys()) >= 2)
    assert set(fleet.keys()) == {"added"}
    assert worker.log.read_text().count("one of that name was added") == 1
