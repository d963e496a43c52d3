"""Each task's runs, failures, run time and waiting time."""

import json
import random

import pytest

from jobyard.client import task_stats
from jobyard.model.run_stats import Histogram
from jobyard.model.times import DAY, MINUTE, SECOND
from jobyard.stores.entries import EntryKind
from tests.support.runs import runs_of
from tests.support.waiting import wait_until


def test_quantiles_are_near_and_the_size_is_bounded():
    chance, whole, everything = random.Random(1), Histogram(), []
    for size in (0, 1, 7, 50_000):
        part, durations = Histogram(), [int(chance.lognormvariate(10, 3)) for _ in range(size)]
        everything += durations
        part.add(durations)
        whole.merge(part)
    everything.sort()
    assert (whole.count(), whole.seconds) == (len(everything), sum(everything) / SECOND)
    assert whole.count(25_000) == sum(one <= 25_000 for one in everything)
    assert len(whole.buckets) < 100
    for share in (0.5, 0.95):
        exact = everything[int(share * len(everything))] / SECOND
        assert whole.quantile(share) == pytest.approx(exact, rel=0.2)


def test_each_period_has_its_own_runs_and_a_repeated_write_counts_once(app):
    history, now = app.store.task_history, app.store.queries.now()
    for age, id in (
        (0, "a"),
        (0, "a"),
        (0, "b"),
        (90 * MINUTE, "c"),
        (3 * DAY, "d"),
        (8 * DAY, "e"),
    ):
        runs = {"slow": runs_of(2, 2, 60, failures=1), "é/other": runs_of(0.001)}
        assert history.add(runs, now - age, id)
    for period, writes in (("hour", 2), ("day", 3), ("week", 4)):
        slow, other = app.task_stats(period)
        assert (slow.runs, slow.failures, other.runs) == (3 * writes, writes, writes)
        assert (slow.run_p50, slow.run_p95, slow.wait_p95) == (2, 60, 0)
    assert [
        one.runs
        for _, one in task_stats.over_time(task_stats.read(app.store, "day", "slow"), "slow")
        if one.runs
    ] == [
        3,
        6,
    ]
    kept = [one for page in app.store.transfer.entries(EntryKind.TASK_STATS) for one in page]
    assert kept and all(now < one.expires_at < now + 8 * DAY for one in kept)


def test_a_worker_counts_each_run_with_its_wait(fleet):
    fleet.enqueue("work", {"do": "sleep", "seconds": 0.3})
    fleet.enqueue("awork", {"do": "raise", "times": 1}, backoff=0, group="g")
    fleet.enqueue("twork", delay=0.1), fleet.enqueue("unknown")
    queries = fleet.app.store.queries
    since = queries.now()
    wait_until(lambda: queries.now() > since + 0.3 * SECOND)
    fleet.start("--burst").wait(60)
    awork, twork, work = fleet.app.task_stats()
    assert [(one.runs, one.failures) for one in (awork, twork, work)] == [(2, 1), (1, 0), (1, 0)]
    assert work.run_p50 >= 0.3
    (job,) = fleet.app.jobs(task="work")
    waited = (job.started_at - job.created_at).total_seconds()
    assert work.wait_p50 == pytest.approx(waited, abs=0.1)


@pytest.mark.stores("sqlite")
def test_timeouts_and_crashes_count_and_the_command_shows_them(fleet):
    fleet.enqueue("work", {"do": "deadlock"}, timeout=0.5, max_attempts=1)
    fleet.enqueue("once", {"do": "exit"})
    fleet.start()
    wait_until(lambda: len(fleet.app.task_stats()) == 2)
    once, work = json.loads(fleet.cli("tasks", "--json").stdout)
    assert (once["failures"], work["failures"]) == (1, 1) and work["run_p95"] >= 0.5
    assert "1 (100.0%)" in fleet.cli("tasks", "work", "--period", "week").stdout
    assert "No run" in fleet.cli("tasks", "other").stdout
