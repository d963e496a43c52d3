"""Running scripts on connections to a namespace's server."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from hiredis import pack_command
from msgspec import msgpack
from redis import exceptions
from redis.connection import Connection

from jobyard.fork import PerProcess
from jobyard.model.errors import ConfigurationError, InvalidJob, JobyardError, StoreUnavailable
from jobyard.model.records import Finding, Retention
from jobyard.stores import migrations
from jobyard.stores.contract import CALL_DEADLINE, Admin
from jobyard.stores.errors import StoreBusy
from jobyard.stores.migrations import ProgressCallback
from jobyard.stores.redis.address import parse_address
from jobyard.stores.redis.diagnosis import check_server, examine, read_info
from jobyard.stores.redis.locator import TIMEOUT, Locator, hang_up
from jobyard.stores.redis.migrator import RedisMigrator
from jobyard.stores.redis.scripts import COMMANDS, SCHEMA_CHANGED, Script
from jobyard.stores.urls import redacted

T = TypeVar("T")

_PERMISSIONS = Script("permissions", tuple[list[str], bool], any_version=True)
_TURNED_AWAY = (exceptions.MovedError, exceptions.ReadOnlyError)
"""The server no longer holds the namespace, and ran nothing."""
_OVER_A_LIMIT = (exceptions.ConnectionError, exceptions.ResponseError)
_LEAST_LIMIT = 2**19
"""Bytes. Redis cannot be set to refuse less than twice as many."""


class ScriptClient(Admin):
    """It keeps one connection for each thread that is in a call."""

    def __init__(self, url: str, namespace: str, retention: Retention) -> None:
        self._address = parse_address(url)
        self.location = redacted(url)
        self.prefix = f"jobyard:{{{namespace}}}:"
        self._retention = (b"%d" % retention.completed, b"%d" % retention.failed)
        # Scripts name the bare prefix as their key. It never exists, so a cluster turns them away
        # while the slot is moving, when each node has only some of the namespace.
        self._keys = (b"1", self.prefix.encode())
        self.locator = Locator(self._address, self.prefix)
        self._idle = PerProcess(list[Connection])
        self.lost_replies = 0
        """How often a script was sent again because its connection broke."""

    def run(self, script: Script[T], *arguments: object) -> T:
        work = partial(self._evaluate, script, msgpack.encode(arguments))
        return self._use(work, repeatable=script.repeatable)

    def run_add(self, script: Script[T], *arguments: object) -> T:
        """A server hangs up on a request that is over its limit, which looks like an outage."""
        request = msgpack.encode(arguments)
        work = partial(self._evaluate, script, request)
        for _ in range(2):
            try:
                return self._use(work)
            except StoreUnavailable as error:
                if len(request) < _LEAST_LIMIT or type(error.__cause__) not in _OVER_A_LIMIT:
                    raise
            self.lost_replies += 1
            self._use(self._prepare)
        raise InvalidJob(
            f"{self.location} takes small requests, but not this one of {len(request):,} bytes. "
            "Raise its limit, such as proto-max-bulk-len, or send less at once"
        )

    def run_claim(
        self, script: Script[T], arguments: object, seqs_in: Callable[[T], list[str]]
    ) -> tuple[T, list[bytes | None]]:
        """The script leaves out long arguments, since Lua hashes every byte that it handles.

        They are read on the same connection: after a failover, a seq may be another job's.
        """

        def claim(connection: Connection) -> tuple[T, list[bytes | None]]:
            reply = self._evaluate(script, msgpack.encode(arguments), connection)
            if not (seqs := seqs_in(reply)):
                return reply, []
            try:
                return reply, _send(connection, ("HMGET", f"{self.prefix}args", *seqs))
            except _TURNED_AWAY as error:  # The script did run, so `_use` must not try again.
                raise exceptions.ConnectionError(error) from error

        return self._use(claim, repeatable=script.repeatable)

    def _use(self, work: Callable[[Connection], T], *, repeatable: bool = True) -> T:
        last_chance = monotonic() + CALL_DEADLINE - TIMEOUT
        try:
            try:
                return self._attempt(work, repeatable)
            except exceptions.RedisError as error:
                cut = repeatable and type(error) is exceptions.ConnectionError
                if not (cut or isinstance(error, _TURNED_AWAY)) or monotonic() > last_chance:
                    raise
                self.lost_replies += cut
            return self._attempt(work, repeatable)
        except (exceptions.RedisError, OSError) as error:
            raise self._explain(error) from error

    def _attempt(self, work: Callable[[Connection], T], repeatable: bool) -> T:
        connection = self._take(must_be_open=not repeatable)
        try:
            answer = work(connection)
        except exceptions.OutOfMemoryError:
            self._idle.get().append(connection)
            raise
        except BaseException:
            hang_up(connection)
            self.close()  # The idle connections are to the same server, and each would time out.
            raise
        self._idle.get().append(connection)
        return answer

    def _take(self, *, must_be_open: bool) -> Connection:
        while connection := self._pop():
            if self.locator.is_current(connection) and (not must_be_open or _is_quiet(connection)):
                return connection
            hang_up(connection)
        connection = self.locator.connect()
        try:
            self._prepare(connection)
        except BaseException:
            hang_up(connection)
            raise
        return connection

    def _pop(self) -> Connection | None:
        try:
            return self._idle.get().pop()
        except IndexError:
            return None

    def _prepare(self, connection: Connection, on_progress: ProgressCallback | None = None) -> bool:
        """Check the user and migrate the schema. Returns whether the user may send wake-ups."""
        migrator = self._migrator(connection)
        if not migrations.version_of(migrator):
            info = read_info(connection)
            if info.get("role") != "slave":  # A replica refuses the next script by itself.
                check_server(info, self.location, self._address.volatile)
        denied, may_publish = self._evaluate(_PERMISSIONS, msgpack.encode([COMMANDS]), connection)
        if denied:
            grants = " ".join(f"+{command.lower()}" for command in sorted(denied))
            raise self._not_allowed("it lacks commands that Jobyard needs", grants)
        migrations.migrate(migrator, 0, on_progress)
        return may_publish

    def _migrator(self, connection: Connection) -> RedisMigrator:
        def run(script: Script[T], *arguments: object) -> T:
            return self._evaluate(script, msgpack.encode(arguments), connection)

        return RedisMigrator(connection, run, self.prefix, self.location)

    @contextlib.contextmanager
    def _unprepared(self) -> Iterator[Connection]:
        try:
            connection = self.locator.connect()
            try:
                yield connection
            finally:
                hang_up(connection)
        except (exceptions.RedisError, OSError) as error:
            raise self._explain(error) from error

    def version(self) -> int:
        with self._unprepared() as connection:
            return migrations.version_of(self._migrator(connection))

    def migrate(self, on_progress: ProgressCallback | None = None) -> int:
        with self._unprepared() as connection:
            self._prepare(connection, on_progress)
        return migrations.SCHEMA_VERSION

    def diagnose(self) -> list[Finding]:
        return self._use(self._diagnose)

    def _diagnose(self, connection: Connection) -> list[Finding]:
        findings = examine(read_info(connection), self._address.volatile)
        if not self._prepare(connection):
            detail = "this user may not publish, so workers find new jobs only by polling"
            fix = f"ACL SETUSER NAME &{self.prefix}* +spublish +ssubscribe +ping"
            findings.append(Finding("wake-ups", detail, fix))
        return findings

    def _evaluate(self, script: Script[T], arguments: bytes, connection: Connection) -> T:
        rest = (*self._keys, arguments, *self._retention)
        try:
            try:
                return script.decode(_send(connection, (b"EVALSHA", script.sha, *rest)))
            except exceptions.NoScriptError:
                return script.decode(_send(connection, (b"EVAL", script.source, *rest)))
        except exceptions.ResponseError as error:
            if SCHEMA_CHANGED not in str(error):
                raise
        self._prepare(connection)
        return script.decode(_send(connection, (b"EVAL", script.source, *rest)))

    def _not_allowed(self, reason: object, commands: str) -> ConfigurationError:
        return ConfigurationError(
            f"{self.location} refuses this user: {reason}. "
            f"Fix: ACL SETUSER NAME ~{self.prefix}* {commands}"
        )

    def _explain(self, error: Exception) -> JobyardError:
        # A script's first command, TIME, comes before it can check the others.
        if isinstance(error, exceptions.NoPermissionError) or "can't run this command" in str(
            error
        ):
            return self._not_allowed(error, "+@scripting +@read +@write +@connection +time")
        if isinstance(error, exceptions.OutOfMemoryError):
            return StoreBusy(
                f"{self.location} is full (out of memory) and takes no new jobs until workers "
                "have drained and pruned some. Raise maxmemory, or shorten keep_completed"
            )
        if isinstance(error, exceptions.AskError):
            return StoreUnavailable(f"{self.location} is moving this namespace between nodes")
        if "user_script" in str(error):
            return JobyardError(f"a script failed on {self.location}: {error}")
        return StoreUnavailable(f"cannot use {self.location}: {error}")

    def close(self) -> None:
        while connection := self._pop():
            hang_up(connection)


def _send(connection: Connection, command: tuple[bytes | str, ...]) -> Any:
    packed = pack_command(command)  # type: ignore[arg-type]
    connection.send_packed_command([packed], check_health=False)  # type: ignore[no-untyped-call]
    return connection.read_response()


def _is_quiet(connection: Connection) -> bool:
    """An idle connection has something to read only if the server has closed it."""
    try:
        return not connection.can_read(0)
    except exceptions.ConnectionError:
        return False
