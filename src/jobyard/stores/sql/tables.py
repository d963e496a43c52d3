"""The statements that every SQL dialect shares.

Tables, each prefixed with the namespace:

    jobs      one row a job; the columns are `transactional.rows.Row`
    tallies   (minute, queue, state, shard) -> amount; a count is the sum over its shards
    entries   (kind, name, part) -> value, prune_at

Indexes on jobs. A plain job is only ever in the first two, and in by_prune once it has ended:

    id          unique
    by_state    (state, queue, lane, seq)  claims, live counts, rescues and listings
    by_prune    (prune_at)
    by_wake     (wake_at)
    by_expiry   (expires_at)               unfinished jobs
    by_turn     (queue, lane, due_at, seq) ready grouped jobs
    by_group    (queue, group_name, gate, due_at, seq)  each group's holders and line
    by_width    (queue)                    jobs in a group's line whose limit is above 1
    by_parent   (parent, ordinal)
    by_key      unique (unique_key)        unfinished jobs
    by_label    (label, seq)

A statement marks its parameters with `?`, and its tables and its dialect's words with braces.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any, Literal

from jobyard.model.records import Claimed, ClaimRequest, Endings, GroupStats, Query
from jobyard.model.states import State
from jobyard.stores.contract import HISTORY, LOOKAHEAD, STEP
from jobyard.stores.transactional.rows import (
    COLUMNS,
    GROUPED,
    HOLDING,
    READY,
    RULE_COLUMNS,
    WAITING,
    Row,
)
from jobyard.stores.transactional.tables import (
    CURRENT,
    Chore,
    Chores,
    Entry,
    GroupHead,
    Prunable,
    QueueSurvey,
    Survey,
    Tables,
)

SHARDS = 16
"""Transactions spread their tallies over this many rows. One that belongs to a caller must lock
none, so it inserts a row under a random higher shard, which `tidy` later folds in."""

Values = Sequence[int] | Sequence[str]

WHOLE_ROW = ", ".join(COLUMNS)
RULE_ROW = ", ".join(RULE_COLUMNS)
CLAIMED = """seq, id, task, CASE WHEN careful = 0 THEN args ELSE '' END, options, attempts,
    100 - lane + {grouped}, group_name, notes,
    CASE WHEN COALESCE(parent, follow_ups) IS NULL THEN 0 ELSE 1 END"""
IS_READY = {
    False: f"state = 'ready' AND lane < {GROUPED}",
    True: f"state = 'ready' AND lane >= {GROUPED}",
}
READY_ORDER = {False: "lane, seq", True: "lane, due_at, seq"}
CHORES: dict[Chore, str] = {
    "due": "wake_at <= ?",
    "expired": "expires_at <= ? AND finished_at IS NULL AND state <> 'running'",
    "lapsed": "state = 'running' AND lease_until < ?",
}
_CHORE_ORDER = {"due": "ORDER BY wake_at, seq", "expired": "ORDER BY expires_at", "lapsed": ""}


class SqlTables(Tables):
    """A dialect fills in the abstract methods, and replaces what it can do in fewer steps.

    Its words: `{for_update}` and `{skip_locked}` end a locking SELECT. `{ints}` and `{texts}` are
    a table `v` with one column, `value`, made from one parameter that `array` prepares.
    """

    @abstractmethod
    def query(self, sql: str, *parameters: Any) -> list[Any]:
        """Run a statement and return its rows as tuples."""

    @abstractmethod
    def execute(self, sql: str, *parameters: Any) -> int:
        """Run a statement and return how many rows it matched."""

    @abstractmethod
    def array(self, values: Values) -> Any: ...

    def _value(self, sql: str, *parameters: Any) -> Any:
        rows = self.query(sql, *parameters)
        return rows[0][0] if rows else None

    def _rows(self, sql: str, *parameters: Any) -> list[Row]:
        return list(starmap(Row, self.query(sql, *parameters)))

    # The path of a plain job

    def survey(self, queues: Sequence[str]) -> Survey:
        next_wake = "(SELECT MIN(wake_at) FROM {jobs} WHERE wake_at IS NOT NULL)"
        if not queues:
            return Survey(self.now(), self._value(f"SELECT {next_wake}"), [])
        rows = self.query(
            f"""SELECT {next_wake}, v.value,
                (SELECT value FROM {{entries}}
                    WHERE kind = 'queue' AND name = v.value AND part = ''),
                EXISTS (SELECT 1 FROM {{jobs}} WHERE {IS_READY[False]} AND queue = v.value),
                EXISTS (SELECT 1 FROM {{jobs}} WHERE {IS_READY[True]} AND queue = v.value)
            FROM {{texts}}""",
            self.array(queues),
        )
        return Survey(self.now(), rows[0][0], [QueueSurvey(*row[1:]) for row in rows])

    def ready(self, queue: str, grouped: bool, limit: int, request: ClaimRequest) -> list[Claimed]:
        columns = CLAIMED.replace("{grouped}", str(GROUPED if grouped else 0))
        order = READY_ORDER[grouped]
        where = f"{IS_READY[grouped]} AND queue = ? AND (expires_at IS NULL OR expires_at > ?)"
        parameters: list[Any] = [queue, self.now()]
        if request.skip:
            where += " AND task NOT IN (SELECT value FROM {texts})"
            parameters.append(self.array(request.skip))
            horizon = self.query(
                f"""SELECT {order} FROM {{jobs}} WHERE {IS_READY[grouped]} AND queue = ?
                ORDER BY {order} LIMIT 1 OFFSET ?""",
                queue,
                limit + LOOKAHEAD,
            )
            if horizon:
                where += f" AND ({order}) < ({', '.join('?' * len(horizon[0]))})"
                parameters += horizon[0]
        rows = self.query(
            f"""SELECT {columns} FROM {{jobs}} WHERE {where}
            ORDER BY {order} LIMIT ? {{skip_locked}}""",
            *parameters,
            limit,
        )
        shared = (queue, request.token)
        return [Claimed(*row + shared) for row in rows]

    def args(self, seqs: Sequence[int]) -> dict[int, str]:
        sql = "SELECT seq, args FROM {jobs} WHERE seq IN (SELECT value FROM {ints})"
        return dict(self.query(sql, self.array(seqs)))

    def start(self, seqs: Sequence[int], token: str, lease_until: int) -> None:
        self.execute(
            """UPDATE {jobs} SET state = 'running', token = ?, started_at = ?, lease_until = ?
            WHERE seq IN (SELECT value FROM {ints})""",
            token,
            self.now(),
            lease_until,
            self.array(seqs),
        )

    # Rows for the rules

    def rows(self, column: Literal["seq", "id"], values: Values) -> list[Row]:
        source = "{ints}" if column == "seq" else "{texts}"
        return self._rows(
            f"""SELECT {RULE_ROW} FROM {{jobs}} WHERE {column} IN (SELECT value FROM {source})
            {{for_update}}""",
            self.array(values),
        )

    def child_rows(self, parent: str, start: int, limit: int) -> list[Row]:
        return self._rows(
            f"""SELECT {RULE_ROW} FROM {{jobs}} WHERE parent = ? AND ordinal >= ?
            ORDER BY ordinal LIMIT ? {{for_update}}""",
            parent,
            start,
            limit,
        )

    def running_rows(self, token: str) -> list[Row]:
        return self._rows(
            f"SELECT {RULE_ROW} FROM {{jobs}} WHERE state = 'running' AND token = ? {{for_update}}",
            token,
        )

    def chore_rows(self, chore: Chore, at: int) -> list[Row]:
        return self._rows(
            f"""SELECT {RULE_ROW} FROM {{jobs}} WHERE {CHORES[chore]}
            {_CHORE_ORDER[chore]} LIMIT ? {{skip_locked}}""",
            at,
            STEP,
        )

    def chores(self) -> Chores:
        now = self.now()
        (row,) = self.query(
            f"""SELECT (SELECT MIN(wake_at) FROM {{jobs}} WHERE wake_at IS NOT NULL),
                EXISTS (SELECT 1 FROM {{jobs}} WHERE {CHORES["expired"]}),
                EXISTS (SELECT 1 FROM {{jobs}} WHERE {CHORES["lapsed"]}),
                EXISTS (SELECT 1 FROM {{jobs}} WHERE prune_at <= ?),
                EXISTS (SELECT 1 FROM {{entries}} WHERE prune_at <= ?)
                OR EXISTS (SELECT 1 FROM {{tallies}} WHERE minute > {CURRENT} AND minute < ?)
                OR EXISTS (SELECT 1 FROM {{tallies}} WHERE minute = {CURRENT} AND shard >= {SHARDS})
            """,
            *(now, now, now, now, now - HISTORY),
        )
        return Chores(now, *row)

    def prunable(self, limit: int) -> list[Prunable]:
        rows = self.query(
            """SELECT seq, queue, state, CASE WHEN flow IS NOT NULL THEN id END FROM {jobs}
            WHERE prune_at <= ? ORDER BY prune_at LIMIT ? {skip_locked}""",
            self.now(),
            limit,
        )
        return list(map(Prunable._make, rows))

    def stored_ids(self, ids: Sequence[str]) -> set[str]:
        sql = "SELECT id FROM {jobs} WHERE id IN (SELECT value FROM {texts})"
        return {id for (id,) in self.query(sql, self.array(ids))}

    def key_holders(self, keys: Sequence[str]) -> dict[str, str]:
        sql = """SELECT unique_key, id FROM {jobs}
            WHERE unique_key IN (SELECT value FROM {texts}) AND finished_at IS NULL"""
        return dict(self.query(sql, self.array(keys)))

    def group_heads(self, queue: str, groups: Sequence[str]) -> list[GroupHead]:
        members = "FROM {jobs} WHERE queue = ? AND group_name = v.value AND gate"
        rows = self.query(
            f"""SELECT head.seq, head.state, head.due_at, head.group_limit,
                (SELECT COUNT(*) {members} = {HOLDING}),
                CASE WHEN head.group_limit = 1 THEN 0 ELSE
                    (SELECT COUNT(CASE WHEN state = 'ready' THEN 1 END) {members} = {HOLDING}) END
            FROM {{texts}} CROSS JOIN {{jobs}} AS head
            WHERE head.seq = (SELECT seq {members} = {WAITING} ORDER BY due_at, seq LIMIT 1)""",
            *(queue, queue, self.array(groups), queue),
        )
        return list(starmap(GroupHead, rows))

    def has_wide_groups(self, queue: str) -> bool:
        sql = f"""SELECT 1 FROM {{jobs}}
            WHERE group_limit > 1 AND gate = {WAITING} AND queue = ? LIMIT 1"""
        return bool(self.query(sql, queue))

    def admit(self, seqs: Sequence[int]) -> None:
        self.execute(
            f"""UPDATE {{jobs}} SET state = 'ready', gate = {HOLDING}, due_at = ?, wake_at = NULL
            WHERE seq IN (SELECT value FROM {{ints}})""",
            self.now(),
            self.array(seqs),
        )

    def delete(self, seqs: Sequence[int]) -> None:
        self.execute("DELETE FROM {jobs} WHERE seq IN (SELECT value FROM {ints})", self.array(seqs))

    # Tallies and entries

    def counts(self, queue: str | None) -> dict[tuple[str, str], int]:
        only, parameters = ("AND queue = ?", [queue] * 3) if queue else ("", [])
        rows = self.query(
            f"""SELECT queue, state, SUM(amount) FROM {{tallies}} WHERE minute = {CURRENT} {only}
                GROUP BY queue, state
            UNION ALL SELECT queue, 'ready', COUNT(*) FROM {{jobs}} WHERE state = 'ready' {only}
                GROUP BY queue
            UNION ALL SELECT queue, 'running', COUNT(*) FROM {{jobs}} WHERE state = 'running' {only}
                GROUP BY queue""",
            *parameters,
        )
        return {(name, state): int(count) for name, state, count in rows}

    def running_count(self, queue: str) -> int:
        sql = "SELECT COUNT(*) FROM {jobs} WHERE state = 'running' AND queue = ?"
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
        sql = "SELECT name, value FROM {entries} WHERE kind = ? AND part = ''"
        if names is None:
            return list(starmap(Entry, self.query(sql, kind)))
        sql += " AND name IN (SELECT v.value FROM {texts})"
        return list(starmap(Entry, self.query(sql, kind, self.array(names))))

    def put_entry(
        self, kind: str, name: str, value: str, prune_at: int | None = None, part: str = ""
    ) -> None:
        self.execute(
            """INSERT INTO {entries} (kind, name, part, value, prune_at) VALUES (?, ?, ?, ?, ?)
            ON CONFLICT (kind, name, part)
            DO UPDATE SET value = excluded.value, prune_at = excluded.prune_at""",
            *(kind, name, part, value, prune_at),
        )

    def tidy(self) -> None:
        now = self.now()
        stale = "SELECT kind, name FROM {entries} WHERE prune_at <= ? LIMIT ? {skip_locked}"
        for kind, name in self.query(stale, now, STEP // 10):
            self.execute("DELETE FROM {entries} WHERE kind = ? AND name = ?", kind, name)
        old = f"DELETE FROM {{tallies}} WHERE minute > {CURRENT} AND minute < ?"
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
                """DELETE FROM {tallies} WHERE minute = ? AND queue = ? AND state = ?
                AND shard IN (SELECT value FROM {ints})""",
                *key,
                self.array(numbers),
            )
        if totals:
            self.tally(dict(sorted(totals.items())))

    # Reading for people

    def get(self, ids: Sequence[str]) -> list[Row]:
        sql = f"SELECT {WHOLE_ROW} FROM {{jobs}} WHERE id IN (SELECT value FROM {{texts}})"
        return self._rows(sql, self.array(ids))

    def children(self, parent: str, start: int, limit: int) -> list[Row]:
        return self._rows(
            f"""SELECT {WHOLE_ROW} FROM {{jobs}} WHERE parent = ? AND ordinal >= ?
            ORDER BY ordinal LIMIT ?""",
            *(parent, start, limit),
        )

    def find(self, query: Query, below: int | None, limit: int) -> list[Row]:
        filters = _given(
            {
                "seq < ?": below,
                "task = ?": query.task,
                "group_name = ?": query.group,
                "label = ?": query.label,
                "parent = ?": query.parent,
                "created_at >= ?": query.since,
                "created_at < ?": query.until,
            }
        )
        states = [state.value for state in query.states]
        if (states or query.queue) and query.label is None and query.parent is None:
            # by_state orders jobs only within a lane, so take the newest of each and merge.
            lanes = [
                {"state = ?": state, "queue = ?": queue, "lane = ?": lane}
                for state in states or [state.value for state in State]
                for queue, lane in self._lanes(state, query.queue)
            ]
        else:
            # The concatenation keeps a planner from choosing by_state over the narrower index.
            lanes = [_given({"{unindexed_queue} = ?": query.queue})]
            if states:
                listed = "{unindexed_state} IN (SELECT value FROM {texts})"
                lanes[0][listed] = self.array(states)
        seqs = [seq for lane in lanes for seq in self._newest(lane | filters, limit)]
        rows = self._rows(
            f"""SELECT {WHOLE_ROW} FROM {{jobs}} WHERE seq IN (SELECT value FROM {{ints}})
            ORDER BY seq DESC""",
            self.array(sorted(set(seqs), reverse=True)[:limit]),
        )
        return rows

    def _newest(self, filters: Mapping[str, Any], limit: int) -> list[int]:
        where = " AND ".join(filters) or "1 = 1"
        sql = f"SELECT seq FROM {{jobs}} WHERE {where} ORDER BY seq DESC LIMIT ?"
        return [seq for (seq,) in self.query(sql, *filters.values(), limit)]

    def _queues(self, state: str) -> Iterator[str]:
        """Hop through by_state from queue to queue, without reading the jobs between."""
        sql = "SELECT queue FROM {jobs} WHERE state = ? AND queue > ? ORDER BY queue LIMIT 1"
        queue = ""
        while queue := self._value(sql, state, queue):
            yield queue

    def _lanes(self, state: str, only: str | None) -> Iterator[tuple[str, int]]:
        sql = """SELECT lane FROM {jobs} WHERE state = ? AND queue = ? AND lane > ?
            ORDER BY lane LIMIT 1"""
        for queue in [only] if only else self._queues(state):
            lane = -1
            while (lane := self._value(sql, state, queue, lane)) is not None:
                yield queue, lane

    def ready_queues(self) -> list[str]:
        return list(self._queues(READY))

    def oldest_ready(self, queue: str) -> int | None:
        firsts = [
            self._value(
                f"""SELECT due_at FROM {{jobs}} WHERE {IS_READY[lane >= GROUPED]}
                AND queue = ? AND lane = ? ORDER BY {READY_ORDER[lane >= GROUPED]} LIMIT 1""",
                queue,
                lane,
            )
            for _, lane in self._lanes(READY, queue)
        ]
        return min((due_at for due_at in firsts if due_at is not None), default=None)

    def next_due(self, queues: Sequence[str]) -> int | None:
        wake_at: int | None = self._value(
            """SELECT wake_at FROM {jobs} WHERE wake_at IS NOT NULL
            AND queue IN (SELECT value FROM {texts}) ORDER BY wake_at LIMIT 1""",
            self.array(queues),
        )
        return wake_at

    def groups(self, queue: str, after: str | None, limit: int) -> list[GroupStats]:
        rows = self.query(
            f"""SELECT name, holders, (
                    SELECT group_limit FROM {{jobs}} WHERE queue = ?
                    AND group_name = name AND gate = last_gate ORDER BY due_at, seq LIMIT 1
                ), members - holders
            FROM (
                SELECT group_name AS name, COUNT(*) AS members, MAX(gate) AS last_gate,
                    COUNT(CASE WHEN gate = {HOLDING} THEN 1 END) AS holders
                FROM {{jobs}} WHERE queue = ? AND group_name > ? AND gate >= {HOLDING}
                GROUP BY group_name ORDER BY group_name LIMIT ?
            ) AS page ORDER BY name""",
            *(queue, queue, after or "", limit),
        )
        return list(starmap(GroupStats, rows))


def _given(filters: dict[str, Any]) -> dict[str, Any]:
    return {condition: value for condition, value in filters.items() if value is not None}
