"""Which rows MySQL's statements read and lock, on tables of any size and with any statistics."""

import contextlib
import random
from time import monotonic

import pytest

from jobyard import Spec, parallel
from jobyard.model.records import Query
from jobyard.model.states import Pool, State
from jobyard.stores.entries import Entry, EntryKind
from jobyard.stores.mysql.transaction import MysqlTransaction
from jobyard.stores.rules.database import Collision, MemberRange, ReadyRange
from tests.support import backlog
from tests.support.driver import HOUR, Driver

pytestmark = pytest.mark.stores("mysql")


@pytest.fixture
def begin(store):
    """`begin()` gives an open transaction, which raises `Locked` if it waits for another."""
    database = store.admin
    database.migrate()
    with contextlib.ExitStack() as stack:

        def begin():
            connection = database.connect(monotonic() + 5)
            stack.callback(connection.close)
            transaction = MysqlTransaction(connection, database.statements, database.location)
            transaction.begin()
            return transaction

        yield begin


def free_groups(transaction, names):
    return {head.group for head in transaction.lock_groups({"default": names})["default"]}


@pytest.mark.parametrize("count", [3, 300])
def test_a_locked_group_holds_up_no_other(store, begin, count):
    names = {f"g{n}" for n in range(count)}
    Driver(store).add(*(Spec("job", group=name) for name in 2 * [*names]))
    first, second, third = begin(), begin(), begin()

    assert free_groups(first, names - {"g1"}) == names - {"g1"}
    assert free_groups(second, names | {f"new {n}" for n in range(50)}) == {"g1"}
    third.lock([f"scope {n}" for n in range(50)])
    for transaction in (third, second):
        transaction.commit()

    fourth, fifth = begin(), begin()
    assert {name for _, name in fourth.take_unfilled_groups()} == names - {"g1"}
    fourth.flush()
    assert fifth.take_unfilled_groups() == []
    assert free_groups(fifth, names) == {"g1"}
    fifth.commit()


@pytest.mark.parametrize("count", [3, 300])
def test_deleting_entries_waits_for_no_neighbour(store, begin, count):
    kind, names = EntryKind.COUNTER, [f"c{n:03}" for n in range(count)]
    entries = {(kind, name, part): Entry("", None) for name in names for part in ("", "child")}
    store.admin.write(lambda transaction: transaction.put_entries(entries))
    holder, deleter = begin(), begin()
    holder.put_entries({(kind, name, ""): Entry("held", None) for name in (names[1], "d")})
    holder.flush()

    deleter.execute("delete_entries", kind=kind, names=[names[0], *names[2:]])
    deleter.commit()
    assert list(holder.entries(kind, None, "child")) == [names[1]]


def test_locking_a_flow_waits_for_no_neighbour(store, begin):
    ids = Driver(store).add(*(parallel(Spec("a"), Spec("b")) for _ in range(3)))
    holder, other = begin(), begin()
    holder.lock_by_id([ids[1]])
    holder.lock_members([MemberRange(ids[1], 0, 9)])

    flows = other.ancestors([ids[0], ids[2]])
    assert len(other.lock_by_seq(sorted(flow.seq for flow in flows.values()))) == 2
    assert len(other.lock_members([MemberRange(id, 0, 9) for id in flows])) == 4


def test_giving_a_slot_to_a_job_that_has_changed_is_a_collision(store, begin):
    yard = Driver(store)
    yard.add(Spec("first", group="g"), Spec("second", group="g"))
    transaction = begin()
    (head,) = transaction.lock_groups({"default": ["g"]})["default"]
    store.transitions.control("cancel", [yard.ids["second"]])

    transaction.give_slots([head.seq], head.state)
    with pytest.raises(Collision):
        transaction.commit()
    assert yard.counts() == {"ready": 1, "cancelled": 1}


def test_every_queue_and_priority_is_found_whatever_the_order_of_rows(backend, store, namespace):
    yard, chance, expected = Driver(store), random.Random(1), {}
    for size in (1, 1, 2, 3, 10, 30, 100, 300):
        pool = chance.choice(list(Pool))
        for _ in range(size):
            queue, priority = f"q{chance.randrange(size)}", chance.choice([-100, -1, 0, 100])
            group = chance.choice([None, f"g{len(expected)} {chance.random()}"])
            (id,) = yard.add(Spec("job", queue=queue, priority=priority, group=group), pool=pool)
            expected[id] = queue
        yard.add(Spec("later", queue="a", delay=HOUR))
        for _ in ("stale", "fresh"):
            assert store.queries.ready_queues() == sorted(set(expected.values()))
            for queue in (None, "q0", "q1"):
                page = store.queries.find(Query(states=[State.READY], queue=queue), None, 1000)
                wanted = {id for id in expected if queue in (None, expected[id])}
                assert {job.id for job in page.jobs} == wanted
            backend.execute(f"ANALYZE TABLE {namespace}_jobs")


def test_more_queues_than_the_servers_limit_on_recursion(store):
    names = [f"q{n}" for n in range(2500)]
    Driver(store).add(*(Spec("job", queue=name) for name in names))

    assert store.queries.ready_queues() == sorted(names)
    assert len(store.queries.find(Query(states=[State.READY]), None, 3000).jobs) == len(names)
    assert len(store.admin.read(lambda one: one.snapshot(names, 32)).ready) == len(names)


def test_choosing_between_queues_reads_no_backlog(backend, store, namespace):
    def rows_read():
        sql = "SHOW SESSION STATUS LIKE 'Handler_%'"
        rows = store.admin.read(lambda transaction: transaction.query(sql))
        return sum(int(n) for name, n in rows if "read" in name or "icp_attempts" in name)

    store.admin.migrate()
    backend.execute(f"ALTER TABLE {namespace}_jobs STATS_AUTO_RECALC = 0")
    sizes = {"a": 3000, "b": 31, "c": 32, "d": 33, "e": 3000}
    for queue, size in sizes.items():
        backlog.pile_up(store, size, queue=queue)
    backlog.pile_up(store, 3000, queue="f", group="wide", group_limit=100)
    Driver(store).add(*(Spec("job", queue="g", group=f"g{n}") for n in range(2000)))
    counts = {ReadyRange(queue, False, Pool.UNKNOWN): min(32, sizes[queue]) for queue in sizes}
    for _ in ("stale", "fresh"):
        before = rows_read()
        assert store.admin.read(lambda one: one.snapshot([*sizes, "none"], 32)).ready == counts
        assert store.queries.ready_queues() == [*sizes, "f", "g"]
        for state in (State.READY, State.BLOCKED):
            assert len(store.queries.find(Query(states=[state]), None, 5).jobs) == 5
        assert len(Driver(store).claim(5, ["f", "e"])) == 5
        assert rows_read() - before < 1500
        backend.execute(f"ANALYZE TABLE {namespace}_jobs")
