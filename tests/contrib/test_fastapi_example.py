import os
import sys

import pytest

from jobyard import App
from tests.dashboard.site import TOKEN, Operator, fields_of, text_of
from tests.support.processes import ROOT, Server, free_port
from tests.support.waiting import wait_until


@pytest.fixture
def database_url(store_name, backend, namespace, tmp_path):
    if store_name == "sqlite":
        yield f"sqlite+aiosqlite:///{tmp_path}/shop.db"
        return
    backend.execute(f"CREATE DATABASE {namespace}")
    yield f"postgresql+asyncpg://jobyard@127.0.0.1:{backend.port}/{namespace}"
    backend.execute(f"DROP DATABASE {namespace} WITH (FORCE)")


@pytest.mark.stores("sqlite", "postgres")
def test_an_order_and_its_job_commit_together(database_url, tmp_path):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "--factory", "examples.fastapi_app:create_app"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "JOBYARD_TOKEN": TOKEN}
    env["DATABASE_URL"] = database_url
    client = Operator(f"http://127.0.0.1:{port}")
    with Server([*command, f"--port={port}"], tmp_path, lambda: client.get("/docs"), env=env):
        placed, again = (client.post("/orders", json={"item": "tea"}) for _ in range(2))
        assert (placed.status_code, again.status_code) == (201, 409)
        wait_until(lambda: client.get("/orders/tea").json() == {"status": "shipped"})

        app = App(database_url)
        assert [job.id for job in app.jobs()] == [placed.json()["job"]]
        app.close()

        form = fields_of(client.get("/jobs/ui/jobs")) | {"token": TOKEN}
        assert 'ship item: "tea"' in text_of(client.post("/jobs/ui/sign-in", data=form))
