"""Running transactions on an SQL server: what is tried again, and what the caller is told."""

import math
import random
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from hashlib import blake2b
from itertools import groupby, takewhile
from time import monotonic
from typing import Any, Generic, TypeVar

from jobyard.fork import PerProcess
from jobyard.model.errors import ConfigurationError, StoreUnavailable
from jobyard.model.fields import StoredJob
from jobyard.model.times import micros
from jobyard.stores import migrations
from jobyard.stores.contract import CALL_DEADLINE
from jobyard.stores.entries import GroupEntries
from jobyard.stores.errors import SchemaChanged, StoreBusy
from jobyard.stores.migrations import Migrator, ProgressCallback
from jobyard.stores.rules.database import (
    Collision,
    Database,
    Group,
    GroupHead,
    Groups,
    KeyInDoubt,
    Line,
    QueueUse,
)
from jobyard.stores.sql.connection import CONNECT_TIME, AccessDenied, Locked, Lost, StandbyAway
from jobyard.stores.sql.pool import C, ConnectionPool
from jobyard.stores.sql.transaction import Call, SqlTransaction
from jobyard.stores.urls import redacted

T = TypeVar("T")

# Seconds.
_LONGEST_LOCK_WAIT = 1.1
_FOLLOW_UP_TIMEOUT = 1
_LOCKS_KEPT_FOR = 60


class ServerTransaction(SqlTransaction):
    """It runs beside callers' transactions, which may hold a unique key as long as they like."""

    has_met_doubt = False
    """An earlier try waited for a key. To learn which, this one inserts follow-ups one by one."""
    _now: int | None = None

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Send the statements that `execute` has held back."""

    @abstractmethod
    def _insert(self, rows: Sequence[StoredJob], keys: list[str]) -> None:
        """The rows hold these unique keys, for which it must not wait long."""

    @abstractmethod
    def _wait_for_locks(self, names: list[str], expires_at: int) -> None:
        """Lock these entries of the kind `lock` in order, creating any that is missing."""

    def lock(self, scopes: Collection[str]) -> None:
        self._wait_for_locks(sorted(_by_lock_name(scopes)), _lock_expiry())

    def _try_locks(
        self, scopes: Sequence[str], calls: Sequence[Call]
    ) -> tuple[set[str], list[list[Any]]]:
        # The calls are statements of their own, so they see all that the last holder committed.
        names = sorted(by_name := _by_lock_name(scopes))
        if not self.has_met_lock:  # It waits for a transaction that is creating the same row.
            self.execute("create_locks", names=names, expires_at=_lock_expiry())
        locked, *answers = self.query_all([("try_locks", {"names": names}), *calls])
        for (name,) in locked:
            del by_name[name]
        return set(by_name.values()), answers

    def lock_queues(self, queues: Sequence[str]) -> dict[str, QueueUse]:
        uses, [[(now, _)]] = self._lock_queues(queues, ("clock", {}))
        self._now = int(now)
        return uses

    def lock_group_entries(self, groups: Groups) -> tuple[set[Group], GroupEntries]:
        busy, entries, [[(now, _)]] = self._lock_group_entries(groups, ("clock", {}))
        self._now = int(now)
        return busy, entries

    def lock_groups(self, groups: Groups) -> dict[str, list[GroupHead]]:
        """A head that may change before it gets its slot is locked, and must be as it was read."""
        heads = super().lock_groups(groups)
        unsure = {
            head.seq: (queue, head.group, head.state, head.due_at, head.group_limit)
            for queue in heads
            for head in heads[queue]
            if head.has_key or self.has_met_lock
        }
        for row in self.lock_by_seq(list(unsure), wait=False) if unsure else ():
            if unsure[row.seq] == (row.queue, row.group, row.state, row.due_at, row.group_limit):
                del unsure[row.seq]
        if not unsure:
            return heads
        self.note_unfilled([place[:2] for place in unsure.values()])
        return {queue: [one for one in heads[queue] if one.seq not in unsure] for queue in heads}

    def lock_lines(self, limits: Mapping[Group, int], token: str) -> dict[Group, Line]:
        """Jobs that may be replaced are locked and read again. A line ends at one that is not."""
        lines = {} if self.has_met_lock else super().lock_lines(limits, token)
        keyed = [one.job.seq for line in lines.values() for one in line.waiting if one.has_key]
        if keyed:
            locked = {row.seq for row in self.lock_by_seq(keyed, wait=False)}
            lines = super().lock_lines(limits, token)
            for _, _, waiting in lines.values():
                waiting[:] = takewhile(
                    lambda one: not one.has_key or one.job.seq in locked, waiting
                )
        return lines

    def give_slots(self, seqs: Sequence[int], state: str) -> None:
        super().give_slots(seqs, state)
        self.execute("expect_jobs", seqs=seqs, count=len(seqs))

    def insert(self, rows: Sequence[StoredJob]) -> None:
        for row in rows if self.waived_keys else ():
            if row.cause and row.unique in self.waived_keys:
                row.unique = None
        runs: Iterable[list[StoredJob]] = [list(rows)]
        if self.has_met_doubt:
            runs = (list(run) for _, run in groupby(rows, lambda row: row.cause and row.unique))
        for run in runs:
            if keyed := [row for row in run if row.unique is not None]:
                self.flush()
                try:
                    self._insert(run, [row.unique or "" for row in keyed])
                    self.flush()
                except Locked:
                    raise KeyInDoubt(keyed[0].cause and keyed[0].unique) from None
            else:
                self._insert(run, [])


def _by_lock_name(scopes: Iterable[str]) -> dict[str, str]:
    """A scope may be longer than an entry's name can be."""
    return {blake2b(scope.encode(), digest_size=10).hexdigest(): scope for scope in scopes}


