"""The command line, run for real."""

import json
import os
import pty
import re
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from jobyard import Spec, parallel, pipeline
from jobyard.stores.migrations import SCHEMA_VERSION
from tests.support.processes import ROOT, free_port
from tests.support.release import unpack_release
from tests.support.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.stores("sqlite")

APP = "tests.support.sample_app:app"
READING = [
    "jobs list",
    "jobs show mine",
    "queues list",
    "queues limit api",
    "workers",
    "schedules",
    "doctor",
]


def test_a_job_from_enqueue_to_removal(fleet):
    id = fleet.cli("enqueue", "work", '{"key": 1, "do": "fail"}', "--label", "mine").stdout.strip()
    fleet.start()
    assert fleet.cli("enqueue", "work", '{"key": ["a"]}', "--wait").stdout == '["a"]\n'

    (listed,) = json.loads(fleet.cli("jobs", "list", "--state", "failed", "--json").stdout)
    assert (listed["id"], listed["label"]) == (id, "mine")
    assert "Fail: no use" in fleet.cli("jobs", "list").stdout
    assert "in misbehave" in fleet.cli("jobs", "show", id).stdout
    assert str(fleet.workers[0].pid) in fleet.cli("workers").stdout

    fleet.cli("queues", "pause", "default")
    retried = fleet.cli("jobs", "retry", id, "nobody")
    assert (retried.returncode, retried.stdout.split()) == (
        1,
        [id, "retried", "nobody", "no", "such", "job"],
    )
    assert fleet.cli("jobs", "cancel", id).returncode == 0
    assert json.loads(fleet.cli("jobs", "remove", id, "--json").stdout) == {id: "ok"}


def test_the_variable_for_json_output_is_not_a_jobs_arguments(fleet):
    fleet.env["JOBYARD_JSON"] = "1"
    assert fleet.cli("enqueue", "work").returncode == 0
    assert [job["params"] for job in json.loads(fleet.cli("jobs", "list").stdout)] == [{}]


def test_an_enqueue_that_adds_nothing_says_so(fleet):
    first = json.loads(fleet.cli("enqueue", "work", "--unique", "key", "--json").stdout)
    again = fleet.cli("enqueue", "work", "--unique", "key")
    assert first["created"] is True and again.stdout.strip() == first["id"]
    assert f"nothing was added: job {first['id']} already has this unique key" in again.stderr


def test_queues_are_paused_and_limited(fleet):
    queue = fleet.app.queue("api")
    assert "creating a store at" in fleet.cli("queues", "pause", "api").stderr
    fleet.cli("queues", "limit", "api", "--rate", "10", "--per", "0.5", "--capacity", "7")
    assert "paused, rate 10 per 0.5 s, capacity 7" in fleet.cli("queues", "list").stdout
    fleet.cli("queues", "resume", "api")
    fleet.cli("queues", "limit", "api", "--rate", "off")
    stats = queue.stats()
    assert (stats.paused, stats.limits.rate, stats.limits.capacity) == (False, None, 7)


def test_a_flow_is_drawn_as_a_tree(fleet):
    flow = fleet.app.enqueue(pipeline(parallel([Spec("page")] * 60), Spec("merge")))
    lines = [
        line.rsplit("  ", 1)[0] for line in fleet.cli("jobs", "show", flow.id).stdout.splitlines()
    ]
    assert lines[-54:-51] == ["pipeline  blocked", "├── parallel  blocked", "│   ├── page  ready"]
    assert lines[-1] == "└── merge  blocked"


def test_a_job_with_steps_is_shown_signalled_and_retried(project):
    project.write(
        r"""
    @app.task
    def story():
        for n in range(50):
            current().step(f"\x1b[2J-{n}", str, "\x9b" * 500)
        current().receive("approval")
    """
    )
    fleet, job = project.fleet, project.fleet.enqueue("story")
    project.burst()
    assert fleet.cli("jobs", "send", job.id, "\x1b[2J", "-1", "--id", "one").returncode == 0
    text = fleet.cli("jobs", "show", job.id).stdout
    assert "the last 50 of 51" in text and "[402 characters cut]" in text
    assert re.search("approval +receive .* waiting +for a signal on 'approval'", text)
    assert text.endswith("  -1\n") and "\x1b" not in text and "\x9b" not in text
    shown = json.loads(fleet.cli("jobs", "show", job.id, "--json").stdout)
    assert (len(shown["steps"]), shown["waits_in"]["topic"]) == (51, "approval")
    assert [one["value"] for one in shown["signals"]] == [-1]

    job.cancel()
    refused = fleet.cli("jobs", "send", job.id, "approval")
    assert refused.returncode == 1 and "it has ended as cancelled" in refused.stderr
    assert fleet.cli("jobs", "retry", job.id, "--from-step", "\x1b[2J-2").returncode == 0
    assert len(job.steps()) == 2


