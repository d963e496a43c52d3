"""The rows that one transaction has loaded and changed, and what those changes have set off."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import json

from jobyard.model.fields import StoredJob
from jobyard.model.job_records import Record
from jobyard.model.records import Declared, NewJob, Retention, Route
from jobyard.model.states import FINAL
from jobyard.model.times import MINUTE
from jobyard.stores.contract import MAX_BATCH
from jobyard.stores.entries import EntryKind
from jobyard.stores.queues import STORED
from jobyard.stores.rules.database import CURRENT, MemberRange, RecordRange, Transaction
from jobyard.stores.rules.rows import COUNTED_BY_ROWS

_BUDGET_PER_JOB = 10


class UnitOfWork:
    """Rules change rows in memory, and `flush` writes the changes in batches.

    A rule only notes its consequences here. `flows.conclude` then works through them in batches.
    """

    def __init__(self, transaction: Transaction, retention: Retention) -> None:
        self.transaction = transaction
        self.retention = retention
        self._now = 0
        self.ended_members: list[tuple[StoredJob, bool]] = []
        """Jobs whose flow has yet to hear of their ending, and whether that started follow-ups."""
        self.flows_to_advance = OrderedDict[str, StoredJob]()
        self.children: list[NewJob] = []
        """The jobs of the specs that tasks have returned."""
        self.follow_ups: list[NewJob] = []
        self.causes: dict[str, str] = {}
        """By the id of each follow-up: the id of the job whose ending added it."""
        self.groups_to_fill: defaultdict[str, set[str]] = defaultdict(set)
        """By queue: the groups that may have a slot to give."""
        self.keys_to_pass: set[str] = set()
        """Unique keys whose successor may now start."""
        self.ended_ticks: list[StoredJob] = []
        """Jobs of schedules that have ended."""
        self.new_records: list[Record] = []
        self.dropped_records: list[RecordRange] = []
        self.first_signals: dict[int, Record] = {}
        """By seq: the oldest unread signal of the topic that a job asks for."""
        self.budget = MAX_BATCH
        """How many more members it may visit."""
        self.cut_short = False
        """A flow has run out of that budget."""
        self.without_capacity: set[str] = set()
        """Queues that are known to have none, and so need no count of their `STORED` jobs."""
        self._on_failure: dict[str, list[NewJob]] | None = None
        self._routes: dict[str, Route] | None = None
        self._rows: dict[str, StoredJob] = {}
        self._members: dict[tuple[str, int], StoredJob] = {}
        self._changes: dict[int, dict[str, Any]] = {}
        self._counts: defaultdict[tuple[int, str, str], int] = defaultdict(int)

    @property
    def now(self) -> int:
        """It is read when first needed, by when another statement may have brought it."""
        if not self._now:
            self._now = self.transaction.now()
        return self._now

    def follow_clock(self) -> None:
        """A lock has moved the transaction's clock on."""
        self._now = 0

    def track(self, rows: Iterable[StoredJob]) -> list[StoredJob]:
        """The same jobs as this transaction sees them, which may be ahead of the database."""
        tracked = [self._rows.setdefault(row.id, row) for row in rows]
        self._members |= {(row.parent, row.position): row for row in tracked if row.parent}
        return tracked

    def allow_for(self, jobs: int) -> None:
        """Add to the budget, so that a batch of small flows is not cut short."""
        self.budget += _BUDGET_PER_JOB * jobs

    def load(self, ids: Sequence[str]) -> dict[str, StoredJob]:
        if missing := [id for id in ids if id not in self._rows]:
            self.track(self.transaction.lock_by_id(missing))
        return {id: self._rows[id] for id in ids if id in self._rows}

    def lock_rows(
        self, seqs: Iterable[int], *, wait: bool
    ) -> tuple[dict[int, StoredJob], set[int]]:
        """The jobs by seq, and the seqs of those that it has only read, as others have them."""
        wanted = sorted(set(seqs))
        locked = self.transaction.lock_by_seq(wanted, wait=wait) if wanted else []
        rows = {row.seq: row for row in locked}
        missing = [] if wait else [seq for seq in wanted if seq not in rows]
        busy = {row.seq: row for row in self.transaction.peek(missing)} if missing else {}
        return rows | busy, set(busy)

    def load_unless_busy(self, ids: Sequence[str]) -> tuple[list[StoredJob], set[str]]:
        """As `lock_rows` without waiting, by id, for jobs that have no parent."""
        seqs = [one.seq for one in self.transaction.ancestors(ids).values()]
        rows, busy = self.lock_rows(seqs, wait=False)
        others = [row for seq, row in rows.items() if seq in busy]
        free = self.track(row for seq, row in rows.items() if seq not in busy)
        return free + others, {row.id for row in others}

    def parent_of(self, row: StoredJob) -> StoredJob | None:
        return self.load([row.parent]).get(row.parent) if row.parent else None

    def load_with_flows(self, ids: Sequence[str]) -> dict[str, StoredJob]:
        """As `load`. It first locks the flows above the jobs, which have lower seqs."""
        seqs = sorted(one.seq for one in self.transaction.ancestors(ids).values())
        self.track(self.transaction.lock_by_seq(seqs) if seqs else ())
        return {id: self._rows[id] for id in ids if id in self._rows}

    def lock_flows_above(self, ids: Sequence[str], *, wait: bool) -> set[str]:
        """Returns the ids of those jobs whose flow is busy, unless it is to `wait`."""
        if not ids or self.transaction.is_only_writer:
            return set()
        ancestors = self.transaction.ancestors(ids)
        tops: dict[str, str] = {}
        for id, one in sorted(ancestors.items(), key=lambda item: item[1].seq):
            if one.parent in ancestors:  # A flow has a lower seq than its members.
                tops[id] = tops.get(one.parent, one.parent)
        if seqs := sorted({ancestors[top].seq for top in tops.values()}):
            self.track(self.transaction.lock_by_seq(seqs, wait=wait))
        inner = {one.parent for one in ancestors.values()}.intersection(tops)
        self.load([id for id in inner if id and tops[id] in self._rows])
        busy = () if wait else ids
        return {id for id in busy if id in tops and tops[id] not in self._rows}

    def missing_members(self, flow: StoredJob, limit: int) -> MemberRange | None:
        """What it has yet to load of so many members, from the flow's `next_member` on."""
        end = min(flow.size, flow.next_member + limit)
        for position in range(flow.next_member, end):
            if (flow.id, position) not in self._members:
                return MemberRange(flow.id, position, end - position)
        return None

    def members(self, flow: StoredJob, limit: int) -> list[StoredJob]:
        """Those of the same members that it has loaded."""
        positions = range(flow.next_member, min(flow.size, flow.next_member + limit))
        return [row for at in positions if (row := self._members.get((flow.id, at)))]

    def change(self, row: StoredJob, **fields: Any) -> None:
        if "state" in fields:
            self.count_move(row.queue, row.state, fields["state"])
        for name, value in fields.items():
            setattr(row, name, value)
        self.change_unloaded(row.seq, fields)

    def change_unloaded(self, seq: int, fields: dict[str, Any]) -> None:
        earlier = self._changes.setdefault(seq, fields)
        if earlier is not fields:
            earlier.update(fields)

    def count_move(self, queue: str, old: str | None, new: str | None, count: int = 1) -> None:
        """Note that jobs have gone from one state to another. None is outside the store."""
        if not (old and new) and queue not in self.without_capacity:
            self.count_stored(queue, count if new else -count)
        if old and old not in COUNTED_BY_ROWS:
            self._counts[CURRENT, queue, old] -= count
        if new and new not in COUNTED_BY_ROWS:
            self._counts[CURRENT, queue, new] += count
            if new in FINAL:
                self._counts[self.now - self.now % MINUTE, queue, new] += count

    def count_stored(self, queue: str, count: int) -> None:
        self._counts[CURRENT, queue, STORED] += count

    def entry(self, kind: EntryKind, name: str, part: str = "") -> str | None:
        entry = self.transaction.entries(kind, [name], part).get(name)
        return entry.value if entry else None

    def use_declared_retention(self) -> None:
        """Keep jobs as long as the workers do. The caller may not even have the app."""
        if stored := self.entry(EntryKind.DECLARED, Declared.RETENTION):
            self.retention = json.decode(stored, type=Retention)

    def on_failure_of(self, task: str) -> list[NewJob] | None:
        if self._on_failure is None:
            stored = self.entry(EntryKind.DECLARED, Declared.ON_FAILURE)
            self._on_failure = json.decode(stored or "{}", type=dict[str, list[NewJob]])
        return self._on_failure.get(task)

    def may_rerun(self, task: str) -> bool:
        if self._routes is None:
            stored = self.entry(EntryKind.DECLARED, Declared.ROUTES)
            self._routes = json.decode(stored or "{}", type=dict[str, Route])
        return task not in self._routes or self._routes[task].rerun

    def flush(self) -> None:
        batches: defaultdict[tuple[str, ...], list[tuple[Any, ...]]] = defaultdict(list)
        for seq, fields in self._changes.items():
            batches[tuple(fields)].append((*fields.values(), seq))
        self._changes = {}
        for names, changes in batches.items():
            self.transaction.update(names, changes)
        if self.dropped_records:
            self.transaction.delete_records(self.dropped_records)
            self.dropped_records = []
        if self.new_records:
            self.transaction.insert_records(self.new_records)
            self.new_records = []

    def close(self) -> None:
        self.flush()
        # They are sorted so that two transactions lock the counts in the same order.
        if changes := {key: count for key, count in sorted(self._counts.items()) if count}:
            self.transaction.add_counts(changes)
