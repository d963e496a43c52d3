"""The clock, and the few shapes of command from which the tables are made."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pymongo
from pymongo import InsertOne, UpdateMany, UpdateOne
from pymongo.client_session import ClientSession
from pymongo.collection import Collection
from pymongo.errors import BulkWriteError, OperationFailure

from jobyard.stores.mongodb.connection import LONG_COMMAND_DEADLINE
from jobyard.stores.mongodb.layout import LOCK, NOW, SEQUENCE, Collections, Document
from jobyard.stores.transactional.tables import Collision, Tables

Write = InsertOne[Document] | UpdateOne | UpdateMany

_ONE_REPLY = 1_000_000
"""A batch size at which only the 16 MB of a reply splits an answer."""
_MANY = 50
_MOST_VALUES = 5000
SHORT_VALUE = 500
"""`_MOST_VALUES` of so many characters, which any id or name is within, fit a command's 16 MB."""
_DUPLICATE_KEY = 11000


class Commands(Tables):
    def __init__(
        self,
        collections: Collections,
        session: ClientSession | None = None,
        give_way: Callable[[], None] = lambda: None,
    ) -> None:
        self._db = collections
        self._session = session
        self._give_way = give_way
        self._now: int | None = None

    def now(self) -> int:
        if self._now is None:
            self._now = round(self._db.client.admin.command("hello")["localTime"].timestamp() * 1e3)
            self._now *= 1000
        return self._now

    def lock(self) -> None:
        self._give_way()
        # Only a write that changes the document locks it. Counting on within a millisecond does
        # that, and keeps the instants of one holder after those of the last.
        same_millisecond = {"$eq": [{"$subtract": ["$value", {"$mod": ["$value", 1000]}]}, NOW]}
        value = {"$cond": [same_millisecond, {"$add": ["$value", 1]}, NOW]}
        self._now = self._advance(LOCK, {"value": value}, self._session)["value"]

    def _reserve(self, count: int) -> range:
        """Numbers for new jobs. Outside the transaction, so that producers do not conflict."""
        sequence = self._advance(SEQUENCE, {"value": {"$add": ["$value", count]}, "at": NOW}, None)
        self._now = self._now or sequence["at"]
        return range(sequence["value"] - count + 1, sequence["value"] + 1)

    def _advance(self, key: Document, fields: Document, session: ClientSession | None) -> Document:
        # No need to wait for a majority: the commit that follows is later in the same log.
        entries = self._db.entries.with_options(write_concern=pymongo.WriteConcern(w=1))
        entry = entries.find_one_and_update(
            key, [{"$set": fields}], return_document=True, session=session
        )
        if entry is None:
            raise OperationFailure("its collections have been dropped")
        return entry

    @contextlib.contextmanager
    def _time_for(self, documents: float) -> Iterator[None]:
        if documents < _MANY:
            yield
        else:
            self.now()  # A server that is already gone is found out within the usual deadline.
            with pymongo.timeout(LONG_COMMAND_DEADLINE):
                yield

    def _select(
        self, source: Collection[Document], where: Document, *stages: Document, **options: Any
    ) -> list[Document]:
        pipeline = [{"$match": where}, *stages]
        return source.aggregate(pipeline, self._session, batchSize=_ONE_REPLY, **options).to_list()

    def _jobs(self, index: str, where: Document, *stages: Document) -> list[Document]:
        return self._select(self._db.jobs, where, *stages, hint=index)

    def _jobs_among(
        self, index: str, field: str, values: Sequence[Any], *stages: Document, **where: Any
    ) -> list[Document]:
        with self._time_for(len(values)):
            return [
                job
                for some in pieces(values)
                for job in self._jobs(index, {field: {"$in": some}} | where, *stages)
            ]

    def _starting_from(self, seeds: Sequence[Document], *stages: Document) -> list[Document]:
        """Many small look-ups in one round trip."""
        pipeline = [{"$documents": {"$literal": seeds}}, *stages]
        return self._db.database.aggregate(pipeline, self._session, batchSize=_ONE_REPLY).to_list()

    def _apply(self, target: Collection[Document], writes: Sequence[Write], size: int = 0) -> int:
        """One command for all the writes. Returns how many documents they matched."""
        if not writes:
            return 0
        try:
            with self._time_for(size or len(writes)):
                return target.bulk_write(writes, session=self._session).matched_count
        except BulkWriteError as error:
            if any(one["code"] == _DUPLICATE_KEY for one in error.details["writeErrors"]):
                raise Collision from error
            raise


def pieces(values: Sequence[Any]) -> Iterator[list[Any]]:
    for start in range(0, len(values), _MOST_VALUES):
        yield list(values[start : start + _MOST_VALUES])


def first(order: Document | None = None, count: int = 1) -> list[Document]:
    return [*([{"$sort": order}] if order else []), {"$limit": count}]


def only(*fields: str) -> Document:
    return {"$project": dict.fromkeys(fields, 1)}


def look_up(
    name: str, source: Collection[Document], where: Document, *stages: Document, on: str = ""
) -> Document:
    """A stage that puts under `name` what matches `where`, and the seed's field `on` if given."""
    join = {"localField": on, "foreignField": on} if on else {}
    pipeline = [{"$match": where}, *stages]
    return {"$lookup": {"from": source.name, "pipeline": pipeline, "as": name} | join}


def exists(name: str, source: Collection[Document], where: Document, on: str = "") -> Document:
    return look_up(name, source, where, *first(), only("_id"), on=on)


def setting(fields: Document) -> Document:
    """An update that leaves out what is None, as the partial indexes need."""
    given = {name: value for name, value in fields.items() if value is not None}
    return {"$set": given, "$unset": {name: "" for name in fields if name not in given}}
