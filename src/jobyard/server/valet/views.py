"""A job as the API sends it: Jobyard's fields, with valet's beside them."""

import contextlib
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from functools import lru_cache
from typing import Annotated

from msgspec import Meta, structs

from jobyard.model.definition import Definition
from jobyard.model.errors import InvalidJob
from jobyard.model.fields import JobTemplate, StoredJob
from jobyard.model.policy import stored_options
from jobyard.model.records import NewJob
from jobyard.model.requests import parse_time
from jobyard.model.states import Kind, State
from jobyard.server.operations import Service, jobs
from jobyard.server.operations.creating import rows_as_planned
from jobyard.server.operations.views import Instant, JobDetails, details_of, params_view


class Status(StrEnum):
    """In the order of valet's gRPC numbers, from 1. No job is ever SCHEDULED."""

    PENDING = "PENDING"
    SCHEDULED = "SCHEDULED"
    IN_PROGRESS = "IN_PROGRESS"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"


STATUS_OF = {
    **dict.fromkeys([State.SCHEDULED, State.BLOCKED, State.READY], Status.PENDING),
    State.RUNNING: Status.IN_PROGRESS,
    State.COMPLETED: Status.COMPLETED,
    **dict.fromkeys([State.FAILED, State.CANCELLED], Status.FAILED),
}
"""A task is shown alike before, during and after a `call`."""


class JobView(JobDetails, kw_only=True):
    """A job or a flow. Fields that are empty, zero or false are left out, but for `created`."""

    status: Status
    pipeline_id: str | None = None
    next_job_id: str | None = None
    use_previous_results: bool = False
    run_at: Instant | None = None
    scheduled_at: Instant | None = None
    duration: Annotated[int, Meta(description="Milliseconds.")] | None = None
    jobs: "list[JobView] | None" = None


def accepted_view(service: Service, planned: list[NewJob]) -> JobView:
    """A job that was just accepted, with its direct members, made without a query.

    It leaves out what the store has yet to decide: times by its clock, and which members start.
    """
    job, template = planned[0], planned[0].template
    is_bulky = template.follow_ups or template.description or len(template.options or "") > 200
    if template.kind is not Kind.TASK or template.run_at or is_bulky:
        return _planned_view(service, planned)
    task = service.app.tasks.get(template.task)
    return structs.replace(
        _shared_view(service, task, structs.replace(template, label=None)),
        id=job.id,
        label=template.label or "",
        created_at=datetime.now(UTC),
        task_params=params_view(job.args),
    )


@lru_cache(maxsize=256)
def _shared_view(service: Service, task: Definition | None, template: JobTemplate) -> JobView:
    """Most requests differ only in name and arguments. `task` is there to key the cache."""
    return _planned_view(service, [NewJob("unset", "{}", template)])


def _planned_view(service: Service, planned: list[NewJob]) -> JobView:
    rows = rows_as_planned(planned)
    root, *members = (structs.replace(row, due_at=None, expires_at=None) for row in rows)
    view = _view(service, root)
    if root.is_flow:
        view.jobs = [_view(service, structs.replace(row, state=State.BLOCKED)) for row in members]
        _link_members(service, members, view.jobs, [root])
    return view


def views_of(service: Service, records: list[StoredJob]) -> list[JobView]:
    started = [structs.replace(one, started_at=jobs.start_of(service, one)) for one in records]
    views = [_view(service, record) for record in started]
    parents = jobs.read_jobs(service, {record.parent for record in records if record.parent})
    _link_members(service, records, views, parents)
    for view in views:
        if view.run_at:
            view.run_at = view.run_at.astimezone(UTC)
            view.scheduled_at = view.started_at if view.kind.runs_own_code else None
    return views


def _view(service: Service, record: StoredJob) -> JobView:
    view = JobView(**details_of(service, record), status=STATUS_OF[record.state])
    if view.meta:
        view.use_previous_results = bool(stored_options(record.options).sees_previous)
        view.run_at = _run_at(record)
    if view.completed_at:
        took = view.completed_at - (view.started_at or view.completed_at)
        view.duration = max(0, took // timedelta(milliseconds=1))
    elif view.kind is Kind.PIPELINE and view.started_at:
        view.status = Status.IN_PROGRESS
    return view


def _run_at(record: StoredJob) -> datetime | None:
    text = stored_options(record.options).requested_start
    with contextlib.suppress(InvalidJob):  # A caller may put any text in `meta`.
        return parse_time("run_at", text) if text else None
    return None


def _link_members(
    service: Service, records: list[StoredJob], views: list[JobView], parents: list[StoredJob]
) -> None:
    """Give each member the ids of its pipeline and the next member, usually from `records`."""
    pipelines = {flow.id: flow for flow in parents if flow.kind is Kind.PIPELINE}
    ids = {(record.parent, record.position): record.id for record in records}
    for record, view in zip(records, views, strict=True):
        if flow := pipelines.get(record.parent or ""):
            view.pipeline_id, after = flow.id, record.position + 1
            if record.position == 0 and view.run_at is None:
                view.run_at = _run_at(flow)
            if after < flow.size:
                view.next_job_id = ids.get((flow.id, after)) or next(
                    (one.id for one in jobs.some_members(service, flow, after, 1)), None
                )
