"""The promises to a worker that speaks only HTTP."""

import asyncio
import contextlib
import json
import socket
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from starlette.testclient import TestClient

from jobyard import App, Spec
from jobyard.server import create_app
from jobyard.server.operations import Service, dispatcher, work
from jobyard.stores.contract import LARGE_ARGS
from tests.server.serving import TOKEN, TOKENS, Api, serving
from tests.support.waiting import wait_until

shared = pytest.mark.xdist_group("service")


class InProcess(Api, TestClient):
    pass


@pytest.fixture
def anywhere(app):
    """A service with no worker, on each store."""
    with InProcess(create_app(app, auth=False)) as client:
        yield client


def read(api, job):
    return api.read(f"/api/jobs/{job['id']}")


def test_a_flow_of_remote_steps(anywhere):
    api = anywhere
    steps = [{"task_name": "first", "task_params": {"n": 2**70}}, {"task_name": "second"}]
    flow = api.create(None, pipeline=steps, queue="far", timeout=99, group="g", meta={"k": "v"})
    [first] = api.claim("f*", wait=60, max_jobs=5, worker="w" * 40)
    assert first.items() >= {"task_params": {"n": 2**70}, "attempt": 1, "timeout": 99}.items()
    assert api.report("heartbeat", first, progress={"done": 1, "total": 3}) == "held"
    running = read(api, first)
    assert (running["progress"], running["worker"]) == ({"done": 1, "total": 3}, "w" * 40)
    assert api.report("fail", first, message="a\0b") == "ok"
    assert read(api, first)["errors"][0]["message"] == "a\\x00b"
    api.ok("POST", f"/api/jobs/{first['id']}/cancel")
    api.ok("POST", f"/api/jobs/{flow['id']}/retry")

    [again] = api.claim("far", wait=60)
    assert api.report("complete", first, result="stale") == "lost"
    assert api.report("complete", again, result=[1]) == "ok"
    [second] = api.claim("far", wait=60)
    assert second["previous"] == [1]
    assert api.report("complete", second, spawn={"task_name": "third", "queue": "far"}) == "ok"
    assert api.report("complete", api.claim("far", wait=60)[0], result="end") == "ok"
    assert api.ended(flow)["result"] == "end"
    assert [job["id"] for job in api.read("/api/pipelines")["pipelines"]] == [flow["id"]]


def test_results_can_be_deleted_on_every_store(anywhere):
    api = anywhere
    jobs = [api.create("t", queue="far") for _ in range(2)]
    done, failed = api.claim("far", max_jobs=2)
    assert (api.report("complete", done), api.report("fail", failed, retry=False)) == ("ok", "ok")
    for job in jobs:
        path = f"/api/jobs/{job['id']}/results"
        assert api.read(path)["job_id"] == job["id"]
        api.ok("DELETE", path, 204)
        api.refusal("GET", path, 404)
    api.ok("POST", f"/api/jobs/{failed['id']}/retry")
    api.report("fail", api.claim("far")[0], message="again", retry=False)
    assert api.read(path)["error"] == "again"


def test_a_claim_takes_many_small_jobs_but_few_large_ones(app, anywhere, monkeypatch):
    monkeypatch.setattr(dispatcher, "MOST_LARGE_JOBS", 2)
    small, large = (Spec("t", {"text": "x" * size}, queue="far") for size in (1, LARGE_ARGS))
    app.enqueue_many([small] * 5 + [large] * 3)
    assert [len(anywhere.claim("far", max_jobs=100, wait=60)) for _ in range(3)] == [5, 2, 1]


def test_jobs_that_would_overfill_an_answer_wait_for_the_next(anywhere, monkeypatch):
    monkeypatch.setattr(work, "_ANSWER_BYTES", 1500)
    api = anywhere
    members = [{"task_name": "t", "task_params": {"n": n}} for n in range(3)]
    api.create(None, pipeline=[{"task_name": "t"}, {"parallel": members}], queue="far")
    api.report("complete", api.claim("far", wait=60)[0], result="x" * 1000)
    for expected in ([0, 1], [2]):
        jobs = api.claim("far", max_jobs=100, wait=60)
        assert [job["task_params"]["n"] for job in jobs] == expected
        assert all((job["attempt"], job["previous"]) == (1, "x" * 1000) for job in jobs)


