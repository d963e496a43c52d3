"""The part of a job's steps and signals that fits on a page."""

from dataclasses import dataclass

from jobyard.model.errors import InvalidJob, ReceiveTimeout, StepFailed
from jobyard.model.failures import failure
from jobyard.model.fields import StoredJob
from jobyard.model.states import State
from jobyard.model.steps import StepInfo
from jobyard.server.operations.selection import last_error

_PAGE = 25


@dataclass
class StepPage:
    """The steps numbered `first` to `last`, counting from 1."""

    all: list[StepInfo]
    last: int

    @classmethod
    def of(cls, steps: list[StepInfo], last: int | None) -> "StepPage":
        return cls(steps, min(last or len(steps), len(steps)))

    @property
    def first(self) -> int:
        return max(1, self.last - _PAGE + 1)

    @property
    def shown(self) -> list[tuple[int, StepInfo]]:
        return list(enumerate(self.all[self.first - 1 : self.last], self.first))

    @property
    def earliest(self) -> int:
        """The `last` of the first page."""
        return _PAGE

    @property
    def later(self) -> int | None:
        """The `last` of the next page. The latest page has none, so that it follows the job."""
        return self.last + _PAGE if self.last + _PAGE < len(self.all) else None


def failed_in_step(job: StoredJob) -> bool:
    """Whether it failed by a recorded error, which a plain retry would meet again."""
    error = last_error(job) if job.records and job.state is State.FAILED else None
    return error is not None and error.type in (StepFailed.__name__, ReceiveTimeout.__name__)


def failed_step(job: StoredJob, steps: list[StepInfo]) -> StepInfo | None:
    """The step whose error failed the job. Later steps may have compensated for it."""
    if failed_in_step(job) and (error := last_error(job)):
        for step in reversed(steps):
            if step.error:
                raised = failure("", str(StepFailed(step.name, step.error)))
                if error.message in (raised.message, step.error.message):
                    return step
    return None


def index_of(steps: list[StepInfo], name: str) -> int:
    for index, step in enumerate(steps):
        if step.name == name:
            return index
    raise InvalidJob(f"the job has no record of a step {name!r:.300}; its page lists them")
