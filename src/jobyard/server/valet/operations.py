"""The routes for jobs, pipelines and results, with valet's checks and its words for errors."""

import contextlib
from datetime import UTC, datetime
from typing import Annotated, ClassVar, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, structs

from jobyard import __version__
from jobyard.model import names
from jobyard.model.errors import InvalidJob, JobNotFound, StoreUnavailable
from jobyard.model.fields import Key, StoredJob
from jobyard.model.options import Options
from jobyard.model.requests import JobRequest, Time, parse_time, to_spec
from jobyard.model.states import Kind, Verdict
from jobyard.server.errors import Conflict
from jobyard.server.operations import Service, about, jobs
from jobyard.server.operations.creating import Envelope, create_one
from jobyard.server.operations.steps import retry_from
from jobyard.server.operations.views import Instant, Wait
from jobyard.server.valet.views import JobView, accepted_view, views_of

_Noun = Literal["job", "pipeline", "job result"]
_IN_A_FLOW = "belongs to a pipeline or another flow and cannot be deleted; delete the pipeline"
_CANNOT_RETRY = (
    "cannot be retried: its unique key is held, its flow has completed or is stopping, "
    "or the job that called it has gone on"
)


class Health(Struct):
    job_queue_healthy: bool
    storage_healthy: bool
    time: Instant
    version: str


class PipelineRequest(JobRequest):
    """The `jobs` run one after another. It also takes the options of any job."""

    jobs: list[JobRequest] | None = None


class Waiting(Struct):
    wait: Wait = 0


class Retrying(Struct):
    from_step: Annotated[Key, Meta(description="It and the later steps run again.")] = ""


class Renaming(Struct):
    """Both are replaced: one that is left out becomes empty."""

    name: Key | None = None
    description: str | None = None


class Result(Struct, omit_defaults=True):
    job_id: str
    metadata: Raw | UnsetType = UNSET
    error: str | None = None


class Members(Struct):
    jobs: list[JobView]
    next: ClassVar[None] = None  # gRPC sends members in its message for a page of jobs.


def get_status(service: Service) -> Health:
    """Say whether the store answers."""
    healthy = about.is_store_reachable(service)
    return Health(healthy, healthy, datetime.now(UTC), __version__)


async def create_job(service: Service, body: JobRequest, headers: Envelope) -> JobView:
    """Create a job or a flow. `name` is required."""
    _require(body.run_at, name=body.label, task_name=body.task_name or _is_flow(body))
    return await _create(service, body, headers)


async def create_pipeline(service: Service, body: PipelineRequest, headers: Envelope) -> JobView:
    """Create a pipeline by valet's rules: two jobs or more, each with a name."""
    members, tasks = [], service.app.tasks
    for job in body.jobs or ():
        _require(None, name=job.label, task_name=job.task_name or _is_flow(job))
        sees_previous = bool(job.use_previous_results)
        members.append(structs.replace(job, run_at=None, use_previous_results=sees_previous))
        if not _is_flow(job) and job.task_name not in tasks:
            # valet's clients know this error by its first words, so it must have no prefix.
            to_spec(JobRequest(task_name=job.task_name, queue=job.queue or body.queue), tasks)
    _require(body.run_at, name=body.label, jobs=members)
    if len(members) < 2:
        raise InvalidJob("jobs: a pipeline should have at least 2 jobs")
    try:
        return await _create(service, structs.replace(body, jobs=None, pipeline=members), headers)
    except InvalidJob as error:
        if str(error).startswith("pipeline["):  # The caller sent that list as `jobs`.
            raise type(error)(str(error).replace("pipeline", "jobs", 1)) from None
        raise


def _is_flow(request: JobRequest) -> bool:
    return request.pipeline is not None or request.parallel is not None


def _require(run_at: Time | None, **required: object) -> None:
    """Refuse empty fields. valet reports a malformed `run_at` before those."""
    if missing := [field for field, value in required.items() if not value]:
        if run_at:
            parse_time("run_at", run_at)
        raise InvalidJob(f"{', '.join(missing)} required")


async def _create(service: Service, request: JobRequest, headers: Envelope) -> JobView:
    def read_back() -> JobView:
        [view] = views_of(service, [record := _fetch(service, job.id)])
        if not record.kind.runs_own_code:
            view.jobs = views_of(service, jobs.members(service, record)) or None
        return view

    job, planned, may_be_earlier = await create_one(service, request, headers)
    view = accepted_view(service, planned)
    if may_be_earlier:
        with contextlib.suppress(StoreUnavailable, JobNotFound):  # It was accepted all the same.
            view = await service.run(read_back)
    view.id, view.created = job.id, job.created
    return view


