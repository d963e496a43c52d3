"""Which jobs a claim gets, and in what order."""

import pytest

from jobyard import Spec, pipeline
from jobyard.model import outcomes
from jobyard.model.failures import decode_errors
from jobyard.model.records import ClaimRequest, ClaimWindow
from jobyard.model.states import Pool, State
from jobyard.model.times import SECOND
from jobyard.stores.contract import ARGS_BLOCK, LARGE_ARGS, MAX_BATCH
from tests.support.driver import HOUR, LEASE, MOMENT, names, race, specs
from tests.support.waiting import wait_until


def test_a_claim_describes_and_leases_its_jobs(yard):
    (id,) = yard.add(Spec("a", {"n": 1}, queue="q", priority=3, timeout=9))
    claim = yard.store.transitions.claim(ClaimRequest(["q"], "host-1:x:y", LEASE, 5))

    (job,), record = claim.jobs, yard["a"]
    assert (job.seq, job.id, job.task, job.queue) == (record.seq, id, "a", "q")
    assert (job.args, job.options, job.priority) == ('{"n":1}', '{"timeout":9}', 3)
    assert (job.attempts, job.group, job.notes, job.has_dependents) == (0, None, None, 0)
    assert job.token == "host-1:x:y"
    assert (record.state, record.worker, record.attempts) == (State.RUNNING, "host-1", 0)
    assert record.created_at <= record.started_at <= yard.store.queries.now()
    assert record.created_at <= claim.now <= yard.store.queries.now()
    assert (claim.retry_in, claim.sweep_in) == (None, None)
    assert yard.claim(queues=["q"]) == []


def test_members_and_jobs_with_follow_ups_are_linked(yard):
    yard.add(pipeline(Spec("a")), Spec("b", on_failure=Spec("x")), Spec("c", label="l"))
    assert [job.has_dependents for job in yard.ask().jobs] == [1, 1, 0]


def test_higher_priority_goes_first_and_then_the_oldest(yard):
    priorities = {"a": 0, "b": -100, "c": 100, "d": 0, "e": 1, "f": 100, "g": -1}
    yard.add(*(Spec(name, priority=priority) for name, priority in priorities.items()))
    yard.add(Spec("h"))

    assert yard.claim(3) == ["c", "f", "e"]
    assert yard.claim() == ["a", "d", "h", "g", "b"]


def test_queues_are_served_in_the_order_asked(yard):
    yard.add(*specs("ab", queue="one"), *specs("cd", queue="two"), Spec("e", queue="other"))

    assert yard.claim(3, ["empty", "two", "one"]) == ["c", "d", "a"]
    assert yard.claim(3, ["two", "one"]) == ["b"]
    assert yard.claim(0, ["other"]) == yard.claim(3, []) == []


def test_a_paused_queue_takes_jobs_and_gives_none(yard):
    yard.add(*specs("ab"))
    assert yard.claim(1) == ["a"]
    yard.store.metadata.configure_queue("default", paused=True)
    yard.add(Spec("c", group="g"), Spec("d", queue="open"))

    assert yard.claim(queues=["default", "open"]) == ["d"]
    yard.complete("a")
    yard.store.metadata.configure_queue("default", paused=False)
    assert sorted(yard.claim()) == ["b", "c"]


def test_an_expired_job_fails_instead_of_starting(yard):
    yard.add(
        Spec("ready", expires=MOMENT),
        Spec("scheduled", expires=MOMENT, delay=HOUR),
        Spec("grouped", expires=MOMENT, group="g"),
        Spec("fresh", expires=HOUR),
    )
    wait_until(lambda: yard.store.queries.now() > yard["grouped"].expires_at)

    assert yard.claim(1) == ["fresh"]
    assert yard.claim() == []
    yard.sweep()
    assert yard.counts() == {"failed": 3, "running": 1}
    assert [error.type for error in decode_errors(yard["ready"].errors)] == ["Expired"]
    assert yard["ready"].attempts == 0


