"""Declaring tasks, their options, and an app's settings."""

import subprocess
import sys
import uuid
from datetime import datetime, timedelta

import pytest

from jobyard import (
    App,
    ConfigurationError,
    InvalidJob,
    Limits,
    Spec,
    StoreUnavailable,
    parallel,
    pipeline,
)
from jobyard.model.ids import new_id, new_ids
from jobyard.model.policy import Policy
from jobyard.stores.urls import redacted


def test_a_task_is_still_its_function_and_a_copy_is_not(app):
    @app.task(queue="maths", priority=3)
    def double(n: int) -> int:
        """Twice n."""
        return 2 * n

    assert (double(4), double.__name__, double.__doc__) == (8, "double", "Twice n.")
    assert not callable(double.using(priority=1))
    urgent = double.using(priority=9, label="x").using(label=None).enqueue(1).info()
    assert (urgent.queue, urgent.priority, urgent.label) == ("maths", 9, None)
    assert double.enqueue(1).info().priority == 3
    assert app.enqueue(Spec("double", {"n": 1})).info().queue == "maths"


def test_options_never_mix_with_arguments(app):
    @app.task
    def shadow(self: int, delay: int, queue: str, connection: str): ...

    job = shadow.enqueue(self=1, delay=60, queue="q", connection="c").info()
    assert (job.state, job.queue, len(job.params)) == ("ready", "default", 4)


def test_a_name_clash_is_an_error_but_a_redefinition_replaces(app):
    notebook = {"app": app, "__name__": "__main__"}
    for value in (1, 2):
        exec(f"@app.task\ndef cell():\n    return {value}", notebook)

    with app.testing() as t:
        assert t.call(Spec("cell")) == 2
    with pytest.raises(ConfigurationError, match="name="):
        app.task(name="cell")(lambda: None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"priorty": 1}, "did you mean 'priority'"),
        ({"priority": 101}, "-100 to 100"),
        ({"queue": "a b"}, "queue name"),
        ({"queue": "q" * 129}, "queue name"),
        ({"max_attempts": 0}, "max_attempts"),
        ({"timeout": 0}, "timeout"),
        ({"delay": -1}, "delay"),
        ({"delay": float("nan")}, "delay"),
        ({"delay": "5"}, "seconds or a timedelta"),
        ({"run_at": datetime(2030, 1, 1)}, "no time zone"),
        ({"delay": 1, "run_at": datetime.now().astimezone()}, "not both"),
        ({"id": "x" * 256}, "255"),
        ({"group": "a\0"}, "NUL"),
        ({"unique": "\udc00"}, "surrogate"),
        ({"label": 5}, "string"),
        ({"group_limit": 2}, "needs a group"),
        ({"on_finish": Spec("x", id="fixed")}, "takes no id"),
    ],
)
def test_a_bad_option_is_named(app, options, cause):
    with pytest.raises(InvalidJob, match=cause):
        app.enqueue(Spec("task", **options))


def test_members_take_no_id_or_unique_key():
    for option in ("id", "unique"):
        with pytest.raises(InvalidJob, match=f"takes no {option}"):
            pipeline(Spec("a", **{option: "x"}))


def test_backoff_doubles_with_jitter_up_to_an_hour():
    policy = Policy(backoff=5)
    assert 5 <= policy.delay_after(1) <= 6.25
    assert 20 <= policy.delay_after(3) <= 25
    assert len({policy.delay_after(1) for _ in range(20)}) > 1
    assert policy.delay_after(10_000) == 3600


@pytest.mark.parametrize("where", ["task", "using"])
def test_backoff_may_be_a_function_of_the_attempt(app, where):
    options = {"max_attempts": 3, "backoff": lambda attempt: timedelta(hours=attempt * 2)}

    @app.task(**options if where == "task" else {})
    def flaky():
        raise OSError

    with app.testing() as t:
        job = flaky.using(**options if where == "using" else {}).enqueue()
        t.run()
        first, second, third = (error.at for error in job.info().errors)
    assert [round(gap / timedelta(hours=1)) for gap in (second - first, third - second)] == [2, 4]


