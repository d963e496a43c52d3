"""Starting a pool's runners, and what is done when they do not start."""

import contextlib
import errno
import os
import resource
from collections.abc import Callable, Iterator
from time import monotonic

from jobyard.model.names import printable
from jobyard.worker.logs import log
from jobyard.worker.runner import Runner

_SPARE_FILES = 16
"""Descriptors that further runners leave free, for connections to the store and for probes."""

# Seconds.
_RESTART_PAUSES = (0.5, 10)
_SLOW_START = 30
_LONGEST_START = 300


class RunnerStarter:
    def __init__(self, spawn: Callable[[int | None], Runner]) -> None:
        self._spawn = spawn
        self._no_start_before = 0.0
        self._longest_start = _LONGEST_START
        self.has_been_up = False
        self.failed_starts = 0
        """How many runners in a row have failed to start."""
        self.fault = ""
        """Why the last of those failed."""
        self.most_runners: int | None = None
        """How many the limit on open files allows, once that has been met."""
        self._has_warned_of_files = False

    @property
    def pause(self) -> float:
        """Seconds until it will try again."""
        return max(0, self._no_start_before - monotonic())

    def start(self, slots: int | None, *, beside: int = 0) -> Runner | None:
        """`beside` is how many runners the pool has, if it can do without another."""
        if self.pause or (self.most_runners and beside >= self.most_runners):
            return None
        try:
            with _holding_files(_SPARE_FILES if beside else 0):
                return self._spawn(slots)
        except OSError as error:
            if error.errno == errno.EMFILE and beside:
                self._note_too_few_files(beside)
            else:
                self.note_failure(str(error))
            return None

    def _note_too_few_files(self, runners: int) -> None:
        if not self._has_warned_of_files:
            log.warning(
                "going on with %d runners, since the limit of %d open files allows no more. "
                "Raise it with ulimit -n",
                runners,
                resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            )
        self.most_runners, self._has_warned_of_files = runners, True

    def note_gone(self) -> None:
        """A runner has ended, and its files may allow for another."""
        self.most_runners = None

    def note_failure(self, fault: str) -> None:
        if fault != self.fault or not self.failed_starts:
            log.error("a runner cannot start, and no job is claimed for it: %s", printable(fault))
        shortest, longest = _RESTART_PAUSES
        pause = min(longest, shortest * 2 ** min(self.failed_starts, 10))
        self._no_start_before = monotonic() + pause
        self.failed_starts, self.fault = self.failed_starts + 1, fault

    def note_up(self, runner: Runner) -> None:
        runner.started_at, self.has_been_up, self.failed_starts = 0, True, 0

    def watch(self, runner: Runner, now: float) -> None:
        """Look after a runner that is not up yet."""
        waited = now - runner.started_at
        if waited > _SLOW_START and not runner.has_warned:
            log.warning(
                "a runner has been importing the app for %d s, or opening its resources",
                _SLOW_START,
            )
            runner.has_warned = True
        if waited > self._longest_start:
            runner.fault = f"its import took over {self._longest_start} s, with its resources"
            runner.must_be_killed = True
            self._longest_start *= 2  # A runner that is not up yet may only be slow.


@contextlib.contextmanager
def _holding_files(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield
