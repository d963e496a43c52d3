"""Input just under each limit runs, and input far over it is refused, all under a memory cap."""

import subprocess
import sys

import pytest

SCRIPT = """
import contextlib, itertools, resource
from datetime import UTC, datetime
resource.setrlimit(resource.RLIMIT_DATA, (600 * 2**20, 600 * 2**20))
from jobyard import App, ConfigurationError, InvalidJob, Spec, parallel, pipeline

MIB = 2**20
app = App()

@app.task
def echo(value):
    return value

@app.task(max_attempts=1)
def produce(size: int) -> str:
    return "x" * size

def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value

def nested_spec(depth):
    spec = echo.spec(1)
    for _ in range(depth):
        spec = pipeline(spec)
    return spec

def refused(make):
    try:
        app.enqueue(make())
    except InvalidJob:
        return True

key = "k" * 255
under = [
    echo.spec("x" * (4 * MIB - 20)),
    echo.spec(nested(100)),
    produce.spec(4 * MIB - 2),
    parallel([echo.spec(1)] * 20_000),
    pipeline([echo.spec("x" * (4 * MIB - 100))] * 4),
    echo.using(id=key, group=key, unique=key, label=key, queue="q" * 128).spec(1),
    echo.using(description="d" * 4096, meta=dict.fromkeys(map(str, range(32)), "m" * 4096)).spec(1),
    echo.using(expires=50 * 365 * 86_400, timeout=50 * 365 * 86_400).spec(1),
    echo.using(expires=datetime(2200, 12, 31, tzinfo=UTC)).spec(1),
    nested_spec(100),
]
jobs, huge = app.enqueue_many(under), produce.enqueue(100 * MIB)
app.worker(queues=["*"], concurrency=2).run_until_idle()
assert all(job.result(0) for job in jobs)
assert "4 MiB" in huge.info().errors[0].message

assert refused(lambda: echo.spec("x" * 100 * MIB))
assert refused(lambda: echo.spec(list(range(5_000_000))))
assert refused(lambda: echo.spec(nested(1_000_000)))
assert refused(lambda: parallel(itertools.repeat(echo.spec(1))))
assert refused(lambda: parallel(echo.spec("x" * MIB) for _ in itertools.count()))
by_name = (Spec("other", {"v": "x" * MIB + str(n)}) for n in itertools.count())
assert refused(lambda: parallel(by_name))
for option in ("id", "group", "unique", "label", "queue", "description"):
    assert refused(lambda: echo.using(**{option: "k" * 100 * MIB}).spec(1))
assert refused(lambda: echo.using(meta={"k": "m" * 100 * MIB}).spec(1))
assert refused(lambda: echo.using(meta=dict.fromkeys(map(str, range(100_000)), "")).spec(1))
assert refused(lambda: echo.using(delay=1e300).spec(1))
assert refused(lambda: echo.using(run_at=datetime(9999, 1, 1, tzinfo=UTC)).spec(1))
assert refused(lambda: nested_spec(1_000_000))

assert App("memory://", namespace="n" * 40).enqueue(Spec("echo")).info().state == "ready"
with contextlib.suppress(ConfigurationError):
    App(namespace="n" * 100 * MIB)
    raise AssertionError("the namespace was accepted")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_limits_hold_under_a_memory_cap(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
