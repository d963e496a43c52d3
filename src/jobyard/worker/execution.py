"""Calling a task's function for one job, and saying how that ended."""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NamedTuple, NoReturn, cast

from msgspec import json

from jobyard.client.context import JobContext, running, without_loop
from jobyard.client.parts import AppParts
from jobyard.client.resources import Scope
from jobyard.model import outcomes
from jobyard.model.definition import Definition
from jobyard.model.errors import InvalidJob, Retry, Snooze, StepFailed, is_final
from jobyard.model.failures import Failure, InvalidResult, failure_of, without_own_frames
from jobyard.model.job_records import summary_of
from jobyard.model.records import ClaimedJob, NewJob, Outcome
from jobyard.model.signature import UnknownArgument
from jobyard.model.specs import Spec
from jobyard.model.states import State
from jobyard.model.steps import Suspension
from jobyard.model.times import seconds
from jobyard.worker import calls, job_logs, sources, wire
from jobyard.worker.logs import log_failure
from jobyard.worker.operations import Operations
from jobyard.worker.recycling import Recycling
from jobyard.worker.wire import Ending

# `Awaitable` alone would do, but `CoroutineType` is much quicker to test for.
_AWAITABLE = (CoroutineType, Awaitable)
_NOT_RUN = frozenset({GeneratorType, AsyncGeneratorType, CoroutineType})
_LOOP_IN_LOOP = ("asyncio.run() cannot be called from", "You cannot use AsyncToSync in the same")

_first_operation = threading.Lock()


class _Unfit(Exception):
    """The stored job does not fit this code, so a retry here would do no better."""

    def __init__(self, cause: InvalidJob | None) -> None:
        self.cause = cause
        """None if there is no such task."""


class RunnerSettings(NamedTuple):
    """What a runner is told by its supervisor."""

    owns_process: bool = False
    logs_failures: bool = True
    code_loaded_at: int | None = None
    """When its supervisor imported the app, if that was in another process."""
    recycling: Recycling | None = None


