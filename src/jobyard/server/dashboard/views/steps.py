"""Sending a signal to a job, and restarting one from a step."""

import hashlib
from typing import Any

from msgspec import json

from jobyard.model.errors import InvalidJob, JobNotFound, JobyardError, StoreUnavailable
from jobyard.model.fields import StoredJob
from jobyard.model.job_records import summary_of
from jobyard.server.dashboard.context import Reply, RequestContext
from jobyard.server.dashboard.steps import failed_step, index_of
from jobyard.server.dashboard.views.control import WHY_NOT
from jobyard.server.dashboard.views.job import record_of
from jobyard.server.errors import HTTP_STATUSES, Conflict, explain
from jobyard.server.operations import jobs, steps
from jobyard.server.operations.bulk import can_retry


def send(context: RequestContext) -> Reply:
    try:
        report = _send(context)
    except JobyardError as error:
        status, problem = explain(error, HTTP_STATUSES)
        is_unknown = isinstance(error, StoreUnavailable)
        return context.render("signal", status, problem=problem, is_unknown=is_unknown)
    return context.redirect(context.url("job", id=context.query["id"]), report)


def _send(context: RequestContext) -> str:
    job, topic = record_of(context), context.form.get("topic", "")
    if context.form.get("created") != str(job.created_at):
        raise JobNotFound("the job was removed, and a new one has its id")
    value = _value(context.form.get("value", ""))
    # The id covers what was typed, so a form that is edited and sent again is a new signal.
    sent = [context.form.get(name) for name in ("nonce", "topic", "value")]
    id = hashlib.sha256(json.encode(sent)).hexdigest()
    verdict = steps.send(context.service, job.id, topic, value, id)
    after = next(iter(jobs.read_jobs(context.service, [job.id])), None)
    if not verdict:
        raise Conflict(f"{_why_no_signal(after)}, so it takes no signals")
    before = summary_of(job.records)
    if after and summary_of(after.records).sent == before.sent:
        return f"The signal on {topic!r} had been sent already, and was not sent again."
    aside = "" if before.topic == topic else " The job was not waiting for it."
    return f"Sent a signal on {topic!r}.{aside}"


def _value(text: str) -> Any:
    try:
        return json.decode(text.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise InvalidJob(f'the value must be JSON, with text in "quotes": {error}') from None


def _why_no_signal(job: StoredJob | None) -> str:
    if job and job.cancelling:
        return "the job is being cancelled"
    if job and not job.state.final and job.is_flow:
        return "the job only waits for its members"
    return "the job has ended"


def confirm_restart(context: RequestContext) -> Reply:
    """Ask about the step that is named, or else the one that failed the job."""
    job = record_of(context)
    if not can_retry(job, jobs.flows_above(context.service, [job])):
        raise Conflict("the job is not failed or cancelled, or its flow or caller has moved on")
    recorded = steps.steps_of(context.service, job)
    failed = failed_step(job, recorded)
    kept = index_of(recorded, context.query.get("step", failed.name if failed else ""))
    again = recorded[kept:]
    kinds = {step.kind for step in again}
    return context.render(
        "restart", job=job, seen=_ending(job), kept=kept, again=again, kinds=kinds
    )


def restart(context: RequestContext) -> Reply:
    job, step = record_of(context), context.query.get("step", "")
    if context.form.get("seen") != _ending(job):
        report = "Not restarted: the job has changed since you were asked."
    elif verdict := steps.retry_from(context.service, job.id, step):
        report = f"Restarted from {step!r}."
    else:
        report = f"Not restarted: {WHY_NOT['retry', verdict]}."
    return context.redirect(context.url("job", id=job.id), report)


def _ending(job: StoredJob) -> str:
    """A value that changes if the job is retried or replaced, and so whenever its steps could."""
    return f"{job.seq}:{job.finished_at}"
