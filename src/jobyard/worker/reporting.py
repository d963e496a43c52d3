"""The base of the two runners: reporting to a supervisor, and seeing a job to its very end."""

from __future__ import annotations

import faulthandler
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from msgspec import json

from jobyard.client.context import JobContext
from jobyard.client.parts import AppParts
from jobyard.model.records import ClaimedJob
from jobyard.worker import tokens, wire
from jobyard.worker.execution import Executor, RunnerSettings, job_variables
from jobyard.worker.isolation.leftovers import DAEMON_TIMEOUT, Leftovers, pause_after
from jobyard.worker.logs import log
from jobyard.worker.recycling import Recycling
from jobyard.worker.wire import Ending

# Seconds of waiting for what a job has left running.
_NOTE_AFTER = 0.25
_WARN_AFTER = 5

_LOG_PART = 600
"""Characters. A report of so many is one atomic write, which a stop signal cannot cut."""

_FIX = "Wait for it in the task or, if it is meant to last, start it in an @app.resource"


class ReportingExecutor(Executor):
    def __init__(
        self, app: AppParts, ends: wire.Ends, settings: RunnerSettings | None = None
    ) -> None:
        super().__init__(app, settings)
        self._ends = ends
        self._variables = job_variables()
        # A task may report from its threads and signal handlers.
        self._reporting = threading.RLock()
        self._closed = self._is_retiring = False
        self._recycling = self.settings.recycling
        self._has_soft_timeouts = any(task.policy.soft_timeout for task in app.tasks.values())
        self._warnings: set[tuple[str, str]] = set()

    def _soft_timeout_of(self, job: ClaimedJob) -> float | None:
        may_have = self._has_soft_timeouts or (job.options and "soft_timeout" in job.options)
        return self.app.registry.policy_of(job).soft_timeout if may_have else None

    def _handle_stop_signal(self, handler: Callable[[int, FrameType | None], None]) -> None:
        signal.signal(wire.STOP_SIGNAL, handler)
        faulthandler.register(wire.STOP_SIGNAL, self._ends.stacks, all_threads=False, chain=True)

    def report_progress(self, context: JobContext, progress: str) -> None:
        self._report(context.serial, wire.PROGRESS, progress)

    def report_log(self, context: JobContext, text: str) -> None:
        for start in () if context.has_ended else range(0, len(text), _LOG_PART):
            self._report(context.serial, wire.LOGGED, text[start : start + _LOG_PART])

    def report_ending(self, context: JobContext, ending: Ending, *, must_stop: bool) -> None:
        if ending[0] != wire.STOPPED:
            kind = wire.LINGERING if must_stop else wire.HAS_RAISED
            self._report(context.serial, kind, json.encode(ending).decode())

    def claimed_at(self, context: JobContext) -> float:
        return tokens.claimed_at(context.job)

    def _send_question(self, context: JobContext, request: wire.Request) -> None:
        self._report(context.serial, wire.ASKS, json.encode(request).decode())

    def _report(self, serial: int, kind: int, text: str = "", micros: int = 0) -> None:
        with self._reporting:
            if not self._closed:  # The descriptor may by now belong to something else.
                try:
                    wire.send_report(self._ends.reports, serial, kind, text, micros)
                except BrokenPipeError:
                    self._closed = True

    def _report_up(self) -> None:
        """The report says how many jobs it will start, if there is a limit."""
        if self._recycling and (reason := self._recycling.reason(0)):
            log.warning("--max-memory is not applied, since a fresh runner already %s", reason)
            self._recycling = Recycling(self._recycling.max_jobs)
        self._report(0, wire.UP, str((self._recycling and self._recycling.max_jobs) or ""))

    def _retire_if_due(self, jobs: int) -> None:
        """Tell the supervisor if it has reached a limit, having started so many jobs."""
        recycling = self._recycling
        if recycling and not self._is_retiring and (reason := recycling.reason(jobs)):
            self._is_retiring = True
            self._report(0, wire.RETIRING, reason)

    def _warn_once(self, context: JobContext, topic: str, message: str) -> None:
        if (context.task, topic) not in self._warnings:
            self._warnings.add((context.task, topic))
            log.warning("the task %r %s", context.task, message)

    def _pauses_for_leftovers(self, context: JobContext, ending: Ending) -> Iterator[float]:
        """Yield times to sleep while the job's leftovers end. Any left then end the runner."""
        leftovers: Leftovers = context.leftovers
        has_returned, last_said = ending[0] in (wire.COMPLETED, wire.DELEGATED), None
        if not (has_returned or context.is_stopped):
            self._report(context.serial, wire.HAS_RAISED, json.encode(ending).decode())
        waits = leftovers.waits(lambda: context.is_stopped or not has_returned, context.is_stopped)
        for work, waited in waits:
            if work.is_daemon and waited > DAEMON_TIMEOUT and last_said != wire.LINGERING:
                self._warn_once(context, "daemon", f"left running {work.description}. {_FIX}")
                if not self.settings.owns_process:
                    return  # Only the end of the program will stop it.
                ending = (wire.STOPPED, "") if context.is_stopped else ending
                self._report(context.serial, wire.LINGERING, json.encode(ending).decode())
                last_said = wire.LINGERING
                if self.runs_alone:
                    self._closed = True
                    return
            elif waited > _NOTE_AFTER and last_said is None:
                self._report(context.serial, wire.WAITING, work.description)
                last_said = wire.WAITING
            if waited > _WARN_AFTER and has_returned and not work.is_daemon:
                message = f"has returned, but its job waits for {work.description}. {_FIX}"
                self._warn_once(context, "waiting", message)
            yield pause_after(waited)
