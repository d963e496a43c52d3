"""The loop that owns a worker's leases and deadlines. It runs no task code.

The loop reads the runners' reports, records steps, settles and claims. So that nothing waits for a
slow call to the store, three more threads share its lock:

leases        renews them, and learns of cancels
deadlines     reads the pipes and stops jobs, while the loop is in a call to the store
maintenance   declares, fires schedules and sweeps
"""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from time import monotonic, sleep

from jobyard.client.hooks import DEFAULT_GRACE
from jobyard.client.parts import AppParts
from jobyard.model.errors import ConfigurationError
from jobyard.model.info import WorkerInfo
from jobyard.model.records import ClaimedJob, Outcome
from jobyard.model.states import Pool
from jobyard.stores.contract import CALL_DEADLINE
from jobyard.worker import background_log, wire
from jobyard.worker.completer import Completer
from jobyard.worker.fetcher import POLL, Fetcher
from jobyard.worker.hosts import RunnerHost
from jobyard.worker.leases import Leases
from jobyard.worker.logs import log
from jobyard.worker.maintenance import Maintenance
from jobyard.worker.pending import PendingOutcomes
from jobyard.worker.pool import EXIT_TIMEOUT, RunnerPool
from jobyard.worker.queues import ServedQueues
from jobyard.worker.recorder import Recorder
from jobyard.worker.run_counter import RunCounter
from jobyard.worker.runner import STOP_TIMEOUT, Reason, Runner
from jobyard.worker.threads import LoopLock, start_thread
from jobyard.worker.tokens import claimed_at
from jobyard.worker.wakeup import Wakeup

DEFAULT_CONCURRENCY = 100

# Seconds.
_DEADLINES_EVERY = 0.025
_STAND_IN_EVERY = 0.1
_IDLE_CHECK_GAP = 0.05
_LINGER = 0.02
_DISTANT = 0.002

_WORTH_SETTLING = 500
_WORTH_OVERLAPPING = 200
_MOST_FAILED_STARTS = 3


