"""Raising `SoftTimeout` in a job's own code, and never in the middle of Jobyard's."""

from __future__ import annotations

import _thread
import asyncio
import contextlib
import signal
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from time import monotonic
from typing import Any, TypeVar

from jobyard import events
from jobyard.client.context import JobContext
from jobyard.model.errors import SoftTimeout

T = TypeVar("T")

_SIGNAL = signal.SIGURG
"""Programs seldom use it, and one that comes too late is ignored."""
_AGAIN_AFTER = 0.01

_CALL_THE_TASK = ("invoke", "_run", "wait_for", "wait")
_MAY_BE_LEFT = ("jobyard.client", "jobyard.contrib", "jobyard.worker.isolation")


_AsyncSoftTimeout = type("SoftTimeout", (SoftTimeout, asyncio.CancelledError), {})
"""A task group, a lock or a driver cleans up only after what it takes for a cancellation."""


def _error(seconds: float, kind: type[Exception]) -> Exception:
    return kind(f"the job ran past its soft timeout of {seconds:g} s")


@contextlib.contextmanager
def by_signal(context: JobContext, seconds: float) -> Iterator[None]:
    """For a job on the main thread."""
    context.soft_deadline, is_pending = monotonic() + seconds, True
    main, ended = _thread.get_ident(), _thread.allocate_lock()

    def handle(_: int, frame: types.FrameType | None) -> None:
        nonlocal is_pending
        if is_pending and monotonic() >= context.soft_deadline and _may_raise_in(frame):
            is_pending = False
            raise _error(seconds, context.app.tasks[context.task].soft_timeout_error)

    def keep_signalling() -> None:
        wait = seconds
        while not ended.acquire(timeout=wait) and is_pending:
            signal.pthread_kill(main, _SIGNAL)
            wait = _AGAIN_AFTER

    earlier = signal.signal(_SIGNAL, handle)
    with ended:
        _thread.start_new_thread(keep_signalling, ())  # The job must not count it as its own.
        try:
            yield
        finally:
            is_pending = False
            signal.signal(_SIGNAL, earlier or signal.SIG_DFL)


def _may_raise_in(frame: types.FrameType | None) -> bool:
    """It goes by the innermost of Jobyard's frames, which may hold a lock or half a message."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("jobyard.") and module != events.__name__:
            is_call = module.startswith("jobyard.worker") and frame.f_code.co_name in _CALL_THE_TASK
            return is_call or module.startswith(_MAY_BE_LEFT)
        frame = frame.f_back
    return False


@types.coroutine
def by_cancelling(
    work: Coroutine[Any, Any, T], context: JobContext, seconds: float, is_busy: Callable[[], bool]
) -> Generator[Any, Any, T]:
    """Await an async job. What it awaits is cancelled, and it gets `SoftTimeout` for that."""
    context.soft_deadline, is_due = monotonic() + seconds, False
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    timer: asyncio.TimerHandle

    def ring() -> None:
        nonlocal timer, is_due
        if is_busy():
            timer = loop.call_later(_AGAIN_AFTER, ring)
        else:
            is_due = task.cancel()

    timer = loop.call_later(seconds, ring)
    resume: Callable[[Any], Any] = work.send
    given: Any = None
    try:
        while True:
            awaited = resume(given)
            try:
                resume, given = work.send, (yield awaited)
            except BaseException as error:
                resume, given = work.throw, error
                if is_due and isinstance(error, asyncio.CancelledError) and not context.is_stopped:
                    is_due, given = False, _error(seconds, _AsyncSoftTimeout)
                    task.uncancel()
    except StopIteration as ended:
        result: T = ended.value
        return result
    finally:
        timer.cancel()
