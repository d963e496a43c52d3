"""Selecting jobs by filters, including their error type, and reading them in bounded steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic

from msgspec import Struct, structs

from jobyard.client.listing import states_of
from jobyard.model.errors import InvalidJob
from jobyard.model.failures import JobError, decode_errors
from jobyard.model.fields import StoredJob
from jobyard.model.records import Page, Query
from jobyard.model.states import State
from jobyard.model.times import SECOND
from jobyard.server.operations.listing import NAME_FILTERS, SEARCH_SECONDS, name_filters
from jobyard.server.operations.service import Service
from jobyard.stores.search import matcher

MOST_SCANNED = 2000
FIRST_STEP = 100
"""A long read starts with so many jobs, so its page appears as soon with millions as with few."""

_PAGE = 50
_LARGEST_PAGE = 200
_MOST_BYTES = 32 * 2**20
_FILTERS = ("state", *NAME_FILTERS, "text", "error", "within")


class Selection(Struct, frozen=True):
    given: dict[str, str]
    """The filters as they stand in a URL."""
    query: Query

    @classmethod
    def of(cls, asked: Mapping[str, str], now: int) -> "Selection":
        given = {name: asked[name] for name in _FILTERS if asked.get(name)}
        within = whole_number(given, "within")
        named, since = name_filters(given), within and max(0, now - within * SECOND)
        states = states_of(filter(None, given.get("state", "").split(",")))
        return cls(given, Query(states=states, since=since, **named))

    def narrowed(self, states: Sequence[State], until: int) -> "Selection | None":
        """Keep only jobs in these states, made before `until`. None if no state is left."""
        left = [state for state in self.query.states or states if state in states]
        query = structs.replace(self.query, states=left, until=until, oldest_first=True)
        return Selection(self.given, query) if left else None

    def matches(self, job: StoredJob) -> bool:
        query = self.query
        return (
            (not query.states or job.state in query.states)
            and all(getattr(query, name) in (None, getattr(job, name)) for name in NAME_FILTERS)
            and (not query.text or matcher(query.text)(job.label, job.args))
            and (query.since or 0) <= job.created_at < (query.until or job.created_at + 1)
            and self.given.get("error") in (None, _error_type(job))
        )

    def scan(self, service: Service, cursor: int | None, most: int | None = None) -> "Scan":
        return Scan(service, self.query, cursor, most, self.given.get("error"))


@dataclass
class Scan:
    """Iterates over matching jobs, until it has found `most` or has read enough for one request.

    Afterwards `cursor` is where to go on, or None if there are no more.
    """

    service: Service
    query: Query
    cursor: int | None = None
    most: int | None = None
    error_type: str | None = None
    reached: int | None = None
    """When the last job that it looked at was created, if that is known."""

    budget: int | None = None
    """How many jobs it may read, if fewer than `MOST_SCANNED`."""

    def __iter__(self) -> Iterator[StoredJob]:
        found = asked = size = 0
        deadline, budget = monotonic() + SEARCH_SECONDS, self.budget or MOST_SCANNED
        limit = min(_PAGE, self.most or _PAGE)  # Start small, as a job may hold megabytes.
        while asked < budget and size < _MOST_BYTES:
            page = self._next_page(limit)
            # A search for text reads far more than it finds, so its time bounds it too.
            asked += len(page.jobs) if self.query.text else limit
            for record in page.jobs:
                size += size_of(record)
                if self.error_type is None or _error_type(record) == self.error_type:
                    yield record
                    if (found := found + 1) == self.most:
                        self.cursor = page.cursor if record is page.jobs[-1] else record.seq
                        self.reached = record.created_at
                        return
            self.cursor = page.cursor
            if page.cursor is None or (self.query.text and monotonic() > deadline):
                return
            wanted = self.most - found if self.most and not self.error_type else _LARGEST_PAGE
            limit = min(_LARGEST_PAGE, budget - asked, max(wanted, _PAGE))

    def _next_page(self, limit: int) -> Page:
        """No index has the times, so given `since` a store would read on to its oldest job."""
        query = self.query
        since = 0 if query.oldest_first else query.since or 0
        asked = structs.replace(query, since=None) if since else query
        page = self.service.store.queries.find(asked, self.cursor, limit)
        reached = page.reached or (page.jobs[-1].created_at if page.jobs else None)
        self.reached = reached or self.reached
        recent = [job for job in page.jobs if job.created_at >= since]
        # Jobs are stored nearly in the order of their times, so only a whole page ends the scan.
        is_past = not recent and reached is not None and reached < since
        return Page(recent, None if is_past else page.cursor)


def size_of(record: StoredJob) -> int:
    return len(record.args) + len(record.result or "") + len(record.errors or "")


def last_error(record: StoredJob) -> JobError | None:
    return decode_errors(record.errors.rpartition("\n")[2])[0] if record.errors else None


def _error_type(record: StoredJob) -> str | None:
    error = last_error(record)
    return error.type if error else None


def whole_number(given: Mapping[str, str], name: str) -> int | None:
    text = given.get(name, "")
    if text and not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InvalidJob(f"{name} must be a whole number, not {text!r:.50}")
    return int(text) if text else None
