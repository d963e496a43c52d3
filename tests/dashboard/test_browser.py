"""The dashboard in Chromium."""

import contextlib
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
from fastapi import FastAPI
from msgspec import json
from playwright.sync_api import expect

from jobyard import App, Spec, State, pipeline
from jobyard.model.info import WorkerInfo
from jobyard.model.progress import encode_progress
from jobyard.model.times import DAY
from jobyard.server import create_app
from jobyard.server.operations import bulk, confirmation
from jobyard.stores.metadata import Tick
from tests.dashboard.browsing import MARKUP, button, link, sign_in
from tests.dashboard.site import TOKEN, claim, complete, dashboard_of, fail, serving
from tests.support.runs import runs_of

pytestmark = pytest.mark.xdist_group("browser")


def test_signing_in_leads_to_the_page_that_was_asked_for(page, address):
    page.goto(f"{address}/ui/jobs?state=failed")
    page.get_by_label("Token").fill("wrong")
    button(page, "Sign in").click()
    expect(page.get_by_text("not this service's token")).to_be_visible()
    page.get_by_label("Token").fill(TOKEN)
    button(page, "Sign in").click()
    expect(page).to_have_url(f"{address}/ui/jobs?state=failed")
    assert page.evaluate("() => document.cookie") == ""

    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.goto(f"{address}/ui/jobs").status == 401


def test_a_failed_job_is_found_and_retried_by_keyboard(page, address, local_app):
    tries = []

    @local_app.task(max_attempts=1)
    def charge(order: int):
        tries.append(order)
        return 100 // (len(tries) - 1)

    with local_app.worker() as worker:
        job = charge.using(label="order-7").enqueue(7)
        worker.run_until_idle()
        sign_in(page, address)
        page.wait_for_load_state()
        page.keyboard.type("/order-7\n")
        page.get_by_role("link", name="charge").press("Enter")
        expect(page.locator("details pre")).to_contain_text("100 // (len(tries) - 1)")
        link(page, "Retry…").press("Enter")
        button(page, "Retry 1 job").press("Enter")
        expect(page.locator("#result")).to_contain_text("100")
    assert job.result(0) == 100


def test_many_failures_are_fixed_in_three_clicks(page, address, local_app, monkeypatch):
    monkeypatch.setattr(bulk, "_BATCH", 50)
    monkeypatch.setattr(confirmation, "_STEP_SECONDS", 0)
    local_app.enqueue_many([Spec("work")] * 120)
    fail(local_app, 120)
    sign_in(page, address)
    page.get_by_role("link", name="See why").click()
    page.get_by_role("link", name="Retry…").click()
    button(page, "Retry 120 jobs").click()
    expect(page.get_by_role("status")).to_have_text("Retried 120 jobs.")
    assert local_app.queue("default").stats().ready == 120


def test_pausing_and_live_updates_keep_scroll_and_focus(page, address, local_app):
    local_app.enqueue_many(Spec("work", queue=f"q{n:02}") for n in range(20))
    info = WorkerInfo("w1", "host", 1, ["*"], 1, 1, datetime.now(UTC))
    local_app.store.metadata.announce("w1", json.encode(info).decode(), DAY)
    sign_in(page, address)
    row = page.locator("#queue-q15")
    button(row, "Pause q15").dblclick(delay=200)
    expect(button(row, "Resume q15")).to_be_focused()
    assert local_app.queue("q15").is_paused()

    place = row.bounding_box()
    local_app.enqueue_many([Spec("work", queue="q15")] * 41)
    expect(row.get_by_role("link", name="42")).to_be_visible()
    assert row.bounding_box()["y"] == place["y"] and page.evaluate("() => scrollY") > 0
    page.keyboard.press("Enter")
    expect(button(row, "Pause q15")).to_be_focused()
    assert not local_app.queue("q15").is_paused()


def test_live_updates_keep_the_selection_and_what_was_typed(page, address, local_app):
    picked, other = local_app.enqueue_many([Spec("picked"), Spec("other")])
    sign_in(page, f"{address}/ui/jobs")
    page.get_by_label("Select picked").check()
    page.get_by_label("Group", exact=True).fill("half typ")
    local_app.enqueue_many([Spec("newer")] * 60)
    expect(page.get_by_role("link", name="Ready 62")).to_be_visible()
    expect(page.get_by_label("Group", exact=True)).to_have_value("half typ")
    expect(page.get_by_text("1 selected")).to_be_visible()

    button(page, "Cancel…").click()
    button(page, "Cancel 1 job").click()
    expect(page.get_by_role("status")).to_have_text("Cancelled 1 job.")
    assert (picked.info().state, other.info().state) == (State.CANCELLED, State.READY)


