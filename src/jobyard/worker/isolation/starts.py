"""Noticing the threads, asyncio tasks and processes that a job starts."""

import asyncio
import concurrent.futures
import contextvars
import multiprocessing.context
import multiprocessing.process
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from jobyard.client.context import JobContext, running
from jobyard.worker.isolation import processes
from jobyard.worker.isolation.leftovers import Undo, Work, has_changes, process_work
from jobyard.worker.isolation.wrapping import (
    Call,
    current_job,
    is_lasting,
    leftovers_of,
    own_caller,
    wrap,
)

_library_tasks = weakref.WeakSet[Any]()
_shielded_tasks = weakref.WeakSet[Any]()


class TaskExited(Exception):
    """Stands in for `SystemExit` in an asyncio task, where that would end the event loop."""


def install() -> None:
    wrap(threading.Thread, "start", _starting_thread)
    wrap(concurrent.futures.Future, "__init__", _making_future)
    wrap(subprocess.Popen, "__init__", _starting_subprocess)
    wrap(asyncio.subprocess.Process, "__init__", _starting_subprocess)
    wrap(multiprocessing.process.BaseProcess, "start", _starting_process)
    wrap(asyncio, "shield", partial(_shielding, asyncio.shield))
    wrap(os, "system", _running_command)
    wrap(os, "fork", _forking)


def _starting_thread(job: JobContext, start: Call, thread: Any) -> None:
    if place := own_caller():
        thread.jobyard_job = job
    start()
    if place:
        description = f"the thread {thread.name!r}, started at {place}"
        stop = thread.cancel if isinstance(thread, threading.Timer) else None
        leftovers_of(job).add(Work(description, thread.is_alive, stop, thread.daemon))


def _making_future(job: JobContext, make: Call, future: concurrent.futures.Future[Any]) -> None:
    """An executor's threads are its own, but the work that it is given is the job's."""
    make()
    if sys._getframe(2).f_code.co_name != "submit" or is_lasting():
        return
    loop = asyncio._get_running_loop()
    # A library's task may be serving this job, or looping for as long as the process lasts.
    is_doubtful = loop is not None and asyncio.current_task(loop) in _library_tasks
    if not (is_doubtful and job.is_stopped):
        work = Work("a call that it gave to an executor", lambda: not future.done(), future.cancel)
        work.is_doubtful = is_doubtful
        leftovers_of(job).add(work)


def _starting_subprocess(job: JobContext, start: Call, process: Any, *_: Any, **__: Any) -> None:
    if place := own_caller():
        _expect_orphans(job)
    start()
    if place:

        def is_running() -> bool:
            """This avoids `poll`, which would take the exit status from an event loop that waits
            for it.
            """
            return process.returncode is None and processes.is_running(process.pid)

        _note_process(job, process.pid, place, is_running, is_daemon=False)


def _starting_process(job: JobContext, start: Call, process: Any) -> None:
    # A fork server, the default from Python 3.14, keeps the settings with which it first started.
    # They would reach the processes of every later job, and those jobs' own would not.
    method = process._start_method or multiprocessing.get_start_method()
    if method == "forkserver" and has_changes():
        process._Popen = multiprocessing.context.SpawnProcess._Popen
    start()
    if place := own_caller():

        def is_running() -> bool:
            try:
                return bool(process.is_alive())
            except ValueError:  # It has been closed.
                return False

        _note_process(job, process.pid, place, is_running, is_daemon=process.daemon)


def _note_process(
    job: JobContext, pid: int, place: str, is_running: Callable[[], bool], *, is_daemon: bool
) -> None:
    description, stop = f"the process {pid}, started at {place}", partial(processes.kill_tree, pid)
    leftovers_of(job).add(Work(description, is_running, stop, is_daemon))


def _shielding(shield: Callable[[Any], Any], job: JobContext, _: Call, arg: Any) -> Any:
    """The job has asked that this be allowed to finish, so it is waited for and not cancelled."""
    _shielded_tasks.add(task := asyncio.ensure_future(arg))
    return shield(task)


def _cancel_unless_shielded(task: asyncio.Task[Any]) -> None:
    if task not in _shielded_tasks:
        task.cancel()


def _running_command(job: JobContext, run: Call, *_: Any, **__: Any) -> Any:
    if own_caller():
        _expect_orphans(job)
    return run()


def _forking(job: JobContext, fork: Call) -> Any:
    place, pid = own_caller(), fork()
    if not pid:
        job.is_forked = True
    elif place:
        leftovers_of(job).add(process_work(f"the process {pid}, forked at {place}", pid))
    return pid


def _expect_orphans(job: JobContext) -> None:
    leftovers = leftovers_of(job)
    if job.runner.runs_alone and leftovers.earlier_orphans is None:
        leftovers.earlier_orphans = processes.orphans()


def note_borrowed_threads(job: JobContext) -> None:
    """anyio has a pool of its own, whose threads go on with a call that has been cancelled."""
    for thread in threading.enumerate():
        if type(thread).__module__.startswith("anyio.") and _is_working_for(thread, job):
            is_running = partial(_is_working_for, thread, job)
            leftovers_of(job).add(Work("a call that it gave to anyio's threads", is_running))


def _is_working_for(thread: threading.Thread, job: JobContext) -> bool:
    """The innermost frame of anyio's holds the context in which it has made the call."""
    frame, callee = sys._current_frames().get(thread.ident or 0), None
    while frame and not str(frame.f_globals.get("__name__")).startswith("anyio."):
        frame, callee = frame.f_back, frame
    if frame is None or (callee and callee.f_globals.get("__name__") == "queue"):
        return False
    contexts = [one for one in frame.f_locals.values() if type(one) is contextvars.Context]
    return any(context.get(running) is job for context in contexts)


def watch_tasks(loop: asyncio.AbstractEventLoop) -> Undo:
    earlier: Any = loop.get_task_factory()

    def make(loop: Any, coroutine: Any, **options: Any) -> Any:
        job = current_job()
        place = job and own_caller()
        run = _without_exit(job, coroutine) if job and asyncio.iscoroutine(coroutine) else coroutine
        task = earlier(loop, run, **options) if earlier else asyncio.Task(run, loop=loop, **options)
        if run is not coroutine:  # One that is cancelled at once would be "never awaited".
            task.add_done_callback(lambda _: coroutine.close())
        if job and place:
            description = f"the asyncio task that it created at {place}"
            stop = partial(_cancel_unless_shielded, task)
            leftovers_of(job).add(Work(description, lambda: not task.done(), stop))
        elif job:
            _library_tasks.add(task)
        return task

    def undo() -> None:
        if loop.get_task_factory() is make:
            loop.set_task_factory(earlier)

    loop.set_task_factory(make)
    return undo


def _without_exit(job: JobContext, coroutine: Any) -> Coroutine[Any, Any, Any]:
    async def run() -> Any:
        try:
            return await coroutine
        except SystemExit as exit:
            leftovers_of(job).exit = exit
            raise TaskExited(f"sys.exit({exit.code!r}) was called") from exit

    wrapper: Any = run()
    wrapper.__qualname__ = getattr(coroutine, "__qualname__", wrapper.__qualname__)
    return wrapper  # type: ignore[no-any-return]
