import uuid

import pytest

from tests.server.serving import TOKENS, serving


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    """One service with its worker, on SQLite. Tests keep apart by their labels and queues."""
    with serving(tmp_path_factory.mktemp("service"), *TOKENS, "--grpc-port", "0") as client:
        yield client


@pytest.fixture
def word():
    """For a label or a queue that no other test uses."""
    return f"w{uuid.uuid4().hex[:12]}"
