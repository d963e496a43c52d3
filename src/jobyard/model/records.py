"""What crosses the store's contracts, besides the job itself, which `fields` declares.

Instants and durations are microseconds; see `times`.
"""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum

from msgspec import Struct, field

from jobyard.model.fields import NO_GROUP_LIMIT, JobTemplate, StoredJob
from jobyard.model.job_records import Operation
from jobyard.model.limits import Limits
from jobyard.model.states import Pool, State
from jobyard.model.times import DAY

CLAIM_BYTES = 16 * 2**20


class Retention(Struct, frozen=True):
    """How long finished jobs are kept."""

    completed: int = DAY
    failed: int = 30 * DAY

    def of(self, state: str, has_follow_ups: bool = False) -> int:
        if has_follow_ups:  # Follow-ups read this job as their `cause`.
            return max(self.completed, self.failed)
        return self.completed if state == State.COMPLETED else self.failed


class NewJob(Struct, gc=False, omit_defaults=True):
    """A job to be added. In a list of these, a flow is followed by its members, depth first."""

    id: str
    args: str
    template: JobTemplate = field(name="profile")
    """Stored follow-ups and the spool hold it under that other name."""
    parent: str | None = None
    position: int = 0


Tree = list[NewJob]
"""A job that has no parent, followed by its members."""


def trees(jobs: Sequence[NewJob]) -> list[Tree]:
    found: list[Tree] = []
    for job in jobs:
        if job.parent is None:
            found.append([job])
        else:
            found[-1].append(job)
    return found


class FollowUps(Struct, omit_defaults=True):
    """Jobs to add at an ending. Their ids only tie members to parents: a store gives fresh ones."""

    on_failure: list[NewJob] | None = None
    """None leaves it to the job's task."""
    on_finish: list[NewJob] = field(default_factory=list)


class ClaimWindow(Struct, frozen=True):
    """The ungrouped jobs of one queue and priority, of these tasks, with after < seq <= until."""

    queue: str
    priority: int
    tasks: Sequence[str]
    after: int
    until: int


class ClaimRequest(Struct, frozen=True):
    queues: Sequence[str]
    """Served in this order, each for as much as it has."""
    token: str
    """`<worker id>:<anything>`, never used before."""
    lease: int
    slots: int
    """How many jobs the worker can start now."""
    prefetch: int = 0
    """How many more it would hold until a slot is free."""
    pool: Pool = Pool.UNKNOWN
    """The pool that the jobs are for, if the worker has two."""
    skip: Sequence[str] = ()
    """The tasks of the other pool."""
    max_bytes: int = CLAIM_BYTES
    """The most that the jobs' `args_size` may add up to, unless the first job's is more. With 0,
    each queue gives only the jobs before its first that has an `args_size`.
    """
    no_prefetch: Sequence[str] = ()
    """Tasks whose jobs it takes only for its `slots`."""
    window: ClaimWindow | None = None
    """It takes no other ungrouped job of the window's queue."""
    unknown: Sequence[str] = ()
    """Tasks whose jobs the worker will only defer. Those spend no queue's or group's rate."""


class ClaimedJob(Struct, gc=False, array_like=True):
    """What a worker needs of a job that it has leased."""

    seq: int
    id: str
    task: str
    args: str
    options: str | None
    attempts: int
    priority: int
    group: str | None
    notes: str | None
    records: str | None
    has_dependents: int
    """1 if the job has a parent, a schedule or follow-ups, or holds the cause of some."""
    no_prefetch: bool | int
    args_size: int
    due_at: int
    """When it became ready. A grouped job did so as it got its slot."""
    group_limit: int
    queue: str
    token: str
    waited: int = 0
    run_time: int | None = None
    """The worker sets these two, for its statistics. A job that has not run has no `run_time`."""


class Claim(Struct):
    """The answer to a `ClaimRequest`."""

    jobs: list[ClaimedJob]
    now: int
    retry_in: int | None = None
    """When a rate limit or another claim that held jobs back will let the next one through."""
    sweep_in: int | None = None
    """When the next scheduled job of any queue is due; 0 if the sweep has work now."""
    more: bool = False
    """It was cut short at a bound, so the next claim may find jobs at once."""
    is_contended: bool = False
    """It got no job, since another claim was at work on the same limited queue or group."""
    has_emptied_window: bool = False
    """It has read the request's window, and left no job there that it could have had."""
    need_slots: list[str] = []
    """The queues that it has met whose next jobs can be claimed only for free slots."""

    def note_waits(self) -> None:
        now = self.now
        for job in self.jobs:
            job.waited = now - job.due_at


class Outcome(Struct, gc=False):
    """Where a running job goes next. `outcomes` makes these; the state says what applies.

    completed   with `result`
    failed      with `error`
    cancelled
    scheduled   after `delay`, with an `error` if an attempt failed
    ready       handed back as if it had not been claimed
    blocked     it becomes the parent of `children`

    With an `operation`, a job that is scheduled or blocked waits in that, and then runs again.
    """

    job: ClaimedJob
    state: State
    result: str | None = None
    error: str | None = None
    spent: bool = False
    """Whether this costs an attempt."""
    delay: int = 0
    notes: str | None = None
    """Replaces the job's notes, unless it is handed back."""
    children: list[NewJob] | None = None
    on_failure: list[NewJob] | None = None
    """The task's, for a job that has none of its own. None leaves it to `Declared.ON_FAILURE`."""
    route: tuple[str, int] | None = None
    """The queue and the priority to which a job that is handed back moves."""
    operation: Operation | None = None
    log: str | None = None
    """What the run logged, if that is to be kept."""
    hold: int = 0
    """For so long no job of its group is to start."""
    was_busy: bool = False
    """Set by a store that has found the job or its flow locked, so that it does not wait again."""


