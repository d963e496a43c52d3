"""What has happened to a job, with each run's error and log."""

from datetime import datetime
from typing import NamedTuple

from jobyard.model import failures, outcomes
from jobyard.model.failures import Failure, JobError
from jobyard.model.fields import StoredJob
from jobyard.model.info import JobInfo, LogInfo
from jobyard.model.job_records import summary_of
from jobyard.model.states import State

_BY_THE_STORE = (failures.EXPIRED, failures.WORKER_LOST, failures.NOT_RERUN, failures.FLOW_FAILED)
_DEFERRED = (outcomes.UNKNOWN_TASK, outcomes.CODE_CHANGED, outcomes.OLD_VERSION)


class Event(NamedTuple):
    """An entry in a job's timeline. Its state gives it a colour."""

    at: datetime
    state: State
    title: str
    error: JobError | None = None
    log: str | None = None


def timeline(job: JobInfo, record: StoredJob, logs: list[LogInfo]) -> list[Event]:
    """The events, newest first. A job keeps each attempt's error, but only its latest start."""
    events = [Event(job.created_at, State.READY, "Enqueued")]
    texts = {one.ended_at: one.text for one in logs}
    if job.started_at:
        where = f" on {job.worker}" if job.worker else ""
        started = "Last started" if summary_of(record.records).count else "Started"
        events.append(Event(job.started_at, State.RUNNING, started + where))
    # Attempts start again at a retry by hand and at each step, so they are numbered from the last.
    number = job.attempts
    for error in reversed(job.errors):
        title = "Failed"
        if _spent_an_attempt(error):
            title = f"Attempt {number} failed" if number > 0 else "An earlier attempt failed"
            number -= 1
        events.append(Event(error.at, State.FAILED, title, error, texts.pop(error.at, None)))
    if job.state is State.SCHEDULED and job.run_at:
        title = "Wakes" if record.is_waiting else "Next attempt" if job.attempts else "Due"
        events.append(Event(job.run_at, job.state, title))
    if (at := job.finished_at) and job.state is not State.FAILED:
        events.append(Event(at, job.state, job.state.capitalize(), log=texts.pop(at, None)))
    events += [Event(at, State.SCHEDULED, "A run ended", log=text) for at, text in texts.items()]
    return sorted(events, key=lambda event: event.at)[::-1]


def _spent_an_attempt(error: JobError) -> bool:
    is_the_stores = Failure(error.type, error.message).encode() in _BY_THE_STORE
    return not is_the_stores and error.type not in _DEFERRED
