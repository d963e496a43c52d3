"""Large jobs, backlogs and blockages, none of which may hold up other work."""

import os
import select
import subprocess
import sys

import pytest

from jobyard import JobFailed, Spec
from tests.support.backlog import pile_up
from tests.support.waiting import DEADLINE, wait_until

WATCHED = """
    @app.task(max_attempts=1)
    def hang(name: str) -> None:
        try:
            note("started", name)
            time.sleep(600)
        finally:
            note("stopped", name)
"""

COUNTED = """
    @app.task
    def count(n: int) -> None:
        note("ran", n)

    def claim(*arguments, real=app.store.transitions.claim):
        answer = real(*arguments)
        if answer.jobs:
            note("claimed", [job.task for job in answer.jobs])
        return answer

    app.store.transitions.claim = claim
"""


def test_large_async_jobs_each_cross_the_pipe_and_run_once(project):
    tasks = project.load("""
        @app.task
        async def measure(text: str) -> int:
            note("ran")
            return len(text)
    """)
    jobs = [tasks.measure.enqueue("x" * 4_000_000) for _ in range(40)]
    project.burst()
    assert [job.result(0) for job in jobs] == [4_000_000] * 40
    assert len(project.notes("ran")) == 40


@pytest.mark.parametrize(("slow", "quick"), [("def", "async def"), ("async def", "def")])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_backlog_for_one_pool_holds_up_no_job_of_the_other(project, slow, quick, by_name):
    tasks = project.load(f"""
        @app.task(name="backlog")
        {slow} slow() -> None:
            {"wait_at" if slow == "def" else "await await_at"}("never")

        @app.task
        {quick} quick() -> str:
            return "done"
    """)
    if by_name:  # No worker has yet said which pool the task is for.
        pile_up(tasks.app.store, 5000)
    else:
        tasks.app.enqueue_many(tasks.slow.spec() for _ in range(5000))
    job = tasks.quick.enqueue()
    project.start("--concurrency", "2")
    assert job.result(DEADLINE) == "done"


def test_many_jobs_of_an_unknown_task_fall_due_again_spread_out(project):
    tasks = project.load(WATCHED)
    pile_up(tasks.app.store, 40_000)
    tasks.hang.using(priority=-1).enqueue("known")
    project.start()
    project.wait_for_notes("started")
    newest = next(iter(tasks.app.jobs(task="backlog")))
    (last,) = wait_until(lambda: [j for j in tasks.app.store.queries.get([newest.id]) if j.notes])
    assert last.due_at - last.created_at > 19 * 10**6


@pytest.mark.parametrize("concurrency", [None, 1])
def test_known_jobs_start_in_order_before_a_backlog_of_unknown_ones_is_deferred(
    project, concurrency
):
    tasks = project.load(COUNTED)
    for n in range(6):
        pile_up(tasks.app.store, 12_000)
        tasks.count.enqueue(n)
    tasks.app.queue("default").set_limits(concurrency=concurrency)
    project.start()
    project.wait_for_notes("ran", 6)
    assert project.notes("ran") == [[n] for n in range(6)]
    claimed = [task for (some,) in project.notes("claimed") for task in some]
    assert max(at for at, task in enumerate(claimed) if task == "count") < 12_000


@pytest.mark.parametrize("limits", [{"concurrency": 1}, {"concurrency": 4}, {"rate": 20}], ids=str)
def test_both_pools_reach_their_jobs_behind_unknown_ones_in_a_slow_limited_queue(project, limits):
    tasks = project.load(
        COUNTED
        + """
    @app.task
    async def count_in_loop(n: int) -> None:
        note("ran", n)

    def settle(*arguments, real=app.store.transitions.settle):
        time.sleep(0.02)
        return real(*arguments)

    app.store.transitions.settle = settle
    """
    )
    pile_up(tasks.app.store, 30_000)
    tasks.app.enqueue_many((tasks.count, tasks.count_in_loop)[n % 2].spec(n) for n in range(4))
    tasks.app.queue("default").set_limits(**limits)
    project.start()
    assert sorted(project.wait_for_notes("ran", 4)) == [[n] for n in range(4)]


