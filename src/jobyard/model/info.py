"""A job as users see it."""

from datetime import datetime
from typing import Any

from msgspec import Struct, json

from jobyard.model.failures import JobError, decode_errors
from jobyard.model.fields import JobAttributes, StoredJob, attributes_of
from jobyard.model.outcomes import notes_of
from jobyard.model.policy import stored_options
from jobyard.model.progress import Progress, progress_of
from jobyard.model.states import Kind, State
from jobyard.model.times import optional_datetime, to_datetime
from jobyard.model.values.text import plain_json

REMOTE_PREFIX = "remote-"


class LogInfo(Struct, frozen=True):
    """The end of what one run of a job has logged."""

    ended_at: datetime
    text: str
    error: JobError | None


class JobInfo(JobAttributes, frozen=True, gc=True):  # type: ignore[misc]
    """A job at the moment when it was read."""

    id: str
    state: State
    task: str
    queue: str
    params: dict[str, Any]
    """The arguments in their JSON form."""
    parent: str | None
    attempts: int
    """Attempts spent. A run that succeeds spends none."""
    errors: list[JobError]
    progress: Progress | None
    created_at: datetime
    run_at: datetime | None
    """When it is, or last became, due."""
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None
    kind: Kind
    priority: int
    meta: dict[str, str]
    cause: str | None
    schedule: str | None
    worker: str | None
    rescues: int
    cancelling: bool
    """It was cancelled, and its code or its members have yet to stop."""
    note: str | None
    """Why it was deferred, or has yet to end, when no error says so."""


def info_of(job: StoredJob) -> JobInfo:
    return JobInfo(
        id=job.id,
        state=job.state,
        task=job.task,
        queue=job.queue,
        params=params_of(job.args),
        parent=job.parent,
        attempts=job.attempts,
        errors=decode_errors(job.errors),
        progress=progress_in(job),
        created_at=to_datetime(job.created_at),
        run_at=optional_datetime(job.due_at),
        started_at=optional_datetime(job.started_at),
        finished_at=optional_datetime(job.finished_at),
        expires_at=optional_datetime(job.expires_at),
        kind=job.kind,
        priority=job.priority,
        **attributes_of(job),
        meta=stored_options(job.options).meta or {},
        cause=job.cause,
        schedule=job.schedule,
        worker=job.worker,
        rescues=job.rescues,
        cancelling=job.cancelling,
        note=note_of(job),
    )


def progress_in(job: StoredJob) -> Progress | None:
    """A flow's is how many of its members have completed."""
    if job.kind not in (Kind.PIPELINE, Kind.PARALLEL):
        return progress_of(job.progress)
    message = f"{job.failures:,} failed or cancelled" if job.failures else None
    return Progress(job.size - job.pending - job.failures, job.size, message)


def note_of(job: StoredJob) -> str | None:
    if job.is_throttled:
        is_paused = job.state is State.BLOCKED
        return "its group is paused" if is_paused else "its group is held, or at its rate"
    if job.is_successor:
        return "it waits for the end of the earlier job with its unique key"
    return notes_of(job.notes).note or None


def params_of(args: str) -> dict[str, Any]:
    try:
        return json.decode(plain_json(args), type=dict[str, Any])
    except ValueError:
        return {}  # A damaged job must still be listed; its error says what is wrong.


class ScheduleInfo(Struct, frozen=True):
    name: str
    task: str
    cron: str | None
    every: float | None
    tz: str
    catch_up: int
    last_at: datetime | None
    next_at: datetime
    added: bool
    """It came from `add_schedule`, and is not declared in code."""
    paused: bool
    last_job: str | None
    last_state: State | None
    """The state of `last_job`. A final one is kept after that job has gone."""
    skipped: int
    """How many of its ticks gave no job."""


class WorkerInfo(Struct, frozen=True):
    id: str
    host: str
    pid: int
    queues: list[str]
    """Names or globs."""
    processes: int
    concurrency: int
    started_at: datetime
    seen_at: datetime | None = None

    @property
    def is_remote(self) -> bool:
        """It stands for the remote workers of one service."""
        return self.id.startswith(REMOTE_PREFIX)
