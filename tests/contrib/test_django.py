"""A real Django project, driven through its manage.py."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import django
import pytest

from jobyard import App
from tests.support.processes import ROOT, missing
from tests.support.rabbitmq import running_rabbitmq
from tests.support.waiting import wait_until


def django_6():
    python = Path(sys.executable) if django.VERSION >= (6,) else ROOT / ".servers/django/bin/python"
    return python if python.exists() else missing("Django 6 on Python 3.12")


class Project:
    def __init__(self, folder):
        self.folder = shutil.copytree(Path(__file__).parent / "django_project", folder / "project")
        self.database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}
        self.settings = {"DATABASES": {"default": self.database}}
        self.python = django_6()

    def manage(self, *arguments, code=0):
        done = subprocess.run(
            [self.python, "manage.py", *arguments],
            cwd=self.folder,
            env=os.environ | {"PROJECT_SETTINGS": json.dumps(self.settings)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == code, done.stdout
        return done.stdout

    def play(self, scenario, *arguments):
        migrate = "from django.core.management import call_command as c; c('migrate', run_syncdb=1)"
        self.manage(
            "shell", "-c", f"{migrate}; import scenarios; scenarios.{scenario}(*{arguments})"
        )


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def project_on_store(project, store_name, backend, namespace):
    if store_name == "sqlite":
        yield project
        return
    engine, user = ("postgresql", "jobyard") if store_name == "postgres" else ("mysql", "root")
    project.database |= {"ENGINE": f"django.db.backends.{engine}", "NAME": namespace, "USER": user}
    project.database |= {"HOST": "127.0.0.1", "PORT": backend.port, "CONN_MAX_AGE": None}
    if store_name == "mysql":  # Only this Python has mysqlclient. It may well have Django 5.2.
        if not find_spec("MySQLdb"):
            missing("mysqlclient")
        project.python = sys.executable
    backend.execute(f"CREATE DATABASE {namespace}")
    yield project
    backend.execute(f"DROP DATABASE {namespace}")


@pytest.mark.stores("sqlite", "postgres", "mysql")
def test_jobs_commit_and_roll_back_with_the_transaction(project_on_store):
    project_on_store.play("transactions")


@pytest.mark.stores("postgres")
def test_a_stale_connection_costs_no_job_an_attempt(project_on_store):
    project_on_store.play("stale_connections")


@pytest.mark.stores("sqlite", "postgres", "mysql")
@pytest.mark.parametrize("kind", ["def", "threaded", "async"])
def test_what_a_job_leaves_behind_reaches_no_other(project_on_store, kind):
    project_on_store.settings["JOBYARD"] = {"INCLUDE": ["shop.leftovers"]}
    project_on_store.play("leftovers", kind)


@pytest.mark.stores("postgres")
@pytest.mark.parametrize(
    "scenario",
    [
        "leftovers_beside_a_running_job",
        "a_running_jobs_transaction",
        "a_neighbours_write_outlives_a_rollback",
        "a_neighbours_write_outlives_a_raw_rollback",
        "a_neighbour_iterates_on",
    ],
)
def test_an_async_job_ends_only_its_own_transaction(project_on_store, scenario):
    project_on_store.settings["JOBYARD"] = {"INCLUDE": ["shop.leftovers"]}
    project_on_store.play(scenario)


def test_housekeeping_is_submitted_outside_the_jobs_context(project):
    project.settings["JOBYARD"] = {"INCLUDE": ["shop.leftovers"]}
    project.play("housekeeping_is_no_part_of_a_job")


@pytest.mark.stores("sqlite", "postgres")
def test_the_projects_own_tests_leave_no_jobs(project_on_store):
    assert "Ran 19 tests" in project_on_store.manage("test", "--noinput")
    assert "there is no store" in project_on_store.manage("jobyard", "jobs", "list", code=1)


def test_a_worker_on_the_same_sqlite_file_fails_no_transaction(project):
    project.play("beside_a_busy_worker")


@pytest.mark.parametrize("settings", [{}, {"STORE": "sqlite:///other.db"}])
def test_code_written_for_django_tasks_runs_unchanged(project, settings):
    project.settings["JOBYARD"] = settings
    project.play("django_tasks")


@pytest.fixture
def project_beside_store(project, url, namespace):
    project.settings["JOBYARD"] = {"STORE": url, "NAMESPACE": namespace}
    project.python = sys.executable  # Only this Python has the Redis driver.
    return project


@pytest.mark.stores("redis")
def test_another_store_gets_jobs_at_the_commit(project_beside_store):
    project_beside_store.play("after_the_commit")


@pytest.mark.stores("redis")
@pytest.mark.parametrize(
    "scenario",
    [
        "handles_follow_a_unique_key",
        "hooks_run_at_the_call",
        "a_swapped_store",
        "a_full_queue_at_the_commit",
        "autocommit_off",
        "a_callback_that_raises",
    ],
)
def test_jobs_that_wait_for_the_commit(project_beside_store, scenario):
    project_beside_store.play(scenario)


@pytest.mark.stores("redis")
def test_another_store_follows_atomic_requests(project_beside_store):
    project_beside_store.database["ATOMIC_REQUESTS"] = True
    project_beside_store.play("atomic_requests")


@pytest.mark.stores("redis")
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_an_outage_at_the_commit_is_raised(project, own_backend, fault):
    project.settings["JOBYARD"] = {"STORE": own_backend.url_for("jobyard")}
    project.python = sys.executable
    getattr(own_backend.server, fault)()
    project.play("an_outage_at_the_commit")


def test_a_broker_gets_jobs_at_the_commit(project):
    project.python = sys.executable  # Only this Python has pika.
    with running_rabbitmq() as rabbit, closing(App("memory://", broker=rabbit.url)) as app:
        project.settings["JOBYARD"] = {"STORE": rabbit.url}
        with app.worker(["none"]):
            wait_until(lambda: rabbit.look("jobyard.jobs.0"))
            project.play("by_the_broker")
            wait_until(lambda: list(app.jobs()) and not app.backend.has_jobs_on_the_way())
        assert [job.params for job in app.jobs()] == [{"order_id": 2}]


def test_call_command_reaches_another_store(project):
    project.settings["JOBYARD"] = {"STORE": "sqlite:///other.db"}
    project.play("after_the_commit")
    call = "from django.core.management import call_command as c; c('jobyard', 'queues', 'list')"
    assert "default" in project.manage("shell", "-c", call)


def test_map_runs_a_function_that_uses_the_models(project):
    project.manage("migrate", "--run-syncdb")
    (project.folder / "ids.txt").write_text("7")
    project.manage("jobyard", "map", "shop.tasks:ship", "-n", "1", "-i", "ids.txt", "-o", "out")
    assert json.loads((project.folder / "out").read_text())["result"] == 0


@pytest.mark.parametrize("disables", [False, True])
def test_the_projects_logging_gets_jobyards_lines_and_keeps_its_handlers(project, disables):
    project.settings["LOGGING"] = {
        "version": 1,
        "disable_existing_loggers": disables,
        "formatters": {"ours": {"format": "OURS %(name)s %(job_id)s %(message)s"}},
        "handlers": {
            "console": {"class": "logging.StreamHandler", "formatter": "ours"},
            "file": {"class": "logging.FileHandler", "filename": "app.log", "formatter": "ours"},
        },
        "root": {"handlers": ["console", "file"]},
    }
    id = project.manage("jobyard", "enqueue", "ship", '{"order_id": 1}').strip()  # No such table.
    console = project.manage("jobyard", "worker", "--burst")
    for log in (console, (project.folder / "app.log").read_text()):
        assert log.count("OURS jobyard None worker") == log.count(f"OURS jobyard {id} job") == 1
        assert log.count("in ship") == 1


def test_a_misspelt_setting_is_named(project):
    project.settings["JOBYARD"] = {"NAMESPCE": "shop"}
    assert "did you mean 'namespace'?" in project.manage("check", code=1)
