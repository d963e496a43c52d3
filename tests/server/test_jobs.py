"""The HTTP API beyond valet."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel

from jobyard import App
from jobyard.server.operations import Service
from jobyard.server.operations.about import list_tasks
from tests.server.serving import TOKEN
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("service")


def task(name, params=None, /, **fields):
    return {"task_name": name, "task_params": params} | fields


def test_every_option_is_stored(api, word):
    options = {"queue": word, "priority": 7, "max_attempts": 9, "group": "g", "unique": word}
    options |= {"id": f"{word}/a b%2F?é", "meta": {"k": "v"}}
    made = api.create("foreign", {"x": 1}, delay=500, expires=900, group_limit=2, **options)
    job = api.read(f"/api/jobs/{word}%2Fa%20b%252F%3F%C3%A9")
    assert job.items() >= options.items() and made["id"] == job["id"]
    created, due, expires = (
        datetime.fromisoformat(job[f"{name}_at"]) for name in ("created", "due", "expires")
    )
    assert ((due - created).seconds, (expires - created).seconds) == (500, 900)
    again = api.create("foreign", queue=word, unique=word)
    assert (again["id"], again["created"], made["created"]) == (job["id"], False, True)
    assert "created" not in job


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"timeout": "5"}, "timeout"),
        ({"priority": 1.5}, "priority"),
        ({"priority": 101}, "priority"),
        ({"task_params": [1]}, "task_params"),
        ({"task_params": {"value": 1, "other": 2}}, "other"),
        ({"task_name": "add", "task_params": {"a": "1"}}, "$.a"),
        ({"task_name": "nope", "queue": "calendar"}, "task_name"),
        ({"run_at": "2030-02-30T00:00:00Z"}, "run_at"),
        ({"run_at": "0001-01-01T00:00:00+05:00"}, "run_at"),
        ({"expires": "tomorrow"}, "expires"),
        ({"delay": 1, "run_at": "2030-01-01T00:00:00Z"}, "delay"),
        ({"queue": "a b"}, "queue"),
        ({"group": "\0"}, "group"),
        ({"group_limit": 2}, "group_limit"),
        ({"description": "x" * 5000}, "description"),
        ({"parallel": []}, "parallel"),
        ({"on_finish": task("echo", queue="!")}, "on_finish"),
        ({"task_name": None, "pipeline": [task("echo"), {"parallel": [{}]}]}, "[1].parallel[0]"),
    ],
)
def test_a_bad_field_is_named_and_creates_nothing(api, word, fields, named):
    body = task("echo", name=word) | fields
    assert named in api.refusal("POST", "/api/jobs", 400, json=body)
    assert api.read("/api/jobs", label=word) == {"jobs": []}


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"name": "\xff"}',
        b'{"name": "\\ud800"}',
        b'{"timeout": 1e999}',
        b'{"task_params": {"v": ' + b"[" * 10**5,
        b'{"on_finish": ' * 500 + b"{}" + b"}" * 500,
    ],
    ids=lambda body: repr(body[:20]),
)
def test_a_malformed_body_is_refused(api, body):
    api.refusal("POST", "/api/jobs", 400, content=body)


def test_jobs_with_the_same_options_keep_their_own_names_and_arguments(api, word):
    made = [api.create("add", {"a": n}, name=f"n{n}", queue=word) for n in range(3)]
    for wrong, named in [({"task_params": {"a": ""}}, "task_params"), ({"name": "\0"}, "name")]:
        body = task("add", {"a": 1}, name="n", queue=word) | wrong
        assert api.refusal("POST", "/api/jobs", 400, json=body).startswith(named)
    stored = api.read("/api/jobs", queue=word)["jobs"]
    expected = [(job["id"], f"n{n}", {"a": n}) for n, job in enumerate(made)]
    assert [(job["id"], job["name"], job["task_params"]) for job in stored] == expected


def test_a_byte_order_mark_changes_nothing(api):
    body = b'\xef\xbb\xbf{"name": "n",\r\n"task_name": "echo"}\r\n'
    assert api.ok("POST", "/api/jobs", 202, content=body)["name"] == "n"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused_before_it_ends(api, chunked):
    size = 17 * 2**20
    framing = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {size}"
    head = f"POST /api/jobs HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    with socket.create_connection((api.base_url.host, api.base_url.port), 60) as connection:
        connection.sendall(f"{head}{framing}\r\n\r\n".encode())
        if chunked:
            connection.sendall(f"{2 * size:x}\r\n".encode() + b" " * size)
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("path", "start", "end"),
    [
        ("batch/create", b'{"on_failure": "", "jobs": [', b"]}"),
        ("jobs", b'{"name": "n", "on_finish": {"parallel": [', b"]}}"),
        ("work/complete", b'{"jobs": [{"lease": "", "spawn": {"pipeline": [', b"]}}]}"),
    ],
)
def test_millions_of_empty_jobs_are_refused_before_they_are_built(api, path, start, end):
    def peak_memory():
        status = Path(f"/proc/{api.server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    before, body = peak_memory(), start + b"{}," * 5_000_000 + b"{}" + end
    assert "at most 20,000 jobs" in api.refusal("POST", f"/api/{path}", 400, content=body)
    assert peak_memory() - before < 10 * len(body)


def test_large_arguments_are_too_large(api):
    body = task("echo", {"value": "x" * 2**22}, name="large")
    assert "4 MiB" in api.refusal("POST", "/api/jobs", 413, json=body)


def test_a_nested_flow_and_its_follow_up(api, word):
    fan = {"parallel": [task("add", {"a": 1}), task("refuse")], "max_failures": 1}
    flow = api.create(None, pipeline=[fan, task("previous")], on_finish=task("echo", name=word))
    assert api.ended(flow)["result"] == [1, None]
    children = api.read(f"/api/jobs/{flow['id']}/children")["jobs"]
    assert [job["kind"] for job in children] == ["parallel", "task"]
    assert [job["cause"] for job in api.read("/api/jobs", label=word)["jobs"]] == [flow["id"]]


def test_a_bulk_create_is_all_or_nothing(api, word):
    jobs = [task("foreign", {"n": n}, queue=word) for n in range(1200)]
    message = api.refusal("POST", "/api/batch/create", 400, json={"jobs": [*jobs, task("nope")]})
    assert message.startswith("jobs[1200]")
    api.ok("PATCH", f"/api/queues/{word}/limits", json={"capacity": 1199})
    full = api.post("/api/batch/create", json={"jobs": jobs})
    assert (full.status_code, full.headers["retry-after"]) == (503, "1")
    assert api.ok("DELETE", f"/api/queues/{word}/limits")["ready"] == 0

    ids = api.ok("POST", "/api/batch/create", 202, json={"jobs": jobs})["ids"]
    first = api.read("/api/jobs", queue=word)
    rest = api.read("/api/jobs", queue=word, cursor=first["next"])
    assert len(first["jobs"]) == 1000 and "next" not in rest
    assert [job["id"] for job in first["jobs"] + rest["jobs"]] == ids
    newest = api.read("/api/jobs", queue=word, order="newest", limit=2)["jobs"]
    assert [job["id"] for job in newest] == ids[:-3:-1]


@pytest.mark.parametrize("path", ["/api/jobs", "/api/pipelines", "/api/batch/create"])
def test_an_idempotency_key_creates_once(api, word, path):
    def send(n):
        job = task("foreign", {"n": n}, name="n", queue=word)
        body = job if path == "/api/jobs" else {"name": "n", "jobs": [job, job]}
        return api.post(path, json=body, headers={"Idempotency-Key": word})

    with ThreadPoolExecutor(8) as pool:
        answers = [response.json() for response in pool.map(send, [1] * 8)]
    assert len({str(answer.get("ids") or answer["id"]) for answer in answers}) == 1
    created = [answer["created"] for answer in answers]
    first, repeat = ([True] * 2, [False] * 2) if path == "/api/batch/create" else (True, False)
    assert sorted(created) == [repeat] * 7 + [first]
    assert send(2).status_code == 409
    assert len(api.read("/api/jobs", queue=word)["jobs"]) == (1 if path == "/api/jobs" else 2)


def test_a_removed_job_that_still_runs_does_not_answer_for_its_idempotency_key(api, word):
    def send():
        body, key = task("foreign", name="n", queue=word), {"Idempotency-Key": word}
        return api.ok("POST", "/api/jobs", 202, json=body, headers=key)

    id = send()["id"]
    (old,) = api.claim(word)
    api.ok("POST", "/api/batch/remove", json={"ids": [id]})
    assert send()["created"]
    api.report("release", old)
    assert [job["id"] for job in api.claim(word)] == [id]


def test_deleting_a_running_job_spares_a_new_one_of_its_id(api, word):
    api.create("foreign", id=word, queue=word)
    (old,) = api.claim(word)
    with ThreadPoolExecutor() as pool:
        deleted = pool.submit(api.delete, f"/api/jobs/{word}")
        wait_until(lambda: api.read(f"/api/jobs/{word}").get("cancelling"))
        api.report("release", old)
        api.post("/api/batch/remove", json={"ids": [word]})
        assert api.create("foreign", id=word, queue=word)["created"]
        assert deleted.result().status_code == 204
    assert api.read(f"/api/jobs/{word}")["state"] == "ready"


def test_trace_headers_reach_the_job(api):
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "k=v"}
    job = api.ok("POST", "/api/jobs", 202, json=task("echo", name="n"), headers=trace)
    assert api.ended(job)["meta"] == trace


def test_a_wait_ends_with_the_job_or_the_time(api, tmp_path):
    job = api.create("wait_for", {"path": str(tmp_path / "gate")})
    assert "completed_at" not in api.read(f"/api/jobs/{job['id']}", wait=0.1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(api.ended, job)
        (tmp_path / "gate").touch()
        assert waiting.result()["state"] == "completed"
    api.refusal("GET", "/api/jobs/none?wait=60", 404)
    assert "wait" in api.refusal("GET", "/api/jobs/none?wait=nan", 400)


def test_cancel_retry_and_remove(api, word):
    one, two = (api.create("foreign", queue=word)["id"] for _ in range(2))

    def batch(verb, *ids):
        return api.ok("POST", f"/api/batch/{verb}", json={"ids": ids})["outcomes"]

    api.refusal("POST", f"/api/jobs/{one}/retry", 409)
    assert api.ok("POST", f"/api/jobs/{one}/cancel")["state"] == "cancelled"
    assert batch("cancel", one, two, "\0") == {one: "wrong_state", two: "ok", "\0": "not_found"}
    assert api.ok("POST", f"/api/jobs/{one}/retry")["state"] == "ready"
    assert batch("retry", one, two) == {one: "wrong_state", two: "ok"}
    assert batch("remove", one, two) == {one: "ok", two: "ok"}
    api.refusal("POST", f"/api/jobs/{one}/cancel", 404)


def test_filters_and_counts(api, word):
    start = datetime.now(UTC) - timedelta(seconds=1)
    ready = api.create("one", queue=word, group="g")["id"]
    later = api.create("two", queue=word, name="late", delay=99)["id"]

    def found(query):
        return [job["id"] for job in api.ok("GET", f"/api/jobs?queue={word}&{query}")["jobs"]]

    assert found("state=ready") == found("task=one") == found("group=g") == [ready]
    assert found("label=late") == found("state=scheduled&status=pending") == [later]
    assert found("state=ready&state=scheduled") == found(f"since={start.isoformat()}")
    assert len(found("state=ready,scheduled")) == 2 and not found(f"until={start.isoformat()}")
    assert "state" in api.refusal("GET", "/api/jobs?state=odd", 400)

    since = start - timedelta(minutes=90)
    [bucket] = api.read("/api/counts", queue=word, since=since.isoformat(), interval=60)["buckets"]
    assert datetime.fromisoformat(bucket["start"]) == since + timedelta(hours=1)
    assert (bucket["total"], bucket["states"]["ready"], bucket["states"]["scheduled"]) == (2, 1, 1)
    assert sum(one["total"] for one in api.read("/api/counts", queue=word)["buckets"]) == 2
    api.refusal("GET", "/api/counts?since=2030-01-02T00:00:00&until=2030-01-01T00:00:00", 400)


def test_queues_and_groups(api, word):
    path = f"/api/queues/{word}"
    for group in "aab":
        api.create("foreign", queue=word, group=group)
    assert api.ok("POST", f"{path}/pause")["paused"] and not api.claim(word)
    assert not api.ok("POST", f"{path}/resume")["paused"]
    api.ok("PATCH", f"{path}/limits", json={"rate": 5, "per": 2, "concurrency": 3})
    limits = api.ok("PATCH", f"{path}/limits", json={"concurrency": None})["limits"]
    assert limits == {"rate": 5, "per": 2, "group_per": 1}
    [listed] = [one for one in api.read("/api/queues")["queues"] if one["name"] == word]
    assert (listed["ready"], listed["blocked"]) == (2, 1)
    page = api.read(f"{path}/groups", limit=1)
    unlimited = {"paused": False, "rate": None, "per": 1, "held_until": None}
    assert page["groups"] == [{"name": "a", "in_flight": 1, "limit": 1, "waiting": 1} | unlimited]
    assert api.read(f"{path}/groups", cursor=page["next"])["groups"][0]["name"] == "b"
    assert f'jobyard_jobs{{queue="{word}",state="ready"}} 2' in api.get("/metrics").text


def test_an_unknown_limit_is_named_and_changes_nothing(api, word):
    path, body = f"/api/queues/{word}", {"rate": 5, "concurency": 3}
    assert "concurency" in api.refusal("PATCH", f"{path}/limits", 400, json=body)
    assert "rate" not in api.read(path)["limits"]


def test_counters(api, word):
    path = f"/api/counters/{word}"
    api.refusal("POST", f"{path}/ack", 409, json={"child_id": "a"})
    api.ok("PUT", path, 204, json={"n": 2})
    api.refusal("PUT", path, 409, json={"n": 3})
    left = [api.ok("POST", f"{path}/ack", json={"child_id": id})["remaining"] for id in "aba"]
    assert left == [1, 0, 1]


def test_a_tasks_schema_agrees_with_what_is_accepted(api):
    schema = Draft202012Validator(api.read("/api/tasks")["schemas"]["weekday"])
    at = {"at": "2030-01-01T00:00:00Z"}
    for params, valid in [(at, True), (at | {"x": 1}, True), (at | {"x": ""}, False), ({}, False)]:
        response = api.post("/api/jobs", json=task("weekday", params, name="n", delay=999))
        assert schema.is_valid(params) == (response.status_code == 202) == valid


def test_a_tasks_schema_covers_models_and_paths():
    class Line(BaseModel):
        count: int

    class Order(BaseModel):
        lines: list[Line]

    app = App("memory://")

    @app.task
    def ship(order: Order, label: Path, extra: object = None) -> None: ...

    schema = Draft202012Validator(list_tasks(Service(app)).schemas["ship"])
    assert schema.is_valid({"order": {"lines": [{"count": 1}]}, "label": "a", "extra": [1]})
    assert not schema.is_valid({"order": {"lines": [{"count": "1"}]}, "label": "a"})
    assert not schema.is_valid({"order": {"lines": []}, "label": 1})


def test_unknown_routes_and_methods_have_the_error_body(api):
    api.refusal("GET", "/api/nothing", 404)
    api.refusal("PUT", "/api/jobs", 405)
    assert "POST" in api.put("/api/jobs").headers["allow"]
