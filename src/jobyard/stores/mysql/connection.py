"""One PyMySQL connection: many statements a round trip, and no unbounded wait."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

import pymysql
from pymysql.constants import CLIENT, FIELD_TYPE

from jobyard.model.errors import ConfigurationError, StoreUnavailable
from jobyard.stores.contract import CALL_DEADLINE
from jobyard.stores.errors import SchemaChanged, StoreBusy
from jobyard.stores.mysql.literals import in_pieces
from jobyard.stores.mysql.sockets import connect_watched
from jobyard.stores.rules.database import Collision
from jobyard.stores.sql.connection import (
    FROZEN_AFTER,
    GRANT_FIX,
    AccessDenied,
    Activity,
    Connection,
    Locked,
    Lost,
)

# MariaDB would turn a long IN list into a join, which may lock rows outside it. A multi-range read
# would give rows out of their index's order. Both servers would end a recursion after 1,000 queues.
_SET_UP = f"""SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', time_zone = '+00:00',
        autocommit = 1, sql_safe_updates = 0, sql_select_limit = DEFAULT,
        completion_type = 'NO_CHAIN', innodb_lock_wait_timeout = 1, lock_wait_timeout = 1,
        net_write_timeout = {FROZEN_AFTER}, net_read_timeout = {FROZEN_AFTER},
        optimizer_switch = 'mrr=off'
        /*M! , in_predicate_conversion_threshold = 0, max_recursive_iterations = 4294967295 */
        /*!80003 , cte_max_recursion_depth = 4294967295 */;
    SELECT @@max_allowed_packet - 1024"""
_STATE = """SELECT COALESCE(state, '') FROM information_schema.processlist
    WHERE id = {} AND info IS NOT NULL"""
# A commit is never long work. It may be queued behind one that waits for a replica.
_IS_WAITING = re.compile("to client|to net|Waiting for .* lock|commit|semi-sync", re.I)
_AWAITING_REPLICA = """SELECT 1 FROM information_schema.processlist
    WHERE state LIKE '%semi-sync ACK%' AND time > 1 LIMIT 1"""

# MySQL has no timeout for idle transactions, so the one for idle sessions stands in.
BEGIN = f"SET wait_timeout = {FROZEN_AFTER}; BEGIN"
COMMIT = "COMMIT; SET wait_timeout = DEFAULT"
_ROLLBACK = "ROLLBACK; SET wait_timeout = DEFAULT"

_COLLISIONS = (1020, 1062, 1213, 1412)  # Changed row, duplicate, deadlock, changed table.
_NULL_REFUSED = 1048  # The statement `give_slots` sets a NULL state if it meets a changed row.
_LOCK_WAITS = (1205, 1467, 3572)  # For a row, the next auto-increment value, or under NOWAIT.
_FULL = (3, 1021, 1026, 1030, 1037, 1041, 1114, 1180)  # Out of disk or memory, or an I/O error.
_MISSING = (1054, 1146, 1176)  # No such column, table or index.
_COMMAND_DENIED = 1142
_REFUSALS = (1044, 1045, 1049, 1130, 1142, 1143, 1698, 3159)
# Shutting down, killed, timed out, or no longer the primary. From 2000 on, the client's own.
_LOSSES = (1047, 1053, 1152, 1158, 1159, 1160, 1161, 1290, 1792, 1836, 1927, 4031)

_NUMBERS = (FIELD_TYPE.TINY, FIELD_TYPE.LONG, FIELD_TYPE.LONGLONG, FIELD_TYPE.NEWDECIMAL)
_TEXTS = (
    *(FIELD_TYPE.STRING, FIELD_TYPE.VAR_STRING, FIELD_TYPE.VARCHAR, FIELD_TYPE.BLOB),
    *(FIELD_TYPE.TINY_BLOB, FIELD_TYPE.MEDIUM_BLOB, FIELD_TYPE.LONG_BLOB),
)
_DECODERS: dict[Any, Any] = dict.fromkeys(_NUMBERS, int) | dict.fromkeys(_TEXTS, bytes.decode)


class Answer(NamedTuple):
    """What one statement gave."""

    rows: list[Any]
    matched: int


class MysqlConnection(Connection):
    _db: Any

    def __init__(self, settings: Mapping[str, Any], location: str, deadline: float) -> None:
        self._settings, self._location = settings, location
        self._deadline: float | None = deadline
        self.largest_packet = 2**20
        timeout = max(0.1, deadline - monotonic())
        try:
            self._db = pymysql.Connection(
                **settings,
                charset="utf8mb4",
                use_unicode=False,
                conv=_DECODERS,
                autocommit=None,
                client_flag=CLIENT.MULTI_STATEMENTS | CLIENT.FOUND_ROWS,
                connect_timeout=timeout,
                read_timeout=timeout,
                write_timeout=CALL_DEADLINE,
                defer_connect=True,
            )
            connect_watched(self._db, self._await)
        except OSError as error:
            raise Lost(f"cannot connect: {error}") from None
        except pymysql.Error as error:
            code, message = _parts(error)
            distrusted = "CERTIFICATE_VERIFY_FAILED" in message or code == 2026
            raise (AccessDenied if code in _REFUSALS or distrusted else Lost)(message) from None
        try:
            self.largest_packet = self.query(_SET_UP, deadline)[0][0]
        except BaseException:
            self.close()
            raise

    def _await(self, is_ready: Callable[[float], object]) -> None:
        self.await_server(is_ready, self._deadline)

    def query(self, sql: str, deadline: float | None = None) -> list[Any]:
        return self.run([sql], deadline)[-1].rows

    def run(self, statements: Sequence[str], deadline: float | None = None) -> list[Answer]:
        """Send the statements in as few packets as they fit, and return all their answers."""
        self._deadline = deadline
        answers: list[Answer] = []
        packet: list[str] = []
        size = 0
        for statement in statements:
            if packet and size + len(statement) > self.largest_packet:
                answers += self._exchange(packet)
                packet, size = [], 0
            packet.append(statement)
            size += len(statement) + 1
        return answers + self._exchange(packet)

    def _exchange_in_pieces(self, statement: str) -> list[Answer]:
        steps, clearing = in_pieces(statement, self.largest_packet, self._location)
        answers = [self._exchange([step]) for step in steps]
        self._exchange([clearing])
        return answers[-1]

    def _exchange(self, packet: list[str]) -> list[Answer]:
        # A statement that is longer than a packet is sent alone.
        if len(packet[0]) > self.largest_packet:
            return self._exchange_in_pieces(packet[0])
        try:
            cursor = self._db.cursor()
            cursor.execute(";".join(packet))
            answers = []
            while True:
                answers.append(Answer(list(cursor.fetchall()), cursor.rowcount))
                if not cursor.nextset():
                    return answers
        except pymysql.Error as error:
            raise self._error_of(*_parts(error)) from None

    def _error_of(self, code: int, message: str) -> Exception:
        if code in _COLLISIONS or (code == _NULL_REFUSED and "'state'" in message):
            return Collision(message)
        if code in _LOCK_WAITS:
            return Locked(message)
        if code in _MISSING:
            return SchemaChanged(message)
        if code in _LOSSES or not code or 2000 <= code < 3000 or not self._db.open:
            return Lost(message)
        if code == _COMMAND_DENIED:
            return ConfigurationError(f"{self._location}: {message}. {GRANT_FIX}")
        if code in _REFUSALS:
            return ConfigurationError(f"{self._location}: {message}")
        return (StoreBusy if code in _FULL else StoreUnavailable)(f"{self._location}: {message}")

    def activity(self, deadline: float) -> Activity:
        with (
            contextlib.suppress(Lost, AccessDenied),
            contextlib.closing(MysqlConnection(self._settings, self._location, deadline)) as other,
        ):
            for (state,) in other.query(_STATE.format(self._db.thread_id()), deadline):
                if not _IS_WAITING.search(state):
                    return Activity.WORKING
            if other.query(_AWAITING_REPLICA, deadline):
                return Activity.AWAITING_STANDBY
        return Activity.UNKNOWN

    def others_await_standby(self) -> bool:
        return bool(self.query(_AWAITING_REPLICA))

    def roll_back(self) -> None:
        self.run([_ROLLBACK])

    def close(self) -> None:
        with contextlib.suppress(pymysql.Error):
            self._db.close()


def _parts(error: pymysql.Error) -> tuple[int, str]:
    code, message = error.args if len(error.args) == 2 else (0, str(error))
    return code, message or "the connection is closed"
