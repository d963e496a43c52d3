"""Full load under a short retention: storage and memory must level off.

$STORES picks the stores, and $MINUTES how long each runs. It takes one round.
"""

import contextlib
import os
import subprocess
import sys
import time
from statistics import mean

from benchmarks import usage
from benchmarks.harness import ROOT
from benchmarks.report import Row
from benchmarks.storage import stored_bytes
from jobyard import App
from tests.support.backends import running

KEEP = 5
BACKLOG = 20_000

app = App(keep_completed=KEEP)


@app.task
def noop(i: int) -> None:
    pass


def soak(name, url, seconds):
    """Keep the worker behind a backlog, and sample once a second."""
    app.configure(url)
    command = [sys.executable, "-m", "jobyard", "worker", f"{__name__}:app", "--store", url]
    worker = subprocess.Popen([*command, "--processes", "1", "--log-level", "warning"], cwd=ROOT)
    samples, enqueued, began = [], 0, time.monotonic()
    try:
        while (elapsed := time.monotonic() - began) < seconds:
            stats = app.queue("default").stats()
            if stats.ready < BACKLOG:
                enqueued += len(app.enqueue_many(map(noop.spec, range(BACKLOG // 2))))
            else:
                time.sleep(0.05)
            if elapsed > len(samples) + 1:
                sizes = (stored_bytes(name, url) / 1e6, usage.rss_mb(worker.pid))
                samples.append((stats.completed, *sizes))
    finally:
        worker.terminate()
        worker.wait()
    return enqueued / seconds, samples


def run(_rounds):
    seconds = 60 * float(os.environ.get("MINUTES", 10))
    for name in os.environ.get("STORES", "sqlite,postgres,redis,mysql").split(","):
        with running(name) as backend, contextlib.closing(app):
            rate, samples = soak(name, backend.url_for("jobyard"), seconds)
        fifth = len(samples) // 5
        middle, last = (
            [mean(column) for column in zip(*part, strict=True)]
            for part in (samples[2 * fifth : 3 * fifth], samples[-fifth:])
        )
        yield Row(f"{name}, {seconds / 60:g} minutes: enqueued, run and pruned", rate, "/s")
        yield Row(
            f"{name}: finished jobs kept", last[0], "", rate * KEEP, f"{KEEP} s of", at_most=1.5
        )
        for index, what in ((1, "storage"), (2, "worker memory")):
            title = f"{name}: {what} in the last fifth"
            yield Row(title, last[index], "MB", middle[index], "middle fifth", at_most=1.15)