async def get_job(service: Service, id: str, query: Waiting) -> JobView:
    """Read a job and its result, after waiting up to `wait` seconds for it to end."""
    await service.waiter.wait(id, query.wait)
    return await service.run(_view, service, id, "job")


async def get_pipeline(service: Service, id: str, query: Waiting) -> JobView:
    """Read a pipeline and its result, after waiting up to `wait` seconds for it to end."""
    await service.waiter.wait(id, query.wait)
    return await service.run(_view, service, id, "pipeline")


def job_children(service: Service, id: str) -> Members:
    """List a flow's members in order, or the jobs that this one called or spawned."""
    return Members(views_of(service, jobs.members(service, _fetch(service, id))))


def pipeline_jobs(service: Service, id: str) -> Members:
    """List a pipeline's jobs in order."""
    return Members(views_of(service, jobs.members(service, _fetch(service, id, "pipeline"))))


def update_job(service: Service, id: str, body: Renaming) -> None:
    """Replace a job's name and description."""
    _rename(service, id, "job", body)


def update_pipeline(service: Service, id: str, body: Renaming) -> None:
    """Replace a pipeline's name and description."""
    _rename(service, id, "pipeline", body)


async def delete_job(service: Service, id: str) -> None:
    """Remove a job and its result. One that runs is stopped first."""
    _check(await jobs.remove_and_wait(service, id), id, _IN_A_FLOW)


async def delete_pipeline(service: Service, id: str) -> None:
    """Remove a pipeline, its jobs and their results."""
    await service.run(_fetch, service, id, "pipeline")
    _check(await jobs.remove_and_wait(service, id), id, _IN_A_FLOW, "pipeline")


async def get_result(service: Service, id: str, query: Waiting) -> Result:
    """Read a job's result or error. It is not found while the job is unfinished."""
    await service.waiter.wait(id, query.wait)
    record = await service.run(_fetch, service, id, "job result")
    error = await service.run(jobs.failure_reason, service, record)
    return Result(id, await service.run(_result, service, record), error)


def delete_result(service: Service, id: str) -> None:
    """Delete a job's result and keep the job."""
    jobs.delete_result(service, _fetch(service, id, "job result"))


def cancel_job(service: Service, id: str) -> JobView:
    """Cancel a job. One that runs stays running until its code has stopped."""
    _check(service.app.cancel([id])[id], id, "has already ended")
    return _view(service, id, "job")


def retry_job(service: Service, id: str, query: Retrying) -> JobView:
    """Run a failed or cancelled job again, with its full attempts. Its recorded steps stand."""
    step = query.from_step
    verdict = retry_from(service, id, step) if step else service.app.retry([id])[id]
    why = _CANNOT_RETRY if verdict is Verdict.CONFLICT else "is not failed or cancelled"
    _check(verdict, id, why)
    return _view(service, id, "job")


def run_job_now(service: Service, id: str) -> JobView:
    """End the wait of a job that is delayed, snoozed, asleep or backing off."""
    why = "is not delayed, snoozed, asleep or backing off, or it waits for its group's rate or hold"
    _check(service.app.job(id).run_now(), id, why)
    service.dispatcher.wake()
    return _view(service, id, "job")


def _fetch(service: Service, id: str, noun: _Noun = "job") -> StoredJob:
    for record in jobs.read_jobs(service, [id]):
        fits = {"pipeline": record.kind is Kind.PIPELINE, "job result": jobs.has_result(record)}
        if fits.get(noun, True):
            return record
    raise _not_found(noun, id)


def _view(service: Service, id: str, noun: _Noun) -> JobView:
    [view] = views_of(service, [record := _fetch(service, id, noun)])
    view.result = _result(service, record) if jobs.has_result(record) else UNSET
    return view


def _result(service: Service, record: StoredJob) -> Raw | UnsetType:
    text = jobs.result_json(service, record)
    return UNSET if text == "null" else Raw(text)


def _rename(service: Service, id: str, noun: _Noun, body: Renaming) -> None:
    label = names.key("name", body.name) if body.name else None
    checked = Options({}).updated({"description": body.description or None}).given
    _fetch(service, id, noun)
    if not jobs.rename(service, id, label, checked.get("description")):
        raise _not_found(noun, id)


def _check(verdict: Verdict, id: str, conflict: str, noun: _Noun = "job") -> None:
    if verdict is Verdict.NOT_FOUND:
        raise _not_found(noun, id)
    if not verdict:
        raise Conflict(f"{noun} with ID: {id} {conflict}")


def _not_found(noun: _Noun, id: str) -> JobNotFound:
    return JobNotFound(f"{noun} with ID: {id} not found")