def test_all_matching_jobs_are_retried_from_a_step(project):
    tasks = project.load("""
        def ship():
            if not is_open("carrier"):
                raise Fail("down")

        @app.task
        def order(n: int):
            current().step("pack", note, "packed", n)
            1 / n
            current().step("ship", ship)
    """)
    early, *others = (tasks.order.using(max_attempts=1).enqueue(n) for n in range(3))
    project.burst()
    project.open_gate("carrier")
    retry = ("jobs", "retry", "--task", "order", "--from-step", "ship")
    assert project.fleet.cli(*retry, input="n\n").returncode == 1
    assert project.fleet.cli(*retry, "--yes").stdout == "Retried 2 jobs.\n"
    project.burst()
    assert [job.info().state for job in (early, *others)] == ["failed", "completed", "completed"]
    assert len(project.notes("packed")) == 3


def test_schedules_are_listed_with_their_ticks(fleet):
    fleet.start(SAMPLE_EVERY="0.2")
    wait_until(fleet.events)
    (schedule,) = json.loads(fleet.cli("schedules", "--json").stdout)
    assert schedule["last_at"] < schedule["next_at"]
    assert "every 0.2 s" in fleet.cli("schedules").stdout


def test_doctor_names_a_queue_that_no_worker_serves(fleet):
    assert f"schema version {SCHEMA_VERSION}" in fleet.cli("migrate").stdout
    assert fleet.cli("doctor").returncode == 0
    fleet.enqueue("work", queue="orphan")
    found = fleet.cli("doctor")
    assert (found.returncode, "jobyard worker APP -q orphan" in found.stdout) == (1, True)


def test_reading_creates_no_store(fleet):
    fleet.env["JOBYARD_STORE"] = "sqlite:///typo.db"
    for command in READING:
        done = fleet.cli(*command.split())
        assert (done.returncode, "there is no store" in done.stdout + done.stderr) == (1, True)
    assert not list(fleet.folder.glob("typo.db*"))


def test_reading_leaves_an_old_store_to_jobyard_migrate(fleet):
    env = fleet.env
    fleet.env = env | {"PYTHONPATH": str(unpack_release(fleet.folder))}
    assert fleet.cli("enqueue", "work", "--id", "mine").returncode == 0
    fleet.env = env
    for command in READING:
        done = fleet.cli(*command.split())
        assert (done.returncode, "run jobyard migrate" in done.stdout + done.stderr) == (1, True)
    assert fleet.app.backend.store.admin.version() == 1
    fleet.cli("migrate")
    assert "mine" in fleet.cli("jobs", "list").stdout


def test_reading_stores_none_of_an_apps_limits(fleet):
    source = "from jobyard import App, Limits\napp = App(limits={'api': Limits(concurrency=1)})"
    (fleet.folder / "limited.py").write_text(source)
    fleet.enqueue("work", id="mine").cancel()
    for command in READING:
        assert fleet.cli(*command.split(), "--app", "limited.py").returncode == 0
    assert fleet.app.queue("api").stats().limits.concurrency is None


def test_what_users_wrote_stays_text(fleet):
    nasty = "\x1b[2J[bold]x\n\x9b"
    job = fleet.enqueue(nasty, {"a": nasty}, label=nasty, id=nasty, group=nasty, description=nasty)
    fleet.enqueue("work", {"do": "log"})
    worker = fleet.start("--burst")
    worker.wait(DEADLINE)
    commands = (["jobs", "list"], ["jobs", "show", job.id], ["jobs", "list", "--json"])
    for text in [worker.log.read_text(), *(fleet.cli(*words).stdout for words in commands)]:
        assert "[bold]x" in text
        assert not any(code in text for code in ("\x1b", "\x9b", "x\n"))


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_tasks_log_lines_name_its_job_and_success_is_silent(fleet, form):
    job = fleet.enqueue("awork", {"do": "log"})
    worker = fleet.start("--burst", JOBYARD_LOG_FORMAT=form)
    worker.wait(DEADLINE)
    started, logged = worker.log.read_text().splitlines()
    assert fleet.app.store.location in started
    if form == "json":
        assert (json.loads(logged)["job_id"], json.loads(logged)["task"]) == (job.id, "awork")
    else:
        assert f"[awork {job.id}] hello" in logged


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["worker", "nowhere:app"], "No module named 'nowhere'"),
        (["worker", "nowhere.py"], "no file nowhere.py"),
        (["worker", "tests.support.sample_app:ap"], "did you mean 'app'"),
        (["worker", "tests.support.sample_app:work"], "not a jobyard.App"),
        (["worker", "broken.py"], "broken.py, line 2"),
        (["worker", APP, "--store", "redsi://h"], "did you mean 'redis'"),
        (["worker", APP, "--store", "sqlite:///no/folder.db"], "unable to open"),
        (["worker", APP, "--store", "sqlite:///broken.py"], "not an SQLite database"),
        (["worker", APP, "--store", "memory://"], "private"),
        (["worker", APP, "--procesess", "2"], "--processes"),
        (["worker", APP, "--processes", "0"], "--processes"),
        (["worker", APP, "-q", "a b"], "queue name"),
        (["enqueue", "work", "[1]"], "JSON object"),
        (["enqueue", "wrok", "--app", APP], "did you mean 'work'"),
        (["jobs", "list", "--limit", "9" * 20], "Must be <="),
        (["jobs", "send", "nobody", "topic", "yes"], "double quotes"),
        (["jobs", "retry", "a", "b", "--from-step", "c"], "takes one job"),
        (["jobs", "show", "nobody"], "no job 'nobody'"),
    ],
)
def test_a_mistake_gets_one_clear_line(fleet, words, cause):
    (fleet.folder / "broken.py").write_text("x = 1\n1 / 0\n")
    fleet.app.store.admin.migrate()
    done = fleet.cli(*words)
    (line,) = done.stderr.splitlines()
    assert (done.returncode != 0, cause in line) == (True, True), line


