"""What becomes of a job, given how its run ended."""

from msgspec import Struct, json, structs

from jobyard.model.failures import Failure, failure
from jobyard.model.policy import DEFAULT_POLICY, Policy
from jobyard.model.records import ClaimedJob, NewJob, Outcome, Route
from jobyard.model.states import State
from jobyard.model.steps import Suspension
from jobyard.model.times import DAY, MINUTE, SECOND, micros

CODE_CHANGED = "CodeChanged"
UNKNOWN_TASK = "UnknownTask"
OLD_VERSION = "OldVersion"

_UNKNOWN_TIMEOUT = DAY
_CHANGED_TIMEOUT = 60 * MINUTE
_UNKNOWN_WAITS = (2 * SECOND, 60 * SECOND)


class Notes(Struct, omit_defaults=True):
    """What people should know of a job, where no error says it."""

    note: str
    since: int = 0
    """When workers began to defer it, if they have."""
    alone: bool = False
    """Its attempts get a process of their own."""

    def encode(self) -> str:
        return json.encode(self).decode()


ALONE = Notes("it runs in a process of its own, since it has held up a shared one", alone=True)

IN_CALL = Notes("it waits for the job that it has called").encode()
"""For a caller that was cancelled, and is retried."""


def notes_of(text: str | None) -> Notes:
    return json.decode(text, type=Notes) if text else Notes("")


def lasting_notes(text: str | None) -> str | None:
    return ALONE.encode() if text and notes_of(text).alone else None


def completed(job: ClaimedJob, result: str) -> Outcome:
    return Outcome(job, State.COMPLETED, result)


def failed(job: ClaimedJob, error: Failure) -> Outcome:
    """Fail now, whatever attempts are left."""
    return Outcome(job, State.FAILED, error=error.encode(), spent=True)


def attempt_failed(job: ClaimedJob, error: Failure, policy: Policy) -> Outcome:
    attempt = job.attempts + 1
    if attempt >= policy.max_attempts:
        return failed(job, error)
    try:
        delay = policy.delay_after(attempt)
    except Exception as broken:
        message = f"{error.message} (and the task's backoff function raised {broken!r})"
        error = failure(error.type, message, error.traceback)
        delay = DEFAULT_POLICY.delay_after(attempt)
    return Outcome(
        job, State.SCHEDULED, None, error.encode(), True, micros(delay), lasting_notes(job.notes)
    )


def retried(
    job: ClaimedJob, error: Failure, policy: Policy, after: float | None, holds_group: bool
) -> Outcome:
    """After the last attempt too, the group is held for as long as a retry would have waited."""
    outcome = attempt_failed(job, error, policy)
    if after is not None:
        outcome.delay = micros(after)
    elif outcome.state is State.FAILED:
        with_one_more = structs.replace(policy, max_attempts=job.attempts + 2)
        outcome.delay = attempt_failed(job, error, with_one_more).delay
    outcome.hold = outcome.delay * holds_group
    return outcome


class Decided(Exception):
    """Raised by an adapter of another job system, which has applied its own rules on retries, and
    has logged and reported the ending. So the job gets no follow-up from its task.
    """

    def __init__(self, state: State, error: Failure | None = None, delay: float = 0) -> None:
        super().__init__(state, error, delay)


def decided(job: ClaimedJob, state: State, error: Failure | None, delay: float) -> Outcome:
    return Outcome(
        job,
        state,
        None,
        error.encode() if error else None,
        bool(error),
        micros(delay),
        on_failure=[],
    )


def timeout_message(policy: Policy) -> str:
    return f"the job ran past its timeout of {policy.timeout:g} s"


def timed_out(job: ClaimedJob, policy: Policy) -> Outcome:
    return attempt_failed(job, failure("Timeout", timeout_message(policy)), policy)


def snoozed(job: ClaimedJob, seconds: float, holds_group: bool = False) -> Outcome:
    delay, notes = micros(seconds), lasting_notes(job.notes)
    return Outcome(job, State.SCHEDULED, delay=delay, notes=notes, hold=delay * holds_group)


def handed_back(job: ClaimedJob) -> Outcome:
    return Outcome(job, State.READY)


def rerouted(job: ClaimedJob, route: Route) -> Outcome:
    return Outcome(job, State.READY, route=(route.queue, job.priority or route.priority))


def cancelled(job: ClaimedJob) -> Outcome:
    return Outcome(job, State.CANCELLED)


def delegated(job: ClaimedJob, children: list[NewJob]) -> Outcome:
    return Outcome(job, State.BLOCKED, children=children)


def suspended(job: ClaimedJob, how: Suspension) -> Outcome:
    is_sleep = how.operation.topic is None and not how.children
    state = State.SCHEDULED if is_sleep else State.BLOCKED
    notes = Notes(how.note, alone=notes_of(job.notes).alone).encode()
    return Outcome(job, state, notes=notes, children=how.children, operation=how.operation)


def unknown_task(job: ClaimedJob, now: int) -> Outcome:
    return deferred(job, now, UNKNOWN_TASK, unknown_reason(job.task))


def unknown_reason(task: str) -> str:
    return f"does not know the task {task!r}"


def deferred(job: ClaimedJob, now: int, error_type: str, reason: str) -> Outcome:
    """Leave it for a worker with other code, less often as time passes, and in the end fail.

    `reason` is the end of a sentence about "a worker that …".
    """
    earlier = notes_of(job.notes)
    since = earlier.since or now
    # Such a job may have run in part, so it is tried far fewer times.
    has_run = error_type == CODE_CHANGED
    if now - since >= (_CHANGED_TIMEOUT if has_run else _UNKNOWN_TIMEOUT):
        span = "an hour" if has_run else "a day"
        error = failure(error_type, f"for {span}, it met only a worker that {reason}")
        return Outcome(job, State.FAILED, error=error.encode())
    shortest, longest = _UNKNOWN_WAITS
    notes = Notes(f"deferred by a worker that {reason}", since, earlier.alone)
    delay = max(shortest, now - since if has_run else min(longest, (now - since) // 10))
    return Outcome(job, State.SCHEDULED, delay=delay, notes=notes.encode())