class Executor:
    """The base of whatever runs jobs. `invoke` raises what the task does; `attempt` does not."""

    interruptions: tuple[type[BaseException], ...] = ()
    """These are aimed at the program, so `attempt` lets them through."""
    runs_alone = False

    def __init__(self, app: AppParts, settings: RunnerSettings | None = None) -> None:
        self.app = app
        self.settings = settings or RunnerSettings()
        self.scope = Scope()
        sources.note_app(app.tasks)
        job_logs.capture()
        # Sentry keeps tags and breadcrumbs in one object, unless it is told where a job begins.
        self._sentry_scope = getattr(sys.modules.get("sentry_sdk"), "isolation_scope", None)

    def report_progress(self, context: JobContext, progress: str) -> None:
        """Progress goes nowhere unless a subclass sends it."""

    def report_log(self, context: JobContext, text: str) -> None:
        """Nor does what a job logs."""

    def attempt(self, context: JobContext, variables: contextvars.Context) -> Ending:
        if self._sentry_scope is None:
            return self._attempt(context, variables)
        with contextlib.ExitStack() as stack:
            _SyncEntry(stack, variables).enter(self._sentry_scope())
            return self._attempt(context, variables)

    def _attempt(self, context: JobContext, variables: contextvars.Context) -> Ending:
        try:
            value = self.invoke(context, variables)
            if isinstance(value, Spec):
                without_loop(calls.prepare(context, value, True))
            return variables.run(self._returned, context, value)
        except self.interruptions:
            raise
        except BaseException as error:
            return variables.run(self.raised, context, error)

    async def aattempt(self, context: JobContext) -> Ending:
        if self._sentry_scope is None:
            return await self._aattempt(context)
        with self._sentry_scope():
            return await self._aattempt(context)

    async def _aattempt(self, context: JobContext) -> Ending:
        try:
            value = await self.ainvoke(context)
            if isinstance(value, Spec):
                await calls.prepare(context, value, False)
            if context.leftovers and context.leftovers.exit:
                raise context.leftovers.exit
            return self._returned(context, value)
        except self.interruptions:
            raise
        except BaseException as error:
            return self.raised(context, (context.leftovers and context.leftovers.exit) or error)

    def invoke(self, context: JobContext, variables: contextvars.Context) -> Any:
        """Run a def task on this thread. The variables must be the job's own copy."""
        variables.run(running.set, context)
        if context.job.records and _has_operations(context.job) and context.task in self.app.tasks:
            without_loop(self.operations_of(context).replay.load(True))
        definition, args, kwargs = self._bind(context.job)
        if not self.app.registry.wrappers:
            value = variables.run(definition.call, *args, **kwargs)
            if value is None or not isinstance(value, _AWAITABLE):
                return value
        with contextlib.ExitStack() as stack:
            entry = _SyncEntry(stack, variables)
            if self.app.registry.wrappers:
                for wrapper in self.app.registry.wrappers:
                    entry.enter(variables.run(wrapper.make, context))
                value = variables.run(definition.call, *args, **kwargs)
            # A decorator may hide that its function is async.
            context.result = entry.wait_for(value) if isinstance(value, _AWAITABLE) else value
        return context.result

    async def ainvoke(self, context: JobContext) -> Any:
        """Run an async task, in an asyncio task of its own."""
        running.set(context)
        if context.job.records and _has_operations(context.job):
            await self.operations_of(context).replay.load(False)
        definition, args, kwargs = self._bind(context.job)
        if self.app.registry.resources and self.scope.lacks_async(self.app.registry.resources):
            await self.scope.open_async(self.app.registry.resources)
        if not self.app.registry.wrappers:
            value = definition.call(*args, **kwargs)
            return await value if isinstance(value, _AWAITABLE) else value
        async with contextlib.AsyncExitStack() as stack:
            for wrapper in self.app.registry.wrappers:
                manager = wrapper.make(context)
                if hasattr(manager, "__aenter__"):
                    await stack.enter_async_context(manager)
                else:
                    stack.enter_context(manager)
            value = definition.call(*args, **kwargs)
            context.result = await value if isinstance(value, _AWAITABLE) else value
        return context.result

    def _bind(self, job: ClaimedJob) -> tuple[Definition, tuple[Any, ...], dict[str, Any]]:
        if (definition := self.app.tasks.get(job.task)) is None:
            raise _Unfit(None)
        try:
            return definition, *definition.decode_call(job.args)
        except InvalidJob as error:
            raise _Unfit(error) from None

    def _returned(self, context: JobContext, value: Any) -> Ending:
        if context.is_forked:
            _end_forked_child(SystemExit())
        if context.is_stopped:
            return wire.STOPPED, ""
        if context.operations and (ending := self.operations_of(context).replay.final_ending()):
            return ending
        tasks, job = self.app.tasks, context.job
        try:
            if isinstance(value, Spec) and tasks[job.task].is_stored:
                return wire.DELEGATED, json.encode(calls.plan_child(context, value)).decode()
            if type(value) in _NOT_RUN:
                _refuse_unless_read(tasks[job.task], value)
            return wire.COMPLETED, tasks[job.task].encode_result(value)
        except Exception as error:
            invalid = InvalidResult(str(error))
            invalid.__cause__ = error.__cause__ if isinstance(error, InvalidJob) else error
            return self.fail(context, invalid)

    def raised(self, context: JobContext, error: BaseException) -> Ending:
        """How a run ends whose task has raised, unless an operation has settled that already."""
        has_replay = context.operations and not (context.is_forked or context.is_stopped)
        replay = self.operations_of(context).replay if has_replay else None
        if replay and replay.ending:
            return replay.ending
        ending, error = self._classify(context, error)
        if isinstance(error, StepFailed):
            error.add_note(f"retry(from_step={error.step!r}) runs it again.")
        ending = ending or self._failed(context.job, error, for_good=self._is_final(context, error))
        if replay:
            replay.set_ending(ending)
        return ending

    def _classify(
        self, context: JobContext, error: BaseException
    ) -> tuple[Ending | None, BaseException]:
        """The ending that an error brings about, or None and the error that fails the attempt."""
        if context.is_forked:
            _end_forked_child(error)
        if context.is_stopped:
            return (wire.STOPPED, ""), error
        if isinstance(error, BaseExceptionGroup):
            error = _decisive_error(error)
        if isinstance(error, outcomes.Decided):
            return (wire.DECIDED, json.encode(error.args).decode()), error
        if isinstance(error, Snooze):
            try:
                snooze = (seconds("Snooze", error.seconds), bool(error.group))
                return (wire.SNOOZED, json.encode(snooze).decode()), error
            except InvalidJob as invalid:
                error = invalid
        if reason := self._reason_to_defer(context.job, error):
            return (wire.DEFERRED, json.encode(reason).decode()), error
        if isinstance(error, _Unfit) and error.cause:
            return self.fail(context, error.cause), error
        return None, error

    def _is_final(self, context: JobContext, error: BaseException) -> bool:
        return not self.app.tasks[context.task].is_worth_a_retry(error)

    def fail(self, context: JobContext, error: BaseException) -> Ending:
        return self._failed(context.job, error, for_good=True)

    # Steps

    def operations_of(self, context: JobContext) -> Operations:
        if context.operations is None:
            with _first_operation:
                context.operations = context.operations or Operations(self, context)
        return cast("Operations", context.operations)

    def ask(self, context: JobContext, request: wire.Request) -> wire.Answer:
        raise NotImplementedError

    async def aask(self, context: JobContext, request: wire.Request) -> wire.Answer:
        """It lets other tasks run, so that one that starts an operation meanwhile is refused."""
        import asyncio

        answer = self.ask(context, request)
        await asyncio.sleep(0)
        return answer

    def claimed_at(self, context: JobContext) -> float:
        """When the job was claimed, by `monotonic`. Without a supervisor no lease can lapse."""
        return math.inf

    def step_raised(self, context: JobContext, name: str, error: BaseException) -> Ending | Failure:
        job = context.job
        ending, error = self._classify(context, error)
        if ending:
            return ending
        has_attempts = context.attempt < context.max_attempts
        if has_attempts and not self._is_final(context, error):
            error.add_note(f"It was raised in step {name!r}.")
            return self._failed(job, error, for_good=False)
        failure = failure_of(without_own_frames(error))
        if self.settings.logs_failures:
            log_failure(job, error, failure.message, None, step=name)
        return failure

    def report_ending(self, context: JobContext, ending: Ending, *, must_stop: bool) -> None:
        """Nobody is told unless a subclass does it."""

    def after_record(self, context: JobContext) -> Ending | None:
        return None

    def _reason_to_defer(self, job: ClaimedJob, error: BaseException) -> tuple[str, str] | None:
        """Why to leave the job for a worker with other code, if this code is at fault."""
        if isinstance(error, _Unfit) and error.cause is None:
            return outcomes.UNKNOWN_TASK, outcomes.unknown_reason(job.task)
        if isinstance(error, _Unfit) and isinstance(error.cause, UnknownArgument):
            argument = f"the argument {error.cause.name!r:.255} of {job.task}"
            if reason := error.cause.reason:
                return "InvalidJob", f"cannot read {argument}: {reason:.255}"
            return "InvalidJob", f"does not know {argument}"
        since = self.settings.code_loaded_at
        is_unfit = isinstance(error, _Unfit)
        may_rerun = is_unfit or self.app.tasks[job.task].rerun
        if (
            since
            and may_rerun
            and (changed := sources.blamed_file(error, since, is_unfit=is_unfit))
        ):
            return outcomes.CODE_CHANGED, f"needs a restart, since {changed} has changed under it"
        return None

    def _failed(self, job: ClaimedJob, error: BaseException, *, for_good: bool) -> Ending:
        if type(error) is RuntimeError and str(error).startswith(_LOOP_IN_LOOP):
            error.add_note("If a decorator runs this async task's loop, declare it threaded=True.")
        failure = failure_of(without_own_frames(error))
        if self.settings.logs_failures:
            attempts = self.app.registry.policy_of(job).max_attempts
            is_last = for_good or job.attempts + 1 >= attempts
            log_failure(job, error, failure.message, None if is_last else attempts)
        if isinstance(error, Retry):
            return wire.RETRIED, json.encode((failure, error.after, error.group)).decode()
        return (wire.FAILED if for_good else wire.RAISED), failure.encode()


