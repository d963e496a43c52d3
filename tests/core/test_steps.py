"""Steps above the store: values, limits, misuse, and `app.testing()`."""

import asyncio
import contextlib
import dataclasses
import datetime as dt
import functools
import string
import uuid
from collections import deque

import attrs
import pydantic
import pytest

from jobyard import (
    ConfigurationError,
    Fail,
    InvalidJob,
    JobFailed,
    JobNotFound,
    JobyardError,
    QueueFull,
    ReceiveTimeout,
    ResultTimeout,
    Snooze,
    Spec,
    Verdict,
    current,
    parallel,
    pipeline,
)


@dataclasses.dataclass
class Point:
    x: int
    at: dt.date | None = None


class Maker:
    def make(self, x: int) -> tuple[Point, ...]:
        return (Point(x),)


def run_once(app, body, *signals, replay=True):
    """The job of a task that calls `body(current())`, once it can go no further."""
    task = app.task(name=uuid.uuid4().hex, backoff=0, keep_result=False)(lambda: body(current()))
    with app.testing(replay=replay) as t:
        job = task.enqueue()
        for topic, value in signals:
            job.send(topic, value)
        t.run()
        return job.info(), job.steps()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (functools.partial(Maker().make, 1), (Point(1),)),
        (functools.partial(Point, 1, dt.date.min), Point(1, dt.date.min)),
        (functools.partial(uuid.UUID, int=7), uuid.UUID(int=7)),
        (lambda: uuid.UUID(int=7), uuid.UUID(int=7)),
        (lambda: dt.datetime(2027, 1, 1, tzinfo=dt.UTC), dt.datetime(2027, 1, 1, tzinfo=dt.UTC)),
        (lambda: "2027-01-01", "2027-01-01"),
        (lambda: b"", b""),
        (lambda: {"a": [1.5, None]}, {"a": [1.5, None]}),
    ],
)
def test_a_step_gives_an_equal_value_of_the_same_type_on_each_run(app, function, expected):
    seen = []

    def body(job):
        seen.append(job.step("value", function))
        job.sleep("again", 1)

    assert run_once(app, body, replay=False)[0].state == "completed"
    assert [(one, type(one)) for one in seen] == [(expected, type(expected))] * 2


async def answer():
    return 42


def opens() -> asyncio.Lock:
    raise AssertionError("it must be refused before it runs")


@pytest.mark.parametrize(
    ("body", "kind", "reason"),
    [
        (lambda job: job.step("a", lambda: (1, 2)), "InvalidResult", "the result of step 'a'"),
        (lambda job: job.step("a", opens), "InvalidJob", "Lock"),
        (lambda job: job.step("a", answer), "InvalidJob", "use await astep"),
        (lambda job: job.step("a", answer()), "InvalidJob", "takes a function"),
        (lambda job: job.step("", int), "InvalidJob", "the name of a step"),
        (lambda job: job.step(7, int), "InvalidJob", "must be a string"),
        (lambda job: job.sleep("a", -1), "InvalidJob", "0 or more"),
        (lambda job: job.sleep("a", dt.datetime(2030, 1, 1)), "InvalidJob", "no time zone"),
        (lambda job: job.receive("a", timeout="1h"), "InvalidJob", "timeout must be seconds"),
        (lambda job: job.receive("a", int, topic="text"), "InvalidJob", "from_step='a'"),
        (lambda job: job.receive("a", timeout=5), "ReceiveTimeout", "no signal came on 'a'"),
        (lambda job: job.receive("a", 60), "InvalidJob", "takes a type, not 60"),
        (lambda job: job.asleep("a", 1).close(), "InvalidJob", "'a' was never awaited"),
        (lambda job: job.call("a", int), "InvalidJob", "call takes a spec"),
        (lambda job: job.call("a", Spec("t", id="own")), "InvalidJob", "takes no id"),
        (lambda job: job.step("a", lambda: "x" * 2**22), "InvalidResult", "4 MiB"),
        (
            lambda job: [job.step(name, lambda: "x" * 4_000_000) for name in "abcde"],
            "InvalidJob",
            "'e' takes the job's records past their limit of 16 MiB",
        ),
        (
            lambda job: [job.step(str(n), int) for n in range(10_001)],
            "InvalidJob",
            "at most 10,000 records",
        ),
    ],
)
def test_what_cannot_be_recorded_fails_the_job_at_once(app, body, kind, reason):
    info, _ = run_once(app, body, ("text", "seven"), replay=False)
    (error,) = info.errors
    assert (info.state, error.type) == ("failed", kind)
    assert reason in error.message


