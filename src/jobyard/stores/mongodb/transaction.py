"""The rules' `Transaction` on MongoDB. `retrier` says why a read here need not lock.

Every scope is the namespace's one lock, so no queue is ever busy, and no group is ever unfilled.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pymongo
from msgspec import to_builtins
from pymongo import InsertOne, UpdateMany, UpdateOne
from pymongo.client_session import ClientSession

from jobyard.model.fields import GroupSlot, StopRequest, StoredJob
from jobyard.model.job_records import Record, RecordKind
from jobyard.model.records import ClaimedJob, ClaimWindow, Outcome
from jobyard.model.states import Pool, State
from jobyard.stores.admission import Conflicts, Wanted
from jobyard.stores.contract import HISTORY, MAX_BATCH
from jobyard.stores.entries import GROUP_KINDS, Entry, EntryKind, GroupEntries, WholeEntry
from jobyard.stores.errors import SchemaChanged
from jobyard.stores.mongodb import records, scans, snapshots
from jobyard.stores.mongodb.commands import (
    SHORT_VALUE,
    Commands,
    exists,
    field,
    first,
    look_up,
    only,
    pieces,
    setting,
    totals,
)
from jobyard.stores.mongodb.layout import (
    IS_READY,
    LAST_SEQ,
    LINE_ORDER,
    LOCK,
    NOW,
    PRESENT,
    READY_INDEX,
    READY_ORDER,
    UNFINISHED,
    UNSTARTED,
    Document,
)
from jobyard.stores.mongodb.scans import Scan
from jobyard.stores.rules.database import (
    CURRENT,
    UNREAD_FIELDS,
    Ancestor,
    Candidates,
    Collision,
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
)
from jobyard.stores.rules.rows import COUNTED_BY_ROWS, results_by_token

_SHARDS = 32
"""Two transactions conflict over a count only if they draw the same shard."""

_FOR_RULES = {"$project": dict.fromkeys(UNREAD_FIELDS, 0)}
_CLAIMED = {
    "$project": {
        **dict.fromkeys(("id", "task", "options", "attempts", "priority", "group_name"), 1),
        **dict.fromkeys(("notes", "no_prefetch", "args_size", "due_at", "group_limit"), 1),
        **dict.fromkeys(("queue", "state", "expires_at", "pool", "records", "unique_key"), 1),
        "args": {"$cond": ["$args_size", "", "$args"]},
        "has_dependents": {
            "$toInt": {"$or": ["$parent", "$follow_ups", "$holds_cause", "$schedule"]}
        },
    }
}
_INDEXED_DEFAULTS = {
    "priority": 0,
    "is_grouped": False,
    "pool": Pool.UNKNOWN,
    "position": 0,
    "awaits_turn": False,
}


class MongoTransaction(Transaction):
    def __init__(self, commands: Commands, give_way: Callable[[], None] = lambda: None) -> None:
        self.commands = self._run = commands
        self._db = commands.db
        self._give_way = give_way
        self._has_lock = False

    def now(self) -> int:
        return self._run.now()

    def expect_locks(self) -> None:
        if self._has_lock:
            return
        self._give_way()
        # Only a write that changes the document locks it. Counting on within a millisecond does
        # that, and keeps the instants of one holder after those of the last.
        same_millisecond = {"$eq": [{"$subtract": ["$value", {"$mod": ["$value", 1000]}]}, NOW]}
        value = {"$cond": [same_millisecond, {"$add": ["$value", 1]}, NOW]}
        self._run.instant = self._advance(LOCK, value, self._run.session)
        self._run.entries_and_clock()  # This checks the version, which `now` no longer will.
        self._has_lock = True

    def lock(self, scopes: Collection[str]) -> None:
        self.expect_locks()

    def _advance(self, key: Document, value: Document, session: ClientSession | None) -> int:
        # It need not wait for a majority, since the commit that follows is later in the same log.
        entries = self._db.entries.with_options(write_concern=pymongo.WriteConcern(w=1))
        change = [{"$set": {"value": value}}]
        entry = entries.find_one_and_update(key, change, return_document=True, session=session)
        if entry is None:
            raise SchemaChanged("its collections have been dropped")
        return int(entry["value"])

    # Adding

    def find_conflicts(self, wanted: Wanted) -> Conflicts:
        run, capacities = self._run, {"kind": EntryKind.CAPACITY, "name": {"$in": wanted.queues}}
        entries = run.entries_and_clock(capacities)
        stored = run.jobs_among("by_id", "id", wanted.ids, only("id", "stop_request"))
        holders = run.jobs_among(
            "by_unique_key",
            "unique_key",
            wanted.keys,
            only("id", "unique_key", "stop_request"),
            **UNFINISHED,
        )
        by_key = defaultdict[str, list[str]](list)
        for job in holders:
            by_key[job["unique_key"]].append(job["id"])
        return Conflicts(
            stored={job["id"] for job in stored},
            removed={job["id"] for job in stored if job.get("stop_request") == StopRequest.REMOVE},
            holders=dict(by_key),
            stopping={job["unique_key"] for job in holders if "stop_request" in job},
            capacities={entry["name"]: int(entry["value"]) for entry in entries},
        )

    def insert(self, rows: Sequence[StoredJob]) -> None:
        # The numbers are taken outside the transaction, so that producers do not conflict.
        last = self._advance(LAST_SEQ, {"$add": ["$value", len(rows)]}, None)
        writes = [
            InsertOne(self._run.encode(seq, _INDEXED_DEFAULTS | fields | {"seq": seq}))
            for seq, fields in enumerate(to_builtins(rows), last - len(rows) + 1)
        ]
        self._run.apply(self._db.jobs, writes)

    # Claiming and completing

    def snapshot(self, queues: Sequence[str], most: int) -> Snapshot:
        return snapshots.snapshot(self._run, queues, most)

    def lock_queues(self, queues: Sequence[str]) -> dict[str, QueueUse]:
        self.expect_locks()
        return snapshots.queue_uses(self._run, queues)

    def lock_ready(self, limits: Mapping[ReadyRange, int], token: str, now: int) -> Candidates:
        return self._lock_ready({}, limits, token, now)

    def lock_window(
        self, window: ClaimWindow, limits: Mapping[ReadyRange, int], token: str, now: int
    ) -> Candidates:
        within = {
            "priority": window.priority,
            "_id": {"$gt": window.after, "$lte": window.until},
            "task": {"$in": list(window.tasks)},
        }
        # Only a scan by itself can name its index, and another would suit these conditions.
        scanned = (self._lock_ready(within, {one: limits[one]}, token, now) for one in limits)
        return {ready: jobs for found in scanned for ready, jobs in found.items()}

    def _lock_ready(
        self, within: Document, limits: Mapping[ReadyRange, int], token: str, now: int
    ) -> Candidates:
        self._give_way()
        unexpired = {"expires_at": {"$not": {"$lte": now}}}
        wanted = [
            Scan(
                READY_INDEX[is_grouped],
                IS_READY[is_grouped] | unexpired | within | {"pool": pool},
                {"queue": queue},
                READY_ORDER[is_grouped],
                limit,
            )
            for (queue, is_grouped, pool), limit in limits.items()
        ]
        return {
            ready: [_claimed(job, token) for job in jobs]
            for ready, jobs in zip(limits, scans.load(self._run, wanted, _CLAIMED), strict=True)
        }

    def args(self, seqs: Sequence[int]) -> dict[int, str]:
        jobs = self._run.jobs_among("_id_", "_id", seqs, only("args"))
        return {job["_id"]: job["args"] for job in jobs}

    def start(self, seqs: Sequence[int], token: str, lease_until: int) -> None:
        lease = {"token": token, "started_at": self.now(), "lease_until": lease_until}
        self._change([(seqs, {"state": State.RUNNING} | lease)])

    def complete(self, outcomes: Sequence[Outcome], retention: int) -> int:
        now, writes = self.now(), []
        ending = {"state": State.COMPLETED, "finished_at": now, "prune_at": now + retention}
        for token, results in results_by_token(outcomes).items():
            held: Document = {"token": token, "state": State.RUNNING, "stop_request": None}
            held |= {"has_successor": {"$ne": True}}
            # Many short results share a statement, in which each job looks up its own.
            short = [seq for seq, result in results.items() if len(result) <= SHORT_VALUE]
            for seqs in [*pieces(short), *([seq] for seq in results.keys() - short)]:
                texts = {"$literal": [results[seq] for seq in seqs]}
                own = {"$arrayElemAt": [texts, {"$indexOfArray": [{"$literal": seqs}, "$_id"]}]}
                change: list[Document] = [
                    {"$set": ending | {"result": own}},
                    {"$unset": ["notes", "group_slot"]},
                ]
                writes.append(UpdateMany({"_id": {"$in": seqs}} | held, change, hint="_id_"))
        return self._run.apply(self._db.jobs, writes, size=len(outcomes))

    def _change(self, changes: Sequence[tuple[Sequence[int], Document]]) -> None:
        writes = [UpdateMany({"_id": {"$in": list(seqs)}}, setting(to)) for seqs, to in changes]
        self._run.apply(self._db.jobs, writes, size=sum(len(seqs) for seqs, _ in changes))

    # Groups

    def lock_groups(self, groups: Groups) -> dict[str, list[GroupHead]]:
        self.expect_locks()
        wanted = [(queue, name) for queue in groups for name in sorted(groups[queue])]
        shown = only("state", "due_at", "group_limit")
        found = scans.read(self._run, [_line(group, 1) for group in wanted], shown)
        firsts = {group: jobs[0] for group, jobs in zip(wanted, found, strict=True) if jobs}
        holders, heads = self._holders(firsts), defaultdict[str, list[GroupHead]](list)
        for (queue, name), job in firsts.items():
            head = (job["_id"], job["state"], job["due_at"], job.get("group_limit", 1))
            heads[queue].append(GroupHead(name, *head, *holders[queue, name]))
        return heads

    def note_unfilled(self, groups: Sequence[Group]) -> None:
        raise AssertionError("nothing is ever busy here")

    def group_entries(self, groups: Groups) -> GroupEntries:
        kinds = {"$in": list(GROUP_KINDS)}
        wanted = [{"kind": kinds, "name": q, "part": {"$in": list(groups[q])}} for q in groups]
        with self._run.time_for(sum(map(len, groups.values()))):
            found = self._run.entries_and_clock(*wanted)
        return {(EntryKind(one["kind"]), one["name"], one["part"]): one["value"] for one in found}

    def lock_group_entries(self, groups: Groups) -> tuple[set[Group], GroupEntries]:
        self.expect_locks()
        return set(), self.group_entries(groups)

    def lock_throttled(self, queue: str, first: str, last: str | None) -> list[StoredJob]:
        names = {"$gte": first} | ({} if last is None else {"$lte": last})
        where = {"queue": queue, "group_name": names, "group_slot": GroupSlot.HELD}
        stages = ({"$sort": {"group_name": 1}}, {"$limit": MAX_BATCH}, _FOR_RULES)
        with self._run.time_for(MAX_BATCH):
            return self._run.decode(
                self._run.jobs("by_group", where | {"is_throttled": True}, *stages)
            )

    def take_unfilled_groups(self) -> list[Group]:
        return []

    def lock_lines(self, limits: Mapping[Group, int], token: str) -> dict[Group, Line]:
        self.expect_locks()
        found = scans.load(self._run, [_line(*one) for one in limits.items()], _CLAIMED)
        lines = {group: jobs for group, jobs in zip(limits, found, strict=True) if jobs}
        holders = self._holders(lines)
        return {
            group: Line(*holders[group], [_waiting(job, token) for job in jobs])
            for group, jobs in lines.items()
        }

    def _holders(self, groups: Collection[Group]) -> dict[Group, tuple[int, int]]:
        """How many jobs hold a slot of each group, and how many of those are ready."""
        # A look-up for each group is slow, and the holders are few enough to count in one scan.
        counts: Document = {"_id": ["$queue", "$group_name"], "holders": {"$sum": 1}}
        counts["ready"] = {
            "$sum": {"$toInt": {"$or": [{"$eq": ["$state", State.READY]}, "$is_throttled"]}}
        }
        queues, names = {queue for queue, _ in groups}, {name for _, name in groups}
        where = {"queue": {"$in": list(queues)}, "group_slot": GroupSlot.HELD}
        held = self._run.jobs_among("by_group", "group_name", [*names], {"$group": counts}, **where)
        found = {tuple(one["_id"]): (one["holders"], one["ready"]) for one in held}
        return {group: found.get(group, (0, 0)) for group in groups}

    def give_slots(self, seqs: Sequence[int], state: str) -> None:
        waiting = {"_id": {"$in": list(seqs)}, "state": state, "group_slot": GroupSlot.WAITING}
        slot = {"state": State.READY, "group_slot": GroupSlot.HELD}
        change = setting(slot | {"due_at": self.now(), "wake_at": None})
        write = UpdateMany(waiting, change, hint="_id_")
        if self._run.apply(self._db.jobs, [write], size=len(seqs)) < len(seqs):
            raise Collision("a job has left its group's line")

    # Any other change of a job

    def ancestors(self, ids: Sequence[str]) -> dict[str, Ancestor]:
        # It reads a level at a time. `$graphLookup` would hold whole jobs, and fail at 100 MB.
        found, wanted = dict[str, Ancestor](), set(ids)
        while jobs := self._run.jobs_among("by_id", "id", list(wanted), only("id", "parent")):
            found |= {job["id"]: Ancestor(job["_id"], job.get("parent")) for job in jobs}
            wanted = {job["parent"] for job in jobs if "parent" in job}.difference(found)
        return found

    def lock_by_seq(self, seqs: Sequence[int], *, wait: bool = True) -> list[StoredJob]:
        return self.peek(seqs)

    def peek(self, seqs: Sequence[int]) -> list[StoredJob]:
        return self._run.decode(self._run.jobs_among("_id_", "_id", sorted(seqs), _FOR_RULES))

    def lock_by_id(self, ids: Sequence[str]) -> list[StoredJob]:
        return self._run.decode(self._run.jobs_among("by_id", "id", ids, _FOR_RULES))

    def lock_members(self, ranges: Sequence[MemberRange]) -> list[StoredJob]:
        found = scans.load(self._run, [scans.members(*one) for one in ranges], _FOR_RULES)
        return self._run.decode([job for jobs in found for job in jobs])

    def lock_running(self, token: str) -> list[StoredJob]:
        where = {"state": State.RUNNING, "token": token}
        return self._run.decode(self._run.jobs("by_state", where, _FOR_RULES))

    def lock_overdue(self, how: Overdue, at: int) -> list[StoredJob]:
        index, where, order = _overdue(how, at)
        return self._run.decode(self._run.jobs(index, where, *first(order, MAX_BATCH), _FOR_RULES))

    def lock_prunable(self, limit: int) -> list[Prunable]:
        stages = (*first({"prune_at": 1}, limit), only("id", "queue", "state", "size", "records"))
        return [
            Prunable(
                job["_id"],
                job["queue"],
                job["state"],
                job["id"] if job.get("size") else None,
                job.get("size", 0),
                job.get("records"),
            )
            for job in self._run.jobs("by_prune", {"prune_at": {"$lte": self.now()}}, *stages)
        ]

    def pending_maintenance(self) -> PendingMaintenance:
        now, db = self.now(), self._db
        _, expired, order = _overdue("expired", now)
        (found,) = self._run.starting_from(
            [{}],
            snapshots.next_wake(db),
            # The order steers the planner to by_expiry, as a look-up takes no hint.
            look_up("expired", db.jobs, expired, *first(order), only("_id")),
            exists("lapsed", db.jobs, _overdue("lapsed", now)[1]),
            exists("prunable", db.jobs, {"prune_at": {"$lte": now}}),
            exists("entries", db.entries, {"expires_at": {"$lte": now}}),
            exists("history", db.counts, _old_history(now)),
        )
        flags = (bool(found[name]) for name in ("expired", "lapsed", "prunable"))
        stale = bool(found["entries"] or found["history"])
        return PendingMaintenance._make((now, field(found["wake"], "wake_at"), *flags, stale))

    def update(self, fields: Sequence[str], changes: Sequence[Sequence[Any]]) -> None:
        alike = defaultdict(list)
        for *values, seq in changes:
            change = self._run.encode(seq, dict(zip(fields, values, strict=True)))
            alike[tuple(change.items())].append(seq)
        self._change([(seqs, dict(change)) for change, seqs in alike.items()])

    def delete(self, seqs: Sequence[int]) -> None:
        if seqs:
            with self._run.time_for(len(seqs)):
                self._db.jobs.delete_many({"_id": {"$in": list(seqs)}}, session=self._run.session)
                self._db.texts.delete_many({"seq": {"$in": list(seqs)}}, session=self._run.session)

    # Records

    def records(self, seqs: Sequence[int], kinds: Sequence[RecordKind]) -> list[Record]:
        return records.read(self._run, seqs, kinds)

    def first_records(self, keys: Sequence[RecordKey]) -> list[Record]:
        return records.read_firsts(self._run, keys)

    def insert_records(self, new: Sequence[Record]) -> None:
        records.insert(self._run, new)

    def delete_records(self, ranges: Sequence[RecordRange]) -> None:
        records.delete(self._run, ranges)

    def delete_all_records(self, seqs: Sequence[int]) -> None:
        records.delete_all(self._run, seqs)

    # Counts and entries

    def add_counts(self, changes: CountChanges) -> None:
        shard = random.randrange(_SHARDS)
        writes = [
            UpdateOne(
                {"minute": minute, "queue": queue, "state": state, "shard": shard},
                {"$inc": {"amount": amount}},
                upsert=True,
            )
            for (minute, queue, state), amount in changes.items()
        ]
        self._run.apply(self._db.counts, writes)

    def counts(self, queue: str | None) -> dict[tuple[str, str], int]:
        if self._run.session is None:
            with self._db.client.start_session(snapshot=True) as snapshot:
                return MongoTransaction(Commands(self._db, snapshot)).counts(queue)
        where: Document = {"queue": queue} if queue else {}
        by_rows = {"state": {"$in": sorted(COUNTED_BY_ROWS)}} | where
        found = self._run.jobs("by_state", by_rows, totals(1, "queue", "state"))
        return self._stored_counts(where) | _by_queue_and_state(found)

    def stored_counts(self, queues: Sequence[str]) -> dict[tuple[str, str], int]:
        return self._stored_counts({"queue": {"$in": list(queues)}})

    def _stored_counts(self, where: Document) -> dict[tuple[str, str], int]:
        summed = totals("$amount", "queue", "state")
        found = self._run.select(self._db.counts, {"minute": CURRENT} | where, summed)
        return _by_queue_and_state(found)

    def entries(
        self, kind: EntryKind, names: Sequence[str] | None, part: str = ""
    ) -> dict[str, Entry]:
        where: Document = {"kind": kind, "part": part}
        if names is not None:
            where["name"] = {"$in": list(names)}
        found = self._run.entries_and_clock(where)
        return {one["name"]: Entry(one["value"], one.get("expires_at")) for one in found}

    def entries_after(self, kind: EntryKind, name: str, part: str, limit: int) -> list[WholeEntry]:
        later = [{"name": {"$gt": name}}, {"name": name, "part": {"$gt": part}}]
        page = first({"name": 1, "part": 1}, limit)
        with self._run.time_for(limit):
            found = self._run.select(self._db.entries, {"kind": kind, "$or": later}, *page)
        return [WholeEntry(kind, *map(one.get, WholeEntry._fields[1:5])) for one in found]  # type: ignore[arg-type]

    def entry_names(self, kind: EntryKind, first: str, limit: int) -> list[str]:
        stages = ({"$sort": {"name": 1}}, {"$limit": limit}, only("name"))
        with self._run.time_for(min(limit, MAX_BATCH)):
            found = self._run.select(
                self._db.entries, {"kind": kind, "name": {"$gte": first}}, *stages
            )
        return [one["name"] for one in found]

    def lock_entries(self, kind: EntryKind, names: Sequence[str]) -> dict[str, Entry]:
        self.expect_locks()
        return self.entries(kind, names)

    def due_entries(self, limit: int) -> tuple[list[str], int | None]:
        run, entries, order = self._run, self._db.entries, {"due_at": 1}
        earliest = field(run.select(entries, {"due_at": PRESENT}, *first(order)), "due_at")
        if earliest is None or earliest > self.now():
            return [], earliest
        with run.time_for(limit):
            due = run.select(entries, {"due_at": {"$lte": self.now()}}, *first(order, limit))
        return [one["value"] for one in due], earliest

    def put_entries(self, changes: EntryChanges) -> None:
        self._delete_entries([key for key, entry in changes.items() if entry is None])
        writes = [
            UpdateOne(
                {"kind": kind, "name": name, "part": part}, setting(one._asdict()), upsert=True
            )
            for (kind, name, part), one in changes.items()
            if one is not None
        ]
        self._run.apply(self._db.entries, writes)

    def _delete_entries(self, keys: Sequence[tuple[str, str, str]]) -> None:
        names = defaultdict[str, list[str]](list)
        parts = defaultdict[tuple[str, str], list[str]](list)
        for kind, name, part in keys:
            (parts[kind, name] if part else names[kind]).append(part or name)
        wanted = [{"kind": kind, "name": {"$in": names[kind]}} for kind in names]
        wanted += [{"kind": k, "name": name, "part": {"$in": parts[k, name]}} for k, name in parts]
        if wanted:
            with self._run.time_for(MAX_BATCH):  # A counter may have many parts.
                self._db.entries.delete_many({"$or": wanted}, session=self._run.session)

    def vacuum_metadata(self) -> bool:
        run, where = self._run, {"expires_at": {"$lte": self.now()}}
        expired = run.select(
            self._db.entries, where, *first(count=MAX_BATCH), only("kind", "name", "part")
        )
        self._delete_entries([(one["kind"], one["name"], one["part"]) for one in expired])
        with run.time_for(MAX_BATCH):
            self._db.counts.delete_many(_old_history(self.now()), session=run.session)
        return len(expired) == MAX_BATCH


def _claimed(job: Document, token: str) -> ClaimedJob:
    return ClaimedJob(
        seq=job["_id"],
        id=job["id"],
        task=job["task"],
        args=job["args"],
        options=job.get("options"),
        attempts=job.get("attempts", 0),
        priority=job["priority"],
        group=job.get("group_name"),
        notes=job.get("notes"),
        records=job.get("records"),
        has_dependents=job["has_dependents"],
        no_prefetch=job.get("no_prefetch", False),
        args_size=job.get("args_size", 0),
        due_at=job.get("due_at", 0),
        group_limit=job.get("group_limit", 1),
        queue=job["queue"],
        token=token,
    )


def _waiting(job: Document, token: str) -> WaitingJob:
    return WaitingJob(
        _claimed(job, token), job["state"], job.get("expires_at"), job["pool"], "unique_key" in job
    )


def _line(group: Group, limit: int) -> Scan:
    own = {"queue": group[0], "group_name": group[1]}
    return Scan("by_group", {"group_slot": GroupSlot.WAITING}, own, LINE_ORDER, limit)


def _overdue(how: Overdue, at: int) -> tuple[str, Document, Document | None]:
    """The index, the condition and the order with which to find such jobs."""
    if how == "due":
        return "by_wake", {"wake_at": {"$lte": at}}, {"wake_at": 1, "_id": 1}
    if how == "expired":
        return "by_expiry", {"expires_at": {"$lte": at}} | UNSTARTED, {"expires_at": 1}
    return "by_state", {"state": State.RUNNING, "lease_until": {"$lt": at}}, None


def _old_history(now: int) -> Document:
    return {"minute": {"$gt": CURRENT, "$lt": now - HISTORY}}


def _by_queue_and_state(found: list[Document]) -> dict[tuple[str, str], int]:
    return {(one["_id"][0], one["_id"][1]): one["total"] for one in found}
