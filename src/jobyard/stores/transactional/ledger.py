"""The rows that one transaction has loaded and changed, written back in batches."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import json

from jobyard.model.states import FINAL
from jobyard.model.times import MINUTE
from jobyard.stores.transactional.rows import LIVE, Flow, Row, encode_flow
from jobyard.stores.transactional.tables import CURRENT, Tables


class OpenFlow(Flow):
    holds_cause: bool = False
    """A job within has started follow-ups, so the whole flow is kept for them to read it."""


_decode_flow = json.Decoder(OpenFlow).decode


class Ledger:
    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.now = tables.now()
        self._rows: dict[str, Row] = {}
        self._flows: dict[str, OpenFlow] = {}
        self._changes: dict[int, dict[str, Any]] = {}
        self._tally: defaultdict[tuple[int, str, str], int] = defaultdict(int)

    def adopt(self, rows: Iterable[Row]) -> list[Row]:
        """The same jobs as this transaction sees them, which may be ahead of the database."""
        return [self._rows.setdefault(row.id, row) for row in rows]

    def load(self, ids: Sequence[str]) -> dict[str, Row]:
        if missing := [id for id in ids if id not in self._rows]:
            self.adopt(self.tables.rows("id", missing))
        return {id: self._rows[id] for id in ids if id in self._rows}

    def parent_of(self, row: Row) -> Row | None:
        return self.load([row.parent]).get(row.parent) if row.parent else None

    def flow(self, row: Row) -> OpenFlow:
        """The row's flow, to be changed in place."""
        if row.id not in self._flows:
            assert row.flow is not None
            self._flows[row.id] = _decode_flow(row.flow)
        return self._flows[row.id]

    def change(self, row: Row, **fields: Any) -> None:
        if "state" in fields:
            self.moved(row.queue, row.state, fields["state"])
        for name, value in fields.items():
            setattr(row, name, value)
        self.write(row.seq, fields)

    def write(self, seq: int, fields: dict[str, Any]) -> None:
        """Change a job without loading it."""
        earlier = self._changes.setdefault(seq, fields)
        if earlier is not fields:
            earlier.update(fields)

    def moved(self, queue: str, old: str | None, new: str | None, count: int = 1) -> None:
        if old and old not in LIVE:
            self._tally[CURRENT, queue, old] -= count
        if new and new not in LIVE:
            self._tally[CURRENT, queue, new] += count
            if new in FINAL:
                self._tally[self.now - self.now % MINUTE, queue, new] += count

    def flush(self) -> None:
        for id, flow in self._flows.items():
            row, encoded = self._rows[id], encode_flow(flow)
            if encoded != row.flow:
                self.change(row, flow=encoded)
        batches: defaultdict[tuple[str, ...], list[tuple[Any, ...]]] = defaultdict(list)
        for seq, fields in self._changes.items():
            batches[tuple(fields)].append((*fields.values(), seq))
        self._changes = {}
        for columns, changes in batches.items():
            self.tables.update(columns, changes)

    def close(self) -> None:
        self.flush()
        # Sorted, so that two transactions take the tallies' locks in the same order.
        if changes := {key: count for key, count in sorted(self._tally.items()) if count}:
            self.tables.tally(changes)
