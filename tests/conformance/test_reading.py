"""Listings, stats, history, workers and wake-ups."""

import threading
from collections import Counter

from msgspec import structs

from jobyard import Spec, parallel
from jobyard.model import outcomes
from jobyard.model.failures import failure
from jobyard.model.records import Query, QueueStats
from jobyard.model.states import State
from jobyard.model.times import MINUTE, SECOND
from jobyard.stores.rules import listing
from tests.support.driver import HOUR, MOMENT, names, specs
from tests.support.waiting import DEADLINE, wait_until


def matches(job, states=(), since=0, until=2**63, **equal):
    return (
        (not states or job.state in states)
        and since <= job.created_at < until
        and all(getattr(job, name) == value for name, value in equal.items())
    )


def test_every_filter_pages_in_both_directions(yard):
    def spec(n):
        options = {"queue": "pq"[n % 2], "priority": n % 3, "delay": HOUR if n % 7 == 0 else None}
        group, label = "g" if n % 4 == 0 else None, "l" if n % 5 == 0 else None
        return Spec("tu"[n % 3 == 0], group=group, label=label, **options)

    ids = yard.add(*map(spec, range(12)))
    first = yard.store.queries.now()
    middle = wait_until(lambda: (now := yard.store.queries.now()) > first and now)
    (flow,) = yard.add(parallel(map(spec, range(12, 24))))
    yard.drain(queues=["q"])
    yard.claim(2, ["p"])
    yard.store.transitions.control("cancel", [ids[0], ids[8]])

    everything = yard.find(page_size=4)
    keys = [job.seq for job in everything]
    assert keys == sorted(set(keys), reverse=True) and len(keys) == 25
    created_at = everything[0].created_at
    singles = [{"queue": "p"}, {"task": "t"}, {"group": "g"}, {"label": "l"}, {"parent": flow}]
    singles += [{"since": middle}, {"until": middle}, {"since": created_at}, {"until": created_at}]
    several = {"states": [State.READY, State.COMPLETED, State.BLOCKED]}
    for filters in [
        *singles,
        *({"states": [state]} for state in State),
        *(several | single for single in singles[:6]),
        *({"queue": "q"} | single for single in singles[1:6]),
        {"queue": "none"},
        {"parent": "none"},
    ]:
        expected = [job for job in everything if matches(job, **filters)]
        assert yard.find(page_size=4, **filters) == expected, filters
        assert yard.find(page_size=6, oldest_first=True, **filters) == expected[::-1], filters


def test_a_cursor_outlives_its_job_and_newer_ones(yard):
    yard.add(*specs("abcde"))
    page = yard.store.queries.find(Query(), None, 2)
    assert names(page.jobs) == ["e", "d"]
    yard.add(Spec("f"))
    yard.remove("d", "c")

    assert names(yard.store.queries.find(Query(), page.cursor, 2).jobs) == ["b", "a"]


def test_stats_list_the_queues_that_have_jobs_or_settings(yard):
    assert yard.store.queries.stats("empty") == [QueueStats("empty")]
    yard.add(Spec("a", queue="z"), Spec("b", queue="later", delay=HOUR), Spec("c", queue="done"))
    yard.store.metadata.configure_queue("paused", paused=True)
    yard.drain(queues=["done"])

    done, later, paused, z = yard.store.queries.stats()
    assert done == QueueStats("done", completed=1)
    assert later == QueueStats("later", scheduled=1)
    assert paused == QueueStats("paused", paused=True)
    assert (z.name, z.ready, z.unfinished) == ("z", 1, 1)
    assert yard.store.queries.ready_queues() == ["z"]
    yard.claim(queues=["z"])
    assert yard.store.queries.ready_queues() == []


def test_the_age_is_that_of_the_oldest_ready_job_whatever_its_priority(yard):
    yard.add(Spec("old", priority=-5), Spec("grouped", queue="q", group="g"))
    due_at = yard["old"].due_at
    wait_until(lambda: yard.store.queries.now() > due_at + MOMENT * SECOND)
    yard.add(Spec("new", priority=5))

    for queue in ("default", "q"):
        before = yard.store.queries.now()
        age = yard.store.queries.stats(queue)[0].oldest_ready_age
        assert (before - due_at) / SECOND <= age <= (yard.store.queries.now() - due_at) / SECOND
    assert sorted(yard.store.queries.ready_queues()) == ["default", "q"]


