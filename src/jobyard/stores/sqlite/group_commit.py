"""Threads that enqueue at the same time share a commit, and so one flush of the disk."""

import sqlite3
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from jobyard.events import AutoResetEvent
from jobyard.model.errors import JobyardError
from jobyard.stores.errors import SchemaChanged
from jobyard.stores.rules.database import Collision

Work = Callable[[sqlite3.Connection], Any]

_REFUSALS = (JobyardError, Collision, SchemaChanged, sqlite3.Error)
"""Any other exception may come from a signal's handler, and belongs to the thread it is in."""

_MOST_WRITES = 64
_LONGEST_WAIT = 0.05
"""Seconds after which a thread that was not woken waits for the connection instead."""


class _Write:
    """One thread's work, which the next thread to commit may run."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.is_offered = self.is_done = False
        self.answer: Any = None
        self.event = AutoResetEvent()


class _Refused(Exception):
    """One of the writes has raised, so each must run alone."""


class GroupCommit:
    """The connection's lock keeps this right. Waking only spares threads a wait for that lock."""

    def __init__(self, run: Callable[[Work], Any], on_doubt: Callable[[], None]) -> None:
        """`run` gives work the connection. After `on_doubt`, a committed write may run again."""
        self._run, self._on_doubt = run, on_doubt
        self._waiting: deque[_Write] = deque()
        self._is_busy = False

    def write(self, work: Work, alone: Work) -> Any:
        """Run `work` in a transaction that others share, or else `alone`, which makes its own."""
        own = _Write(work)
        try:
            if self._is_busy:
                own.is_offered = True
                self._waiting.append(own)
                while self._is_busy and not own.is_done and own.event.wait(_LONGEST_WAIT):
                    pass
            return own.answer if own.is_done else self._lead(own, alone)
        finally:
            own.is_offered = False

    def _lead(self, own: _Write, alone: Work) -> Any:
        try:
            self._is_busy = True
            return self._run(partial(self._commit, own, alone))
        finally:
            self._is_busy = False
            for write in list(self._waiting):
                if write.is_offered:
                    write.event.set()
                    break

    def _commit(self, own: _Write, alone: Work, connection: sqlite3.Connection) -> Any:
        if self._waiting and not own.is_done:
            self._commit_together(own, connection)
        own.is_offered = False
        return own.answer if own.is_done else alone(connection)

    def _commit_together(self, own: _Write, connection: sqlite3.Connection) -> None:
        writes = [own]
        try:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                while self._waiting and len(writes) < _MOST_WRITES:
                    if (write := self._waiting.popleft()).is_offered and write is not own:
                        writes.append(write)
                _run_all(writes, connection)
            for write in writes:
                write.is_done = True
        except _Refused:
            pass
        except sqlite3.Error:
            raise
        except BaseException:  # A signal's handler may raise just after the commit.
            self._on_doubt()
            raise
        finally:
            for write in writes:
                write.event.set()


def _run_all(writes: list[_Write], connection: sqlite3.Connection) -> None:
    try:
        for write in writes:
            write.answer = write.work(connection)
    except _REFUSALS:
        raise _Refused from None
