"""The rules' `Transaction`, as the statements of queries.sql. A dialect runs them."""

import os
import random
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from operator import attrgetter
from types import GenericAlias
from typing import Any

from msgspec import convert, defstruct, json, structs, to_builtins

from jobyard.model.fields import JobTemplate, StopRequest, StoredJob
from jobyard.model.job_records import Record, RecordKind
from jobyard.model.records import ClaimedJob, ClaimWindow, NewJob
from jobyard.model.states import Pool
from jobyard.stores.admission import SHORT_FIELDS, Conflicts, Wanted
from jobyard.stores.contract import HISTORY, MAX_BATCH
from jobyard.stores.entries import GROUP_KINDS, Entry, EntryKind, GroupEntries, WholeEntry
from jobyard.stores.migrations import CURRENT_VERSION, finished_version
from jobyard.stores.rules.database import (
    CURRENT,
    UNREAD_FIELDS,
    Ancestor,
    Candidates,
    CountChanges,
    EntryChanges,
    Group,
    GroupHead,
    Groups,
    Line,
    MemberRange,
    Overdue,
    PendingMaintenance,
    Prunable,
    QueueUse,
    ReadyRange,
    RecordKey,
    RecordRange,
    Snapshot,
    Transaction,
    WaitingJob,
    entry_scope,
    group_scope,
)
from jobyard.stores.rules.rows import COLUMNS
from jobyard.stores.sql.statements import FOR_RULES

SHARDS = 16
"""Transactions spread their counts over this many rows. One that belongs to a caller must lock
none, so it inserts a row under a random higher shard, which `vacuum_metadata` later folds in."""

NO_LIMIT = 2**62

UNGROUPED = (1,)
"""The `group_limit` of a `ClaimedJob` that has no group."""

# A JSON value holds 256 MiB in PostgreSQL, and one batch of endings may add more follow-ups.
_LARGEST_BATCH = 32 * 2**20


class _Row(StoredJob, array_like=True):
    """A `StoredJob` that is read from the columns in their order."""


_LockedRow = defstruct(
    "_LockedRow",
    [
        (field.name, field.type, None)
        for field in sorted(structs.fields(StoredJob), key=lambda one: one.name in UNREAD_FIELDS)
    ],
    namespace={"is_flow": StoredJob.is_flow, "first_member": StoredJob.first_member},
    array_like=True,
    gc=False,
)
"""The same with the `UNREAD_FIELDS` last, so that a `lock_` statement can leave them out."""

_ROWS, _LOCKED_ROWS = list[_Row], GenericAlias(list, _LockedRow)


Call = tuple[str, dict[str, Any]]
"""A statement and its parameters."""


