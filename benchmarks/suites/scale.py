"""A store that holds millions of jobs, against an empty one. $STORES picks the stores."""

import contextlib
import itertools
import os
import time
from statistics import median

from benchmarks.harness import System, throughput
from benchmarks.report import Row
from benchmarks.storage import stored_bytes
from jobyard import App, Spec
from jobyard.model import outcomes
from jobyard.model.ids import new_ids
from jobyard.model.planning import plan
from jobyard.model.records import ClaimRequest, NewJob
from jobyard.model.times import DAY
from tests.support.backends import running

BATCH = 2000
SCHEDULED = 1_000_000
DRAINED = 100_000


def add(store, spec, count):
    (model,) = plan(spec, {})
    store.add([NewJob(id, model.args, model.profile) for id in new_ids(count)])


def fill(store, finished, scheduled):
    """Through the store's own operations, so the rows are what a worker would have left."""
    for batch in range(finished // BATCH):
        add(store, Spec("noop", {"i": 123_456}), BATCH)
        jobs = store.claim(ClaimRequest(["default"], f"0123456789:{batch:010x}", DAY, BATCH)).jobs
        store.settle([outcomes.completed(job, "null") for job in jobs])
    for _ in range(scheduled // BATCH):
        add(store, Spec("noop", {"i": 123_456}, delay=86_400), BATCH)


def milliseconds(call):
    def once():
        began = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - began)

    return median(once() for _ in range(50))


def measure(url):
    def first_page():
        return list(itertools.islice(app.jobs(state="completed", queue="default"), 50))

    with contextlib.closing(App(url)) as app:
        fill(app.store, BATCH, 0)  # An empty store needs a page to show.
        reads = {
            "stats": milliseconds(app.queue("default").stats),
            "page": milliseconds(first_page),
        }
    drain = throughput(System("jobyard", {}, lambda _: contextlib.nullcontext(url)), DRAINED)
    return {"drain": drain["drain"], **reads}


def measure_empty(name, large):
    """With the large store's server frozen, or its upkeep would slow the baseline."""
    with contextlib.ExitStack() as stack:
        if name != "sqlite":
            large.server.freeze()
            stack.callback(large.server.thaw)
        return measure(stack.enter_context(running(name)).url_for("jobyard"))


def run(rounds):
    for name in os.environ.get("STORES", "sqlite,postgres,redis,mysql").split(","):
        finished = 2_000_000 if name == "redis" else 10_000_000
        with running(name) as large:
            url = large.url_for("jobyard")
            with contextlib.closing(App(url)) as app:
                fill(app.store, finished, SCHEDULED)
            size = stored_bytes(name, url) / (finished + SCHEDULED)
            os.sync()
            samples = [(measure(url), measure_empty(name, large)) for _ in range(rounds)]
        full, empty = (
            {key: median(one[key] for one in side) for key in side[0]}
            for side in zip(*samples, strict=True)
        )
        title = f"{name}, {finished:,} finished and {SCHEDULED:,} scheduled"
        yield Row(f"{title}: drain", full["drain"], "/s", empty["drain"], "empty", at_least=0.8)
        yield Row(f"{name}: stats", full["stats"], "ms", empty["stats"], "empty", at_most=2)
        yield Row(f"{name}: first page", full["page"], "ms", empty["page"], "empty", at_most=2)
        yield Row(f"{name}: storage per job", size, "B")
