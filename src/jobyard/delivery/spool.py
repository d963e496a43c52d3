"""The local SQLite file that holds jobs while neither the store nor the broker takes them.

A row of `jobyard_spool` is one tree of planned jobs, `seq` is their order, and a row is deleted
only after it was sent. A row with a `refusal` is set aside: it is kept, but holds up no other.

The column `namespace` holds a row's destination: the namespace, a space, and the location of the
store, or of the broker if there is no store. A row of version 1 has the namespace alone, and any
sender of that namespace takes it.

`jobyard_spool_behind_broker` names the destinations whose waiting rows come after jobs that went
through the broker. It is in the file because the next sender may be another process.
"""

import contextlib
import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec import json

from jobyard.delivery.spool_schema import check_version, migrate_spool, prepare
from jobyard.delivery.trees import first_batch, send_in_halves
from jobyard.fork import PerProcess
from jobyard.model.errors import ConfigurationError, InvalidJob, JobyardError, StoreUnavailable
from jobyard.model.records import Finding, Tree
from jobyard.stores.sqlite.connection import SharedConnection
from jobyard.stores.urls import redacted

# In these statements, ?1 is the namespace alone, as in version 1, and ?2 is the whole destination.
_ANY_WAITING = "SELECT 1 FROM jobyard_spool WHERE namespace IN (?1, ?2) AND refusal IS NULL LIMIT 1"
_COUNT_OTHERS = """SELECT namespace, count(*) FROM jobyard_spool
    WHERE namespace NOT IN (?1, ?2) GROUP BY 1"""
_COUNT = "SELECT count(*) FROM jobyard_spool WHERE namespace IN (?1, ?2)"
_OLDEST = """SELECT seq, tree FROM jobyard_spool WHERE namespace IN (?1, ?2) AND refusal IS NULL
    ORDER BY namespace, seq"""
_RESTORE_REFUSED = """UPDATE jobyard_spool SET refusal = NULL
    WHERE namespace IN (?1, ?2) AND refusal IS NOT NULL"""
_IS_BEHIND_BROKER = "SELECT 1 FROM jobyard_spool_behind_broker WHERE namespace IN (?1, ?2)"
_MARK_BEHIND_BROKER = "INSERT OR IGNORE INTO jobyard_spool_behind_broker VALUES (?2)"
_UNMARK_IF_EMPTY = f"""DELETE FROM jobyard_spool_behind_broker
    WHERE namespace IN (?1, ?2) AND NOT EXISTS ({_ANY_WAITING})"""

OTHER_STORE_FIX = (
    "jobyard spool flush --store URL sends them there. If that store now has this URL, "
    "jobyard spool flush --app APP --from OLD_URL"
)

_decode = json.Decoder(Tree).decode

# A file lock belongs to a whole process, so its threads also share one lock for each path.
_thread_locks = PerProcess(dict[str, threading.Lock])


class OtherDestination(NamedTuple):
    """The spooled jobs that are meant for one other store or namespace."""

    namespace: str
    location: str
    jobs: int

    def __str__(self) -> str:
        where = f" of {self.location}" if self.location else ""
        return f"{self.jobs:,} jobs wait for the namespace {self.namespace}{where}"


