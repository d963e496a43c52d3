"""One MySQL transaction. A write whose answer nobody needs goes with the next round trip."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import structs

from jobyard.model.fields import StoredJob
from jobyard.model.job_records import Record
from jobyard.model.records import ClaimedJob, Outcome
from jobyard.stores.contract import MAX_BATCH
from jobyard.stores.migrations import expect_current
from jobyard.stores.mysql.connection import BEGIN, COMMIT, Answer, MysqlConnection
from jobyard.stores.mysql.literals import batches, inserts, render, with_rows
from jobyard.stores.rules.database import MemberRange
from jobyard.stores.rules.lifecycle import is_held
from jobyard.stores.rules.rows import COLUMNS, results_by_token, seqs_by_values
from jobyard.stores.sql.server import ServerTransaction
from jobyard.stores.sql.statements import Dialect, Statements
from jobyard.stores.sql.transaction import Call

DIALECT = Dialect(
    os.path.dirname(__file__),
    quote="`",
    rewrites=(),
    # PyMySQL decodes field by field in Python, so a claimed job comes as one, separated by NULs.
    claimed_columns="""CONCAT_WS(x'00', seq, id, task, IF(args_size > 0, '', args),
        COALESCE(options, ''), attempts, priority, COALESCE(group_name, ''), COALESCE(notes, ''),
        COALESCE(records, ''),
        COALESCE(parent, schedule) IS NOT NULL OR follow_ups IS NOT NULL OR holds_cause,
        no_prefetch, args_size, due_at)""",
)

_MAX_CASES = 200
"""A CASE is searched from its start for each row."""


class MysqlTransaction(ServerTransaction):
    def __init__(self, connection: MysqlConnection, statements: Statements, location: str) -> None:
        self._connection = connection
        self._statements = statements
        self.location = location
        self._held: list[str] = []

    def _round_trip(self, calls: Sequence[Call]) -> list[Answer]:
        """Send what was held back and then these, and return the answers of these."""
        if self._now is None:
            self.execute("clock")
        for statement, parameters in calls:
            self.execute(statement, **parameters)
        batch, self._held = self._held, []
        answers = self._connection.run(batch)
        first = len(answers) - len(calls)
        if self._now is None:
            ((now, version),) = answers[first - 1].rows
            expect_current(version)
            self._now = int(now)
        return answers[first:]

    def begin(self) -> None:
        self._held.append(BEGIN)

    def flush(self) -> None:
        if batch := self._held:
            self._held = []
            self._connection.run(batch)

    def commit(self) -> None:
        self._connection.may_have_committed = True
        self._held.append(COMMIT)
        self.flush()

    def query(self, statement: str, /, **parameters: Any) -> list[Any]:
        return self._round_trip([(statement, parameters)])[0].rows

    def query_all(self, calls: Sequence[Call]) -> list[list[Any]]:
        return [answer.rows for answer in self._round_trip(calls)]

    def execute(self, statement: str, /, **parameters: Any) -> None:
        self._held.append(render(self._statements.get(statement), parameters))

    def now(self) -> int:
        if self._now is None:
            self._round_trip([])
        assert self._now is not None
        return self._now

    def _wait_for_locks(self, names: list[str], expires_at: int) -> None:
        self.execute("wait_for_locks", names=names, expires_at=expires_at)
        self._now = None
        self.now()

    def _claimed(self, rows: list[Any], shared: tuple[Any, ...]) -> list[ClaimedJob]:
        return super()._claimed([_unpacked(row[0]) + row[1:] for row in rows], shared)

    def complete(self, outcomes: Sequence[Outcome], retention: int) -> int:
        ending = {"now": self.now(), "prune_at": self.now() + retention}
        calls: list[Call] = [
            ("complete", {**ending, "token": token, "seqs": seqs, "results": some})
            for token, results in results_by_token(outcomes).items()
            for seqs, some in _in_batches(results)
        ]
        return sum(answer.matched for answer in self._round_trip(calls))

    def lock_members(self, ranges: Sequence[MemberRange]) -> list[StoredJob]:
        rows = self._lock_found([("member_seqs", one._asdict()) for one in ranges])
        parents = {one.parent for one in ranges}
        return [row for row in rows if row.parent in parents]

    def lock_running(self, token: str) -> list[StoredJob]:
        rows = self._lock_found([("running_seqs", {"token": token})])
        return [row for row in rows if is_held(row, token)]

    def lock_throttled(self, queue: str, first: str, last: str | None) -> list[StoredJob]:
        wanted = {"queue": queue, "first": first, "last": last, "limit": MAX_BATCH}
        return [row for row in self._lock_found([("throttled_seqs", wanted)]) if row.is_throttled]

    def _put_entries(self, rows: list[tuple[Any, ...]]) -> None:
        head, tail = map(self._statements.get, ("put_entries", "on_duplicate_entry"))
        self._held += [f"{insert} {tail.text}" for insert in with_rows(head, rows)]

    def _lock_found(self, calls: Sequence[Call]) -> list[StoredJob]:
        """A row may change before it is locked, so the caller checks it again."""
        seqs = [seq for rows in self.query_all(calls) for (seq,) in rows]
        return self.lock_by_seq(seqs) if seqs else []

    def _insert(self, rows: Sequence[StoredJob], keys: list[str]) -> None:
        if keys:
            self.execute("lock_keys_at_once", keys=keys)
        self._held += inserts("INSERT", self._statements, rows)

    def insert_records(self, records: Sequence[Record]) -> None:
        self._held += with_rows(
            self._statements.get("insert_records"), map(structs.astuple, records)
        )

    def update(self, fields: Sequence[str], changes: Sequence[Sequence[Any]]) -> None:
        assignments = ", ".join(f"{COLUMNS[name]} = :{name}" for name in fields)
        sql = f"UPDATE jobyard_jobs FORCE INDEX (PRIMARY) SET {assignments} WHERE seq IN (:seqs)"
        for values, seqs in seqs_by_values(changes).items():
            change = dict(zip(fields, values, strict=True))
            if errors := change.get("errors"):
                change["errors"] = _newest_lines(errors, self._connection.largest_packet)
            self.execute(sql, **change, seqs=seqs)


def _unpacked(packed: str) -> tuple[Any, ...]:
    """The fields that the `claimed_columns` have joined."""
    seq, id, task, args, options, attempts, priority, *others = packed.split("\0")
    first = (int(seq), id, task, args, options or None, int(attempts), int(priority))
    return (*first, *(text or None for text in others[:3]), *map(int, others[3:]))


def _newest_lines(text: str, room: int) -> str:
    """Recording an error must not fail, so the oldest ones are dropped."""
    data = text.encode()
    return text if len(data) <= room else data[-room:].partition(b"\n")[2].decode()


def _in_batches(results: Mapping[int, str]) -> Iterator[tuple[list[int], str | dict[int, str]]]:
    """Some of the seqs at a time, with their one result or with each one's own."""
    seqs = list(results)
    if len(distinct := set(results.values())) == 1:  # Most tasks return None.
        yield seqs, distinct.pop()
        return
    for start in range(0, len(seqs), _MAX_CASES):
        left = seqs[start : start + _MAX_CASES]
        for texts in batches([results[seq] for seq in left]):
            some, left = left[: len(texts)], left[len(texts) :]
            yield some, dict(zip(some, texts, strict=True))