def test_next_due_looks_only_at_the_queues_named(yard):
    yard.add(Spec("a", queue="one", delay=HOUR), Spec("b", queue="two", delay=MOMENT), Spec("c"))

    assert yard.store.queries.next_due(["default"]) is yard.store.queries.next_due([]) is None
    assert HOUR * SECOND / 2 < yard.store.queries.next_due(["one", "default"]) <= HOUR * SECOND
    wait_until(lambda: yard.store.queries.next_due(["one", "two"]) == 0)


def test_history_counts_every_ending_and_takes_none_back(connect):
    yard = connect(completed=0)
    start = yard.store.queries.now()
    yard.add(*specs("abc"), Spec("d", queue="other"))
    yard.claim()
    yard.complete("a", "b")
    yard.fail("c")
    yard.retry("c")
    yard.claim()
    yard.fail("c")
    yard.remove("c", "d")
    yard.sweep_until(lambda: not yard.find())

    history, totals = yard.store.queries.history(start - MINUTE), Counter()
    for endings in history:
        assert (
            endings.minute % MINUTE == 0
            and start - MINUTE < endings.minute <= yard.store.queries.now()
        )
        totals[endings.queue, endings.state] += endings.count
    assert history == sorted(history) == yard.store.queries.history(0)
    assert totals == {
        ("default", "completed"): 2,
        ("default", "failed"): 2,
        ("other", "cancelled"): 1,
    }
    assert yard.store.queries.history(yard.store.queries.now() + MINUTE) == []


def test_workers_are_listed_for_their_lifetime(store):
    before = store.queries.now()
    for worker in ("b", "a", "A", "left"):
        store.metadata.announce(worker, '"old"', 60 * MINUTE)
    store.metadata.announce("a", '"new"', 60 * MINUTE)
    store.metadata.announce("left", "{}", 0)
    store.metadata.announce("silent", "{}", int(MOMENT * SECOND))

    wait_until(lambda: len(store.metadata.workers()) == 3)
    store.transitions.sweep()
    workers = store.metadata.workers()
    assert [(one.id, one.info) for one in workers] == [
        ("A", '"old"'),
        ("a", '"new"'),
        ("b", '"old"'),
    ]
    assert all(before <= one.seen_at <= store.queries.now() for one in workers)


def test_a_watcher_hears_of_work_from_elsewhere(yard, connect, store_name):
    woken = threading.Event()
    stop = connect().store.notifier.watch(woken.set)
    try:

        def heard():  # The first jobs may come before the watcher listens.
            woken.clear()
            yard.add(Spec("a"))
            return woken.wait(DEADLINE / 60)

        if store_name != "mysql":  # It has no way to notify, so its workers poll.
            wait_until(heard)
            wait_until(heard)
    finally:
        stop()
    yard.add(Spec("b"))
    assert "b" in yard.claim()


def test_a_read_without_arguments_differs_in_nothing_else(yard):
    (flow,) = yard.add(parallel(Spec("member", {"text": "x" * 10_000})))
    queries, member = yard.store.queries, yard["member"]
    assert len(member.args) > 10_000
    lean = structs.replace(member, args="")
    assert queries.get([member.id], with_args=False) == [lean]
    assert queries.children(flow, 0, 10, with_args=False) == [lean]


def test_a_page_of_large_jobs_is_cut_short(yard):
    yard.add(*(Spec(f"t{n}", {"text": "x" * 950_000}) for n in range(20)))
    page = yard.store.queries.find(Query(), None, 100)
    assert len(page.jobs) < 20
    assert len(page.jobs + yard.store.queries.find(Query(), page.cursor, 100).jobs) == 20


def test_a_tasks_jobs_are_listed_in_any_state_behind_many_that_do_not_match(yard, monkeypatch):
    monkeypatch.setattr(listing, "_FIRST_LOOK", 4)
    failed, running = yard.add(Spec("t", group="g", group_limit=9), Spec("t"))
    jobs = {job.id: job for job in yard.ask(2).jobs}
    yard.settle(outcomes.failed(jobs[failed], failure("E", "")))
    later = yard.add(*[Spec("t", queue="other", group="g")] * 6, Spec("u", group="h"))[-2::-1]

    def ids(**filters):
        return [job.id for job in yard.find(2, **filters)]

    assert ids(task="t") == [*later, running, failed] == ids(task="t", oldest_first=True)[::-1]
    assert ids(group="g") == ids(group="g", task="t") == [*later, failed]
    assert ids(task="t", queue="default") == [running, failed]
    assert ids(group="g", states=[State.FAILED]) == [failed]
    assert ids(task="t", states=[State.RUNNING]) == [running]