def test_a_job_that_started_in_time_does_not_expire(yard):
    def started():
        yard.add(Spec("a", expires=0.5))
        return yard.claim()

    wait_until(started)
    yard.sweep_until(lambda: yard.store.queries.now() > yard["a"].expires_at)
    yard.sweep()
    yard.complete("a")
    assert yard.states("a") == "completed"


def test_a_claim_holds_no_more_than_its_slots_and_what_it_asks_ahead(yard):
    yard.add(*specs("abcdefgh"))
    assert yard.claim(2, prefetch=3) == list("abcde")
    assert yard.claim(0, prefetch=2) == ["f", "g"]


def test_large_jobs_and_wide_groups_are_not_claimed_ahead(yard):
    large = Spec("large", {"v": "x" * LARGE_ARGS})
    yard.add(*specs("ab"), large, Spec("c"), Spec("wide", priority=-1, group="g", group_limit=2))

    assert yard.claim(1, prefetch=9) == ["a", "b"]
    assert yard.claim(1, prefetch=9) == ["large", "c"]
    assert len(yard.held["large"].args) > LARGE_ARGS
    assert yard.claim(0, prefetch=9) == []
    assert yard.claim(1) == ["wide"]


def test_a_rescued_job_is_not_claimed_ahead(yard, prompt_rescues):
    yard.add(*specs("abc"))
    yard.claim(2)
    yard.lose_worker_of("b")
    yard.settle(outcomes.handed_back(yard.held["a"]))
    yard.sweep_until(lambda: yard.states("b") == "ready")

    assert yard.claim(1, prefetch=9) == ["a"]
    assert yard.claim(1, prefetch=9) == ["b", "c"]


def test_skipped_tasks_are_looked_past_and_keep_their_place(yard):
    yard.add(*[Spec("slow")] * 999, Spec("quick"), Spec("slow", group="g"))

    assert yard.claim(5, skip=["slow"]) == ["quick"]
    assert yard.counts() == {"ready": 1000, "running": 1}
    assert yard.find()[-1].seq in [job.seq for job in yard.ask(2).jobs]


@pytest.mark.parametrize("grouped", [False, True])
def test_a_claim_that_skips_tasks_keeps_priorities_before_a_backlog(yard, grouped):
    def spec(name, n, **options):
        return Spec(name, group=f"{name}{n}" if grouped else None, **options)

    yard.add(spec("low", 0), spec("high", 0, priority=5), spec("slow", -1, priority=5))
    yard.add(*(spec("slow", n) for n in range(1010)))
    assert yard.claim(3, skip=["slow"]) == ["high", "low"]


@pytest.mark.stores("sqlite", "postgres", "redis", "mysql")
def test_claims_work_through_skipped_jobs_of_no_known_pool(yard):
    yard.add(*[Spec("slow")] * (MAX_BATCH + 100), Spec("quick"))

    first = yard.ask(5, skip=["slow"])
    assert (first.jobs, first.more) == ([], True)
    assert yard.claim(5, skip=["slow"]) == ["quick"]
    assert not yard.ask(5, skip=["slow"]).more
    assert yard.claim(2, pool=Pool.SERIAL, skip=["quick"]) == ["slow", "slow"]


@pytest.mark.parametrize("grouped", [False, True])
def test_a_pool_gets_its_own_jobs_and_a_lone_pool_gets_all_in_order(yard, grouped):
    def add(name, pool, **options):
        yard.add(Spec(name, group=name if grouped else None, **options), pool=pool)

    for name, pool in zip("abcdef", [*Pool, *Pool], strict=True):
        add(name, pool)
    add("high", Pool.SERIAL, priority=1)

    claim = yard.ask(3, pool=Pool.SHARED, skip=["high", "b", "e"])
    assert (names(claim.jobs), claim.more) == (["a", "c", "d"], False)
    yard.settle(*map(outcomes.handed_back, claim.jobs))
    assert [job.task for job in yard.find(states=["ready"])] == ["high", *"fedcba"]
    assert yard.claim() == ["high", *"abcdef"]


