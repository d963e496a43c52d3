"""Claiming jobs for a worker's pools."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from time import monotonic

from jobyard.client.parts import AppParts
from jobyard.model import outcomes
from jobyard.model.policy import stored_options
from jobyard.model.records import Claim, ClaimedJob, ClaimRequest, Query
from jobyard.model.states import Pool, State
from jobyard.model.times import MINUTE, SECOND, micros
from jobyard.worker.lookahead import PREFETCH_AT_HEAD, Lookahead
from jobyard.worker.pending import PendingOutcomes
from jobyard.worker.pool import RunnerPool
from jobyard.worker.prefetch import MOST_PREFETCHED
from jobyard.worker.queues import ServedQueues
from jobyard.worker.threads import LoopLock
from jobyard.worker.tokens import new_token

POLL = 0.25
"""Seconds between claims when nothing wakes the worker."""

_EMPTY_CLAIM_SHARE = 0.02
"""How much of its time a busy worker spends on claims that find nothing."""

_LOST_CLAIM_SHARE = 0.1
"""How much of its time a worker spends on claims that another worker wins."""

_SLOT_TURN = 0.1
"""Seconds for which queues that need free slots get them all. A prefetch lasts about as long."""

_FEW_QUEUES = 32
_JOBS_PER_QUEUE = 8
_GLOBS_SHARE = 0.1
"""How much of its time a worker spends on looking for queues that its globs match."""

_DEFERRAL_GAP = SECOND // 2000
"""Jobs of unknown tasks fall due again no closer together, so that others get most claims."""
_DEFERRAL_SHARE = 0.25
"""On a slow store or machine the gap grows, so that they take no more of the worker's time."""
_LONGEST_MEASURED = 10 * SECOND
"""A longer time between two claims was a stall, and not the cost of their jobs."""
_LONGEST_DEFERRAL = 60 * MINUTE
_MOST_UNKNOWN_TASKS = 50


class _PoolState:
    """When to claim for one pool, and which tasks to leave to the other."""

    def __init__(self, pool: RunnerPool, name: Pool, skip: list[str], lookahead: Lookahead) -> None:
        self.pool, self.name, self.skip, self.lookahead = pool, name, skip, lookahead
        self.queues_to_ask: int | None = None
        """After a full claim, the first few queues should fill the next. None asks all."""
        self.ask_at = 0.0
        self.retry_at = 0.0
        """After a claim that found nothing, when another is worth its cost to a busy worker."""
        self.quiet_until = 0.0
        """Until then it leaves a contended queue to the worker that won, whatever wakes it."""
        self.has_backlog = False
        self.claims_singly = False
        """Its last claim filled its slots with jobs that cannot be claimed ahead."""
        self.unknown = 0
        """How many jobs of its last claim were of unknown tasks, or in the wrong queue."""
        self.owed_slots: set[str] = set()
        """Queues that need free slots, which prefetched jobs of other queues would keep filled.
        While there are any, it claims only from them.
        """
        self._owed_until = math.inf

    def room(self) -> tuple[int, int]:
        slots, prefetch = self.pool.room()
        return slots, 0 if self.claims_singly or self.owed_slots else prefetch

    def note_turn(self, claim: Claim, slots: int, now: float) -> None:
        if self.owed_slots:
            self._owed_until = min(self._owed_until, now + _SLOT_TURN)
            if len(claim.jobs) < slots or now >= self._owed_until:
                self.owed_slots = set()
        elif len(claim.jobs) > slots and claim.jobs[-1].queue not in claim.need_slots:
            self.owed_slots, self._owed_until = set(claim.need_slots), math.inf


