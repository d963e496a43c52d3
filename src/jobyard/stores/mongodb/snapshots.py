"""What a claim reads of its queues before it chooses jobs, in one request."""

from collections.abc import Sequence

from jobyard.model.states import Pool, State
from jobyard.stores.entries import EntryKind
from jobyard.stores.mongodb.commands import Commands, distinct, exists, field, first, look_up, only
from jobyard.stores.mongodb.layout import (
    IN_WIDE_GROUP,
    NOW,
    PRESENT,
    SIDES,
    Collections,
    Document,
)
from jobyard.stores.rules.database import QueueUse, ReadyRange, Snapshot

_LIMIT_GROUPS = [EntryKind.GROUP, EntryKind.GROUP_HOLD]
_COUNT = {"$count": "total"}


def snapshot(run: Commands, queues: Sequence[str], most: int) -> Snapshot:
    db, is_ready = run.db, {"state": State.READY, "queue": {"$in": list(queues)}}
    # Only the queues that have ready jobs go through the later stages, so an idle claim is cheap.
    ranges = (_ranges(db, f"side_{at}", side, most) for at, side in enumerate(SIDES))
    ready = look_up("ready", db.jobs, is_ready, distinct("queue"), *_uses(db), *ranges)
    with run.time_for(len(queues)):
        (found,) = run.starting_from(
            [{}], next_wake(db), *([ready] if queues else ()), {"$set": {"now": NOW}}
        )
    uses, counts = dict[str, QueueUse](), dict[ReadyRange, int]()
    for answer in found.get("ready", ()):
        uses = _uses_of(answer)
        for at, side in enumerate(SIDES):
            for one in answer[f"side_{at}"]:
                if count := field(one["count"], "total") if most > 1 else 1:
                    counts[ReadyRange(one["_id"], side["is_grouped"], Pool(side["pool"]))] = count
    return Snapshot(found["now"], field(found["wake"], "wake_at"), False, uses, counts)


def queue_uses(run: Commands, queues: Sequence[str]) -> dict[str, QueueUse]:
    with run.time_for(len(queues)):
        found = run.starting_from([{"_id": queue} for queue in queues], *_uses(run.db))
    return _uses_of(found[0]) if found else {}


def next_wake(db: Collections) -> Document:
    return look_up("wake", db.jobs, {"wake_at": PRESENT}, *first({"wake_at": 1}), only("wake_at"))


def _uses(db: Collections) -> list[Document]:
    """Stages that make one document of many, each of which has a queue's name as its `_id`."""
    flags = {
        name: {"$push": {"$cond": [{"$size": f"${name}"}, "$_id", "$$REMOVE"]}}
        for name in ("wide", "limited")
    }
    is_settings, is_rate = (
        {"kind": kind, "part": ""} for kind in (EntryKind.QUEUE, EntryKind.RATE)
    )
    if_limited = (
        look_up("rate", db.entries, is_rate, on=("name", "name")),
        look_up("running", db.jobs, {"state": State.RUNNING}, _COUNT, on=("name", "queue")),
    )
    return [
        exists("wide", db.jobs, IN_WIDE_GROUP, on=("_id", "queue")),
        exists("limited", db.entries, {"kind": {"$in": _LIMIT_GROUPS}}, on=("_id", "name")),
        {"$group": {"_id": None, "queues": {"$push": "$_id"}, **flags}},
        look_up("settings", db.entries, is_settings, *if_limited, on=("queues", "name")),
    ]


def _uses_of(answer: Document) -> dict[str, QueueUse]:
    wide, limited = set(answer["wide"]), set(answer["limited"])
    uses = {
        name: QueueUse(None, None, 0, name in wide, name in limited) for name in answer["queues"]
    }
    for one in answer["settings"]:
        window, running = field(one["rate"], "value"), field(one["running"], "total") or 0
        uses[one["name"]] = QueueUse(one["value"], window, running, *uses[one["name"]][3:])
    return uses


def _ranges(db: Collections, name: str, side: Document, most: int) -> Document:
    """A stage that puts under `name` those of the `queues` that have ready jobs on this side."""
    where, stages = {"state": State.READY} | side, [distinct("queue")]
    if most > 1:
        counted = (*first(count=most), _COUNT)
        stages.append(look_up("count", db.jobs, where, *counted, on=("_id", "queue")))
    return look_up(name, db.jobs, where, *stages, on=("queues", "queue"))
