"""What a job has started or changed, and what becomes of that when its function has ended.

A job that returns waits for its threads, asyncio tasks, processes and work in executors. One that
raises or is stopped has them stopped, as far as Python can. Daemons are never waited for.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from time import monotonic

from jobyard.worker.isolation import processes

DAEMON_TIMEOUT = 1.0
"""Seconds that a daemon thread gets to notice that it is no longer wanted."""

Undo = Callable[[], object]


@dataclass(eq=False)
class Work:
    """A thread, an asyncio task, a process or a future that a job has started."""

    description: str
    is_running: Callable[[], bool]
    stop: Callable[[], object] | None = None
    is_daemon: bool = False
    is_doubtful: bool = False
    """It may be a library's own, so it counts only for a job that was told to stop."""


class Leftovers:
    """All that one job has started, and the settings that it has changed."""

    def __init__(self) -> None:
        self._work: list[Work] = []
        self._tidy_at = 64
        self._lock = threading.Lock()  # A job's own threads may start more.
        self.earlier_orphans: set[int] | None = None
        """Set once a job that has its process to itself has started another."""
        self.changes: set[Hashable] = set()
        self.exit: BaseException | None = None
        """One of its asyncio tasks has tried to end the process."""

    def add(self, work: Work) -> None:
        with self._lock:
            self._work.append(work)
        if len(self._work) >= self._tidy_at:
            self._tidy_at = 64 + 2 * len(self._running())

    def pending(self) -> list[Work]:
        running = self._running()
        if self.earlier_orphans is not None:
            for pid in processes.orphans() - self.earlier_orphans:
                self.earlier_orphans.add(pid)
                running.append(work := process_work(f"the process {pid}", pid))
                self.add(work)
        return running

    def _running(self) -> list[Work]:
        with self._lock:
            self._work = [work for work in self._work if work.is_running()]
            return list(self._work)

    def stop(self) -> None:
        """Ask all the work to stop. Each piece is asked only once, so that its clean-up is not
        interrupted.
        """
        for work in self._running():
            if work.stop and not work.is_doubtful:
                stop, work.stop = work.stop, None
                with contextlib.suppress(RuntimeError, OSError):  # Its loop or process has gone.
                    stop()

    def waits(
        self, should_stop: Callable[[], bool], was_stopped: bool
    ) -> Iterator[tuple[Work, float]]:
        """Until all has ended: something that has not, and for how long it has been waited for.

        A daemon is given only when nothing else is left, and its time counts from then.
        """
        began, only_daemons = monotonic(), False
        while pending := [one for one in self.pending() if was_stopped or not one.is_doubtful]:
            work = min(pending, key=lambda one: one.is_daemon)
            if work.is_daemon and not only_daemons:
                began, only_daemons = monotonic(), True
            if only_daemons or should_stop():
                self.stop()
            yield work, monotonic() - began

    def undo_changes(self) -> bool:
        """Restore the settings, and return whether all could be. A folder may be gone, or a limit
        may not go up again.
        """
        is_whole = True
        with _changes_lock:
            for key in self.changes & _changes.keys():
                undo, jobs = _changes[key]
                jobs.discard(self)
                if not jobs:
                    del _changes[key]
                    try:
                        undo()
                    except (OSError, ValueError):
                        is_whole = False
        return is_whole

    def note_change(self, key: Hashable, snapshot: Callable[[], Undo]) -> None:
        """Jobs that overlap share the first one's undo, and the last of them runs it."""
        with _changes_lock:
            if key not in _changes:
                _changes[key] = snapshot(), set()
            _changes[key][1].add(self)
            self.changes.add(key)


_changes: dict[Hashable, tuple[Undo, set[Leftovers]]] = {}
_changes_lock = threading.RLock()


def has_changes() -> bool:
    """Whether a running job has changed any setting of the process."""
    return bool(_changes)


def keep_change(key: Hashable) -> None:
    """The process itself has made this change since, so no job's ending may undo it."""
    _changes.pop(key, None)


def process_work(description: str, pid: int) -> Work:
    return Work(description, partial(processes.is_running, pid), partial(processes.kill_tree, pid))


def pause_after(waited: float) -> float:
    return min(0.001 + waited / 10, 0.1)
