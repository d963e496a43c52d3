"""Whatever Python can call works as a task, or is refused where it is declared."""

import asyncio
import copy
import functools
import inspect
import pickle
import typing
from unittest import mock
from uuid import UUID

import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient

from jobyard import App, ConfigurationError, InvalidJob, JobFailed, Spec, pipeline
from tests.support.waiting import DEADLINE, wait_until

CLASHES = {
    "a decorator without wraps": """
        def logged(function):
            def wrapper(*args, **kwargs):
                return function(*args, **kwargs)
            return wrapper

        @app.task
        @logged
        def first(): ...

        @app.task
        @logged
        def second(): ...
    """,
    "a factory": """
        def make(factor):
            @app.task
            def multiply(n):
                return n * factor
            return multiply

        double, triple = make(2), make(3)
    """,
    "a loop": """
        for factor in (2, 3):
            @app.task
            def multiply(n, factor=factor):
                return n * factor
    """,
    "a copy in the same module": """
        @app.task
        def clean(): return 1

        @app.task
        def clean(): return 2
    """,
    "one function under two decorators": """
        def times(factor):
            def decorate(function):
                @functools.wraps(function)
                def wrapper(n): return factor * function(n)
                return wrapper
            return decorate

        def same(n): return n
        app.task(times(2)(same)), app.task(times(3)(same))
    """,
    "partials": """
        def power(exponent, base): return base ** exponent
        app.task(functools.partial(power, 2)), app.task(functools.partial(power, 3))
    """,
    "two objects' methods": """
        class Mailer:
            def send(self): ...
        app.task(Mailer().send), app.task(Mailer().send)
    """,
    "two subclasses' class method": """
        class Export:
            @classmethod
            def run(cls): ...
        class Csv(Export): ...
        app.task(Export.run), app.task(Csv.run)
    """,
    "an alias": """
        @app.task
        def old(): ...

        @app.task(aliases=["old"])
        def new(): ...
    """,
}


@pytest.mark.parametrize("source", CLASHES.values(), ids=CLASHES)
def test_different_callables_never_share_a_name(project, source):
    project.write(source)
    assert "rename one with @app.task(name=...)" in project.burst(code=1)


def test_a_cell_may_be_run_again_and_its_old_task_then_refuses():
    cell = "@app.task\n@logged\ndef greet(): return {!r}\n"
    cell += "@app.around\ndef count():\n seen.append(1); yield"
    app, seen = App("memory://"), []

    def logged(function):
        return functools.wraps(function)(lambda: function())

    notebook = {"app": app, "logged": logged, "seen": seen, "__name__": "__main__"}
    exec(cell.format("hello"), notebook)
    old = notebook["greet"]
    exec(cell.format("hi"), notebook)
    with app.worker():
        assert notebook["greet"].enqueue().result(DEADLINE) == "hi"
    assert seen == [1]
    with pytest.raises(InvalidJob, match="defined again"):
        old.enqueue()


def test_a_job_is_the_direct_call_whatever_the_callable(project):
    tasks = project.load("""
        import dataclasses, datetime, uuid

        @dataclasses.dataclass
        class Order:
            id: object

        def passing(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return function(*args, **kwargs)
            return wrapper

        def telling(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return [len(args), sorted(kwargs), function(*args, **kwargs)]
            return wrapper

        def by_id(function):
            @functools.wraps(function)
            def wrapper(order_id, *args, **kwargs):
                return function(Order(order_id), *args, **kwargs)
            return wrapper

        def by_first(function):
            @functools.wraps(function)
            def wrapper(*args):
                return function(Order(args[0]), *args[1:])
            return wrapper

        def block_on(coroutine):
            return asyncio.run(coroutine)

        def blocking(function):
            @functools.wraps(function)
            def wrapper(*args):
                return block_on(function(*args))
            return wrapper

        def supplying(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return function(*args, session="db", **kwargs)
            return wrapper

        @app.task
        @passing
        async def awaited(n: int) -> int:
            await asyncio.sleep(0)
            return n + 1

        @app.task
        @blocking
        async def blocked(n: int) -> int:
            return n + 2

        @app.task
        @telling
        def told(a: int, b: datetime.date, *, c: int = 0) -> str:
            return repr((a, b, c))

        @app.task
        @by_id
        def ship(order: Order, on: datetime.date) -> str:
            return repr((order, on))

        @app.task
        @by_first
        def pack(order: Order) -> str:
            return repr(order)

        @app.task
        @supplying
        def report(day: int, *, session=None):
            return [day, session]

        @app.task
        @supplying
        def audit(day: int, session): ...

        @app.task
        @functools.lru_cache
        def cached(n: int) -> int:
            return n

        def power(exponent: int, base: int, modulus: int = 1000) -> int:
            return base ** exponent % modulus

        async def apower(exponent: int, base: int) -> int:
            return base ** exponent

        class Greeter:
            def __init__(self, word): self.word = word
            def __call__(self, name: str) -> str: return f"{self.word} {name}"
            async def shout(self, name: str) -> str: return self(name).upper()

            @app.task
            @staticmethod
            def wave(times: int) -> int: return times

        square = app.task(name="square")(functools.partial(power, 2, modulus=50))
        asquare = app.task(functools.partial(apower, 2))
        greet = app.task(Greeter("hello"))
        shout = app.task(Greeter("hi").shout)
        hidden = app.task(name="hidden")(lambda n: apower(3, n))
        length = app.task(len)
    """)
    day, id = tasks.datetime.date(2026, 1, 1), UUID(int=7)
    calls = [
        *((tasks.awaited, [1], {}), (tasks.blocked, [1], {}), (tasks.cached, [3], {})),
        *((tasks.told, [1, day], {}), (tasks.told, [1], {"b": day, "c": 2})),
        *((tasks.ship, [7, day], {}), (tasks.ship, [], {"order_id": id, "on": day})),
        *((tasks.pack, [7], {}), (tasks.pack, ["7"], {}), (tasks.pack, [id], {})),
        *((tasks.report, [1], {}), (tasks.square, [9], {}), (tasks.asquare, [9], {})),
        *((tasks.greet, ["Ada"], {}), (tasks.shout, ["Ada"], {}), (tasks.Greeter.wave, [2], {})),
        *((tasks.hidden, [2], {}), (tasks.length, [[1, 2]], {})),
    ]
    jobs = [task.enqueue(*args, **kwargs) for task, args, kwargs in calls]
    project.burst()
    direct = [task(*args, **kwargs) for task, args, kwargs in calls]
    expected = [asyncio.run(one) if inspect.iscoroutine(one) else one for one in direct]
    assert [job.result(0) for job in jobs] == expected
    assert jobs[3].info().params == {"a": 1, "b": "2026-01-01"}
    with pytest.raises(InvalidJob, match=r"'session'.*decorator supplying.*keyword-only"):
        tasks.audit.enqueue(1)
    with pytest.raises(InvalidJob, match="Expected `int`, got `str`"):
        tasks.awaited.enqueue("one")


def test_async_tasks_under_a_plain_decorator_still_run_side_by_side(project):
    tasks = project.load("""
        def passing(function):
            return functools.wraps(function)(lambda *args: function(*args))

        @app.task
        @passing
        async def meet():
            note("here")
            await await_at("go")
    """)
    tasks.app.enqueue_many([tasks.meet.spec()] * 3)
    project.start()
    assert len(project.wait_for_notes("here", 3)) == 3


class Report:
    def send(self): ...

    @classmethod
    def build(cls): ...


def numbers():
    yield 1


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        (Report, "function that uses it"),
        (Report.send, "static method"),
        (vars(Report)["build"], "static method"),
        (lambda: None, "name="),
        (numbers, "return a list"),
        (functools.partial(numbers), "return a list"),
        (min, "function of your own"),
        ("queue", "by keyword"),
    ],
)
def test_what_cannot_be_a_task_is_refused_with_the_fix(given, fix):
    with pytest.raises((ConfigurationError, InvalidJob), match=fix):
        App().task(given)


def test_code_that_never_ran_does_not_complete_a_job(project):
    tasks = project.load("""
        async def send(): ...

        @app.task(keep_result=False)
        async def forgetful():
            return send()

        @app.task(keep_result=False)
        def lazy():
            return (note(n) for n in range(3))
    """)
    jobs = {"await it": tasks.forgetful.enqueue(), "return a list": tasks.lazy.enqueue()}
    project.burst()
    for fix, job in jobs.items():
        with pytest.raises(JobFailed, match=fix):
            job.result(0)


