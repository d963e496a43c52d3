"""One job, through Celery's own request and tracer.

A retry is a further attempt of the same job. Its message may differ, so the store keeps the latest
beside the job. What only the worker or the store has seen, such as a hard time limit, is reported
to Celery by a follow-up.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from time import monotonic
from typing import Any

import kombu
from billiard.exceptions import WorkerLostError
from celery import signals, states
from celery.exceptions import Reject, Retry
from celery.utils.imports import symbol_by_name
from celery.utils.nodenames import default_nodename
from kombu.serialization import prepare_accept_content

from jobyard.client import results as job_results
from jobyard.client.context import JobContext, current
from jobyard.contrib.celery import internals, messages, results
from jobyard.contrib.celery.messages import Message
from jobyard.contrib.celery.revocations import LONG_LIFETIME, Revocations
from jobyard.log import log
from jobyard.model.errors import JobNotFound, Snooze
from jobyard.model.failures import Failure, decode_errors, failure, failure_of
from jobyard.model.fields import StoredJob
from jobyard.model.outcomes import Decided
from jobyard.model.states import State
from jobyard.model.times import DAY, micros

REPORT = "jobyard.celery.report"
"""The follow-up's task."""
REPORTS = "jobyard.celery"
"""Its queue, which every worker serves."""

HOSTNAME: str = default_nodename(None)

_current: ContextVar[_Run | None] = ContextVar("jobyard.celery.run", default=None)


class _Run:
    """What one run has asked of Celery's broker."""

    def __init__(self, task: Any, message: Message, options: dict[str, Any]) -> None:
        self.task, self.message, self.options = task, message, options
        self.next_message: Message | None = None
        self.is_requeued = self.is_replacing = False
        self.enqueues_at_end: list[Callable[[], None]] = []

    def on_reject(self, _logger: object, _errors: object, requeue: bool) -> None:
        self.is_requeued = requeue


def takes_over(message: Message, options: dict[str, Any], enqueue: Callable[[], None]) -> bool:
    """Whether the message carries on the running task, as its retry or its replacement.

    Both end the task with an exception, which would roll back an enqueue in its transaction. So
    they wait for the run's end, and a retry becomes the job's next attempt if it can.
    """
    if (run := _current.get()) is None:
        return False
    own, headers = run.message.headers, message.headers
    is_same = (headers["task"], headers["id"]) == (own["task"], own["id"])
    is_retry = is_same and headers.get("retries") == own.get("retries", 0) + 1
    if is_retry and options == run.options and not run.next_message:
        run.next_message = message
    elif is_retry or run.is_replacing:
        run.enqueues_at_end.append(enqueue)
    return is_retry or run.is_replacing


