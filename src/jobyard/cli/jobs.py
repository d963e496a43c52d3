"""`jobyard jobs`."""

import contextlib
import sys
from itertools import islice
from typing import Annotated

import cyclopts
from cyclopts import Parameter
from msgspec import json

from jobyard.cli.bulk import NO_FILTERS, JobFilters, Yes, act_on_matches, retry_matches_from
from jobyard.cli.details import print_job
from jobyard.cli.flags import Rows
from jobyard.cli.output import AsJson, print_json, print_listing, print_note, print_table, text_of
from jobyard.cli.target import DEFAULT_TARGET, FLAG_ONLY, Target
from jobyard.client import listing, results
from jobyard.client.control import control
from jobyard.client.logs import logs_of
from jobyard.model.errors import InvalidJob, JobNotFound
from jobyard.model.info import JobInfo
from jobyard.model.states import State, Verdict
from jobyard.model.values.text import CODEC_ERRORS
from jobyard.server.operations.bulk import DONE
from jobyard.stores.contract import Action

jobs = cyclopts.App(name="jobs")

Ids = Annotated[list[str], Parameter(name="ID"), FLAG_ONLY]
_AnyIds = Annotated[list[str] | None, Parameter(name="ID"), FLAG_ONLY]
_Value = Annotated[str, Parameter(allow_leading_hyphen=True), FLAG_ONLY]

_REFUSALS = {
    Verdict.NOT_FOUND: "no such job",
    Verdict.WRONG_STATE: "its state does not allow that",
    Verdict.CONFLICT: "conflict: its flow, its caller or its unique key does not allow that",
}


@jobs.command(name="list")
def list_jobs(
    *,
    filters: JobFilters = NO_FILTERS,
    limit: Rows = 50,
    as_json: AsJson = False,
    target: Target = DEFAULT_TARGET,
) -> None:
    """List jobs, newest first. --limit 0 lists all."""
    matching = listing.jobs_matching(target.for_reading(), filters.query)
    print_listing(islice(matching, limit or None), as_json, _row, "No jobs.")


def _row(job: JobInfo) -> dict[str, object]:
    shown = {name: getattr(job, name) for name in ("id", "state", "task", "queue", "attempts")}
    return dict(shown, created=job.created_at, note=_note(job))


def _note(job: JobInfo) -> str:
    if job.errors and job.state is not State.COMPLETED and not job.note:
        return f"{job.errors[-1].type}: {job.errors[-1].message}"[:80]
    return job.note or job.label or ""


@jobs.command
def show(id: str, /, *, as_json: AsJson = False, target: Target = DEFAULT_TARGET) -> None:
    """Show one job with its errors, steps and unread signals, and a flow as a tree."""
    store = target.for_reading()
    print_job(store, results.fetch(store, id), as_json=as_json)


@jobs.command
def logs(id: str, /, *, as_json: AsJson = False, target: Target = DEFAULT_TARGET) -> None:
    """Show what a job's failed runs have logged, or with keep_logs=True all its runs."""
    store = target.for_reading()
    found = logs_of(store, results.fetch(store, id, with_args=False))
    if as_json:
        print_json(found)
        return
    if not found:
        print("No logs. A run keeps what it logged at INFO if it fails, or with keep_logs=True.")
    for one in found:
        error = f" with {one.error.type}: {one.error.message}" if one.error else ""
        print(text_of(f"The run that ended at {text_of(one.ended_at)}{error}"))
        print(*(f"  {text_of(line)}" for line in one.text.splitlines()), sep="\n")