def test_a_job_whose_task_has_changed_its_pool_moves_to_the_other(yard):
    yard.add(Spec("now async"), Spec("def"), pool=Pool.SERIAL)
    assert yard.claim(pool=Pool.SHARED, skip=["def"]) == []
    assert yard.claim(pool=Pool.SERIAL, skip=["now async"]) == ["def"]
    assert yard.claim(pool=Pool.SHARED, skip=["def"]) == ["now async"]


@pytest.mark.parametrize("size", [5 * ARGS_BLOCK, 2 * LARGE_ARGS])
@pytest.mark.parametrize("options", [{}, {"group": "g", "group_limit": 9}])
def test_a_claim_ends_at_its_bytes_but_always_gives_one_job(yard, size, options):
    yard.add(*(Spec(name, {"text": name * size}, **options) for name in "abcd"))

    claim = yard.ask(max_bytes=2 * size)
    assert (names(claim.jobs), claim.more) == (["a", "b"], True)
    assert [job.args_size for job in claim.jobs] == [size, size]
    assert claim.jobs[1].args == f'{{"text":"{"b" * size}"}}'
    assert yard.claim(max_bytes=1) == ["c"]
    last = yard.ask()
    assert (names(last.jobs), last.more) == (["d"], False)


def test_queues_that_give_nothing_keep_no_later_one_waiting(yard, store_name):
    # Under emulation, MongoDB's one request for 30 limited queues comes near its deadline.
    queues = [f"q{n}" for n in range(18 if store_name == "mongodb" else 30)]
    for queue in queues[:-1]:
        yard.limit(queue, concurrency=5)
    yard.add(*(Spec("slow", queue=queue) for queue in queues[:-1]), Spec("t", queue=queues[-1]))
    assert yard.claim(1, queues, skip=["slow"]) == ["t"]


def test_a_claim_says_when_the_sweep_is_needed(yard):
    yard.add(Spec("later", queue="other", delay=HOUR))
    assert HOUR * SECOND / 2 < yard.ask().sweep_in <= HOUR * SECOND
    assert HOUR * SECOND / 2 < yard.store.transitions.sweep().sweep_in <= HOUR * SECOND

    yard.add(Spec("soon", queue="other", delay=MOMENT))
    wait_until(lambda: yard.ask().sweep_in == 0)
    assert yard.store.transitions.sweep().sweep_in > HOUR * SECOND / 2
    assert yard.states("soon", "later") == "ready scheduled"


def test_concurrent_claimers_never_share_a_job(yard, connect):
    ids = yard.add(*specs(map(str, range(100))), *(Spec("g", group=str(n)) for n in range(20)))
    workers = [connect() for _ in range(4)]

    def work(n):
        taken = []
        while jobs := workers[n].ask(4, prefetch=3).jobs:
            taken += jobs
        return taken

    claimed = [job for jobs in race(4, work) for job in jobs] + yard.ask(200).jobs
    assert sorted(job.id for job in claimed) == sorted(ids)
    yard.settle(*(outcomes.completed(job, "1") for job in claimed))
    assert yard.counts() == {"completed": 120}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda yard: yard.store.metadata.configure_queue("default", paused=True), []),
        (lambda yard: yard.limit(concurrency=2), ["b"]),
        (lambda yard: yard.add(Spec("new", group="g", priority=1)), ["new", "b"]),
        (lambda yard: yard.add(Spec("new", priority=1), pool=Pool.SERIAL), ["new", "b"]),
        (lambda yard: yard.add(Spec("new", queue="first")), ["new", "b"]),
    ],
    ids=["pause", "limit", "group", "pool", "earlier queue"],
)
def test_a_claim_meets_what_has_changed_since_the_last(yard, change, expected):
    yard.add(*specs("abcd"))
    assert yard.claim(1, ["first", "default"]) == ["a"]
    change(yard)
    assert yard.claim(2, ["first", "default"]) == expected


