"""In Chromium: what changes jobs or limits does only what its page showed, and says so."""

import pytest
from playwright.sync_api import expect

from jobyard import Limits, Spec, State, parallel, pipeline
from jobyard.server.operations import bulk, confirmation
from tests.dashboard.browsing import button, expect_report, link, sign_in
from tests.dashboard.site import complete, fail
from tests.support.waiting import DEADLINE

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture
def unscripted_page(browser):
    with browser.new_context(java_script_enabled=False) as context:
        context.set_default_timeout(DEADLINE * 1000)
        yield context.new_page()


def tasks(app):
    return sorted(job.task for job in app.jobs())


def test_going_back_never_moves_ticks_to_other_jobs(page, address, local_app):
    local_app.enqueue_many(Spec(name, id=f"id-{name}") for name in ("a", "b", "c"))
    sign_in(page, f"{address}/ui/jobs")
    for come_back in (page.go_back, lambda: (page.go_back(), page.reload())):
        page.get_by_label("Select a id-a").check()
        page.get_by_label("Select b id-b").check()
        link(page, "a").click()
        expect(page.get_by_text("Timeline")).to_be_visible()
        local_app.enqueue_many([Spec("newer")] * 2)
        come_back()
        ticked = page.locator("tr:has(input:checked) a.name").all_text_contents()
        assert ticked in ([], ["b", "a"])

    page.get_by_label("Select a id-a").check()
    page.get_by_label("Select b id-b").check()
    button(page, "Remove…").press("Enter")
    expect(page.locator(".named .id")).to_have_text(["id-a", "id-b"])
    button(page, "Remove 2 jobs").click()
    expect_report(page, "Removed 2 jobs.")
    assert tasks(local_app) == ["c", *["newer"] * 4]


def test_all_that_match_acts_on_the_filters_in_the_fields(unscripted_page, address, local_app):
    page = unscripted_page
    local_app.enqueue_many([Spec("keep"), Spec("drop"), Spec("drop", queue="other")])
    sign_in(page, f"{address}/ui/jobs?within=600")
    page.get_by_label("Task", exact=True).fill("keep")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.go_back()
    expect(page.locator("tbody tr")).to_have_count(3)
    expect(page.get_by_label("Task", exact=True)).to_have_value("")

    page.get_by_label("Task", exact=True).fill("drop")
    page.get_by_label("Queue", exact=True).select_option("default")
    button(page, "Remove all that match").click()
    expect(page.locator(".facts dd")).to_contain_text(["default", "drop", "10m"])
    button(page, "Remove 1 job").click()
    expect_report(page, "Removed 1 job.")
    assert [(job.task, job.queue) for job in local_app.jobs()] == [
        ("drop", "other"),
        ("keep", "default"),
    ]


def test_remove_30_jobs_spares_500_that_fail_meanwhile(page, address, local_app):
    local_app.enqueue_many([Spec("work", priority=-1)] * 500)
    doomed = local_app.enqueue_many([Spec("work")] * 30)
    fail(local_app, 30)
    sign_in(page, f"{address}/ui/failures")
    link(page, "Remove…").click()
    expect(page.locator(".named .id")).to_have_text([job.id for job in doomed])
    second_tab = page.context.new_page()
    second_tab.goto(page.url)
    fail(local_app, 500)

    button(page, "Remove 30 jobs").dblclick()
    expect_report(page, "Removed 30 jobs.")
    button(second_tab, "Remove 30 jobs").click()
    expect_report(second_tab, "Removed 0 jobs. Skipped 30: changed or gone since you were asked.")
    assert [job.priority for job in local_app.jobs()] == [-1] * 500


