"""Enqueues that wait for a commit, because their store cannot join the transaction."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from jobyard.client.buffered import BufferedJob, PendingId, handle
from jobyard.client.parts import AppParts
from jobyard.log import log
from jobyard.model.errors import InvalidJob, StoreUnavailable
from jobyard.model.records import NewJob
from jobyard.stores.contract import CALL_DEADLINE

T_co = TypeVar("T_co", covariant=True)

_MAX_NAMED = 10


class UncommittedJob(BufferedJob[T_co]):
    """A job that waits for a commit. It then takes the stored id, which `unique` can change."""

    __slots__ = ()

    def __init__(self, app: AppParts, id: str) -> None:
        super().__init__(app, id)
        self._expected_until = 0  # `result` must not wait, since its caller has yet to commit.

    def stored_as(self, id: str) -> None:
        stored = handle(self._app, id)
        self.id, self.created = stored.id, stored.created
        self._expected_until = stored._expected_until if isinstance(stored, BufferedJob) else 0


class PendingWrite:
    """The jobs of one enqueue. It sends them only once, however often it is called."""

    def __init__(
        self, app: AppParts, jobs: Sequence[NewJob], send: Callable[[Sequence[NewJob]], list[str]]
    ) -> None:
        self.roots = [job for job in jobs if job.parent is None]
        self.ids = [PendingId(job.id) for job in self.roots]
        self._handles = [UncommittedJob[Any](app, job.id) for job in self.roots]
        for id, job in zip(self.ids, self._handles, strict=True):
            id.job = job
        self._is_done = False
        self._jobs, self._send = jobs, send

    def __call__(self) -> None:
        if not self._is_done:
            self._is_done = True
            for job, id in zip(self._handles, self._send(self._jobs), strict=True):
                job.stored_as(id)


def is_in_atomic(connection: Any) -> bool:
    """Whether a block is open besides those of a TestCase, which never commit."""
    return len(connection.atomic_blocks) > _test_depth(connection)


def _test_depth(connection: Any) -> int:
    # Django has no public way to tell a TestCase's blocks from others.
    return sum(block._from_testcase for block in connection.atomic_blocks)


def send_at_commit(connection: Any, write: PendingWrite) -> None:
    if not connection.commit_on_exit:
        raise InvalidJob(
            "with autocommit off, Django does not report the commit that this job must wait for; "
            "enqueue after transaction.commit() and outside atomic(), or turn autocommit on"
        )
    if _test_depth(connection):
        _test_writes.append(_TestWrite(connection, write))
        return
    commit = _CommitCallback.take_from(connection)
    connection.on_commit(partial(commit.attempt, write))
    # Django drops the callbacks behind one that raises, so writes go before all the others.
    callbacks = connection.run_on_commit
    index = len(callbacks) - 1
    while index and not _is_write(callbacks[index - 1][1], commit):
        index -= 1
    callbacks.insert(index, callbacks.pop())
    # The callback names no savepoint, so it still runs if this enqueue's savepoint is rolled back.
    callbacks.append((set(), commit, False))


def _is_write(callback: object, commit: _CommitCallback) -> bool:
    return isinstance(callback, partial) and callback.func == commit.attempt


class _CommitCallback:
    """The callback that follows a transaction's last write, and raises if any failed.

    A write cannot raise by itself, since Django drops the callbacks behind one that does.
    """

    def __init__(self) -> None:
        self._errors: list[Exception] = []
        self._failed: list[NewJob] = []
        self._waited = 0.0

    @classmethod
    def take_from(cls, connection: Any) -> _CommitCallback:
        callbacks = connection.run_on_commit
        for index in reversed(range(len(callbacks))):
            if isinstance(commit := callbacks[index][1], cls):
                del callbacks[index]
                return commit
        return cls()

    def attempt(self, write: PendingWrite) -> None:
        began = monotonic()
        try:
            if self._waited > CALL_DEADLINE:  # Each write would wait out a deadline of its own.
                raise StoreUnavailable("the store did not answer the transaction's earlier jobs")
            write()
        except Exception as error:
            if isinstance(error, StoreUnavailable):
                self._waited += monotonic() - began
            self._errors.append(error)
            self._failed += write.roots
            # The error is also logged, since another callback may raise before this one can.
            log.error("%s: %s", _describe(write.roots), error)

    def __call__(self) -> None:
        if self._errors:
            self._errors[0].add_note(_describe(self._failed))
            raise self._errors[0]


def _describe(jobs: Sequence[NewJob]) -> str:
    names = ", ".join(f"{job.template.task} {job.id}" for job in jobs[:_MAX_NAMED])
    more = f" and {len(jobs) - _MAX_NAMED:,} more" if len(jobs) > _MAX_NAMED else ""
    return f"the transaction was committed, but the enqueue failed for {names}{more}"


class _TestWrite:
    """A write under a TestCase, where the exit of the outermost own block counts as the commit."""

    def __init__(self, connection: Any, write: PendingWrite) -> None:
        self.write = write
        self._connection, self._depth = connection, _test_depth(connection)
        self._blocks = self._open_blocks()
        self._has_savepoint = connection.savepoint_ids[self._depth - 1] is not None
        connection.on_commit(write)  # Django drops it at a rollback.

    def _open_blocks(self) -> object:
        # A decorator enters the same block at each call, so only its savepoint tells them apart.
        blocks, savepoints = self._connection.atomic_blocks, self._connection.savepoint_ids
        return blocks[: self._depth + 1], savepoints[: self._depth]

    def is_open(self) -> bool:
        return self._open_blocks() == self._blocks

    def was_rolled_back(self) -> bool:
        if self._connection.needs_rollback and not self._has_savepoint:
            return True
        return not any(entry[1] is self.write for entry in self._connection.run_on_commit)


_test_writes: list[_TestWrite] = []
_test_writes_lock = threading.RLock()


def send_test_writes() -> None:
    """Send a test's writes whose blocks have exited.

    Django has no callback for the exit of an inner block, so readers of the store call this.
    """
    if not _test_writes:
        return
    with _test_writes_lock:
        for one in [one for one in _test_writes if not one.is_open()]:
            _test_writes.remove(one)
            if not one.was_rolled_back():
                one.write()
