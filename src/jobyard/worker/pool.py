"""The runners for one kind of task, and the dealing of claimed jobs among them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic

from jobyard.model import outcomes
from jobyard.model.records import Claimed
from jobyard.worker.logs import log
from jobyard.worker.pace import LONGEST_WAIT, Pace
from jobyard.worker.runner import Harvest, Reason, Runner
from jobyard.worker.tokens import claimed_at

_ISOLATION_WAYS = 8
_RESTART_PAUSE = 2.0


class Pool:
    """Either up to `capacity` serial runners, or one shared runner with that many slots."""

    def __init__(
        self,
        harvest: Harvest,
        spawn: Callable[[int | None], Runner],
        capacity: int,
        shared: bool,
    ) -> None:
        self._harvest = harvest
        self._spawn = spawn
        self._shared = shared
        self.capacity = capacity
        self._runners: list[Runner] = []
        self._isolated: list[Runner] = []
        """Each runs a few suspects of a shared runner's death, and then goes."""
        self._stalled: set[Runner] = set()
        self._lively: set[Runner] = set()
        self._culprits: deque[str] = deque(maxlen=1000)
        self._undealt: list[Claimed] = []
        self._pace = Pace()
        self._no_start_before = 0.0

    @property
    def runners(self) -> list[Runner]:
        return self._runners + self._isolated

    @property
    def load(self) -> int:
        return len(self._undealt) + sum(len(runner.held) for runner in self.runners)

    def jobs(self) -> Iterator[Claimed]:
        yield from self._undealt
        for runner in self.runners:
            yield from runner.held.values()

    def room(self, now: float) -> tuple[int, int]:
        """Free slots, and how many more jobs to claim ahead; none until half have started."""
        if now < self._no_start_before or any(runner.is_blocked for runner in self._runners):
            return 0, 0
        free, ahead = self.capacity - self.load, self._pace.ahead
        if free > 0:
            return free, ahead
        return 0, (ahead + free if -free <= ahead // 2 else 0)

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        for runner in self._runners:
            runner.resize(capacity)

    def accept(self, jobs: list[Claimed]) -> None:
        if self._culprits:
            for job in [job for job in jobs if job.id in self._culprits]:
                jobs.remove(job)
                self._isolate([job])
        self._undealt += jobs
        self._deal()

    def _deal(self) -> None:
        """Fill free slots, starting runners as needed; spread the rest over those that move."""
        jobs = self._undealt
        while jobs and (runner := self._runner_with_room()):
            free = runner.slots - len(runner.held)
            if self._shared and runner.is_up and runner not in self._stalled:
                free = len(jobs)
            runner.give(jobs[:free])
            del jobs[:free]
        moving = [r for r in self._runners if r.is_up and r.takes_jobs and r not in self._stalled]
        if jobs and moving:
            for index, runner in enumerate(moving):
                if share := jobs[index :: len(moving)]:
                    runner.give(share)
            jobs.clear()

    def _runner_with_room(self) -> Runner | None:
        for runner in self._runners:
            if runner.takes_jobs and len(runner.held) < runner.slots:
                return runner
        if len(self._runners) >= (1 if self._shared else self.capacity):
            return None
        return self._start(self._runners, self.capacity if self._shared else None)

    def _start(self, among: list[Runner], slots: int | None) -> Runner | None:
        if monotonic() < self._no_start_before:
            return None
        try:
            among.append(self._spawn(slots))
        except OSError as error:
            log.error("cannot start a runner: %s", error)
            self._no_start_before = monotonic() + _RESTART_PAUSE
            return None
        return among[-1]

    def _isolate(self, suspects: list[Claimed]) -> None:
        """Rerun them apart. A group whose runner dies again is split again."""
        for index in range(min(_ISOLATION_WAYS, len(suspects))):
            group = suspects[index::_ISOLATION_WAYS]
            if runner := self._start(self._isolated, len(group)):
                runner.give(group)
            else:
                self._hand_back(group)

    def collect(self, now: float) -> None:
        """After reports were read: measure the pace, replace the dead, and fill freed slots."""
        ended = micros = 0
        for runner in self.runners:
            if runner.ended:
                ended, micros = ended + runner.ended, micros + runner.busy_micros
                runner.ended = runner.busy_micros = 0
                self._lively.add(runner)
                self._stalled.discard(runner)
            if runner.must_go or (runner in self._isolated and not runner.held):
                self._bury(runner)
        self._pace.note(now, ended, micros)
        self._deal()

    def _bury(self, runner: Runner) -> None:
        (self._isolated if runner in self._isolated else self._runners).remove(runner)
        remains = runner.bury()
        self._undealt[:0] = remains.unstarted
        if not runner.is_up:
            log.error("a runner %s before it could run anything", remains.how)
            self._no_start_before = monotonic() + _RESTART_PAUSE
        if remains.culprit and self._shared:
            self._culprits.append(remains.culprit.id)
        if remains.suspects and runner.body.killable:
            log.warning(
                "a runner %s; rerunning its %d jobs apart", remains.how, len(remains.suspects)
            )
            self._isolate(remains.suspects)
        else:
            self._hand_back(remains.suspects)

    def tend(self, now: float) -> None:
        """Every few milliseconds: enforce timeouts, and free jobs that wait behind slow ones."""
        late = [job for runner in self.runners for job in runner.overdue(now)]
        self.stop({(job.key, job.token): Reason.TIMEOUT for job in late})
        self._stalled = {r for r in self._runners if r.held and not (r in self._lively or r.ended)}
        self._lively = set()
        has_free_slot = sum(min(r.slots, len(r.held)) for r in self._runners) < self.capacity
        for runner in self._runners:
            waiting = runner.first_unstarted() if runner.is_up else None
            if waiting is None:
                continue
            if claimed_at(waiting) + LONGEST_WAIT < now:
                self._undealt[:0] = runner.take_back_neglected()
            elif has_free_slot and not self._shared:
                self._undealt[:0] = runner.take_back()
        if stale := [job for job in self._undealt if claimed_at(job) + LONGEST_WAIT < now]:
            self._undealt = [job for job in self._undealt if claimed_at(job) + LONGEST_WAIT >= now]
            self._hand_back(stale)
            self._pace.forget()
        self.collect(now)

    def stop(self, reasons: dict[tuple[int, str], Reason]) -> None:
        """Stop the jobs named by (key, token), whether or not they have begun."""
        if not reasons:
            return
        for runner in self.runners:
            if any((job.key, job.token) in reasons for job in runner.held.values()):
                self._undealt[:0] = runner.take_back()
                runner.read()
                runner.stop(reasons)
        named = [job for job in self._undealt if (job.key, job.token) in reasons]
        self._undealt = [job for job in self._undealt if (job.key, job.token) not in reasons]
        # The store ends a cancelled job that is handed back.
        self._hand_back([job for job in named if reasons[job.key, job.token] is not Reason.LOST])

    def give_back_unstarted(self) -> None:
        for runner in self.runners:
            self._hand_back(runner.take_back())
        self._hand_back(self._undealt)
        self._undealt = []

    def _hand_back(self, jobs: list[Claimed]) -> None:
        self._harvest.outcomes += map(outcomes.handed_back, jobs)
