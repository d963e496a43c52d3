"""Debounced jobs, and the successors of jobs that have a unique key."""

from msgspec import json, structs

from jobyard import Spec, pipeline
from jobyard.model import outcomes
from jobyard.model.planning import plan
from jobyard.model.states import Verdict
from jobyard.model.tasks import Tasks
from jobyard.model.times import SECOND
from tests.support.driver import HOUR, backing_off, race
from tests.support.waiting import wait_until


def edit(yard, name, debounce=0, **options):
    (id,) = yard.add(Spec(name, {"text": name}, unique="doc", debounce=debounce, **options))
    yard.ids[name] = str(id)
    return id


def test_a_replaced_job_stays_with_the_schedule_that_added_it(yard):
    def call(task, schedule):
        (job,) = plan(Spec(task, unique="doc", debounce=0), Tasks())
        job.template = structs.replace(job.template, schedule=schedule)
        return job

    for batch in ([call("a", "first"), call("b", "second")], [call("c", None)]):
        yard.store.transitions.add(batch)
        assert [(job.task, job.schedule) for job in yard.find()] == [
            (batch[-1].template.task, "first")
        ]


def test_calls_replace_a_job_until_it_starts_and_then_its_successor(yard):
    assert len({edit(yard, f"edit-{n}") for n in range(1, 21)}) == 1
    assert yard.claim() == ["edit-20"]
    assert json.decode(yard.held["edit-20"].args) == {"text": "edit-20"}

    assert edit(yard, "edit-21") == edit(yard, "edit-22") != yard.ids["edit-20"]
    assert yard.claim() == []
    yard.complete("edit-20")
    assert yard.drain() == [["edit-22"]]
    assert yard.counts() == {"completed": 2}


def test_calls_in_one_batch_collapse(yard):
    batch = [Spec(name, unique="doc", debounce=0) for name in "abc"]
    assert len(set(yard.add(*batch))) == 1
    assert yard.claim() == ["c"]
    assert len(set(yard.add(*batch[::-1]))) == 1
    yard.complete("c")
    assert yard.drain() == [["a"]]


def test_each_call_puts_the_job_off_but_not_past_max_wait(yard):
    edit(yard, "a", HOUR, max_wait=3 * HOUR)
    first = yard["a"]
    assert first.due_at == first.created_at + HOUR * SECOND
    edit(yard, "b", 2 * HOUR, max_wait=3 * HOUR)
    assert first.due_at + HOUR * SECOND < yard["b"].due_at < first.due_at + 2 * HOUR * SECOND
    edit(yard, "c", 4 * HOUR, max_wait=3 * HOUR)
    assert yard["c"].due_at == first.created_at + 3 * HOUR * SECOND
    edit(yard, "d", HOUR, max_wait=0)
    assert yard.claim() == ["d"]


def test_a_successor_waits_through_every_setback_of_the_holder(yard, prompt_rescues):
    edit(yard, "a")
    yard.claim()
    edit(yard, "b")
    for setback in (
        lambda job: yard.lose_worker_of(job.task),
        lambda job: yard.settle(backing_off(job)),
        lambda job: yard.settle(outcomes.handed_back(job)),
    ):
        setback(yard.held["a"])
        assert yard.claim_when_due() == ["a"]
    yard.fail("a")
    assert yard.retry("a") == [Verdict.CONFLICT]
    assert yard.drain() == [["b"]]


def test_a_successor_keeps_its_debounce(yard):
    edit(yard, "a")
    yard.claim()
    edit(yard, "b", HOUR)
    yard.complete("a")
    assert yard.states("b") == "scheduled"
    assert yard.store.transitions.control("run_now", [yard.ids["b"]]) == [Verdict.OK]
    assert yard.claim() == ["b"]


def test_a_cancelled_successor_leaves_the_key_with_the_holder(yard):
    holder = edit(yard, "a")
    yard.claim()
    edit(yard, "b")
    yard.cancel("b")
    assert yard.add(Spec("plain", unique="doc")) == [holder]
    assert yard.retry("b") == [Verdict.CONFLICT]
    yard.complete("a")
    assert yard.retry("b") == [Verdict.OK]
    assert yard.add(Spec("plain", unique="doc")) == [yard.ids["b"]]
    assert yard.drain() == [["b"]]


def test_a_replacement_may_change_queue_and_group(yard):
    edit(yard, "a", group="g")
    yard.add(Spec("next", group="g"))
    edit(yard, "b", group="h", queue="other")
    assert (yard.claim(), yard.claim(queues=["other"])) == (["next"], ["b"])
    yard.check_stats()


def test_a_job_that_is_being_stopped_swallows_no_new_one(yard):
    for stop, new in ((yard.cancel, Spec("new")), (yard.remove, pipeline(Spec("new")))):
        (old,) = yard.add(Spec("old", unique="key"))
        yard.claim()
        stop("old")
        first, second = yard.add(new.using(unique="key"), Spec("twin", unique="key"))
        assert old != first == second
        assert yard.claim() == []
        yard.confirm_stopped("old")
        assert yard.drain() == [["new"]]
    yard.check_stats()


def test_the_last_arguments_run_whatever_races_the_calls(yard):
    runs, ended = [], []

    def edit_or_work(n):
        if n == 0:
            for number in range(30):
                yard.add(Spec("t", {"n": number}, unique="doc", debounce=0))
            return ended.append(True)
        while not ended:
            for job in yard.ask(1, prefetch=5).jobs:
                runs.append(json.decode(job.args)["n"])
                assert yard.counts()["running"] == 1
                yard.settle(outcomes.completed(job, "null"))

    yard.store.admin.migrate()
    race(3, edit_or_work)
    while runs[-1:] != [29]:
        yard.claim_when_due()
        runs.append(json.decode(yard.held["t"].args)["n"])
        yard.complete("t")
    assert runs == sorted(set(runs))
    assert yard.counts() == {"completed": len(runs)}


def test_a_claim_gets_one_call_whole_whatever_replaces_it_in_a_groups_line(yard, store_name):
    group, ended = {"group": "g", "group_limit": None}, []

    def edit_or_work(n):
        if n == 0:
            for call in map(str, range(10 if store_name == "mongodb" else 150)):
                edits = (Spec(call, {"call": call}, unique=key, debounce=0) for key in "abc")
                yard.add(
                    Spec("plain", {"call": "plain"}, **group), *(e.using(**group) for e in edits)
                )
            return ended.append(True)
        while not ended:
            jobs = yard.ask().jobs
            assert [job.task for job in jobs] == [json.decode(job.args)["call"] for job in jobs]
            yard.settle(*(outcomes.completed(job, "null") for job in jobs))

    yard.store.admin.migrate()
    race(3, edit_or_work)


def test_a_successor_follows_the_rerun_of_a_job_whose_worker_died(fleet):
    def call(**params):
        return fleet.enqueue("work", params, unique="doc", debounce=0)

    first = call(key="first", gate="on")
    # On MongoDB each renewal rolls back a call that is under way, so they must leave it time.
    workers = {worker.pid: worker for worker in (fleet.start(lease=4), fleet.start(lease=4))}
    started = fleet.wait_for_start(first)
    assert [call(key=key).created for key in ("second", "third")] == [True, False]
    workers[started["worker"]].kill()
    fleet.wait_for_start(first, 2)
    fleet.open_gate("on")
    wait_until(lambda: "third" in fleet.keys("end"))
    assert fleet.keys() == ["first", "first", "third"]
    assert fleet.events("end", first)[-1]["at"] <= fleet.events()[-1]["at"]
