"""Copying a namespace. Each store is copied to SQLite, and that to the store again."""

import contextlib

import pytest
from msgspec import structs

from jobyard import App, ConfigurationError, Spec, parallel, pipeline
from jobyard.client import copying
from jobyard.client.copying import Copy
from jobyard.client.diagnosis import examine_work
from jobyard.model import outcomes
from jobyard.model.job_records import RecordKind
from tests.support.backlog import work_off
from tests.support.driver import HOUR, Driver, receiving, specs


@pytest.fixture
def middle(tmp_path):
    with contextlib.closing(App(f"sqlite:///{tmp_path}/middle.db")) as app:
        yield app


@pytest.fixture
def last(backend, namespace):
    name = f"{namespace}_b"
    with contextlib.closing(App(backend.url_for(name), namespace=name)) as app:
        yield app
    backend.drop(name)


def fill(app):
    yard = Driver(app.store)
    yard.add(*specs(["done", "failed", "waiting", "caller"]), Spec("holder", unique="k"))
    yard.add(pipeline(Spec("first"), parallel(Spec("second"))).using(on_finish=Spec("follow-up")))
    yard.add(*specs(["g1", "g2"], group="g"), Spec("held", group="h"))
    yard.claim()
    yard.add(Spec("successor", unique="k", debounce=0))
    yard.complete("done", "first")
    yard.fail("failed")
    yard.send("waiting", "1", topic="early")
    yard.record("waiting", 0)
    yard.wait_in("waiting", receiving(1))
    yard.call("caller", 0, Spec("child"))
    yard.settle(outcomes.snoozed(yard.held["held"], HOUR, holds_group=True))
    yard.settle(*(outcomes.handed_back(yard.held[name]) for name in ("holder", "g1")))
    yard.add(Spec("later", {"text": "é" * 70_000}, delay=HOUR, label="l", queue="paused"))
    app.queue("paused").pause()
    app.queue("default").set_limits(capacity=100, group_rate=50)
    app.queue("empty").group("acme").set_limits(rate=3)
    app.counter("c").init(2), app.counter("c").ack("child")
    app.add_schedule("report", Spec("report"), every=HOUR)
    return yard


def contents(app):
    def of(job):
        records = app.store.queries.records([job.seq], list(RecordKind))
        own = {"seq": 0, "has_successor": False, "follow_ups": bool(job.follow_ups)}
        own |= {"wake_at": None} if job.is_successor else {}
        return structs.asdict(job) | own, sorted(structs.astuple(one)[1:] for one in records)

    groups = [app.queue(q).group(g).stats() for q, g in (("empty", "acme"), ("default", "h"))]
    return {job.id: of(job) for job in Driver(app.store).find()}, groups, app.schedules()


def test_everything_arrives_and_runs_on(app, middle, last):
    ids = fill(app).ids
    Copy(app.store, middle.store).run()
    Copy(middle.store, last.store).run()
    assert contents(app) == contents(middle) == contents(last)
    assert Driver(app.store).claim() == []
    assert [queue.name for queue in last.queues() if queue.is_paused()] == ["paused"]
    assert (last.counter("c").ack("child"), last.counter("c").ack("other")) == (1, 0)
    assert last.store.metadata.due_schedules(1)[1] is not None

    yard = Driver(last.store)
    yard.ids = ids
    yard.sweep()
    yard.send("waiting", "2")
    ran = sorted(name for claim in yard.drain() for name in claim)
    assert ran == [
        "caller",
        "child",
        "follow-up",
        "g1",
        "g2",
        "holder",
        "second",
        "successor",
        "waiting",
    ]
    yard.check_stats()


