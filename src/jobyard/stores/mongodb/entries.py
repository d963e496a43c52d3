"""Tallies and entries."""

import random
from collections.abc import Sequence

from pymongo import UpdateOne

from jobyard.model.records import Endings
from jobyard.model.states import State
from jobyard.stores.contract import HISTORY, STEP
from jobyard.stores.mongodb.commands import Commands, first, setting
from jobyard.stores.mongodb.layout import Document
from jobyard.stores.transactional.rows import LIVE, RUNNING
from jobyard.stores.transactional.tables import CURRENT, Entry, Tally

_SHARDS = 32
"""Two transactions conflict over a tally only if they draw the same shard."""


def old_history(now: int) -> Document:
    return {"minute": {"$gt": CURRENT, "$lt": now - HISTORY}}


def _totals(amount: str | int, *fields: str) -> Document:
    return {"$group": {"_id": [f"${field}" for field in fields], "total": {"$sum": amount}}}


class Entries(Commands):
    def tally(self, changes: Tally) -> None:
        shard = random.randrange(_SHARDS)
        writes = [
            UpdateOne(
                {"minute": minute, "queue": queue, "state": state, "shard": shard},
                {"$inc": {"amount": amount}},
                upsert=True,
            )
            for (minute, queue, state), amount in changes.items()
        ]
        self._apply(self._db.tallies, writes)

    def counts(self, queue: str | None) -> dict[tuple[str, str], int]:
        if self._session is None:
            with self._db.client.start_session(snapshot=True) as snapshot:
                return type(self)(self._db, snapshot).counts(queue)
        where: Document = {"queue": queue} if queue else {}
        totals = self._select(
            self._db.tallies, {"minute": CURRENT} | where, _totals("$amount", "queue", "state")
        )
        live = {"state": {"$in": sorted(LIVE)}}
        totals += self._jobs("by_state", live | where, _totals(1, "queue", "state"))
        return {(one["_id"][0], one["_id"][1]): one["total"] for one in totals}

    def running_count(self, queue: str) -> int:
        found = self._jobs("by_state", {"state": RUNNING, "queue": queue}, {"$count": "total"})
        return sum(one["total"] for one in found)

    def history(self, since: int) -> list[Endings]:
        where = {"minute": {"$gte": max(since, CURRENT + 1)}}
        totals = self._select(
            self._db.tallies, where, _totals("$amount", "minute", "queue", "state")
        )
        keyed = ((*one["_id"], one["total"]) for one in totals)
        return [Endings(minute, queue, State(state), n) for minute, queue, state, n in keyed]

    def entry(self, kind: str, name: str, part: str = "") -> str | None:
        found = self._select(self._db.entries, {"kind": kind, "name": name, "part": part})
        return str(found[0]["value"]) if found else None

    def entries(self, kind: str, names: Sequence[str] | None = None) -> list[Entry]:
        where: Document = {"kind": kind, "part": ""}
        if names is not None:
            where["name"] = {"$in": list(names)}
        return [Entry(one["name"], one["value"]) for one in self._select(self._db.entries, where)]

    def put_entry(
        self, kind: str, name: str, value: str, prune_at: int | None = None, part: str = ""
    ) -> None:
        key = {"kind": kind, "name": name, "part": part}
        change = setting({"value": value, "prune_at": prune_at})
        self._apply(self._db.entries, [UpdateOne(key, change, upsert=True)])

    def tidy(self) -> None:
        where = {"prune_at": {"$lte": self.now()}}
        stale = self._select(self._db.entries, where, *first(count=STEP // 10))
        with self._time_for(STEP):
            if keys := [{"kind": entry["kind"], "name": entry["name"]} for entry in stale]:
                self._db.entries.delete_many({"$or": keys}, session=self._session)
            self._db.tallies.delete_many(old_history(self.now()), session=self._session)