class LeaseStatus(StrEnum):
    """A heartbeat's answer about one job."""

    HELD = "held"
    CANCELLED = "cancelled"
    """Still held, but it should be stopped and then settled."""
    LOST = "lost"


class RecordReply(Struct, array_like=True, gc=False):
    """The answer about one operation that a run asked to have recorded."""

    status: LeaseStatus | None
    """Only with `HELD` was it applied. None means that the job was locked: ask again."""
    ending: str | None = None
    """That of a `receive`. None if it would have to wait, in which case nothing was stored."""


class SweepResult(Struct):
    now: int
    lapsed: bool = False
    """At `now`, before this sweep's rescues, some running job's lease had lapsed."""
    rescued: list[str] = field(default_factory=list)
    """The ids of jobs taken from dead workers."""
    more: bool = False
    """A step was cut short at its bound: sweep again soon."""
    sweep_in: int | None = None
    """As in `Claim`."""


class Query(Struct, frozen=True, kw_only=True):
    """Filters for `find`, all of which must hold. `since <= created_at < until`."""

    states: Sequence[State] = ()
    queue: str | None = None
    task: str | None = None
    group: str | None = None
    label: str | None = None
    parent: str | None = None
    schedule: str | None = None
    text: str | None = None
    """A part of the label or the arguments, in any case."""
    since: int | None = None
    until: int | None = None
    oldest_first: bool = False


class Page(Struct):
    """One page of the answer to a `Query`."""

    jobs: list[StoredJob]
    cursor: int | None
    """Where the next page starts, or None after the last. A page may be short and not be last."""
    reached: int | None = None
    """In a search for text: when the last job that it looked at was created."""


class QueueStats(Struct):
    name: str
    scheduled: int = 0
    blocked: int = 0
    ready: int = 0
    running: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    oldest_ready_age: float | None = None
    """Seconds for which the oldest ready job has been due."""
    paused: bool = False
    limits: Limits = Limits()

    @property
    def unfinished(self) -> int:
        return self.scheduled + self.blocked + self.ready + self.running


class GroupStats(Struct):
    name: str
    in_flight: int
    """Jobs that hold a slot: ready, running or backing off."""
    limit: int | None
    """The next job's, or else that of a job in flight."""
    waiting: int
    paused: bool = False
    rate: int | None = None
    per: float = 1
    """The rate that is in force: the group's own, or else its queue's `group_rate`."""
    held_until: datetime | None = None

    def __post_init__(self) -> None:
        self.limit = None if self.limit == NO_GROUP_LIMIT else self.limit


class Endings(Struct, frozen=True, order=True):
    """How many of a queue's jobs reached one final state in the minute from `minute`."""

    minute: int
    queue: str
    state: State
    count: int


class Declared(StrEnum):
    """The texts that workers keep in the store. See `worker.declarations`."""

    SUMMARY = "summary"
    MANIFESTS = "manifests"
    ROUTES = "routes"
    """A `Route` by task name."""
    ON_FAILURE = "on_failure"
    """A list of `NewJob` by task name. The store reads it, for failures that it brings about."""
    RETENTION = "retention"
    """A `Retention`. The store reads it, for what other processes than workers bring to an end."""


class Route(Struct, frozen=True, omit_defaults=True):
    """What an enqueue by name needs to know of a task."""

    queue: str = "default"
    priority: int = 0
    declared: tuple[str, ...] = ()
    """As in `Options`."""
    pool: Pool = Pool.UNKNOWN
    rerun: bool = True
    """The store reads this, for a job whose worker is lost."""
    has_rate: bool = False
    """It is a Celery task whose jobs must join the group of its name, which has its rate."""


class ScheduleRecord(Struct, frozen=True, omit_defaults=True):
    """A schedule as it is stored."""

    name: str
    definition: str
    last_at: int | None
    next_at: int
    last_job: str | None = None
    skipped: int = 0
    """How many of its ticks gave no job."""
    paused: bool = False
    spec_size: int = 0
    """The length of its stored spec. One that is declared in code has none."""

    @property
    def due_at(self) -> int | None:
        """Its place in the index of due schedules, which has the added ones that are not paused."""
        return self.next_at if self.is_added and not self.paused else None

    @property
    def is_added(self) -> bool:
        return self.spec_size > 0


class WorkerRecord(Struct, frozen=True):
    """A listed worker, and when it was last heard of."""

    id: str
    info: str
    seen_at: int


class Finding(Struct, frozen=True):
    """One line of `jobyard doctor`. It is a problem if it has a fix."""

    subject: str
    detail: str
    fix: str | None = field(default=None, name="cure")
    """In `doctor --json` it has the other name."""
