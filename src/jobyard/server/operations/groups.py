"""A queue's groups: their counts, pause and limits."""

from time import monotonic

from msgspec import UNSET, Struct, UnsetType, structs

from jobyard.model import names
from jobyard.model.fields import StoredJob
from jobyard.model.records import GroupStats
from jobyard.server.operations.listing import SEARCH_SECONDS
from jobyard.server.operations.paging import NamePaging
from jobyard.server.operations.queues import Limit, PeriodSeconds
from jobyard.server.operations.service import Service

_GROUPS_AT_ONCE = 1000


class NewGroupLimits(Struct, forbid_unknown_fields=True):
    """One that is left out is kept, and a null `rate` is no limit."""

    rate: Limit | UnsetType | None = UNSET
    per: PeriodSeconds | UnsetType = UNSET


class GroupPage(Struct, omit_defaults=True):
    groups: list[GroupStats]
    next: str | None = None


def list_groups(service: Service, name: str, query: NamePaging) -> GroupPage:
    """List a queue's groups that have jobs in flight or waiting."""
    after = names.key("cursor", query.cursor) if query.cursor else None
    groups = service.store.queries.groups(names.queue_name(name), after, query.limit + 1)
    page = service.store.metadata.with_limits(name, groups[: query.limit])
    return GroupPage(page, page[-1].name if len(groups) > len(page) else None)


def search_groups(service: Service, name: str, text: str, query: NamePaging) -> GroupPage:
    """As `list_groups`, for those with this text in their names. A page may be short."""
    deadline, found = monotonic() + SEARCH_SECONDS, list[GroupStats]()
    after: str | None = query.cursor
    while after is not None and len(found) <= query.limit:
        groups = service.store.queries.groups(name, after or None, _GROUPS_AT_ONCE)
        found += [one for one in groups if text.casefold() in one.name.casefold()]
        after = groups[-1].name if len(groups) == _GROUPS_AT_ONCE else None
        if monotonic() > deadline:
            break
    page = service.store.metadata.with_limits(name, found[: query.limit])
    return GroupPage(page, page[-1].name if len(found) > len(page) else after)


def slot_holders(service: Service, queue: str, groups: list[str], most: int) -> list[StoredJob]:
    """Up to `most` of the jobs that have each group's slots."""
    return service.store.queries.holders(queue, groups, most)


def get_group(service: Service, name: str, group: str) -> GroupStats:
    """Read a group's counts, and the pause, hold and rate in force. It need not have jobs."""
    return service.app.queue(name).group(group).stats()


def pause_group(service: Service, name: str, group: str) -> GroupStats:
    """Start no more of a group's jobs."""
    service.app.queue(name).group(group).pause()
    return get_group(service, name, group)


def resume_group(service: Service, name: str, group: str) -> GroupStats:
    """End a group's pause, and any hold that a job has put on it."""
    service.app.queue(name).group(group).resume()
    service.dispatcher.wake()
    return get_group(service, name, group)


def set_group_limits(service: Service, name: str, group: str, body: NewGroupLimits) -> GroupStats:
    """Override the queue's `group_rate` and `group_per` for one group."""
    service.app.queue(name).group(group).set_limits(**structs.asdict(body))
    return get_group(service, name, group)


def reset_group_limits(service: Service, name: str, group: str) -> GroupStats:
    """Go back to the queue's `group_rate` and `group_per`."""
    service.app.queue(name).group(group).reset_limits()
    return get_group(service, name, group)
