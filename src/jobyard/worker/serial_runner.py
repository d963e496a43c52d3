"""The runner for def tasks: one job at a time, on the main thread of its own process."""

from __future__ import annotations

import os
import signal
import sys
import threading
from time import perf_counter_ns
from typing import TYPE_CHECKING

from jobyard.client.context import JobContext
from jobyard.worker import wire
from jobyard.worker.execution import Executor

if TYPE_CHECKING:
    from jobyard.app import App

STOP_SIGNAL = signal.SIGUSR1


class JobStopped(BaseException):
    """Raised in a job that timed out or was cancelled. `except Exception` does not catch it."""


class SerialRunner(Executor):
    def __init__(self, app: App, ends: wire.Ends) -> None:
        super().__init__(app)
        self._ends = ends
        self._running: JobContext | None = None
        self._reporting = threading.Lock()

    def serve(self) -> None:
        orders, tickets, reports = self._ends
        inbox = wire.Inbox(orders)
        signal.signal(STOP_SIGNAL, self._stop)
        wire.send_report(reports, 0, wire.UP)
        while not inbox.closed:
            try:
                serial = int.from_bytes(os.read(tickets, wire.TICKET_SIZE), sys.byteorder)
            except BlockingIOError:
                wire.wait_readable(orders, tickets)
                inbox.read()
                continue
            if not serial:  # The pipe has closed.
                break
            context = JobContext(self, inbox.take(serial), serial)
            began = perf_counter_ns()
            try:
                self._running = context
                kind, text = self.attempt(context)
                self._running = None
            except JobStopped:  # It arrived just outside the task's code.
                kind, text = wire.STOPPED, ""
            with self._reporting:
                wire.send_report(reports, serial, kind, text, (perf_counter_ns() - began) // 1000)
        self.scope.close()

    def report_progress(self, context: JobContext, progress: str) -> None:
        with self._reporting:  # A task may report from threads of its own.
            wire.send_report(self._ends.reports, context.serial, wire.PROGRESS, progress)

    def _stop(self, *_: object) -> None:
        # The supervisor took back every ticket first, so this cannot hit a later job.
        context, self._running = self._running, None
        if context:
            context.cancelled = True
            raise JobStopped
