"""How near many workers on one store come to the rate that their tasks allow."""

import contextlib

from benchmarks.harness import TIMEOUT, System, trial
from tests.support.waiting import wait_until


def percent_of_ideal(store, workers=16, seconds=0.05, n=3500):
    """From when the last worker has ended a job until the queue is about to run dry."""
    system = System("sleeping_jobyard", {"seconds": seconds}, store)
    with trial(system, n) as one, contextlib.ExitStack() as fleet:
        one.produce("bulk")
        ledger = one.folder / "ended.txt"
        for _ in range(workers):
            fleet.enter_context(one.worker())
        wait_until(lambda: ledger.read_bytes().count(b"\n") > n, "every job", TIMEOUT)
        ints, times, pids = zip(*map(str.split, ledger.read_text().splitlines()), strict=True)
    if sorted(map(int, ints)) != list(range(-1, n)) or len(set(pids)) != workers:
        raise RuntimeError("not every job ran once, or not every worker took part")
    all_up = max(map(pids.index, set(pids)))
    ended = sorted(map(float, times))[all_up : -5 * workers]
    rate = (len(ended) - 1) / (ended[-1] - ended[0])
    return {"percent": 100 * rate / (workers / seconds)}
