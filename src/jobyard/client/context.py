"""What a running task can ask about its job."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from msgspec import json

from jobyard.client import results
from jobyard.model import codec
from jobyard.model.errors import InvalidJob, JobyardError, StoreUnavailable
from jobyard.model.info import JobInfo, info_of
from jobyard.model.policy import stored_options
from jobyard.model.records import Claimed

if TYPE_CHECKING:
    from jobyard.app import App
    from jobyard.client.resources import Scope

T = TypeVar("T")

_OUTAGE_PAUSE = 0.25


class Host(Protocol):
    """Whatever runs the job."""

    app: App
    scope: Scope

    def report_progress(self, context: JobContext, progress: str) -> None: ...


class JobContext:
    __slots__ = ("cancelled", "host", "job", "serial")

    def __init__(self, host: Host, job: Claimed, serial: int = 0) -> None:
        self.host = host
        self.job = job
        self.serial = serial
        self.cancelled = False
        """The job should stop: it was cancelled, timed out, or its worker is leaving."""

    @property
    def app(self) -> App:
        return self.host.app

    @property
    def id(self) -> str:
        return self.job.id

    @property
    def task(self) -> str:
        return self.job.task

    @property
    def queue(self) -> str:
        return self.job.queue

    @property
    def group(self) -> str | None:
        return self.job.group

    @property
    def attempt(self) -> int:
        return self.job.attempts + 1

    @property
    def max_attempts(self) -> int:
        return self.app.policy_of(self.job).max_attempts

    @property
    def meta(self) -> dict[str, str]:
        return stored_options(self.job.options).meta or {}

    @property
    def cause(self) -> JobInfo | None:
        """In an `on_failure` or `on_finish` job: the job whose ending started it."""

        def read() -> JobInfo | None:
            store = self.app.store
            cause = results.fetch(store, self.id).cause
            return next(map(info_of, store.get([cause])), None) if cause else None

        return self._patiently(read)

    @overload
    def previous(self, type: type[T]) -> T: ...
    @overload
    def previous(self, type: Any = ...) -> Any: ...
    def previous(self, type: Any = Any) -> Any:
        """The result of the step before in the nearest pipeline, or None if there is none."""
        text = self._patiently(self._previous_json)
        try:
            return codec.decoder(type).decode(text or "null")
        except codec.CODEC_ERRORS as error:
            reason = error if text else "this job has no step before it"
            raise InvalidJob(f"previous(): {reason}") from None

    def _previous_json(self) -> str | None:
        step = results.previous_step(self.app.store, self.id)
        return results.result_json(self.app.store, step) if step else None

    def progress(self, done: float, total: float | None = None) -> None:
        for number in (done,) if total is None else (done, total):
            if type(number) not in (int, float) or not math.isfinite(number):
                raise InvalidJob(f"progress takes ints or floats, not {number!r:.50}")
        self.host.report_progress(self, json.encode((done, total)).decode())

    def _patiently(self, read: Callable[[], T]) -> T:
        """Wait out an outage, which must not cost the job an attempt."""
        while True:
            try:
                return read()
            except StoreUnavailable:
                if self.cancelled:
                    raise
                time.sleep(_OUTAGE_PAUSE)


running: ContextVar[JobContext | None] = ContextVar("jobyard.current", default=None)


def current() -> JobContext:
    """The job that this code is running for."""
    context = running.get()
    if context is None:
        raise JobyardError("current() works only inside a job; in a test, use app.testing()")
    return context
