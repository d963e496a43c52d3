"""An enqueue in a caller's transaction, for `connection=`.

It inserts, and changes no job but one that a debounced call replaces. A duplicate is skipped and
then looked up, so that none can abort the transaction. The counts go under a shard of their own,
and the sweep starts successors and offers grouped jobs their slots.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec import to_builtins

from jobyard.model.errors import InvalidJob, StoreUnavailable
from jobyard.model.fields import StoredJob
from jobyard.model.records import Declared, NewJob, Retention, Tree, trees
from jobyard.model.states import FINAL
from jobyard.stores import admission
from jobyard.stores.admission import Admitted, Conflicts, Wanted
from jobyard.stores.contract import ExternalTransactions
from jobyard.stores.entries import EntryKind
from jobyard.stores.queues import STORED
from jobyard.stores.rules import adding
from jobyard.stores.rules.database import CURRENT, Database, Transaction
from jobyard.stores.rules.rows import COLUMNS, COUNTED_BY_ROWS, new_rows, replacement
from jobyard.stores.rules.unit_of_work import UnitOfWork
from jobyard.stores.sql.adapters import (
    ConnectionAdapter,
    Script,
    Sql,
    aadapter_for,
    adapter_for,
    is_django,
)
from jobyard.stores.sql.statements import WITHOUT_ARGS
from jobyard.stores.sql.transaction import SHARDS, SqlTransaction, conflicts_of, counts_of, jobs_of

T = TypeVar("T")

_TRIES = 20


class SqlExternalTransactions(ExternalTransactions):
    def __init__(self, begin: Callable[[ConnectionAdapter], ExternalEnqueue]) -> None:
        self._begin = begin

    def add(self, connection: object, jobs: Sequence[NewJob]) -> list[str]:
        return self._run(connection, lambda enqueue: enqueue.add(jobs))

    async def aadd(self, connection: object, jobs: Sequence[NewJob]) -> list[str]:
        return await self._arun(connection, lambda enqueue: enqueue.add(jobs))

    def routes(self, connection: object) -> str | None:
        return self._run(connection, ExternalEnqueue.routes)

    async def aroutes(self, connection: object) -> str | None:
        return await self._arun(connection, ExternalEnqueue.routes)

    def _run(self, connection: object, work: Callable[[ExternalEnqueue], Script[T]]) -> T:
        adapter = adapter_for(connection)
        return adapter.run(self._begin(adapter).within_transaction(work))

    async def _arun(self, connection: object, work: Callable[[ExternalEnqueue], Script[T]]) -> T:
        if is_django(connection):  # It must run on the thread where Django's own async calls do.
            from asgiref.sync import sync_to_async

            return await sync_to_async(self._run)(connection, work)
        adapter = await aadapter_for(connection)
        return await adapter.arun(self._begin(adapter).within_transaction(work))


class ExternalEnqueue(ABC):
    """One use of a caller's connection. A dialect says how to begin it and to run a statement."""

    kind: str
    """As in `ConnectionAdapter`."""

    def __init__(self, database: Database[SqlTransaction], adapter: ConnectionAdapter) -> None:
        if adapter.kind != self.kind:
            raise InvalidJob(
                f"connection= is to {adapter.kind}, and the store is {database.location}"
            )
        self.database, self.adapter, self.location = database, adapter, database.location
        self.now = 0
        self.reads_snapshot = False
        """Whether the caller reads from a snapshot, in which a finished job may hold its key."""
        self.commits_itself = False
        """Whether the caller has no transaction, so that `enter` began one for these jobs alone."""

    @abstractmethod
    def enter(self) -> Script[None]:
        """Check that this is the store's database, see to the schema, and set the attributes."""

    @abstractmethod
    def query(self, statement: str, /, **parameters: Any) -> Script[list[Any]]: ...

    @abstractmethod
    def insert(self, rows: Sequence[StoredJob]) -> Script[set[str]]:
        """Insert, in order, the rows whose id and key are free. Returns their ids."""

    def find_collisions(self, wanted: Wanted, _successor_keys: list[str]) -> Script[list[Any]]:
        """As "find_conflicts", with at least the rows with which an insert has collided."""
        return self.query("find_conflicts", **wanted._asdict())

    def release_ids(self, ids: list[str]) -> Script[None]:
        """It runs in the store's own transaction, so that the caller's locks no running job."""

        def release(transaction: Transaction) -> None:
            adding.release_ids(UnitOfWork(transaction, Retention()), ids)

        yield partial(self.database.write, release)

    def wrong_database(self) -> InvalidJob:
        return InvalidJob(f"connection= is to another database than the store, {self.location}")

    def within_transaction(self, work: Callable[[ExternalEnqueue], Script[T]]) -> Script[T]:
        try:
            yield from self.enter()
            answer = yield from work(self)
        except BaseException as error:
            if self.commits_itself and not isinstance(error, GeneratorExit):
                yield Sql("ROLLBACK")
            raise
        if self.commits_itself:
            yield Sql("COMMIT")
        return answer

    def routes(self) -> Script[str | None]:
        kind, names = EntryKind.DECLARED.value, [Declared.ROUTES.value]
        rows = yield from self.query("named_entries", kind=kind, names=names, part="")
        return str(rows[0][1]) if rows else None

    def add(self, jobs: Sequence[NewJob]) -> Script[list[str]]:
        whole = trees(jobs)
        conflicts = yield from self._find_conflicts(whole)
        admitted = admission.admit(whole, conflicts)
        if conflicts.capacities:
            # It takes no lock, so transactions that overlap can together pass a capacity.
            rows = yield from self.query("stored_counts", queues=list(conflicts.capacities))
            admission.check_capacities(admitted.fresh, conflicts.capacities, counts_of(rows))
        added: dict[str, StoredJob] = {}
        for _ in range(_TRIES):
            for run in _runs([tree for tree in admitted.fresh if tree[0].id not in added]):
                added |= yield from self._insert_trees(run, admitted.successors)
            if not (skipped := [tree for tree in admitted.fresh if tree[0].id not in added]):
                break
            # Another transaction got there first. If its job has ended since, the key is free.
            more = yield from self._find_conflicts(skipped, collided=admitted)
            conflicts.stored |= more.stored
            conflicts.holders |= more.holders
            conflicts.rows |= more.rows
            conflicts.fixed |= more.fixed
            admitted = admission.admit(whole, conflicts)
        else:
            raise self._key_in_flux()
        states = Counter((row.queue, row.state.value) for row in added.values())
        states.update((row.queue, STORED) for row in added.values())
        for row, job in admitted.replacements.values():
            changes = replacement(row, job, self.now, by_sweep=True)
            assignments = ", ".join(f"{COLUMNS[name]} = :{name}" for name in changes)
            update = f"UPDATE jobyard_jobs SET {assignments} WHERE seq = :seq"
            yield from self.query(update, seq=row.seq, **to_builtins(changes))
            states[row.queue, row.state.value] -= 1
            states[row.queue, changes.get("state", row.state).value] += 1
        shard = SHARDS + int.from_bytes(os.urandom(7))
        for (queue, state), amount in states.items():
            is_counted = (
                queue in conflicts.capacities if state == STORED else state not in COUNTED_BY_ROWS
            )
            if amount and is_counted:
                key = {"minute": CURRENT, "queue": queue, "state": state, "shard": shard}
                yield from self.query("add_count", **key, amount=amount)
        return admitted.ids

    def _key_in_flux(self) -> StoreUnavailable:
        return StoreUnavailable(f"{self.location}: a unique key keeps changing hands")

    def _insert_trees(self, run: list[Tree], successors: set[str]) -> Script[dict[str, StoredJob]]:
        """The members follow only once their flow has proved to be new."""
        rows = new_rows([job for tree in run for job in tree], self.now, successors, by_sweep=True)
        roots, members = rows[: len(run)], rows[len(run) :]
        ids = yield from self.insert(roots)
        if members and roots[-1].id in ids:
            ids |= yield from self.insert(members)
        return {row.id: row for row in rows if row.id in ids}

    def _find_conflicts(
        self, whole: list[Tree], collided: Admitted | None = None
    ) -> Script[Conflicts]:
        for _ in range(_TRIES):
            found = yield from self._find_ids(whole, collided)
            wanted = admission.ids_to_load(whole, found)
            if not wanted or (yield from self._load_holders(whole, wanted, found)):
                return found
        raise self._key_in_flux()

    def _load_holders(
        self, whole: list[Tree], wanted: dict[str, str], found: Conflicts
    ) -> Script[bool]:
        """Lock only the jobs that may be replaced, since a worker must be able to end the others.

        False if a successor has moved on meanwhile.
        """
        ids, statement = list(wanted), "get" + WITHOUT_ARGS
        rows = {
            row.id: row for row in jobs_of(statement, (yield from self.query(statement, ids=ids)))
        }
        if self.reads_snapshot:
            latest = yield partial(self.database.read, lambda one: one.jobs(statement, ids=ids))
            rows |= {row.id: row for row in latest}
        places = {
            tree[0].template.unique: (tree[0].template.queue, tree[0].template.group)
            for tree in whole
            if tree[0].template.debounce is not None
        }
        # Only the store can see to the counts and the group that a job would leave.
        seqs = [
            row.seq
            for row in rows.values()
            if admission.is_pending(row) and places.get(row.unique) == (row.queue, row.group)
        ]
        answer = (yield from self.query("lock_unstarted", seqs=seqs)) if seqs else []
        locked = {row.id: row for row in jobs_of("lock_unstarted", answer)}
        found.fixed = rows.keys() - locked.keys()
        found.add_rows(wanted, (rows | locked).values())
        for row in map(rows.__getitem__, found.fixed):
            if row.awaits_turn and row.unique in places and row.state not in FINAL:
                if row.seq not in seqs:
                    fix = "so the call cannot go to another queue or group"
                    raise InvalidJob(f"a job with the key {row.unique!r} waits its turn, {fix}")
                return False
        return True

    def _find_ids(self, whole: list[Tree], collided: Admitted | None = None) -> Script[Conflicts]:
        """`collided` says how these trees were admitted, if their insert has been skipped."""
        wanted, found = admission.wanted_by(whole), Conflicts()
        # A snapshot may show a job that is gone. Only a collision proves one of the caller's own.
        if collided:
            successors = [tree for tree in whole if tree[0].id in collided.successors]
            rows = yield from self.find_collisions(wanted, admission.wanted_by(successors).keys)
            found = conflicts_of(rows, self.location)
        elif not self.reads_snapshot:
            rows = yield from self.query("find_conflicts", **wanted._asdict())
            found = conflicts_of(rows, self.location)
        if self.reads_snapshot:
            seen, held = found, [id for ids in found.holders.values() for id in ids]
            wider = Wanted([*wanted.ids, *held], *wanted[1:])
            found = yield partial(self.database.read, lambda one: one.find_conflicts(wider))
            for key, ids in seen.holders.items():
                if own := [id for id in ids if id not in found.stored]:
                    found.holders[key] = found.holders.get(key, []) + own
            found.stored |= seen.stored
        if removed := found.removed.intersection(wanted.ids):
            yield from self.release_ids(list(removed))
            # Those jobs still have their keys, under other ids.
            found = yield from self._find_ids(whole)
        return found


