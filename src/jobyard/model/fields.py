"""A job's fields. Each is declared here, and the stores, the broker and the service follow.

Instants and durations are microseconds; see `times`. `args`, `options`, `result`, `progress` and
`notes` are JSON text that a store keeps without looking inside.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from msgspec import Meta, Struct

from jobyard.model.job_records import summary_of
from jobyard.model.names import MAX_KEY_LENGTH
from jobyard.model.policy import Backoff
from jobyard.model.states import Kind, Pool, State
from jobyard.model.times import Duration

if TYPE_CHECKING:
    from jobyard.model.specs import Spec

NO_GROUP_LIMIT = 2**31 - 1

Key = Annotated[str, Meta(max_length=MAX_KEY_LENGTH)]


class JobAttributes(Struct, kw_only=True, gc=False):
    """What a caller says of a job, and is shown again as it was given.

    The template, the stored job, `JobInfo`, and the service's request and view all inherit these.
    """

    label: Key | None = None
    description: str | None = None
    group: Key | None = None
    unique: Key | None = None


ATTRIBUTES = JobAttributes.__struct_fields__


def attributes_of(source: JobAttributes) -> dict[str, Any]:
    return {name: getattr(source, name) for name in ATTRIBUTES}


class TaskOptions(TypedDict, total=False):
    """The keywords of `@app.task`, for type checkers."""

    queue: str
    priority: int
    max_attempts: int
    backoff: Backoff
    timeout: Duration | None
    soft_timeout: Duration | None
    on_failure: Spec[Any] | None


class JobOptions(TaskOptions, total=False):
    """The keywords of `using`, for type checkers. Each of the `JobAttributes` is among them."""

    label: str | None
    description: str | None
    group: str | None
    unique: str | None
    id: str | None
    delay: Duration | None
    run_at: datetime | None
    expires: Duration | datetime | None
    group_limit: int | None
    debounce: Duration | None
    max_wait: Duration | None
    on_finish: Spec[Any] | None
    meta: Mapping[str, str] | None


class JobTemplate(JobAttributes, frozen=True, omit_defaults=True):  # type: ignore[misc]
    """All of a new job but its id and its arguments. Jobs of one task usually share one.

    A store copies each field to the `StoredJob` field of the same name, if there is one.
    """

    task: str
    queue: str
    priority: int = 0
    options: str | None = None
    delay: int = 0
    """It counts from the enqueue or, in a flow, from the job's turn."""
    run_at: int | None = None
    expires_in: int | None = None
    expires_at: int | None = None
    group_limit: int = 1
    follow_ups: str | None = None
    """`FollowUps` as JSON."""
    kind: Kind = Kind.TASK
    size: int = 0
    """How many members a flow has."""
    max_failures: int = 0
    pool: Pool = Pool.UNKNOWN
    debounce: int | None = None
    max_wait: int | None = None
    schedule: str | None = None


class GroupSlot(StrEnum):
    """Where a job stands in its group."""

    HELD = "held"
    WAITING = "waiting"
    """The job is in its group's line, which is ordered by `due_at`."""


class StopRequest(StrEnum):
    """What was asked of a job that could not end at once."""

    CANCEL = "cancel"
    REMOVE = "remove"


class Phase(StrEnum):
    """What a flow is doing to its members, as it goes through them in order."""

    STARTING = "starting"
    CANCELLING = "cancelling"
    RETRYING = "retrying"


class StoredJob(JobAttributes, omit_defaults=True):
    """A job as every store keeps it. The fields are the columns, and the fields of Lua's rows."""

    seq: int
    """The store's number for the job. It rises with each job added, and is never used again."""
    id: str
    state: State
    task: str
    queue: str
    created_at: int
    args: str
    priority: int = 0
    options: str | None = None
    follow_ups: str | None = None
    """It may be large, so a query gives only some text that is not empty."""
    cause: str | None = None
    """On every job of a follow-up: the id of the job whose ending added it."""
    schedule: str | None = None
    """The schedule whose tick added it."""
    has_successor: bool = False
    """Another job with its unique key may be waiting for its ending."""

    # Waiting
    delay: int = 0
    due_at: int | None = None
    wake_at: int | None = None
    """When the sweep must look at the job: it falls due, or its flow has members left to visit."""
    expires_at: int | None = None
    pool: Pool = Pool.UNKNOWN
    is_grouped: bool = False
    group_limit: int = 1
    group_slot: GroupSlot | None = None
    is_throttled: bool = False
    """It would be ready, but for its group's rate, hold or pause."""

    # Running
    no_prefetch: bool = False
    """A worker may claim the job only when it can start it at once."""
    args_size: int = 0
    """The length of `args`, rounded down to a whole `ARGS_BLOCK`. So for most jobs it is 0."""
    token: str | None = None
    started_at: int | None = None
    lease_until: int | None = None
    stop_request: StopRequest | None = None
    attempts: int = 0
    rescues: int = 0
    progress: str | None = None
    notes: str | None = None
    records: str | None = None
    """A `RecordSummary`, once the job owns a record."""
    errors: str | None = None
    """One `<instant> <error>` a line, oldest first; see `failures.append_error`."""

    # Finished
    result: str | None = None
    finished_at: int | None = None
    prune_at: int | None = None
    """Set on a finished job that has no parent. Its members are deleted with it."""

    # A member of a flow
    parent: str | None = None
    position: int = 0
    awaits_turn: bool = False
    """Its flow has never started it. That stays so even if it is cancelled.

    A job that has no flow awaits its turn while it is the successor of another with its unique key.
    """

    # A flow
    kind: Kind = Kind.TASK
    size: int = 0
    """How many members it has. Those of a task are the jobs that it has called."""
    pending: int = 0
    """How many members have not ended."""
    failures: int = 0
    max_failures: int = 0
    phase: Phase | None = None
    next_member: int = 0
    """The position that the phase has reached. In a starting pipeline, the current step."""
    holds_cause: bool = False
    """A member has started follow-ups, which read it as their cause. So the flow is kept longer."""

    @property
    def is_flow(self) -> bool:
        return self.kind is not Kind.TASK

    @property
    def is_successor(self) -> bool:
        return self.awaits_turn and not (self.parent or self.state.final)

    @property
    def is_waiting(self) -> bool:
        """Whether it waits in a `sleep`, a `receive` or a `call`."""
        waits = self.kind is Kind.CALLER or summary_of(self.records).is_suspended
        return waits and not self.state.final

    @property
    def first_member(self) -> int:
        """The members before this position are of earlier calls, and no longer bear on the job."""
        if self.kind in (Kind.PIPELINE, Kind.PARALLEL):
            return 0
        return self.size - self.is_flow

    @property
    def cancelling(self) -> bool:
        return self.stop_request is not None and self.finished_at is None

    @property
    def worker(self) -> str | None:
        """The worker of the latest claim."""
        return self.token and self.token.partition(":")[0]

    @property
    def has_follow_ups(self) -> bool:
        """Whether it was given an `on_finish` or an `on_failure` of its own."""
        return bool(self.follow_ups)


COPIED_FIELDS = tuple(
    name for name in JobTemplate.__struct_fields__ if name in StoredJob.__struct_fields__
)
"""The fields that a stored job takes from its template."""
