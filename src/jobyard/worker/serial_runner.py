"""The runner for def tasks: one job at a time, on the main thread of its own process."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from time import perf_counter_ns

from msgspec import json

from jobyard.client.context import JobContext
from jobyard.worker import soft_timeouts, wire
from jobyard.worker.isolation.changes import Globals
from jobyard.worker.reporting import ReportingExecutor
from jobyard.worker.stopping import JobStopped
from jobyard.worker.wire import Ending

_STOP_CHECK_EVERY = 0.05


class SerialRunner(ReportingExecutor):
    runs_alone = True
    _running: JobContext | None = None
    _is_stop_held = False

    def serve(self) -> None:
        orders, tickets, reports, _ = self._ends
        for resource in list(self.app.registry.resources):
            self.scope.try_to_open(resource)
        inbox, jobs, recycles = wire.Inbox(orders), 0, bool(self.settings.recycling)
        self._inbox = inbox
        restore_globals = Globals(self.scope, lambda: self._running).restore
        self._handle_stop_signal(self._stop)
        self._report_up()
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
                if seconds := self._soft_timeout_of(context.job):
                    with soft_timeouts.by_signal(context, seconds):
                        kind, text = self.attempt(context, self._variables())
                else:
                    kind, text = self.attempt(context, self._variables())
                if context.leftovers and not context.is_stopped:
                    self._wait_for_leftovers(context, (kind, text))
                self._running = None
            except JobStopped:  # The stop signal arrived outside the task's code.
                kind, text = wire.STOPPED, ""
            context.has_ended = True
            if context.leftovers:
                if self._closed:  # Only the end of this process stops a daemon thread.
                    break
                if kind == wire.STOPPED:
                    context.leftovers.stop()
                if not context.leftovers.undo_changes():  # No other job may have this process.
                    self._report(serial, wire.LINGERING, json.encode((kind, text)).decode())
                    break
            restore_globals()
            if recycles:
                self._retire_if_due(jobs := jobs + 1)
            with self._reporting:
                wire.send_report(reports, serial, kind, text, (perf_counter_ns() - began) // 1000)
            while self._is_retiring and not inbox.closed:
                wire.wait_readable(orders)
                inbox.read()
        self.scope.close()

    def _wait_for_leftovers(self, context: JobContext, ending: Ending) -> None:
        for pause in self._pauses_for_leftovers(context, ending):
            time.sleep(pause)

    def ask(self, context: JobContext, request: wire.Request) -> wire.Answer:
        inbox = self._inbox
        with self._holding_stop(context):
            self._send_question(context, request)
            while not (context.is_stopped or context.has_ended or inbox.closed):
                wire.wait_readable(self._ends.orders, timeout=_STOP_CHECK_EVERY)
                inbox.read()
                while inbox.commands:
                    match inbox.commands.popleft():
                        case wire.Answers([answer]) if answer.serial == context.serial:
                            return answer
            context.is_stopped = True
        raise JobStopped

    def report_ending(self, context: JobContext, ending: Ending, *, must_stop: bool) -> None:
        with self._holding_stop(context):
            super().report_ending(context, ending, must_stop=must_stop)

    @contextlib.contextmanager
    def _holding_stop(self, context: JobContext) -> Iterator[None]:
        """Raising in the middle of a long write or read would leave half of it in the pipe."""
        if is_main := threading.current_thread() is threading.main_thread():
            self._is_stop_held = True
        try:
            yield
        finally:
            if is_main:
                self._is_stop_held = False
        if context.is_stopped:
            raise JobStopped

    def _stop(self, *_: object) -> None:
        # The supervisor took back every ticket first, so this cannot hit a later job.
        context, self._running = self._running, None
        if context:
            context.is_stopped = True
            if not self._is_stop_held:
                raise JobStopped
