"""Enqueueing by hand: the form for one of the app's tasks, and an extra run of a schedule."""

import contextlib
import inspect
from typing import Any

from jobyard.client.job import Job
from jobyard.model.errors import InvalidJob, JobyardError, StoreUnavailable
from jobyard.model.names import suggestion
from jobyard.model.specs import Spec
from jobyard.server.dashboard.context import Reply, RequestContext
from jobyard.server.dashboard.parameters import Parameters
from jobyard.server.errors import HTTP_STATUSES, explain
from jobyard.server.operations import creating, queues


def form(context: RequestContext) -> Reply:
    return _page(context, 200, "")


def submit(context: RequestContext) -> Reply:
    try:
        spec = _spec(context)
        if problem := _why_queue_is_unknown(context):
            return _page(context, 400, problem, new_queue=_typed_queue(context))
        job = creating.enqueue(context.service, spec)
    except JobyardError as error:
        return _page(context, *explain(error, HTTP_STATUSES))  # It keeps the typed values.
    if job.created is False and not _is_debounced(spec):
        return _page(context, 409, _outcome(spec, job), holder=job.id)
    return _report(context, spec, job)


def run_schedule(context: RequestContext) -> Reply:
    return _report(context, *creating.run_schedule(context.service, context.query.get("name", "")))


def _report(context: RequestContext, spec: Spec[Any], job: Job[Any]) -> Reply:
    """Redirect to the job's page, or back if the job is not stored yet and so has none."""
    to = context.back if job.created is None else context.url("job", id=job.id)
    return context.redirect(to, _outcome(spec, job))


def _outcome(spec: Spec[Any], job: Job[Any]) -> str:
    if job.created is None:
        return f"Accepted as {job.id}, but not yet stored as far as is known. Search for it later."
    if job.created:
        return "Enqueued as a new job."
    if _is_debounced(spec):
        return "Debounced into this job. No new one was added."
    held = "id" if job.id == spec.options.given.get("id") else "unique key"
    return f"Not enqueued: this job holds the {held}."


def _is_debounced(spec: Spec[Any]) -> bool:
    return "debounce" in spec.options.given


def _spec(context: RequestContext) -> Spec[Any]:
    name, tasks = context.query.get("task", ""), context.app.tasks
    if name not in tasks:
        raise InvalidJob(_no_task(context, name))
    params = Parameters(tasks[name]).read(context.form.get("params", ""))
    numbers = ("priority", "delay", "debounce", "max_wait")
    given: dict[str, Any] = {key: context.number(key) for key in numbers}
    for key in ("queue", "group", "label", "unique", "id"):
        given[key] = context.form.get(key, "").strip() or None
    return Spec(name, params, **{key: value for key, value in given.items() if value is not None})


def _typed_queue(context: RequestContext) -> str:
    return context.form.get("queue", "").strip()


def _why_queue_is_unknown(context: RequestContext) -> str | None:
    queue = _typed_queue(context)
    if queue and queue != context.form.get("new_queue"):
        with contextlib.suppress(StoreUnavailable):  # The spool may still take the job.
            return queues.why_unknown(context.service, queue)
    return None


def _page(
    context: RequestContext, status: int, problem: str, holder: str = "", new_queue: str = ""
) -> Reply:
    tasks, asked, known = context.app.tasks, context.query.get("task", ""), []
    if asked and asked not in tasks and not problem:
        status, problem = 404, _no_task(context, asked)
    task = tasks.get(asked) or tasks.get(min(tasks, default=""))
    with contextlib.suppress(JobyardError):
        known = queues.known_names(context.service)
    return context.render(
        "enqueue",
        status,
        tasks=tasks.names(),
        task=task,
        summary=task and inspect.getdoc(task.function),
        parameters=task and Parameters(task),
        queues=known,
        problem=problem,
        holder=holder,
        new_queue=new_queue,
    )


def _no_task(context: RequestContext, name: str) -> str:
    return f"there is no task {name!r:.300}{suggestion(name, context.app.tasks)}"
