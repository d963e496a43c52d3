"""The few shapes of command from which transactions and queries are made.

A document holds at most 16 MB. Arguments and a result always fit. Errors and follow-ups may not,
so a long one is kept in `texts`, and the job has `True` in its place.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pymongo
from msgspec import convert
from pymongo import DeleteMany, InsertOne, UpdateMany, UpdateOne
from pymongo.client_session import ClientSession
from pymongo.collection import Collection
from pymongo.errors import BulkWriteError

from jobyard.model.fields import StoredJob
from jobyard.stores.migrations import expect_current
from jobyard.stores.mongodb.connection import COMMAND_DEADLINE, LONG_COMMAND_DEADLINE
from jobyard.stores.mongodb.layout import NOW, VERSION, Collections, Document
from jobyard.stores.rules.database import Collision
from jobyard.stores.rules.rows import COLUMNS

Write = InsertOne[Document] | UpdateOne | UpdateMany | DeleteMany

KEYS = COLUMNS | {"seq": "_id"}
"""The key in a document of each field."""
_FIELDS = {key: field for field, key in KEYS.items()}

_ONE_REPLY = 1_000_000
"""A batch size at which only the 16 MB of a reply splits an answer."""
_MANY = 50
_MAX_VALUES = 5000
SHORT_VALUE = 500
"""`_MAX_VALUES` of so many characters, which any id or name is within, fit a command's 16 MB."""
_UNBOUNDED = ("errors", "follow_ups")
_LONG_TEXT = 2**19
"""Characters, of up to four bytes each."""
_PART = 15 * 2**20
"""Bytes. Errors, which change, always fit in one part, so no reader sees a mixture."""
_DUPLICATE_KEY = 11000


