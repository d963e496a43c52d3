"""A transaction that stands still holds up only its own group, flow or limited queue."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobyard import Spec, parallel
from jobyard.model import outcomes
from jobyard.model.records import LeaseStatus
from tests.support.driver import LEASE, race, specs
from tests.support.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.stores("postgres", "mysql")


@pytest.fixture
def frozen(connect):
    """Within `frozen(work)`, a transaction has done that work, and has yet to commit."""

    @contextlib.contextmanager
    def holding(work):
        has_locked, may_end = threading.Event(), threading.Event()

        def transact(transaction):
            work(transaction)
            has_locked.set()
            while not may_end.wait(0.2):
                transaction.peek([0])  # The server would end a silent transaction.

        thread = threading.Thread(target=connect().store.admin.write, args=[transact])
        thread.start()
        try:
            assert has_locked.wait(DEADLINE)
            yield
        finally:
            may_end.set()
            thread.join()

    return holding


def test_a_locked_group_is_caught_up_with_afterwards_and_others_go_on(yard, frozen):
    yard.add(*specs("ab", group="locked"), *specs("cd", group="free"))
    assert yard.claim() == ["a", "c"]
    with frozen(lambda one: one.lock_groups({"default": ["locked"]})):
        yard.complete("a", "c")
        yard.add(Spec("e", group="locked"), Spec("f", group="new"))
        claim = yard.ask()
        assert [job.task for job in claim.jobs] == ["d", "f"]
        assert claim.retry_in
    assert yard.claim() == ["b"]
    assert yard.ask().retry_in is None
    yard.check_stats()


def test_outcomes_of_a_locked_flow_are_left_to_the_caller_and_others_are_settled(yard, frozen):
    locked, _ = yard.add(parallel(specs("a")), parallel(specs("b")))
    yard.add(Spec("c"))
    batch, busy = [outcomes.completed(job, "1") for job in yard.ask().jobs], []
    with frozen(lambda one: one.lock_by_id([locked])):
        assert yard.store.transitions.settle(batch, busy) == []
        assert yard.states("a", "b", "c") == "running completed completed"
    assert busy == batch[:1]
    yard.settle(*busy)
    assert yard.counts() == {"completed": 5}


def test_a_locked_limited_queue_holds_up_no_other_and_can_be_paused(yard, frozen):
    for queue in "ab":
        yard.limit(queue, concurrency=5)
        yard.add(*specs([f"{queue}1", f"{queue}2"], queue=queue))
    assert yard.claim(1, "a") == ["a1"]
    with frozen(lambda one: one.lock_queues(["a"])):
        assert yard.claim(9, "ab") == ["b1", "b2"]
        yard.store.metadata.configure_queue("a", paused=True)
    assert yard.claim(9, "ab") == []


def test_a_locked_row_holds_up_no_other_lease(yard, frozen):
    yard.add(*specs("ab"))
    jobs, before = yard.ask().jobs, yard["b"].lease_until
    with frozen(lambda one: one.lock_by_id([yard.ids["a"]])):
        assert yard.store.transitions.heartbeat(jobs, 2 * LEASE) == [LeaseStatus.HELD] * 2
    assert yard["b"].lease_until > before


def test_a_locked_row_with_progress_holds_up_no_other_lease(yard, frozen):
    yard.add(*specs("ab"))
    jobs, before = yard.ask().jobs, yard["b"].lease_until
    with ThreadPoolExecutor() as threads, frozen(lambda one: one.lock_by_id([yard.ids["a"]])):
        threads.submit(yard.store.transitions.heartbeat, jobs, 2 * LEASE, {jobs[0].seq: "{}"})
        wait_until(lambda: yard["b"].lease_until > before)
        assert yard["a"].progress is None
    assert yard["a"].progress == "{}"


def test_a_locked_job_holds_up_no_other_outcome_or_progress(yard, frozen):
    yard.add(*specs("ab"))
    jobs, transitions = yard.ask().jobs, yard.store.transitions
    batch, busy, unsent = [outcomes.completed(job, "1") for job in jobs], [], []
    with frozen(lambda one: one.lock_by_id([yard.ids["a"]])):
        transitions.heartbeat(jobs, LEASE, {job.seq: "{}" for job in jobs}, busy=unsent)
        assert (unsent, yard["a"].progress, yard["b"].progress) == (jobs[:1], None, "{}")
        assert transitions.settle(batch, busy) == []
        assert (busy, yard.states("a", "b")) == (batch[:1], "running completed")
    yard.settle(*busy)
    assert yard.counts() == {"completed": 2}


@pytest.mark.stores("postgres")
def test_a_worker_goes_on_beside_a_locked_job_and_a_locked_wide_flow(project, frozen):
    tasks = project.load("""
        @app.task
        async def member() -> None: ...

        @app.task(queue="other")
        async def report(gate: str) -> None:
            note("started")
            while not is_open(gate):
                current().progress(0, 1)
                await asyncio.sleep(0.05)
            current().progress(1, 1)
    """)
    (queue := tasks.app.queue("default")).pause()
    flow = tasks.app.enqueue(parallel([tasks.member.spec()] * 8000))
    locked, cancelled = tasks.report.enqueue("end"), tasks.report.enqueue("never")
    project.start()
    project.wait_for_notes("started", 2)
    with frozen(lambda one: one.lock_by_id([flow.id, locked.id])):
        queue.resume()
        wait_until(lambda: queue.stats().running > 2500)
        cancelled.cancel()
        project.fleet.wait_for_state(cancelled, "cancelled")
        project.open_gate("end")
        for _ in range(20):
            tasks.report.enqueue("end").result(DEADLINE)
    assert len(flow.result(DEADLINE)) == 8000
    assert project.fleet.wait_for_state(locked, "completed").progress.done == 1


def test_a_scope_that_a_frozen_transaction_has_just_created_holds_up_no_other(yard, frozen):
    yard.add(*specs("ab", group="free"), Spec("c", queue="limited"))
    yard.limit("limited", concurrency=5)
    with frozen(lambda one: one.lock_queues(["limited"])):
        assert yard.claim(9, ["limited", "default"]) == ["a"]
    assert yard.claim(9, ["limited", "default"]) == ["c"]


def test_a_locked_head_holds_up_no_other_group(yard, frozen):
    yard.add(*specs("ab", group="locked"), *specs("cd", group="free"))
    yard.claim()
    with frozen(lambda one: one.lock_by_id([yard.ids["b"]])):
        yard.complete("a", "c")
        assert yard.states("b", "d") == "blocked ready"
    assert yard.claim() == ["d", "b"]
    yard.check_stats()


@pytest.fixture
def before(yard, monkeypatch):
    """`before(name, work)` runs the work as a transaction next calls its method of that name."""

    def arrange(name, work):
        transaction = yard.store.admin.read(type)
        method = getattr(transaction, name)

        def after_the_work(*arguments):
            monkeypatch.undo()
            work()
            return method(*arguments)

        monkeypatch.setattr(transaction, name, after_the_work)

    return arrange


@pytest.mark.parametrize("action", ["cancel", "remove"])
def test_a_head_that_goes_as_it_gets_its_slot_stays_gone(yard, connect, before, action):
    yard.add(*specs("abc", group="g"))
    yard.claim()
    before("give_slots", lambda: connect().store.transitions.control(action, [yard.ids["b"]]))
    yard.complete("a")
    assert yard.states("b") == {"cancel": "cancelled", "remove": "gone"}[action]
    assert yard.states("a", "c") == "completed ready"
    yard.check_stats()


@pytest.mark.parametrize(("method", "size"), [("give_slots", 0), ("args", 5000)])
def test_a_job_that_is_removed_from_its_line_is_not_claimed(yard, connect, before, method, size):
    yard.add(*(Spec(name, {"x": "x" * size}, group="g", group_limit=5) for name in "abc"))
    before(method, lambda: connect().store.transitions.control("remove", [yard.ids["b"]]))
    assert yard.claim() == ["a", "c"]
    yard.check_stats()


def test_a_rate_is_spent_as_of_the_lock_of_its_queue(yard, connect, monkeypatch):
    yard.limit("rated", rate=2, per=60)
    yard.add(Spec("first", group="g"), *specs("abc", queue="rated"))
    transaction, times = yard.store.admin.read(type), []
    lock_queues = transaction.lock_queues

    def after_another_claim(own, queues):
        monkeypatch.undo()
        own.now()
        times.append(connect().ask(1, ["rated"]).now)
        return lock_queues(own, queues)

    monkeypatch.setattr(transaction, "lock_queues", after_another_claim)
    claim = yard.ask(9, ["default", "rated"])
    assert [job.task for job in claim.jobs] == ["first", "b"]
    assert claim.now > times[0]


def test_a_deadlock_reaches_no_caller(yard, connect):
    yard.add(*specs("ab"))
    both_hold_one = threading.Barrier(2)

    def cross(n):
        first, second = [yard.ids["a"], yard.ids["b"]][:: 1 if n else -1]
        tries = []

        def transact(transaction):
            tries.append(transaction.lock_by_id([first]))
            if len(tries) == 1:
                both_hold_one.wait(DEADLINE)
            transaction.lock_by_id([second])

        connect().store.admin.write(transact)
        return len(tries)

    assert sum(race(2, cross)) > 2