class Supervisor:
    """`run` blocks its thread. `stop`, `wake`, `when_idle` and `concurrency` are for any thread."""

    def __init__(
        self,
        app: AppParts,
        start_host: Callable[[wire.Ends, bool], RunnerHost],
        *,
        queues: Iterable[str] | None = None,
        processes: int = 0,
        concurrency: int = DEFAULT_CONCURRENCY,
        loops: int = 1,
        logs_failures: bool = True,
    ) -> None:
        """`start_host(ends, shared)` starts a runner. Without `processes`, all jobs share one."""
        self.app = app
        self.id = os.urandom(5).hex()
        self.queues = ServedQueues(app, queues)
        self.concurrency = concurrency
        self.last_turn = monotonic()
        self._start_host = start_host
        self._processes = processes
        self._started_at = datetime.now(UTC)
        self._pending = pending = PendingOutcomes(app, logs_failures)
        self._shared = RunnerPool(pending, self._spawn, concurrency, loops)
        pools = {Pool.SHARED: self._shared}
        if processes:
            pools[Pool.SERIAL] = RunnerPool(pending, self._spawn, processes)
        self._pools = list(pools.values())
        self._lock = LoopLock()
        self.runs = RunCounter()
        self._maintenance = Maintenance(app, self._describe, self._resume, self.runs)
        self._health = self._maintenance.health
        self._fetcher = Fetcher(app, self.id, self.queues, pending, pools, self._lock)
        self._leases = Leases(app, pending, self._lock)
        self._completer = Completer(app, pending, self._leases, self._lock)
        self.on_outcomes(self.runs.add)
        self._recorder = Recorder(app, pending, self._leases, self._lock)
        self._check_at = 0.0
        self._to_stop: dict[tuple[int, str], Reason] = {}
        self._maintain_now, self._has_ended = threading.Event(), threading.Event()
        self._fatal_error: Exception | None = None
        self.gives_up = False
        """Whether `run` raises if no runner can start, where it would otherwise keep trying."""
        self._settled_at = self._idle_checked_at = 0.0
        self._gathering_since = math.inf
        self._idle_waiters: list[Callable[[], None]] = []
        self.stopping = False
        self._grace_ends = math.inf
        self._has_stopped_jobs = False
        self._last_step_at = math.inf
        """From then on a job is handed back between two steps, rather than stopped in one."""
        self._wakeup = Wakeup()

    @property
    def load(self) -> int:
        """How many jobs it holds."""
        return sum(pool.load for pool in self._pools)

    @property
    def is_ready(self) -> bool:
        """It has reached its store, still can, and has runners to take jobs."""
        can_run = all(pool.can_run for pool in self._fetcher.pools)
        return (
            self._maintenance.has_swept and self._health.reachable and can_run and not self.stopping
        )

    def stop(self, grace: float = DEFAULT_GRACE) -> None:
        """Claim no more, wait this long for running jobs, then stop them and hand them back."""
        self._grace_ends = min(self._grace_ends, monotonic() + grace)
        self._last_step_at = min(self._last_step_at, monotonic() + grace / 2)
        self.stopping = self._maintenance.is_leaving = True
        self.wake()

    def on_outcomes(self, observe: Callable[[list[Outcome]], None]) -> None:
        """Call `observe`, on the supervisor's thread, with each batch that the store has taken."""
        self._completer.observers.append(observe)

    def seconds_since_claim(self, outcome: Outcome) -> float:
        """Tell a callback of `on_outcomes` how long ago this worker claimed the outcome's job."""
        return monotonic() - claimed_at(outcome.job)

    def when_idle(self, callback: Callable[[], None]) -> None:
        """Call back once nothing is ready, running, or due within a minute."""
        self._idle_waiters.append(callback)
        self.wake()

    def wake(self) -> None:
        self._wakeup.set()

    def _resume(self) -> None:
        """The store is back."""
        self._maintain_now.set()
        self.wake()

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.app.registry.worker_hooks.serving())
            stack.callback(background_log.flush)
            stack.enter_context(background_log.never_waiting())
            self._selector = stack.enter_context(selectors.DefaultSelector())
            stack.enter_context(self._wakeup.registered(self._selector, self._fetcher.on_news))
            stack.callback(
                self.app.backend.watch(self.wake, lambda: self.queues.patterns, self.app.tasks)
            )
            self._threads = [
                start_thread("maintenance", self._maintain),
                start_thread("leases", self._keep_leases),
                start_thread("deadlines", self._stand_in),
            ]
            stack.callback(self._leave)
            with self._lock:
                self._keep_runners(monotonic())
                while not self._is_done():
                    self._turn()

    def _spawn(self, slots: int | None) -> Runner:
        def start_host(ends: wire.Ends) -> RunnerHost:
            return self._start_host(ends, slots is not None)

        return Runner(self.app, self._pending, self._selector, start_host, slots)

    def _is_done(self) -> bool:
        if not self.stopping:
            return False
        # An idle worker exits during an outage: its failed claim most likely took nothing.
        may_abandon = self._fetcher.unanswered_token and self._health.reachable
        if not (self.load or self._completer.unsettled or may_abandon):
            return True
        return monotonic() > self._grace_ends + STOP_TIMEOUT + 1

    def _turn(self) -> None:
        self._wait()
        self.last_turn = monotonic()
        if self._is_at_rest():  # A new job need not wait for the pools to be tended.
            self._try(self._claim)
        self._tend_pools()
        self._try(self._call_store)
        if self._fatal_error:
            raise self._fatal_error

    def _is_at_rest(self) -> bool:
        is_busy = self.load or self._completer.unsettled or self._fetcher.unanswered_token
        return not is_busy and self._shared.capacity == self.concurrency

    def _try(self, work: Callable[[], None]) -> None:
        """Call the store, unless it is out of reach."""
        began = monotonic()
        try:
            if self._health.reachable:
                work()
        except ConfigurationError as error:
            self._fail(error)
        except Exception as error:
            self._maintenance.note_failure(error, began)

    def _fail(self, error: Exception) -> None:
        self._fatal_error = self._fatal_error or error
        self.wake()

    # The pools

    def _tend_pools(self) -> None:
        now = monotonic()
        self._shared.capacity = self.concurrency
        if checks := now >= self._check_at:
            self._check_at = now + _DEADLINES_EVERY
        reasons = self._to_stop | self._recorder.to_stop
        self._to_stop, self._recorder.to_stop = {}, {}
        for pool in self._pools:
            pool.stop(reasons)
            if self.stopping:
                self._wind_down(pool, now)
            (pool.check_deadlines if checks else pool.collect)(now)
        if not self.stopping and (checks or any(one.lacks_runner for one in self._fetcher.pools)):
            self._keep_runners(now)

    def _keep_runners(self, now: float) -> None:
        for pool in self._fetcher.pools:
            pool.keep_runners(now)
            is_hopeless = pool.starter.failed_starts >= _MOST_FAILED_STARTS and not pool.can_run
            if self.gives_up and is_hopeless:
                self._fail(ConfigurationError(f"no runner can start: {pool.starter.fault}"))

    def _wind_down(self, pool: RunnerPool, now: float) -> None:
        pool.give_back_unstarted()
        if now >= self._grace_ends and (jobs := list(pool.jobs())):
            if not self._has_stopped_jobs:
                log.warning("the grace has run out, so jobs that still run are stopped")
            self._has_stopped_jobs = True
            pool.stop({(job.seq, job.token): Reason.SHUTDOWN for job in jobs})

    def _has_prefetched(self) -> bool:
        return any(pool.has_prefetched for pool in self._pools)

    # Waiting

    def _wait(self) -> None:
        now = monotonic()
        wake_at = self._check_at if self.load or self.stopping else now + POLL
        if self._health.reachable:
            wake_at = min(wake_at, self._next_store_call(now))
        gathers = wake_at > now and (self._pending.progress or self._has_prefetched())
        gathers = gathers and not self._recorder.is_in_use  # Jobs wait for its answers.
        with self._lock.released(away=False):
            if gathers:  # Waking for each report would cost more than the jobs do.
                sleep(min(0.001, wake_at - now))
            events = self._selector.select(max(0, wake_at - monotonic()))
        for key, _ in events:
            key.data()

    def _next_store_call(self, now: float) -> float:
        times = [self._settle_at(now), self._completer.retry_at, self._recorder.next_at]
        if self._may_claim():
            times.append(self._fetcher.next_claim())
        if self._idle_waiters and self._maintenance.has_swept and not self.load:
            times.append(max(now + 0.001, self._idle_checked_at + _IDLE_CHECK_GAP))
        return min(times)

    def _settle_at(self, now: float) -> float:
        """When to write outcomes: at once, unless more are likely to join them."""
        waiting = len(self._pending.outcomes)
        if not waiting or self._completer.is_settling:
            self._gathering_since = math.inf
            return math.inf
        self._gathering_since = min(self._gathering_since, now)
        if waiting >= _WORTH_SETTLING or self._completer.is_behind:
            return now
        if self._has_prefetched():
            return self._settled_at + _LINGER
        # Outcomes that just miss a batch would wait out its round trip, and the next claim's too.
        if self.load and (round_trip := self._fetcher.round_trip) > _DISTANT:
            return self._gathering_since + min(_LINGER, round_trip)
        return now

    def _may_claim(self) -> bool:
        """A claim must follow the declarations, to meet their limits."""
        return self._maintenance.has_declared and not (self.stopping or self._completer.is_behind)

    # The loop's calls to the store

    def _call_store(self) -> None:
        self._fetcher.abandon_unanswered()
        self._recorder.run(is_leaving=monotonic() >= self._last_step_at)
        self._completer.retry()
        self._settle()
        self._claim()
        self._tell_if_idle()

    def _settle(self) -> None:
        now = monotonic()
        if now < self._settle_at(now):
            return
        waiting, has_backlog = len(self._pending.outcomes), self._fetcher.has_backlog
        if self.app.store.concurrent and waiting >= _WORTH_OVERLAPPING and not self.stopping:
            # With no backlog, the next claim lives on what these endings make ready. So they go in
            # parts, and the claim for one overlaps the next.
            most = waiting if has_backlog else _WORTH_SETTLING
            self._completer.start_settling(most, self._try, self.wake)
        else:
            if (has_backlog and waiting >= _WORTH_SETTLING) or self._fetcher.claims_singly:
                self._claim()  # This gives the runners work while the store writes.
            self._completer.settle()
        self._settled_at = monotonic()
        self._fetcher.wake()

    def _claim(self) -> None:
        if self._may_claim():
            self._fetcher.claim(self._sweep_within, self._completer.locked_queues)

    def _sweep_within(self, wait: int | None) -> None:
        if self._maintenance.sweep_within(wait):
            self._maintain_now.set()

    # The other threads

    def _maintain(self) -> None:
        def maintain() -> None:
            had_declared = self._maintenance.has_declared
            self._maintenance.declare()
            if self._maintenance.fire_schedules() or not had_declared:
                self.wake()
            if self._maintenance.sweep():
                self.wake()

        while not (self._has_ended.is_set() or self._fatal_error):
            self._try(maintain)
            wait = self._maintenance.next_at - monotonic() if self._health.reachable else POLL
            self._maintain_now.wait(max(0, wait))
            self._maintain_now.clear()

    def _keep_leases(self) -> None:
        def held() -> Iterator[ClaimedJob]:
            for pool in self._pools:
                yield from pool.jobs()
            yield from self._completer.jobs()

        def renew() -> None:
            if reasons := self._leases.renew(held):
                with self._lock:
                    self._to_stop |= reasons
                self.wake()

        while not self._has_ended.wait(self._leases.renew_every):
            if self._health.reachable:
                self._try(renew)
            else:  # The store may be refusing only some other call.
                with contextlib.suppress(Exception):
                    renew()

    def _stand_in(self) -> None:
        try:
            while not self._has_ended.wait(_STAND_IN_EVERY):
                if self._lock.is_loop_away and monotonic() > self._check_at + _STAND_IN_EVERY / 2:
                    with self._lock:
                        if self._lock.is_loop_away:
                            self._tend_pools()
        except Exception as error:
            self._fail(error)

    def _describe(self) -> WorkerInfo:
        where = (self.id, os.uname().nodename, os.getpid(), self.queues.patterns)
        return WorkerInfo(*where, self._processes, self.concurrency, self._started_at)

    def _tell_if_idle(self) -> None:
        # A callback that is added during this check waits for the next.
        waiters = len(self._idle_waiters)
        if not (waiters and self._maintenance.has_swept) or self.load or self._completer.unsettled:
            return
        if monotonic() >= self._idle_checked_at + _IDLE_CHECK_GAP:
            with self._lock.released():
                idle = self.queues.are_idle(bool(self._pending.deferrals))
            self._idle_checked_at = monotonic()
            for _ in range(waiters if idle else 0):
                self._idle_waiters.pop(0)()

    def _leave(self) -> None:
        self._health.close()
        self._has_ended.set()
        self._maintain_now.set()
        if left := self.load + self._completer.unsettled:
            log.warning("leaving %d jobs to be rescued when their leases lapse", left)
        with self._lock:
            runners = [runner for pool in self._pools for runner in pool.dismiss_all()]
        deadline = monotonic() + EXIT_TIMEOUT
        for runner in runners:
            runner.host.has_ended(wait=max(0, deadline - monotonic()) * runner.is_up)
            runner.host.kill()
        for thread in self._threads if self._health.reachable else ():
            thread.join(CALL_DEADLINE)  # A last announcement would list the worker again.
        self._maintenance.leave()
