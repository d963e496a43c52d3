"""The statements on tallies and entries that every SQL dialect shares."""

from collections.abc import Sequence
from itertools import starmap

from jobyard.model.records import Endings
from jobyard.model.states import State
from jobyard.stores.contract import HISTORY, STEP
from jobyard.stores.sql.statements import Statements
from jobyard.stores.transactional.tables import CURRENT, Entry

SHARDS = 16
"""Transactions spread their tallies over this many rows. One that belongs to a caller must lock
none, so it inserts a row under a random higher shard, which `tidy` later folds in."""


def _counts(only: str) -> str:
    return f"""SELECT queue, state, SUM(amount) FROM {{tallies}}
            WHERE minute = {CURRENT} {only} GROUP BY queue, state
        UNION ALL SELECT queue, 'ready', COUNT(*) FROM {{by_state}}
            WHERE state = 'ready' {only} GROUP BY queue
        UNION ALL SELECT queue, 'running', COUNT(*) FROM {{by_state}}
            WHERE state = 'running' {only} GROUP BY queue"""


COUNTS_OF_QUEUE = _counts("AND queue = ?")
"""It takes the queue three times."""

_ENTRIES = "SELECT name, value FROM {entries} WHERE kind = ? AND part = ''"
NAMED_ENTRIES = _ENTRIES + " AND name {in_texts}"


class Tallies(Statements):
    def counts(self, queue: str | None) -> dict[tuple[str, str], int]:
        rows = self.query(COUNTS_OF_QUEUE, *[queue] * 3) if queue else self.query(_counts(""))
        return {(name, state): int(count) for name, state, count in rows}

    def running_count(self, queue: str) -> int:
        sql = "SELECT COUNT(*) FROM {by_state} WHERE state = 'running' AND queue = ?"
        return int(self._value(sql, queue))

    def history(self, since: int) -> list[Endings]:
        rows = self.query(
            """SELECT minute, queue, state, SUM(amount) FROM {tallies} WHERE minute >= ?
            GROUP BY minute, queue, state""",
            max(since, CURRENT + 1),
        )
        return [Endings(minute, queue, State(state), int(n)) for minute, queue, state, n in rows]

    def entry(self, kind: str, name: str, part: str = "") -> str | None:
        sql = "SELECT value FROM {entries} WHERE kind = ? AND name = ? AND part = ?"
        value: str | None = self._value(sql, kind, name, part)
        return value

    def entries(self, kind: str, names: Sequence[str] | None = None) -> list[Entry]:
        if names is None:
            return list(starmap(Entry, self.query(_ENTRIES, kind)))
        return list(starmap(Entry, self.query(NAMED_ENTRIES, kind, self.array(names))))

    def put_entry(
        self, kind: str, name: str, value: str, prune_at: int | None = None, part: str = ""
    ) -> None:
        self.execute(
            """INSERT INTO {entries} (kind, name, part, value, prune_at) VALUES (?, ?, ?, ?, ?)
            {replacing_entry}""",
            *(kind, name, part, value, prune_at),
        )

    def tidy(self) -> None:
        now = self.now()
        stale = "SELECT kind, name FROM {entries} WHERE prune_at <= ? LIMIT ? {skip_locked}"
        for kind, name in self.query(stale, now, STEP // 10):
            self.execute("DELETE FROM {entries} WHERE kind = ? AND name = ?", kind, name)
        old = f"DELETE {{from_tallies_by_key}} WHERE minute > {CURRENT} AND minute < ?"
        self.execute(old, now - HISTORY)
        self._fold_tallies()

    def _fold_tallies(self) -> None:
        strays = self.query(
            f"""SELECT queue, state, shard, amount FROM {{tallies}}
            WHERE minute = {CURRENT} AND shard >= {SHARDS} LIMIT ?""",
            10 * STEP,
        )
        shards: dict[tuple[int, str, str], list[int]] = {}
        totals: dict[tuple[int, str, str], int] = {}
        for queue, state, shard, amount in strays:
            key = (CURRENT, queue, state)
            shards.setdefault(key, []).append(shard)
            totals[key] = totals.get(key, 0) + amount
        for key, numbers in shards.items():
            self.execute(
                """DELETE {from_tallies_by_key} WHERE minute = ? AND queue = ? AND state = ?
                AND shard {in_ints}""",
                *key,
                self.array(numbers),
            )
        if totals:
            self.tally(dict(sorted(totals.items())))
