"""Why a job is not running."""

import contextlib

import pytest

from jobyard import App, Spec, pipeline
from jobyard.client.reasons import why_not_running
from jobyard.model import outcomes
from tests.dashboard.site import announce
from tests.support.driver import HOUR, Driver, backing_off, receiving


@pytest.fixture
def drive():
    with contextlib.closing(App("memory://")) as app:
        announce(app, "w1", ["default"])
        yield Driver(app.store)


def why(drive, name):
    return [one.text for one in why_not_running(drive.store, drive[name])]


def test_each_obstacle_of_a_queue_is_named(drive):
    drive.add(Spec("a"), Spec("b"), Spec("lost", queue="other"))
    assert why(drive, "b") == ["it waits for a free worker, with 1 more in its queue"]
    drive.limit(rate=1, per=60)
    drive.claim(1)
    assert why(drive, "a") == []
    assert why(drive, "b") == ["it waits for a free worker, or for its queue's rate of 1 per 60 s"]
    drive.limit(concurrency=1)
    assert why(drive, "b") == ["its queue is at its concurrency of 1"]
    drive.store.metadata.configure_queue("other", paused=True)
    assert why(drive, "lost") == [
        "its queue, other, is paused",
        "no worker serves its queue, other",
    ]


def test_each_obstacle_of_a_group_is_named(drive):
    drive.limit(group_rate=1, group_per=HOUR)
    drive.add(Spec("a", group="g"), Spec("b", group="g"), Spec("held", group="h"))
    drive.claim()
    [reason] = why_not_running(drive.store, drive["b"])
    assert reason.text == "it waits for its turn in its group, behind a, which is running"
    assert reason.job == drive.ids["a"]
    drive.complete("a")
    drive.claim()
    assert why(drive, "b") == ["its group is at its rate of 1 per 3600 s"]
    drive.limit_group("g", paused=True)
    assert why(drive, "b") == ["its group is paused"]
    drive.settle(outcomes.snoozed(drive.held["held"], HOUR, holds_group=True))
    assert why(drive, "held") == ["it waits for its time", "its group is held"]


def test_each_wait_of_a_job_itself_is_named(drive):
    flow = pipeline(Spec("first"), Spec("second")).using(label="flow")
    drive.add(flow, Spec("signal"), Spec("retry"), Spec("new"), Spec("key", unique="k", debounce=0))
    drive.claim_when_due()
    drive.add(Spec("successor", unique="k", debounce=0))
    drive.wait_in("signal", receiving(0))
    drive.settle(
        backing_off(drive.held["retry"], 10**9), outcomes.unknown_task(drive.held["new"], 1)
    )
    for name, text in {
        "flow": "it waits for 2 of its members",
        "second": "it waits for its turn in its flow",
        "signal": "it waits",
        "retry": "it waits to try again",
        "new": f"it was deferred by a worker that {outcomes.unknown_reason('new')}, and waits",
        "successor": "it waits for the end of the earlier job with its unique key",
    }.items():
        assert why(drive, name) == [text]
    drive.cancel("flow")
    assert why(drive, "flow") == ["it is cancelled, and waits for its members to stop"]
