"""The rates, holds and pauses of groups."""

from collections import Counter

from jobyard import Spec
from jobyard.model import outcomes
from jobyard.model.records import GroupStats
from jobyard.model.states import Verdict
from jobyard.model.times import SECOND, to_instant
from tests.support.driver import AWKWARD_KEYS, HOUR, MOMENT, backing_off, race, specs
from tests.support.waiting import DEADLINE, wait_until

WIDE = {"group": "g", "group_limit": None}


def test_each_group_has_its_own_allowance(yard):
    yard.limit(group_rate=2, group_per=HOUR)
    yard.add(*specs("abc", **WIDE), *specs("xyz", group="h"), Spec("plain"))
    assert sorted(name for claim in yard.drain() for name in claim) == [*"ab", "plain", *"xy"]
    assert yard.claim_all() == []
    assert yard.states("c", "z") == "scheduled scheduled"
    assert yard.store.transitions.control("run_now", [yard.ids["c"]]) == [Verdict.WRONG_STATE]
    yard.check_stats()


def test_jobs_that_the_worker_will_only_defer_spend_no_groups_rate(yard):
    yard.limit(group_rate=2, group_per=HOUR)
    yard.add(*specs("xyabc", **WIDE))
    claims = [yard.ask(9, unknown=list("xy")).jobs for _ in range(4)]
    assert [job.task for jobs in claims for job in jobs] == [*"xyab"]
    assert yard.states("c") == "scheduled"


def test_the_rate_holds_through_a_refill_a_pause_and_a_retry(yard):
    yard.limit(group_rate=2, group_per=HOUR)
    yard.add(Spec("a", **WIDE))
    yard.claim()
    yard.settle(backing_off(yard.held["a"]))
    assert yard.claim_when_due() == ["a"]
    yard.complete("a")
    yard.sweep()
    assert yard.groups() == {}

    yard.add(Spec("b", **WIDE))
    assert yard.claim_all() == []
    yard.limit_group("g", paused=True)
    yard.limit_group("g", paused=False)
    assert yard.claim_all() == []


def test_a_change_of_rate_takes_effect_at_once(yard):
    yard.limit(group_rate=1, group_per=HOUR)
    yard.add(*specs("abcdef", **WIDE))
    assert yard.claim_all() + yard.claim_all() == ["a"]
    yard.limit(group_rate=2)
    assert yard.claim_all() + yard.claim_all() == ["b"]
    yard.limit_group("g", rate=4)
    assert yard.claim_all() + yard.claim_all() == ["c", "d"]
    yard.limit(group_rate=None)
    yard.claim_all()
    yard.limit(group_per=MOMENT)
    assert yard.states("e") == "ready"
    yard.limit_group("g", rate=None)
    assert yard.claim_all() == ["e", "f"]


def test_a_paused_group_keeps_its_order_and_stops_no_other(yard):
    yard.limit_group("g", paused=True)
    yard.add(*specs("abc", group="g"), Spec("x", group="h"))
    assert yard.claim_all() == ["x"]
    assert yard.states(*"abc") == "blocked blocked blocked"
    yard.cancel("a")
    assert yard.claim_all() == []
    yard.limit_group("g", paused=False)
    assert yard.drain() == [["b"], ["c"]]
    yard.check_stats()


def test_a_hold_is_never_shortened_and_ends_with_a_resume(yard):
    yard.add(*specs("ab", **WIDE))
    yard.claim()
    yard.add(Spec("c", **WIDE), Spec("x", group="h"))
    yard.settle(outcomes.snoozed(yard.held["a"], HOUR, holds_group=True))
    yard.settle(outcomes.snoozed(yard.held["b"], MOMENT, holds_group=True))
    yard.sweep_until(lambda: yard.states("b") == "ready")
    assert yard.claim_all() == ["x"]
    yard.limit_group("g", paused=False)
    assert sorted(yard.claim_all()) == ["b", "c"]


def test_of_racing_holds_the_longest_stands(yard, store_name):
    for group in map(str, range(1 if store_name == "mongodb" else 10)):
        yard.add(*specs("ab", group=group, group_limit=None))
        holds = [outcomes.snoozed(job, HOUR * n, True) for n, job in enumerate(yard.ask().jobs, 1)]
        race(2, lambda n, holds=holds: yard.settle(holds[n]))
        (stats,) = yard.store.metadata.with_limits("default", [GroupStats(group, 0, None, 0)])
        assert to_instant(stats.held_until) > yard.store.queries.now() + 1.5 * HOUR * SECOND


def test_a_hold_ends_by_itself(yard):
    yard.add(*specs("ab", **WIDE))
    yard.claim(1)
    began = yard.store.queries.now()
    yard.settle(outcomes.snoozed(yard.held["a"], 0.3, holds_group=True))
    yard.claim_when_due()
    assert min(job.started_at for job in yard.find(states=["running"])) >= began + 0.3 * SECOND


def test_a_claim_gets_past_many_closed_groups(yard):
    yard.limit(group_rate=1, group_per=HOUR)
    yard.add(*(Spec("t", group=key) for key in [*AWKWARD_KEYS, *map(str, range(100, 150))] * 2))
    count = len(yard.ask(1000).jobs)
    yard.store.transitions.abandon(yard.held["t"].token)
    yard.add(Spec("open", group="open"))
    assert yard.claim_all(1) == ["open"]
    assert yard.counts()["scheduled"] == count == len(AWKWARD_KEYS) + 50


def test_one_held_group_among_many_keeps_no_other_waiting(yard, backlog):
    yard.add(*[Spec("held", **WIDE)] * (backlog // 10))
    yard.settle(outcomes.snoozed(yard.ask(1).jobs[0], HOUR, holds_group=True))
    yard.add(*(Spec("t", group=str(n)) for n in range(backlog)))
    claims = [yard.claim_all(1000) for _ in range(backlog // 1000 + 1)]
    assert Counter(name for claim in claims for name in claim) == {"t": backlog}


def test_racing_claims_share_one_allowance(yard):
    yard.limit(group_rate=3, group_per=HOUR)
    yard.add(*(Spec(name, group=name, group_limit=None) for name in "ghi" * 8))
    claimed = [name for names in race(6, lambda _: yard.claim_all(2)) for name in names]
    assert Counter(claimed + yard.claim_all()) == dict.fromkeys("ghi", 3)


def test_the_rate_holds_across_workers(fleet):
    queue = fleet.app.queue("default")
    queue.set_limits(group_rate=3, group_per=0.5)
    queue.group("large").set_limits(rate=6)
    queue.group("paused").pause()
    waiting = fleet.enqueue("awork", group="paused")
    for group, count in (("small", 9), ("large", 18)):
        fleet.app.enqueue_many([Spec("awork", group=group, group_limit=None)] * count)
    fleet.start(), fleet.start()
    wait_until(lambda: queue.stats().completed == 27)

    for group, rate in (("small", 3), ("large", 6)):
        starts = sorted(job.started_at for job in fleet.app.jobs(group=group))
        assert all(
            (b - a).total_seconds() >= 0.5 for a, b in zip(starts, starts[rate:], strict=False)
        )
        assert (queue.group(group).stats().rate, queue.group(group).stats().per) == (rate, 0.5)
    assert waiting.info().note == "its group is paused"
    queue.group("paused").resume()
    waiting.result(DEADLINE)

    refused = fleet.enqueue("awork", {"do": "too_many", "seconds": HOUR}, group="small")
    wait_until(lambda: refused.info().attempts == 1)
    assert queue.group("small").stats().held_until
    assert fleet.enqueue("awork", {"key": 1}, group="large").result(DEADLINE) == 1
