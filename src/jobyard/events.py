"""Waking one thread from another."""

import contextlib
import threading


class AutoResetEvent:
    """It resets as it wakes. It is a bare lock, because the exception that stops a job
    can leave a `threading.Event` locked for good.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):  # It is set already.
            self._lock.release()

    def wait(self, seconds: float) -> bool:
        return self._lock.acquire(timeout=max(seconds, 0))
