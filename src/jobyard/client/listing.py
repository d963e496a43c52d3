"""Listing jobs and workers."""

from collections.abc import Iterable, Iterator

from msgspec import json, structs

from jobyard.model.errors import InvalidJob
from jobyard.model.fields import StoredJob
from jobyard.model.info import JobInfo, WorkerInfo, info_of
from jobyard.model.records import Query
from jobyard.model.states import State
from jobyard.model.times import to_datetime
from jobyard.stores.contract import Store

_PAGE = 200


def pages(store: Store, query: Query, size: int = _PAGE) -> Iterator[list[StoredJob]]:
    cursor = None
    while True:
        page = store.queries.find(query, cursor, size)
        yield page.jobs
        if (cursor := page.cursor) is None:
            return


def jobs_matching(store: Store, query: Query) -> Iterator[JobInfo]:
    return (info_of(job) for page in pages(store, query) for job in page)


def workers_of(store: Store) -> list[WorkerInfo]:
    return [
        structs.replace(json.decode(one.info, type=WorkerInfo), seen_at=to_datetime(one.seen_at))
        for one in store.metadata.workers()
    ]


def states_of(given: State | str | Iterable[State | str] | None) -> list[State]:
    words = [given] if isinstance(given, str) else list(given or ())
    for word in words:
        if word not in list(State):
            raise InvalidJob(f"there is no state {word!r:.50}; use one of {', '.join(State)}")
    return list(dict.fromkeys(map(State, words)))
