"""One libpq connection in pipeline mode: many statements a round trip, and no unbounded wait.

psycopg's own connection, pipeline and pool are not used, because they break the call deadline.
They wait for a result without a time limit, so a frozen server or a dropped network would hold the
caller for good. `statement_timeout` does not help, since it is the server that enforces it.
"""

import contextlib
import os
import re
import select
from collections.abc import Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

import psycopg
from msgspec import json
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_attempts, make_conninfo
from psycopg.pq.abc import PGconn, PGresult

from jobyard.model.errors import ConfigurationError, StoreUnavailable
from jobyard.stores.errors import SchemaChanged, StoreBusy
from jobyard.stores.rules.database import Collision
from jobyard.stores.sql.connection import (
    GRANT_FIX,
    AccessDenied,
    Activity,
    Connection,
    Locked,
    Lost,
)
from jobyard.stores.urls import Url

Command = tuple[str, Sequence[Any]]
"""SQL with `$1` and so on, and the values of those. A list is an array."""

# libpq gives no code for a failure to connect.
_REFUSAL = re.compile(
    r"authentication failed|does not exist|no password supplied|pg_hba\.conf|invalid \w+ value"
)
_IS_WORKING = """SELECT wait_event IS DISTINCT FROM 'SyncRep' FROM pg_stat_activity
    WHERE state = 'active' AND starts_with(query, $1)
    AND COALESCE(wait_event_type, '') NOT IN ('Client', 'Lock')"""
_AWAITING_STANDBY = """SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'
    AND query_start < clock_timestamp() - interval '1 s' LIMIT 1"""
_FAILED = pq.ExecStatus.FATAL_ERROR
_DONE = pq.ExecStatus.COMMAND_OK
_SYNC = pq.ExecStatus.PIPELINE_SYNC


def settings_of(url: Url) -> dict[str, str]:
    given = {
        "user": url.user,
        "password": url.password,
        "host": ",".join(host for host, _ in url.hosts),
        "port": ",".join(port for _, port in url.hosts),
        "dbname": url.path,
    }
    settings = {name: value for name, value in given.items() if value.strip(",")} | url.options
    if "ssl" in settings:  # As asyncpg and JDBC spell it.
        mode = settings.pop("ssl")
        settings["sslmode"] = "require" if mode == "true" else mode
    if "," in settings.get("host", ""):
        settings.setdefault("target_session_attrs", "read-write")
    settings.setdefault("fallback_application_name", "jobyard")
    settings["client_encoding"] = "UTF8"
    try:
        make_conninfo(**settings)
    except psycopg.ProgrammingError as error:
        raise ConfigurationError(f"the PostgreSQL URL has an {str(error).strip()}") from None
    return settings


def _connect(settings: Mapping[str, str], deadline: float) -> PGconn:
    """Connect by a deadline. The timeout of `psycopg.connect` starts again for each address."""
    try:
        attempts = conninfo_attempts(settings)
    except psycopg.Error as error:
        raise Lost(str(error)) from None
    errors = []
    for attempt in attempts:
        share = (deadline - monotonic()) / (1 if attempt is attempts[-1] else 2)
        pg = pq.PGconn.connect_start(make_conninfo("", **attempt).encode())
        try:
            _shake_hands(pg, monotonic() + share)
            return pg
        except Lost as error:
            errors.append(str(error))
            pg.finish()
    message = "; ".join(dict.fromkeys(errors))
    raise (AccessDenied if _REFUSAL.search(message) else Lost)(message)


def _shake_hands(pg: PGconn, deadline: float) -> None:
    step: int = pq.PollingStatus.WRITING
    while step != pq.PollingStatus.OK:
        if step == pq.PollingStatus.FAILED or pg.status == pq.ConnStatus.BAD:
            raise Lost(pg.error_message.decode(errors="replace").strip())
        poll = select.poll()  # libpq may change its socket.
        is_reading = step == pq.PollingStatus.READING
        poll.register(pg.socket, select.POLLIN if is_reading else select.POLLOUT)
        if not poll.poll(max(0, deadline - monotonic()) * 1000):
            raise Lost("the server does not answer")
        step = pg.connect_poll()
    pg.nonblocking = 1


def _encoded(value: Any) -> bytes | None:
    if value is None or type(value) is bytes:
        return value
    if type(value) is not list:
        return str(value).encode()
    if value and type(value[0]) is int:
        return b"{%b}" % json.encode(value)[1:-1]
    escaped = (text.replace("\\", "\\\\").replace('"', '\\"') for text in value)
    return ("{" + ",".join(f'"{text}"' for text in escaped) + "}").encode()


