"""One campaign on one store."""

import contextlib
import itertools
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic, sleep, time

from jobyard import App, StoreUnavailable
from jobyard.model.times import SECOND
from jobyard.stores import open_store
from tests.chaos import checker, faults, ledger, rules, workers
from tests.support.backends import running
from tests.support.processes import ROOT
from tests.support.release import RELEASE, unpack_release
from tests.support.waiting import DEADLINE, wait_until

_NAMESPACE = "chaos"
_APP = "tests.chaos.tasks:app"
_WORKERS, _PRODUCERS = 4, 3


@dataclass
class Report:
    jobs: int
    faults: Counter
    extra_runs: int
    rescues: int
    violations: dict[str, list[str]]
    seen: checker.Evidence


@dataclass
class Campaign:
    """The seed fixes the jobs and the faults. How they interleave is up to the machine."""

    store_name: str
    jobs: int
    faults: int
    seed: int
    lease: float = 3
    pause: float = 0.5
    """Seconds between faults."""
    patience: float = DEADLINE
    """For how long no job may end before the campaign stops waiting."""
    workers: int = _WORKERS
    kinds: dict[str, int] | None = None
    app: str = _APP
    old_jobs: int = 0
    """Release 0.1 first gets this many, and is killed while it works on them."""

    def run(self, folder):
        """The ledger and the processes' logs stay in `folder`."""
        with running(self.store_name) as backend:
            url = backend.url_for(_NAMESPACE)
            with contextlib.closing(open_store(url, _NAMESPACE)) as store:
                with ledger.recording(folder), contextlib.ExitStack() as stack:
                    env = self._environment(url, folder)
                    if self.old_jobs:
                        self._leave_busy(backend, env, folder)
                    calm_at, exits = self._fight(backend, env, store, folder, stack)
                seen = checker.Evidence(ledger.read(folder), store, calm_at, self.lease)
        return Report(
            jobs=len(seen.jobs),
            faults=Counter(fault.kind for fault in seen.faults),
            extra_runs=sum(max(0, len(runs) - 1) for runs in seen.runs.values()),
            rescues=sum(job.rescues for job in seen.jobs.values()),
            violations=checker.violations(seen) | ({"processes_lived": exits} if exits else {}),
            seen=seen,
        )

    def _environment(self, url, folder):
        return os.environ | {
            "PYTHONPATH": str(ROOT),
            "JOBYARD_STORE": url,
            "CHAOS_FOLDER": str(folder),
            "CHAOS_NAMESPACE": _NAMESPACE,
            "CHAOS_LEASE": str(self.lease),
            "CHAOS_STORE": self.store_name,
            "CHAOS_DEPLOY": "0",
        }

    def _leave_busy(self, backend, env, folder):
        """The release runs its own campaign's app and producer, which write to the same ledger."""

        def count(kind):
            return sum(isinstance(event, kind) for event in ledger.read(folder))

        (old := folder / "release").mkdir()
        source = unpack_release(old, "tests")
        env = env | {"PYTHONPATH": os.pathsep.join([str(source), str(old)])}
        _allow(folder, 1)
        with contextlib.closing(
            workers.producer("old", self.seed, self.old_jobs, backend, env)
        ) as one:
            assert not workers.exit_of(one.process)
        with contextlib.closing(
            workers.worker(f"worker of {RELEASE}", _APP, backend, env)
        ) as worker:
            wait_until(lambda: count(ledger.Ended) > self.old_jobs / 4, "the release to be busy")
            began = monotonic()
        ledger.write(folder, ledger.Fault("kill_release", began, monotonic(), [worker.name]))
        assert count(ledger.Ended) < self.old_jobs

    def _fight(self, backend, env, store, folder, stack):
        """Returns when the faults were over, and a line for each process that ended badly.

        The processes race to create or migrate the store.
        """

        def started(client):
            return stack.enter_context(contextlib.closing(client))

        def have_started():
            with contextlib.suppress(StoreUnavailable):
                return len(store.metadata.workers()) == len(crew)

        _allow(folder, 0)
        share = -(-self.jobs // _PRODUCERS)
        crew = [
            started(workers.worker(f"worker-{n}", self.app, backend, env))
            for n in range(self.workers)
        ]
        producers = [
            started(workers.producer(f"producer-{n}", self.seed, share, backend, env))
            for n in range(_PRODUCERS)
        ]
        wait_until(have_started, "the workers to start")
        app = started(App(env["JOBYARD_STORE"], namespace=_NAMESPACE))
        mischief = faults.Faults(self.store_name, backend, app, folder, self.lease, crew, producers)
        self._inflict(mischief, self.kinds or faults.kinds_for(self.store_name), crew, folder)
        calm_at = time() * SECOND
        self._wait_for_the_last_job(store, producers, calm_at)
        for worker in crew:
            worker.process.send_signal(signal.SIGTERM)
        exits = {client.name: workers.exit_of(client.process) for client in (*crew, *producers)}
        return calm_at, [f"{name} {how}" for name, how in exits.items() if how]

    def _inflict(self, mischief, kinds, crew, folder):
        """The store, the fleet and each worker suffer one fault at a time, as jobs keep coming."""
        chance, begun, counting = random.Random(self.seed), itertools.count(1), threading.Lock()

        def allow_more():
            with counting:
                _allow(folder, next(begun) / (self.faults + 1))

        def inflict(kind, worker, chance):
            allow_more()  # Only now, or a fault that waited its turn would find the jobs all done.
            sleep(chance.uniform(0, 0.2))  # Strike while those are being enqueued and run.
            mischief.inflict(kind, worker, chance)

        allow_more()
        with contextlib.ExitStack() as stack:
            lines = {
                one: stack.enter_context(ThreadPoolExecutor(1)) for one in ("store", "fleet", *crew)
            }
            inflicted = []
            for kind in faults.deal(kinds, self.faults, chance):
                sleep(self.pause)
                if kind in faults.ON_THE_STORE or kind in faults.ON_THE_FLEET:
                    worker, line = None, "store" if kind in faults.ON_THE_STORE else "fleet"
                else:
                    worker = line = chance.choice(crew)
                own_chance = random.Random(chance.random())
                inflicted.append(lines[line].submit(inflict, kind, worker, own_chance))
        for fault in inflicted:
            fault.result()

    def _wait_for_the_last_job(self, store, producers, calm_at):
        moved_at, before = monotonic(), None
        while monotonic() < moved_at + self.patience:
            produced = all(producer.process.poll() is not None for producer in producers)
            with contextlib.suppress(StoreUnavailable):
                # A tick from before the calm may be uncommitted, until a later one has been fired.
                ticks = [schedule.next_at for schedule in store.metadata.schedules()]
                has_ticked = all(at > calm_at + rules.TICK * SECOND for at in ticks)
                queues = store.queries.stats()
                if produced and has_ticked and not any(stats.unfinished for stats in queues):
                    return
                ended = sum(stats.completed for stats in queues if stats.name != rules.TICKS)
                if ended != before:
                    moved_at, before = monotonic(), ended
            sleep(0.3)  # Out of step with the ticks.


def _allow(folder, share):
    """Let producers go on to this share of their jobs. A link is replaced atomically."""
    (folder / "progress.new").symlink_to(str(share))
    (folder / "progress.new").replace(folder / "progress")
