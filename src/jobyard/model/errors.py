"""The errors that Jobyard raises, and those that tasks raise to steer it."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jobyard.model.failures import Failure
    from jobyard.model.info import JobInfo


class JobyardError(Exception):
    """The base of every error that Jobyard raises."""

    stored: int | None = None
    """When raised by `enqueue_many`: how many of the specs were stored before the error."""

    def __str__(self) -> str:
        text = super().__str__()
        return text if self.stored is None else f"{text} ({self.stored} jobs were stored)"


class ConfigurationError(JobyardError, ValueError):
    """A setting, URL, server or schema that Jobyard cannot work with."""


class InvalidJob(JobyardError, ValueError):
    """Arguments or options that cannot be stored or run."""


class JobNotFound(JobyardError, LookupError):
    """No stored job has this id. It may have been pruned or removed."""


class JobFailed(JobyardError):
    """The job whose result was asked for has failed."""

    def __init__(self, message: str, info: JobInfo | None = None) -> None:
        super().__init__(message)
        self.info = info


class JobCancelled(JobyardError):
    """The job whose result was asked for was cancelled."""


class ResultTimeout(JobyardError, TimeoutError):
    """The job did not end within the time given to `result`."""


class QueueFull(JobyardError):
    """The queue holds as many unfinished jobs as it may, or the job as many unread signals."""


class StoreUnavailable(JobyardError):
    """The store could not be reached, or could not take the write."""


class CounterError(JobyardError):
    """A counter was used in a way that contradicts its earlier use."""


class StepFailed(JobyardError):
    """A step has failed for good, or a called job has. It is raised alike on every replay."""

    def __init__(self, step: str, error: Failure) -> None:
        super().__init__(step, error)
        self.step, self.error = step, error

    def __str__(self) -> str:
        return f"step {self.step!r} failed: {self.error.type}: {self.error.message}"


class ReceiveTimeout(JobyardError, TimeoutError):
    """No signal came within the time given to `receive`."""


class SoftTimeout(Exception):
    """Raised in a job whose `soft_timeout` is over. It may clean up, or return a result."""


class Snooze(Exception):
    """Raise in a task to run it again later without spending an attempt.

    With `group`, no job of its group starts until then.
    """

    def __init__(self, seconds: float | timedelta, *, group: bool = False) -> None:
        super().__init__(seconds)
        self.seconds, self.group = seconds, group


class Retry(Exception):
    """Raise in a task to spend an attempt, and to run it again `after` so long or its backoff.

    With `group`, no job of its group starts until then.
    """

    def __init__(self, after: float | timedelta | None = None, group: bool = False) -> None:
        from jobyard.model.times import seconds

        super().__init__(after, group)
        if not isinstance(group, bool):
            raise InvalidJob(f"group is True, for the job's own group, or False, not {group!r:.50}")
        # A wait that is worked out from a server's date may be over already.
        after = after.total_seconds() if isinstance(after, timedelta) else after
        if isinstance(after, int | float) and after < 0:
            after = 0
        self.after, self.group = None if after is None else seconds("after", after), group

    def __str__(self) -> str:
        wait = "" if self.after is None else f" after {self.after:g} s"
        return f"the task asked for a retry{wait}" + (
            f": {self.__cause__!r}" if self.__cause__ else ""
        )


class Fail(Exception):
    """Raise in a task to fail its job now, without retries."""


def is_final(error: BaseException) -> bool:
    """Whether no retry could help. Every replay would raise a recorded failure or timeout again."""
    return isinstance(error, Fail | StepFailed | ReceiveTimeout)


def missing_extra(extra: str, purpose: str) -> ConfigurationError:
    # Jobyard is on no index, so its bare name could install a stranger's package.
    fix = f"install jobyard[{extra}] from where you got it, as by pip install '.[{extra}]'"
    return ConfigurationError(f"{purpose} needs the '{extra}' extra: {fix}")
