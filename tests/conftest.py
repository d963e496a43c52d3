"""Fixtures. A test that takes `backend`, or any fixture built on it, runs once on every store."""

import contextlib
import os
import uuid
from inspect import signature

import pytest
from hypothesis import HealthCheck, settings

from jobyard import App
from jobyard.stores import open_store
from tests.support.backends import BACKENDS, running
from tests.support.fleet import Fleet
from tests.support.project import Project
from tests.support.rabbitmq import running_rabbitmq

_REUSED = "reused"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--stores", default=",".join(BACKENDS), help="default: %(default)s")


def pytest_configure(config):
    config.addinivalue_line("markers", "stores(*names): run only on these stores")


def pytest_generate_tests(metafunc):
    if "store_name" not in metafunc.fixturenames:
        return
    only = metafunc.definition.get_closest_marker("stores")
    chosen = metafunc.config.getoption("stores").split(",")
    # A server starts once in each process that uses it, so its tests are kept in two groups.
    half = "workers" if "fleet" in metafunc.fixturenames else "contract"
    shares_server = "backend" in metafunc.fixturenames
    metafunc.parametrize(
        "store_name",
        [
            pytest.param(
                name,
                marks=[pytest.mark.xdist_group(f"{name}-{half}")]
                if shares_server and name != "sqlite"
                else [],
            )
            for name in chosen
            if not only or name in only.args
        ],
    )


@pytest.fixture(scope="session")
def shared_backends():
    """`shared_backends(name)` gives that store's server, started at its first use."""
    started = {}
    with contextlib.ExitStack() as stack:

        def get(name):
            if name not in started:
                started[name] = stack.enter_context(running(name))
            return started[name]

        yield get


@pytest.fixture(scope="session")
def rabbit():
    with running_rabbitmq("max_message_size = 1048576") as node:
        yield node


@pytest.fixture
def backend(store_name, shared_backends):
    return shared_backends(store_name)


@pytest.fixture
def own_backend(store_name):
    """A server that this test may kill or freeze."""
    with running(store_name) as server:
        yield server


@pytest.fixture
def namespace(request):
    return _REUSED if _reuses_schema(request) else f"t{uuid.uuid4().hex[:12]}"


def _is_on_mongodb(node):
    return hasattr(node, "callspec") and node.callspec.params.get("store_name") == "mongodb"


def _reuses_schema(request):
    """Under emulation, making MongoDB's indexes takes longer than most tests do.

    So a conformance test that does not look at the server or its schema gets emptied collections.
    """
    node = request.node
    if not _is_on_mongodb(node):
        return False
    is_about_schema = node.path.stem in ("test_absence", "test_schema")
    has_server = (
        "own_backend" in node.fixturenames or "backend" in signature(node.function).parameters
    )
    return node.path.parent.name == "conformance" and not (is_about_schema or has_server)


@pytest.fixture
def url(backend, namespace):
    yield backend.url_for(namespace)
    backend.empty(namespace) if namespace == _REUSED else backend.drop(namespace)


@pytest.fixture
def store(url, namespace):
    with contextlib.closing(open_store(url, namespace)) as opened:
        yield opened


@pytest.fixture
def app(url, namespace):
    """An app with no tasks yet."""
    with contextlib.closing(App(url, namespace=namespace)) as made:
        yield made


@pytest.fixture
def backlog(store_name):
    """How many jobs make a backlog. MongoDB may be running under emulation."""
    return 1000 if store_name == "mongodb" else 10_000


@pytest.fixture
def fleet(url, namespace, tmp_path):
    with Fleet(url, namespace, tmp_path) as made:
        yield made


@pytest.fixture
def project(fleet):
    with contextlib.closing(Project(fleet)) as made:
        yield made


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("JOBYARD_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _priority_for_mongodb(request):
    """Under emulation even an idle worker keeps MongoDB busy, so its tests should end soon.

    The server and the workers that a test starts inherit the priority. Only root can raise it.
    """
    usual = os.getpriority(os.PRIO_PROCESS, 0)
    if _is_on_mongodb(request.node):
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, usual - 10)
    yield
    os.setpriority(os.PRIO_PROCESS, 0, usual)
