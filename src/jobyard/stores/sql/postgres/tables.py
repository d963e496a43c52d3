"""One PostgreSQL transaction. Writes whose answer nobody needs go with the next round trip."""

import random
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import groupby
from operator import attrgetter
from time import monotonic
from typing import Any

from msgspec import json, structs

from jobyard.model.records import NewJob
from jobyard.stores.sql.postgres import statements
from jobyard.stores.sql.postgres.connection import PostgresConnection, Statement
from jobyard.stores.sql.postgres.statements import render
from jobyard.stores.sql.server.tables import ServerTables
from jobyard.stores.sql.statements import Values
from jobyard.stores.sql.tables import FIRST_IN_LINE, args_by_id, labelled_values, plain_values
from jobyard.stores.sql.tallies import SHARDS
from jobyard.stores.transactional.rows import Row
from jobyard.stores.transactional.tables import Tally

_BEGIN: Statement = ("BEGIN ISOLATION LEVEL READ COMMITTED", ())
_SET_UP: Statement = (statements.SET_UP, ())
_COMMIT: Statement = ("COMMIT", ())

# A jsonb value holds 256 MiB, and one batch of endings may bring more follow-ups than that.
_LARGEST_BATCH = 32 * 2**20


class PostgresTables(ServerTables):
    _join_heads = f"CROSS JOIN LATERAL (SELECT * {FIRST_IN_LINE}) AS head"

    def __init__(self, connection: PostgresConnection, namespace: str, deadline: float) -> None:
        self._connection = connection
        self._namespace = namespace
        self._deadline = deadline
        self._now: int | None = None
        self._held: list[Statement] = []
        self._writing = self._begun = False
        self.has_news = False
        """Whether its writes may give a waiting worker something to do."""

    def _round_trip(self, *last: Statement) -> list[Any]:
        """Send what was held back and then these, and return the results of these."""
        opening = [] if self._begun else [_BEGIN, _SET_UP] if self._writing else [_SET_UP]
        batch, self._held, self._begun = [*opening, *self._held, *last], [], self._writing
        results = self._connection.run(batch)
        if self._now is None:
            self._now = self._connection.rows(results[len(opening) - 1])[0][0]
        return results[len(results) - len(last) :]

    def begin(self) -> None:
        self._writing = True

    def flush(self) -> None:
        if self._held:
            self._round_trip()

    def commit(self) -> None:
        self._connection.may_have_committed = True
        self._round_trip(_COMMIT)

    def commit_with(self, sql: str, *parameters: Any) -> list[Any]:
        """A whole transaction of one statement, in one round trip."""
        self._writing = self._connection.may_have_committed = True
        result, _ = self._round_trip((render(sql, self._namespace), parameters), _COMMIT)
        return self._connection.rows(result)

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        (result,) = self._round_trip((render(sql, self._namespace), parameters))
        return self._connection.rows(result)

    def execute(self, sql: str, *parameters: Any) -> None:
        self._held.append((render(sql, self._namespace), parameters))

    def array(self, values: Values) -> str:
        return statements.array(values)

    def now(self) -> int:
        if self._now is None:
            self._round_trip()
        assert self._now is not None
        return self._now

    def lock(self) -> None:
        digest = blake2b(f"jobyard {self._namespace}".encode(), digest_size=8).digest()
        patience = max(100, int((self._deadline - monotonic()) * 1000) - 200)
        self.execute("SELECT set_config('lock_timeout', ?, true)", patience)
        self.execute("SELECT pg_advisory_xact_lock(?::bigint)", int.from_bytes(digest, signed=True))
        self._now = self._value(f"SELECT {statements.NOW}, {statements.BRIEF_WAITS}")

    def insert_plain(self, jobs: Sequence[NewJob]) -> None:
        self.has_news = True
        for profile, run in groupby(jobs, attrgetter("profile")):
            args = json.encode(args_by_id(run))
            self.execute(statements.INSERT_RUN, *plain_values(profile), args)

    def insert_labelled(self, jobs: Sequence[NewJob]) -> bool:
        self.has_news = True
        self.execute(statements.INSERT_LABELLED, labelled_batch(jobs))
        return True

    def complete(self, token: str, results: Mapping[int, str], prune_at: int) -> int:
        by_seq = json.encode({seq: (token, result) for seq, result in results.items()})
        seqs = self.array(list(results))
        return int(self._value(statements.COMPLETE, seqs, by_seq, self.now(), prune_at))

    def admit(self, seqs: Sequence[int]) -> None:
        self.has_news = True
        super().admit(seqs)

    def _insert(self, rows: Sequence[Row], keys: Sequence[str]) -> None:
        self.has_news = True
        for batch in _encoded(list(map(structs.astuple, rows))):
            self.execute(statements.INSERT, batch)

    def update(self, columns: Sequence[str], changes: Sequence[Sequence[Any]]) -> None:
        self.has_news |= "state" in columns
        by_seq = {change[-1]: change for change in changes}
        sql = statements.update_of(tuple(columns))
        self.execute(sql, self.array(list(by_seq)), json.encode(by_seq))

    def tally(self, changes: Tally) -> None:
        rows = [(*key, amount) for key, amount in changes.items()]
        self.execute(statements.TALLY, json.encode(rows), random.randrange(SHARDS))


def _encoded(rows: list[tuple[Any, ...]]) -> Iterator[bytes]:
    batch = json.encode(rows)
    if len(batch) <= _LARGEST_BATCH or len(rows) == 1:
        yield batch
    else:
        del batch
        yield from _encoded(rows[: len(rows) // 2])
        yield from _encoded(rows[len(rows) // 2 :])


def labelled_batch(jobs: Sequence[NewJob]) -> bytes:
    return json.encode(list(map(labelled_values, jobs)))