def test_a_flow_resumes_from_its_tree_under_a_path_prefix(page, local_app):
    flow = local_app.enqueue(pipeline(Spec("first"), Spec("second"), Spec("third")))
    complete(local_app)
    fail(local_app)
    site, outside = FastAPI(), []
    site.mount("/ops/jobs", create_app(local_app, token=TOKEN))
    page.on("request", lambda asked: "/ops/jobs/" in asked.url or outside.append(asked.url))
    with serving(site) as address:
        sign_in(page, f"{address}/ops/jobs/")
        page.get_by_role("link", name="Jobs", exact=True).click()
        page.get_by_role("link", name="pipeline").click()
        link(page, "Resume here…").click()
        expect(page.get_by_text("failed and cancelled members run too")).to_be_visible()
        button(page, "Retry 1 job").click()
        expect(page.locator(".node .state")).to_have_text(
            ["blocked", "completed", "ready", "blocked"]
        )
        complete(local_app)
        expect(page.locator(".node.ready")).to_contain_text("third")
        assert [cookie["path"] for cookie in page.context.cookies()] == ["/ops/jobs"]
    assert flow.info().state is State.BLOCKED and outside == []


def test_markup_stays_text_and_fits_a_phone(page, address, local_app):
    def work(text: str): ...

    work.__doc__ = MARKUP
    task = local_app.task(name=MARKUP)(work)
    spec = task.spec(MARKUP).using(label=MARKUP, description=MARKUP, meta={MARKUP: MARKUP})
    local_app.schedule(MARKUP, spec, every=60)
    local_app.store.task_history.add({MARKUP: runs_of(1)}, local_app.store.queries.now(), "1")
    local_app.store.metadata.advance_schedules(
        [Tick(None, local_app.registry.schedules[MARKUP].first(0, None), [])]
    )
    local_app.enqueue(spec.using(id=MARKUP, unique=MARKUP))
    fail(local_app, error=(MARKUP,) * 3)
    local_app.enqueue(pipeline(spec, spec.using(group=MARKUP)).using(id="flow"))
    complete(local_app, result=json.encode({MARKUP: MARKUP}).decode())
    [running] = claim(local_app, worker=MARKUP)
    progress = {running.seq: encode_progress(1, 2, MARKUP)}
    local_app.store.transitions.heartbeat([running], DAY, progress)
    info = WorkerInfo(MARKUP, MARKUP, 1, [MARKUP], 1, 1, datetime.now(UTC))
    local_app.store.metadata.announce(MARKUP, json.encode(info).decode(), DAY)
    filters = dict.fromkeys(("task", "label", "error", "group", "parent"), MARKUP)

    page.set_viewport_size({"width": 360, "height": 700})
    sign_in(page, address)
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
    for path, query in [
        ("task", {"name": MARKUP}),
        *(
            (path, {})
            for path in ("jobs", "failures", "tasks", "groups", "schedules", "workers", "enqueue")
        ),
        *(("job", {"id": job.id}) for job in local_app.jobs()),
        ("jobs", filters),
        ("group", {"queue": "default", "name": MARKUP}),
        ("groups", {"text": MARKUP + "?"}),
        ("remove-schedule", {"name": MARKUP}),
        ("matching", {"action": "remove", "back": f"/ui/{MARKUP}", **filters}),
        ("matching", {"action": "cancel", "group": MARKUP}),
        ("matching", {"action": "remove", "state": "failed"}),
        ("job", {"id": MARKUP + "?"}),
    ]:
        page.goto(f"{address}/ui/{path}?{urlencode(query)}")
        assert "<script>alert(1)</script>{{7*7}}" in page.text_content("main"), path
        assert page.locator("main img, body script, [onerror]").count() == 0, path
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 360, path


def test_light_and_dark_follow_the_system_until_chosen(page, address):
    def background():
        return page.evaluate("() => getComputedStyle(document.body).backgroundColor")

    sign_in(page, address)
    page.wait_for_load_state()
    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    button(page, "Switch between light and dark").click()
    page.reload()
    assert background() == light


def test_pages_say_when_the_store_is_down_and_recover(page, tmp_path):
    folder = tmp_path / "volume"
    with (
        contextlib.closing(App(f"sqlite:///{folder}/jobs.db")) as app,
        dashboard_of(app) as address,
    ):
        sign_in(page, address)
        other = page.context.new_page()
        other.goto(f"{address}/ui/job?id=missing")
        for one in (page, other):
            expect(one.get_by_text("jobyard doctor")).to_be_visible()
        folder.mkdir()
        expect(other.get_by_text("There is no job 'missing'")).to_be_visible()
        expect(page.get_by_text("No jobs yet")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("This page is out of date")
