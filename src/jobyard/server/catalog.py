"""Every operation, with its HTTP route. The OpenAPI document and `jobyard.v1` follow from this.

An operation takes the service, then the names in its path, then any of `body`, `query` and
`headers`. Its gRPC method has its name in CamelCase. One that is not async runs on a thread.
Its docstring, and those of its types, are published in the OpenAPI document.
"""

import inspect
import typing
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from jobyard.model.errors import InvalidJob
from jobyard.server.access import Permission
from jobyard.server.operations import (
    Service,
    about,
    counters,
    creating,
    groups,
    jobs,
    listing,
    queues,
    schedules,
    steps,
    task_stats,
    work,
)
from jobyard.server.valet import operations as valet
from jobyard.server.valet.listing import list_jobs, list_pipelines


class Operation:
    """One function of the API, with its route and the types that it takes and gives."""

    def __init__(
        self, route: str, function: Callable[..., Any], status: int = 200, *, public: bool = False
    ) -> None:
        self.method, self.path = route.split()
        self.function = function
        self.name = function.__name__
        self.takes = typing.get_type_hints(function)
        self.gives = self.takes.pop("return")
        del self.takes["service"]
        self.status = 204 if self.gives is type(None) else status
        self.needs = Permission.READ if self.method == "GET" else Permission.WRITE
        if public:
            self.needs = Permission.NONE
        self._is_async = inspect.iscoroutinefunction(function)

    async def __call__(self, service: Service, arguments: Mapping[str, Any]) -> Any:
        if self._is_async:
            return await self.function(service, **arguments)
        return await service.run(partial(self.function, service, **arguments))


CATALOG = [
    Operation("GET /api/status", valet.get_status, public=True),
    Operation("POST /api/jobs", valet.create_job, 202),
    Operation("GET /api/jobs", list_jobs),
    Operation("GET /api/jobs/{id}", valet.get_job),
    Operation("PATCH /api/jobs/{id}", valet.update_job),
    Operation("DELETE /api/jobs/{id}", valet.delete_job),
    Operation("GET /api/jobs/{id}/results", valet.get_result),
    Operation("DELETE /api/jobs/{id}/results", valet.delete_result),
    Operation("GET /api/jobs/{id}/children", valet.job_children),
    Operation("POST /api/jobs/{id}/cancel", valet.cancel_job),
    Operation("POST /api/jobs/{id}/retry", valet.retry_job),
    Operation("POST /api/jobs/{id}/run-now", valet.run_job_now),
    Operation("GET /api/jobs/{id}/steps", steps.list_steps),
    Operation("GET /api/jobs/{id}/logs", steps.list_logs),
    Operation("GET /api/jobs/{id}/signals", steps.list_signals),
    Operation("POST /api/jobs/{id}/signals", steps.send_signal),
    Operation("POST /api/pipelines", valet.create_pipeline, 202),
    Operation("GET /api/pipelines", list_pipelines),
    Operation("GET /api/pipelines/{id}", valet.get_pipeline),
    Operation("PATCH /api/pipelines/{id}", valet.update_pipeline),
    Operation("DELETE /api/pipelines/{id}", valet.delete_pipeline),
    Operation("GET /api/pipelines/{id}/jobs", valet.pipeline_jobs),
    Operation("POST /api/batch/create", creating.create_many, 202),
    Operation("POST /api/batch/cancel", jobs.cancel_jobs),
    Operation("POST /api/batch/retry", jobs.retry_jobs),
    Operation("POST /api/batch/remove", jobs.remove_jobs),
    Operation("GET /api/counts", listing.count_jobs),
    Operation("GET /api/queues", queues.list_queues),
    Operation("GET /api/queues/{name}", queues.get_queue),
    Operation("POST /api/queues/{name}/pause", queues.pause_queue),
    Operation("POST /api/queues/{name}/resume", queues.resume_queue),
    Operation("PATCH /api/queues/{name}/limits", queues.set_limits),
    Operation("DELETE /api/queues/{name}/limits", queues.reset_limits),
    Operation("GET /api/queues/{name}/groups", groups.list_groups),
    Operation("GET /api/queues/{name}/groups/{group}", groups.get_group),
    Operation("POST /api/queues/{name}/groups/{group}/pause", groups.pause_group),
    Operation("POST /api/queues/{name}/groups/{group}/resume", groups.resume_group),
    Operation("PATCH /api/queues/{name}/groups/{group}/limits", groups.set_group_limits),
    Operation("DELETE /api/queues/{name}/groups/{group}/limits", groups.reset_group_limits),
    Operation("PUT /api/counters/{key}", counters.init_counter),
    Operation("POST /api/counters/{key}/ack", counters.ack_counter),
    Operation("GET /api/tasks", about.list_tasks),
    Operation("GET /api/task-stats", task_stats.list_task_stats),
    Operation("GET /api/schedules", schedules.list_schedules),
    Operation("GET /api/schedules/{name}", schedules.get_schedule),
    Operation("PUT /api/schedules/{name}", schedules.add_schedule),
    Operation("DELETE /api/schedules/{name}", schedules.remove_schedule),
    Operation("POST /api/schedules/{name}/pause", schedules.pause_schedule),
    Operation("POST /api/schedules/{name}/resume", schedules.resume_schedule),
    Operation("GET /api/workers", about.list_workers),
    Operation("POST /api/work/claim", work.claim),
    Operation("POST /api/work/heartbeat", work.heartbeat),
    Operation("POST /api/work/complete", work.complete),
    Operation("POST /api/work/fail", work.fail),
    Operation("POST /api/work/release", work.release),
]

BY_NAME = {operation.name: operation for operation in CATALOG}


def convert(value: object, shape: Any, *, from_text: bool = False) -> Any:
    """Check a part of a request against the type that an operation takes."""
    try:
        return msgspec.convert(value, shape, strict=not from_text)
    except msgspec.ValidationError as error:
        raise InvalidJob(str(error)) from None
