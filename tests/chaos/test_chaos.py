"""Short campaigns, and the proof that their checker can fail."""

import pytest

from tests.chaos import faults
from tests.chaos.campaign import Campaign

pytestmark = pytest.mark.timeout(400)


@pytest.mark.stores("sqlite", "postgres")
def test_a_short_campaign_on_a_store_that_was_left_busy_harms_no_job(store_name, tmp_path):
    kinds = faults.kinds_for(store_name)
    sizes = {"jobs": 1500, "old_jobs": 500, "faults": len(kinds), "lease": 5, "workers": 3}
    report = Campaign(store_name, seed=1, **sizes).run(tmp_path)
    assert report.violations == {}
    assert report.jobs >= 2000
    assert report.faults.keys() >= {*kinds, "kill_release"}


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("broken", "fault", "check"),
    [
        ("token", "freeze_busy_worker", "each_job_has_one_outcome"),
        ("rescue", "kill_busy_worker", "every_accepted_job_ended"),
    ],
)
def test_the_checker_notices_a_broken_safeguard(
    store_name, tmp_path, monkeypatch, broken, fault, check
):
    monkeypatch.setenv("CHAOS_BROKEN", broken)
    sizes = {"jobs": 300, "faults": 1, "workers": 2, "lease": 1, "patience": 8}
    sabotaged = {"kinds": {fault: 1}, "app": "tests.chaos.sabotage:app"}
    assert check in Campaign(store_name, seed=1, **sizes, **sabotaged).run(tmp_path).violations
