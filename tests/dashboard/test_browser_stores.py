"""In Chromium, once on every store: bulk actions, flows, a group's holder, and signing out."""

from playwright.sync_api import expect

from jobyard import Spec, parallel, pipeline
from tests.dashboard.browsing import button, expect_report, link, sign_in
from tests.dashboard.site import complete, dashboard_of, fail


def test_failures_and_flows_are_fixed_and_cleared(page, app):
    app.enqueue(parallel([Spec("optional")] * 2, max_failures=1))
    fail(app)
    complete(app)
    app.enqueue(pipeline(Spec("extract"), parallel([Spec("load")] * 12)))
    complete(app)
    complete(app, 9)
    fail(app, 3)
    app.enqueue_many([Spec("alone")] * 2)
    fail(app, 2)
    app.enqueue_many(Spec(task, queue="tenants", group="acme") for task in ("head", "next"))

    with dashboard_of(app) as address:
        sign_in(page, f"{address}/ui/failures")
        rows = page.locator("tbody tr")
        expect(rows.locator(".name")).to_have_text(["load", "alone", "optional"])
        for row, buttons in enumerate((["Retry…"], ["Retry…", "Remove…"], [])):
            expect(rows.nth(row).locator(".button")).to_have_text(buttons)
        expect(rows.last).to_contain_text("1 cannot be retried")
        link(rows.first, "Open the newest flow").click()
        expect(page.locator(".counts a")).to_have_text(["3 failed", "9 completed"])

        page.goto(f"{address}/ui/jobs?queue=default")
        page.get_by_label("Select all on this page").check()
        button(page, "Retry…").click()
        expect(page.locator(".consequences")).to_contain_text("Leaves out 1: its unique key")
        button(page, "Retry 3 jobs and 4 flow members").click()
        expect(page.get_by_role("status")).to_contain_text("Retried 3 jobs and 4 flow members.")
        assert app.queue("default").stats().ready == 5

        page.goto(f"{address}/ui/groups")
        expect(page.locator(".holder")).to_contain_text("head")
        page.goto(f"{address}/ui/jobs?queue=default")
        for action, jobs, done in (
            ("Cancel", "3 jobs and 4 flow members", "Cancelled"),
            ("Remove", "4 jobs and 16 flow members", "Removed"),
        ):
            button(page, f"{action} all that match").click()
            button(page, f"{action} {jobs}").click()
            expect_report(page, f"{done} {jobs}.")
        assert sorted(job.task for job in app.jobs()) == ["head", "next"]

        cookies = page.context.cookies()
        button(page, "Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        page.context.add_cookies(cookies)
        assert page.goto(address).status == 401
