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


def info_of(record: StoredJob) -> JobInfo:
    return JobInfo(
        id=record.id,
        state=record.state,
        task=record.task,
        queue=record.queue,
        params=params_of(record.args),
        parent=record.parent,
        attempts=record.attempts,
        errors=decode_errors(record.errors),
        progress=progress_in(record),
        created_at=to_datetime(record.created_at),
        run_at=optional_datetime(record.due_at),
        started_at=optional_datetime(record.started_at),
        finished_at=optional_datetime(record.finished_at),
        expires_at=optional_datetime(record.expires_at),
        kind=record.kind,
        priority=record.priority,
        **attributes_of(record),
        meta=stored_options(record.options).meta or {},
        cause=record.cause,
        schedule=record.schedule,
        worker=record.worker,
        rescues=record.rescues,
        cancelling=record.cancelling,
        note=note_of(record),
    )


def progress_in(record: StoredJob) -> Progress | None:
    """A flow's is how many of its members have completed."""
    if record.kind not in (Kind.PIPELINE, Kind.PARALLEL):
        return progress_of(record.progress)
    message = f"{record.failures:,} failed or cancelled" if record.failures else None
    return Progress(record.size - record.pending - record.failures, record.size, message)


def note_of(record: StoredJob) -> str | None:
    if record.is_throttled:
        is_paused = record.state is State.BLOCKED
        return "its group is paused" if is_paused else "its group is held, or at its rate"
    if record.is_successor:
        return "it waits for the end of the earlier job with its unique key"
    return notes_of(record.notes).note or None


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
