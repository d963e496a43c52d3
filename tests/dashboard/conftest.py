import contextlib

import pytest

from jobyard import App
from tests.dashboard.site import TOKEN, Operator, dashboard_of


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
