"""An operation makes as many round trips for 1,000 of anything as for 10."""

import contextlib
import os

import pytest

from jobyard import Spec, parallel, pipeline
from jobyard.client.demand import claimable
from jobyard.model import outcomes
from jobyard.model.job_records import OPERATION_KINDS, NewSignal, Operation
from jobyard.model.planning import plan, plan_returned
from jobyard.model.records import Query, Retention, ScheduleRecord
from jobyard.model.states import State
from jobyard.model.tasks import Tasks
from jobyard.stores import open_store
from jobyard.stores.metadata import Tick
from tests.support.driver import (
    BOOM,
    HOUR,
    LEASE,
    Driver,
    backing_off,
    new_token,
    receiving,
    sleeping,
    waiting_in,
)
from tests.support.round_trips import CountingProxy

pytestmark = [pytest.mark.stores("postgres", "mysql", "redis", "mongodb"), pytest.mark.timeout(600)]

# MongoDB may be running under emulation, where 1,000 takes too long for every run. This many still
# cross the 101 documents of a cursor's first batch.
MANY = {"mongodb": int(os.environ.get("MONGODB_ROUND_TRIPS_SIZE", "120"))}


class Counted(Driver):
    """`counted(name, function, ...)` calls the function, and notes its round trips."""

    def __init__(self, store, proxy):
        super().__init__(store)
        self._proxy, self.trips = proxy, {}

    def __call__(self, name, function, *args, **kwargs):
        before = self._proxy.requests
        answer = function(*args, **kwargs)
        self.trips[name] = self._proxy.requests - before
        return answer

    def claims(self, name, count, *args):
        jobs = self(name, self.ask, count, *args).jobs
        assert len(jobs) == count
        return jobs

    def completes(self, name, jobs):
        self(name, self.settle, *(outcomes.completed(job, str(job.seq)) for job in jobs))

    def controls(self, action, ids):
        assert all(self(action, self.store.transitions.control, action, ids))

    def prunes(self):
        self("prune", self.store.transitions.sweep)
        assert self.find(1) == []