def test_ids_are_distinct_uuid7_in_time_order():
    ids = [new_id(), *new_ids(10_000), new_id()]
    assert len(set(ids)) == len(ids)
    assert {(uuid.UUID(id).version, uuid.UUID(id).variant) for id in ids} == {(7, uuid.RFC_4122)}
    assert [id[:18] for id in ids] == sorted(id[:18] for id in ids)


def test_an_app_connects_at_first_use_and_can_be_configured_until_then(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = App()
    app.configure("sqlite+pysqlite:///mine.db", limits={"api": Limits(rate=10)})
    assert list(tmp_path.iterdir()) == []
    assert app.queue("api").stats().limits.rate == 10
    assert (tmp_path / "mine.db").exists()
    with pytest.raises(ConfigurationError, match="already connected"):
        app.configure(lease=3)

    assert App().store.location == f"sqlite:///{tmp_path}/jobyard.db"
    monkeypatch.setenv("JOBYARD_STORE", "memory://")
    assert App().store.location == "memory://"


@pytest.mark.parametrize(
    ("store", "settings", "cause"),
    [
        ("postgress://h/db", {}, "did you mean 'postgres'"),
        ("host=db password=hunter2", {}, "must be a URL"),
        ("sqlite://jobs.db", {}, "sqlite:///relative.db"),
        (None, {"leas": 3}, "did you mean 'lease'"),
        (None, {"lease": 0}, "lease"),
        (None, {"namespace": "My App"}, "namespace"),
        (None, {"limits": {"api": Limits(rate=0)}}, "rate"),
    ],
)
def test_a_bad_setting_is_named(store, settings, cause):
    with pytest.raises(ConfigurationError, match=cause) as caught:
        App(store, **settings).queues()
    assert "hunter2" not in str(caught.value)


def test_a_file_that_cannot_be_opened_is_unavailable_until_it_can(tmp_path):
    app = App(f"sqlite:///{tmp_path}/later/jobs.db")
    with pytest.raises(StoreUnavailable, match="later"):
        app.enqueue(Spec("a"))
    (tmp_path / "later").mkdir()
    assert app.enqueue(Spec("a")).info().state == "ready"


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@h",
        "redis://u:hun?key=r2@h",
        "redis://h:1/0?password=hun@r2",
        "mysql://u:hun@t/e#r2@h/db",
        "postgresql://h/db?password=hunter2",
    ],
)
def test_urls_are_shown_without_their_passwords(url):
    assert "***" in redacted(url)
    assert not any(part in redacted(url) for part in ("hun", "r2"))


def test_importing_jobyard_loads_no_driver_or_framework():
    heavy = [
        "sqlite3",
        "psycopg",
        "pymysql",
        "redis",
        "pymongo",
        "pika",
        "litestar",
        "cyclopts",
        "rich",
        "webencodings",
        "asyncio",
    ]
    code = f"import sys, jobyard; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_missing_extra_is_named_with_its_install_command():
    code = "import sys, jobyard; sys.modules['redis'] = None; jobyard.App('redis://h').queues()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install '.[redis]'" in done.stderr


def test_an_enqueue_by_an_alias_renames_no_other_job():
    app = App("memory://")

    @app.task(aliases=["old"], queue="own")
    def new() -> None: ...

    jobs = [app.enqueue(Spec("old", {})), new.enqueue(), app.enqueue(Spec("old", {}))]
    assert [(job.info().task, job.info().queue) for job in jobs] == [
        (name, "own") for name in ("old", "new", "old")
    ]


def test_a_soft_timeout_past_the_tasks_timeout_is_refused_on_a_spec_too(app):
    task = app.task(name="short", timeout=10)(lambda: None)
    for spec in (task.spec().using(soft_timeout=20), Spec("short", soft_timeout=20)):
        with pytest.raises(InvalidJob, match="soft_timeout must be shorter"):
            app.enqueue(spec)


def test_schedules_of_one_name_differ_by_their_flows_tolerance(app):
    app.schedule("both", parallel(Spec("a"), Spec("b")), every=60)
    with pytest.raises(ConfigurationError, match="two schedules"):
        app.schedule("both", parallel(Spec("a"), Spec("b"), max_failures=1), every=60)
