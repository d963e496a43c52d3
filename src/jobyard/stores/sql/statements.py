"""The layout that every SQL dialect shares, and how its statements are written.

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
from collections.abc import Sequence
from itertools import starmap
from typing import Any

from jobyard.stores.transactional.rows import GROUPED, Row
from jobyard.stores.transactional.tables import Tables

Values = Sequence[int] | Sequence[str]

INDEXES = (
    *("by_seq", "by_id", "by_state", "by_prune", "by_wake", "by_expiry"),
    *("by_turn", "by_group", "by_width", "by_parent", "by_key", "by_label"),
)

# By whether the jobs are grouped. `READY_IN` goes after FROM, and before `= <the queue>`.
READY_IN = {
    False: f"{{by_state}} WHERE state = 'ready' AND lane < {GROUPED} AND queue",
    True: f"{{by_turn}} WHERE state = 'ready' AND lane >= {GROUPED} AND {{turn_queue}}",
}
READY_BEFORE_LANE = {
    False: "{by_state} WHERE state = 'ready' AND lane < ? AND queue",
    True: f"""{{by_turn}} WHERE state = 'ready' AND lane >= {GROUPED} AND lane < ?
        AND {{turn_queue}}""",
}
READY_PLACE = {False: "{place}", True: "{turn_at}"}
READY_ORDER = {False: "lane, {place}", True: "lane, {turn_at}, seq"}


def usual_words(jobs: str, tallies: str, entries: str) -> dict[str, str]:
    """The words for these tables, of which a dialect replaces what it must.

    It adds three that take one parameter, prepared by `array`: `{in_ints}` and `{in_texts}` test
    membership, and `{texts}` is a table `v` with one column, `value`.
    """
    return {
        "jobs": jobs,
        "tallies": tallies,
        "entries": entries,
        # The jobs, to be read through that index.
        **dict.fromkeys(INDEXES, jobs),
        "from_by_seq": f"FROM {jobs}",
        "from_tallies_by_key": f"FROM {tallies}",
        # Columns as an index holds them: `place` in by_state and by_label.
        "place": "seq",
        "expiry": "expires_at",
        "held_key": "unique_key",
        "turn_at": "due_at",
        "turn_queue": "queue",
        "wide_queue": "queue",
        # Columns that must not draw a planner to by_state.
        "unindexed_state": "state",
        "unindexed_queue": "queue",
        "for_update": "FOR UPDATE",
        "skip_locked": "FOR UPDATE SKIP LOCKED",
        "replacing_entry": """ON CONFLICT (kind, name, part)
            DO UPDATE SET value = excluded.value, prune_at = excluded.prune_at""",
    }


def numbered(sql: str) -> str:
    """With `$1`, `$2` and so on for its `?`."""
    first, *pieces = sql.split("?")
    return first + "".join(f"${number}{piece}" for number, piece in enumerate(pieces, 1))


class Statements(Tables):
    @abstractmethod
    def query(self, sql: str, *parameters: Any) -> list[Any]:
        """Run a statement and return its rows as tuples."""

    @abstractmethod
    def execute(self, sql: str, *parameters: Any) -> object:
        """Run a statement, now or before the next query or the commit."""

    @abstractmethod
    def array(self, values: Values) -> Any: ...

    def _value(self, sql: str, *parameters: Any) -> Any:
        rows = self.query(sql, *parameters)
        return rows[0][0] if rows else None

    def _rows(self, sql: str, *parameters: Any) -> list[Row]:
        return list(starmap(Row, self.query(sql, *parameters)))