def outcome_of(app: AppParts, job: ClaimedJob, kind: int, text: str, now: int) -> Outcome:
    """The outcome of any ending but STOPPED, whose outcome depends on why the job was stopped."""
    if kind == wire.COMPLETED:
        return outcomes.completed(job, text)
    if kind == wire.SNOOZED:
        return outcomes.snoozed(job, *json.decode(text, type=tuple[float, bool]))
    if kind == wire.DELEGATED:
        return outcomes.delegated(job, json.decode(text, type=list[NewJob]))
    if kind == wire.SUSPENDED:
        return outcomes.suspended(job, json.decode(text, type=Suspension))
    if kind == wire.HANDED_BACK:
        return outcomes.handed_back(job)
    if kind == wire.DEFERRED:
        return outcomes.deferred(job, now, *json.decode(text, type=tuple[str, str]))
    if kind == wire.RETRIED:
        error, after, holds = json.decode(text, type=tuple[Failure, float | None, bool])
        return outcomes.retried(job, error, app.registry.policy_of(job), after, holds)
    if kind == wire.DECIDED:
        return outcomes.decided(job, *json.decode(text, type=tuple[State, Failure | None, float]))
    error = json.decode(text, type=Failure)
    if kind == wire.FAILED:
        return outcomes.failed(job, error)
    return outcomes.attempt_failed(job, error, app.registry.policy_of(job))


