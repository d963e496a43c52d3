"""One PostgreSQL transaction. A write whose answer nobody needs goes with the next round trip."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from time import monotonic
from typing import Any

from msgspec import json, structs

from jobyard.model.fields import StoredJob
from jobyard.model.records import Outcome
from jobyard.stores.entries import EntryKind
from jobyard.stores.migrations import CURRENT_VERSION, expect_current
from jobyard.stores.postgres.connection import Command, PostgresConnection
from jobyard.stores.rules.database import EntryChanges, MemberRange
from jobyard.stores.rules.rows import COLUMNS
from jobyard.stores.sql.connection import FROZEN_AFTER
from jobyard.stores.sql.server import ServerTransaction
from jobyard.stores.sql.statements import IN_LIST, SELECT_LIST, Dialect, Statements
from jobyard.stores.sql.transaction import Call, json_batches, values_to_insert

DIALECT = Dialect(
    os.path.dirname(__file__),
    quote='"',
    rewrites=((IN_LIST, r"= ANY(\1)"), (SELECT_LIST, r"SELECT unnest(\1::text[]) AS name")),
    marker="$",
)

BEGIN: Command = ("BEGIN ISOLATION LEVEL READ COMMITTED", ())
COMMIT: Command = ("COMMIT", ())
FROZEN_TIMEOUT = f"{FROZEN_AFTER}s"

_NEWSWORTHY = (EntryKind.QUEUE, EntryKind.UNFILLED)
_CAST_OF_TYPE = {int: "::bigint", int | None: "::bigint", bool: "::boolean"}
_CASTS = {field.name: _CAST_OF_TYPE.get(field.type, "") for field in structs.fields(StoredJob)}


@lru_cache(maxsize=256)
def insert_sql(fields: tuple[str, ...]) -> str:
    """It takes `:rows` as one JSON array of arrays."""
    columns = ", ".join(COLUMNS[name] for name in fields)
    values = ", ".join(f"(job ->> {index}){_CASTS[name]}" for index, name in enumerate(fields))
    rows = "jsonb_array_elements(:rows::text::jsonb) AS job"
    return f"INSERT INTO jobyard_jobs ({columns}) SELECT {values} FROM {rows}"


@lru_cache(maxsize=256)
def _update_sql(fields: tuple[str, ...]) -> str:
    """It takes `:changes` as one JSON object, which has an array of values for each seq."""
    assignments = ", ".join(
        f"{COLUMNS[name]} = (:changes::jsonb -> seq::text ->> {index}){_CASTS[name]}"
        for index, name in enumerate(fields)
    )
    return f"UPDATE jobyard_jobs SET {assignments} WHERE seq IN (:seqs)"


def command_of(statements: Statements, statement: str, parameters: Mapping[str, Any]) -> Command:
    found = statements.get(statement)
    return found.numbered, [parameters[name] for name in found.distinct]


def run_set_up(
    connection: PostgresConnection, statements: Statements, commands: list[Command]
) -> list[Any]:
    """Start a transaction with these, under the settings of `set_up`. Their results come last."""
    if connection.is_set_up:
        return connection.run(commands)
    settings = {"frozen_after": FROZEN_TIMEOUT, "is_local": not connection.is_direct}
    set_up = command_of(statements, "set_up", settings)
    if not connection.is_direct:
        at = 1 if commands[0] is BEGIN else 0
        return connection.run([*commands[:at], set_up, *commands[at:]])
    results = connection.run([BEGIN, set_up, COMMIT, *commands])  # No rollback may undo them.
    connection.is_set_up = True
    return results


def lock_key(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), signed=True)


class PostgresTransaction(ServerTransaction):
    def __init__(
        self, connection: PostgresConnection, statements: Statements, location: str, deadline: float
    ) -> None:
        self._connection = connection
        self._statements = statements
        self.location = location
        self._deadline = deadline
        self._held: list[Command] = []
        self._writes = self._has_begun = False
        self._has_news = False
        self._given_slots: set[int] = set()

    @property
    def has_news(self) -> bool:
        """Whether its writes may give a waiting worker something to do."""
        return self._has_news or bool(self._given_slots)

    def _round_trip(self, *last: Command) -> list[Any]:
        """Send what was held back and then these, and return the results of these."""
        batch, self._held = [*self._held, *last], []
        if self._has_begun:
            results = self._connection.run(batch)
        else:
            clock = command_of(self._statements, "clock", {})
            opening, self._has_begun = ([BEGIN, clock] if self._writes else [clock]), self._writes
            results = run_set_up(self._connection, self._statements, opening + batch)
            if self._now is None:
                ((self._now, version),) = self._connection.rows(results[-1 - len(batch)])
                if COMMIT not in last:  # What is committed must be reported as done.
                    expect_current(version)
        return results[len(results) - len(last) :]

    def begin(self) -> None:
        self._writes = True

    def flush(self) -> None:
        if self._held:
            self._round_trip()

    def commit(self) -> None:
        self._connection.may_have_committed = True
        self._round_trip(COMMIT)

    def commit_with(self, *calls: Call) -> list[list[Any]]:
        """Run a whole transaction in one round trip, and return each statement's rows.

        A write must change nothing unless the schema is at `:version`.
        """
        for _, parameters in calls:
            parameters["version"] = CURRENT_VERSION
        self._writes = self._connection.may_have_committed = True
        commands = [command_of(self._statements, *call) for call in calls]
        return list(map(self._connection.rows, self._round_trip(*commands, COMMIT)[:-1]))

    def query(self, statement: str, /, **parameters: Any) -> list[Any]:
        (result,) = self._round_trip(command_of(self._statements, statement, parameters))
        return self._connection.rows(result)

    def query_all(self, calls: Sequence[Call]) -> list[list[Any]]:
        results = self._round_trip(*(command_of(self._statements, *call) for call in calls))
        return list(map(self._connection.rows, results))

    def execute(self, statement: str, /, **parameters: Any) -> None:
        self._held.append(command_of(self._statements, statement, parameters))

    def now(self) -> int:
        if self._now is None:
            self._round_trip()
        assert self._now is not None
        return self._now

    def _wait_for_locks(self, names: list[str], expires_at: int) -> None:
        timeout = max(100, int((self._deadline - monotonic()) * 1000) - 200)
        self.execute("set_lock_timeout", milliseconds=timeout)
        self.execute("wait_for_locks", names=names, expires_at=expires_at)
        self._now = self.value("after_lock")

    def lock_members(self, ranges: Sequence[MemberRange]) -> list[StoredJob]:
        parents, starts, limits = map(list, zip(*ranges, strict=True))
        return self.jobs("lock_members", parents=parents, starts=starts, limits=limits)

    def complete(self, outcomes: Sequence[Outcome], retention: int) -> int:
        results = {one.job.seq: (one.job.token, one.result) for one in outcomes}
        batch = {"seqs": list(results), "results": json.encode(results), "retention": retention}
        seqs = self.value("complete", **batch, now=self._now, shard=None, version=CURRENT_VERSION)
        return len(json.decode(seqs))

    def give_slots(self, seqs: Sequence[int], state: str) -> None:
        self._given_slots.update(seqs)
        super().give_slots(seqs, state)

    def start(self, seqs: Sequence[int], token: str, lease_until: int) -> None:
        self._given_slots.difference_update(seqs)
        super().start(seqs, token, lease_until)

    def put_entries(self, changes: EntryChanges) -> None:
        self._has_news |= any(kind in _NEWSWORTHY for kind, _, _ in changes)
        super().put_entries(changes)

    def _insert(self, rows: Sequence[StoredJob], keys: list[str]) -> None:
        self._has_news = True
        fields, values = values_to_insert(rows)
        for batch in json_batches(values):
            self.execute(insert_sql(fields), rows=batch)

    def update(self, fields: Sequence[str], changes: Sequence[Sequence[Any]]) -> None:
        self._has_news |= "state" in fields or "pool" in fields
        by_seq = {change[-1]: change for change in changes}
        self.execute(_update_sql(tuple(fields)), seqs=list(by_seq), changes=json.encode(by_seq))
