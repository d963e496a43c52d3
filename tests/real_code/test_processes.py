"""Recycling, preloading and several loops, and what a runner does before it is ready."""

import gzip
import os
import signal
from collections import Counter

import pytest

from jobyard import JobFailed
from tests.support.processes import family, is_alive
from tests.support.waiting import DEADLINE, wait_until

KINDS = """
    @app.task(name="def")
    def plain() -> int:
        return os.getpid()

    @app.task(name="async")
    async def in_loop() -> int:
        return os.getpid()

    @app.task(name="threaded", threaded=True)
    def on_thread() -> int:
        return os.getpid()
"""

DYING = """
    if "worker" in sys.argv:
        worker = os.getpid()
        os.register_at_fork(after_in_child=lambda: os.getppid() == worker or os._exit(0))
"""


@pytest.mark.parametrize("preload", [(), ("--preload",)])
def test_max_jobs_replaces_each_runner_on_the_job_and_costs_no_attempt(project, preload):
    tasks = project.load(KINDS)
    jobs = [
        one.enqueue() for one in (tasks.plain, tasks.in_loop, tasks.on_thread) for _ in range(6)
    ]
    project.burst("--max-jobs", "3", *preload)

    assert set(Counter(job.result(0) for job in jobs).values()) == {3}
    assert {(job.info().attempts, len(job.info().errors)) for job in jobs} == {(0, 0)}


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_max_memory_replaces_a_runner_once_its_job_has_ended(project, kind):
    tasks = project.load(f"""
        kept = []

        @app.task(max_attempts=1)
        {kind} leak(megabytes: int) -> int:
            kept.append(b"x" * megabytes * 2**20)
            return os.getpid()
    """)
    project.start("--max-memory", "200")
    pids = [tasks.leak.enqueue(size).result(DEADLINE) for size in (0, 0, 250, 0, 0)]
    assert pids[0] == pids[1] == pids[2] != pids[3] == pids[4]
    wait_until(lambda: not is_alive(pids[0]), "the old runner to leave")


def test_preload_imports_once_and_its_runners_are_stopped_and_replaced_like_any(project):
    tasks = project.load(
        KINDS
        + """
    note("imported")

    @app.task(max_attempts=1, timeout=0.3)
    def hang() -> None:
        time.sleep(600)

    @app.task(max_attempts=1)
    def crash() -> None:
        os._exit(7)

    @app.task
    def parent() -> int:
        return os.getppid()
    """
    )
    worker = project.start("--preload")
    with pytest.raises(JobFailed, match="Timeout"):
        tasks.hang.enqueue().result(DEADLINE)
    with pytest.raises(JobFailed, match="exited with code 7"):
        tasks.crash.enqueue().result(DEADLINE)
    assert tasks.in_loop.enqueue().result(DEADLINE) != worker.pid
    assert len(project.notes("imported")) == 2  # Here, and in the worker.

    os.kill(tasks.parent.enqueue().result(DEADLINE), signal.SIGKILL)
    with pytest.raises(JobFailed, match="Crash"):
        tasks.crash.enqueue().result(DEADLINE)
    assert tasks.parent.enqueue().result(DEADLINE) == worker.pid
    assert "runners now import it" in worker.log.read_text()


def test_a_preloaded_workers_processes_die_with_it(project):
    tasks = project.load(KINDS)
    worker = project.start("--preload")
    pids = {one.enqueue().result(DEADLINE) for one in (tasks.plain, tasks.in_loop)}
    all_pids = family(worker.pid)
    assert pids < set(all_pids)
    worker.kill()
    worker.wait()
    wait_until(lambda: not any(map(is_alive, all_pids)), "its processes to end")


def test_loops_share_the_concurrency(project):
    tasks = project.load("""
        @app.task
        async def wait() -> None:
            note("started", os.getpid())
            await await_at("end")
    """)
    jobs = [tasks.wait.enqueue() for _ in range(9)]
    project.start("--loops", "3", "--concurrency", "6")
    started = Counter(pid for (pid,) in project.wait_for_notes("started", 6))
    assert list(started.values()) == [2, 2, 2]
    project.open_gate("end")
    assert [job.result(DEADLINE) for job in jobs] == [None] * 9


@pytest.mark.parametrize("task", ["def", "async def"])
@pytest.mark.parametrize("resource", ["def", "async def"])
def test_resources_open_before_the_runner_is_ready(project, task, resource):
    tasks = project.load(f"""
        @app.resource
        {resource} model():
            note("opening")
            wait_at("opened")
            yield 1

        @app.resource
        def unused():
            note("unused", model.get())
            yield

        @app.task(max_attempts=1)
        {task} predict() -> int:
            return model.get()
    """)
    job = tasks.predict.enqueue()
    worker = project.start_with_health()
    project.wait_for_notes("opening")
    assert not worker.is_ready()
    assert job.info().state == "ready"
    project.open_gate("opened")
    assert job.result(DEADLINE) == 1
    wait_until(worker.is_ready)
    assert (project.notes("opening"), project.notes("unused")) == ([[]], [[1]])


def test_a_low_limit_on_open_files_gives_fewer_runners_and_one_line(project):
    tasks = project.load("""
        @app.task
        def wait() -> None:
            wait_at("end")
    """)
    jobs = [tasks.wait.enqueue() for _ in range(16)]
    worker = project.start(processes=16, prefix=["prlimit", "--nofile=64"])
    wait_until(lambda: "ulimit -n" in worker.log.read_text())
    project.open_gate("end")
    assert [job.result(DEADLINE) for job in jobs] == [None] * 16
    (_, line) = worker.log.read_text().splitlines()
    assert "the limit of 64 open files" in line


