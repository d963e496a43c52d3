"""Countdowns, and the stored cursors of schedules."""

import pytest
from msgspec import structs

from jobyard import Spec, pipeline
from jobyard.model.errors import CounterError
from jobyard.model.planning import plan
from jobyard.model.records import ScheduleRecord
from jobyard.model.tasks import Tasks
from jobyard.model.times import DAY
from jobyard.stores.metadata import Tick
from tests.support.driver import AWKWARD_KEYS, race, specs


def test_repeating_a_counters_call_gives_the_first_answer(store):
    store.metadata.init_counter("c", 3)
    assert [store.metadata.ack_counter("c", child) for child in "aab"] == [2, 2, 1]
    store.metadata.init_counter("c", 3)
    assert [store.metadata.ack_counter("c", child) for child in "zzab"] == [0, 0, 2, 1]


def test_a_counter_refuses_what_cannot_be_right(store):
    with pytest.raises(CounterError, match=r"init\(\) before"):
        store.metadata.ack_counter("c", "a")
    store.metadata.init_counter("c", 1)
    with pytest.raises(CounterError, match="already initialised with 1"):
        store.metadata.init_counter("c", 2)
    assert store.metadata.ack_counter("c", "a") == 0
    store.metadata.init_counter("none", 0)
    for key in ("c", "none"):
        with pytest.raises(CounterError, match="reached 0"):
            store.metadata.ack_counter(key, "b")


def test_counter_keys_and_children_are_compared_byte_by_byte(store):
    count = len(AWKWARD_KEYS)
    keys = [AWKWARD_KEYS[-1], "a", "A", "a ", "a:b"]
    for n, key in enumerate(keys):
        store.metadata.init_counter(key, count + n)

    assert [store.metadata.ack_counter(keys[0], child) for child in AWKWARD_KEYS] == [
        *range(count)
    ][::-1]
    assert store.metadata.ack_counter("a", "b:c") == count
    assert store.metadata.ack_counter("a:b", "c") == count + 3


def test_racing_children_each_get_another_number(store):
    store.metadata.init_counter("c", 6)
    answers = race(12, lambda n: store.metadata.ack_counter("c", str(n % 6)))
    assert answers[:6] == answers[6:]
    assert sorted(answers[:6]) == list(range(6))


def test_a_counter_is_kept_from_its_last_use(yard, connect):
    hasty = connect(failed=1).store
    yard.store.metadata.init_counter("kept", 2)
    yard.store.metadata.init_counter("brief", 2)
    hasty.metadata.ack_counter("brief", "a")

    def made_anew():
        try:
            yard.store.metadata.init_counter("brief", 9)
        except CounterError:
            return False
        return True

    yard.sweep_until(made_anew)
    assert yard.store.metadata.ack_counter("brief", "a") == 8
    assert yard.store.metadata.ack_counter("kept", "a") == 1


def test_a_schedule_advances_only_from_where_it_stands(yard):
    store, now = yard.store, yard.store.queries.now()
    first = ScheduleRecord("tick", '{"é": 1}', None, now)
    second = structs.replace(first, last_at=now, next_at=now + DAY)
    jobs = plan(pipeline(specs("ab", group="g")), Tasks())
    yard.limit(capacity=1)

    assert not store.metadata.advance_schedules([Tick(first, second, jobs)])
    assert store.metadata.advance_schedules([Tick(None, first, [])])
    assert not store.metadata.advance_schedules([Tick(None, second, jobs)])
    assert not store.metadata.advance_schedules(
        [Tick(structs.replace(first, definition="{}"), second, jobs)]
    )
    assert (store.metadata.schedules(), yard.find()) == ([first], [])
    assert store.metadata.advance_schedules([Tick(first, second, jobs)])
    assert not store.metadata.advance_schedules([Tick(first, second, plan(Spec("again"), Tasks()))])
    assert store.metadata.schedules() == [second]
    assert yard.drain() == [["a"], ["b"]]


def test_a_tick_stores_its_other_record_if_its_job_is_not_added(yard):
    metadata, now = yard.store.metadata, yard.store.queries.now()

    def tick(name):
        jobs = plan(Spec("t", unique="key"), Tasks())
        fired = ScheduleRecord(name, "{}", now, now + DAY, last_job=jobs[0].id)
        return Tick(None, fired, jobs, ScheduleRecord(name, "{}", None, now + DAY, skipped=1))

    first, beside, later = map(tick, "abc")
    assert metadata.advance_schedules([first, beside]) == {"a", "b"}
    assert metadata.advance_schedules([later]) == {"c"}
    assert metadata.schedules() == [first.after, beside.if_not_added, later.if_not_added]
    assert yard.claim() == ["t"]


def test_schedules_are_listed_by_name_and_outlive_a_short_retention(connect):
    yard = connect(failed=0)
    records = [
        ScheduleRecord(name, "{}", None, yard.store.queries.now()) for name in ("b", "a ", "a", "B")
    ]
    for record in records:
        assert yard.store.metadata.advance_schedules([Tick(None, record, [])])

    yard.sweep()
    assert yard.store.metadata.schedules() == records[::-1]


def test_racing_workers_fire_each_tick_once(yard):
    def fire(before, after):
        jobs = plan(Spec("t"), Tasks()) + plan(Spec("alone", unique="key"), Tasks())
        return len(yard.store.metadata.advance_schedules([Tick(before, after, jobs)]))

    ticks = [
        None,
        *(ScheduleRecord("tick", "{}", None, yard.store.queries.now() + n) for n in (0, DAY)),
    ]
    assert sum(race(5, lambda _: fire(ticks[0], ticks[1]))) == 1
    assert sum(race(5, lambda _: fire(ticks[1], ticks[2]))) == 1
    assert yard.claim() == ["t", "alone", "t"]