def test_a_step_may_snooze_and_its_exception_cannot_be_caught(app):
    raises, caught = [ValueError(), Snooze(5)], []

    def flaky():
        if raises:
            raise raises.pop()

    def body(job):
        try:
            job.step("flaky", flaky)
        except Exception as error:
            caught.append(error)

    info, steps = run_once(app, body)
    assert ([one.type for one in info.errors], caught, len(steps)) == (["ValueError"], [], 1)


def test_a_time_limit_around_a_step_spends_an_attempt(app):
    @app.task(max_attempts=2)
    async def impatient():
        try:
            await asyncio.wait_for(current().astep("slow", asyncio.sleep, 60), 0.01)
        except TimeoutError:
            await current().astep("instead", int)

    with app.testing():
        job = impatient.enqueue()
        with pytest.raises(JobFailed):
            job.result()
        assert (job.steps(), job.info().attempts) == ([], 2)
        assert "A time limit belongs inside" in job.info().errors[-1].message


def test_a_recorded_failure_stays_until_a_retry_from_its_step(app):
    funds, keys = [], set()

    def charge():
        keys.add(current().step_key)
        if not funds:
            raise Fail("declined")

    @app.task
    def order():
        current().step("quote", uuid.uuid4)
        current().step("charge", charge)

    with app.testing() as t:
        job = order.enqueue()
        assert job.retry(from_step="charge") is Verdict.WRONG_STATE
        t.run()
        quote = job.steps()[0]
        funds.append(1)
        assert job.retry()
        with pytest.raises(JobFailed, match="step 'charge' failed: Fail: declined"):
            job.result()
        with pytest.raises(InvalidJob, match="did you mean 'charge'"):
            job.retry(from_step="chrage")
        assert job.retry(from_step="charge")
        job.result()
        assert (job.steps()[0], job.steps()[1].error, len(keys)) == (quote, None, 1)


def test_a_call_gives_the_typed_result_of_any_spec(app):
    seen = []

    @app.task
    def point(x: int) -> Point:
        if x < 0:
            raise Fail("negative")
        return Point(x, dt.date.min)

    @app.task
    def delegates():
        return point.spec(3)

    def body(job):
        tolerant = parallel(pipeline(point.spec(1), point.spec(2)), point.spec(-1), max_failures=1)
        specs = {"flow": tolerant, "returned": delegates.spec(), "empty": parallel([])}
        seen.append([job.call(name, spec) for name, spec in specs.items()])

    assert run_once(app, body)[0].state == "completed"
    assert seen == [[[Point(2, dt.date.min), None], Point(3, dt.date.min), []]]


def test_signals_keep_their_types_and_are_checked_as_they_are_sent(app):
    @app.task
    def listens() -> list[Point]:
        return [current().receive("one", Point), *current().receive("many", list[Point])]

    with app.testing():
        job = listens.enqueue()
        with pytest.raises(InvalidJob, match="the signal on 'many'"):
            job.send("many", [Point(2)])
        job.send("many", [Point(2)], type=list[Point]), job.send("one", Point(1, dt.date.max))
        assert [(one.topic, one.value) for one in job.signals()] == [
            ("many", [{"x": 2, "at": None}]),
            ("one", {"x": 1, "at": "9999-12-31"}),
        ]
        for _ in range(998):
            job.send("other")
        with pytest.raises(QueueFull, match="1,000"):
            job.send("other")
        assert job.result() == [Point(1, dt.date.max), Point(2)]
        assert job.send("one", 1) is Verdict.WRONG_STATE
        with pytest.raises(JobNotFound):
            app.job("none").send("one")


def test_a_test_skips_sleeps_and_stops_at_a_wait_that_nothing_will_end(app):
    @app.task
    def patient() -> str:
        current().sleep("nap", dt.timedelta(days=30))
        with contextlib.suppress(ReceiveTimeout):
            current().receive("reminder", timeout=dt.timedelta(days=3))
        return current().receive("answer", str)

    with app.testing() as t:
        job = patient.enqueue()
        t.run(timeouts=False)
        assert job.info().note == "it waits for a signal on 'reminder'"
        with pytest.raises(ResultTimeout, match="waits for a signal on 'answer'"):
            job.result()
        job.send("answer", "yes")
        assert job.result() == "yes"


def test_a_forced_replay_shows_a_task_that_is_not_safe_to_replay(app):
    def body(job):
        job.step(f"mail-{uuid.uuid4()}", int)

    assert run_once(app, body, replay=False)[0].state == "completed"
    assert run_once(app, body, replay=True)[0].errors[-1].type == "Diverged"