@jobs.command
def send(
    job: Annotated[str, Parameter(name="ID"), FLAG_ONLY],
    topic: Annotated[str, FLAG_ONLY],
    value: _Value = "null",
    /,
    *,
    id: Annotated[str | None, FLAG_ONLY] = None,
    as_json: AsJson = False,
    target: Target = DEFAULT_TARGET,
) -> int:
    """Send a signal to a job. It is kept until the job receives it.

    Parameters
    ----------
    job
        The job's id.
    topic
        The topic that the job receives on.
    value
        JSON, or - to read that from stdin.
    id
        The signal's own id. A repeat with the same one is dropped.
    """
    try:
        decoded = json.decode(sys.stdin.buffer.read() if value == "-" else value)
    except CODEC_ERRORS as error:
        fix = """text needs its double quotes, as in '"yes"'"""
        raise InvalidJob(f"VALUE must be JSON, so {fix}: {error}") from None
    handle = target.for_changing().job(job)
    verdict = handle.send(topic, decoded, id=id)
    if not verdict:
        print_note(f"job {job} takes no signal: {_why_no_signal(handle.info())}")
    if as_json:
        print_json({job: verdict})
    elif verdict:
        print_table([[job, "sent"]])
    return 0 if verdict else 1


def _why_no_signal(job: JobInfo) -> str:
    if job.state.final:
        return f"it has ended as {job.state}"
    if job.cancelling:
        return "it is being cancelled"
    return f"it is a {job.kind}, so send to one of its members"


@jobs.command
def retry(
    ids: _AnyIds = None,
    /,
    *,
    filters: JobFilters = NO_FILTERS,
    yes: Yes = False,
    from_step: Annotated[str | None, FLAG_ONLY] = None,
    as_json: AsJson = False,
    target: Target = DEFAULT_TARGET,
) -> int:
    """Run failed or cancelled jobs again, with their full attempts.

    Parameters
    ----------
    from_step
        Run this step and the later ones again, although they are recorded.
    """
    if from_step is None:
        return _act("retry", ids, filters, yes, as_json, target)
    if not ids and filters != NO_FILTERS:
        return retry_matches_from(
            target.for_changing(), from_step, filters, yes=yes, as_json=as_json
        )
    if not ids or len(ids) != 1 or filters != NO_FILTERS:
        raise InvalidJob("--from-step takes one job, or else filters such as --state failed")
    verdict = target.for_changing().job(ids[0]).retry(from_step=from_step)
    return _report({ids[0]: verdict}, "retried", as_json)


@jobs.command
def run_now(ids: Ids, /, *, as_json: AsJson = False, target: Target = DEFAULT_TARGET) -> int:
    """End the wait of jobs that are delayed, snoozed, asleep or backing off."""
    app, verdicts = target.for_changing(), dict.fromkeys(ids, Verdict.NOT_FOUND)
    for id in verdicts:
        with contextlib.suppress(JobNotFound):
            verdicts[id] = app.job(id).run_now()
    return _report(verdicts, "due now", as_json)


@jobs.command
def cancel(
    ids: _AnyIds = None,
    /,
    *,
    filters: JobFilters = NO_FILTERS,
    yes: Yes = False,
    as_json: AsJson = False,
    target: Target = DEFAULT_TARGET,
) -> int:
    """Cancel jobs, by their ids or by filters, stopping those that are running."""
    return _act("cancel", ids, filters, yes, as_json, target)


@jobs.command
def remove(
    ids: _AnyIds = None,
    /,
    *,
    filters: JobFilters = NO_FILTERS,
    yes: Yes = False,
    as_json: AsJson = False,
    target: Target = DEFAULT_TARGET,
) -> int:
    """Delete jobs, by their ids or by filters, cancelling them first."""
    return _act("remove", ids, filters, yes, as_json, target)


def _act(
    action: Action,
    ids: list[str] | None,
    filters: JobFilters,
    yes: bool,
    as_json: bool,
    target: Target,
) -> int:
    if bool(ids) == (filters != NO_FILTERS):
        raise InvalidJob("give either the ids of jobs, or filters such as --state failed")
    app = target.for_changing()
    if ids:
        return _report(control(app.store, action, ids), DONE[action], as_json)
    return act_on_matches(app, action, filters, yes=yes, as_json=as_json)


def _report(verdicts: dict[str, Verdict], done: str, as_json: bool) -> int:
    if as_json:
        print_json(verdicts)
    else:
        print_table([id, _REFUSALS.get(verdict, done)] for id, verdict in verdicts.items())
    return 0 if all(verdicts.values()) else 1
