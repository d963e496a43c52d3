"""Every part that needs a packaged file works. `.ci/check-package` runs this on real installs."""

import re

import grpc

from jobyard import current, parallel, pipeline
from tests.server.serving import TOKEN, TOKENS, serving


def test_a_flow_runs_on_every_store(app):
    @app.task
    def add(n: int) -> int:
        return n + sum(current().previous() or [])

    job = app.enqueue(pipeline(parallel(add.spec(1), add.spec(2)), add.spec(3)))
    app.worker().run_until_idle()
    assert job.result(0) == 6


def test_the_service_its_pages_and_grpc_answer(tmp_path):
    with serving(tmp_path, *TOKENS, "--grpc-port", "0") as api:
        assert api.ended(api.create("weekday", {"at": "2030-01-01T00:00:00Z"}))["result"] == 1
        for path in ("/", "/api/docs"):
            page = api.get(path, follow_redirects=True)
            assets = re.findall(r'(?:src|href)="([^"]+\.(?:js|css|svg)[^"]*)"', page.text)
            assert page.is_success and assets
            assert all(api.get(page.url.join(asset)).is_success for asset in assets)
        with grpc.insecure_channel(api.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
            for method in ("/jobyard.v1.Jobyard/ListTasks", "/task.Task/GetTasks"):
                tasks = channel.unary_unary(method)
                assert b"weekday" in tasks(b"", metadata=[("authorization", f"Bearer {TOKEN}")])