def test_recycling_spends_none_of_a_queues_rate(project):
    settings = '{"limits": {"default": Limits(rate=9, per=3600)}}'
    tasks = project.load(KINDS + "    time.sleep(0.4)", settings=settings)
    jobs = [tasks.in_loop.enqueue() for _ in range(9)]
    project.start("--max-jobs", "3")
    assert len({job.result(DEADLINE) for job in jobs}) == 3


def test_a_memory_limit_that_a_fresh_runner_is_over_replaces_none(project):
    tasks = project.load(KINDS)
    worker = project.start("--max-memory", "1")
    for task in (tasks.plain, tasks.in_loop):
        assert len({task.enqueue().result(DEADLINE) for _ in range(3)}) == 1
    assert "a fresh runner already holds" in worker.log.read_text()


def test_preload_keeps_the_imports_temporary_folder_and_file(project):
    tasks = project.load("""
        import tempfile
        folder, file = tempfile.TemporaryDirectory(), tempfile.NamedTemporaryFile()
        app.queues()

        @app.task
        def look() -> tuple[int, bool]:
            return os.getpid(), os.path.isdir(folder.name) and os.path.exists(file.name)
    """)
    worker = project.start("--preload", "--max-jobs", "1")
    pid, _ = tasks.look.enqueue().result(DEADLINE)
    wait_until(lambda: not is_alive(pid))
    assert tasks.look.enqueue().result(DEADLINE)[1]
    assert "--preload is off" not in worker.log.read_text()
    tasks.folder.cleanup()
    tasks.file.close()


@pytest.mark.parametrize(
    ("left", "named"),
    [
        ("Thread(target=time.sleep, args=[600], name='T', daemon=True).start()", "the thread T"),
        ("create_connection(server.getsockname())", "a connection to 127.0.0.1:"),
        ("connect(':memory:')", "an SQLite connection"),
        ("ProcessPoolExecutor(2)", "a pipe"),
        ("Pipe()", "a pipe"),
        ("subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=subprocess.PIPE)", "a pipe"),
    ],
)
def test_an_import_that_runners_cannot_share_is_not_preloaded(project, left, named):
    tasks = project.load(f"""
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import Pipe
        from socket import create_connection, create_server
        from sqlite3 import connect
        from threading import Thread

        importer = os.getpid()
        if "pytest" not in sys.modules:
            server = create_server(("127.0.0.1", 0))
            kept = {left}

        @app.task
        def has_imported() -> bool:
            return importer == os.getpid()
    """)
    job = tasks.has_imported.enqueue()
    assert f"cannot share what the import has left: {named}" in project.burst("--preload")
    assert job.result(0)


@pytest.mark.parametrize("flags", [(), ("--preload", "--max-jobs", "2")])
@pytest.mark.parametrize("threaded", [False, True])
def test_a_modules_open_file_is_flushed_as_a_runner_exits(project, flags, threaded):
    tasks = project.load(f"""
        if "pytest" not in sys.modules:
            out = open("out.txt", "a")

        @app.resource
        def watcher():
            yield threading.Thread(target=lambda: time.sleep(600), daemon=True).start()

        @app.task(threaded={threaded})
        def write() -> None:
            out.write("line\\n")
    """)
    tasks.app.enqueue_many([tasks.write.spec()] * 5)
    project.burst(*flags)
    assert (project.folder / "out.txt").read_text() == "line\n" * 5


def test_a_file_that_threaded_jobs_wrote_is_closed_as_their_runner_exits(project):
    tasks = project.load("""
        import gzip

        @functools.cache
        def out():
            return gzip.open("out.gz", "wt")

        @app.task(threaded=True)
        def write() -> None:
            out().write("line")
    """)
    tasks.write.enqueue()
    project.burst()
    assert gzip.decompress((project.folder / "out.gz").read_bytes()) == b"line"


def test_a_pool_that_met_the_limit_on_open_files_grows_again(project):
    tasks = project.load("""
        @app.task
        async def wait() -> None:
            await await_at("end")
    """)
    flags = ("--loops", "3", "--max-jobs", "1", "--preload")
    worker = project.start(*flags, prefix=["prlimit", "--nofile=90"])
    jobs = [tasks.wait.enqueue() for _ in range(12)]
    wait_until(lambda: "ulimit -n" in worker.log.read_text())
    project.open_gate("end")
    assert [job.result(DEADLINE) for job in jobs] == [None] * 12
    wait_until(lambda: len(family(worker.pid)) == 5, "the fork server and three runners")


def test_a_forked_runner_that_dies_at_once_is_a_failed_start(project):
    tasks = project.load(KINDS + DYING)
    tasks.plain.enqueue()
    assert "exited with code 0" in project.burst("--preload", code=1)


def test_an_async_resource_that_a_sync_one_uses_opens_on_the_tasks_loop(project):
    tasks = project.load("""
        @app.resource
        def client():
            yield pool.get()

        @app.resource
        async def pool():
            yield asyncio.get_running_loop()

        @app.task
        async def is_same() -> bool:
            return client.get() is asyncio.get_running_loop()
    """)
    job = tasks.is_same.enqueue()
    project.burst()
    assert job.result(0)
