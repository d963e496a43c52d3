"""The `Entries` contract, as transactions."""

import time
from collections.abc import Sequence
from functools import partial

from msgspec import json

from jobyard.model.records import NewJob, Retention
from jobyard.stores.contract import MAX_BATCH
from jobyard.stores.entries import Change, Entries, Entry, EntryKind, Expected, GroupEntries
from jobyard.stores.rules import capacities, throttling
from jobyard.stores.rules.adding import add_without_capacity
from jobyard.stores.rules.database import (
    Database,
    KeyInDoubt,
    Transaction,
    entry_scope,
    group_scope,
)
from jobyard.stores.rules.flows import conclude
from jobyard.stores.rules.unit_of_work import UnitOfWork

_DOUBT_PAUSE = 0.05


class TransactionalEntries(Entries):
    def __init__(self, database: Database[Transaction], retention: Retention) -> None:
        self._database = database
        self._retention = retention

    def read(self, kind: EntryKind, names: Sequence[str] | None) -> tuple[dict[str, Entry], int]:
        return self._database.read(lambda one: (one.entries(kind, names), one.now()))

    def compare_and_set(
        self, expected: Expected, changes: Sequence[Change], jobs: Sequence[NewJob] = ()
    ) -> bool:
        limited = [one.name for one in changes if one.kind is EntryKind.CAPACITY and one.value]

        def transact(transaction: Transaction) -> bool:
            if not are_as_expected(transaction, expected, capacities.scopes(limited)):
                return False
            work = UnitOfWork(transaction, self._retention)
            had_capacity = transaction.entries(EntryKind.CAPACITY, limited) if limited else {}
            if newly_limited := [queue for queue in limited if queue not in had_capacity]:
                capacities.recount(work, newly_limited)
            ids = set(add_without_capacity(work, jobs) if jobs else ())
            transaction.put_entries(
                {(one.kind, one.name, ""): _entry_of(one, work.now, ids) for one in changes}
            )
            conclude(work)
            return True

        try:
            return self._database.write(transact)
        except KeyInDoubt:  # The schedule's tick stays due, and the worker asks again.
            time.sleep(_DOUBT_PAUSE)
            return False

    def schedule_names(self, first: str, limit: int) -> list[str]:
        return self._database.read(lambda one: one.entry_names(EntryKind.SCHEDULE, first, limit))

    def read_due(self, limit: int) -> tuple[list[str], int | None, int]:
        return self._database.read(lambda one: (*one.due_entries(limit), one.now()))

    def read_groups(self, queue: str, names: Sequence[str]) -> tuple[GroupEntries, int]:
        return self._database.read(lambda one: (one.group_entries({queue: names}), one.now()))

    def set_group(
        self, queue: str, name: str, old: str | None, new: str | None, *, lifts_hold: bool
    ) -> bool:
        def transact(transaction: Transaction) -> bool | None:
            transaction.lock([group_scope(queue, name)])
            key = (EntryKind.GROUP, queue, name)
            if transaction.group_entries({queue: [name]}).get(key) not in (old, new):
                return None
            changes = {key: None if new is None else Entry(new, expires_at=None)}
            transaction.put_entries(
                changes | {(EntryKind.GROUP_HOLD, queue, name): None} if lifts_hold else changes
            )
            return self._release(queue, name, name, transaction) is not None

        while has_more := self._database.write(transact):
            pass
        return has_more is not None

    def release_groups(self, queue: str) -> None:
        first: str | None = ""
        while first is not None:
            first = self._database.write(partial(self._release, queue, first, None))

    def _release(
        self, queue: str, first: str, last: str | None, transaction: Transaction
    ) -> str | None:
        """Returns the group at which to go on, if there may be more."""
        transaction.expect_locks()
        work = UnitOfWork(transaction, self._retention)
        rows = transaction.lock_throttled(queue, first, last)
        for row in rows:
            throttling.release(work, row)
        work.close()
        return max(row.group or "" for row in rows) if len(rows) == MAX_BATCH else None

    def use_counter(
        self, key: str, count: int | None, child: str | None
    ) -> tuple[int | None, int | None]:
        def transact(transaction: Transaction) -> tuple[int | None, int | None]:
            transaction.lock([entry_scope(EntryKind.COUNTER, key)])
            work, kind = UnitOfWork(transaction, self._retention), EntryKind.COUNTER
            stored = work.entry(kind, key)
            initial, remaining = json.decode(stored) if stored else (count, count)
            answer = work.entry(kind, key, child) if child else None
            if child and answer is None:
                if not remaining:
                    return initial, None
                answer = str(remaining := remaining - 1)
                transaction.put_entries({(kind, key, child): Entry(answer, expires_at=None)})
            if count in (None, initial):
                work.use_declared_retention()
                expires_at = work.now + work.retention.failed
                entry = Entry(f"[{initial},{remaining}]", expires_at)
                transaction.put_entries({(kind, key, ""): entry})
            return initial, None if answer is None else int(answer)

        return self._database.write(transact)


def are_as_expected(transaction: Transaction, expected: Expected, more: Sequence[str] = ()) -> bool:
    """It locks the entries, and `more` scopes."""
    # An entry that exists is its own lock.
    scopes = [entry_scope(kind, name) for kind, name, value in expected if value is None]
    if scopes := [*scopes, *more]:
        transaction.lock(scopes)
    for kind in sorted({kind for kind, _, _ in expected}):
        wanted = {name: value for other, name, value in expected if other is kind}
        stored = transaction.lock_entries(kind, sorted(wanted))
        if dict.fromkeys(wanted) | {name: one.value for name, one in stored.items()} != wanted:
            return False
    return True


def _entry_of(change: Change, now: int, job_ids: set[str]) -> Entry | None:
    value = change.value
    if change.if_not_added and change.if_not_added[0] not in job_ids:
        value = change.if_not_added[1]
    if value is None:
        return None
    if change.lifetime is None:
        return Entry(value, None, change.due_at)
    return Entry(value, max(now, change.not_before) + change.lifetime)
