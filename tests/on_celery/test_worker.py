"""What Celery's worker and beat do besides running tasks."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from tests.support.driver import HOUR
from tests.support.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.stores("sqlite")

SIGNALS = """
    inherited = []
    on(signals.worker_init, lambda **_: inherited.append("set up"))
    for name in (
        "celeryd_init worker_init after_setup_logger worker_ready worker_process_init "
        "task_received task_prerun before_task_publish after_task_publish task_success "
        "task_postrun worker_shutting_down worker_process_shutdown worker_shutdown heartbeat_sent"
    ).split():
        on(getattr(signals, name), lambda name=name, **_: note("signal", name))

    class Base(celery.Task):
        def on_success(self, value, id, *_):
            if id in str(app.store.metadata.values([f"celery-result-celery-task-meta-{id}"])):
                note("signal", "on_success")

    @task(name="first", base=Base)
    def first():
        second.delay()
        return inherited, os.getpid()

    @task(name="second")
    def second():
        note("second", os.getpid())
"""


@pytest.mark.parametrize("flag", ["--burst", "--no-preload"])
def test_signals_and_settings(shop, project, flag):
    tasks = shop(SIGNALS, worker_max_tasks_per_child=1, worker_prefetch_multiplier=1)
    result = tasks.first.delay()
    worker = project.start(flag)
    inherited, pid = result.get(DEADLINE)
    assert inherited == ["set up"]
    assert project.wait_for_notes("second") != [[pid]]
    if flag != "--burst":
        worker.terminate()
    assert worker.wait(DEADLINE) == 0

    sent = [name for (name,) in project.notes("signal")]
    in_order = iter(sent)
    for name in [
        "celeryd_init",
        "worker_init",
        "after_setup_logger",
        "worker_ready",
        "worker_process_init",
        "task_received",
        "task_prerun",
        "before_task_publish",
        "after_task_publish",
        "on_success",
        "task_success",
        "task_postrun",
        "worker_process_shutdown",
        "worker_shutdown",
    ]:
        assert name in in_order, (name, sent)
    assert (sent.count("worker_init") == 1) == ("worker_shutting_down" not in sent)
    assert "worker_prefetch_multiplier, the signal heartbeat_sent" in worker.log.read_text()


def test_inspect_and_purge(shop, project):
    tasks = shop("""
        @task(name="gated")
        def gated(n):
            wait_at("on")

        native = app.task(name="native", queue="celery")(lambda: None)
    """)
    control = tasks.celery.control
    assert control.inspect().ping() is None
    project.start()
    running = tasks.gated.delay(7)
    (node,) = wait_until(control.inspect().ping)
    (active,) = wait_until(lambda: control.inspect().active()[node])
    assert (active["id"], active["name"], active["args"]) == (running.id, "gated", [7])
    assert {"add", "gated"} <= set(control.inspect(destination=node).registered())
    with pytest.raises(NotImplementedError, match="pool_grow"):
        control.pool_grow()

    tasks.gated.delay(1), tasks.gated.apply_async([2], countdown=HOUR)
    native = tasks.native.enqueue()
    assert control.purge() == 2
    assert {job.id for job in tasks.app.jobs()} == {running.id, native.id}


def test_periodic_tasks_become_schedules(shop, project):
    source = """
        @task(name="tick", bind=True)
        def tick(self, word):
            note("tick", word, self.request.id)

        unlucky = crontab(minute=30, hour=7, day_of_month=13, day_of_week="fri")
        celery.conf.beat_schedule = {
            "unlucky": {"task": "add", "schedule": unlucky, "args": [1]},
            "odd": {"task": "add", "schedule": 60, "relative": True},
        }
        celery.add_periodic_task(0.2, tick.s("often"), name="often")
    """
    tasks = shop(source, timezone="Asia/Tokyo")
    worker = project.start()
    words, ids = zip(*project.wait_for_notes("tick", 3), strict=True)
    assert (set(words), len(set(ids))) == ({"often"}, len(ids))
    often, unlucky = tasks.app.schedules()
    at = unlucky.next_at.astimezone(ZoneInfo("Asia/Tokyo"))
    assert (often.every, f"{at:%a %d %H:%M}") == (0.2, "Fri 13 07:30")
    assert at > datetime.now(at.tzinfo)
    assert "only `celery beat` fires the periodic task 'odd'" in worker.log.read_text()


@pytest.mark.parametrize("disabled", [False, True])
def test_a_periodic_task_is_in_a_group_only_while_rate_limits_apply(shop, disabled):
    source = """
        @task(name="poll", rate_limit="1/h")
        def poll():
            pass

        celery.conf.beat_schedule = {"poll": {"task": "poll", "schedule": 0.2}}
    """
    app = shop(source, worker_disable_rate_limits=disabled).app
    with app.worker(["none"]):
        jobs = wait_until(lambda: list(app.jobs(task="poll")))
    assert {job.group for job in jobs} == {None if disabled else "poll"}
