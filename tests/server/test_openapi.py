"""The OpenAPI document is true, and its page needs nothing from elsewhere."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.serving import READ_TOKEN, TOKEN, TOKENS, environment, serving
from tests.support.processes import chromium

pytestmark = pytest.mark.xdist_group("service")

# No schema can know which tasks exist or what a lease holds, so a request that fits may be a 400.
# A queue that schemathesis gave a capacity answers 503.
SETTINGS = """
hooks = "tests.server.short_waits"
[checks.positive_data_acceptance]
expected-statuses = ["2xx", 400, 404, 409, 503]
[checks.not_a_server_error]
expected-statuses = ["2xx", "4xx", 503]
"""


@pytest.mark.timeout(600)
def test_schemathesis_passes(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)
    with serving(tmp_path, *TOKENS, "--no-worker") as api:
        # Jobs of every shape, so that the answers are checked too.
        steps = [{"task_name": "t", "meta": {"k": "v"}, "timeout": 5, "name": "n"}] * 2
        api.create(None, pipeline=steps, queue="far", run_at="2020-01-01T00:00:00Z", id="0")
        api.report("fail", api.claim("far", wait=60)[0], retry=False)
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{api.base_url}/api/openapi.json",
        ]
        command += ["-H", f"Authorization: Bearer {TOKEN}", "--seed", "1", "--max-examples", "5"]
        command += ["--no-color", "--request-timeout", "90"]
        env = environment(tmp_path, NO_PROXY="127.0.0.1")
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-12_000:] + done.stderr[-2000:]


def test_the_page_lists_the_operations_from_the_service_alone(api):
    program = chromium()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(http_credentials={"username": "", "password": READ_TOKEN})
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(f"{api.base_url}/api/docs", timeout=90_000)
        expect(page.get_by_text("Lease ready jobs")).to_be_visible(timeout=90_000)
        browser.close()
    assert all(url.startswith((str(api.base_url), "data:")) for url in asked)