def test_a_large_selection_goes_in_steps_without_a_script(
    unscripted_page, address, local_app, monkeypatch
):
    monkeypatch.setattr(bulk, "_BATCH", 40)
    monkeypatch.setattr(confirmation, "_STEP_SECONDS", 0)
    page = unscripted_page
    local_app.enqueue_many([Spec("work")] * 70)
    sign_in(page, f"{address}/ui/jobs?state=ready")
    button(page, "Cancel all that match").click()
    expect(button(page, "Cancel 40 jobs")).to_be_visible()
    button(page, "Count more").click()
    expect(page.get_by_text("These are the oldest 50 of the 70.")).to_be_visible()
    button(page, "Cancel 70 jobs").click()
    expect(page.get_by_text("Cancelled 40 jobs. Keep this page open")).to_be_visible()
    later = local_app.enqueue(Spec("work"))
    button(page, "Continue").click()
    expect_report(page, "Cancelled 70 jobs.")
    assert [job.id for job in local_app.jobs(state="ready")] == [later.id]


def test_removing_a_flow_tells_of_its_members_and_follow_ups(page, address, local_app):
    pages = parallel([Spec("page")] * 300)
    flow = pipeline(pages, Spec("merge", on_finish=Spec("tidy")), Spec("send"))
    local_app.enqueue(flow.using(id="flow", on_finish=Spec("notify")))
    complete(local_app, 100)
    sign_in(page, f"{address}/ui/job?id=flow")
    link(page, "Remove…").click()
    expect(page.get_by_role("heading")).to_have_text("Remove 1 job and 303 flow members?")
    expect(page.get_by_text("2 jobs have follow-ups. Each on_finish will start.")).to_be_visible()
    assert len(tasks(local_app)) == 304
    button(page, "Remove 1 job and 303 flow members").click()
    expect_report(page, "Removed 1 job and 303 flow members.")
    expect(page).to_have_url(f"{address}/ui/jobs")
    assert tasks(local_app) == ["notify", "tidy"]


def test_cancelling_a_member_asks_and_tells_of_its_flow(page, address, local_app):
    flow = local_app.enqueue(pipeline(Spec("one"), Spec("two")).using(on_failure=Spec("alarm")))
    first = flow.children()[0]
    sign_in(page, f"{address}/ui/job?id={first.id}")
    link(page, "Cancel…").click()
    expect(page.locator(".consequences")).to_contain_text("a pipeline cancels its later members")
    expect(page.locator(".consequences")).to_contain_text("on_failure) of the flow")
    assert first.info().state is State.READY
    button(page, "Cancel 1 job").click()
    expect_report(page, "Cancelled 1 job.")
    assert flow.info().state is State.FAILED and "alarm" in tasks(local_app)


def test_two_people_edit_different_limits(page, unscripted_page, address, local_app):
    local_app.configure(limits={"api": Limits(capacity=50)})
    for one in (page, unscripted_page):
        sign_in(one, f"{address}/ui/queue?name=api")
    page.get_by_label("Rate: starts per period").fill("10")
    unscripted_page.get_by_label("Concurrency").fill("3")
    unscripted_page.get_by_label("Capacity").fill("")
    button(unscripted_page, "Save limits").click()
    expect(page.locator("#limits header p")).to_have_text("concurrency 3")
    button(page, "Save limits").click()
    expect_report(page, "Saved rate. api has concurrency 3, rate 10 per 1 s.")
    assert local_app.queue("api").stats().limits == Limits(concurrency=3, rate=10)


def test_the_enqueue_form_says_which_job_holds_the_key_or_id(page, address, local_app):
    @local_app.task
    def work(): ...

    sign_in(page, address)

    def enqueue(id, key):
        page.goto(f"{address}/ui/enqueue")
        page.get_by_label("Id", exact=True).fill(id)
        page.get_by_label("Unique key").fill(key)
        button(page, "Enqueue").click()

    enqueue("first", "k")
    expect_report(page, "Enqueued as a new job.")
    for id, key, held in (("first", "", "id"), ("second", "k", "unique key")):
        enqueue(id, key)
        said = f"Not enqueued: this job holds the {held}. first"
        expect(page.locator(".problem")).to_have_text(said)
        expect(page.get_by_label("Id", exact=True)).to_have_value(id)
    link(page, "first").click()
    expect(page).to_have_url(f"{address}/ui/job?id=first")
    assert tasks(local_app) == ["work"]
