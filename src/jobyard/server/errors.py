"""How an error is told to a caller. gRPC derives its codes from these HTTP statuses."""

from jobyard.model.errors import (
    ConfigurationError,
    CounterError,
    InvalidJob,
    JobNotFound,
    JobyardError,
    QueueFull,
    StoreUnavailable,
)
from jobyard.model.names import storable
from jobyard.model.requests import TooLarge
from jobyard.worker.logs import log

_LONGEST_MESSAGE = 2000
_STATUSES = {
    TooLarge: 413,
    InvalidJob: 400,
    JobNotFound: 404,
    CounterError: 409,
    QueueFull: 503,
    StoreUnavailable: 503,
    ConfigurationError: 503,
}


class Refusal(JobyardError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def not_found(kind: str, id: str) -> Refusal:
    return Refusal(404, f"{kind} with ID: {id} not found")


def explain(error: Exception) -> tuple[int, str]:
    """A status and a message. An unforeseen error goes to the log, not to the caller."""
    known = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
    status = error.status if isinstance(error, Refusal) else next(known, None)
    if status is None:
        log.error("a request failed in an unforeseen way", exc_info=error)
        return 500, "internal error; the service's log has the details"
    return status, storable(str(error), _LONGEST_MESSAGE)