def test_a_limited_queue_gives_a_job_whose_task_has_changed_pools(yard):
    yard.limit(concurrency=5)
    yard.add(Spec("now_serial"), pool=Pool.SHARED)
    assert yard.claim(pool=Pool.SHARED, skip=["now_serial"]) == []
    assert yard.claim(pool=Pool.SERIAL, skip=["other"]) == ["now_serial"]


def test_a_claim_for_no_bytes_stops_at_each_queues_first_large_job(yard):
    large = {"text": "x" * ARGS_BLOCK}
    yard.add(Spec("a"), Spec("large", large), Spec("behind"), Spec("b", queue="other"))
    assert yard.claim(9, ["default", "other"], max_bytes=0) == ["a", "b"]
    claim = yard.ask(9, ["default", "other"], max_bytes=0)
    assert (claim.jobs, claim.more) == ([], False)


def window_on(yard, tasks, after, until, priority=0):
    return ClaimWindow("default", priority, tasks, yard[after].seq, yard[until].seq)


def test_a_window_gives_its_own_jobs_in_order_and_says_when_it_is_empty(yard):
    yard.add(Spec("before"), Spec("x"), Spec("a"), Spec("y"), Spec("low", priority=-1))
    yard.add(Spec("b"), pool=Pool.SERIAL)
    yard.add(Spec("expired", expires=MOMENT), Spec("c"), Spec("beyond"))
    known = ["before", "a", "low", "b", "expired", "c", "beyond"]
    window = window_on(yard, known, after="before", until="c")
    wait_until(lambda: yard.store.queries.now() > yard["expired"].expires_at)

    first, second = yard.ask(2, window=window), yard.ask(2, window=window)
    assert (names(first.jobs), first.has_emptied_window) == (["a", "b"], False)
    assert (names(second.jobs), second.has_emptied_window) == (["c"], True)
    assert yard.claim() == ["before", "x", "y", "beyond", "low"]


def test_a_window_is_not_empty_while_any_pool_has_a_job_in_it(yard):
    yard.add(Spec("x"))
    yard.add(*(Spec("ours") for _ in range(5)), pool=Pool.SERIAL)
    yard.add(Spec("theirs"))
    window = window_on(yard, ["ours", "theirs"], after="x", until="theirs")
    claim = yard.ask(2, pool=Pool.SERIAL, skip=["theirs"], window=window)
    assert (names(claim.jobs), claim.has_emptied_window) == (["ours"] * 2, False)


def test_a_window_hides_no_grouped_job_and_no_other_queue(yard):
    yard.add(Spec("x"), Spec("y"), Spec("a"), Spec("grouped", group="g"), Spec("b", queue="other"))
    claim = yard.ask(9, ["default", "other"], window=window_on(yard, ["a"], "x", "a"))
    assert sorted(names(claim.jobs)) == ["a", "b", "grouped"]
    assert claim.has_emptied_window


@pytest.mark.parametrize("closed_by", ["pause", "concurrency", "rate", "bytes"])
def test_a_window_whose_job_was_held_back_is_not_empty(yard, closed_by):
    yard.add(Spec("x"), Spec("a"), Spec("b", {"text": "x" * ARGS_BLOCK}))
    if closed_by == "pause":
        yard.store.metadata.configure_queue("default", paused=True)
    elif closed_by != "bytes":
        yard.limit(**{closed_by: 1}, per=HOUR)
    more = {"window": window_on(yard, ["a", "b"], "x", "b"), "max_bytes": 0}
    claims = [yard.ask(9, **more) for _ in range(2)]
    assert [job.task for one in claims for job in one.jobs] == ["a"] * (closed_by != "pause")
    assert not any(claim.has_emptied_window for claim in claims)
