"""valet's lists, which keep jobs and pipelines apart, and filter them by status."""

from time import monotonic
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from jobyard.model.errors import InvalidJob
from jobyard.model.states import Kind, State
from jobyard.server.operations import Service
from jobyard.server.operations.listing import (
    READ_AT_ONCE,
    SEARCH_SECONDS,
    Filters,
    query_of,
    read_page,
)
from jobyard.server.operations.views import Cursor
from jobyard.server.valet.views import STATUS_OF, JobView, Status, views_of

_PAGE_BYTES = 16 * 2**20


class Listing(Filters, kw_only=True):
    status: Annotated[str, Meta(description="One of valet's statuses, in any case.")] = ""
    order: Literal["oldest", "newest"] = "oldest"
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 1000
    cursor: Cursor = ""


class JobPage(Struct, omit_defaults=True):
    jobs: list[JobView]
    next: str | None = None


class PipelinePage(Struct, omit_defaults=True):
    pipelines: list[JobView]
    next: str | None = None


def list_jobs(service: Service, query: Listing) -> JobPage:
    """List jobs. Pipelines are left out, unless `task`, `parent` or `schedule` is given."""
    kinds = set(Kind) - (set() if query.task or query.parent or query.schedule else {Kind.PIPELINE})
    return JobPage(*_page(service, query, kinds))


def list_pipelines(service: Service, query: Listing) -> PipelinePage:
    """List pipelines."""
    only = structs.replace(query, task=query.task or Kind.PIPELINE.value)
    return PipelinePage(*_page(service, only, {Kind.PIPELINE}))


def _page(service: Service, listing: Listing, kinds: set[Kind]) -> tuple[list[JobView], str | None]:
    query, status = query_of(listing), _status(listing.status)
    states = list(query.states)
    if status:
        possible = {state for state in State if STATUS_OF[state] is status}
        if status is Status.IN_PROGRESS and Kind.PIPELINE in kinds:
            possible.add(State.BLOCKED)
        states = [state for state in states or State if state in possible]
        if not states:
            return [], None
    query = structs.replace(query, states=states, oldest_first=listing.order == "oldest")
    cursor = int(listing.cursor) if listing.cursor else None
    views: list[JobView] = []
    size = 0
    deadline = monotonic() + SEARCH_SECONDS
    while True:
        page = read_page(service, query, cursor, min(READ_AT_ONCE, listing.limit + 1))
        records = [record for record in page.jobs if record.kind in kinds]
        for record, view in zip(records, views_of(service, records), strict=True):
            if status and view.status is not status:
                continue
            if len(views) == listing.limit or size > _PAGE_BYTES:
                return views, str(cursor)
            views.append(view)
            cursor, size = record.seq, size + len(record.args) + len(record.errors or "")
        if (cursor := page.cursor) is None:
            return views, None
        if query.text and monotonic() > deadline:
            return views, str(cursor)


def _status(word: str) -> Status | None:
    try:
        return Status(word.upper()) if word else None
    except ValueError:
        raise InvalidJob(f'invalid status: "{word.upper()}"') from None
