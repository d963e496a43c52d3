"""Queues: their counts, pause and limits."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType, structs

from jobyard.model import names
from jobyard.model.limits import LARGEST_LIMIT
from jobyard.model.records import Endings, QueueStats
from jobyard.server.operations.service import Service

Limit = Annotated[int, Meta(ge=1, le=LARGEST_LIMIT)]
PeriodSeconds = Annotated[float, Meta(gt=0)]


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

    concurrency: Limit | UnsetType | None = UNSET
    rate: Limit | UnsetType | None = UNSET
    per: PeriodSeconds | UnsetType | None = UNSET
    capacity: Limit | UnsetType | None = UNSET
    group_rate: Limit | UnsetType | None = UNSET
    group_per: PeriodSeconds | UnsetType | None = UNSET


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
    """A message if nothing uses this queue. Any name is valid, so a typo shows only that way."""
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


def _view(stats: QueueStats) -> QueueView:
    fields = structs.asdict(stats)
    fields["limits"] = LimitsView(**structs.asdict(stats.limits))
    return QueueView(**fields)
