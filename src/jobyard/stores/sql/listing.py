"""The reads for people that every SQL dialect shares: whole rows, not locked."""

from collections.abc import Iterator, Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any

from jobyard.model.records import GroupStats, Query
from jobyard.model.states import State
from jobyard.stores.sql.statements import READY_IN, READY_ORDER, Statements
from jobyard.stores.transactional.rows import COLUMNS, GROUPED, HOLDING, READY, Row

WHOLE_ROW = ", ".join(COLUMNS)


class Listing(Statements):
    def get(self, ids: Sequence[str]) -> list[Row]:
        sql = f"SELECT {WHOLE_ROW} FROM {{by_id}} WHERE id {{in_texts}}"
        return self._rows(sql, self.array(ids))

    def children(self, parent: str, start: int, limit: int) -> list[Row]:
        return self._rows(
            f"""SELECT {WHOLE_ROW} FROM {{by_parent}} WHERE parent = ? AND ordinal >= ?
            ORDER BY ordinal LIMIT ?""",
            *(parent, start, limit),
        )

    def find(self, query: Query, below: int | None, limit: int) -> list[Row]:
        found: list[Row] = []
        # Between the two reads a job may go or move on. A short page would pass for the last.
        while wanted := limit - len(found):
            seqs = self._matching(query, below, wanted)
            sql = f"SELECT {WHOLE_ROW} FROM {{by_seq}} WHERE seq {{in_ints}}"
            rows = self._rows(sql, self.array(seqs)) if seqs else []
            found += [row for row in rows if not query.states or row.state in query.states]
            if len(seqs) < wanted:
                break
            below = seqs[-1]
        return sorted(found, key=attrgetter("seq"), reverse=not query.oldest_first)

    def _matching(self, query: Query, cursor: int | None, limit: int) -> list[int]:
        filters = _given(
            {
                "task = ?": query.task,
                "group_name = ?": query.group,
                "label = ?": query.label,
                "parent = ?": query.parent,
                "created_at >= ?": query.since,
                "created_at < ?": query.until,
            }
        )
        states = [state.value for state in query.states]
        source, order = "{jobs}", "seq"
        if (states or query.queue) and query.label is None and query.parent is None:
            # by_state orders jobs only within a lane, so take the first of each and merge.
            source, order = "{by_state}", "{place}"
            lanes = [
                {"state = ?": state, "queue = ?": queue, "lane = ?": lane}
                for state in states or [state.value for state in State]
                for queue, lane in self._lanes(state, query.queue)
            ]
        else:
            # A planner must not choose by_state over the narrower index.
            if query.label is not None:
                source, order = "{by_label}", "{place}"
            elif query.parent is not None:
                source, order = "{by_parent}", "{place}"
            lanes = [_given({"{unindexed_queue} = ?": query.queue})]
            if states:
                listed = "{unindexed_state} {in_texts}"
                lanes[0][listed] = self.array(states)
        past, direction = (">", "ASC") if query.oldest_first else ("<", "DESC")
        filters |= _given({f"{order} {past} ?": cursor})
        seqs: set[int] = set()
        for lane in lanes:
            conditions = lane | filters
            where = " AND ".join(conditions) or "1 = 1"
            sql = f"SELECT seq FROM {source} WHERE {where} ORDER BY {order} {direction} LIMIT ?"
            seqs.update(seq for (seq,) in self.query(sql, *conditions.values(), limit))
        return sorted(seqs, reverse=not query.oldest_first)[:limit]

    def _queues(self, state: str) -> Iterator[str]:
        """Hop through by_state from queue to queue, without reading the jobs between."""
        sql = "SELECT queue FROM {by_state} WHERE state = ? AND queue > ? ORDER BY queue LIMIT 1"
        queue = ""
        while queue := self._value(sql, state, queue):
            yield queue

    def _lanes(self, state: str, only: str | None) -> Iterator[tuple[str, int]]:
        sql = """SELECT lane FROM {by_state} WHERE state = ? AND queue = ? AND lane > ?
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
                f"""SELECT due_at FROM {READY_IN[lane >= GROUPED]} = ?
                AND lane = ? ORDER BY {READY_ORDER[lane >= GROUPED]} LIMIT 1""",
                queue,
                lane,
            )
            for _, lane in self._lanes(READY, queue)
        ]
        return min((due_at for due_at in firsts if due_at is not None), default=None)

    def next_due(self, queues: Sequence[str]) -> int | None:
        wake_at: int | None = self._value(
            """SELECT wake_at FROM {by_wake} WHERE wake_at IS NOT NULL
            AND queue {in_texts} ORDER BY wake_at LIMIT 1""",
            self.array(queues),
        )
        return wake_at

    def groups(self, queue: str, after: str | None, limit: int) -> list[GroupStats]:
        rows = self.query(
            f"""SELECT name, holders, (
                    SELECT group_limit FROM {{by_group}} WHERE queue = ?
                    AND group_name = name AND gate = last_gate ORDER BY due_at, seq LIMIT 1
                ), members - holders
            FROM (
                SELECT group_name AS name, COUNT(*) AS members, MAX(gate) AS last_gate,
                    COUNT(CASE WHEN gate = {HOLDING} THEN 1 END) AS holders
                FROM {{by_group}} WHERE queue = ? AND group_name > ? AND gate >= {HOLDING}
                GROUP BY group_name ORDER BY group_name LIMIT ?
            ) AS page ORDER BY name""",
            *(queue, queue, after or "", limit),
        )
        return list(starmap(GroupStats, rows))


def _given(filters: dict[str, Any]) -> dict[str, Any]:
    return {condition: value for condition, value in filters.items() if value is not None}
