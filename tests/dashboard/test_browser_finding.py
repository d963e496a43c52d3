"""In Chromium: finding jobs, true counts, and pages that say what is wrong."""

import enum
import logging
import re
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import httpx
import pytest
from msgspec import structs
from playwright.sync_api import expect

from jobyard import Limits, Snooze, Spec, parallel
from jobyard.model.progress import encode_progress
from jobyard.model.records import Query
from jobyard.server.dashboard import tree
from jobyard.server.dashboard.charts import HOUR
from jobyard.server.operations import selection, tally
from jobyard.stores import search
from jobyard.stores.metadata import Tick
from tests.dashboard.browsing import button, expect_report, link, sign_in
from tests.dashboard.site import TOKEN, announce, claim, complete, fail
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("browser")


def test_a_search_shows_matches_as_it_finds_them(page, address, local_app, monkeypatch):
    monkeypatch.setattr(search, "BRIEFS_AT_ONCE", 40)
    monkeypatch.setattr(selection, "SEARCH_SECONDS", 0)
    local_app.enqueue(Spec("labelled", label="Order 48213"))
    local_app.enqueue_many(Spec("other", {"order": n}) for n in range(100))
    local_app.enqueue(Spec("charge", {"order": 48213}))
    held = []
    page.route(
        "**/ui/jobs?*", lambda one: held.append(one) if one.request.post_data else one.continue_()
    )
    sign_in(page, address)
    with page.expect_request(lambda request: request.method == "POST"):
        page.get_by_role("searchbox").fill("48213")
        page.keyboard.press("Enter")
    expect(page.locator("#step")).to_contain_text("Found 1 so far. Looked back to the jobs of 20")
    expect(page.locator("tbody .name")).to_have_text(["charge"])

    page.route("**/ui/jobs?*", lambda one: one.continue_())
    page.get_by_label("Select charge").check()
    with page.expect_request_finished():
        held[0].continue_()
    expect(page.locator("#step")).to_contain_text("Found 1 so far")
    page.get_by_label("Select charge").uncheck()
    expect(page.locator("tbody .name")).to_have_text(["charge", "labelled"])
    expect(page.locator("#paging")).to_contain_text("No older job matches.")
    expect(page.locator("#step")).to_have_count(0)


def test_rare_failures_behind_many_are_counted_and_listed(page, address, local_app, monkeypatch):
    monkeypatch.setattr(tally, "_STEP_SECONDS", 0)
    for count, kind in ((30, "KeyError"), (40, "OSError"), (3000, "Timeout")):
        local_app.enqueue_many([Spec("work")] * count)
        while local_app.queue("default").stats().ready:
            fail(local_app, count, (kind, "why"))
    sign_in(page, f"{address}/ui/failures")
    expect(page.locator(".big")).to_have_text(["3,000", "40", "30"])
    expect(page.locator("#paging")).to_contain_text("Counted all 3,070 failed jobs")
    link(page, "30").click()
    expect(page.locator("tbody tr")).to_have_count(30)
    page.goto(f"{address}/ui/jobs?state=failed&error=OSError")
    expect(page.locator("tbody tr")).to_have_count(40)
    button(page, "Retry all that match").click()
    button(page, "Retry 40 jobs").click()
    expect_report(page, "Retried 40 jobs.")


def test_a_schedule_shows_its_own_last_job_and_its_skipped_ticks(page, address, local_app):
    @local_app.task(max_attempts=1)
    def report(fails: bool):
        assert not fails

    holder = report.using(unique="taken", delay=3600).enqueue(False)
    specs = {"good": report.spec(False), "bad": report.spec(True)}
    for name, spec in (specs | {"skips": report.using(unique="taken").spec(False)}).items():
        local_app.add_schedule(name, spec, every=timedelta(days=1, minutes=30))
        [before] = local_app.store.metadata.schedules([name])
        due = structs.replace(before, next_at=local_app.store.queries.now())
        local_app.store.metadata.advance_schedules([Tick(before, due)])

    def outcomes():
        return [(one.last_state, one.skipped) for one in local_app.schedules()]

    with local_app.worker():
        wait_until(lambda: outcomes() == [("failed", 0), ("completed", 0), (None, 1)])
    sign_in(page, f"{address}/ui/schedules")
    cells = ["skips", "every 1d 30m", "never", "in", "none", "1"]
    expect(page.locator("#schedule-skips td")).to_contain_text(cells)
    link(page, "bad").click()
    expect(page.locator("tbody .args")).to_have_text(["fails: true"])
    page.go_back()
    link(page, "completed").click()
    expect(page.locator("#args")).to_contain_text('"fails": false')
    assert holder.id not in page.url