def test_known_jobs_are_reached_behind_unknown_ones_in_each_of_two_queues(project):
    tasks = project.load(COUNTED)
    for n, queue in enumerate("ab"):
        pile_up(tasks.app.store, 60_000, queue=queue)
        tasks.count.using(queue=queue).enqueue(n)
    project.start("-q", "a", "-q", "b")
    project.wait_for_notes("ran", 2)
    claimed = [task for (some,) in project.notes("claimed") for task in some]
    assert max(at for at, task in enumerate(claimed) if task == "count") < 60_000


@pytest.mark.parametrize(
    "elsewhere", [lambda n: {"queue": "other"}, lambda n: {"group": str(n)}], ids=["queue", "group"]
)
def test_an_unknown_job_that_is_claimed_beside_a_window_is_deferred(project, elsewhere):
    tasks = project.load(COUNTED)
    pile_up(tasks.app.store, 6000)
    tasks.count.enqueue(0)
    tasks.app.enqueue_many(Spec("backlog", max_attempts=2, **elsewhere(n)) for n in range(6000))
    worker = project.start("-q", "default", "-q", "other")
    wait_until(lambda: sum(len(some) for (some,) in project.notes("claimed")) > 12_000)
    assert project.wait_for_notes("ran") == [[0]]
    assert "Traceback" not in worker.log.read_text()


def test_on_a_slow_store_few_unknown_jobs_are_claimed_again_before_a_known_one(project):
    tasks = project.load(
        WATCHED
        + """
    def claim(*arguments, real=app.store.transitions.claim):
        answer = real(*arguments)
        note("claimed", [job.task for job in answer.jobs])
        time.sleep(len(answer.jobs) / 2500)
        return answer

    app.store.transitions.claim = claim
    """
    )
    pile_up(tasks.app.store, 20_000)
    tasks.hang.using(priority=-1).enqueue("known")
    project.start()
    project.wait_for_notes("started")
    claimed = [task for (some,) in project.notes("claimed") for task in some]
    assert 20_000 <= claimed.index("hang") < 40_000


def test_jobs_are_stopped_while_the_loop_waits_for_the_store(project):
    tasks = project.load(
        WATCHED
        + """
    def settle(*arguments, real=app.store.transitions.settle):
        note("stuck")
        wait_at("store")
        return real(*arguments)

    app.store.transitions.settle = settle

    @app.task(max_attempts=1, timeout=2)
    async def slow() -> None:
        try:
            await await_at("never")
        finally:
            note("stopped", "timed out")

    @app.task
    async def quick() -> None:
        pass
    """
    )
    project.start()
    cancelled = tasks.hang.enqueue("cancelled")
    project.wait_for_notes("started")
    timed, _ = tasks.app.enqueue_many([tasks.slow.spec(), tasks.quick.spec()])
    project.wait_for_notes("stuck")
    cancelled.cancel()
    assert sorted(project.wait_for_notes("stopped", 2)) == [["cancelled"], ["timed out"]]
    project.open_gate("store")
    with pytest.raises(JobFailed, match="Timeout"):
        timed.result(DEADLINE)


def check_on_time(project, tasks):
    """A lease is renewed, a cancel is carried out, and a timeout fires."""
    job = tasks.hang.enqueue("cancelled")
    project.wait_for_notes("started")
    get = tasks.app.store.queries.get
    first = get([job.id])[0].lease_until
    wait_until(lambda: get([job.id])[0].lease_until > first, "a renewal")
    job.cancel()
    wait_until(lambda: job.info().state == "cancelled")
    with pytest.raises(JobFailed, match="Timeout"):
        tasks.hang.using(timeout=0.2).enqueue("timed").result(DEADLINE)


def test_jobs_are_looked_after_while_a_schedule_is_stuck(project):
    tasks = project.load(
        WATCHED
        + """
    app.schedule("often", Spec("tick").using(queue="ticks"), every=1)

    @app.on_enqueue
    def stuck(job):
        if job.task == "tick" and threading.current_thread().name == "jobyard-maintenance":
            note("stuck")
            wait_at("never")
    """
    )
    project.start()
    project.wait_for_notes("stuck")
    check_on_time(project, tasks)


