"""What valet's HTTP clients rely on."""

from datetime import datetime

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("service")


def step(task, params=None, **fields):
    return {"name": task, "task_name": task, "task_params": params} | fields


def pipeline(api, *jobs, **fields):
    return api.ok("POST", "/api/pipelines", 202, json={"name": "line", "jobs": jobs} | fields)


def test_status_and_tasks(api):
    status = api.read("/api/status")
    assert status["job_queue_healthy"] is status["storage_healthy"] is True
    assert status.keys() >= {"time", "version"}
    assert "add" in api.read("/api/tasks/")["tasks"]


def test_a_job_from_creation_to_deletion(api):
    job = api.create("add", {"a": 1, "b": 2}, description="sum", timeout=30, unknown_field=1)
    sent = {"name": "a job", "description": "sum", "task_params": {"a": 1, "b": 2}, "timeout": 30}
    assert job.items() >= (sent | {"status": "PENDING", "state": "ready"}).items()
    assert not job.keys() & {"run_at", "started_at", "duration", "failure_reason", "pipeline_id"}
    done, path = api.ended(job), f"/api/jobs/{job['id']}"
    assert done.items() >= (sent | {"status": "COMPLETED"}).items()
    assert type(done["duration"]) is type(done["timeout"]) is int
    assert done["created_at"].endswith("Z") and "run_at" not in done
    assert api.read(f"{path}/results") == {"job_id": job["id"], "metadata": 3}

    api.ok("PATCH", path, 204, json={"name": "renamed"})
    assert api.read(path)["name"] == "renamed" and "description" not in api.read(path)
    api.refusal("PATCH", path, 400, content=b'{"name": ')
    assert api.read(path)["name"] == "renamed"

    api.ok("DELETE", f"{path}/results", 204)
    gone = f"job result with ID: {job['id']} not found"
    assert api.refusal("GET", f"{path}/results", 404) == gone
    api.ok("DELETE", path, 204)
    for method in ("GET", "PATCH", "DELETE"):
        assert api.refusal(method, path, 404, json={}) == f"job with ID: {job['id']} not found"


@pytest.mark.parametrize("value", [0, False, "", [], {}, 2**70, None])
def test_only_a_null_result_is_left_out(api, value):
    job = api.create("echo", {"value": value})
    result = api.read(f"/api/jobs/{job['id']}/results", wait=60)
    assert result == {"job_id": job["id"]} | ({} if value is None else {"metadata": value})


def test_a_failure_and_its_result(api):
    job = api.ended(api.create("refuse"))
    assert (job["status"], job["failure_reason"]) == ("FAILED", "no use") and "duration" in job
    path = f"/api/jobs/{job['id']}/results"
    assert api.read(path) == {"job_id": job["id"], "error": "no use"}
    api.ok("DELETE", path, 204)
    api.refusal("GET", path, 404)
    api.refusal("DELETE", path, 404)


@pytest.mark.parametrize(
    ("sent", "utc"),
    [
        ("2099-06-06T15:04:05+02:00", "2099-06-06T13:04:05Z"),
        ("2099-06-06T15:04:05.999", "2099-06-06T15:04:05.999Z"),
        ("2099-06-06T15:04:05.123456000Z", "2099-06-06T15:04:05.123456Z"),
    ],
)
def test_a_future_job_is_pending(api, sent, utc):
    job = api.create("echo", run_at=sent, timeout=-1)
    assert job["run_at"].endswith("+02:00" if "+" in sent else "Z") and "timeout" not in job
    stored = api.read(f"/api/jobs/{job['id']}")
    assert (stored["status"], stored["state"], job["state"]) == ("PENDING", *["scheduled"] * 2)
    assert datetime.fromisoformat(stored["run_at"]) == datetime.fromisoformat(utc)
    api.refusal("GET", f"/api/jobs/{job['id']}/results", 404)
    cancelled = api.ok("POST", f"/api/jobs/{job['id']}/cancel")
    assert (cancelled["status"], cancelled["failure_reason"]) == ("FAILED", "cancelled")


def test_a_past_time_runs_at_once(api):
    job = api.ended(api.create("echo", run_at="2022-06-06T15:04:05Z"))
    assert job["run_at"] == "2022-06-06T15:04:05Z" and "scheduled_at" in job


@pytest.mark.parametrize(
    ("path", "body", "start"),
    [
        ("jobs", {}, "name, task_name required"),
        ("jobs", {"task_name": "echo"}, "name required"),
        ("jobs", {"run_at": "soon"}, "run_at must be"),
        ("jobs", step("nope"), "nope is not a valid task name"),
        ("pipelines", {}, "name, jobs required"),
        ("pipelines", {"jobs": [{}]}, "name, task_name required"),
        ("pipelines", {"jobs": [step("nope")]}, "nope is not a valid task name"),
        (
            "pipelines",
            {"name": "p", "jobs": [step("echo")]},
            "jobs: a pipeline should have at least 2",
        ),
        ("pipelines", {"name": "p", "jobs": [step("echo"), step("add")]}, "jobs[1]: task_params"),
    ],
)
def test_refusals_in_valets_words(api, path, body, start):
    assert api.refusal("POST", f"/api/{path}", 400, json=body).startswith(start)


