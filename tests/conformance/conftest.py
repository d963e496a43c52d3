import contextlib

import pytest

from jobyard.model import failures
from jobyard.model.records import Retention
from jobyard.stores import open_store
from tests.support.driver import Driver


@pytest.fixture
def yard(store):
    return Driver(store)


@pytest.fixture
def connect(url, namespace):
    """`connect(completed=0)` gives another driver on the namespace, with its own retention."""
    with contextlib.ExitStack() as stack:

        def opened(**retention):
            store = open_store(url, namespace, Retention(**retention))
            return Driver(stack.enter_context(contextlib.closing(store)))

        yield opened


@pytest.fixture
def prompt_rescues(monkeypatch):
    monkeypatch.setattr(failures, "RESCUE_SPREAD", 1)