class Commands:
    """It runs commands in one session, or in none."""

    def __init__(self, db: Collections, session: ClientSession | None = None) -> None:
        self.db, self.session = db, session
        self.instant: int | None = None
        """The time, once a command has read it."""

    def now(self) -> int:
        if self.instant is None:
            self.entries_and_clock()
        assert self.instant is not None
        return self.instant

    def entries_and_clock(self, *wanted: Document) -> list[Document]:
        """The entries that match any of these. It also reads the time, and checks the version."""
        found = self.select(self.db.entries, {"$or": [VERSION, *wanted]}, {"$set": {"now": NOW}})
        expect_current(next((one["value"] for one in found if one["kind"] == "schema"), None))
        self.instant = self.instant or found[0]["now"]
        return [one for one in found if one["kind"] != "schema"]

    @contextlib.contextmanager
    def time_for(self, documents: float) -> Iterator[None]:
        """Allow more time for a command on many documents."""
        if documents < _MANY:
            yield
        else:
            # A server that is already gone is found out within the usual deadline. This asks the
            # driver's monitor, and so costs no request.
            with pymongo.timeout(COMMAND_DEADLINE):
                _ = self.db.client.is_primary
            with pymongo.timeout(LONG_COMMAND_DEADLINE):
                yield

    def select(
        self, source: Collection[Document], where: Document, *stages: Document, **options: Any
    ) -> list[Document]:
        pipeline = [{"$match": where}, *stages]
        return source.aggregate(pipeline, self.session, batchSize=_ONE_REPLY, **options).to_list()

    def jobs(self, index: str, where: Document, *stages: Document) -> list[Document]:
        return self.select(self.db.jobs, where, *stages, hint=index)

    def jobs_among(
        self, index: str, key: str, values: Sequence[Any], *stages: Document, **where: Any
    ) -> list[Document]:
        with self.time_for(len(values)):
            return [
                job
                for some in pieces(values)
                for job in self.jobs(index, {key: {"$in": some}} | where, *stages)
            ]

    def starting_from(self, seeds: Sequence[Document], *stages: Document) -> list[Document]:
        """Make many small look-ups in one round trip."""
        pipeline = [{"$documents": {"$literal": seeds}}, *stages]
        return self.db.database.aggregate(pipeline, self.session, batchSize=_ONE_REPLY).to_list()

    def apply(self, target: Collection[Document], writes: Sequence[Write], size: int = 0) -> int:
        """Send all the writes as one command. Returns how many documents they matched."""
        if not writes:
            return 0
        try:
            with self.time_for(size or len(writes)):
                return target.bulk_write(writes, session=self.session).matched_count
        except BulkWriteError as error:
            if any(one["code"] == _DUPLICATE_KEY for one in error.details["writeErrors"]):
                raise Collision from error
            raise

    def encode(self, seq: int, fields: dict[str, Any]) -> Document:
        """Some of a job's fields as its document should have them. Long texts are set aside."""
        for column in _UNBOUNDED:
            if len(fields.get(column) or "") > _LONG_TEXT:
                key, data = {"seq": seq, "column": column}, fields[column].encode()
                self.db.texts.delete_many(key, session=self.session)
                parts = [
                    InsertOne(key | {"part": start, "text": data[start : start + _PART]})
                    for start in range(0, len(data), _PART)
                ]
                self.apply(self.db.texts, parts, size=len(data) // 1000)
                fields[column] = True
        return {KEYS[name]: value for name, value in fields.items()}

    def decode(self, jobs: list[Document]) -> list[StoredJob]:
        aside = [(job, column) for job in jobs for column in _UNBOUNDED if job.get(column) is True]
        if aside:
            texts: defaultdict[tuple[int, str], bytes] = defaultdict(bytes)
            where = {"seq": {"$in": [job["_id"] for job, _ in aside]}}
            order = {"$sort": {"seq": 1, "column": 1, "part": 1}}
            for part in self.select(self.db.texts, where, order):
                texts[part["seq"], part["column"]] += part["text"]
            for job, column in aside:
                job[column] = texts[job["_id"], column].decode()
        unread = {"args": "", "created_at": 0}
        named = [unread | {_FIELDS.get(key, key): job[key] for key in job} for job in jobs]
        return convert(named, list[StoredJob])


def pieces(values: Sequence[Any]) -> Iterator[list[Any]]:
    for start in range(0, len(values), _MAX_VALUES):
        yield list(values[start : start + _MAX_VALUES])


def first(order: Document | None = None, count: int = 1) -> list[Document]:
    return [*([{"$sort": order}] if order else []), {"$limit": count}]


def only(*keys: str) -> Document:
    return {"$project": dict.fromkeys(keys, 1)}


def totals(amount: str | int, *keys: str) -> Document:
    return {"$group": {"_id": [f"${key}" for key in keys], "total": {"$sum": amount}}}


def distinct(key: str) -> Document:
    """Right after a match on all the earlier fields of an index, it skips from value to value."""
    return {"$group": {"_id": f"${key}"}}


def look_up(
    name: str,
    source: Collection[Document],
    where: Document,
    *stages: Document,
    on: tuple[str, str] | None = None,
) -> Document:
    """A stage that puts under `name` what matches `where`.

    `on` is a field of the seed and a field of the source, which must then be equal. If the seed has
    a list there, any of its values will do.
    """
    join = {"localField": on[0], "foreignField": on[1]} if on else {}
    pipeline = [{"$match": where}, *stages]
    return {"$lookup": {"from": source.name, "pipeline": pipeline, "as": name} | join}


def exists(
    name: str, source: Collection[Document], where: Document, on: tuple[str, str] | None = None
) -> Document:
    return look_up(name, source, where, *first(), only("_id"), on=on)


def field(found: list[Document], name: str) -> Any:
    """A field of the one document that a look-up found, if it did."""
    return found[0][name] if found else None


def setting(fields: Document) -> Document:
    """An update that leaves out what is None, as the partial indexes need."""
    given = {name: value for name, value in fields.items() if value is not None}
    return {"$set": given, "$unset": {name: "" for name in fields if name not in given}}