def jobs(yard, n):
    transitions, queries = yard.store.transitions, yard.store.queries
    ids = yard("add", yard.add, *(Spec("t", {"n": i}) for i in range(n)))
    assert len(yard("get", queries.get, ids)) == len(yard("states", queries.states, ids)) == n
    assert len(yard("find", queries.find, Query(states=[State.READY]), None, n + 1).jobs) == n
    first = yard.claims("claim", n)
    yard("heartbeat", transitions.heartbeat, first, LEASE, {job.seq: "{}" for job in first})
    yard("back off", yard.settle, *map(backing_off, first))
    yard("wake", transitions.sweep)
    yard.controls("cancel", ids)
    yard.controls("retry", ids)
    yard.completes("complete", [job for _ in range(n // 5) for job in yard.ask(5).jobs])
    yard.prunes()


def unique_jobs_with_follow_ups(yard, n):
    specs = (Spec("t", unique=f"k{i}", on_failure=Spec("alarm", unique=f"a{i}")) for i in range(n))
    ids = yard("add", yard.add, *specs)
    yard("fail", yard.settle, *(outcomes.failed(job, BOOM) for job in yard.claims("claim", n)))
    yard.controls("retry", ids)
    yard.controls("remove", ids)


def pipelines(yard, n):
    ids = yard("add", yard.add, *[pipeline(Spec("a"), Spec("b"), Spec("c"))] * n)
    yard.completes("complete a step", yard.claims("claim", n))
    second = yard.claims("claim again", n)
    yard("fail a step", yard.settle, *(outcomes.failed(job, BOOM) for job in second))
    yard.controls("retry", ids)
    yard.controls("cancel", ids)
    yard.controls("remove", ids)


def members_of_one_flow(yard, n):
    yard.add(parallel([pipeline(Spec("a"), Spec("b"))] * n))
    first = yard.claims("claim", n)
    yard("fail", yard.settle, *(outcomes.failed(job, BOOM) for job in first))
    yard.controls("retry", [job.id for job in first])
    yard.controls("cancel", [job.id for job in first])


def nested_flows(yard, n):
    yard.add(*[pipeline(parallel(Spec("a")), Spec("b", group="g", group_limit=n))] * n)
    returning = [
        outcomes.delegated(job, plan_returned(Spec("child"), Tasks(), job.id))
        for job in yard.claims("claim", n)
    ]
    yard("return a spec", yard.settle, *returning)
    yard.completes("complete the child", yard.claims("claim the child", n))
    yard.completes("complete the last step", yard.claims("claim the last step", n))


def steps(yard, n):
    transitions = yard.store.transitions
    ids = yard.add(*[Spec("t")] * n)
    for id in ids:
        transitions.send(id, NewSignal("t", "1", "id"))
    jobs = yard.claims("claim", n)
    yard("record a step", transitions.record, [(job, Operation(0, "a", "{}")) for job in jobs])
    yard("take a signal", transitions.record, [(job, receiving(1)) for job in jobs])
    yard("suspend", yard.settle, *(waiting_in(job, receiving(2, delay=1)) for job in jobs))
    yard("time out", transitions.sweep)
    jobs = yard.claims("claim again", n)
    found = yard("read", yard.store.queries.records, [job.seq for job in jobs], OPERATION_KINDS)
    assert len(found) == 5 * n
    calls = ((job, plan_returned(Spec("child"), Tasks(), job.id)) for job in jobs)
    yard("call", yard.settle, *(waiting_in(job, sleeping(3, None), tree) for job, tree in calls))
    yard.completes("complete the child", yard.claims("claim the child", n))
    yard.controls("remove", ids)


def groups(yard, n):
    yard("add", yard.add, *(Spec("t", group=f"g{i % n}") for i in range(2 * n)))
    assert len(yard("list", yard.groups)) == n
    yard.completes("complete", yard.claims("claim", n))
    yard.claims("claim again", n)


def limited_groups(yard, n):
    yard.limit(group_rate=1, group_per=HOUR)
    yard.add(*(Spec("t", group=f"g{i % n}") for i in range(2 * n)))
    first = yard.claims("claim", n)
    yard.settle(*map(outcomes.handed_back, first[1::2]))
    yard("hold", yard.settle, *(outcomes.snoozed(job, HOUR, True) for job in first[::2]))
    yard.sweep()
    assert yard("throttle", yard.claim, n) == []
    yard(
        "list",
        yard.store.metadata.with_limits,
        "default",
        yard.store.queries.groups("default", None, n),
    )


def debounced_jobs(yard, n):
    edits = [Spec("t", unique=f"k{i}", debounce=0) for i in range(n)]
    yard("add", yard.add, *edits)
    yard("replace", yard.add, *edits)
    running = yard.claims("claim", n)
    yard("add successors", yard.add, *edits)
    yard("replace successors", yard.add, *edits)
    yard.completes("complete", running)
    yard.claims("claim again", n)


def one_wide_group(yard, n):
    yard("add", yard.add, *[Spec("t", group="g", group_limit=n)] * (n + 1))
    yard.completes("complete", yard.claims("claim", n))


def queues(yard, n):
    names, queries = [f"q{i}" for i in range(n)], yard.store.queries
    yard("add", yard.add, *(Spec("t", queue=name) for name in names))
    assert len(yard("ready queues", queries.ready_queues)) == len(yard("stats", queries.stats)) == n
    assert len(yard("find", queries.find, Query(states=[State.READY]), None, 5).jobs) == 5
    claimed = yard.claims("claim", n, names)
    yard("abandon", yard.store.transitions.abandon, new_token())
    yard.completes("complete", claimed)
    yard("idle claim", yard.ask, 5, names)


def limited_queues(yard, n):
    names = [f"q{i}" for i in range(n)]
    limits = {"concurrency": 1, "rate": 5, "per": HOUR, "capacity": 9}
    assert yard("declare", yard.store.metadata.declare, None, {}, dict.fromkeys(names, limits))
    yard("add", yard.add, *(Spec("t", queue=name, group=g) for name in names for g in "abb"))
    stats = yard("stats", yard.store.queries.stats)
    assert yard("demand", claimable, yard.store, stats) == dict.fromkeys(names, 1)
    claimed = yard.claims("claim", n, names)
    assert yard("claim at the limits", yard.claim, n, names) == []
    yard.completes("complete", claimed)


def schedules(yard, n):
    metadata, now = yard.store.metadata, yard.store.queries.now()
    first = [ScheduleRecord(f"s{i}", "{}", None, now) for i in range(n)]
    assert len(yard("store", metadata.advance_schedules, [Tick(None, one) for one in first])) == n
    ticks = [
        Tick(one, ScheduleRecord(one.name, "{}", now, now + 1), plan(Spec("t"), Tasks()))
        for one in yard("list", metadata.schedules)
    ]
    assert len(yard("fire", metadata.advance_schedules, ticks)) == n
    assert not yard("fire again", metadata.advance_schedules, ticks)


@pytest.mark.parametrize(
    "shape",
    [
        *(jobs, unique_jobs_with_follow_ups, pipelines, members_of_one_flow, nested_flows),
        *(groups, one_wide_group, queues, limited_queues, schedules, steps),
        *(limited_groups, debounced_jobs),
    ],
)
def test_round_trips_do_not_grow(shape, backend, store_name, namespace):
    def trips(size, name):
        url = proxy.url(backend.url_for(name))
        # PostgreSQL's wake-ups go apart from any operation, and at their own pace.
        url += "?wakeups=false" if store_name == "postgres" else ""
        with contextlib.closing(open_store(url, name, Retention(completed=0))) as store:
            store.queries.now()
            try:
                shape(yard := Counted(store, proxy), size)
            finally:
                backend.drop(name)
        return yard.trips

    with CountingProxy(backend.port, store_name) as proxy:
        if store_name == "redis":  # The first use of a script costs one more.
            trips(10, f"{namespace}_a")
        few = trips(10, f"{namespace}_b")
        assert all(few.values())
        assert trips(MANY.get(store_name, 1000), f"{namespace}_c") == few