def test_no_worker_and_an_overdue_schedule_need_attention(page, address, local_app):
    local_app.schedule("nightly", Spec("work"), every=60)
    record = local_app.registry.schedules["nightly"].first(
        local_app.store.queries.now() - HOUR, None
    )
    local_app.store.metadata.advance_schedules([Tick(None, record)])
    sign_in(page, address)
    expect(page.locator("#alerts li")).to_contain_text(
        ["No worker is running", "nightly is overdue"]
    )
    local_app.pause_schedule("nightly")
    announce(local_app, "w1", ["*"])
    local_app.enqueue(Spec("work"))
    page.reload()
    expect(page.locator("#alerts")).to_have_text("Nothing needs attention.")


def test_the_job_that_holds_one_of_500_groups_is_found(page, address, local_app):
    local_app.enqueue(Spec("delayed", group="tenant-250", delay=3600))
    for task in ("first", "second"):
        local_app.enqueue_many(Spec(task, group=f"tenant-{n:03}") for n in range(500))
    local_app.queue("default").group("tenant-250").pause()
    announce(local_app, "w1", ["default"])
    claim(local_app, 10)
    sign_in(page, f"{address}/ui/groups")
    expect(page.locator(".holder .state")).to_have_text(["running"] * 10 + ["ready"] * 40)
    claim(local_app, 500)
    page.get_by_label("Part of a group's name").fill("NT-250")
    button(page, "Search").click()
    expect(page.locator(".holder")).to_have_text(
        re.compile(r"blocked\s*first\s+Its group is paused")
    )

    second = local_app.store.queries.find(Query(group="tenant-250", task="second"), None, 1)
    page.goto(f"{address}/ui/job?id={second.jobs[0].id}")
    reasons = ["Its group is paused.", "its turn in its group, behind first, which is blocked."]
    expect(page.locator("#alerts li")).to_contain_text(reasons)
    link(page, "See that job").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("first")


def test_a_tree_counts_its_members_by_state(page, address, local_app, monkeypatch):
    local_app.enqueue(parallel([Spec("page")] * 300).using(id="flow"))
    complete(local_app, 200)
    fail(local_app, 25)
    claim(local_app, 5)
    sign_in(page, f"{address}/ui/job?id=flow")
    counts = page.locator(".counts a")
    expect(counts).to_have_text(["25 failed", "70 ready", "5 running", "200 completed"])
    monkeypatch.setattr(tree, "_MOST_COUNTED", 30)
    page.reload()
    expect(counts).to_have_text(["25 failed", "75 unfinished", "200 completed"])
    link(page, "25 failed").click()
    expect(page.locator("tbody .state")).to_have_text(["failed"] * 25)


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


@dataclass
class Line:
    sku: str
    price: Decimal


def test_the_enqueue_form_shows_choices_keeps_digits_and_doubts_a_queue(page, address, local_app):
    @local_app.task(queue="orders")
    def order(speed: Speed, line: Line, weight: float = 1):
        return None

    sign_in(page, f"{address}/ui/enqueue")
    expect(page.locator(".parameters dt")).to_have_text(
        ["speed", "line", "line.sku", "line.price", "weight"]
    )
    expect(page.locator(".parameters dd").first).to_contain_text('"slow"')
    arguments = page.get_by_label("Arguments")
    arguments.fill(
        arguments.input_value().replace('"0.00"', "19.90").replace("{", '{"weight": 1.50,', 1)
    )
    page.get_by_label("Queue", exact=True).fill("odrers")
    button(page, "Enqueue").click()
    expect(page.locator(".problem")).to_contain_text("did you mean 'orders'?")
    assert list(local_app.jobs()) == []
    page.get_by_label("Start the new queue odrers").check()
    button(page, "Enqueue").click()
    expect_report(page, "Enqueued as a new job.")
    [job] = local_app.jobs(queue="odrers")
    assert (job.params["line"], job.params["weight"]) == ({"sku": "", "price": "19.90"}, 1.5)


