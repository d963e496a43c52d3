"""The runners for one kind of task, and how claimed jobs are dispatched to them."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic

from jobyard.model import outcomes
from jobyard.model.records import CLAIM_BYTES, ClaimedJob
from jobyard.worker.logs import log
from jobyard.worker.pending import PendingOutcomes
from jobyard.worker.prefetch import PrefetchSize
from jobyard.worker.runner import Reason, Runner
from jobyard.worker.starter import RunnerStarter

_GROWTH = 4
_MOST_ISOLATED = 32
_MOST_BYTES = 128 * 2**20
"""Beyond so many bytes of arguments, a pool takes no large job but for an idle process."""

EXIT_TIMEOUT = 5
"""Seconds that a runner has to close its resources."""


class RunnerPool:
    """Either up to `capacity` serial runners, or `loops` shared ones with that many slots in all.

    Jobs are claimed only for runners that are up.
    """

    def __init__(
        self,
        pending: PendingOutcomes,
        spawn: Callable[[int | None], Runner],
        capacity: int,
        loops: int = 0,
    ) -> None:
        self._pending = pending
        self.starter = RunnerStarter(spawn)
        self._shared, self._loops = loops > 0, loops
        self.capacity = capacity
        self._runners: list[Runner] = []
        self._isolated: list[Runner] = []
        """Each runs one job, or a few suspects of a shared runner's death, and then goes."""
        self._to_isolate: deque[list[ClaimedJob]] = deque()
        self._stalled: set[Runner] = set()
        self._progressing: set[Runner] = set()
        self._dismissed: list[tuple[Runner, float]] = []
        self._queued: list[ClaimedJob] = []
        self._prefetch = PrefetchSize()
        self._arrived_at: dict[str, float] = {}
        """By token, for the latest claims."""
        self._bytes = 0
        """The `args_size` of its jobs."""

    @property
    def runners(self) -> list[Runner]:
        return self._runners + self._isolated

    @property
    def load(self) -> int:
        waiting = len(self._queued) + sum(map(len, self._to_isolate))
        return waiting + sum(len(runner.held) for runner in self.runners)

    @property
    def can_run(self) -> bool:
        """Whether a runner is up, or one is on its way to replace another."""
        is_up = any(runner.is_up and not runner.is_retiring for runner in self._runners)
        is_slow = any(runner.has_warned for runner in self._runners if not runner.is_up)
        starter = self.starter
        return is_up or (starter.has_been_up and not (starter.failed_starts or is_slow))

    @property
    def lacks_runner(self) -> bool:
        """Whether one has retired or died, and has yet to be replaced."""
        return sum(not runner.is_retiring for runner in self._runners) < self._fewest_runners

    @property
    def _fewest_runners(self) -> int:
        return min(self._loops, self.starter.most_runners or self._loops) or 1

    @property
    def has_prefetched(self) -> bool:
        return self.load > (self.capacity if self._shared else max(1, len(self._runners)))

    def jobs(self) -> Iterator[ClaimedJob]:
        yield from self._queued
        for group in self._to_isolate:
            yield from group
        for runner in self.runners:
            yield from runner.held.values()

    def room(self) -> tuple[int, int]:
        """The free slots, and how many jobs to prefetch: none until half of the last lot have
        started.
        """
        usable = [one for one in self._runners if one.takes_jobs and not one.is_receiving]
        if not usable:
            return 0, 0
        # A job that is claimed for nothing would still spend a queue's rate.
        free = sum(min(one.slots - len(one.held), max(0, one.jobs_left)) for one in usable)
        free -= len(self._queued)
        prefetch = 0 if self._bytes >= _MOST_BYTES else self._prefetch.size
        if free > 0:
            return free, prefetch
        return 0, (prefetch + free if -free <= prefetch // 2 else 0)

    @property
    def max_bytes(self) -> int:
        """For the next claim."""
        return 0 if self._shared and self._bytes >= _MOST_BYTES else CLAIM_BYTES

    def accept(self, jobs: list[ClaimedJob], round_trip: float) -> None:
        """Take the jobs of a claim, from a store that is so many seconds away."""
        self._prefetch.note_round_trip(round_trip)
        if jobs:
            self._arrived_at[jobs[0].token] = monotonic()
        self._bytes += sum([job.args_size for job in jobs])
        alone = self._shared and [j for j in jobs if j.notes and outcomes.notes_of(j.notes).alone]
        if alone and all(runner.host.killable for runner in self._runners):
            self._to_isolate.extend([job] for job in alone)
            keys = {job.seq for job in alone}
            jobs = [job for job in jobs if job.seq not in keys]
        self._queued += jobs
        self._dispatch()

    def _dispatch(self) -> None:
        """Fill free slots, and spread the other jobs over the runners that are ending jobs."""
        while self._to_isolate and len(self._isolated) < _MOST_ISOLATED:
            group = self._to_isolate.popleft()
            if runner := self.starter.start(len(group)):
                self._isolated.append(runner)
                runner.give(group)
            else:
                self._snooze(group)
        usable, jobs = [runner for runner in self._runners if runner.takes_jobs], self._queued
        if self._shared:
            self._fit_slots(usable)
        moving = [runner for runner in usable if runner not in self._stalled]
        if jobs and not (len(usable) == 1 and moving):
            self._fill_slots(usable)
        if jobs and moving:
            for index, runner in enumerate(moving):
                if share := jobs[index :: len(moving)]:
                    runner.give(share)
            jobs.clear()

    def _fill_slots(self, runners: list[Runner]) -> None:
        """Each job goes to the runner that has the most free slots."""
        loads = [(len(one.held) - one.slots, index) for index, one in enumerate(runners)]
        heapq.heapify(loads)
        shares: dict[int, list[ClaimedJob]] = {}
        for job in self._queued if loads else ():
            load, index = loads[0]
            if load >= 0:
                break
            heapq.heapreplace(loads, (load + 1, index))
            shares.setdefault(index, []).append(job)
        del self._queued[: sum(map(len, shares.values()))]
        for index, share in shares.items():
            runners[index].give(share)

    def _fit_slots(self, usable: list[Runner]) -> None:
        """Jobs in the pool's other runners count against its capacity too."""
        elsewhere = self.load - len(self._queued) - sum(len(runner.held) for runner in usable)
        free = max(0, self.capacity - elsewhere)
        each, extra = divmod(free, self._fewest_runners)
        for index, runner in enumerate(usable):
            if (slots := each + (index < extra)) != runner.slots:
                runner.resize(slots)

    # Starting and replacing runners

    def keep_runners(self, now: float) -> None:
        """Start the shared runners, or else one serial runner, and more whenever all are busy."""
        active = [runner for runner in self._runners if not runner.is_retiring]
        wanted = self._loops or 1
        if not self._shared and all(runner.is_up and runner.held for runner in active):
            wanted = min(self.capacity, max(1, _GROWTH * len(active)))
        if self.starter.failed_starts:
            wanted = min(wanted, len(active) + 1)
        slots = self.capacity // self._loops if self._shared else None
        for count in range(len(active), wanted):
            if (runner := self.starter.start(slots, beside=count)) is None:
                break
            self._runners.append(runner)
        for runner in self.runners:
            if not runner.is_up:
                self.starter.watch(runner, now)

    def _isolate(self, suspects: list[ClaimedJob], *, were_isolated: bool) -> None:
        """Rerun a dead runner's jobs in small sets, then alone. So a neighbour's crash costs two
        runs at most.
        """
        ways = len(suspects) if were_isolated else min(len(suspects), 8 + math.isqrt(len(suspects)))
        self._to_isolate.extend(suspects[index::ways] for index in range(ways))

    def collect(self, now: float) -> None:
        """After reports were read: measure the pace, replace the dead, and fill freed slots."""
        ended = micros = 0
        for runner in self.runners:
            if runner.ended:
                ended, micros = ended + runner.ended, micros + runner.busy_micros
                runner.ended = runner.busy_micros = 0
                self._progressing.add(runner)
                self._stalled.discard(runner)
            if runner.is_up and runner.started_at:
                self.starter.note_up(runner)
            if runner.held_up:
                self._isolate(runner.held_up, were_isolated=runner in self._isolated)
                runner.held_up = []
            if runner.must_be_killed:
                self._reap(runner)
            elif runner.is_retiring or runner in self._isolated:
                self._drain(runner, now)
        self._prefetch.note(now, ended, micros)
        if self._bytes:
            self._bytes = sum([job.args_size for job in self.jobs()])
        self._dispatch()

    def _drain(self, runner: Runner, now: float) -> None:
        """Stop using a runner. Once empty, it may close its resources and send its last logs."""
        if runner in self._runners:
            self._queued[:0] = runner.take_back()
        if not runner.held:
            (self._isolated if runner in self._isolated else self._runners).remove(runner)
            runner.dismiss()
            self._dismissed.append((runner, now + EXIT_TIMEOUT * runner.is_up))

    def _reap(self, runner: Runner) -> None:
        was_isolated = runner in self._isolated
        (self._isolated if was_isolated else self._runners).remove(runner)
        unstarted, suspects, how = runner.reap()
        self.starter.note_gone()
        if not runner.is_up:
            self.starter.note_failure(
                runner.fault or f"it {how} as it imported the app or opened resources"
            )
            self._snooze(unstarted)
        elif was_isolated and unstarted:
            self._to_isolate.append(unstarted)
        else:
            self._queued[:0] = unstarted
        if suspects and runner.host.killable:
            log.warning("a runner %s; rerunning its %d jobs apart", how, len(suspects))
            self._isolate(suspects, were_isolated=was_isolated)
        else:
            self._hand_back(suspects)

    def check_deadlines(self, now: float) -> None:
        """Every few milliseconds: enforce timeouts, and free jobs that wait behind slow ones."""
        late = [job for runner in self.runners for job in runner.overdue(now)]
        self.stop({(job.seq, job.token): Reason.TIMEOUT for job in late})
        self._stalled = {
            r for r in self._runners if r.held and not (r in self._progressing or r.ended)
        }
        self._progressing = set()
        self._free_waiting_jobs(now)
        for entry in [one for one in self._dismissed if now > one[1] or one[0].host.has_ended()]:
            self._dismissed.remove(entry)
            entry[0].host.kill()
            self.starter.note_gone()
        self.collect(now)

    def _free_waiting_jobs(self, now: float) -> None:
        """Move jobs that have not begun to an idle runner, or give them back if they waited long.

        The time that jobs take to cross a pipe is no waiting.
        """
        since = now - self._prefetch.longest_wait
        fresh = self._arrived_at = {
            token: at for token, at in self._arrived_at.items() if at > since
        }
        has_free_slot = any(one.takes_jobs and len(one.held) < one.slots for one in self._runners)
        for runner in self._runners:
            waiting = runner.first_unstarted()
            if waiting is None or runner.received_at > since:
                continue
            if waiting.token not in fresh:
                self._queued[:0] = runner.take_back_neglected()
            elif has_free_slot and (len(runner.held) > runner.slots or not self._shared):
                self._queued[:0] = runner.take_back()
        if stale := [job for job in self._queued if job.token not in fresh]:
            self._queued = [job for job in self._queued if job.token in fresh]
            self._hand_back(stale)
            self._prefetch.forget()

    def stop(self, reasons: dict[tuple[int, str], Reason]) -> None:
        """Stop the jobs named by (seq, token), whether or not they have begun."""
        if not reasons:
            return
        for runner in self.runners:
            if any((job.seq, job.token) in reasons for job in runner.held.values()):
                if runner in self._isolated:
                    self._to_isolate.append(runner.take_back())
                else:
                    self._queued[:0] = runner.take_back()
                runner.read()
                runner.stop(reasons)
        for waiting in (self._queued, *self._to_isolate):
            named = [job for job in waiting if (job.seq, job.token) in reasons]
            waiting[:] = [job for job in waiting if (job.seq, job.token) not in reasons]
            # The store ends a cancelled job that is handed back.
            self._hand_back([j for j in named if reasons[j.seq, j.token] is not Reason.LOST])
        self._to_isolate = deque(filter(None, self._to_isolate))

    def give_back_unstarted(self) -> None:
        for runner in self.runners:
            self._hand_back(runner.take_back())
        while self._to_isolate:
            self._hand_back(self._to_isolate.pop())
        self._hand_back(self._queued)
        self._queued = []

    def dismiss_all(self) -> list[Runner]:
        """Tell the runners to exit, and return those that were told."""
        for starting in [one for one in self.runners if one.host.killable and not one.is_up]:
            (self._isolated if starting in self._isolated else self._runners).remove(starting)
            # A runner that is still starting would find its pipes closed, and log an error.
            starting.reap()
        for runner in self.runners:
            runner.dismiss()
        return self.runners + [runner for runner, _ in self._dismissed]

    def _hand_back(self, jobs: list[ClaimedJob]) -> None:
        self._pending.outcomes += map(outcomes.handed_back, jobs)

    def _snooze(self, jobs: list[ClaimedJob]) -> None:
        """Snooze jobs that a runner could not start. Claimed at once, they would meet the same
        fault.
        """
        wait = self.starter.pause
        self._pending.outcomes += [outcomes.snoozed(job, wait) for job in jobs]
