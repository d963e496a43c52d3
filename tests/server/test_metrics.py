"""What Prometheus reads from the service's /metrics."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jobyard.server.operations.leases import decode_lease

pytestmark = pytest.mark.xdist_group("service")


def metric(api, name, **labels):
    families = text_string_to_metric_families(api.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    [value] = [one.value for one in samples if (one.name, one.labels) == (name, labels)]
    return value


def test_claimable_jobs_leave_out_what_no_worker_could_start(api, word):
    def claimable():
        return metric(api, "jobyard_claimable_jobs", queue=word)

    for fields in ({}, {}, {}, {"delay": 999}):
        api.create("foreign", queue=word, **fields)
    assert claimable() == 3
    api.ok("PATCH", f"/api/queues/{word}/limits", json={"concurrency": 2})
    assert claimable() == 2
    assert len(api.claim(word)) == 1
    assert claimable() == 1
    api.ok("POST", f"/api/queues/{word}/pause")
    assert claimable() == 0


def test_the_histograms_count_the_runs_of_remote_workers(api, word):
    for _ in range(3):
        api.create(word, queue=word)
    completed, failed, unstarted = api.claim(word, max_jobs=3)
    assert api.report("complete", completed) == api.report("fail", failed, retry=False) == "ok"
    assert api.report("release", unstarted) == "ok"
    for name in ("jobyard_run_seconds", "jobyard_wait_seconds"):
        assert metric(api, f"{name}_count", task=word) == 2
        assert metric(api, f"{name}_bucket", task=word, le="300.0") == 2
        assert metric(api, f"{name}_bucket", task=word, le="+Inf") == 2
        assert 0 < metric(api, f"{name}_sum", task=word) < 600


def test_a_lease_from_a_clock_that_is_ahead_gives_no_negative_run_time(api, word):
    api.create("foreign", queue=word)
    lease = decode_lease(api.claim(word)[0]["lease"], "lease")
    lease.given_at += 3600
    lease.note_run_time()
    assert lease.job.run_time == 0
