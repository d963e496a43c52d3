"""Jobs that are not empty, on Redis, against Celery and dramatiq with the same cores."""

from functools import partial

from benchmarks.harness import TIMEOUT, System, peer_python, trial
from benchmarks.report import Row, medians, showing_fastest
from benchmarks.suites.redis import redis
from tests.support.waiting import wait_until

LOADS = {
    "cpu": ("1 ms of CPU", 5000),
    "io": ("20 ms of I/O, 100 at once", 10_000),
    "arguments": ("100 KB of arguments", 2000),
}
PEERS = ("celery", "dramatiq")


def drain(system, n):
    """Over the middle 80% of the jobs, when every process is up and has work."""
    with trial(system, n) as one:
        one.produce("bulk")
        ledger = one.folder / "ended.txt"
        with one.worker():
            wait_until(lambda: ledger.read_bytes().count(b"\n") > n, "every job", TIMEOUT)
        ints, times = zip(*map(str.split, ledger.read_text().splitlines()), strict=True)
    if sorted(map(int, ints)) != list(range(-1, n)):
        raise RuntimeError("the jobs that ran are not the jobs that were enqueued")
    ended = sorted(map(float, times))[n // 10 : n - n // 10]
    return {"drain": (len(ended) - 1) / (ended[-1] - ended[0])}


def run(rounds):
    for load, (title, n) in LOADS.items():
        systems = {"jobyard": System("working_jobyard", {"load": load}, redis)}
        for peer in PEERS:
            systems[peer] = System(f"working_{peer}", {"load": load}, redis, peer_python(peer))
        m = medians(rounds, **{name: partial(drain, one, n) for name, one in systems.items()})
        ours = m["jobyard"]["drain"]
        yield from showing_fastest([Row(title, ours, "/s", m[one]["drain"], one) for one in PEERS])
