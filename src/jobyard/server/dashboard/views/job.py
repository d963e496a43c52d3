"""The page of one job."""

import secrets

from msgspec import structs

from jobyard.client.reasons import why_not_running
from jobyard.model.errors import JobNotFound
from jobyard.model.fields import StoredJob
from jobyard.model.info import info_of
from jobyard.model.job_records import summary_of
from jobyard.model.states import State
from jobyard.model.values.text import plain_json
from jobyard.server.dashboard.context import Reply, RequestContext
from jobyard.server.dashboard.formats import LONGEST_JSON, json_text
from jobyard.server.dashboard.steps import StepPage, failed_step, index_of
from jobyard.server.dashboard.timeline import timeline
from jobyard.server.dashboard.tree import tree_around
from jobyard.server.operations import jobs, steps
from jobyard.server.operations.bulk import actions_for, can_retry, needs_whole_flow
from jobyard.server.operations.selection import whole_number


def page(context: RequestContext) -> Reply:
    record = record_of(context)
    info, known = info_of(record), context.app.tasks.get(record.task)
    source = jobs.result_source(context.service, record)
    recorded = steps.steps_of(context.service, record)
    awaited = recorded[-1] if recorded and record.is_waiting else None
    actions = [one for one in actions_for([record.state]) if not needs_whole_flow(one, record)]
    if "retry" in actions and not can_retry(record, jobs.flows_above(context.service, [record])):
        actions.remove("retry")
    return context.render(
        "job",
        job=info,
        record=record,
        args=plain_json(record.args),
        source=source and structs.replace(source, result=plain_json(source.result or "null")),
        longest=LONGEST_JSON,
        timeline=timeline(info, record, steps.logs_of_job(context.service, record)),
        reasons=why_not_running(context.service.store, record),
        policy=known and known.policy.for_job(record.options),
        tree=tree_around(context.service, record) if record.parent or record.size else None,
        actions=actions,
        waits_for_time=_waits_for_time(record) and (not awaited or awaited.kind == "sleep"),
        runs_own_code=record.kind.runs_own_code,
        steps=StepPage.of(recorded, whole_number(context.query, "steps")),
        awaited=awaited,
        failed_step=failed_step(record, recorded),
        signals=steps.signals_of(context.service, record),
        new_signal=_new_signal(record),
    )


def run_now(context: RequestContext) -> Reply:
    job = record_of(context)
    if context.form.get("seen") != f"{job.seq}:{job.due_at}":
        report = "Nothing changed: the job has moved on since the page showed it."
    elif context.app.job(job.id).run_now():
        context.service.dispatcher.wake()
        report = "Ended its wait. It starts when a worker and its limits allow."
    else:
        report = "Nothing changed: the job is not waiting for a time of its own."
    return context.redirect(context.url("job", id=job.id), report)


def _waits_for_time(job: StoredJob) -> bool:
    return job.state is State.SCHEDULED and not job.is_throttled


def _new_signal(job: StoredJob) -> dict[str, object] | None:
    """The fields of the form, if the job takes signals."""
    if job.state.final or job.cancelling or not job.kind.runs_own_code:
        return None
    topic = summary_of(job.records).topic or ""
    return {"nonce": secrets.token_hex(16), "created": job.created_at, "topic": topic}


def payload(context: RequestContext) -> Reply:
    """Send the whole of something that a job's page cuts short."""
    record, part = record_of(context), context.query.get("part")
    if part in ("step", "traceback"):
        recorded = steps.steps_of(context.service, record)
        step = recorded[index_of(recorded, context.query.get("step", ""))]
        if part == "traceback":
            return context.reply(step.error.traceback if step.error else "", 200, "text/plain")
        text = json_text(step.result)
    elif part == "signals":
        text = json_text(steps.signals_of(context.service, record))
    else:
        text = plain_json((record.result if part == "result" else record.args) or "null")
    return context.reply(text, 200, "application/json")


def record_of(context: RequestContext) -> StoredJob:
    id = context.query.get("id", "")
    if found := jobs.read_jobs(context.service, [id]):
        return found[0]
    hint = "it may have been removed, or pruned after it ended"
    raise JobNotFound(f"there is no job {id!r:.300}; {hint}")