class Fetcher:
    """It decides when to claim, and how many jobs, and gives them to the pools.

    Call it with the loop's lock.
    """

    def __init__(
        self,
        app: AppParts,
        worker: str,
        queues: ServedQueues,
        pending: PendingOutcomes,
        pools: dict[Pool, RunnerPool],
        lock: LoopLock,
    ) -> None:
        self._app = app
        self._worker = worker
        self._queues = queues
        self._pending = pending
        self._lock = lock
        self._lease = micros(app.settings.lease)
        tasks = {name: [t for t in app.tasks if app.tasks[t].route.pool is name] for name in pools}
        needed = [name for name in (Pool.SERIAL, Pool.SHARED) if tasks.get(name)] or [Pool.SHARED]
        # A pool claims only what it can run, so a full one holds up no other.
        self._states = [
            _PoolState(
                pools[name],
                name if needed[1:] else Pool.UNKNOWN,
                tasks[name.other] if needed[1:] else [],
                Lookahead(app.tasks, self._newest_ready),
            )
            for name in needed
        ]
        # One that was claimed ahead would fail with its worker, although it had never begun.
        self._no_prefetch = {name for name, task in app.tasks.items() if not task.rerun}
        self._refresh_at = self._may_refresh_at = 0.0
        self._unknown_tasks: deque[str] = deque(maxlen=_MOST_UNKNOWN_TASKS)
        self._deferred_until, self._gap = 0, _DEFERRAL_GAP
        self._unknown_claim: tuple[int, int] | None = None
        """The time and the size of the last claim of the head, if it had only unknown tasks."""
        self.unanswered_token: str | None = None
        self._claim_times: deque[float] = deque([0], maxlen=4)
        self._taking_times: deque[float] = deque([0], maxlen=4)
        """Of the claims that took jobs. On some stores those make more round trips."""

    @property
    def has_backlog(self) -> bool:
        return any(state.has_backlog for state in self._states)

    @property
    def claims_singly(self) -> bool:
        return any(state.claims_singly for state in self._states)

    @property
    def round_trip(self) -> float:
        """Seconds that the quickest of the last few claims took."""
        return min(self._claim_times)

    @property
    def pools(self) -> list[RunnerPool]:
        """The pools that it claims for."""
        return [state.pool for state in self._states]

    def wake(self) -> None:
        """Claim again soon, since a job may have become ready.

        While one pool has a backlog, a pool that found nothing waits until its `retry_at`, so that
        its empty claims do not slow the other.
        """
        busy = self.has_backlog
        for state in self._states:
            state.ask_at = min(state.ask_at, state.retry_at if busy else state.quiet_until)

    def on_news(self) -> None:
        """As `wake`, for news from outside, which may be of a queue that it has yet to find."""
        if self._queues.has_globs and not self.has_backlog:
            self._refresh_at = self._may_refresh_at
        self.wake()

    def next_claim(self) -> float:
        """When a pool that has room will ask, or it will look for queues."""
        times = [one.ask_at for one in self._states if any(one.room())]
        return min([*times, self._refresh_at if self._queues.has_globs else math.inf])

    def abandon_unanswered(self) -> None:
        """Hand back what a claim that failed may still have taken."""
        if self.unanswered_token:
            with self._lock.released():
                self._app.store.transitions.abandon(self.unanswered_token)
            self.unanswered_token = None

    def claim(self, on_sweep_in: Callable[[int | None], None], locked_queues: set[str]) -> None:
        """Claim for each pool that has room, and pass on each claim's `sweep_in`."""
        if monotonic() >= self._refresh_at:
            self._refresh_queues()
        for state in list(self._states):
            slots, prefetch = state.room()
            if monotonic() >= state.ask_at and (slots or prefetch):
                queues = self._queues.order
                if locked_queues:
                    queues = [name for name in queues if name not in locked_queues]
                on_sweep_in(self._claim_for(state, queues, slots, prefetch).sweep_in)

    def _refresh_queues(self) -> None:
        began = monotonic()
        with self._lock.released():
            has_new_queues = self._queues.refresh()
        self._may_refresh_at = began + min(2 * POLL, (monotonic() - began) / _GLOBS_SHARE)
        self._refresh_at = max(began + POLL, self._may_refresh_at)
        if has_new_queues:
            self.wake()

    def _claim_for(
        self, state: _PoolState, all_queues: list[str], slots: int, prefetch: int
    ) -> Claim:
        token = self.unanswered_token = new_token(self._worker)
        window = state.lookahead.next_window()
        if window is None and not state.owed_slots:
            # Unknown jobs take no time, so they too are claimed in growing batches.
            most = PREFETCH_AT_HEAD if state.lookahead.has_jobs else MOST_PREFETCHED
            prefetch = min(most, prefetch + 2 * state.unknown)
        room, queues = slots + prefetch, all_queues
        if state.owed_slots:
            queues = [name for name in queues if name in state.owed_slots]
        if state.queues_to_ask:
            queues = queues[: max(state.queues_to_ask, room // _JOBS_PER_QUEUE)]
        size = (slots, prefetch, state.name, state.skip, state.pool.max_bytes)
        no_prefetch = list(self._no_prefetch) if prefetch else []
        unknown = [task for task in self._unknown_tasks if task not in self._app.tasks]
        request = ClaimRequest(queues, token, self._lease, *size, no_prefetch, window, unknown)
        began = monotonic()
        with self._lock.released():
            claim = self._app.store.transitions.claim(request)
        self.unanswered_token = None
        now, jobs = monotonic(), claim.jobs
        self._claim_times.append(now - began)
        full = len(jobs) == room
        state.note_turn(claim, slots, now)
        state.claims_singly = len(jobs) >= max(1, slots) and jobs[-1].task in self._no_prefetch
        has_more = full or state.claims_singly or claim.more or len(queues) < len(all_queues)
        has_more |= window is not None
        state.has_backlog = full and prefetch > 0
        state.retry_at = 0 if jobs or has_more else now + (now - began) / _EMPTY_CLAIM_SHARE
        state.ask_at = 0 if has_more else now + min(POLL, (claim.retry_in or SECOND) / SECOND)
        if claim.is_contended:
            state.ask_at = state.quiet_until = now + min(POLL, (now - began) / _LOST_CLAIM_SHARE)
        self._pending.set_clock(claim.now)
        claim.note_waits()
        if window is None:
            self._measure_deferrals(claim)
        known = self._known(claim)
        known = [job for job in known if not (job.options and self._reroute(job))]
        state.unknown = state.unknown if window else len(jobs) - len(known)
        served = {job.queue for job in jobs}
        state.queues_to_ask = max(_FEW_QUEUES, 2 * len(served)) if full else None
        if jobs:
            self._queues.served(served)
            self._taking_times.append(now - began)
            state.pool.accept(known, min(self._taking_times))
            self._states.sort(key=lambda other: other is not state)
            # On a limited queue, the other pool's jobs may have been waiting behind these.
            for other in self._states[1:]:
                other.ask_at = min(other.ask_at, other.retry_at)
        if window:
            state.lookahead.note_window(window, claim, now - began)
        else:
            state.lookahead.note_head(jobs)
        return claim

    def _newest_ready(self, queue: str) -> int:
        with self._lock.released():
            page = self._app.store.queries.find(Query(states=[State.READY], queue=queue), None, 1)
        return page.jobs[0].seq if page.jobs else 0

    def _reroute(self, job: ClaimedJob) -> bool:
        """Move a job that was enqueued by name before any worker had said where it belongs."""
        route = self._app.tasks[job.task].route
        if job.queue == "default" != route.queue and stored_options(job.options).unrouted:
            self._pending.outcomes.append(outcomes.rerouted(job, route))
            return True
        return False

    def _measure_deferrals(self, head: Claim) -> None:
        """Set the gap by what each job cost, if the claim before had only unknown tasks."""
        earlier, self._unknown_claim = self._unknown_claim, None
        self._gap = _DEFERRAL_GAP
        if earlier:
            cost = min(_LONGEST_MEASURED, head.now - earlier[0]) / max(earlier[1], len(head.jobs))
            self._gap = max(_DEFERRAL_GAP, int(cost / _DEFERRAL_SHARE))
        if head.jobs and not any(job.task in self._app.tasks for job in head.jobs):
            self._unknown_claim = head.now, len(head.jobs)

    def _known(self, claim: Claim) -> list[ClaimedJob]:
        """Defer the jobs of unknown tasks, and return the others."""
        unknown = {job.task for job in claim.jobs}.difference(self._app.tasks)
        if not unknown:
            return claim.jobs
        self._unknown_tasks.extend(unknown.difference(self._unknown_tasks))
        for task in unknown:
            self._pending.note_deferral(outcomes.unknown_reason(task))
        for job in claim.jobs:
            if job.task in unknown:
                outcome = outcomes.unknown_task(job, claim.now)
                self._deferred_until = max(self._deferred_until, claim.now) + self._gap
                spaced = min(_LONGEST_DEFERRAL, self._deferred_until - claim.now)
                outcome.delay = max(outcome.delay, spaced)
                self._pending.outcomes.append(outcome)
        return [job for job in claim.jobs if job.task not in unknown]