@shared
def test_racing_workers_get_each_job_once(api, word):
    def drain(_):
        seen = []
        while api.read(f"/api/queues/{word}")["completed"] < 200:
            jobs = api.claim(word, max_jobs=7, wait=0.3)
            api.ok("POST", "/api/work/complete", json={"jobs": jobs})
            seen += [job["id"] for job in jobs]
        return seen

    with ThreadPoolExecutor(6) as pool:
        results = pool.map(drain, range(6))
        body = {"jobs": [{"task_name": "t", "queue": word}] * 200}
        ids = api.ok("POST", "/api/batch/create", 202, json=body)["ids"]
        assert sorted(id for seen in results for id in seen) == sorted(ids)
    wait_until(lambda: any(word in one["queues"] for one in api.read("/api/workers")["workers"]))


@shared
def test_attempts_run_out_and_releases_spend_none(api, word):
    job = api.create("t", queue=word, max_attempts=2, backoff=0)
    for verb, fields, attempt in [
        ("release", {}, 1),
        ("release", {"reason": "snooze", "delay": 0.05}, 1),
        ("fail", {}, 1),
        ("fail", {"type": "TypeError", "message": "last"}, 2),
    ]:
        [held] = api.claim(word, wait=60)
        assert (held["attempt"], api.report(verb, held, **fields)) == (attempt, "ok")
    assert read(api, job)["failure_reason"] == "last"


@shared
def test_an_unknown_task_is_deferred_visibly(api, word):
    job = api.create("t", queue=word)
    api.report("release", api.claim(word)[0], reason="unknown_task")
    assert "does not know" in read(api, job)["note"] and "attempts" not in read(api, job)


@shared
def test_a_cancelled_job_runs_until_its_worker_has_stopped_it(api, word):
    job = api.create("t", queue=word)
    [held] = api.claim(word)
    assert api.ok("POST", f"/api/jobs/{job['id']}/cancel")["state"] == "running"
    assert api.report("heartbeat", held) == "cancelled"
    assert api.report("release", held, reason="cancelled") == "ok"
    assert (read(api, job)["state"], api.report("heartbeat", held)) == ("cancelled", "lost")


def test_a_job_is_taken_from_a_worker_that_ignores_its_cancel(anywhere, monkeypatch):
    monkeypatch.setattr(work, "_STOP_TIMEOUT", 50_000)
    api = anywhere
    job, behind = (api.create("t", queue="far", group="g", timeout=None) for _ in range(2))
    [held] = api.claim("far", wait=60)
    api.ok("POST", f"/api/jobs/{job['id']}/cancel")
    assert api.report("heartbeat", held) == "cancelled"
    wait_until(lambda: api.report("heartbeat", held) == "lost")
    assert (read(api, job)["state"], api.report("complete", held)) == ("cancelled", "lost")
    assert api.claim("far", wait=60)[0]["id"] == behind["id"]


@pytest.mark.stores("sqlite")
def test_an_app_that_was_shut_down_can_be_started_again(app):
    service = create_app(app, auth=False)
    for _ in range(2):
        with InProcess(service) as api:
            job = api.create("t", queue="far", delay=0.05)
            assert api.report("complete", api.claim("far", wait=60)[0]) == "ok"
            assert api.ended(job)["state"] == "completed"


@shared
def test_a_timeout_spends_an_attempt_even_if_the_worker_ignores_it(api, word):
    job = api.create("t", queue=word, timeout=0.01, max_attempts=2, backoff=0)
    [held] = api.claim(word)
    wait_until(lambda: api.report("heartbeat", held) != "held")
    api.report("release", held, reason="timed_out")
    [held] = api.claim(word, wait=60)
    wait_until(lambda: api.report("heartbeat", held) == "lost")
    assert [error["type"] for error in api.ended(job)["errors"]] == ["Timeout"] * 2


@shared
def test_limits_hold(api, word):
    api.ok("PATCH", f"/api/queues/{word}/limits", json={"concurrency": 2})
    api.ok("POST", "/api/batch/create", 202, json={"jobs": [{"task_name": "t", "queue": word}] * 5})
    first, _ = api.claim(word, max_jobs=5)
    assert not api.claim(word, wait=0.3)
    api.report("complete", first)
    assert len(api.claim(word, max_jobs=5, wait=60)) == 1


@shared
def test_bad_reports(api, word):
    job = api.create("t", queue=word)
    [held] = api.claim(word)
    damaged = held["lease"][:20] + held["lease"][20:].swapcase()
    body = {"jobs": [held, {"lease": damaged}]}
    assert "jobs[1].lease" in api.refusal("POST", "/api/work/complete", 400, json=body)
    assert api.report("complete", held, result="x" * 2**22) == "invalid"
    assert "4 MiB" in api.ended(job)["failure_reason"]

    api.create("t", queue=word)
    api.ok("POST", "/api/work/complete", json={"jobs": api.claim(word) * 2})
    counts = api.read(f"/api/queues/{word}")
    assert (counts["completed"], counts["failed"], counts["running"]) == (1, 1, 0)


