"""Queues, their groups, and counters."""

from time import monotonic
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType, structs

from jobyard.model import names
from jobyard.model.fields import Key
from jobyard.model.limits import LARGEST_LIMIT
from jobyard.model.records import Endings, GroupStats, QueueStats
from jobyard.server.operations.listing import SEARCH_SECONDS
from jobyard.server.operations.paging import NamePaging
from jobyard.server.operations.service import Service

_GROUPS_AT_ONCE = 1000

_Limit = Annotated[int, Meta(ge=1, le=LARGEST_LIMIT)]
_Period = Annotated[float, Meta(gt=0)]


class LimitsView(Struct, omit_defaults=True):
    per: float
    group_per: float
    concurrency: int | None = None
    rate: int | None = None
    capacity: int | None = None
    group_rate: int | None = None


class QueueView(Struct):
    name: str
    scheduled: int
    blocked: int
    ready: int
    running: int
    completed: int
    failed: int
    cancelled: int
    oldest_ready_age: float | None
    paused: bool
    limits: LimitsView


class Queues(Struct):
    queues: list[QueueView]


class NewLimits(Struct, forbid_unknown_fields=True):
    """A limit that is left out is kept, and null is no limit."""

    concurrency: _Limit | UnsetType | None = UNSET
    rate: _Limit | UnsetType | None = UNSET
    per: _Period | UnsetType | None = UNSET
    capacity: _Limit | UnsetType | None = UNSET
    group_rate: _Limit | UnsetType | None = UNSET
    group_per: _Period | UnsetType | None = UNSET


class NewGroupLimits(Struct, forbid_unknown_fields=True):
    """One that is left out is kept, and a null `rate` is no limit."""

    rate: _Limit | UnsetType | None = UNSET
    per: _Period | UnsetType = UNSET


class GroupPage(Struct, omit_defaults=True):
    groups: list[GroupStats]
    next: str | None = None


class Countdown(Struct):
    n: Annotated[int, Meta(ge=0)]


class Child(Struct):
    child_id: Key


class Remaining(Struct):
    remaining: int


def all_stats(service: Service) -> list[QueueStats]:
    return service.store.queries.stats()


def stats_of(service: Service, name: str) -> QueueStats:
    return service.app.queue(name).stats()


def known_names(service: Service) -> list[str]:
    """The queues that have jobs or settings, or that a task or a worker names."""
    app = service.app
    found = {"default", *app.settings.limits, *(task.route.queue for task in app.tasks.values())}
    found |= {stats.name for stats in all_stats(service)}
    found |= {name for one in app.workers() for name in one.queues if not {*"*?["} & {*name}}
    return sorted(found)


def why_unknown(service: Service, name: str) -> str | None:
    """Any name can be a queue, so only its lack of all use shows a mistyped one."""
    if names.queue_name(name) in (known := known_names(service)):
        return None
    return f"no job, task or worker uses a queue {name!r}{names.suggestion(name, known)}"


def endings(service: Service, now: int) -> list[Endings]:
    """How many jobs ended in each minute of the last day."""
    return service.history.read(service.store, now)


def list_queues(service: Service) -> Queues:
    """List the queues that have jobs or settings."""
    return Queues([_view(stats) for stats in all_stats(service)])


def get_queue(service: Service, name: str) -> QueueView:
    """Read a queue's counts and settings."""
    return _view(stats_of(service, name))


def pause_queue(service: Service, name: str) -> QueueView:
    """Start no more of a queue's jobs."""
    service.app.queue(name).pause()
    return get_queue(service, name)


def resume_queue(service: Service, name: str) -> QueueView:
    """Undo a pause."""
    service.app.queue(name).resume()
    service.dispatcher.wake()
    return get_queue(service, name)


def set_limits(service: Service, name: str, body: NewLimits) -> QueueView:
    """Override the limits that the app declares."""
    service.app.queue(name).set_limits(**structs.asdict(body))
    return get_queue(service, name)


def reset_limits(service: Service, name: str) -> QueueView:
    """Go back to the limits that the app declares."""
    service.app.queue(name).reset_limits()
    return get_queue(service, name)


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


def init_counter(service: Service, key: str, body: Countdown) -> None:
    """Start a countdown from `n`. A repeat with the same `n` changes nothing."""
    service.app.counter(key).init(body.n)


def ack_counter(service: Service, key: str, body: Child) -> Remaining:
    """Count one child. A repeat gives the first answer."""
    return Remaining(service.app.counter(key).ack(body.child_id))


def _view(stats: QueueStats) -> QueueView:
    fields = structs.asdict(stats)
    fields["limits"] = LimitsView(**structs.asdict(stats.limits))
    return QueueView(**fields)
