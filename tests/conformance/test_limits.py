"""A queue's concurrency, rate and capacity."""

import pytest

from jobyard import Limits, QueueFull, Spec, pipeline
from jobyard.model import outcomes
from jobyard.model.planning import plan
from jobyard.model.tasks import Tasks
from jobyard.model.times import SECOND
from tests.support.driver import HOUR, backing_off, names, race, specs
from tests.support.waiting import wait_until


def test_overrides_lie_over_declared_limits(store):
    def after(**changes):
        if "declared" in changes:
            assert store.metadata.declare(None, {}, {"q": changes["declared"]})
        else:
            store.metadata.configure_queue("q", **changes)
        return store.queries.stats("q")[0].limits

    assert after(declared={"rate": 10, "per": 0.5}) == Limits(rate=10, per=0.5)
    assert after(overrides={"capacity": 5}, paused=True) == Limits(rate=10, per=0.5, capacity=5)
    assert after(overrides={"rate": None}) == Limits(per=0.5, capacity=5)
    assert after(declared={"rate": 20, "concurrency": 2}) == Limits(concurrency=2, capacity=5)
    assert after(reset=True) == Limits(rate=20, concurrency=2)
    assert after(declared={}) == Limits()
    assert store.queries.stats("q")[0].paused


def test_concurrency_counts_running_jobs(yard):
    yard.limit(concurrency=2)
    yard.add(*specs("abcdefg"), Spec("free", queue="other"))

    assert yard.claim(1, prefetch=9) == ["a"]
    assert yard.claim(queues=["default", "other"]) == ["b", "free"]
    yard.settle(backing_off(yard.held["a"], HOUR * SECOND))
    assert yard.claim() == ["c"]
    yard.limit(concurrency=1)
    yard.complete("b")
    assert yard.claim() == []
    yard.limit(concurrency=None)
    assert yard.claim(1, prefetch=9) == list("defg")


def test_a_limited_queue_keeps_strict_order(yard):
    yard.limit(concurrency=9)
    yard.add(*specs("abc"))
    assert yard.claim(skip=["b"]) == ["a"]
    assert yard.claim() == ["b", "c"]


def test_a_spent_rate_says_when_to_ask_again(yard):
    yard.limit(rate=3, per=HOUR)
    yard.add(*specs("abcde"))
    assert yard.claim(1, prefetch=9) == ["a"]
    yard.complete("a")
    assert yard.claim() == ["b", "c"]

    yard.store.metadata.declare(None, {}, {"default": {"capacity": 99}})
    yard.store.metadata.configure_queue("default", paused=False)
    claim = yard.ask()
    assert claim.jobs == []
    assert HOUR * SECOND * 0.9 < claim.retry_in < HOUR * SECOND * 1.1
    assert (yard["d"].state, yard["d"].attempts) == ("ready", 0)
    yard.limit(rate=4)
    assert yard.claim() == ["d"]


def test_jobs_that_the_worker_will_only_defer_spend_no_rate(yard):
    yard.limit(rate=2, per=HOUR)
    yard.add(*specs("xaybcz"))
    claims = [[job.task for job in yard.ask(9, unknown=list("xyz")).jobs] for _ in range(4)]
    assert claims == [["x", "a"], ["y"], ["b"], []]


def test_a_claim_names_the_queues_that_it_passes_over_for_want_of_a_slot(yard):
    for queue in ("limited", "full"):
        yard.store.metadata.configure_queue(queue, overrides={"concurrency": 1})
    queues = ["limited", "full", "once", "plain"]
    yard.add(Spec("running", queue="full"))
    yard.claim(1, ["full"])
    yard.add(*(Spec(queue, queue=queue) for queue in queues))
    claim = yard.ask(0, queues, prefetch=5, no_prefetch=["once"])
    assert ([job.task for job in claim.jobs], claim.need_slots) == (["plain"], ["limited", "once"])


def test_no_window_holds_more_claims_than_the_rate(yard, connect):
    rate, per, count = 4, 0.2, 16
    yard.limit(rate=rate, per=per)
    yard.add(*[Spec("t")] * count)
    workers, claimed = [connect() for _ in range(3)], []

    def turn(worker):
        claimed.extend(worker.claim(3))
        return len(claimed) >= count

    race(3, lambda n: wait_until(lambda: turn(workers[n])))
    starts = sorted(job.started_at for job in yard.find())
    assert all(starts[n + rate] - starts[n] >= per * SECOND for n in range(count - rate))


def test_racing_claimers_stay_within_the_concurrency(yard, connect):
    yard.limit(concurrency=5)
    yard.add(*[Spec("t")] * 10, *[Spec("t", group="g", group_limit=9)] * 10)
    workers = [connect() for _ in range(6)]

    def take(n):
        while not (claim := workers[n].ask(2)).jobs and claim.retry_in:
            pass  # Another claim had the queue.
        return claim.jobs

    for _ in range(3):
        jobs = [job for some in race(6, take) for job in some]
        assert len(jobs) == 5
        yard.settle(*(outcomes.completed(job, "1") for job in jobs))


def test_capacity_bounds_unfinished_jobs_and_refuses_a_whole_batch(yard):
    yard.limit(capacity=4)
    yard.add(*specs("ab", group="g"), Spec("c", delay=HOUR))
    yard.claim()

    with pytest.raises(QueueFull, match=r"'default'.* 4 "):
        yard.add(Spec("x", queue="other"), *specs("yz"))
    with pytest.raises(QueueFull):
        yard.add(pipeline(Spec("x", queue="other"), specs("yz")))
    yard.add(Spec("d"))
    with pytest.raises(QueueFull):
        yard.add(Spec("x"))
    yard.complete("a")
    yard.add(Spec("e"))
    assert names(yard.find()) == list("edcba")


def test_what_is_exempt_from_capacity(yard):
    yard.limit(capacity=2)
    jobs = plan(Spec("a", on_failure=Spec("follow-up")), Tasks())
    yard.store.transitions.add(jobs)
    (holder,) = yard.add(Spec("b", unique="key"))

    assert yard.store.transitions.add(jobs) == [jobs[0].id]
    assert yard.add(Spec("twin", unique="key")) == [holder]
    yard.add(Spec("waived"), waive_capacity=True)
    yard.claim(2)
    yard.fail("a")
    assert all(yard.store.transitions.control("retry", [jobs[0].id]))
    yard.delegate("b", Spec("child"))
    assert sorted(yard.claim()) == ["a", "child", "follow-up", "waived"]


def test_racing_producers_stay_within_the_capacity(yard):
    yard.limit(capacity=5)

    def add(_):
        try:
            return len(yard.add(Spec("t")))
        except QueueFull:
            return 0

    assert sum(race(10, add)) == 5
    assert yard.counts() == {"ready": 5}
