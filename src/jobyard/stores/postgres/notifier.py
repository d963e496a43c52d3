"""Wake-ups over NOTIFY, which takes one lock for the whole server as it commits.

So a notice is sent apart from any job's transaction, and stands for all the news before it.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from time import monotonic

from jobyard.fork import PerProcess
from jobyard.model.errors import JobyardError
from jobyard.stores.contract import CALL_DEADLINE, Notifier
from jobyard.stores.postgres.connection import Command, PostgresConnection
from jobyard.stores.sql.connection import AccessDenied, Lost
from jobyard.stores.sql.pool import ConnectionPool

# Seconds.
_SHORTEST_GAP = 0.004
_LONGEST_GAP = 0.5
_QUICK_NOTICE = 0.0004
_BURST = 0.2
_STOP_CHECK_EVERY = 0.25
_PING_EVERY = 5

_GAP_FACTOR = 6
"""A gap is this many times as long as its notice, to keep notices to a small share of the time."""


class PostgresNotifier(Notifier):
    def __init__(
        self,
        pool: PerProcess[ConnectionPool[PostgresConnection]],
        connect: Callable[[float], PostgresConnection],
        namespace: str,
    ) -> None:
        self._connect = connect
        self._channel = f'"jobyard_{namespace}"'
        self._notice = f"NOTIFY {self._channel}"
        notice = [(self._notice, ())]
        self._throttle = PerProcess(
            lambda: _Throttle(lambda: pool.get().borrow_idle(lambda one: one.run(notice)))
        )

    def notify(self) -> None:
        self._throttle.get().notify()

    def run_and_notify(self, connection: PostgresConnection, insert: list[Command]) -> bool:
        """Run an insert with a notice in the same round trip. Returns whether it added anything."""
        began = monotonic()
        try:
            (result,) = connection.run(insert, notice=self._notice.encode())
        finally:  # The notice goes out whatever becomes of the insert.
            self._throttle.get().count_shared(began)
        return bool(result.command_tuples)

    @property
    def is_quiet(self) -> bool:
        """Whether notices have been so few that the next may go with its insert."""
        return self._throttle.get().is_quiet

    def finish(self) -> None:
        """Wait for a notice that has yet to be sent."""
        self._throttle.get().finish()

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        stopped = threading.Event()

        def keep_listening() -> None:
            while not stopped.is_set():
                with (
                    contextlib.suppress(Lost, AccessDenied, JobyardError),
                    contextlib.closing(self._connect(monotonic() + CALL_DEADLINE)) as connection,
                ):
                    if not connection.is_direct:  # A pooler would give the notices to others.
                        return
                    connection.query(f"LISTEN {self._channel}")
                    wake()  # A notice may have been missed meanwhile.
                    relay(connection)
                stopped.wait(_STOP_CHECK_EVERY)

        def relay(connection: PostgresConnection) -> None:
            heard_at = monotonic()
            while not stopped.is_set():
                if connection.was_notified(_STOP_CHECK_EVERY) and not stopped.is_set():
                    heard_at = monotonic()
                    wake()
                elif (
                    monotonic() > heard_at + _PING_EVERY
                ):  # Only a query tells a dead connection from an idle one.
                    connection.query("SELECT 1")
                    heard_at = monotonic()

        threading.Thread(target=keep_listening, name="jobyard-watch", daemon=True).start()
        return stopped.set


class _Throttle:
    """It sends the first notice at once, and one more at the end of each gap that had news."""

    def __init__(self, send: Callable[[], bool]) -> None:
        """`send` is false if every connection was busy."""
        self._send = send
        self._lock = threading.Lock()
        self._next_at = self._gaps_end_at = 0.0
        self._pending_until = 0.0
        """When to give up on the pending notice, and leave the news to the workers' poll."""
        self._timer: threading.Thread | None = None

    def notify(self) -> None:
        with self._lock:
            self._pending_until = monotonic() + 2 * _LONGEST_GAP
        self._send_if_due()
        with self._lock:
            if self._timer or not self._pending_until:
                return
            timer = threading.Thread(target=self._send_later, name="jobyard-notify", daemon=True)
            self._timer = timer
        try:
            timer.start()
        except RuntimeError:  # The interpreter is shutting down.
            self._timer = None

    def _send_later(self) -> None:
        while True:
            time.sleep(max(_SHORTEST_GAP / 4, self._next_at - monotonic()))
            with self._lock:
                if self._pending_until < monotonic():
                    self._timer = None
                    return
            self._send_if_due()

    def _send_if_due(self) -> None:
        with self._lock:
            began = monotonic()
            if began < self._next_at or not self._pending_until:
                return
            pending_until, self._pending_until = self._pending_until, 0.0
            self._next_at = began + _SHORTEST_GAP
        sent = True
        with contextlib.suppress(Lost, JobyardError):
            sent = self._send()
        with self._lock:
            if not sent:
                self._pending_until = max(self._pending_until, pending_until)
            self._add_gap(began, _gap_after(monotonic() - began))

    @property
    def is_quiet(self) -> bool:
        quiet_at = max(self._next_at, self._gaps_end_at + _BURST / 2)
        return not self._pending_until and monotonic() >= quiet_at

    def count_shared(self, began: float) -> None:
        """Count a notice that went with an insert.

        Its own time is unknown, so its gap leaves enough of the burst for one that is timed.
        """
        with self._lock:
            self._add_gap(began, min(_BURST / 4, _GAP_FACTOR * (monotonic() - began)))

    def _add_gap(self, began: float, gap: float) -> None:
        # Idle time, up to `_BURST`, shortens the wait before the next notice.
        gaps_end_at = max(self._gaps_end_at, began - _BURST) + gap
        self._gaps_end_at = min(gaps_end_at, monotonic() + _LONGEST_GAP)
        self._next_at = max(self._gaps_end_at, self._next_at, began + _SHORTEST_GAP)

    def finish(self) -> None:
        if timer := self._timer:
            with contextlib.suppress(RuntimeError):  # Another thread is about to start it.
                timer.join(2 * _LONGEST_GAP)


def _gap_after(took: float) -> float:
    """How long to wait after a notice that took this long.

    A slow notice shows that the server is busy, so the gap also grows with the square of that time.
    """
    return took * (_GAP_FACTOR + took / _QUICK_NOTICE)