class SqlTransaction(Transaction):
    """A dialect adds `now`, `insert`, `update` and `complete`, and these two.

    It ignores scopes, as a database with one writer may.
    """

    location: str

    @abstractmethod
    def query(self, statement: str, /, **parameters: Any) -> list[Any]:
        """Run a statement, and return its rows as tuples."""

    @abstractmethod
    def execute(self, statement: str, /, **parameters: Any) -> object:
        """Run a statement, now or together with the next query or the commit."""

    def query_all(self, calls: Sequence[Call]) -> list[list[Any]]:
        """Run statements one after another, in one round trip."""
        return [self.query(statement, **parameters) for statement, parameters in calls]

    def value(self, statement: str, /, **parameters: Any) -> Any:
        rows = self.query(statement, **parameters)
        return rows[0][0] if rows else None

    def jobs(self, statement: str, /, **parameters: Any) -> list[StoredJob]:
        return jobs_of(statement, self.query(statement, **parameters))

    def expect_locks(self) -> None:
        """No lock is wider than its scope, so none need be taken early."""

    def lock(self, scopes: Collection[str]) -> None:
        """The one writer has every scope."""

    def _try_locks(
        self, scopes: Sequence[str], calls: Sequence[Call]
    ) -> tuple[set[str], list[list[Any]]]:
        """Lock the scopes that are free, and then run the calls. Also returns the busy scopes."""
        return set(), self.query_all(calls)

    def find_conflicts(self, wanted: Wanted) -> Conflicts:
        return conflicts_of(self.query("find_conflicts", **wanted._asdict()), self.location)

    # Claiming

    def snapshot(self, queues: Sequence[str], most: int) -> Snapshot:
        uses, ranges = self.query_all(snapshot_calls(queues, most))
        return snapshot_of(self.now(), uses, ranges)

    def lock_queues(self, queues: Sequence[str]) -> dict[str, QueueUse]:
        return self._lock_queues(queues)[0]

    def _lock_queues(
        self, queues: Sequence[str], *more: Call
    ) -> tuple[dict[str, QueueUse], list[list[Any]]]:
        """The uses of the free queues, and the rows of each of `more`."""
        scopes = {queue: f"queue {queue}" for queue in queues}
        call = ("queue_uses", {"queues": list(queues)})
        busy, (rows, *answers) = self._try_locks(list(scopes.values()), [call, *more])
        free = [row for row in rows if row[0] and scopes[row[0]] not in busy]
        return {row[0]: QueueUse(*row[1:]) for row in free}, answers

    def lock_ready(self, limits: Mapping[ReadyRange, int], token: str, now: int) -> Candidates:
        calls: list[Call] = [
            (
                "lock_ready_grouped" if is_grouped else "lock_ready",
                {"queue": queue, "pool": pool.value, "limit": limit, "now": now},
            )
            for (queue, is_grouped, pool), limit in limits.items()
        ]
        return self._candidates(limits, calls, token)

    def lock_window(
        self, window: ClaimWindow, limits: Mapping[ReadyRange, int], token: str, now: int
    ) -> Candidates:
        shared = structs.asdict(window) | {"now": now}
        calls: list[Call] = [
            ("lock_ready_in_window", shared | {"pool": ready.pool.value, "limit": limit})
            for ready, limit in limits.items()
        ]
        return self._candidates(limits, calls, token)

    def _candidates(
        self, ranges: Iterable[ReadyRange], calls: list[Call], token: str
    ) -> Candidates:
        found = {}
        for ready, rows in zip(ranges, self.query_all(calls), strict=True):
            unread = () if ready.is_grouped else UNGROUPED
            found[ready] = self._claimed(rows, (*unread, ready.queue, token))
        return found

    def _claimed(self, rows: list[Any], shared: tuple[Any, ...]) -> list[ClaimedJob]:
        """Each row begins with the dialect's `claimed_columns`. `shared` has the last fields."""
        return [ClaimedJob(*row + shared) for row in rows]

    def args(self, seqs: Sequence[int]) -> dict[int, str]:
        return dict(self.query("args", seqs=seqs))

    def start(self, seqs: Sequence[int], token: str, lease_until: int) -> None:
        self.execute("start", seqs=seqs, token=token, now=self.now(), lease_until=lease_until)

    # Groups

    def _heads(
        self, groups: Groups, more: Sequence[Call] = ()
    ) -> tuple[list[Group], dict[str, list[Any]], list[list[Any]]]:
        """The busy groups, the others' rows of `group_heads` by queue, and those of `more`."""
        locked = {} if self.is_only_writer else groups
        scopes = {group_scope(q, name): (q, name) for q in locked for name in locked[q]}
        calls: list[Call] = [
            ("group_heads", {"queue": queue, "groups": sorted(groups[queue])}) for queue in groups
        ]
        busy_scopes, answers = self._try_locks(list(scopes), [*calls, *more])
        heads = dict(zip(groups, answers, strict=False))
        if busy := {scopes[scope] for scope in busy_scopes}:
            heads = {q: [row for row in heads[q] if (q, row[0]) not in busy] for q in heads}
        return list(busy), heads, answers[len(groups) :]

    def lock_groups(self, groups: Groups) -> dict[str, list[GroupHead]]:
        busy, heads, _ = self._heads(groups)
        if busy:
            self.note_unfilled(busy)
        return {queue: list(map(GroupHead._make, rows)) for queue, rows in heads.items()}

    def note_unfilled(self, groups: Sequence[Group]) -> None:
        entry = Entry(json.encode(groups).decode(), expires_at=None)
        self.put_entries({(EntryKind.UNFILLED, os.urandom(12).hex(), ""): entry})

    def group_entries(self, groups: Groups) -> GroupEntries:
        calls = _group_calls(groups)
        return _group_entries_of(calls, self.query_all(calls))

    def lock_group_entries(self, groups: Groups) -> tuple[set[Group], GroupEntries]:
        return self._lock_group_entries(groups)[:2]

    def _lock_group_entries(
        self, groups: Groups, *more: Call
    ) -> tuple[set[Group], GroupEntries, list[list[Any]]]:
        """It also returns the rows of each of `more`."""
        locked, calls = {} if self.is_only_writer else groups, _group_calls(groups)
        scopes = {
            group_scope(queue, name): (queue, name) for queue in locked for name in locked[queue]
        }
        busy, answers = self._try_locks(list(scopes), [*calls, *more])
        entries = _group_entries_of(calls, answers)
        return {scopes[scope] for scope in busy}, entries, answers[len(calls) :]

    def lock_throttled(self, queue: str, first: str, last: str | None) -> list[StoredJob]:
        statement = "lock_throttled" if last is None else "lock_throttled_of_group"
        return self.jobs(statement, queue=queue, first=first, limit=MAX_BATCH)

    def take_unfilled_groups(self) -> list[Group]:
        stored = dict(self.query("lock_unfilled", limit=MAX_BATCH))
        if stored:
            self.execute("delete_entries", kind=EntryKind.UNFILLED, names=list(stored))
        return [group for text in stored.values() for group in json.decode(text, type=list[Group])]

    def lock_lines(self, limits: Mapping[Group, int], token: str) -> dict[Group, Line]:
        groups, calls = defaultdict[str, list[str]](list), list[Call]()
        for (queue, name), limit in limits.items():
            groups[queue].append(name)
            calls.append(("line", {"queue": queue, "group": name, "limit": limit}))
        _, heads, answers = self._heads(groups, calls)
        rows_of, lines = dict(zip(limits, answers, strict=True)), {}
        for queue in heads:
            for head in map(GroupHead._make, heads[queue]):
                rows = rows_of[queue, head.group]
                jobs = self._claimed([row[:-4] for row in rows], (queue, token))
                waiting = [WaitingJob(job, *row[-4:]) for job, row in zip(jobs, rows, strict=True)]
                lines[queue, head.group] = Line(head.holders, head.ready_holders, waiting)
        return lines

    def give_slots(self, seqs: Sequence[int], state: str) -> None:
        self.execute("give_slots", seqs=seqs, state=state, now=self.now())

    # Any other change of a job

    def ancestors(self, ids: Sequence[str]) -> dict[str, Ancestor]:
        rows = self.query("ancestors", ids=list(ids))
        return {id: Ancestor(seq, parent) for id, seq, parent in rows}

    def lock_by_seq(self, seqs: Sequence[int], *, wait: bool = True) -> list[StoredJob]:
        return self.jobs("lock_by_seq" if wait else "lock_free_by_seq", seqs=list(seqs))

    def peek(self, seqs: Sequence[int]) -> list[StoredJob]:
        return self.jobs("peek", seqs=list(seqs))

    def lock_by_id(self, ids: Sequence[str]) -> list[StoredJob]:
        return self.jobs("lock_by_id", ids=list(ids))

    def lock_members(self, ranges: Sequence[MemberRange]) -> list[StoredJob]:
        answers = self.query_all([("lock_members", one._asdict()) for one in ranges])
        return jobs_of("lock_members", [row for rows in answers for row in rows])

    def lock_running(self, token: str) -> list[StoredJob]:
        return self.jobs("lock_running", token=token)

    def lock_overdue(self, how: Overdue, at: int) -> list[StoredJob]:
        return self.jobs(f"lock_{how}", at=at, limit=MAX_BATCH)

    def lock_prunable(self, limit: int) -> list[Prunable]:
        return list(starmap(Prunable, self.query("lock_prunable", now=self.now(), limit=limit)))

    def pending_maintenance(self) -> PendingMaintenance:
        now = self.now()
        rows = self.query(
            "pending_maintenance", now=now, oldest_minute=now - HISTORY, shards=SHARDS
        )
        return PendingMaintenance(now, *rows[0])

    def delete(self, seqs: Sequence[int]) -> None:
        self.execute("delete_jobs", seqs=seqs)

    # Records

    def records(self, seqs: Sequence[int], kinds: Sequence[RecordKind]) -> list[Record]:
        return convert(self.query("records", seqs=list(seqs), kinds=list(kinds)), list[Record])

    def first_records(self, keys: Sequence[RecordKey]) -> list[Record]:
        answers = self.query_all([("first_record", key._asdict()) for key in keys])
        return convert([row for rows in answers for row in rows], list[Record])

    def insert_records(self, records: Sequence[Record]) -> None:
        for batch in json_batches(records):
            self.execute("insert_records", rows=batch.decode())

    def delete_records(self, ranges: Sequence[RecordRange]) -> None:
        for one in ranges:
            self.execute("delete_records", **one._asdict())

    def delete_all_records(self, seqs: Sequence[int]) -> None:
        self.execute("delete_all_records", seqs=seqs)

    # Counts and entries

    def add_counts(self, changes: CountChanges) -> None:
        shard = self._shard()
        for (minute, queue, state), amount in changes.items():
            key = {"minute": minute, "queue": queue, "state": state, "shard": shard}
            self.execute("add_count", **key, amount=amount)

    def _shard(self) -> int:
        return random.randrange(SHARDS)

    def counts(self, queue: str | None) -> dict[tuple[str, str], int]:
        return counts_of(self.query("counts_of_queue" if queue else "counts", queue=queue))

    def stored_counts(self, queues: Sequence[str]) -> dict[tuple[str, str], int]:
        return counts_of(self.query("stored_counts", queues=list(queues)))

    def entries(
        self, kind: EntryKind, names: Sequence[str] | None, part: str = ""
    ) -> dict[str, Entry]:
        statement = "entries" if names is None else "named_entries"
        rows = self.query(statement, kind=kind, names=list(names or ()), part=part)
        return {name: Entry(value, expires_at) for name, value, expires_at in rows}

    def entries_after(self, kind: EntryKind, name: str, part: str, limit: int) -> list[WholeEntry]:
        rows = self.query("entries_after", kind=kind, name=name, part=part, limit=limit)
        return [WholeEntry(kind, *row) for row in rows]

    def entry_names(self, kind: EntryKind, first: str, limit: int) -> list[str]:
        return [name for (name,) in self.query("entry_names", kind=kind, first=first, limit=limit)]

    def lock_entries(self, kind: EntryKind, names: Sequence[str]) -> dict[str, Entry]:
        rows = self.query("entries_for_update", kind=kind, names=list(names))
        return {name: Entry(value, expires_at) for name, value, expires_at in rows}

    def due_entries(self, limit: int) -> tuple[list[str], int | None]:
        first = self.value("first_due_entry")
        is_due = first is not None and first <= self.now()
        rows = self.query("due_entries", now=self.now(), limit=limit) if is_due else ()
        return [value for (value,) in rows], first

    def put_entries(self, changes: EntryChanges) -> None:
        self._delete_entries(key for key, entry in changes.items() if entry is None)
        # They are sorted so that two transactions lock them in the same order.
        if rows := sorted((*key, *entry) for key, entry in changes.items() if entry):
            self._put_entries(rows)

    def _put_entries(self, rows: list[tuple[Any, ...]]) -> None:
        for batch in json_batches(rows):
            self.execute("put_entries", rows=batch.decode())

    def _delete_entries(self, keys: Iterable[tuple[str, str, str]]) -> None:
        names, parts = (
            defaultdict[str, list[str]](list),
            defaultdict[tuple[str, str], list[str]](list),
        )
        for kind, name, part in keys:
            (parts[kind, name] if part else names[kind]).append(part or name)
        for kind in names:
            self.execute("delete_entries", kind=kind, names=names[kind])
        for (kind, name), some in parts.items():
            self.execute("delete_parts", kind=kind, name=name, parts=some)

    def vacuum_metadata(self) -> bool:
        if self._try_locks(["vacuum"], [])[0]:
            return False
        expired = self.query("lock_expired_entries", now=self.now(), limit=MAX_BATCH)
        # A counter that is in use is about to get a later expiry.
        counters = [
            entry_scope(kind, name) for kind, name, _ in expired if kind == EntryKind.COUNTER
        ]
        busy = self._try_locks(counters, [])[0] if counters else ()
        self._delete_entries(one for one in expired if entry_scope(*one[:2]) not in busy)
        self.execute("delete_history", oldest_minute=self.now() - HISTORY)
        shards: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        totals = Counter[tuple[int, str, str]]()
        rows = self.query("callers_counts", shards=SHARDS, limit=10 * MAX_BATCH)
        for queue, state, shard, amount in rows:
            shards[queue, state].append(shard)
            totals[CURRENT, queue, state] += amount
        for (queue, state), numbers in shards.items():
            self.execute("delete_callers_counts", queue=queue, state=state, shards=numbers)
        self.add_counts(dict(sorted(totals.items())))
        return len(expired) == MAX_BATCH


