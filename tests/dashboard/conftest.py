import contextlib

import pytest
from playwright.sync_api import expect, sync_playwright

from jobyard import App
from tests.dashboard.site import TOKEN, Operator, dashboard_of
from tests.support.processes import chromium
from tests.support.waiting import DEADLINE


@pytest.fixture
def operator(app):
    """Signed in to the dashboard of `app`, once on every store."""
    with dashboard_of(app) as address, contextlib.closing(Operator(address, TOKEN)) as client:
        yield client


@pytest.fixture
def local_app(tmp_path):
    """For what is the same on every store."""
    with contextlib.closing(App(f"sqlite:///{tmp_path}/jobs.db")) as made:
        yield made


@pytest.fixture
def address(local_app):
    with dashboard_of(local_app) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    program = chromium()
    expect.set_options(timeout=DEADLINE * 1000)
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def page(browser):
    """A test fails if a script breaks, or a page asks for what its policy forbids."""
    complaints = []
    with browser.new_context() as context:
        context.set_default_timeout(DEADLINE * 1000)
        opened = context.new_page()
        opened.on("pageerror", lambda error: complaints.append(str(error)))
        opened.on("console", lambda line: "Policy" in line.text and complaints.append(line.text))
        yield opened
    assert complaints == []
