"""`jobyard serve`: its defaults, its flags, and how it stops."""

import contextlib
import json
import signal
import socket
import sqlite3
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from jobyard import App, ConfigurationError
from jobyard.server.token_file import kept_token
from tests.server.serving import SERVE, TOKEN, TOKENS, bearer, environment, serving
from tests.support.processes import free_port
from tests.support.waiting import wait_until

CONFIG = """
server: {{protocol: grpc, http: {{port: {http}}}, grpc: {{port: "{grpc}"}}}}
job_queue: {{option: memory, memory_job_queue: {{capacity: 1}}}}
worker_pool: {{workerz: 2}}
storage: {{option: memory}}
timeout_unit: millisecond
logging_format: json
"""


def test_it_makes_a_private_token_and_stays_on_loopback(tmp_path):
    kubernetes = {"JOBYARD_GRPC_PORT": "tcp://127.0.0.1:1", "JOBYARD_PORT_80_TCP_PORT": "80"}
    with serving(tmp_path, "--no-worker", JOBYARD_PORT="0", port=(), **kubernetes) as api:
        file = tmp_path / "state/jobyard/token"
        token, log = file.read_text().strip(), api.server.log.read_text()
        assert file.stat().st_mode & 0o777 == 0o600
        assert f"Bearer $(cat {file})" in log and token not in log
        assert (api.base_url.host, api.grpc) == ("127.0.0.1", None)
        api.refusal("GET", "/api/tasks", 401)
        assert api.ok("GET", "/api/workers", headers=bearer(token)) == {"workers": []}
    assert kept_token(file).strip() == token
    file.chmod(0o644)
    with pytest.raises(ConfigurationError, match="others can read"):
        kept_token(file)


def test_tls_and_a_token_in_a_file(tmp_path):
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "key.pem"]
    command = ["openssl", "req", "-x509", *subject, *key, "-out", "cert.pem"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "secret").write_text(f"{TOKEN}\r\n")
    flags = ["--no-worker", "--tls-cert", "cert.pem", "--tls-key", "key.pem", "--grpc-port", "0"]
    trust = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    with serving(tmp_path, *flags, verify=trust, JOBYARD_TOKEN_FILE="secret") as api:
        assert api.base_url.scheme == "https" and api.read("/api/tasks")["tasks"]
        credentials = grpc.ssl_channel_credentials((tmp_path / "cert.pem").read_bytes())
        with grpc.secure_channel(api.grpc, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


def test_valets_config(tmp_path):
    ports = {"http": free_port(), "grpc": free_port()}
    (tmp_path / "config.yaml").write_text(CONFIG.format(**ports))
    with serving(tmp_path, *TOKENS, "--config", "config.yaml", "--no-worker", port=()) as api:
        assert (api.base_url.port, api.grpc) == (ports["http"], f"127.0.0.1:{ports['grpc']}")
        job = api.create("echo", timeout=1500)
        assert api.read(f"/api/jobs/{job['id']}")["timeout"] == 1500
        api.refusal("POST", "/api/jobs", 503, json={"name": "n", "task_name": "echo"})
        assert api.claim("default")[0]["timeout"] == 1.5
        lines = [json.loads(line)["message"] for line in api.server.log.read_text().splitlines()]
        assert sum("did you mean 'workers'" in line for line in lines) == 1


def test_sigterm_answers_long_polls_and_lets_jobs_finish(tmp_path):
    with serving(tmp_path, *TOKENS, "--grpc-port", "0") as api, ThreadPoolExecutor() as pool:
        assert api.ended(api.create("weekday", {"at": "2030-01-01T00:00:00Z"}))["result"] == 1
        job = api.create("wait_for", {"path": str(tmp_path / "gate")})
        poll = pool.submit(api.claim, "far", wait=60)
        wait_until(lambda: len(api.read("/api/workers")["workers"]) == 2)
        wait_until(lambda: "progress" in api.read(f"/api/jobs/{job['id']}"))
        api.server.process.send_signal(signal.SIGTERM)
        assert poll.result(30) == []
        (tmp_path / "gate").touch()
        assert api.server.process.wait(60) == 0
    with contextlib.closing(App(f"sqlite:///{tmp_path}/jobyard.db")) as app:
        assert app.job(job["id"]).info().state == "completed" and not app.workers()


def test_a_store_that_takes_no_writes_is_a_503_until_it_is_back(tmp_path):
    with serving(tmp_path, *TOKENS, "--no-worker") as api, ThreadPoolExecutor() as pool:
        first = api.create("t", queue="far")
        with contextlib.closing(sqlite3.connect(tmp_path / "jobyard.db")) as other:
            other.execute("BEGIN EXCLUSIVE")
            bodies = {"jobs": {"name": "n", "task_name": "echo"}, "work/claim": {"queues": ["far"]}}
            for answer in pool.map(lambda to: api.post(f"/api/{to}", json=bodies[to]), bodies):
                assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
        wait_until(lambda: api.post("/api/work/claim", json={"queues": ["none"]}).is_success)
        assert api.claim("far", wait=60)[0]["id"] == first["id"]
        assert [job["id"] for job in api.read("/api/jobs")["jobs"]] == [first["id"]]


def test_it_starts_without_its_store_and_says_so(tmp_path):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        store = f"redis://:hunter2@127.0.0.1:{nobody.getsockname()[1]}"
        with serving(tmp_path, *TOKENS, "--no-worker", "--store", store) as api:
            api.read("/healthz")
            with ThreadPoolExecutor() as pool:
                status, ready, jobs = pool.map(api.get, ["/api/status", "/readyz", "/api/jobs"])
            assert status.json()["storage_healthy"] is False
            assert (ready.status_code, jobs.status_code) == (503, 503)
            assert "hunter2" not in jobs.text + api.server.log.read_text()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--port", "{taken}"], "cannot listen on"),
        (["--port", "0", "--tls-cert", "none.pem"], "--tls-key"),
        (["--port", "0", "--token", ""], "not empty"),
    ],
)
def test_it_refuses_to_start_wrongly(tmp_path, flags, said):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1]) for flag in flags]
        options = {"capture_output": True, "text": True, "timeout": 90, "cwd": tmp_path}
        done = subprocess.run([*SERVE, *flags], env=environment(tmp_path), **options)
    assert done.returncode == 1 and said in done.stderr and "Traceback" not in done.stderr
