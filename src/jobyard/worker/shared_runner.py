"""The runner that many jobs share: async ones on its event loop, the others on its threads."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import threading
from array import array
from collections.abc import Callable, Coroutine
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from jobyard.client.context import JobContext
from jobyard.model.definition import Mode
from jobyard.worker import wire
from jobyard.worker.execution import Executor

if TYPE_CHECKING:
    from jobyard.app import App

run_loop: Callable[[Coroutine[Any, Any, None]], None]
try:  # Not at the first job: uvloop cannot be imported once the main thread has ended.
    from uvloop import run as run_loop
except ImportError:
    run_loop = asyncio.run


class SharedRunner(Executor):
    def __init__(self, app: App, ends: wire.Ends) -> None:
        super().__init__(app)
        self._ends = ends
        self._inbox = wire.Inbox(ends.orders)
        self._capacity = 0
        self._active: dict[int, JobContext] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._begun: set[int] = set()
        self._listening = False
        self._reporting = threading.Lock()
        self._closed = False
        self._for_threads: queue.SimpleQueue[JobContext | None] = queue.SimpleQueue()
        self._threads = self._threaded_jobs = 0

    async def serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._dismissed = asyncio.Event()
        self._loop.add_reader(self._ends.orders, self._read_orders)
        self._report(0, wire.UP)
        try:
            await self._dismissed.wait()
        finally:
            await self._close()

    async def _close(self) -> None:
        with self._reporting:
            self._closed = True
        self._loop.remove_reader(self._ends.orders)
        self._listen()
        for serial in list(self._active):
            self._stop(serial)
        for _ in range(self._threads):
            self._for_threads.put(None)
        await self.scope.close_async()
        self.scope.close()

    def _read_orders(self) -> None:
        self._inbox.read()
        self._obey()

    def _obey(self) -> None:
        while self._inbox.commands:
            match self._inbox.commands.popleft():
                case wire.Stop(serial):
                    self._stop(serial)
                case wire.Capacity(slots):
                    self._capacity = slots
        if self._inbox.closed:
            self._dismissed.set()
        self._listen()

    def _listen(self) -> None:
        """Watch the tickets only while there is a free slot."""
        wanted = len(self._active) < self._capacity and not (self._closed or self._inbox.closed)
        if wanted and not self._listening:
            self._loop.add_reader(self._ends.tickets, self._take_tickets)
        elif self._listening and not wanted:
            self._loop.remove_reader(self._ends.tickets)
        self._listening = wanted

    def _take_tickets(self) -> None:
        free = self._capacity - len(self._active)
        with contextlib.suppress(BlockingIOError, EOFError):
            tickets = os.read(self._ends.tickets, wire.TICKET_SIZE * free)
            for serial in array(wire.TICKET_TYPE, tickets):
                context = self._active[serial] = JobContext(self, self._inbox.take(serial), serial)
                definition = self.app.tasks.get(context.job.task)
                threaded = definition is None or definition.mode is not Mode.ASYNC
                begin = self._hand_to_thread if threaded else self._run_here
                self._tasks[serial] = self._loop.create_task(begin(context))
        self._obey()

    def _stop(self, serial: int) -> None:
        if context := self._active.get(serial):
            context.cancelled = True
            if serial in self._begun:  # A task cancelled before its first step would not report.
                self._tasks[serial].cancel()

    async def _run_here(self, context: JobContext) -> None:
        serial, began = context.serial, perf_counter_ns()
        self._begun.add(serial)
        kind, text = (wire.STOPPED, "") if context.cancelled else await self.aattempt(context)
        self._begun.remove(serial)
        self._report(serial, kind, text, (perf_counter_ns() - began) // 1000)
        self._free(serial)

    async def _hand_to_thread(self, context: JobContext) -> None:
        if self.app.resources:
            await self.scope.open_async(self.app.resources)
        self._threaded_jobs += 1
        if self._threads < self._threaded_jobs:
            # Daemons, since a job that ignores its stop must not keep the process alive.
            threading.Thread(target=self._serve_thread, name="jobyard-job", daemon=True).start()
            self._threads += 1
        self._for_threads.put(context)

    def _serve_thread(self) -> None:
        while context := self._for_threads.get():
            began = perf_counter_ns()
            kind, text = (wire.STOPPED, "") if context.cancelled else self.attempt(context)
            self._report(context.serial, kind, text, (perf_counter_ns() - began) // 1000)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._free_thread, context.serial)

    def _free_thread(self, serial: int) -> None:
        self._threaded_jobs -= 1
        self._free(serial)

    def _free(self, serial: int) -> None:
        del self._active[serial], self._tasks[serial]
        if not self._listening:
            self._listen()

    def report_progress(self, context: JobContext, progress: str) -> None:
        self._report(context.serial, wire.PROGRESS, progress)

    def _report(self, serial: int, kind: int, text: str = "", micros: int = 0) -> None:
        with self._reporting:
            if not self._closed:  # The descriptor may by now belong to something else.
                try:
                    wire.send_report(self._ends.reports, serial, kind, text, micros)
                except BrokenPipeError:
                    self._closed = True