def test_the_store_is_the_flag_then_the_apps_then_the_variable(fleet):
    (fleet.folder / "own.py").write_text("import jobyard\nq = jobyard.App('sqlite:///own.db')")
    assert "own.db" in fleet.cli("migrate", "--app", "own.py").stdout
    assert "flag.db" in fleet.cli("migrate", "--app", "own", "--store", "sqlite:///flag.db").stdout
    assert fleet.app.store.location in fleet.cli("migrate").stdout


def test_burst_draws_a_progress_bar_on_a_terminal(fleet):
    fleet.app.enqueue_many([Spec("work")] * 7)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "jobyard", "worker", APP, "--burst"]
    env = fleet.env | {"TERM": "xterm"}
    subprocess.run(command, env=env, stderr=terminal, timeout=DEADLINE, check=True)
    assert b"7/7" in b"".join(_drain(screen, terminal))


def _drain(screen, terminal):
    os.close(terminal)
    with open(screen, "rb", buffering=0) as file:
        try:
            yield from iter(lambda: file.read(4096), b"")
        except OSError:  # How Linux says that the other end has closed.
            return


@pytest.mark.parametrize("flag", ["--reload", "--reload=true"])
def test_reload_picks_up_changed_code(fleet, flag):
    source = "import os, jobyard\napp = jobyard.App(namespace=os.environ['SAMPLE_NAMESPACE'])\n"
    path = fleet.folder / "tasks.py"
    path.write_text(source + "app.task(name='version')(lambda: 1)")
    worker = fleet.start(flag, app="tasks.py")
    try:
        assert fleet.enqueue("version").result(DEADLINE) == 1
        path.write_text(source + "app.task(name='version')(lambda: 22)")
        wait_until(lambda: fleet.enqueue("version").result(DEADLINE) == 22)
    finally:
        worker.terminate()
        assert worker.wait(DEADLINE) == 0
    assert fleet.app.workers() == []


def test_health_and_metrics(fleet):
    port = free_port()

    def get(path, method="GET"):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", method=method)
        try:
            with urllib.request.urlopen(request) as answer:
                return answer.read().decode() or answer.reason
        except urllib.error.URLError:
            return ""

    held = fleet.enqueue("awork", {"gate": "on"})
    fleet.enqueue("work", {"do": "raise", "times": 1}, backoff=0)
    worker = fleet.start("--health-port", str(port))
    fleet.wait_for_start(held)
    wait_until(
        lambda: 'runs_total{outcome="completed",queue="default",task="work"} 1' in get("/metrics")
    )
    assert 'outcome="retried"' in get("/metrics")
    assert 'jobyard_jobs{queue="default",state="running"} 1' in get("/metrics")
    assert (get("/healthz"), get("/readyz")) == ("OK\n", "OK\n")
    assert get("/healthz", "HEAD") == "OK"
    worker.terminate()
    wait_until(lambda: not get("/readyz"))
    assert get("/healthz") == "OK\n"


def test_the_demo_digests_the_standard_library(store_name):
    demo = [sys.executable, ROOT / "examples" / "compress_stdlib.py"]
    files, sizes, _ = subprocess.check_output(demo, text=True).splitlines()
    assert int(files.split()[0].replace(",", "")) > 300
    assert "bytes compress to" in sizes
