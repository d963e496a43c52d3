"""The `Queries` contract on MongoDB."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from jobyard.model.fields import GroupSlot, StoredJob
from jobyard.model.job_records import Record, RecordKind
from jobyard.model.records import Endings, GroupStats, Page, Query, QueueStats
from jobyard.model.states import State
from jobyard.model.times import time_until
from jobyard.stores import search
from jobyard.stores.contract import MAX_BATCH, Queries
from jobyard.stores.entries import EntryKind
from jobyard.stores.mongodb import scans
from jobyard.stores.mongodb.commands import Commands, distinct, first, look_up, only, totals
from jobyard.stores.mongodb.layout import (
    IN_WIDE_GROUP,
    IS_GROUPED,
    IS_READY,
    LINE_ORDER,
    PRESENT,
    READY_INDEX,
    READY_ORDER,
    SIDES,
    Document,
)
from jobyard.stores.mongodb.scans import Scan
from jobyard.stores.mongodb.transaction import MongoTransaction
from jobyard.stores.queues import queue_stats
from jobyard.stores.rules.database import CURRENT, Database
from jobyard.stores.rules.listing import Match, by_name, page_of

T = TypeVar("T")

# Follow-ups can be large, and a reader is told only whether there are any.
_SHOWN = {"$set": {"follow_ups": {"$cond": ["$follow_ups", "{}", "$$REMOVE"]}}}
_WITHOUT_ARGS = {"$set": _SHOWN["$set"] | {"args": ""}}
_MATCH = only("args_size", "state", "queue")


class MongoQueries(Queries):
    def __init__(self, database: Database[MongoTransaction]) -> None:
        self._database = database

    def _read(self, work: Callable[[Commands], T]) -> T:
        return self._database.read(lambda transaction: work(transaction.commands))

    def now(self) -> int:
        return self._read(Commands.now)

    def get(self, ids: Sequence[str], *, with_args: bool = True) -> list[StoredJob]:
        shown = _SHOWN if with_args else _WITHOUT_ARGS
        return self._read(lambda run: run.decode(run.jobs_among("by_id", "id", [*set(ids)], shown)))

    def states(self, ids: Sequence[str]) -> dict[str, State]:
        jobs = self._read(lambda run: run.jobs_among("by_id", "id", ids, only("id", "state")))
        return {job["id"]: State(job["state"]) for job in jobs}

    def children(
        self, parent: str, start: int, limit: int, *, with_args: bool = True
    ) -> list[StoredJob]:
        shown, members = _SHOWN if with_args else _WITHOUT_ARGS, scans.members(parent, start, limit)
        return self._read(lambda run: run.decode(scans.read(run, [members], shown)[0]))

    def records(self, seqs: Sequence[int], kinds: Sequence[RecordKind]) -> list[Record]:
        return self._database.read(lambda transaction: transaction.records(seqs, kinds))

    def find(self, query: Query, cursor: int | None, limit: int) -> Page:
        if query.text:
            return search.in_jobs(self, query, cursor, limit)
        return self._read(partial(_find, query, cursor, limit))

    def stats(self, queue: str | None = None) -> list[QueueStats]:
        return self._database.read(partial(_stats, queue))

    def ready_queues(self) -> list[str]:
        # `distinct` skips through by_state, without reading the jobs between.
        return sorted(self._read(lambda run: run.db.jobs.distinct("queue", {"state": State.READY})))

    def next_due(self, queues: Sequence[str]) -> int | None:
        def read(run: Commands) -> int | None:
            where = {"wake_at": PRESENT, "queue": {"$in": list(queues)}}
            found = run.jobs("by_wake", where, *first({"wake_at": 1}), only("wake_at"))
            return time_until(found[0]["wake_at"], run.now()) if found else None

        return self._read(read)

    def groups(self, queue: str, after: str | None, limit: int) -> list[GroupStats]:
        return self._read(partial(_groups, queue, {"$gt": after or ""}, limit))

    def group(self, queue: str, name: str) -> GroupStats | None:
        return next(iter(self._read(partial(_groups, queue, {"$eq": name}, 1))), None)

    def queues_with_wide_groups(self, queues: Sequence[str]) -> list[str]:
        ranges = [
            Scan("by_wide_group", IN_WIDE_GROUP, {"queue": q}, {"queue": 1}, 1) for q in queues
        ]
        found = self._read(lambda run: scans.read(run, ranges, only("_id")))
        return [queue for queue, jobs in zip(queues, found, strict=True) if jobs]

    def holders(self, queue: str, groups: Sequence[str], most: int) -> list[StoredJob]:
        def read(run: Commands) -> list[StoredJob]:
            held = {"group_slot": GroupSlot.HELD}
            keys = ({"queue": queue, "group_name": name} for name in groups)
            ranges = [Scan("by_group", held, key, LINE_ORDER, most) for key in keys]
            seqs = [job["_id"] for jobs in scans.read(run, ranges, only("_id")) for job in jobs]
            return run.decode(run.jobs_among("_id_", "_id", seqs, _WITHOUT_ARGS))

        return self._read(read) if groups else []

    def history(self, since: int) -> list[Endings]:
        where = {"minute": {"$gte": max(since, CURRENT + 1)}}
        summed = totals("$amount", "minute", "queue", "state")
        found = self._read(lambda run: run.select(run.db.counts, where, summed))
        rows = ((*one["_id"], one["total"]) for one in found)
        return sorted(Endings(minute, queue, State(state), n) for minute, queue, state, n in rows)


def _find(query: Query, cursor: int | None, limit: int, run: Commands) -> Page:
    with run.time_for(MAX_BATCH):
        seqs, cursor = page_of(_matching(run, query, cursor, limit + 1), limit)
    jobs = run.decode(run.jobs_among("_id_", "_id", seqs, _SHOWN))
    return Page(sorted(jobs, key=lambda job: job.seq, reverse=not query.oldest_first), cursor)


def _matching(run: Commands, query: Query, cursor: int | None, limit: int) -> list[Match]:
    beyond, direction = ("$gt", 1) if query.oldest_first else ("$lt", -1)
    others = _given(
        _id=None if cursor is None else {beyond: cursor},
        task=query.task,
        group_name=query.group,
        label=query.label,
        parent=query.parent,
        schedule=query.schedule,
        created_at=_given(**{"$gte": query.since, "$lt": query.until}) or None,
    )
    states = {"$in": list(query.states)} if query.states else None
    filters = others | _given(state=states, queue=query.queue)

    def scan(index: str, where: Document, count: int) -> list[Match]:
        return _matches(run.jobs(index, where, *first({"_id": direction}, count), _MATCH))

    def read(field: str, count: int) -> list[Match]:
        if field == "group":
            return scan("by_group_name", others | IS_GROUPED, count)
        return scan(f"by_{field}", others, count)

    if (found := by_name(query, limit, read)) is not None:
        return found
    if query.parent is None and query.label is None and (query.states or query.queue):
        # This index is in the order of `seq` only within one priority, so pages are merged.
        # The priority is in the order to steer the planner away from the index of `_id`.
        order = {"priority": -direction, "_id": direction}
        ranges = _priorities(run, query.states or list(State), query.queue)
        pages = [Scan("by_state", filters, one, order, limit) for one in ranges]
        return _matches(scans.merge(run, pages, direction, _MATCH))
    index = "_id_" if query.label is None else "by_label"
    return scan(index if query.parent is None else "by_parent", filters, limit)


def _matches(jobs: list[Document]) -> list[Match]:
    return [(job["_id"], job.get("args_size", 0), job["state"], job["queue"]) for job in jobs]


def _priorities(run: Commands, states: Sequence[State], queue: str | None) -> list[Document]:
    """The key of each range of by_state that has such jobs. It reads none of the jobs."""
    jobs, unions = run.db.jobs, []
    for side in [{"state": state} | side for state in set(states) for side in SIDES]:
        pipeline = [
            {"$match": side | _given(queue=queue or None)},
            distinct("queue"),
            look_up("found", jobs, side, distinct("priority"), on=("_id", "queue")),
            {"$set": side},
        ]
        unions.append({"$unionWith": {"coll": jobs.name, "pipeline": pipeline}})
    return [
        {"queue": one["_id"], "priority": priority["_id"]}
        | {name: one[name] for name in ("state", "is_grouped", "pool")}
        for one in run.starting_from([], *unions)
        for priority in one["found"]
    ]


def _stats(only_queue: str | None, transaction: MongoTransaction) -> list[QueueStats]:
    counts, run = transaction.counts(only_queue), transaction.commands
    settings = transaction.entries(EntryKind.QUEUE, [only_queue] if only_queue else None)
    waits: dict[str, int] = {}
    if ready := {queue for queue, state in counts if state == State.READY}:
        with run.time_for(len(ready)):
            firsts = list(map(_first_ready, _priorities(run, [State.READY], only_queue)))
        for jobs in scans.read(run, firsts, only("queue", "due_at")):
            for job in jobs:
                waits[job["queue"]] = max(waits.get(job["queue"], 0), run.now() - job["due_at"])
        waits = {queue: wait for queue, wait in waits.items() if queue in ready}
    return queue_stats(only_queue, counts, {n: one.value for n, one in settings.items()}, waits)


def _first_ready(key: Document) -> Scan:
    is_grouped, own = key["is_grouped"], {name: key[name] for name in ("queue", "pool", "priority")}
    return Scan(READY_INDEX[is_grouped], IS_READY[is_grouped], own, READY_ORDER[is_grouped], 1)


def _groups(queue: str, names: Document, limit: int, run: Commands) -> list[GroupStats]:
    def head(name: str, slot: GroupSlot) -> Document:
        where, stages = {"queue": queue, "group_slot": slot}, first(LINE_ORDER)
        shown = only("group_limit")
        return look_up(name, run.db.jobs, where, *stages, shown, on=("_id", "group_name"))

    sizes = {
        "_id": "$group_name",
        "members": {"$sum": 1},
        "holders": {"$sum": {"$toInt": {"$eq": ["$group_slot", GroupSlot.HELD]}}},
    }
    with run.time_for(MAX_BATCH):
        groups = run.jobs(
            "by_group",
            {"queue": queue, "group_name": names, "group_slot": PRESENT},
            {"$group": sizes},
            *first({"_id": 1}, limit),
            head("waiting", GroupSlot.WAITING),
            head("holding", GroupSlot.HELD),
        )
    return [
        GroupStats(
            name=group["_id"],
            in_flight=group["holders"],
            limit=job.get("group_limit", 1),
            waiting=group["members"] - group["holders"],
        )
        for group in groups
        for job in group["waiting"] or group["holding"]
    ]


def _given(**filters: Any) -> Document:
    return {name: value for name, value in filters.items() if value is not None}
