"""A large store, and a round of small operations whose cost must not depend on its size."""

from jobyard import Spec, parallel
from jobyard.model import outcomes
from jobyard.model.ids import new_ids
from jobyard.model.planning import plan
from jobyard.model.records import NewJob, Query
from jobyard.model.states import State
from jobyard.model.tasks import Tasks
from tests.support.driver import HOUR, Driver, new_token, receiving
from tests.support.schedules import fill_schedules


def pile_up(store, count, params=None, **options):
    (model,) = plan(Spec("backlog", params, **options), Tasks())
    for start in range(0, count, 5000):
        ids = new_ids(min(5000, count - start))
        store.transitions.add([NewJob(id, model.args, model.template) for id in ids])


def work_off(store, slots=1000):
    yard = Driver(store)
    while jobs := yard.ask(slots).jobs:
        yard.settle(*(outcomes.completed(job, "null") for job in jobs))


def fill(store, ready):
    pile_up(store, ready, priority=-1)
    pile_up(store, ready // 10, delay=HOUR, label="backlog", expires=2 * HOUR)
    pile_up(store, ready // 10, group="backlog", priority=-1)
    fill_schedules(store, ready // 10, due=0)
    yard = Driver(store)
    yard.limit("tenants", group_rate=1000, group_per=HOUR)
    yard.add(*(Spec("backlog", queue="tenants", group=str(n)) for n in range(ready // 10)))


def small_operations(store):
    yard = Driver(store)
    yard.add(Spec("backlog", queue="tenants", group="last"))
    yard.add(Spec("plain", queue="other"), Spec("skipping", queue="other"))
    assert yard.claim(1, ["other"]) == ["plain"]
    assert yard.claim(1, ["other"], skip=["plain"]) == ["skipping"]
    store.transitions.heartbeat(list(yard.held.values()), HOUR)
    yard.complete("plain", "skipping")
    grouped = (Spec(name, group="g", group_limit=2, priority=1) for name in ("g1", "g2"))
    yard.add(Spec("keyed", unique="k", label="mine"), parallel(Spec("member")), *grouped)
    assert sorted(yard.claim(4)) == ["g1", "g2", "keyed", "member"]
    yard.complete("g1", "g2", "member")
    yard.fail("keyed")
    assert len(store.queries.find(Query(states=[State.FAILED]), None, 10).jobs) == 1
    assert len(store.queries.find(Query(label="mine"), None, 10).jobs) == 1
    store.queries.find(Query(states=[State.READY], queue="default"), None, 10)
    store.queries.find(Query(), None, 10)
    assert store.queries.find(Query(task="keyed"), None, 10).jobs
    assert store.queries.find(Query(group="g", queue="default"), None, 10).jobs
    assert not store.queries.find(Query(schedule="s7"), None, 10).jobs
    store.transitions.abandon(new_token())
    store.transitions.sweep(store.queries.now())
    yard.add(Spec("durable", queue="other")), yard.claim(1, ["other"])
    yard.send("durable", "1"), yard.send("durable", "2")
    assert yard.record("durable", receiving(0)).ending == "1"
    assert yard.records("durable", "signal") == ["2"]
    yard.fail("durable"), yard.remove("durable")
    assert yard.claim(1, ["tenants"]) == ["backlog"]
    yard.complete("backlog")
    store.metadata.due_schedules(10)
    store.metadata.edit_schedule("s7", lambda *_: None)
    store.queries.ready_queues()
    store.queries.stats("other")
    yard.remove("mine", "plain")