def test_a_task_that_is_called_runs_its_steps_and_stores_nothing(app):
    @app.task
    def halves(n: int) -> float:
        current().sleep("nap", 60)
        return current().step("divide", lambda: 1 / n) if n < 9 else current().receive("more")

    with app.testing() as t:
        assert t.call(halves.spec(2)) == 0.5
        with pytest.raises(ZeroDivisionError):
            t.call(halves.spec(0))
        with pytest.raises(JobyardError, match=r"use run\(\)"):
            t.call(halves.spec(9))
        assert t.enqueued() == []


def test_a_key_belongs_to_a_step_and_a_version_is_a_whole_number(app):
    assert "step's function" in run_once(app, lambda job: job.step_key)[0].errors[0].message
    with pytest.raises(ConfigurationError, match="a version is a whole number"):
        app.task(name="t", version="2")(answer)


@dataclasses.dataclass(frozen=True)
class Audience:
    names: frozenset[str]
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


class Team(pydantic.BaseModel):
    members: dict[str, set[str]]


def test_a_set_is_gone_through_in_one_order_wherever_it_lies(app):
    letters, seen = set(string.ascii_lowercase), []

    def found() -> tuple[set[str], Audience, Team]:
        return letters, Audience(frozenset(letters)), Team(members={"a": letters})

    def body(job):
        plain, audience, team = value = job.step("find", found)
        seen.extend("".join(one) for one in (plain, audience.names, team.members["a"]))
        assert job.step("again", lambda_of(value)) == value

    def lambda_of(value):
        def same() -> tuple[set[str], Audience, Team]:
            return value

        return same

    assert run_once(app, body)[0].errors == []
    assert set(seen) == {string.ascii_lowercase}


@attrs.define
class Tagged:
    tags: set[str]


def test_so_is_a_set_in_an_attrs_class_a_deque_or_another_set(app):
    letters, seen = set(string.ascii_lowercase), []
    pairs = {frozenset(pair) for pair in zip("acegikmoqsuwy", "bdfhjlnprtvxz", strict=True)}

    def found() -> tuple[Tagged, deque[set[str]], set[frozenset[str]]]:
        return Tagged(letters), deque([letters]), pairs

    def body(job):
        tagged, (queued,), nested = job.step("find", found)
        seen.extend(["".join(tagged.tags), "".join(queued), "".join(map("".join, nested))])

    assert run_once(app, body)[0].errors == []
    assert set(seen) == {string.ascii_lowercase}


@pytest.mark.parametrize("replay", [False, True])
def test_a_default_that_a_signal_is_given_stays_the_same(app, replay):
    ids = []

    def body(job):
        ids.append(job.receive("who", Audience).id)
        job.sleep("again", 1)

    _, steps = run_once(app, body, ("who", {"names": []}), replay=replay)
    assert len(ids) > 1 and {str(id) for id in ids} == {steps[0].result["id"]}


def test_a_deadline_is_looked_at_only_when_the_wait_is_new(app):
    timeouts = iter([5, -1, -1])

    def body(job):
        with contextlib.suppress(ReceiveTimeout):
            job.receive("a", timeout=next(timeouts))
        job.receive("b", timeout=dt.datetime(2020, 1, 1, tzinfo=dt.UTC))

    info, _ = run_once(app, body, replay=False)
    assert [one.message for one in info.errors] == ["no signal came on 'b' in time"]


def test_a_step_can_enqueue_a_job_or_use_a_thread(app):
    @app.task
    def child() -> int:
        return 7

    @app.task
    async def starts() -> tuple[str, Point]:
        started = await current().astep("start", child.enqueue)
        return started.id, await current().astep("block", asyncio.to_thread, Point, 1)

    with app.testing(replay=True) as t:
        id, point = starts.enqueue().result()
        assert ([one.id for one in t.enqueued(child)], point) == ([id], Point(1))


def test_a_called_job_cannot_return_a_spec_into_its_callers_group(app):
    @app.task
    def plans():
        return Spec("leaf", group="g")

    @app.task
    def calls():
        current().call("plan", plans.spec())

    with app.testing(), pytest.raises(JobFailed, match="leaf goes into the group 'g'"):
        calls.using(group="g").enqueue().result()


def test_an_item_of_map_cannot_wait_for_a_job_or_a_signal():
    from jobyard import batch

    (outcome,) = batch.map(waits_for_a_signal, [1], threads=True)
    assert "receive needs a stored job" in str(outcome.error)


def waits_for_a_signal(item):
    current().receive("never")