def jobs_of(statement: str, rows: list[Any]) -> list[StoredJob]:
    shape = _LOCKED_ROWS if statement.startswith(FOR_RULES) else _ROWS
    jobs: list[Any] = convert(rows, shape, strict=False)
    return jobs


def snapshot_calls(queues: Sequence[str], most: int) -> list[Call]:
    names = list(queues) or [""]  # No queue has that name, and MySQL has no empty list.
    return [("queue_uses", {"queues": names}), ("ready_ranges", {"queues": names, "most": most})]


def snapshot_of(now: int, uses: list[Any], ranges: list[Any]) -> Snapshot:
    queues = {row[0]: QueueUse(*row[1:]) for row in uses}
    _, _, next_wake, has_unfilled_groups, _ = queues.pop(None)
    ready = {
        ReadyRange(queue, bool(is_grouped), Pool(pool)): count
        for queue, is_grouped, pool, count in ranges
        if count
    }
    return Snapshot(now, next_wake, has_unfilled_groups, queues, ready)


def _group_calls(groups: Groups) -> list[Call]:
    return [
        ("group_entries", {"kind": kind, "queue": queue, "groups": list(names)})
        for queue, names in groups.items()
        for kind in GROUP_KINDS
    ]


def _group_entries_of(calls: list[Call], answers: list[list[Any]]) -> GroupEntries:
    return {
        (asked["kind"], asked["queue"], name): value
        for (_, asked), rows in zip(calls, answers, strict=False)
        for name, value in rows
    }