class PostgresConnection(Connection):
    def __init__(self, settings: Mapping[str, str], location: str, deadline: float) -> None:
        self._settings, self._location = settings, location
        self._owner = psycopg.Connection(_connect(settings, deadline))
        self._pg = self._owner.pgconn
        self._loader = Transformer(self._owner)
        self._socket = select.poll()
        self._socket.register(self._pg.socket, select.POLLIN)
        self._tag = f"/* jobyard {os.urandom(6).hex()} */ "
        self._prepared: dict[str, bytes] = {}
        self._serial = 0
        self.is_direct = False
        """Whether the session is its own. Only then does it prepare statements, or listen."""
        self.is_set_up = False
        """Whether the session has the settings that transactions need."""
        try:
            self._pg.enter_pipeline_mode()
            # A pooler greets its clients with a process id that it has made up.
            ((pid,),) = self.query("SELECT pg_backend_pid()", deadline=deadline)
            self.is_direct = pid == self._pg.backend_pid
        except BaseException:
            self.close()
            raise

    def query(self, sql: str, *parameters: Any, deadline: float | None = None) -> list[Any]:
        return self.rows(self.run([(sql, parameters)], deadline)[0])

    def rows(self, result: PGresult) -> list[Any]:
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, result.ntuples, tuple)
        self._loader.set_pgresult(None)
        return rows

    def run(
        self, statements: Sequence[Command], deadline: float | None = None, notice: bytes = b""
    ) -> list[PGresult]:
        """One round trip. Outside a transaction, the statements make one of their own.

        A `notice` follows as another transaction, whose failure is ignored.
        """
        try:
            preparing = self._send(statements, deadline, notice)
            results = self._receive(deadline)
        except psycopg.OperationalError as error:
            raise Lost(str(error)) from None
        if notice:
            self.is_broken = True
            with contextlib.suppress(Lost, psycopg.OperationalError):
                self._receive(deadline)
                self.is_broken = False
        if preparing:
            for index, sql in preparing.items():
                if results[index].status != _DONE:
                    del self._prepared[sql]
        for result in results:
            if result.status == _FAILED:
                raise self._error_of(result)
        if preparing:
            return [result for index, result in enumerate(results) if index not in preparing]
        return results

    def _send(
        self, statements: Sequence[Command], deadline: float | None, notice: bytes
    ) -> dict[int, str]:
        """Returns the statements that it prepares, by where their results will stand."""
        pg = self._pg
        preparing: dict[int, str] = {}
        for index, (sql, parameters) in enumerate(statements):
            values = list(map(_encoded, parameters))
            if not self.is_direct:
                pg.send_query_params((self._tag + sql).encode(), values)
                continue
            if (name := self._prepared.get(sql)) is None:
                self._serial += 1
                name = self._prepared[sql] = b"jobyard_%d" % self._serial
                preparing[index + len(preparing)] = sql
                pg.send_prepare(name, (self._tag + sql).encode())
            pg.send_query_prepared(name, values)
        pg.pipeline_sync()
        if notice:
            pg.send_query_params(notice, None)
            pg.pipeline_sync()
        if pg.flush():
            self._socket.modify(pg.socket, select.POLLIN | select.POLLOUT)
            while pg.flush():
                self.await_server(self._is_ready, deadline)
                pg.consume_input()
            self._socket.modify(pg.socket, select.POLLIN)
        return preparing

    def _receive(self, deadline: float | None) -> list[PGresult]:
        pg = self._pg
        results: list[PGresult] = []
        while True:
            while pg.is_busy():
                self.await_server(self._is_ready, deadline)
                pg.consume_input()
            if (result := pg.get_result()) is None:
                if pg.status != pq.ConnStatus.OK:
                    raise Lost("the server closed the connection")
            elif result.status == _SYNC:
                return results
            else:
                results.append(result)

    def expect_open(self) -> None:
        """An idle connection has something to read only if the server has closed it."""
        if self._is_ready(0):
            raise Lost("the server closed the connection")

    def _is_ready(self, seconds: float) -> object:
        return self._socket.poll(seconds * 1000)

    def _error_of(self, result: PGresult) -> Exception:
        # The primary message only: the detail may quote a whole row.
        code, message = (
            (result.error_field(field) or b"").decode(errors="replace")
            for field in (pq.DiagnosticField.SQLSTATE, pq.DiagnosticField.MESSAGE_PRIMARY)
        )
        # The NULL of `give_slots`, a duplicate, a serialization failure, or a deadlock.
        if code in ("23502", "23505", "40001", "40P01"):
            return Collision(message)
        if code == "55P03":
            return Locked(message)
        if code in ("42P01", "42703"):  # No such table, or no such column.
            return SchemaChanged(message)
        # Cut off, shut down, or no longer the primary.
        if not code or code.startswith(("08", "57P", "25P03", "25006")):
            return Lost(message or "the server closed the connection")
        if code in ("42501", "3F000"):  # No privilege, or no schema to create tables in.
            return ConfigurationError(f"{self._location}: {message}. {GRANT_FIX}")
        is_full = code.startswith(("53", "58"))  # Out of disk or memory, or an I/O error.
        return (StoreBusy if is_full else StoreUnavailable)(f"{self._location}: {message}")

    def activity(self, deadline: float) -> Activity:
        connect = partial(PostgresConnection, self._settings, self._location, deadline)
        with contextlib.suppress(Lost, AccessDenied), contextlib.closing(connect()) as other:
            for (is_working,) in other.query(_IS_WORKING, self._tag, deadline=deadline):
                return Activity.WORKING if is_working else Activity.AWAITING_STANDBY
        return Activity.UNKNOWN

    def others_await_standby(self) -> bool:
        return bool(self.query(_AWAITING_STANDBY))

    def was_notified(self, seconds: float) -> bool:
        """Wait this long at most for a notification, and take all that have come."""
        try:
            if self._pg.notifies() is None:
                if not self._is_ready(seconds):
                    return False
                self._pg.consume_input()
            while self._pg.notifies():
                pass
        except psycopg.OperationalError as error:
            raise Lost(str(error)) from None
        return True

    def roll_back(self) -> None:
        if self._pg.transaction_status != pq.TransactionStatus.IDLE:
            self.run([("ROLLBACK", ())])

    def close(self) -> None:
        self._owner.close()
