"""Wake-ups over NOTIFY, which takes one lock for the whole server as it commits.

So a notice is sent apart from any job's transaction, and stands for all the news before it.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from time import monotonic, sleep

from jobyard.model.errors import JobyardError
from jobyard.stores.contract import CALL_DEADLINE
from jobyard.stores.sql.postgres.connection import PostgresConnection
from jobyard.stores.sql.server.connection import Lost
from jobyard.stores.sql.server.store import Refused

_SHARE = 0.08
"""How much of its time a process may spend on notices. A busy server thus gets fewer."""

# Seconds.
_SHORTEST_GAP = 0.004
_LONGEST_GAP = 0.2
_SAVINGS = 0.2
_LOOK_UP_EVERY = 0.25
_PING_EVERY = 5


class Notifier:
    """Sends the first notice at once, and one more at the end of a gap that had news."""

    def __init__(self, send: Callable[[], object]) -> None:
        self._send = send
        self._start_over()

    def _start_over(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._next_at = self._paid_at = 0.0
        self._owed = self._trailing = False
        self._trailer: threading.Thread | None = None

    def notify(self) -> None:
        if self._pid != os.getpid():
            self._start_over()
        with self._lock:
            if self._trailing or monotonic() < self._next_at:
                self._owed = True
                if not self._trailing:
                    # Refused as the interpreter shuts down. The workers' poll then finds the job.
                    with contextlib.suppress(RuntimeError):
                        trailer = threading.Thread(target=self._trail, name="jobyard-notify")
                        trailer.daemon = True
                        trailer.start()
                        self._trailer, self._trailing = trailer, True
                return
            self._next_at = monotonic() + _SHORTEST_GAP
        self._send_now()

    def _trail(self) -> None:
        while True:
            sleep(max(0, self._next_at - monotonic()))
            with self._lock:
                self._trailing, self._owed = self._owed, False
                if not self._trailing:
                    return
            self._send_now()

    def _send_now(self) -> None:
        began = monotonic()
        with contextlib.suppress(JobyardError):
            self._send()
        now = monotonic()
        paid_at = max(self._paid_at, began - _SAVINGS) + (now - began) / _SHARE
        self._paid_at = min(paid_at, now + _LONGEST_GAP)
        self._next_at = max(self._paid_at, began + _SHORTEST_GAP)

    def finish(self) -> None:
        """Wait for a notice that is still owed, which would otherwise connect anew."""
        if self._trailer and self._pid == os.getpid():
            self._trailer.join(2 * _LONGEST_GAP)


def listen(
    connect: Callable[[float], PostgresConnection], channel: str, wake: Callable[[], None]
) -> Callable[[], None]:
    stopped = threading.Event()

    def keep_listening() -> None:
        while not stopped.is_set():
            with (
                contextlib.suppress(Lost, Refused, JobyardError),
                contextlib.closing(connect(monotonic() + CALL_DEADLINE)) as connection,
            ):
                if not connection.is_direct:  # A pooler would hand the notices to other clients.
                    return
                connection.query(f'LISTEN "{channel}"')
                wake()  # For what was missed meanwhile.
                relay(connection)
            stopped.wait(_LOOK_UP_EVERY)

    def relay(connection: PostgresConnection) -> None:
        heard_at = monotonic()
        while not stopped.is_set():
            if connection.was_notified(_LOOK_UP_EVERY) and not stopped.is_set():
                heard_at = monotonic()
                wake()
            elif monotonic() > heard_at + _PING_EVERY:  # A dead link is as quiet as an idle one.
                connection.query("SELECT 1")
                heard_at = monotonic()

    threading.Thread(target=keep_listening, name="jobyard-watch", daemon=True).start()
    return stopped.set
