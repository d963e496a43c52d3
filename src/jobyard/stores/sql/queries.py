"""The `Queries` contract, as the statements of queries.sql."""

from collections.abc import Sequence
from functools import partial
from itertools import starmap
from operator import attrgetter
from typing import Any

from jobyard.model.fields import StoredJob
from jobyard.model.job_records import Record, RecordKind
from jobyard.model.names import least_after
from jobyard.model.records import Endings, GroupStats, Page, Query, QueueStats
from jobyard.model.states import State
from jobyard.model.times import time_until
from jobyard.stores import search
from jobyard.stores.contract import Queries
from jobyard.stores.entries import EntryKind
from jobyard.stores.queues import queue_stats
from jobyard.stores.rules.database import Database
from jobyard.stores.rules.listing import Match, by_name, page_of
from jobyard.stores.sql.statements import WITHOUT_ARGS
from jobyard.stores.sql.transaction import NO_LIMIT, SqlTransaction, counts_of, jobs_of

_RANGE = ("queue", "is_grouped", "pool", "priority")


class SqlQueries(Queries):
    def __init__(self, database: Database[SqlTransaction]) -> None:
        self._read = database.read

    def now(self) -> int:
        return self._read(lambda sql: sql.now())

    def get(self, ids: Sequence[str], *, with_args: bool = True) -> list[StoredJob]:
        statement = "get" if with_args else "get" + WITHOUT_ARGS
        return self._read(lambda sql: sql.jobs(statement, ids=list(ids)))

    def states(self, ids: Sequence[str]) -> dict[str, State]:
        rows = self._read(lambda sql: sql.query("states", ids=list(ids)))
        return {id: State(state) for id, state in rows}

    def children(
        self, parent: str, start: int, limit: int, *, with_args: bool = True
    ) -> list[StoredJob]:
        statement = "members" if with_args else "members" + WITHOUT_ARGS
        return self._read(lambda sql: sql.jobs(statement, parent=parent, start=start, limit=limit))

    def records(self, seqs: Sequence[int], kinds: Sequence[RecordKind]) -> list[Record]:
        return self._read(lambda sql: sql.records(seqs, kinds))

    def find(self, query: Query, cursor: int | None, limit: int) -> Page:
        if query.text and search.has_no_index(query):
            bounds = _bounds(query, cursor) | {"limit": search.BRIEFS_AT_ONCE}
            briefs = self._read(lambda sql: sql.query("briefs" + _order(query), **bounds))
            return search.in_briefs(self, query, briefs, limit)
        if query.text:
            return search.in_jobs(self, query, cursor, limit)
        return self._read(partial(_find, query, cursor, limit))

    def stats(self, queue: str | None = None) -> list[QueueStats]:
        return self._read(partial(_stats, queue))

    def ready_queues(self) -> list[str]:
        return self._read(lambda sql: [name for (name,) in sql.query("ready_queues")])

    def next_due(self, queues: Sequence[str]) -> int | None:
        return self._read(
            lambda sql: time_until(sql.value("next_due", queues=[*queues]), sql.now())
        )

    def groups(self, queue: str, after: str | None, limit: int) -> list[GroupStats]:
        return self._groups(queue, least_after(after or ""), limit)

    def group(self, queue: str, name: str) -> GroupStats | None:
        return next((one for one in self._groups(queue, name, 1) if one.name == name), None)

    def _groups(self, queue: str, first: str, limit: int) -> list[GroupStats]:
        rows = self._read(lambda sql: sql.query("groups", queue=queue, first=first, limit=limit))
        return list(starmap(GroupStats, rows))

    def queues_with_wide_groups(self, queues: Sequence[str]) -> list[str]:
        rows = self._read(lambda sql: sql.query("queues_with_wide_groups", queues=list(queues)))
        return [name for (name,) in rows]

    def holders(self, queue: str, groups: Sequence[str], most: int) -> list[StoredJob]:
        statement = "holders" + WITHOUT_ARGS
        calls = [(statement, {"queue": queue, "group": name, "limit": most}) for name in groups]
        answers = self._read(lambda sql: sql.query_all(calls)) if calls else []
        return jobs_of(statement, [row for rows in answers for row in rows])

    def history(self, since: int) -> list[Endings]:
        rows = self._read(lambda sql: sql.query("history", since=since))
        return sorted(Endings(at, queue, State(state), int(n)) for at, queue, state, n in rows)


def _find(query: Query, cursor: int | None, limit: int, sql: SqlTransaction) -> Page:
    seqs, cursor = page_of(_matching(sql, query, cursor, limit + 1), limit)
    jobs = sql.jobs("get_by_seq", seqs=seqs) if seqs else []
    # A job may have moved on between the two reads.
    jobs = [job for job in jobs if not query.states or job.state in query.states]
    return Page(sorted(jobs, key=attrgetter("seq"), reverse=not query.oldest_first), cursor)


def _matching(sql: SqlTransaction, query: Query, cursor: int | None, limit: int) -> list[Match]:
    states = list(query.states or State)
    filters = {
        name: getattr(query, name) for name in ("queue", "task", "group", "parent", "schedule")
    }
    filters |= {"states": states, "labels": [query.label], "limit": limit}
    filters |= {
        "since": query.since or 0,
        "until": NO_LIMIT if query.until is None else query.until,
    }
    filters |= _bounds(query, cursor)

    def read(field: str, count: int) -> list[Match]:
        own = {"names": [filters[field]], "limit": count}
        return sql.query(f"find_by_{field}{_order(query)}", **filters | own)

    if (found := by_name(query, limit, read)) is not None:
        return found
    ranges: list[dict[str, Any]] = [{}]
    if query.label is not None:
        statement = "find_by_label"
    elif query.parent is not None:
        statement = "find_by_parent"
    elif query.states or query.queue:
        # This index is in the order of `seq` only within one priority, so pages are merged.
        statement = "find_by_state"
        calls = [("priorities", {"state": state, "queue": query.queue}) for state in states]
        ranges = [
            {"states": [state]} | dict(zip(_RANGE, row, strict=False))
            for state, rows in zip(states, sql.query_all(calls), strict=True)
            for row in rows
        ]
    else:
        statement = "find_anywhere"
    calls = [(statement + _order(query), filters | one) for one in ranges]
    sizes = dict(row for rows in (sql.query_all(calls) if calls else ()) for row in rows)
    return [(seq, sizes[seq]) for seq in sorted(sizes, reverse=not query.oldest_first)[:limit]]


def _bounds(query: Query, cursor: int | None) -> dict[str, int]:
    bounds = {"above": 0, "below": NO_LIMIT}
    return (
        bounds if cursor is None else bounds | {"above" if query.oldest_first else "below": cursor}
    )


def _order(query: Query) -> str:
    return "_ascending" if query.oldest_first else ""


def _stats(only: str | None, sql: SqlTransaction) -> list[QueueStats]:
    kind = EntryKind.QUEUE
    counts, firsts, settings = sql.query_all(
        [
            ("counts_of_queue" if only else "counts", {"queue": only}),
            ("priorities", {"state": State.READY, "queue": only}),
            ("named_entries" if only else "entries", {"kind": kind, "names": [only], "part": ""}),
        ]
    )
    by_state, waits = counts_of(counts), dict[str, int]()
    for queue, *_, due_at in firsts:
        if due_at is not None and by_state.get((queue, State.READY)):
            waits[queue] = max(waits.get(queue, 0), sql.now() - due_at)
    return queue_stats(only, by_state, {name: value for name, value, _ in settings}, waits)
