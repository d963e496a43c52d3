"""`app.testing()`."""

import asyncio
import threading
from datetime import timedelta

import pytest

from jobyard import App, JobFailed, JobyardError, Limits, Snooze, Spec, current, pipeline


def test_jobs_go_to_a_fresh_store_and_run_in_this_thread_skipping_waits(tmp_path):
    app = App(f"sqlite:///{tmp_path}/real.db", limits={"default": Limits(rate=1, per=3600)})

    @app.task
    def flaky(n: int) -> int:
        if current().attempt < current().max_attempts:
            raise OSError
        return threading.get_ident()

    with app.testing() as t:
        jobs = [flaky.using(delay=timedelta(days=3)).enqueue(n) for n in range(2)]
        assert [job.params for job in t.enqueued(flaky)] == [{"n": 0}, {"n": 1}]
        assert t.run() == 6
        assert [job.result(0) for job in jobs] == [threading.get_ident()] * 2
    with app.testing() as t:
        assert t.enqueued() == []
    assert list(tmp_path.iterdir()) == []


def test_call_runs_one_task_with_a_given_context(app):
    @app.task
    async def step(n: int) -> tuple[int, int]:
        if n < 0:
            raise Snooze(5)
        return current().previous(int) + n, current().attempt

    with app.testing() as t:
        assert t.call(step.spec(1), previous=2, attempt=3) == (3, 3)
        with pytest.raises(Snooze):
            t.call(step.spec(-1))
        with pytest.raises(JobyardError, match="no step before"):
            t.call(step.spec(1))
        assert t.enqueued() == []
    with pytest.raises(JobyardError, match="only inside a job"):
        current()


def test_it_works_inside_an_async_test(app):
    @app.task
    async def one() -> int:
        return 1

    async def test():
        with app.testing() as t:
            job = await one.aenqueue()
            t.run()
            return await job.aresult(0)

    assert asyncio.run(test()) == 1


def test_a_follow_up_sees_its_cause_and_a_flow_names_its_culprit(app):
    causes = []

    @app.task
    def alert():
        causes.append(current().cause)

    @app.task(max_attempts=1, on_failure=alert.spec())
    def broken():
        raise KeyError("why")

    with app.testing() as t:
        flow = app.enqueue(pipeline(pipeline(broken.spec()), alert.spec()))
        t.run()
        with pytest.raises(JobFailed, match=r"because job \S+ \(broken\) failed: KeyError: 'why'"):
            flow.result()
    assert [(cause.task, cause.state) for cause in causes] == [("broken", "failed")]


def test_an_unknown_task_fails_after_a_day(app):
    with app.testing() as t:
        job = app.enqueue(Spec("nobody"))
        t.run()
        info = job.info()
    assert ([error.type for error in info.errors], info.attempts) == (["UnknownTask"], 0)
    assert timedelta(days=1) <= info.finished_at - info.created_at < timedelta(days=1, minutes=5)


def test_a_long_chain_of_returned_specs_has_the_last_result(app):
    @app.task
    def count(n: int) -> Spec[int] | int:
        return count.spec(n + 1) if n < 2500 else n

    with app.testing() as t:
        job = count.enqueue(0)
        t.run()
        assert job.result(0) == 2500
        assert job.remove()
        assert t.enqueued() == []


def test_ctrl_c_ends_a_run_instead_of_failing_a_job(app):
    @app.task
    def interrupted() -> None:
        raise KeyboardInterrupt

    with app.testing() as t:
        interrupted.enqueue()
        with pytest.raises(KeyboardInterrupt):
            t.run()


def test_code_that_closes_the_app_does_not_end_the_test(tmp_path):
    app = App(f"sqlite:///{tmp_path}/real.db", spool=tmp_path / "spool.db")
    with app.testing() as t:
        app.enqueue(Spec("before"))
        app.close()
        app.enqueue(Spec("after"))
        assert [job.task for job in t.enqueued()] == ["before", "after"]
    assert list(tmp_path.iterdir()) == []