def test_jobs_are_looked_after_while_a_log_handler_is_stuck(project):
    tasks = project.load(
        WATCHED
        + """
    class Stuck(logging.Handler):
        def emit(self, record):
            if "does not know" in record.getMessage():
                note("stuck")
                wait_at("never")

    if "worker" in sys.argv:
        logging.getLogger("jobyard").addHandler(Stuck())
    """
    )
    tasks.app.enqueue(Spec("newer"))
    worker = project.start()
    project.wait_for_notes("stuck")
    check_on_time(project, tasks)
    worker.terminate()
    assert worker.wait(DEADLINE) == 0


def test_a_stalled_log_pipe_stops_nothing_and_dropped_lines_are_counted(project):
    tasks = project.load(
        WATCHED
        + """
    @app.task
    def chatter(lines: int) -> None:
        for _ in range(lines):
            logging.warning("x" * 100)
    """
    )
    command = [sys.executable, "-m", "jobyard", "worker", "tasks:app", "--processes", "1"]
    where = {"cwd": project.folder, "env": project.fleet.env}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **where) as worker:
        try:
            tasks.chatter.enqueue(5000).result(DEADLINE)
            check_on_time(project, tasks)
            tasks.chatter.enqueue(7).result(DEADLINE)
            while select.select([worker.stderr], [], [], 0)[0]:
                os.read(worker.stderr.fileno(), 2**20)
            worker.terminate()
            assert b"WARNING jobyard 7 log lines were dropped" in worker.stderr.read()
        finally:
            worker.kill()


def test_leases_are_renewed_while_the_store_refuses_every_claim(project):
    tasks = project.load(
        WATCHED
        + """
    def claim(request, real=app.store.transitions.claim):
        if is_open("refuse"):
            note("refused")
            raise StoreUnavailable("it refuses claims")
        return real(request)

    app.store.transitions.claim = claim

    @app.task
    async def other() -> None: ...
    """
    )
    job, get = tasks.hang.enqueue("held"), tasks.app.store.queries.get
    project.start()
    project.wait_for_notes("started")
    project.open_gate("refuse")
    leases = set()
    wait_until(lambda: leases.add(get([job.id])[0].lease_until) or project.notes("refused")[12:])
    assert len(leases) > 3


def test_small_jobs_go_on_while_large_ones_hold_all_the_bytes_allowed(project):
    tasks = project.load("""
        @app.task(queue="large")
        async def hold(text: str) -> None:
            note("holding")
            await await_at("end")

        @app.task
        async def small() -> None: ...
    """)
    jobs = [tasks.hold.enqueue("x" * 4_000_000) for _ in range(40)]
    project.start()
    project.wait_for_notes("holding", 34)
    tasks.small.enqueue().result(DEADLINE)
    assert tasks.app.queue("large").stats().ready > 0
    project.open_gate("end")
    assert [job.result(DEADLINE) for job in jobs] == [None] * 40


@pytest.mark.parametrize(
    ("limits", "options"),
    [({"concurrency": 2}, ""), ({"rate": 1000}, ""), ({}, "rerun=False")],
    ids=["concurrency", "rate", "no-rerun"],
)
def test_jobs_that_need_a_free_slot_get_their_turn_beside_prefetched_ones(project, limits, options):
    tasks = project.load(f"""
        @app.task(queue="busy")
        def short():
            time.sleep(0.002)

        @app.task(queue="few", {options})
        def few():
            pass
    """)
    tasks.app.queue("few").set_limits(**limits)
    tasks.app.enqueue_many([tasks.short.spec()] * 10_000)
    project.start()
    busy = tasks.app.queue("busy")
    wait_until(lambda: busy.stats().completed > 200)
    for job in tasks.app.enqueue_many([tasks.few.spec()] * 20):
        job.result(DEADLINE)
    assert busy.stats().ready