def test_it_goes_on_after_a_kill_and_then_fetches_only_late_arrivals(app, middle):
    def kill(*_):
        raise KeyboardInterrupt

    middle.enqueue_many(Spec(f"t{n}") for n in range(40))
    with pytest.raises(KeyboardInterrupt):
        Copy(middle.store, app.store).run(kill)
    yard = Driver(app.store)
    assert yard.claim() == []
    assert [one.fix for one in examine_work(app.store) if one.fix] == ["run jobyard copy again"]
    Copy(middle.store, app.store).run()
    assert yard.drain() == [[f"t{n}" for n in range(40)]]
    app.remove(app.jobs())

    yard.add(Spec("own", group="g", unique="k"), Spec("x", id="taken", delay=HOUR))
    middle.counter("pages").init(1)
    late = [Spec("late", group="g"), Spec("twin", unique="k"), pipeline(*specs("ab"))]
    late += [Spec("y", id="taken"), parallel(specs("cd"), max_failures=1)]
    signalled, twin, _, taken, changed = middle.enqueue_many(late)
    signalled.send("topic", 1, id="hook"), signalled.send("topic", 3)
    changed.children()[0].cancel()
    for count in (4, 0):
        (again := Copy(middle.store, app.store)).run()
        assert (again.copied, set(again.left)) == (count, {twin.id, taken.id, changed.id})
    app.job(signalled.id).send("topic", 2, id="hook")
    assert [signal.value for signal in app.job(signalled.id).signals()] == [1, 3]
    assert app.counter("pages").ack("child") == 0
    assert [sorted(claim) for claim in yard.drain()] == [["a", "own"], ["b", "late"]]
    Copy(middle.store, app.store).run()
    assert yard.drain() == [["twin"]]


def test_it_ends_while_jobs_keep_arriving(app, middle, monkeypatch):
    monkeypatch.setattr(copying, "MAX_BATCH", 2)
    app.enqueue_many(specs("abc"))
    first = Copy(app.store, middle.store)
    first.run(lambda done, total: done == total and app.enqueue(Spec("late")))
    assert (first.copied, first.too_late) == (3, 1)
    Copy(app.store, middle.store).run()
    assert Driver(middle.store).drain() == [["a", "b", "c", "late"]]


@pytest.mark.stores("sqlite")
def test_it_refuses_a_source_at_work_and_a_target_in_use(fleet, middle):
    def copy():
        where = ["--from", fleet.app.settings.url, "--to", middle.settings.url]
        return fleet.cli("copy", *where, "--to-namespace", "jobyard")

    yard = Driver(fleet.app.store)
    yard.add(Spec("t")), yard.claim()
    assert "running jobs (1)" in copy().stderr
    yard.complete("t")
    own = middle.enqueue(Spec("own"))
    with pytest.raises(ConfigurationError, match="jobs of its own"):
        Copy(fleet.app.store, middle.store).run()
    assert not fleet.app.queue("default").is_paused()
    own.remove()
    assert "Copied 1 job " in copy().stdout


@pytest.fixture
def other(tmp_path):
    with contextlib.closing(App(f"sqlite:///{tmp_path}/other.db")) as app:
        yield app


def test_a_source_that_was_resumed_adds_nothing_to_its_earlier_copy(middle, other):
    middle.enqueue(Spec("a"))
    Copy(middle.store, other.store).run()
    assert not any(one.fix for one in examine_work(middle.store))
    middle.queue("default").resume(), middle.queue("default").pause()
    with pytest.raises(ConfigurationError, match="before its queues were resumed"):
        Copy(middle.store, other.store).run()
    with contextlib.closing(App("memory://")) as fresh:
        Copy(middle.store, fresh.store).run()
        assert fresh.queue("default").is_paused()


def test_the_source_runs_nothing_from_a_queue_that_was_empty(middle, other, monkeypatch):
    monkeypatch.setattr(copying, "MAX_BATCH", 1)
    middle.enqueue_many(specs("ab"))
    middle.add_schedule("report", Spec("report", queue="reports"), every=HOUR)
    Copy(middle.store, other.store).run(
        lambda done, _: done == 1 and middle.enqueue(Spec("c", queue="new"))
    )
    assert [queue.is_paused() for queue in middle.queues()] == [True] * 3
    assert [(one.name, one.is_paused()) for one in other.queues()] == [
        ("default", False),
        ("new", False),
    ]


def test_the_slower_of_two_copies_leaves_a_working_target_alone(middle, other, monkeypatch):
    def overtake(*_):
        monkeypatch.undo()
        Copy(middle.store, other.store).run()
        other.counter("c").ack("first")
        return set()

    middle.enqueue(Spec("a")), middle.counter("c").init(2)
    monkeypatch.setattr(copying.Source, "queues", overtake)
    with pytest.raises(ConfigurationError, match="ended first"):
        Copy(middle.store, other.store).run()
    assert other.counter("c").ack("second") == 0


def test_a_flow_that_is_partly_pruned_is_copied_once(middle, other):
    middle.configure(keep_completed=0)
    middle.enqueue(parallel([Spec("member")] * 6500))
    work_off(middle.store)
    middle.store.transitions.sweep()
    left = middle.queue("default").stats().completed
    assert 2001 < left < 6500
    Copy(middle.store, other.store).run()
    assert other.queue("default").stats().completed == left