def test_a_remote_worker_is_listed_once(page, address, local_app):
    local_app.enqueue(Spec("resize"))
    asking = {"queues": ["default"], "worker": "go-1"}
    headers = {"authorization": f"Bearer {TOKEN}"}
    httpx.post(f"{address}/api/work/claim", json=asking, headers=headers, trust_env=False)
    wait_until(local_app.workers)
    sign_in(page, f"{address}/ui/workers")
    expect(page.locator("main section")).to_have_text([re.compile("1 running.*on go-1", re.DOTALL)])


def test_two_tabs_sign_in_and_out(page, address, local_app):
    local_app.enqueue(Spec("work"))
    other = page.context.new_page()
    other.goto(f"{address}/ui/jobs")
    sign_in(page, address)
    button(page, "Live").click()
    other.get_by_label("Token").fill(TOKEN)
    button(other, "Sign in").click()
    expect(other.get_by_role("heading", name="Jobs")).to_be_visible()
    button(page, "Pause default").click()
    expect_report(page, "Paused default. Its running jobs will finish.")
    for one in (other, page):
        button(one, "Sign out").click()
        expect(one.get_by_label("Token")).to_be_visible()


def test_a_mistyped_address_gets_a_page_that_says_so(page, address, local_app):
    local_app.enqueue(Spec("work", queue="emails"))
    sign_in(page, address)
    for path, status, words in (
        ("/ui", 200, "Overview"),
        ("/ui/sign-in", 200, "Overview"),
        ("/jobs?queue=emails", 200, "work"),
        ("/ui/failure", 404, "did you mean 'failures'?"),
        ("/ui/jobs/17", 404, "There is no page 'jobs/17'"),
        ("/ui/groups?queue=emials", 404, "did you mean 'emails'?"),
        ("/ui/group?queue=emials&name=a", 404, "did you mean 'emails'?"),
        ("/ui/queue?name=emials", 404, "did you mean 'emails'?"),
    ):
        assert page.goto(address + path).status == status, path
        assert words in page.text_content("main"), path
    link(page, "Set it up ahead of its jobs").click()
    expect(button(page, "Save limits")).to_be_visible()
    for path in ("/nothing", "/api/nothing"):
        assert httpx.get(address + path, trust_env=False).json()["code"] == 404


def test_attempts_logs_and_progress_read_well(page, address, local_app, caplog):
    caplog.set_level(logging.INFO, "shop")
    runs = []

    @local_app.task(max_attempts=2, backoff=0, keep_logs=True, timeout=86_430)
    async def sync():
        runs.append(None)
        logging.getLogger("shop").info("run <%d>", len(runs))
        raise Snooze(0) if len(runs) == 1 else OSError("refused")

    with local_app.worker() as worker:
        job = sync.enqueue()
        wait_until(lambda: job.info().state == "failed")
        job.retry()
        worker.run_until_idle()
        wait_until(lambda: job.info().state == "failed")
    sign_in(page, f"{address}/ui/job?id={job.id}")
    titles = [
        "Attempt 2 failed",
        "Attempt 1 failed",
        *["An earlier attempt failed"] * 2,
        "A run ended",
    ]
    expect(page.locator("#timeline li:has(.log) .event b")).to_have_text(titles)
    expect(page.locator(".log pre")).to_contain_text([f"run <{n}>" for n in (5, 4, 3, 2, 1)])
    expect(page.locator("#details")).to_contain_text("1d 30s")

    job.retry()
    [claimed] = claim(local_app)
    progress = {claimed.seq: encode_progress(0.1 + 0.2, 1000.0, "<b>page 3</b>")}
    local_app.store.transitions.heartbeat([claimed], HOUR, progress)
    page.reload()
    expect(page.locator("#progress .progress span")).to_have_text(["0.3 of 1,000", "<b>page 3</b>"])


def test_a_period_cannot_be_left_blank(page, address, local_app):
    local_app.configure(limits={"api": Limits(rate=10, per=60)})
    sign_in(page, f"{address}/ui/queue?name=api")
    period = page.get_by_label("Period, in seconds", exact=True)
    period.fill("")
    assert not period.evaluate("field => field.checkValidity()")
    period.evaluate("field => field.form.submit()")
    expect(page.locator("#problem")).to_contain_text("A rate needs its period")
    assert local_app.queue("api").stats().limits == Limits(rate=10, per=60)