def conflicts_of(rows: list[Any], location: str) -> Conflicts:
    """Read the answer of `find_conflicts`."""
    conflicts = Conflicts()
    for kind, name, value in rows:
        if kind == "id":
            conflicts.stored.add(name)
            if value == StopRequest.REMOVE:
                conflicts.removed.add(name)
        elif kind in ("key", StopRequest.CANCEL, StopRequest.REMOVE):
            conflicts.holders.setdefault(name, []).append(value)
            conflicts.stopping.update([] if kind == "key" else [name])
        elif kind == EntryKind.CAPACITY:
            conflicts.capacities[name] = int(value)
        else:  # An enqueue in a caller's transaction has no other sight of a newer schema.
            finished_version(value, location)
    return conflicts


def counts_of(rows: list[Any]) -> dict[tuple[str, str], int]:
    return {(queue, state): int(count) for queue, state, count in rows}


ready_values = attrgetter(*SHORT_FIELDS)


def short_insert(
    jobs: Sequence[NewJob], templates: set[JobTemplate], args_by_id: dict[str, str]
) -> tuple[str, tuple[Any, ...]]:
    """The statement that adds ready jobs, and its parameters in the order of their first use."""
    if len(jobs) == 1:
        (job,) = jobs
        return "add_ready_one", (job.id, job.args, *ready_values(job.template), CURRENT_VERSION)
    if len(templates) == 1:
        batch = json.encode(args_by_id).decode()
        return "add_ready", (*ready_values(jobs[0].template), batch, CURRENT_VERSION)
    rows = json.encode([(job.id, job.args, *ready_values(job.template)) for job in jobs])
    queues = json.encode({template.queue for template in templates})
    return "add_ready_mixed", (rows.decode(), queues.decode(), CURRENT_VERSION)


def values_to_insert(rows: Sequence[StoredJob]) -> tuple[tuple[str, ...], list[tuple[Any, ...]]]:
    """The fields that any of the rows sets, and their values. Other columns take their defaults."""
    used = set[str]().union(*to_builtins(rows)) - {"seq"}
    fields = tuple(name for name in COLUMNS if name in used)
    return fields, list(map(attrgetter(*fields), rows))


def json_batches(values: Sequence[Any]) -> Iterator[bytes]:
    """JSON arrays that together hold the values, each small enough to be one parameter."""
    batch = json.encode(values)
    if len(batch) <= _LARGEST_BATCH or len(values) == 1:
        yield batch
    else:
        del batch
        yield from json_batches(values[: len(values) // 2])
        yield from json_batches(values[len(values) // 2 :])
