"""Finding jobs by the API's filters, and counting them over time."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct, field, structs

from jobyard.client.listing import pages, states_of
from jobyard.model import names
from jobyard.model.errors import InvalidJob
from jobyard.model.records import Page, Query
from jobyard.model.requests import Time, parse_time
from jobyard.model.states import State
from jobyard.model.times import DAY, MINUTE, to_datetime, to_instant
from jobyard.server.operations.service import Service
from jobyard.server.operations.views import Instant

READ_AT_ONCE = 250
SEARCH_SECONDS = 0.5
"""After so long, a search for text answers with what it has found."""
NAME_FILTERS = ("queue", "task", "group", "label", "parent", "schedule")

_COUNTED_SPAN = 30 * DAY


class Filters(Struct, kw_only=True):
    """An empty filter is no filter."""

    state: Annotated[str, Meta(description="States, separated by commas.")] = ""
    queue: str = ""
    task: str = ""
    group: str = ""
    label: Annotated[str, Meta(description="The job's name.")] = ""
    parent: str = ""
    schedule: str = ""
    text: Annotated[str, Meta(description="A part of the name or the arguments, in any case.")] = ""
    since: Time = ""
    until: Time = ""


class Counting(Filters, kw_only=True):
    interval: Annotated[int, Meta(ge=1, le=10_000_000, description="Minutes.")] = 1440


class Bucket(Struct):
    start: Instant
    total: int = 0
    states: dict[str, int] = field(default_factory=lambda: {state.value: 0 for state in State})


class Buckets(Struct):
    buckets: list[Bucket]


def count_jobs(service: Service, query: Counting) -> Buckets:
    """Count jobs by their state now, in buckets of creation time: by default, the last 30 days."""
    wanted, width = query_of(query), query.interval * MINUTE
    start = wanted.since
    if start is None:
        start = max(0, (wanted.until or service.store.queries.now()) - _COUNTED_SPAN)
    origin = start if query.since else 0  # Without `since`, days begin at midnight UTC.
    buckets: dict[int, Bucket] = {}
    for page in pages(service.store, structs.replace(wanted, since=start), READ_AT_ONCE):
        for record in page:
            at = record.created_at - (record.created_at - origin) % width
            bucket = buckets.get(at) or buckets.setdefault(at, Bucket(to_datetime(at)))
            bucket.total += 1
            bucket.states[record.state] += 1
    return Buckets([buckets[at] for at in sorted(buckets)])


def read_page(service: Service, query: Query, cursor: int | None, size: int) -> Page:
    return service.store.queries.find(query, cursor, size)


def query_of(filters: Filters) -> Query:
    since, until = (
        to_instant(parse_time(name, text)) if (text := getattr(filters, name)) else None
        for name in ("since", "until")
    )
    if since is not None and until is not None and since > until:
        raise InvalidJob("since is after until")
    named = name_filters(structs.asdict(filters))
    states = states_of(word.strip().lower() for word in filters.state.split(",") if word)
    return Query(states=states, since=since, until=until, **named)


def name_filters(given: Mapping[str, str]) -> dict[str, Any]:
    """Check the filters that take a name or a text, and leave out the empty ones."""
    return {
        name: names.key(name, given[name]) for name in (*NAME_FILTERS, "text") if given.get(name)
    }