def _lock_expiry() -> int:
    """This machine's clock will do, since a lock's row may be deleted whenever it is free."""
    return micros(time.time() + _LOCKS_KEPT_FOR)


class ServerDatabase(Database[ServerTransaction], Generic[C]):
    def __init__(self, url: str, namespace: str) -> None:
        self.location, self.namespace = redacted(url), namespace
        self._pool = PerProcess(lambda: ConnectionPool(self.connect))
        self._has_connected = self._is_current = self._lacks_standby = False

    @abstractmethod
    def connect(self, deadline: float) -> C:
        """Raises `Lost` or `AccessDenied`."""

    @abstractmethod
    def _transaction(self, connection: C, deadline: float) -> ServerTransaction: ...

    @abstractmethod
    def _migrator(self, connection: C) -> Migrator:
        """Raises `ConfigurationError` if the server cannot be a store."""

    def read(self, work: Callable[[ServerTransaction], T]) -> T:
        return self._run(lambda *given: work(self._transaction(*given)), writes=False)

    def write(self, work: Callable[[ServerTransaction], T], *, repeatable: bool = True) -> T:
        doubted_since: dict[str, float] = {}
        waived: set[str] = set()
        has_met_lock = False

        def transact(connection: C, deadline: float) -> T:
            nonlocal has_met_lock
            transaction = self._transaction(connection, deadline)
            transaction.waived_keys, transaction.has_met_doubt = waived, bool(doubted_since)
            transaction.has_met_lock = has_met_lock
            transaction.begin()
            try:
                answer = work(transaction)
                transaction.commit()
            except Locked:
                has_met_lock = True
                raise
            except KeyInDoubt as doubt:
                if (key := doubt.follow_up_key) is None:
                    raise
                # If a caller's transaction holds the key for long, the follow-up is added without
                # it.
                if monotonic() > doubted_since.setdefault(key, monotonic()) + _FOLLOW_UP_TIMEOUT:
                    waived.add(key)
                raise Locked from None
            return answer

        return self._run(transact, repeatable=repeatable)

    def _run(
        self, work: Callable[[C, float], T], *, repeatable: bool = True, writes: bool = True
    ) -> T:
        """Run `work(connection, deadline)` on the current schema."""
        for _ in range(3):
            if not self._is_current:
                self._migrate(CALL_DEADLINE, None)
            if writes and self._lacks_standby:
                # A server keeps each waiting commit's session, so more would use them all up.
                if self._with_retries(lambda connection, _: connection.others_await_standby()):
                    raise self._unavailable(StandbyAway())
                self._lacks_standby = False
            try:
                return self._with_retries(work, repeatable)
            except SchemaChanged as error:
                self._is_current, reason = False, str(error)
        raise self._unavailable(f"its tables are not as Jobyard made them: {reason}")

    def _with_retries(self, work: Callable[[C, float], T], repeatable: bool = True) -> T:
        """Run `work(connection, deadline)`, and again if that is safe and may help."""
        deadline, pool = monotonic() + CALL_DEADLINE, self._pool.get()
        collisions = losses = 0
        while True:
            connection = self._take(pool, deadline)
            try:
                return _attempt(pool, connection, work, deadline)
            except Lost as error:
                losses += 1
                self.lost_replies += 1
                self._lacks_standby |= isinstance(error, StandbyAway)
                in_doubt = connection.may_have_committed and not repeatable
                if in_doubt or losses > 2 or deadline - monotonic() < CONNECT_TIME:
                    raise self._unavailable(error) from None
            except Collision as error:
                collisions += 1
                if deadline - monotonic() < _LONGEST_LOCK_WAIT:
                    if isinstance(error, Locked):
                        reason = "another transaction holds a lock"
                        raise StoreBusy(f"{self.location}: {reason}") from None
                    if collisions > 2:  # Work that is slow in itself gets more than one try.
                        raise self._unavailable(error) from None
                time.sleep(random.uniform(0, min(0.1, 0.001 * 2**collisions)))

    def _take(self, pool: ConnectionPool[C], deadline: float) -> C:
        try:
            connection = pool.take(deadline)
        except Lost as error:
            raise self._unavailable(error) from None
        except AccessDenied as error:
            if self._has_connected:  # Then it is an outage, such as a restore, and may pass.
                raise self._unavailable(error) from None
            raise ConfigurationError(f"{self.location}: {error}") from None
        self._has_connected = True
        return connection

    def _unavailable(self, reason: object) -> StoreUnavailable:
        return StoreUnavailable(f"{self.location}: {' '.join(str(reason).split())}")

    def version(self) -> int:
        return self._with_retries(lambda one, _: migrations.version_of(self._migrator(one)))

    def migrate(self, on_progress: ProgressCallback | None = None) -> int:
        return self._migrate(math.inf, on_progress)

    def _migrate(self, wait: float, on_progress: ProgressCallback | None) -> int:
        try:
            version = self._with_retries(
                lambda one, _: migrations.migrate(self._migrator(one), wait, on_progress)
            )
        except SchemaChanged as error:
            raise self._unavailable(f"it cannot be migrated: {error}") from None
        self._is_current = True
        return version

    def close(self) -> None:
        self._pool.get().close()
        self._is_current = False


def _attempt(
    pool: ConnectionPool[C], connection: C, work: Callable[[C, float], T], deadline: float
) -> T:
    release = pool.discard
    try:
        connection.may_have_committed = False
        answer = work(connection, deadline)
        release = pool.give_back
        return answer
    except Lost:
        raise
    except Exception:
        connection.roll_back()
        release = pool.give_back
        raise
    finally:
        (pool.discard if connection.is_broken else release)(connection)
