"""Reading a job, its flow and its result. A flow stores no result: its members hold it.

Arguments may be large, so the jobs that are found on the way to a result come without them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Raw, json, structs

from jobyard.model.definition import Definition
from jobyard.model.errors import InvalidJob, JobCancelled, JobFailed, JobNotFound, JobyardError
from jobyard.model.failures import Failure, decode_errors
from jobyard.model.fields import StoredJob
from jobyard.model.info import info_of
from jobyard.model.names import is_key
from jobyard.model.policy import stored_options
from jobyard.model.states import Kind, State
from jobyard.model.steps import Result, TaskResult
from jobyard.model.tasks import Tasks
from jobyard.model.values.text import plain_json
from jobyard.stores.contract import Store

if TYPE_CHECKING:
    from jobyard.model.values.converters import Converter

_PAGE = 1000


def read_states(store: Store, ids: Iterable[str]) -> dict[str, State]:
    """By id, for those of the jobs that exist."""
    valid, states = list(filter(is_key, ids)), {}
    for start in range(0, len(valid), _PAGE):
        states.update(store.queries.states(valid[start : start + _PAGE]))
    return states


def fetch(store: Store, id: str, *, with_args: bool = True) -> StoredJob:
    found = store.queries.get([id], with_args=with_args) if is_key(id) else []
    if not found:
        raise JobNotFound(f"there is no job {id!r:.300}")
    return found[0]


def members(
    store: Store, flow: StoredJob, *, with_args: bool = True, first: int = 0
) -> Iterator[StoredJob]:
    for start in range(first, flow.size, _PAGE):
        page = store.queries.children(flow.id, start, _PAGE, with_args=with_args)
        if not page:
            raise JobNotFound(f"job {flow.id!r} was removed while it was being read")
        yield from page


def _member(store: Store, flow: str, position: int) -> StoredJob:
    found = store.queries.children(flow, position, 1, with_args=False)
    if not found:
        raise JobNotFound(f"job {flow!r} was removed while it was being read")
    return found[0]


def flows_above(store: Store, jobs: Sequence[StoredJob]) -> Iterator[StoredJob]:
    """The other jobs that hold these at any depth, nearest first, with one read for each level."""
    seen = {job.id for job in jobs}
    while ids := {job.parent for job in jobs if job.parent and job.parent not in seen}:
        seen |= ids
        jobs = store.queries.get(list(ids))
        yield from jobs


def source_of(store: Store, job: StoredJob, most_reads: float = math.inf) -> StoredJob:
    """The last member, at any depth, from which a pipeline or a parent takes its result."""
    while job.kind in (Kind.PIPELINE, Kind.PARENT) and job.size and most_reads:
        job, most_reads = _member(store, job.id, job.size - 1), most_reads - 1
    return job


def result_json(store: Store, job: StoredJob) -> str:
    """The result of a completed job as plain JSON, and null for any other."""
    return plain_json(stored_result(store, job))


def stored_result(store: Store, job: StoredJob) -> str:
    """The result in its stored form, which may name the member of a union that a value is."""
    if job.state is not State.COMPLETED:
        return "null"
    job = source_of(store, job)
    if job.kind is Kind.PARALLEL:
        parts = members(store, job, with_args=False)
        return f"[{','.join(stored_result(store, member) for member in parts)}]"
    return job.result or "null"


def result_value(store: Store, tasks: Tasks, job: StoredJob) -> Any:
    """The result, decoded by the return annotation of its task if the app has that task."""
    return decode_result(tasks, read_result(store, tasks, job))


def read_result(store: Store, tasks: Tasks, job: StoredJob) -> Result:
    if job.state is not State.COMPLETED:
        return None
    if _annotation(tasks, job) is Any:
        job = source_of(store, job)
    if job.kind is Kind.PARALLEL:
        parts = members(store, job, with_args=False)
        return [read_result(store, tasks, member) for member in parts]
    if (known := _task_of(tasks, job)) and job.kind is Kind.PARENT:
        stored = stored_for(known.signature.result, store, tasks, job)
    else:
        stored = stored_result(store, job)
    return TaskResult(job.task, Raw(stored))


def decode_result(tasks: Tasks, result: Result) -> Any:
    if not isinstance(result, TaskResult):
        return result and [decode_result(tasks, member) for member in result]
    known, stored = tasks.get(result.task), bytes(result.value).decode()
    if known is None:
        return json.decode(plain_json(stored))
    if stored == "null" and not known.keep_result:
        return None
    return known.signature.decode_result(stored)


def stored_for(converter: Converter, store: Store, tasks: Tasks, job: StoredJob) -> str:
    """Another task's result, in the stored form that `converter` reads.

    If the converter holds a union, the result is encoded again. The task that returned it may be
    annotated with only one member of that union, and so did not record which member it is.
    """
    if any(part.has_members for part in converter.reachable()):
        from jobyard.model.values.codec import dump

        source = source_of(store, job) if job.state is State.COMPLETED else job
        with contextlib.suppress(InvalidJob):
            return dump(converter, result_value(store, tasks, source), "")
    return stored_result(store, job)


def _task_of(tasks: Tasks, job: StoredJob) -> Definition | None:
    return tasks.get(job.task) if job.kind in (Kind.TASK, Kind.PARENT) else None


def _annotation(tasks: Tasks, job: StoredJob) -> Any:
    known = _task_of(tasks, job)
    return known.signature.result_type if known and known.keep_result else Any


def previous_step(store: Store, id: str) -> StoredJob | None:
    """The step before this job in the nearest pipeline that has one."""
    job = fetch(store, id, with_args=False)
    if stored_options(job.options).sees_previous is False:
        return None
    while job.parent:
        around = fetch(store, job.parent, with_args=False)
        if around.kind is Kind.PIPELINE and job.position:
            return _member(store, around.id, job.position - 1)
        job = around
    return None


def culprit(store: Store, job: StoredJob) -> StoredJob:
    """The first member, at any depth, that kept a failed flow from completing."""
    while job.state is State.FAILED:
        parts = members(store, job, with_args=False, first=job.first_member)
        unfinished = (one for one in parts if one.state is not State.COMPLETED)
        if (member := next(unfinished, None)) is None:
            break
        job = member
    return job


def failure_of_call(store: Store, child: StoredJob) -> Failure:
    """Why a called job did not complete."""
    cause = culprit(store, child)
    if cause.state is State.FAILED and (errors := decode_errors(cause.errors)):
        return Failure(errors[-1].type, errors[-1].message, errors[-1].traceback)
    return Failure(JobCancelled.__name__, f"job {cause.id} ({cause.task}) was cancelled")


def ending_error(store: Store, job: StoredJob) -> JobyardError:
    """The error to raise for a job that failed or was cancelled."""
    if job.state is State.CANCELLED:
        return JobCancelled(f"job {job.id} ({job.task}) was cancelled")
    cause = culprit(store, job)
    reason = "was cancelled"
    if cause.state is State.FAILED and (errors := decode_errors(cause.errors)):
        reason = f"failed: {errors[-1].type}: {errors[-1].message}"
    if not job.args:
        job = structs.replace(job, args=fetch(store, job.id).args)
    through = "" if cause.id == job.id else f"job {job.id} ({job.task}) failed because "
    return JobFailed(f"{through}job {cause.id} ({cause.task}) {reason}", info_of(job))