class ServerEnqueue(ExternalEnqueue):
    """A server has many names, so a statement tells whether the caller is in the same database."""

    durable_commit = ""
    """The statement that makes a transaction which Jobyard begins as durable as the store's."""

    def __init__(
        self, database: Database[SqlTransaction], identity: list[Any], adapter: ConnectionAdapter
    ) -> None:
        """`identity` keeps the last answer of the statement of that name, between enqueues."""
        super().__init__(database, adapter)
        self._identity = identity

    @abstractmethod
    def identify(self, identity: Sequence[Any]) -> Script[bool]:
        """Whether the caller is in that database. It sets `now` and `reads_snapshot`."""

    @abstractmethod
    def has_transaction(self) -> Script[bool]: ...

    def enter(self) -> Script[None]:
        if not (self._identity and (yield from self.identify(self._identity))):
            # This migrates the schema, and follows a restart or a failover.
            (self._identity[:],) = yield partial(
                self.database.read, lambda one: one.query("identity")
            )
            if not (yield from self.identify(self._identity)):
                raise self.wrong_database()
        if not (yield from self.has_transaction()):
            yield Sql("BEGIN")
            self.commits_itself = True
            if self.durable_commit:
                yield from self.query(self.durable_commit)


def _runs(whole: list[Tree]) -> Iterator[list[Tree]]:
    """The trees in order, cut so that only the last of each run has members."""
    run = []
    for tree in whole:
        run.append(tree)
        if len(tree) > 1 or tree is whole[-1]:
            yield run
            run = []