class Spool:
    """One destination's jobs in a file that any number of processes share."""

    def __init__(self, path: str, namespace: str, location: str) -> None:
        self.path = os.path.realpath(path)
        self._name = f"the spool {self.path}"
        self._namespace = namespace
        self._destination = f"{namespace} {location}"
        self._own = (namespace, self._destination)
        self._file = SharedConnection(self.path, self._name, partial(prepare, location=self._name))

    def has_jobs(self) -> bool:
        return bool(self._query(_ANY_WAITING))

    def count(self) -> int:
        return int(self._query(_COUNT)[0][0])

    def others(self) -> list[OtherDestination]:
        found = ((to.partition(" "), count) for to, count in self._query(_COUNT_OTHERS))
        return [OtherDestination(name, location, count) for (name, _, location), count in found]

    def for_other_stores(self) -> list[OtherDestination]:
        """This namespace's jobs for other stores. If the store has moved, nothing sends them."""
        return [one for one in self.others() if one.namespace == self._namespace]

    def diagnose(self) -> list[Finding]:
        # A query would create the file, perhaps with an owner that locks the producers out.
        is_unused = not os.path.exists(self.path) and os.path.isdir(os.path.dirname(self.path))
        try:
            count, others = (0, []) if is_unused else (self.count(), self.for_other_stores())
        except JobyardError as error:
            fix = "give the spool a file of its own, in a folder that can be written to"
            return [Finding("spool", str(error), fix)]
        fix = "jobyard spool flush --app APP"
        own = Finding("spool", f"{count:,} jobs wait in {self.path}", fix if count else None)
        return [own, *(Finding("spool", str(one), OTHER_STORE_FIX) for one in others)]

    def append(self, trees: Sequence[Tree], behind_broker: bool = False) -> None:
        sql = "INSERT INTO jobyard_spool (namespace, tree) VALUES (?, ?)"
        rows = [(self._destination, json.encode(tree)) for tree in trees]
        self._write({sql: rows, _MARK_BEHIND_BROKER: [self._own] if behind_broker else []})

    def is_behind_broker(self) -> bool:
        return bool(self._query(_IS_BEHIND_BROKER))

    def mark_behind_broker(self) -> None:
        """The mark stays until no job is waiting."""
        self._write({_MARK_BEHIND_BROKER: [self._own]})

    def send_oldest(self, send: Callable[[Tree], object]) -> tuple[int, list[str]]:
        """Send one batch. Returns how many jobs were sent, and why any were set aside."""
        trees = {seq: _decode(text) for seq, text in self._file.run(self._oldest)}
        if not trees:
            return 0, []
        refused = send_in_halves(
            list(trees), lambda seqs: send([job for seq in seqs for job in trees[seq]]), InvalidJob
        )
        # Rows are deleted one by one, since `restore_refused` may put an older row in their range.
        sent = [(seq,) for seq in trees.keys() - {seq for seq, _ in refused}]
        reasons = [(str(error), seq) for seq, error in refused]
        self._write(
            {
                "UPDATE jobyard_spool SET refusal = ? WHERE seq = ?": reasons,
                "DELETE FROM jobyard_spool WHERE seq = ?": sent,
                _UNMARK_IF_EMPTY: [self._own],
            }
        )
        return len(sent), [f"job {trees[seq][0].id}: {error}" for seq, error in refused]

    def restore_refused(self) -> None:
        """Let the jobs that were set aside be sent again."""
        self._write({_RESTORE_REFUSED: [self._own]})

    def take_over(self, url: str) -> None:
        """Redirect the namespace's jobs that were meant for that URL to this destination."""
        location = redacted(url)
        if location not in (one.location for one in self.for_other_stores()):
            raise ConfigurationError(f"the spool holds no jobs that were meant for {location}")
        sql = "UPDATE jobyard_spool SET namespace = ? WHERE namespace = ?"
        self._write({sql: [(self._destination, f"{self._namespace} {location}")]})

    @contextlib.contextmanager
    def sender_lock(self, deadline: float) -> Iterator[bool]:
        """Gives whether it got the lock by the deadline. A process that dies releases the lock."""
        lock = _thread_locks.get().setdefault(self.path, threading.Lock())
        with contextlib.ExitStack() as stack:
            # It polls, since blocking on a lock from before gevent's patch stops its holder too.
            if is_locked := _poll(partial(lock.acquire, blocking=False), deadline):
                stack.callback(lock.release)
                try:
                    file = stack.enter_context(open(f"{self.path}-lock", "ab"))
                except OSError as error:
                    raise StoreUnavailable(f"{self._name}: {error.strerror}") from error
                is_locked = _poll(partial(_try_lock, file.fileno()), deadline)
            yield is_locked

    def close(self) -> None:
        self._file.close()

    def _oldest(self, connection: sqlite3.Connection) -> list[tuple[int, bytes]]:
        check_version(connection, self._name)  # What cannot be deleted must not be sent.
        with contextlib.closing(connection.execute(_OLDEST, self._own)) as rows:
            return first_batch(rows, lambda row: (1, len(row[1])))

    def _query(self, sql: str) -> list[Any]:
        return self._file.run(lambda connection: connection.execute(sql, self._own).fetchall())

    def _write(self, statements: Mapping[str, Sequence[Sequence[object]]]) -> None:
        """Run each statement once for each of its rows, all in one transaction."""

        def transact(connection: sqlite3.Connection) -> None:
            migrate_spool(connection, self._name)
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                for sql, rows in statements.items():
                    connection.executemany(sql, rows)

        self._file.run(transact)


def _poll(try_lock: Callable[[], bool], deadline: float) -> bool:
    while not (is_locked := try_lock()) and time.monotonic() < deadline:
        time.sleep(0.002)
    return is_locked


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, no fork inherits it.
    except (BlockingIOError, PermissionError):
        return False
    return True
