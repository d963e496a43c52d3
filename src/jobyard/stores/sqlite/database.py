"""Transactions, the schema and wake-ups on one SQLite file."""

import contextlib
import math
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from jobyard.fork import PerProcess
from jobyard.model.errors import ConfigurationError, StoreUnavailable
from jobyard.model.fields import JobTemplate
from jobyard.model.records import Finding, NewJob
from jobyard.stores import migrations
from jobyard.stores.errors import SchemaChanged
from jobyard.stores.migrations import (
    SCHEMA_VERSION,
    ProgressCallback,
    expect_current,
)
from jobyard.stores.rules.database import Collision, Database
from jobyard.stores.sql.statements import Statements
from jobyard.stores.sql.transaction import short_insert
from jobyard.stores.sqlite.connection import MEMORY, SharedConnection, make_durable, try_write_lock
from jobyard.stores.sqlite.group_commit import GroupCommit
from jobyard.stores.sqlite.notifier import SqliteNotifier
from jobyard.stores.sqlite.transaction import DIALECT, SqliteTransaction, translated
from jobyard.stores.urls import scheme_of

T = TypeVar("T")

_OLDEST_SQLITE = (3, 35)
_LARGE_COMMIT = 200
_CHECK_LOG_EVERY = 0.05
_LONG_LOG = 16 * 2**20


