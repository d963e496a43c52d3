"""The runner that many jobs share: async ones on its event loop, the others on its threads."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import queue
import sys
import threading
import time
from array import array
from collections.abc import Callable, Coroutine
from functools import partial
from time import perf_counter_ns
from types import FrameType
from typing import Any

from msgspec import json

from jobyard.client.context import JobContext, running
from jobyard.client.parts import AppParts
from jobyard.model.definition import Mode
from jobyard.worker import soft_timeouts, stacks, wire
from jobyard.worker.execution import RunnerSettings
from jobyard.worker.isolation import starts
from jobyard.worker.isolation.changes import FOLDER
from jobyard.worker.reporting import ReportingExecutor
from jobyard.worker.stopping import JobStopped
from jobyard.worker.wire import Ending

run_loop: Callable[[Coroutine[Any, Any, None]], None]
try:  # uvloop is imported now, since it cannot be once the main thread has ended.
    from uvloop import run as run_loop
except ImportError:
    run_loop = asyncio.run

_Waiter = asyncio.Future[wire.Answer | None] | concurrent.futures.Future[wire.Answer | None]
"""It is given None if its job is to stop."""

_STOPPED: Ending = (wire.STOPPED, "")


class SharedRunner(ReportingExecutor):
    def __init__(
        self, app: AppParts, ends: wire.Ends, settings: RunnerSettings | None = None
    ) -> None:
        super().__init__(app, ends, settings)
        self._inbox = wire.Inbox(ends.orders)
        self._capacity = 0
        self._active: dict[int, JobContext] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._begun: set[int] = set()
        """Async jobs whose functions are running."""
        self._wrapped: dict[int, Coroutine[Any, Any, Ending]] = {}
        """The coroutines of those that have a soft timeout, to which their tasks do not lead."""
        self._thread_ids: dict[int, int] = {}
        self._waiters: dict[int, _Waiter] = {}
        self._blocker: JobContext | None = None
        self._listening = self._is_up = False
        self._for_threads: queue.SimpleQueue[JobContext | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._threaded_jobs = self._started = 0

    async def serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._dismissed = asyncio.Event()
        stop_watching = starts.watch_tasks(self._loop)
        if self.settings.owns_process:
            self._handle_stop_signal(self._interrupt_blocker)
        self._loop.add_reader(self._ends.orders, self._read_orders)
        starting = asyncio.create_task(self._start())
        try:
            await self._dismissed.wait()
        finally:
            starting.cancel()
            stop_watching()
            await self._close()

    async def _start(self) -> None:
        has_async = any(task.mode is Mode.ASYNC for task in self.app.tasks.values())
        resources = list(self.app.registry.resources)
        await self.scope.open_async(resources)
        for resource in resources:
            # A sync resource may belong to the thread that opens it, where async tasks will use it.
            if has_async or resource.manager.is_async:
                self.scope.try_to_open(resource)
            else:
                await _on_daemon_thread(partial(self.scope.try_to_open, resource))
        self._is_up = True
        self._report_up()
        self._listen()

    async def _close(self) -> None:
        with self._reporting:
            self._closed = True
        self._loop.remove_reader(self._ends.orders)
        self._listen()
        for serial in list(self._active):
            self._stop(serial)
        for _ in self._threads:
            self._for_threads.put(None)
        are_idle = all(context.has_ended for context in self._active.values())
        # A thread that outlived the interpreter would keep the app's files from being closed.
        for thread in self._threads if self.settings.owns_process and are_idle else ():
            thread.join()
        await self.scope.close_async()
        self.scope.close()

    def _read_orders(self) -> None:
        self._inbox.read()
        self._apply_commands()

    def _apply_commands(self) -> None:
        while self._inbox.commands:
            match self._inbox.commands.popleft():
                case wire.Answers(answers):
                    for answer in answers:
                        self._wake_waiter(answer.serial, answer)
                case wire.Stop(serial):
                    self._stop(serial)
                case wire.Capacity(slots):
                    self._capacity = slots
        if self._inbox.closed:
            self._dismissed.set()
        self._listen()

    def _listen(self) -> None:
        """Watch the tickets only while there is a free slot."""
        is_leaving = self._closed or self._inbox.closed or self._is_retiring
        wanted = len(self._active) < self._capacity and self._is_up and not is_leaving
        if wanted and not self._listening:
            # The reader would otherwise keep the context of the job that has just ended.
            contextvars.Context().run(self._loop.add_reader, self._ends.tickets, self._take_tickets)
        elif self._listening and not wanted:
            self._loop.remove_reader(self._ends.tickets)
        self._listening = wanted

    def _take_tickets(self) -> None:
        free, recycling = self._capacity - len(self._active), self._recycling
        if recycling and recycling.max_jobs:
            free = min(free, recycling.max_jobs - self._started)
        with contextlib.suppress(BlockingIOError, EOFError):
            tickets = os.read(self._ends.tickets, wire.TICKET_SIZE * free)
            for serial in array(wire.TICKET_TYPE, tickets):
                context = self._active[serial] = JobContext(self, self._inbox.take(serial), serial)
                definition = self.app.tasks.get(context.job.task)
                threaded = definition is None or definition.mode is not Mode.ASYNC
                run = (self._hand_to_thread if threaded else self._run_here)(context)
                self._tasks[serial] = asyncio.Task(run, loop=self._loop, context=self._variables())
            self._started += len(tickets) // wire.TICKET_SIZE
        if recycling and self._started == recycling.max_jobs:
            self._retire_if_due(self._started)
        self._apply_commands()

    # Steps

    def ask(self, context: JobContext, request: wire.Request) -> wire.Answer:
        waiter = self._waiters[context.serial] = concurrent.futures.Future[wire.Answer | None]()
        self._send_question(context, request)
        # An async task has called a blocking operation, so the loop cannot read the answer.
        while asyncio._get_running_loop() is self._loop and not waiter.done():
            if self._is_over(context):
                break
            wire.wait_readable(self._ends.orders)
            self._read_orders()
        return self._answer(context, None if self._is_over(context) else waiter.result())

    async def aask(self, context: JobContext, request: wire.Request) -> wire.Answer:
        if asyncio.get_running_loop() is not self._loop:
            return await super().aask(context, request)
        waiter = self._waiters[context.serial] = self._loop.create_future()
        self._send_question(context, request)
        return self._answer(context, None if self._is_over(context) else await waiter)

    def _is_over(self, context: JobContext) -> bool:
        return context.is_stopped or self._inbox.closed

    def _answer(self, context: JobContext, answer: wire.Answer | None) -> wire.Answer:
        if answer is None:
            self._waiters.pop(context.serial, None)
            context.is_stopped = True
            raise JobStopped
        return answer

    def _wake_waiter(self, serial: int, answer: wire.Answer | None) -> None:
        if (waiter := self._waiters.pop(serial, None)) and not waiter.done():
            waiter.set_result(answer)

    # Stopping

    def _stop(self, serial: int) -> None:
        if (context := self._active.get(serial)) is None:
            return
        stack = stacks.of_thread(sys._current_frames().get(self._thread_ids.get(serial, 0)))
        context.is_stopped = True
        if serial in self._begun:  # A task cancelled before its first step would not report.
            stack = stacks.of_coroutine(self._wrapped.get(serial) or self._tasks[serial].get_coro())
            self._tasks[serial].cancel()
        elif context.leftovers:  # A thread may be waiting for a subprocess.
            context.leftovers.stop()
        self._wake_waiter(serial, None)
        self._report(serial, wire.STACK, json.encode(stack).decode())

    def _interrupt_blocker(self, _: int, frame: FrameType | None) -> None:
        """The loop has stood still. Raise in the job that holds it, if that one is to stop."""
        context = running.get()
        package = str(frame and frame.f_globals.get("__name__")).partition(".")[0]
        if context is None or context.has_ended or package in ("jobyard", "asyncio"):
            return
        self._inbox.read()
        self._loop.call_soon_threadsafe(self._apply_commands, context=contextvars.Context())
        if context.is_stopped or wire.Stop(context.serial) in self._inbox.commands:
            context.is_stopped, self._blocker = True, context
            raise JobStopped

    # Running

    async def _run_here(self, context: JobContext) -> None:
        serial, began = context.serial, perf_counter_ns()
        self._begun.add(serial)
        if context.is_stopped:
            ending = _STOPPED
        elif seconds := self._soft_timeout_of(context.job):
            work = self._wrapped[serial] = self.aattempt(context)
            is_recording = partial(self._waiters.__contains__, serial)
            ending = await soft_timeouts.by_cancelling(work, context, seconds, is_recording)
            del self._wrapped[serial]
        else:
            ending = await self.aattempt(context)
        self._begun.remove(serial)
        if ending[0] != wire.COMPLETED:
            starts.note_borrowed_threads(context)
        if context.leftovers:
            ending = await self._after_leftovers(context, ending)
        context.has_ended = True
        kind, text = (wire.STOPPED, wire.BLOCKING) if context is self._blocker else ending
        self._report(serial, kind, text, (perf_counter_ns() - began) // 1000)
        self._free(serial)

    async def _after_leftovers(self, context: JobContext, ending: Ending) -> Ending:
        for pause in self._pauses_for_leftovers(context, ending):
            with contextlib.suppress(asyncio.CancelledError):  # The job must still report.
                await asyncio.sleep(pause)
            ending = _STOPPED if context.is_stopped else ending
            if self._closed:
                break
        self._undo_changes(context)
        return ending

    async def _hand_to_thread(self, context: JobContext) -> None:
        if self.app.registry.resources:
            await self.scope.open_async(self.app.registry.resources)
        self._threaded_jobs += 1
        if len(self._threads) < self._threaded_jobs:
            # They are daemons, so that a job that ignores its stop cannot keep the process alive.
            thread = threading.Thread(target=self._serve_thread, name="jobyard-job", daemon=True)
            thread.start()
            self._threads.append(thread)
        self._for_threads.put(context)

    def _serve_thread(self) -> None:
        while context := self._for_threads.get():
            began = perf_counter_ns()
            self._thread_ids[context.serial] = threading.get_ident()
            if seconds := self._soft_timeout_of(context.job):
                context.soft_deadline = time.monotonic() + seconds
            ending = _STOPPED if context.is_stopped else self.attempt(context, self._variables())
            del self._thread_ids[context.serial]
            if context.leftovers:
                for pause in self._pauses_for_leftovers(context, ending):
                    time.sleep(pause)
                    ending = _STOPPED if context.is_stopped else ending
                self._undo_changes(context)
            context.has_ended = True
            self._report(context.serial, *ending, (perf_counter_ns() - began) // 1000)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._free_thread, context.serial)

    def _undo_changes(self, context: JobContext) -> None:
        context.has_ended = True
        if FOLDER in context.leftovers.changes:
            message = f"changes {FOLDER} for every job beside it; make it a plain def task"
            self._warn_once(context, FOLDER, message)
        context.leftovers.undo_changes()

    def _free_thread(self, serial: int) -> None:
        self._threaded_jobs -= 1
        self._free(serial)

    def _free(self, serial: int) -> None:
        del self._active[serial], self._tasks[serial]
        if self._waiters:  # A thread that the job has left may still wait.
            self._wake_waiter(serial, None)
        if self._recycling:
            self._retire_if_due(self._started)
        if not self._listening or self._is_retiring:
            self._listen()


async def _on_daemon_thread(work: Callable[[], None]) -> None:
    """An executor's thread would keep a runner from leaving while the work hangs."""
    done = concurrent.futures.Future[None]()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        finally:
            done.set_result(None)

    threading.Thread(target=run, name="jobyard-resources", daemon=True).start()
    await asyncio.wrap_future(done)
