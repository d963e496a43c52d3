"""Input just under each limit runs, and input far over it is refused, all under a memory cap."""

import subprocess
import sys

import pytest

SCRIPT = """
import itertools, resource
resource.setrlimit(resource.RLIMIT_DATA, (600 * 2**20, 600 * 2**20))
from jobyard import App, InvalidJob, JobFailed, Spec, parallel, pipeline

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
for option in ("id", "group", "unique", "label", "queue"):
    assert refused(lambda: echo.using(**{option: "k" * 100 * MIB}).spec(1))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_limits_hold_under_a_memory_cap(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