def test_lists_are_oldest_first_and_filtered_by_status(api, word):
    done = api.ended(api.create("echo", name=word))["id"]
    waiting = [api.create("echo", name=word, delay=999)["id"] for _ in range(2)]

    def listed(status):
        return [job["id"] for job in api.read("/api/jobs", label=word, status=status)["jobs"]]

    assert listed("") == [done, *waiting]
    assert (listed("pending"), listed("Completed"), listed("SCHEDULED")) == (waiting, [done], [])
    assert api.refusal("GET", "/api/jobs?status=odd", 400) == 'invalid status: "ODD"'


def test_a_pipeline_passes_results_only_to_steps_that_ask(api, word):
    steps = [step("add", {"a": 7}), step("previous", use_previous_results=True), step("previous")]
    line = pipeline(api, *steps, name=word)
    ids, path = [job["id"] for job in line["jobs"]], f"/api/pipelines/{line['id']}"
    done = api.read(path, wait=60)
    assert done["status"] == "COMPLETED" and "jobs" not in done
    assert done.keys() >= {"started_at", "completed_at", "duration"}
    for jobs in (line["jobs"], api.read(f"{path}/jobs")["jobs"]):
        assert [job.get("next_job_id") for job in jobs] == [*ids[1:], None]
        assert [job.get("use_previous_results") for job in jobs] == [None, True, None]
        assert {job["pipeline_id"] for job in jobs} == {line["id"]}
    assert [api.read(f"/api/jobs/{id}/results").get("metadata") for id in ids] == [7, 7, None]
    assert api.read(f"/api/jobs/{ids[0]}")["next_job_id"] == ids[1]
    assert [one["id"] for one in api.read("/api/pipelines", label=word)["pipelines"]] == [
        line["id"]
    ]
    assert api.read("/api/jobs", label=word) == {"jobs": []}

    assert "delete the pipeline" in api.refusal("DELETE", f"/api/jobs/{ids[0]}", 409)
    api.refusal("DELETE", f"/api/pipelines/{ids[0]}", 404)
    api.ok("PATCH", path, 204, json={"name": "new", "description": "words"})
    assert api.read(path)["description"] == "words"
    api.ok("DELETE", path, 204)
    assert api.refusal("GET", path, 404) == f"pipeline with ID: {line['id']} not found"
    api.refusal("GET", f"/api/jobs/{ids[0]}/results", 404)


def test_a_pipeline_is_in_progress_from_its_first_step_until_a_failure(api, word, tmp_path):
    gate = tmp_path / "gate"
    steps = [step("wait_for", {"path": str(gate)}), step("refuse"), step("echo")]
    path = f"/api/pipelines/{pipeline(api, *steps, name=word)['id']}"
    wait_until(lambda: api.read(path)["status"] == "IN_PROGRESS")
    assert api.read("/api/pipelines", label=word, status="in_progress")["pipelines"]
    assert not api.read("/api/pipelines", label=word, status="pending")["pipelines"]
    gate.touch()
    assert api.read(path, wait=60)["status"] == "FAILED"
    reasons = [job.get("failure_reason") for job in api.read(f"{path}/jobs")["jobs"]]
    assert reasons == [None, "no use", "cancelled"]


@pytest.mark.parametrize("at", ["2099-01-01T00:00:00Z", "2020-01-01T00:00:00Z"])
def test_a_pipelines_time_shows_on_its_first_job_only(api, at):
    line = pipeline(api, step("echo"), step("echo", run_at="2098-01-01T00:00:00Z"), run_at=at)
    path = f"/api/pipelines/{line['id']}"
    found = api.read(path, wait=0 if at > "2099" else 60)
    assert (found["status"], found["run_at"]) == ("PENDING" if at > "2099" else "COMPLETED", at)
    for jobs in (line["jobs"], api.read(f"{path}/jobs")["jobs"]):
        assert [job.get("run_at") for job in jobs] == [at, None]


def test_a_job_deleted_while_it_runs_is_stopped_and_gone(api, tmp_path):
    path = f"/api/jobs/{api.create('wait_for', {'path': str(tmp_path / 'never')})['id']}"
    wait_until(lambda: api.read(path)["status"] == "IN_PROGRESS")
    api.ok("DELETE", path, 204)
    wait_until(lambda: api.get(path).status_code == 404)
