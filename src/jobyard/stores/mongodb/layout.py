"""A namespace's collections, and how it is created. Each is named `<namespace>.<name>`:

    jobs      one document a job. The fields are `transactional.rows.Row`, with `seq` as `_id`;
              one that is None is left out
    texts     (seq, column, part) -> text, for what might not fit in its job's document
    tallies   (minute, queue, state, shard) -> amount; a count is the sum over its shards
    entries   (kind, name, part) -> value, prune_at. The kind `schema` has the version, the
              namespace's lock, and the last `seq` given out. For the kind `line`, see line.py

A plain job is only ever in the indexes by_id and by_state, and in by_prune once it has ended.
"""

from typing import Any

from pymongo import IndexModel
from pymongo.database import Database

from jobyard.model.errors import ConfigurationError
from jobyard.stores.contract import SCHEMA_VERSION, check_version
from jobyard.stores.transactional.rows import (
    BLOCKED,
    GROUPED,
    HOLDING,
    READY,
    RUNNING,
    SCHEDULED,
    WAITING,
)

Document = dict[str, Any]

OLDEST_SERVER = (6, 0)

VERSION, LOCK, SEQUENCE = (
    {"kind": "schema", "name": name, "part": ""} for name in ("version", "lock", "sequence")
)

NOW = {"$multiply": [{"$toLong": "$$NOW"}, 1000]}
"""The server's clock, which counts whole milliseconds, in microseconds."""

# A query can use a partial index only if it repeats the index's condition.
PRESENT = {"$exists": True}
UNSTARTED = {"state": {"$in": [SCHEDULED, BLOCKED, READY]}}
UNFINISHED = {"state": {"$in": [SCHEDULED, BLOCKED, READY, RUNNING]}}
IN_GROUP = {"gate": {"$gte": HOLDING}}
WIDE = {"gate": WAITING, "group_limit": {"$gt": 1}}
IS_READY = {
    False: {"state": READY, "lane": {"$lt": GROUPED}},
    True: {"state": READY, "lane": {"$gte": GROUPED}},
}
READY_ORDER = {False: {"lane": 1, "_id": 1}, True: {"lane": 1, "due_at": 1, "_id": 1}}
READY_INDEX = {False: "by_state", True: "by_turn"}


def _index(name: str, fields: str, only: Document | None = None, **options: Any) -> IndexModel:
    if only:
        options["partialFilterExpression"] = only
    return IndexModel([(field, 1) for field in fields.split()], name=name, **options)


_INDEXES = {
    "jobs": [
        _index("by_id", "id", unique=True),
        _index("by_state", "state queue lane _id"),
        _index("by_prune", "prune_at", {"prune_at": PRESENT}),
        _index("by_wake", "wake_at _id", {"wake_at": PRESENT}),
        _index("by_expiry", "expires_at", {"expires_at": PRESENT} | UNSTARTED),
        _index("by_turn", "queue lane due_at _id", IS_READY[True]),
        _index("by_group", "queue group_name gate due_at _id", IN_GROUP),
        _index("by_width", "queue", WIDE),
        _index("by_parent", "parent ordinal", {"parent": PRESENT}),
        _index("by_key", "unique_key", {"unique_key": PRESENT} | UNFINISHED, unique=True),
        _index("by_label", "label _id", {"label": PRESENT}),
    ],
    "texts": [_index("by_job", "seq column part", unique=True)],
    "tallies": [_index("by_minute", "minute queue state shard", unique=True)],
    "entries": [
        _index("by_name", "kind name part", unique=True),
        _index("by_prune", "prune_at", {"prune_at": PRESENT}),
    ],
}


class Collections:
    def __init__(self, database: Database[Document], namespace: str) -> None:
        self.database = database
        self.client = database.client
        self._all = {name: database[f"{namespace}.{name}"] for name in _INDEXES}
        self.jobs, self.texts, self.tallies, self.entries = self._all.values()

    def is_created(self, location: str) -> bool:
        version = self.entries.find_one(VERSION)
        if version:
            check_version(int(version["value"]), location)
        return version is not None

    def check_server(self, location: str) -> None:
        hello = self.client.admin.command("hello")
        if "setName" not in hello and hello.get("msg") != "isdbgrid":
            raise ConfigurationError(
                f"{location} is no replica set, so it has no transactions and could lose jobs. "
                "Start mongod with --replSet rs0 and run rs.initiate() once; one member is enough"
            )
        build = self.client.server_info()
        if tuple(build["versionArray"]) < OLDEST_SERVER:
            raise ConfigurationError(f"MongoDB 6.0 is needed, and {location} is {build['version']}")

    def create(self) -> None:
        """Each step is harmless to repeat or to race, and the version comes last."""
        for name, indexes in _INDEXES.items():
            self._all[name].create_indexes(indexes)
        for key, value in ((LOCK, 0), (SEQUENCE, 0), (VERSION, str(SCHEMA_VERSION))):
            self.entries.update_one(key, {"$setOnInsert": {"value": value}}, upsert=True)