def job_variables() -> Callable[[], contextvars.Context]:
    """Makes each job's own copy of the context variables, as they stand now."""
    base = contextvars.copy_context()
    base.run(running.set, None)
    decimal = sys.modules.get("decimal")
    if not (decimal and any(isinstance(value, decimal.Context) for value in base.values())):
        return base.copy

    def copy() -> contextvars.Context:
        """The decimal context is one object, which jobs would change in place."""
        variables = base.copy()
        variables.run(lambda: decimal.setcontext(decimal.getcontext().copy()))
        return variables

    return copy


def _has_operations(job: ClaimedJob) -> bool:
    summary = summary_of(job.records)
    return bool(summary.count or summary.size)


def _decisive_error(group: BaseExceptionGroup[Any]) -> BaseException:
    """What steers the job in an exception group: one `Fail`, or else all `Snooze` or `Retry`."""
    errors: list[BaseException] = [group]
    for error in errors:
        errors += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    leaves = [error for error in errors if not isinstance(error, BaseExceptionGroup)]
    if all(isinstance(error, Snooze | Retry) for error in leaves):
        return max(leaves, key=lambda one: isinstance(one, Retry) and 1 + (one.after or 0))
    return next((error for error in leaves if is_final(error)), group)


def _end_forked_child(error: BaseException) -> NoReturn:
    """A child that a job forked has come back from the task, and must not go on as a runner."""
    code = (
        error.code if isinstance(error, SystemExit) else "".join(traceback.format_exception(error))
    )
    if not isinstance(code, int | None):
        print(code, file=sys.stderr)
    os._exit(code if isinstance(code, int) else int(code is not None))


def _refuse_unless_read(task: Definition, value: Any) -> None:
    """Raise if the task returned something whose code has not run and never will."""
    is_read = task.keep_result and task.signature.result_type is not Any
    if not (is_read and isinstance(value, GeneratorType)):
        is_coroutine = isinstance(value, CoroutineType)
        fix = "await it" if is_coroutine else "return a list"
        if is_coroutine:
            value.close()
        raise InvalidJob(f"{task.name} returned a {type(value).__name__} that never ran; {fix}")


class _SyncEntry:
    """Enters wrappers around a def task, so that they and the task see the same variables.

    What is async runs on a loop on this thread, which stands still while the task runs.
    """

    def __init__(self, stack: contextlib.ExitStack, variables: contextvars.Context) -> None:
        self._stack = stack
        self._variables = variables
        self._run: Callable[..., Any] | None = None

    def enter(self, manager: Any) -> None:
        variables = self._variables
        if hasattr(manager, "__aenter__"):
            self.wait_for(manager.__aenter__())
            self._stack.push(lambda *error: self.wait_for(manager.__aexit__(*error)))
        else:
            variables.run(manager.__enter__)
            self._stack.push(lambda *error: variables.run(manager.__exit__, *error))

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        async def wait() -> Any:
            return await awaitable

        if self._run is None:
            import asyncio

            # With a factory, it leaves the thread's own loop alone.
            runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
            self._run = self._stack.enter_context(runner).run
        return self._run(wait(), context=self._variables)
