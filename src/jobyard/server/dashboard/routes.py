"""Every address of the dashboard, and the permission that each needs."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal

from litestar import Request, Response, Router, get, route
from litestar.exceptions import HTTPException, NotFoundException
from litestar.handlers import HTTPRouteHandler

from jobyard.model.errors import ConfigurationError, JobyardError, StoreUnavailable
from jobyard.model.specs import MAX_BYTES
from jobyard.server.access import Access, Permission
from jobyard.server.dashboard.context import AnyRequest, Reply, RequestContext
from jobyard.server.dashboard.rendering import ASSETS, HEADERS
from jobyard.server.dashboard.views import (
    control,
    enqueue,
    failures,
    group,
    job,
    jobs,
    no_page,
    queues,
    schedules,
    sign_in,
    steps,
    tasks,
    workers,
)
from jobyard.server.errors import HTTP_STATUSES, Forbidden, explain
from jobyard.server.operations import Service

View = Callable[[RequestContext], Reply]
Method = Literal["GET", "POST"]

ANYONE, READ, WRITE = Permission.NONE, Permission.READ, Permission.WRITE

ROUTES: list[tuple[Method, str, Permission, View]] = [
    ("GET", "/", READ, queues.overview),
    ("GET", "/ui/queue", READ, queues.queue),
    ("POST", "/ui/pause", WRITE, queues.pause),
    ("POST", "/ui/limits", WRITE, queues.set_limits),
    ("GET", "/ui/jobs", READ, jobs.listing),
    ("POST", "/ui/jobs", READ, jobs.listing),
    ("GET", "/ui/search", READ, jobs.search),
    ("GET", "/ui/failures", READ, failures.page),
    ("POST", "/ui/failures", READ, failures.page),
    ("GET", "/ui/tasks", READ, tasks.listing),
    ("GET", "/ui/task", READ, tasks.page),
    ("GET", "/ui/job", READ, job.page),
    ("GET", "/ui/payload", READ, job.payload),
    ("POST", "/ui/run-now", WRITE, job.run_now),
    ("POST", "/ui/signal", WRITE, steps.send),
    ("GET", "/ui/restart", WRITE, steps.confirm_restart),
    ("POST", "/ui/restart", WRITE, steps.restart),
    ("GET", "/ui/selected", WRITE, control.confirm_selected),
    ("POST", "/ui/selected", WRITE, control.confirm_selected),
    ("GET", "/ui/matching", WRITE, control.confirm_matching),
    ("POST", "/ui/count", WRITE, control.count_more),
    ("POST", "/ui/act", WRITE, control.carry_out),
    ("GET", "/ui/groups", READ, group.listing),
    ("GET", "/ui/group", READ, group.page),
    ("POST", "/ui/pause-group", WRITE, group.pause),
    ("POST", "/ui/group-limits", WRITE, group.set_limits),
    ("GET", "/ui/schedules", READ, schedules.listing),
    ("POST", "/ui/pause-schedule", WRITE, schedules.pause),
    ("GET", "/ui/remove-schedule", WRITE, schedules.confirm_removal),
    ("POST", "/ui/remove-schedule", WRITE, schedules.remove),
    ("POST", "/ui/run", WRITE, enqueue.run_schedule),
    ("GET", "/ui/workers", READ, workers.listing),
    ("GET", "/ui/enqueue", WRITE, enqueue.form),
    ("POST", "/ui/enqueue", WRITE, enqueue.submit),
    ("POST", "/ui/sign-in", ANYONE, sign_in.sign_in),
    ("POST", "/ui/sign-out", ANYONE, sign_in.sign_out),
]


def dashboard_router(service: Service, access: Access) -> Router:
    async def answer(request: AnyRequest, needed: Permission, view: View) -> Reply:
        context = RequestContext(service, access, request)
        try:
            await service.run(_check_session, context, needed)
            if context.permission < needed:
                return _refused(context)
            if request.method == "POST":
                context.take_form(await request.body())
                if needed is not ANYONE:
                    context.check_form_key()
            return await service.run(view, context)
        except Exception as error:
            return _error_page(context, error)

    def handler(method: Method, path: str, needed: Permission, view: View) -> HTTPRouteHandler:
        async def handle(request: Request[Any, Any, Any]) -> Response[Any]:
            return await answer(request, needed, view)

        limit = MAX_BYTES if view in (enqueue.submit, steps.send) else 2**20
        return route(path, http_method=method, request_max_body_size=limit)(handle)

    @route("/{rest:path}", http_method=["GET", "POST", "PUT", "PATCH", "DELETE"])
    async def elsewhere(request: Request[Any, Any, Any]) -> Response[Any]:
        if request.method != "GET" or "text/html" not in request.headers.get("accept", ""):
            raise NotFoundException  # A program gets the API's error.
        return await answer(request, READ, no_page.not_found)

    pages = {path for method, path, *_ in ROUTES if method == "GET"}
    handlers = [handler(*entry) for entry in ROUTES]
    handlers += [
        handler("GET", path, READ, no_page.go_back) for _, path, *_ in ROUTES if path not in pages
    ]
    return Router("/", route_handlers=[*handlers, elsewhere, *map(_asset, ASSETS)])


def _check_session(context: RequestContext, needed: Permission) -> None:
    """While the store is down no session counts, but one can still sign in and out."""
    with contextlib.suppress(JobyardError) if needed is ANYONE else contextlib.nullcontext():
        context.check_session()


def _asset(name: str) -> HTTPRouteHandler:
    content, media_type = ASSETS[name]
    headers = {**HEADERS, "cache-control": "max-age=31536000, immutable"}  # Links name its hash.

    async def handle() -> Response[bytes]:
        return Response(content, media_type=media_type, headers=headers)

    return get(f"/ui/static/{name}")(handle)


def _refused(context: RequestContext) -> Reply:
    if context.permission is Permission.NONE:
        return sign_in.form(context)
    raise Forbidden("You signed in with the read-only token. Sign in with the full one.")


def _error_page(context: RequestContext, error: Exception) -> Reply:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = explain(error, HTTP_STATUSES)
    page = "store_down" if isinstance(error, StoreUnavailable | ConfigurationError) else "error"
    return context.render(page, status, status=status, message=message)
