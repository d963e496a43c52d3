"""A job's steps and signals, as seen from outside the job."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jobyard.client import results
from jobyard.client.listing import pages
from jobyard.model import names
from jobyard.model.errors import InvalidJob, JobNotFound, QueueFull
from jobyard.model.fields import StoredJob
from jobyard.model.ids import new_id
from jobyard.model.job_records import (
    MAX_UNREAD_SIGNALS,
    OPERATION_KINDS,
    NewSignal,
    RecordKind,
    summary_of,
)
from jobyard.model.records import Query
from jobyard.model.states import State, Verdict
from jobyard.model.steps import SignalInfo, StepInfo, entries_of, signal_info, step_info
from jobyard.stores.contract import Seen, Store

if TYPE_CHECKING:
    from jobyard.client.parts import AppParts

_RETRYABLE = (State.FAILED, State.CANCELLED)
_JOBS_PER_READ = 20
"""Each may have 16 MiB of records."""


def steps_of(store: Store, job: StoredJob) -> list[StepInfo]:
    found = store.queries.records([job.seq], OPERATION_KINDS) if job.records else []
    return [step_info(entry) for entry in entries_of(found)]


def signals_of(store: Store, job: StoredJob) -> list[SignalInfo]:
    """Those that it has not read, oldest first."""
    has_any = summary_of(job.records).unread
    found = store.queries.records([job.seq], [RecordKind.SIGNAL]) if has_any else []
    return [signal_info(one) for one in sorted(found, key=lambda one: one.number)]


def send(
    app: AppParts, job: str, topic: str, value: Any, id: str | None, annotation: Any = Any
) -> Verdict:
    """Raises `JobNotFound`, and `QueueFull` if the job's mailbox is full."""
    from jobyard.model.values import codec

    topic, codecs = names.key("a topic", topic), app.tasks.codecs
    what = f"the signal on {topic!r}"
    if annotation is Any:
        text = codec.dump_unannotated(codecs, value, what)
    else:
        text = codec.dump(codecs.converter(annotation), value, what)
    # With an id, the store can send it again after a lost reply.
    signal = NewSignal(topic, text, new_id() if id is None else names.key("a signal's id", id))
    verdict = app.store.transitions.send(job, signal) if names.is_key(job) else Verdict.NOT_FOUND
    if verdict is Verdict.NOT_FOUND:
        raise JobNotFound(
            f"there is no job {job!r:.300}. One that is in the broker, the spool or an open "
            "transaction takes signals once it is in the store"
        )
    if verdict is Verdict.CONFLICT:
        raise QueueFull(
            f"job {job!r} can hold no more unread signals: "
            f"the limits are {MAX_UNREAD_SIGNALS:,} of them, and 16 MiB"
        )
    return verdict


def retry_from(store: Store, id: str, step: str) -> Verdict:
    """Raises `JobNotFound`, and `InvalidJob` if the job has recorded no such step."""
    step, job = names.key("from_step", step), results.fetch(store, id, with_args=False)
    if job.state not in _RETRYABLE:
        return Verdict.WRONG_STATE
    recorded = [one.name for one in store.queries.records([job.seq], [RecordKind.STEP])]
    if step not in recorded:
        hint = names.suggestion(step, recorded) or "; a plain retry goes on after its last record"
        raise InvalidJob(f"job {id!r} has no record of a step {step!r}{hint}")
    return store.transitions.control("retry", [id], {id: (job.seq, True)}, step)[0]


def retryable_from(store: Store, query: Query, step: str) -> Seen:
    """The matching jobs that have failed or were cancelled, and have a record of this step."""
    step, found = names.key("from_step", step), dict[str, tuple[int, bool]]()
    for page in pages(store, query, _JOBS_PER_READ):
        ids = {job.seq: job.id for job in page if job.records and job.state in _RETRYABLE}
        records = store.queries.records(list(ids), [RecordKind.STEP]) if ids else []
        found |= {ids[one.job]: (one.job, True) for one in records if one.name == step}
    return found
