"""The job that a task calls or returns: planning it, and reading how a called one ended."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from jobyard.client import results
from jobyard.client.context import JobContext
from jobyard.client.job import in_thread
from jobyard.model.errors import InvalidJob, StoreUnavailable
from jobyard.model.planning import plan_returned
from jobyard.model.records import NewJob
from jobyard.model.specs import Spec
from jobyard.model.states import Kind, State
from jobyard.model.steps import encode_call_ending

T = TypeVar("T")


async def prepare(context: JobContext, spec: Spec[Any], blocks: bool) -> None:
    """Read what `plan_child` needs of the store."""
    app = context.runner.app
    if app.enqueuer.lacks_routes(spec):
        # In an outage the spec goes without routes, and its jobs are moved to their queues later.
        with contextlib.suppress(StoreUnavailable):
            app.enqueuer.learn_routes() if blocks else await in_thread(app.enqueuer.learn_routes)
    if context.job.has_dependents and _names_a_group(spec):
        context.callers_groups = await _read(context, partial(_groups_of_callers, context), blocks)


def plan_child(context: JobContext, spec: Spec[Any], *, is_called: bool = False) -> list[NewJob]:
    """The jobs of a spec that the task calls or returns."""
    app = context.runner.app
    children = plan_returned(spec, app.tasks, context.id)
    kept = {*context.callers_groups, *[(context.queue, context.group)] * is_called}
    for one in (job.template for job in children):
        if one.group is not None and one.kind is Kind.TASK and (one.queue, one.group) in kept:
            raise InvalidJob(
                f"{one.task} goes into the group {one.group!r}, whose slot a caller keeps while it "
                "waits for that job; give it another group, or none"
            )
    with app.enqueuer.wrapping(children):
        return children


async def plan_call(context: JobContext, spec: Spec[Any], blocks: bool) -> list[NewJob]:
    if not isinstance(spec, Spec):
        raise InvalidJob(f"call takes a spec, such as task.spec(), not {type(spec).__name__}")
    await prepare(context, spec, blocks)
    return plan_child(context, spec, is_called=True)


def _names_a_group(spec: Spec[Any]) -> bool:
    members = spec.flow.members if spec.flow else ()
    return "group" in spec.options.given or any(map(_names_a_group, members))


def _groups_of_callers(context: JobContext) -> set[tuple[str, str | None]]:
    store = context.runner.app.store
    above = results.flows_above(store, [results.fetch(store, context.id, with_args=False)])
    return {(one.queue, one.group) for one in above if one.kind is Kind.CALLER}


async def read_ending(context: JobContext, child: str, blocks: bool) -> str:
    """The value of a call's `ENDING` record. A caller runs again only once its child has ended."""

    def read() -> str:
        app = context.runner.app
        job = results.fetch(app.store, child, with_args=False)
        if job.state is State.COMPLETED:
            return encode_call_ending(results.read_result(app.store, app.tasks, job), None)
        return encode_call_ending(None, results.failure_of_call(app.store, job))

    return await _read(context, read, blocks)


async def _read(context: JobContext, read: Callable[[], T], blocks: bool) -> T:
    return context.through_outage(read) if blocks else await context.athrough_outage(read)
