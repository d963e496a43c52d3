"""What becomes of a job, given how its run ended."""

from msgspec import Struct, json

from jobyard.model.failures import Failure, failure
from jobyard.model.policy import DEFAULT_POLICY, Policy
from jobyard.model.records import Claimed, NewJob, Outcome
from jobyard.model.states import State
from jobyard.model.times import DAY, SECOND, micros

_UNKNOWN_PATIENCE = DAY
_UNKNOWN_WAITS = (2 * SECOND, 60 * SECOND)


class Notes(Struct):
    """Why a job was put off, for people to read."""

    note: str
    since: int


def completed(job: Claimed, result: str) -> Outcome:
    return Outcome(job, State.COMPLETED, result)


def failed(job: Claimed, error: Failure) -> Outcome:
    """Fail now, whatever attempts are left."""
    return Outcome(job, State.FAILED, error=error.encode(), spent=True)


def attempt_failed(job: Claimed, error: Failure, policy: Policy) -> Outcome:
    attempt = job.attempts + 1
    if attempt >= policy.max_attempts:
        return failed(job, error)
    try:
        delay = policy.delay_after(attempt)
    except Exception as broken:
        message = f"{error.message} (and the task's backoff function raised {broken!r})"
        error = failure(error.type, message, error.traceback)
        delay = DEFAULT_POLICY.delay_after(attempt)
    return Outcome(job, State.SCHEDULED, error=error.encode(), spent=True, delay=micros(delay))


def timed_out(job: Claimed, policy: Policy) -> Outcome:
    message = f"the job ran past its timeout of {policy.timeout:g} s"
    return attempt_failed(job, failure("Timeout", message), policy)


def snoozed(job: Claimed, seconds: float) -> Outcome:
    return Outcome(job, State.SCHEDULED, delay=micros(seconds))


def handed_back(job: Claimed) -> Outcome:
    return Outcome(job, State.READY)


def cancelled(job: Claimed) -> Outcome:
    return Outcome(job, State.CANCELLED)


def delegated(job: Claimed, children: list[NewJob]) -> Outcome:
    return Outcome(job, State.BLOCKED, children=children)


def unknown_task(job: Claimed, now: int) -> Outcome:
    """Put it off for a worker with newer code, less often as time passes, and in the end fail."""
    since = json.decode(job.notes, type=Notes).since if job.notes else now
    if now - since >= _UNKNOWN_PATIENCE:
        error = failure("UnknownTask", f"for a day, no worker knew the task {job.task!r}")
        return Outcome(job, State.FAILED, error=error.encode())
    shortest, longest = _UNKNOWN_WAITS
    notes = Notes(f"handed back by a worker that does not know the task {job.task!r}", since)
    delay = min(longest, max(shortest, (now - since) // 10))
    return Outcome(job, State.SCHEDULED, delay=delay, notes=json.encode(notes).decode())
