"""Calling a task's function for one job, and saying how that ended."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import json

from jobyard.client.context import JobContext, running
from jobyard.client.resources import Manager, Scope
from jobyard.model import outcomes
from jobyard.model.definition import Definition
from jobyard.model.errors import Fail, InvalidJob, Snooze
from jobyard.model.failures import Failure, failure, failure_of
from jobyard.model.planning import plan_returned
from jobyard.model.records import Claimed, NewJob, Outcome
from jobyard.model.specs import Spec
from jobyard.model.times import seconds
from jobyard.worker import wire
from jobyard.worker.wire import Ending

if TYPE_CHECKING:
    from jobyard.app import App


class _Undecodable(Exception):
    """The stored arguments do not fit the task, so a retry would do no better."""


class Executor:
    """The base of whatever runs jobs. `invoke` raises what the task does; `attempt` does not."""

    interruptions: tuple[type[BaseException], ...] = ()
    """These are aimed at the program, so `attempt` lets them through."""

    def __init__(self, app: App) -> None:
        self.app = app
        self.scope = Scope()

    def report_progress(self, context: JobContext, progress: str) -> None:
        """Progress goes nowhere unless a subclass sends it."""

    def attempt(self, context: JobContext) -> Ending:
        variables = contextvars.copy_context()
        try:
            return variables.run(self._returned, context, self.invoke(context, variables))
        except self.interruptions:
            raise
        except BaseException as error:
            return _raised(context, error)

    async def aattempt(self, context: JobContext) -> Ending:
        try:
            return self._returned(context, await self.ainvoke(context))
        except self.interruptions:
            raise
        except BaseException as error:
            return _raised(context, error)

    def invoke(self, context: JobContext, variables: contextvars.Context) -> Any:
        """Run a def task on this thread. The variables must be the job's own copy."""
        variables.run(running.set, context)
        definition, args, kwargs = self._bind(context.job)
        if not self.app.wrappers:
            return variables.run(definition.function, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            enter = _SyncEntry(stack, variables)
            for wrapper in self.app.wrappers:
                enter(_made(wrapper, context))
            return variables.run(definition.function, *args, **kwargs)
        return None  # A wrapper swallowed the exception.

    async def ainvoke(self, context: JobContext) -> Any:
        """Run an async task, in an asyncio task of its own."""
        running.set(context)
        definition, args, kwargs = self._bind(context.job)
        if self.app.resources and self.scope.lacks_async(self.app.resources):
            await self.scope.open_async(self.app.resources)
        if not self.app.wrappers:
            return await definition.function(*args, **kwargs)
        async with contextlib.AsyncExitStack() as stack:
            for wrapper in self.app.wrappers:
                manager = _made(wrapper, context)
                if hasattr(manager, "__aenter__"):
                    await stack.enter_async_context(manager)
                else:
                    stack.enter_context(manager)
            return await definition.function(*args, **kwargs)
        return None

    def _bind(self, job: Claimed) -> tuple[Definition, tuple[Any, ...], dict[str, Any]]:
        definition = self.app.tasks[job.task]
        try:
            return definition, *definition.signature.decode_call(job.args)
        except InvalidJob as error:
            raise _Undecodable(error) from None

    def _returned(self, context: JobContext, value: Any) -> Ending:
        if context.cancelled:
            return wire.STOPPED, ""
        tasks, job = self.app.tasks, context.job
        try:
            if isinstance(value, Spec):
                children, around = plan_returned(value, tasks, job.id), self.app.around_enqueue
                with around(children) if around else contextlib.nullcontext():
                    return wire.DELEGATED, json.encode(children).decode()
            return wire.COMPLETED, tasks[job.task].signature.encode_result(value)
        except Exception as error:
            return wire.FAILED, failure("InvalidResult", str(error)).encode()


def _raised(context: JobContext, error: BaseException) -> Ending:
    if context.cancelled:
        return wire.STOPPED, ""
    if isinstance(error, Snooze):
        try:
            return wire.SNOOZED, repr(float(seconds("Snooze", error.seconds)))
        except InvalidJob as invalid:
            error = invalid
    if isinstance(error, _Undecodable):
        return wire.FAILED, failure("InvalidJob", str(error)).encode()
    return (wire.FAILED if isinstance(error, Fail) else wire.RAISED), failure_of(error).encode()


def outcome_of(app: App, job: Claimed, kind: int, text: str) -> Outcome:
    """For every ending but STOPPED, whose outcome depends on why the job was stopped."""
    if kind == wire.COMPLETED:
        return outcomes.completed(job, text)
    if kind == wire.SNOOZED:
        return outcomes.snoozed(job, float(text))
    if kind == wire.DELEGATED:
        return outcomes.delegated(job, json.decode(text, type=list[NewJob]))
    error = json.decode(text, type=Failure)
    if kind == wire.FAILED:
        return outcomes.failed(job, error)
    return outcomes.attempt_failed(job, error, app.policy_of(job))


def _made(wrapper: Manager, context: JobContext) -> Any:
    return wrapper.make(context) if wrapper.takes_job else wrapper.make()


class _SyncEntry:
    """Enters wrappers around a def task, so that they and the task see the same variables.

    An async wrapper runs on a loop on this thread, which stands still while the task runs.
    """

    def __init__(self, stack: contextlib.ExitStack, variables: contextvars.Context) -> None:
        self._stack = stack
        self._variables = variables
        self._drive: Callable[..., Any] | None = None

    def __call__(self, manager: Any) -> None:
        variables = self._variables
        if not hasattr(manager, "__aenter__"):
            variables.run(manager.__enter__)
            self._stack.push(lambda *error: variables.run(manager.__exit__, *error))
            return
        if self._drive is None:
            import asyncio

            self._drive = self._stack.enter_context(asyncio.Runner()).run
        drive = self._drive
        drive(manager.__aenter__(), context=variables)
        self._stack.push(lambda *error: drive(manager.__aexit__(*error), context=variables))