def test_a_task_stays_usable_wherever_its_function_was(project):
    tasks = project.load("""
        @app.task
        async def fetch(n: "int") -> int:
            return n

        @app.task
        @functools.lru_cache
        def cached(n): return n

        @app.task
        def describe(thing): return type(thing).__name__
    """)
    fetch, web = tasks.fetch, FastAPI()
    assert inspect.iscoroutinefunction(fetch) and not inspect.iscoroutinefunction(tasks.describe)
    assert typing.get_type_hints(fetch) == {"n": int, "return": int}
    assert pickle.loads(pickle.dumps(fetch)) is copy.deepcopy(fetch) is fetch
    assert tasks.cached.cache_info().misses == 0
    assert type("Holder", (), {"describe": tasks.describe})().describe() == "Holder"
    assert "async def fetch" in inspect.getsource(fetch)
    with mock.patch.object(tasks.describe, "enqueue") as enqueue:
        tasks.describe.enqueue(1)
    enqueue.assert_called_once_with(1)

    web.get("/direct")(fetch)
    web.get("/through")(lambda n=Depends(fetch): n + 1)  # noqa: B008
    client = TestClient(web)
    assert [client.get(f"/{path}?n=1").json() for path in ("direct", "through")] == [1, 2]


@pytest.mark.parametrize(
    ("mistake", "spelling"),
    [
        (lambda app, task: app.task(bind=True)(len), r"current\(\)"),
        (lambda app, task: app.task(autoretry_for=(OSError,))(len), "retry_on"),
        (lambda app, task: task.using(countdown=5), r"using\(delay="),
        (lambda app, task: Spec("task", eta=None), r"using\(run_at="),
        (lambda app, task: task.delay(), r"enqueue\("),
        (lambda app, task: task.apply_async(), r"using\(...\).enqueue"),
    ],
)
def test_another_systems_spelling_is_answered_with_ours(mistake, spelling):
    app = App()
    with pytest.raises((InvalidJob, AttributeError), match=spelling):
        mistake(app, app.task(abs))


def test_wrappers_from_one_factory_all_run_and_learn_the_result(project):
    tasks = project.load("""
        import contextlib

        def labelled(label):
            def wrapper(job):
                result = yield
                note("saw", label, job.params, result)
            return wrapper

        app.around(labelled("outer")), app.around(labelled("inner"))

        @app.around
        async def awaiting():
            note("saw", "async", None, (yield))

        @app.around
        @contextlib.contextmanager
        def managed(job):
            yield
            note("saw", "managed", None, job.result)

        @app.task
        def double(n: int): return 2 * n

        @app.task
        async def adouble(n: int): return 2 * current().params["n"]
    """)
    tasks.app.enqueue(pipeline(tasks.double.spec(2), tasks.adouble.spec(2)))
    project.burst()
    inner = [["managed", None, 4], ["async", None, 4]]
    assert project.notes("saw") == [*inner, ["inner", {"n": 2}, 4], ["outer", {"n": 2}, 4]] * 2


def test_waiting_for_a_job_that_needs_the_slot_is_warned_of_and_runs_in_a_test(project):
    tasks = project.load("""
        @app.task
        def inner() -> int: return 1

        @app.task
        async def ainner() -> int: return 2

        @app.task
        def outer() -> int: return inner.enqueue().result()

        @app.task
        async def aouter() -> int:
            return await (await ainner.aenqueue()).aresult() + ainner.enqueue().result()
    """)
    with tasks.app.testing():
        assert (tasks.outer.enqueue().result(), tasks.aouter.enqueue().result()) == (1, 4)
    tasks.outer.enqueue()
    log = project.start().log
    wait_until(lambda: "'outer' holds a slot" in log.read_text() and "call" in log.read_text())


def test_gevent_serves_def_tasks_and_is_refused_for_others(project):
    patch = "from gevent import monkey; monkey.patch_all()\n"
    project.write("@app.task\ndef plain(): time.sleep(0.01); return 1", first=patch)
    job = project.fleet.enqueue("plain")
    project.burst()
    assert job.result(0) == 1
    project.write("@app.task(threaded=True)\ndef shared(): ...", first=patch)
    assert "gevent has patched threading" in project.burst(code=1)


def test_fail_and_snooze_count_inside_a_task_group(project):
    tasks = project.load("""
        async def member(error):
            raise error

        @app.task(backoff=0)
        async def together(is_final):
            async with asyncio.TaskGroup() as group:
                group.create_task(member(Fail("no") if is_final else Snooze(3600)))
    """)
    failed, snoozed = tasks.together.enqueue(True), tasks.together.enqueue(False)
    project.burst()
    assert [error.message for error in failed.info().errors] == ["no"]
    assert (snoozed.info().state, snoozed.info().attempts) == ("scheduled", 0)
