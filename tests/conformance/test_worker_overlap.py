"""A busy worker settles on a second thread while it claims, where the store allows that."""

import contextlib
import itertools
import subprocess
import sys
import threading

import pytest

from jobyard import App
from jobyard.worker import supervisor
from tests.support.proxy import Proxy
from tests.support.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.stores("postgres", "mysql")

FATES = ("answered", "never sent", "done but not answered")


class Ambush:
    """Takes the store away from a settle and a claim that overlap, once for each pair of fates."""

    def __init__(self, store, proxy):
        self.fates = list(itertools.product(FATES, FATES))
        self._now, self._settle, self._claim = (
            store.queries.now,
            store.transitions.settle,
            store.transitions.claim,
        )
        self._both_here = threading.Barrier(2)
        self._store_gone = threading.Barrier(2, proxy.refuse)
        self._store_back = threading.Barrier(2, lambda: (self.fates.pop(), proxy.heal()))
        store.transitions.settle, store.transitions.claim = self.settle, self.claim

    def settle(self, batch, busy):
        if self.fates and threading.current_thread().name == "jobyard-settle" and self._meet():
            return self._suffer(self.fates[-1][0], lambda one: self._settle(one, busy), batch)
        return self._settle(batch, busy)

    def claim(self, request):
        overlaps = any(thread.name == "jobyard-settle" for thread in threading.enumerate())
        if self.fates and overlaps and self._meet():
            return self._suffer(self.fates[-1][1], self._claim, request)
        return self._claim(request)

    def _meet(self):
        """A pool that has no room does not claim."""
        try:
            self._both_here.wait(0.1)
        except threading.BrokenBarrierError:
            self._both_here = threading.Barrier(2)
            return False
        return True

    def _suffer(self, fate, call, argument):
        answer = None if fate == "never sent" else call(argument)
        self._store_gone.wait(DEADLINE)
        try:
            if fate != "answered":
                self._now()  # Raises, as any call now would.
            return answer
        finally:
            self._store_back.wait(DEADLINE)


def test_losing_the_store_in_the_middle_strands_and_repeats_no_job(
    app, backend, url, namespace, monkeypatch
):
    monkeypatch.setattr(supervisor, "_WORTH_OVERLAPPING", 1)
    runs, enqueued, queue = [], 0, app.queue("default")

    def work(n: int) -> None:
        runs.append(n)

    def keep_a_backlog():
        nonlocal enqueued
        if queue.stats().ready < 300:
            enqueued += len(app.enqueue_many(task.spec(enqueued + n) for n in range(300)))
        return not ambush.fates

    with (
        Proxy(backend.port) as proxy,
        contextlib.closing(App(proxy.url(url), namespace=namespace, lease=3600)) as distant,
    ):
        task, ambush = distant.task(work), Ambush(distant.store, proxy)
        with distant.worker(concurrency=4):
            wait_until(keep_a_backlog, "every ambush")
            wait_until(lambda: queue.stats().completed == enqueued, "every job")
    assert sorted(runs) == list(range(enqueued))


OUTLIVING = """
import sys, threading
from jobyard import App
from jobyard.worker import supervisor

supervisor._WORTH_OVERLAPPING = 1
app = App(sys.argv[1], namespace=sys.argv[2])

@app.task
def work() -> None: ...

def drain():
    threading.main_thread().join()
    worker.run_until_idle()

app.enqueue_many([work.spec()] * 500)
worker = app.worker(concurrency=4)
threading.Thread(target=drain).start()
"""


@pytest.mark.stores("postgres")
def test_a_worker_goes_on_settling_after_the_main_thread_has_ended(app, url, namespace):
    subprocess.run([sys.executable, "-c", OUTLIVING, url, namespace], check=True, timeout=DEADLINE)
    assert app.queue("default").stats().completed == 500


@pytest.mark.stores("postgres")
def test_no_grouped_job_is_handed_back_to_a_distant_store(project, backend, url):
    tasks = project.load("""
        @app.task
        async def measure(text: str) -> int:
            return len(text)

        transitions = type(app.store.transitions)

        def settle(self, outcomes, *more, real=transitions.settle):
            note("settled", [outcome.state for outcome in outcomes])
            return real(self, outcomes, *more)

        if "--store" in sys.argv:
            transitions.settle = settle
    """)
    text = "x" * 20_000
    tasks.app.enqueue_many(tasks.measure.using(group=f"g{n % 150}").spec(text) for n in range(600))
    with Proxy(backend.port, delay=0.05) as proxy:
        project.burst("--store", proxy.url(url))
    assert [state for (some,) in project.notes("settled") for state in some] == ["completed"] * 600