def _replacing(on_replace: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (run := _current.get()) is None:
        return on_replace(*args, **kwargs)
    run.is_replacing = True
    try:
        return on_replace(*args, **kwargs)
    finally:
        run.is_replacing = False


class TaskExecutor:
    """Runs the jobs of one Celery task in this process."""

    def __init__(self, task: Any, revocations: Revocations) -> None:
        self.task = task
        self._celery, self._app = task.app, task.app.jobyard
        self._revocations = revocations
        self._accept = prepare_accept_content(self._celery.conf.accept_content)
        self._request_class = symbol_by_name(task.Request)
        task.on_replace = partial(_replacing, task.on_replace)
        self._tracer: Callable[..., Any] | None = None

    def run(self, context: JobContext) -> str:
        """Gives the job's result, or raises `Decided`."""
        job, task = context.job, self.task
        message = self._message_of(context, job.id, job.args, job.queue, job.attempts)
        if job.no_prefetch and not (job.args_size or job.group):  # It has been rescued.
            message.properties["delivery_info"]["redelivered"] = True
        options = {"queue": job.queue, "priority": job.priority}
        options |= messages.time_limits(*message.headers.get("timelimit") or (None, None))
        request = self._request(run := _Run(task, message, options))
        if context.through_outage(lambda: self._revocations.is_revoked(request, job)):
            raise Decided(State.CANCELLED)
        if signals.task_received.receivers:
            signals.task_received.send(sender=None, request=request)
        request.on_accepted(os.getpid(), monotonic())
        # The tracer is made late, since it notes which signals have receivers.
        if self._tracer is None:
            self._tracer = internals.build_tracer(task, HOSTNAME)
            # Code that runs after the task may tell others of its result, or may fail.
            self._may_keep_result = not internals.has_code_after_success(task)
        _current.set(run)
        with results.in_job(job.id if self._may_keep_result else None) as kept:
            try:
                value, ending, runtime = internals.traced(request, self._tracer)
                error = ending and ending.retval
            except Reject as rejection:  # A handler has raised it.
                value, error, runtime = internals.exception_info(rejection), rejection, 0
            finally:
                _current.set(None)
            request.on_success((bool(error), value, runtime))
        for enqueue in run.enqueues_at_end:
            context.through_outage(enqueue)
        if run.is_requeued:
            message.properties["delivery_info"]["redelivered"] = True
            run.next_message = message
        if run.next_message:
            raise self._next_attempt(context, run.next_message, _failure(error, value))
        if error and (isinstance(error, Reject) or ending.state == states.FAILURE):
            raise Decided(State.FAILED, _failure(error, value)) from error
        return kept.text

    def _message_of(
        self, context: JobContext, id: str, args: str, queue: str, attempts: int
    ) -> Message:
        key = _retry_key(id)
        later = attempts and context.through_outage(lambda: self._app.store.metadata.values([key]))
        message = messages.decode(later[key] if later else args)
        headers = message.headers
        headers.setdefault("root_id", headers.setdefault("id", id))
        headers.setdefault("task", self.task.name)
        message.properties.setdefault("delivery_info", {"exchange": "", "routing_key": queue})
        return message

    def _request(self, run: _Run) -> Any:
        message = kombu.Message(
            **run.message._asdict(),
            delivery_info=run.message.properties["delivery_info"],
            accept=self._accept,
        )
        where = {"hostname": HOSTNAME, "app": self._celery, "task": self.task}
        try:
            return self._request_class(message, on_reject=run.on_reject, **where)
        except Exception as error:  # Such as a body that `accept_content` does not allow.
            id = run.message.headers["id"]
            log.error("the message %r of %s cannot be read: %r", id, self.task.name, error)
            signals.task_rejected.send(sender=None, message=message, exc=error)
            self.task.backend.mark_as_failure(id, error)
            raise Decided(State.FAILED, failure_of(error)) from error

    def _next_attempt(self, context: JobContext, message: Message, error: Failure) -> Decided:
        eta = messages.eta_of(self._celery, message)
        delay = max(0, (eta - datetime.now(UTC)).total_seconds()) if eta else 0
        key, text = _retry_key(context.id), messages.encode(message)
        lifetime = micros(delay + LONG_LIFETIME)
        context.through_outage(lambda: self._app.store.metadata.set_value(key, text, lifetime))
        return Decided(State.SCHEDULED, error, delay)

    def report(self, context: JobContext, job: StoredJob, terminated: bool) -> None:
        """Tell Celery of an ending that its tracer has not seen."""
        message = self._message_of(context, job.id, job.args, job.queue, job.attempts)
        request = self._request(run := _Run(self.task, message, {}))
        error = decode_errors(job.errors)[-1] if job.state is State.FAILED else None
        if error is None:
            internals.announce_revoked(request, terminated=terminated)
        elif error.type == "Expired":
            internals.announce_revoked(request, terminated=False, expired=True)
        elif error.type == "Timeout":
            internals.announce_timeout(request, request.time_limits[0] or self.task.time_limit)
        else:
            lost = WorkerLostError(f"{error.type}: {error.message}")
            request.on_failure(internals.exception_info(lost))
        if run.is_requeued:
            self._app.retry([job.id])


def report(id: str | None = None, terminated: bool = False) -> None:
    """The follow-up of a job that has failed, or else of this one, which was revoked."""
    context = current()
    store = context.app.store
    id = id or context.through_outage(lambda: job_results.fetch(store, context.id)).cause
    try:
        job = context.through_outage(lambda: job_results.fetch(store, id or ""))
    except JobNotFound:
        return
    if job.state is State.RUNNING and job.stop_request:
        raise Snooze(0.1)
    executor = getattr(context.app.tasks.get(job.task), "executor", None)
    if executor is None and store.queries.now() < (job.finished_at or 0) + DAY:
        raise Snooze(5)  # A worker with other code may know the task.
    if executor and job.state in (State.FAILED, State.CANCELLED):
        executor().report(context, job, terminated)


def _retry_key(id: str) -> str:
    return results.key_of("retry", id)


def _failure(error: BaseException | None, info: Any) -> Failure:
    if error is None:
        return failure("Retry", "the task asked for a retry, and then returned")
    cause = error.exc if isinstance(error, Retry) and error.exc else error
    return failure(type(cause).__name__, failure_of(cause).message, info.traceback)