class SqliteDatabase(Database[SqliteTransaction]):
    def __init__(self, url: str, namespace: str) -> None:
        self.path = _path_of(url)
        self.is_private = self.path == MEMORY
        self.location = "memory://" if self.is_private else f"sqlite:///{self.path}"
        self.namespace = namespace
        self.statements = Statements(DIALECT, namespace)
        self.time_skipped = 0
        """It moves the clock on, for `app.testing()`."""
        shared = partial(SharedConnection, self.path, self.location)
        self._writer = shared(self._prepare)
        self._reader = self._writer if self.is_private else shared(self._prepare)
        # Preparing a connection would switch the file to a write-ahead log, and create tables.
        self._unprepared = self._writer if self.is_private else shared(lambda connection: None)
        self._group_commit = PerProcess(lambda: GroupCommit(self._write, self._note_doubt))
        self._log_path = f"{os.path.realpath(self.path)}-wal"
        self._check_log_at = 0.0
        self.notifier = SqliteNotifier(None if self.is_private else self._log_path, self._reader)

    def clock(self) -> int:
        """A file has no clock but its machine's."""
        return time.clock_gettime_ns(time.CLOCK_REALTIME) // 1000 + self.time_skipped

    def _transaction(self, connection: sqlite3.Connection) -> SqliteTransaction:
        return SqliteTransaction(connection, self.statements, self.location, self.clock())

    def _run(self, shared: SharedConnection, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return shared.run(work)
        except SchemaChanged:
            shared.run(self._prepare)
        try:
            return shared.run(work)
        except SchemaChanged as error:
            reason = f"its tables are not as Jobyard made them: {error}"
            raise StoreUnavailable(f"{self.location}: {reason}") from None

    def read(self, work: Callable[[SqliteTransaction], T]) -> T:
        return self._run(self._reader, lambda connection: work(self._transaction(connection)))

    def _write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def observed(connection: sqlite3.Connection) -> T:
            before = connection.total_changes
            answer = work(connection)
            if changed := connection.total_changes - before:
                self.notifier.notify()
                self._manage_log(connection, changed)
            return answer

        return self._run(self._writer, observed)

    def _apply(self, work: Callable[[SqliteTransaction], T], connection: sqlite3.Connection) -> T:
        transaction = self._transaction(connection)
        expect_current(transaction.value("version"))
        return work(transaction)

    def _transact(
        self, work: Callable[[SqliteTransaction], T], connection: sqlite3.Connection
    ) -> T:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            return self._apply(work, connection)

    def _note_doubt(self) -> None:
        self.lost_replies += 1

    def write(self, work: Callable[[SqliteTransaction], T], *, repeatable: bool = True) -> T:
        return self._write(partial(self._transact, work))

    def write_shared(self, work: Callable[[SqliteTransaction], T]) -> T:
        ways = partial(self._apply, work), partial(self._transact, work)
        answer: T = self._group_commit.get().write(*ways)
        return answer

    def add_ready(
        self, jobs: Sequence[NewJob], templates: set[JobTemplate], args_by_id: dict[str, str]
    ) -> bool:
        name, values = short_insert(jobs, templates, args_by_id)
        sql = self.statements.get(name).numbered

        def insert(connection: sqlite3.Connection) -> int:
            try:
                return connection.execute(sql, (self.clock(), *values)).rowcount
            except sqlite3.DatabaseError as error:
                raise translated(error) from None

        try:
            return bool(self._group_commit.get().write(insert, insert))
        except Collision:
            return False

    def _manage_log(self, connection: sqlite3.Connection, changed: int) -> None:
        """Choose when the write-ahead log is copied into the file, after a commit."""
        if changed > _LARGE_COMMIT:
            # Such commits rewrite the same index pages, so fewer checkpoints copy less. Small ones
            # prefer the default: a short log is soon reused, and flushes faster.
            connection.execute("PRAGMA wal_autocheckpoint = 6000").fetchall()
        # Linux stamps a file anew after each look at it, which slows the next flush.
        if time.monotonic() < self._check_log_at:
            return
        self._check_log_at = time.monotonic() + _CHECK_LOG_EVERY
        # Overlapping readers keep the log from ever starting over, unless a writer waits for them.
        with contextlib.suppress(OSError, sqlite3.OperationalError):
            if not self.is_private and os.path.getsize(self._log_path) > _LONG_LOG:
                connection.execute("PRAGMA busy_timeout = 100")
                try:
                    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                finally:
                    connection.execute("PRAGMA busy_timeout = 0")

    def _prepare(
        self,
        connection: sqlite3.Connection,
        wait: float = 0,
        on_progress: ProgressCallback | None = None,
    ) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise ConfigurationError(f"SQLite 3.35 is needed, and this is {sqlite3.sqlite_version}")
        # A commit rewrites whole pages, so small ones are quick. Only a new file takes this.
        connection.execute("PRAGMA page_size = 2048")
        make_durable(connection)
        connection.execute("PRAGMA cache_size = -8192")
        migrations.migrate(self._transaction(connection), wait, on_progress)
        # A migration sorts every job, so this comes after it.
        connection.execute("PRAGMA temp_store = MEMORY")

    def is_locked(self) -> bool:
        """Whether anyone holds the write lock of the file that is now at the path."""

        def probe(connection: sqlite3.Connection) -> bool:
            with try_write_lock(connection) as is_free:
                return not is_free

        return self._unprepared.run(probe)

    def version(self) -> int:
        if not (self.is_private or os.path.exists(self.path)):
            return 0
        with contextlib.closing(self._unprepared) as shared:
            return shared.run(lambda one: migrations.version_of(self._transaction(one)))

    def migrate(self, on_progress: ProgressCallback | None = None) -> int:
        with contextlib.closing(self._unprepared) as shared:
            shared.run(partial(self._prepare, wait=math.inf, on_progress=on_progress))
        return SCHEMA_VERSION

    def diagnose(self) -> list[Finding]:
        findings = [Finding("server", f"SQLite {sqlite3.sqlite_version}")]
        if self.is_private:
            fix = "use sqlite:///jobyard.db or a server"
            return [*findings, Finding("durability", "jobs go when this process ends", fix)]
        if (mode := self.read(lambda sql: sql.value("PRAGMA journal_mode"))) == "wal":
            findings.append(Finding("durability", "write-ahead log, flushed at every commit"))
        else:
            fix = "keep the file on a local disk, where SQLite can use a write-ahead log"
            findings.append(Finding("durability", f"the journal mode is {mode}", fix))
        if mode == "wal" and (size := os.path.getsize(self._log_path)) > 4 * _LONG_LOG:
            fix = "find the program that keeps a read transaction open on the file, and end it"
            findings.append(Finding("old transactions", f"the log has grown to {size:,} B", fix))
        return findings

    def close(self) -> None:
        for shared in (self._unprepared, self._reader, self._writer):
            shared.close()


def _path_of(url: str) -> str:
    rest = url.partition("://")[2]
    if scheme_of(url) == "memory" or rest in ("", f"/{MEMORY}"):
        return MEMORY
    path = rest.partition("?")[0]
    if not path.startswith("/") or path == "/":
        raise ConfigurationError(
            "an SQLite URL is sqlite:///relative.db or sqlite:////absolute/path.db"
        )
    return os.path.abspath(os.path.expanduser(path[1:]))