@shared
def test_a_caller_that_hangs_up_takes_no_job(api, word):
    body = json.dumps({"queues": [word], "wait": 60})
    head = f"POST /api/work/claim HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    with socket.create_connection((api.base_url.host, api.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: any(word in w["queues"] for w in api.read("/api/workers")["workers"]))
    job = api.create("t", queue=word)
    assert api.claim(word, wait=60)[0]["id"] == job["id"]
    with contextlib.closing(App(f"sqlite:///{api.server.folder}/jobyard.db")) as app:
        assert app.job(job["id"]).info().rescues == 0


def test_services_share_a_store_and_rescue_without_a_python_worker(tmp_path):
    flags = (*TOKENS, "--no-worker", "--store", f"sqlite:///{tmp_path}/jobs.db")
    env = {"SERVED_LEASE": "1", "SERVED_EVERY": "0.2"}
    with serving(tmp_path / "b", *flags, **env) as two:
        with serving(tmp_path / "a", *flags, **env) as one:
            job = one.create("t", queue="far")
            [lost] = one.claim("far")
            [held] = one.claim("far", wait=60)
        assert (held["id"], held["attempt"]) == (job["id"], 1)
        assert two.report("complete", lost, result="stale") == "lost"
        # The lease is short, so on a slow machine it may have lapsed again.
        while two.report("complete", held, result="fresh") == "lost":
            [held] = two.claim("far", wait=60)
        assert two.ended(job)["result"] == "fresh"
        assert two.claim("ticks", wait=60)[0]["task_name"] == "tick"
        assert two.read("/api/schedules")["schedules"][0]["every"] == 0.2


@pytest.mark.stores("sqlite")
def test_idle_polls_share_their_looks_at_the_store(app, monkeypatch):
    calls, store = Counter(), app.store

    def counted(call, *args):
        calls[call.__name__] += 1
        return call(*args)

    calls_of = {store.transitions: ["claim"], store.queries: ["ready_queues", "get"]}
    for part, names in calls_of.items():
        for name in names:
            monkeypatch.setattr(part, name, partial(counted, getattr(part, name)))
    unfinished = [app.enqueue(Spec("t", queue="other")).id for _ in range(3)]

    async def idle(service):
        polls = [work.claim(service, work.Asking([f"q{n}"], wait=1)) for n in range(1000)]
        waits = [service.waiter.wait(unfinished[n % 3], 1) for n in range(1000)]
        return await asyncio.gather(*polls, *waits)

    with contextlib.closing(Service(app)) as service:
        assert not any(answer.jobs for answer in asyncio.run(idle(service))[:1000])
    assert calls["claim"] == 0 and 0 < calls["ready_queues"] + calls["get"] < 500


@shared
def test_a_spawned_job_stays_in_its_parents_trace(api, word):
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "k=v"}
    api.create("parent", queue=word, meta=trace | {"own": "x"})
    api.report("complete", api.claim(word)[0], spawn={"task_name": "child", "queue": word})
    assert api.claim(word, wait=60)[0]["meta"] == trace


def test_a_report_that_the_store_keeps_refusing_fails_its_job_alone(api, word):
    made = [api.create("foreign", queue=word) for _ in range(2)]
    leases = [job["lease"] for job in api.claim(word, max_jobs=2)]
    with contextlib.closing(sqlite3.connect(api.server.folder / "jobyard.db", 30)) as db:
        when = f"BEFORE UPDATE ON jobyard_jobs WHEN new.result = '\"{word}\"'"
        db.execute(f"CREATE TRIGGER {word} {when} BEGIN SELECT RAISE(ABORT, 'no'); END")
    reports = [
        {"lease": lease, "result": result} for lease, result in zip(leases, [word, 1], strict=True)
    ]
    wait_until(lambda: api.post("/api/work/complete", json={"jobs": reports}).status_code == 200)
    assert [api.ended(job)["state"] for job in made] == ["failed", "completed"]


@shared
def test_remote_runs_count_in_the_tasks_statistics(api, word):
    for verb, fields in (("complete", {"result": 1}), ("fail", {"message": "no"})):
        api.create(word, queue=word)
        assert api.report(verb, api.claim(word, wait=60)[0], **fields) == "ok"

    def counts():
        tasks = api.read("/api/task-stats", task=word)["tasks"]
        return [(one["runs"], one["failures"]) for one in tasks]

    wait_until(lambda: counts() == [(2, 1)])
