"""One run's place among its job's records, and what every operation goes through.

An operation that cannot return settles how the run ends, and raises. From then on every operation
raises, and the run ends that way whatever the task does.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from time import monotonic
from typing import NoReturn, Protocol

from msgspec import json

from jobyard.client.context import JobContext
from jobyard.model import names, outcomes
from jobyard.model.errors import InvalidJob, JobyardError
from jobyard.model.failures import Diverged, Failure, Interrupted, with_callers
from jobyard.model.job_records import MAX_OPERATIONS, MAX_RECORD_BYTES, Operation, size_of
from jobyard.model.steps import Entry, Recorded, StepKind, entries_of
from jobyard.worker import wire
from jobyard.worker.stopping import JobStopped, Suspended
from jobyard.worker.wire import Ending

_MOST_SWALLOWED = 1000
_CONFIRM_AFTER = 1.0
"""Seconds for which a lease that the store has confirmed is taken to hold."""

_SPLIT = "Do more in each step, or call other tasks for parts of the work"


class StepRunner(Protocol):
    """What a replay needs of whatever runs its job."""

    interruptions: tuple[type[BaseException], ...]

    def ask(self, context: JobContext, request: wire.Request) -> wire.Answer:
        """Raises `JobStopped` if the job is stopped meanwhile."""

    async def aask(self, context: JobContext, request: wire.Request) -> wire.Answer: ...

    def claimed_at(self, context: JobContext) -> float: ...

    def step_raised(self, context: JobContext, name: str, error: BaseException) -> Ending | Failure:
        """How the run ends, or else the failure to record."""

    def raised(self, context: JobContext, error: BaseException) -> Ending:
        """Have the run end as if its task had raised this."""

    def fail(self, context: JobContext, error: BaseException) -> Ending: ...

    def report_ending(self, context: JobContext, ending: Ending, *, must_stop: bool) -> None:
        """The run ends this way even if it has to be stopped, and with `must_stop` it has to be."""

    def after_record(self, context: JobContext) -> Ending | None:
        """How the run ends now that it has made a record, if it does."""


class Replay:
    """With `blocks`, a coroutine here never suspends."""

    def __init__(self, runner: StepRunner, context: JobContext) -> None:
        self._runner, self._context = runner, context
        self.version = context.runner.app.tasks[context.job.task].version
        self.ending: Ending | None = None
        self.name = ""
        """That of the operation under way, or else of the last."""
        self.number = 0
        self.unawaited: dict[str, None] = {}
        """The names of async operations that were made, and have not begun."""
        self._entries: list[Entry] = []
        self._size = self._swallowed = 0
        self._names: set[str] = set()
        self._busy = threading.Lock()
        self._confirmed_at = runner.claimed_at(context)
        self._must_leave = False

    async def load(self, blocks: bool) -> None:
        """Read the job's records, before its task is called."""
        records = (await self._ask(wire.Ask.RECORDS, blocks)).records
        self._entries = entries_of(records)
        self._size = sum([size_of(one.value) for one in records])
        ours = self.version
        self.version = self._entries[0].recorded.version if self._entries else ours
        if self.version > ours:
            reason = f"has version {ours} of {self._context.task}, and not {self.version}"
            self.end((wire.DEFERRED, json.encode((outcomes.OLD_VERSION, reason)).decode()))

    def final_ending(self) -> Ending | None:
        """How the run ends although its task has returned."""
        if self._busy.locked():
            self._set_failure(InvalidJob(f"the task returned while {self.name!r} was under way"))
        elif self.unawaited:
            self._set_failure(InvalidJob(f"{next(iter(self.unawaited))!r:.300} was never awaited"))
        elif self.number < len(self._entries):
            self._set_failure(self.divergence("returned"))
        return self.ending

    # One operation

    def begin(self, name: str, kind: StepKind) -> Entry | None:
        """Returns the operation's record, if it has one. `finish` must follow."""
        context = self._context
        if context.has_ended or context.is_forked:
            where = "has ended" if context.has_ended else "runs in another process"
            raise JobyardError(f"{kind} {name!r:.300} cannot be recorded, since its job {where}")
        self.raise_if_over()
        if not self._busy.acquire(blocking=False):
            self.fail(
                InvalidJob(
                    f"{kind} {name!r:.300} began while {self.name!r} was under way. Operations go "
                    "one at a time: use call(name, parallel(...)), or gather inside one step"
                )
            )
        try:
            self._take_name(names.key(f"the name of a {kind}", name))
        except InvalidJob as error:
            self.fail(error)
        if self.number >= len(self._entries):
            return None
        entry = self._entries[self.number]
        if entry.name != name or entry.recorded.kind is not kind:
            self.fail(self.divergence(f"has reached {kind} {name!r}"))
        return entry

    def _take_name(self, name: str) -> None:
        if name in self._names:
            raise InvalidJob(f'the name {name!r} is used twice; in a loop, write f"{{name}}-{{n}}"')
        if self.number >= MAX_OPERATIONS:
            raise InvalidJob(f"a job makes at most {MAX_OPERATIONS:,} records. {_SPLIT}")
        self.name = name
        self._names.add(name)
        self.unawaited.pop(name, None)

    def finish(self) -> None:
        self.number += 1
        self._busy.release()

    @property
    def is_last(self) -> bool:
        """Whether no record follows that of the operation under way."""
        return self.number + 1 >= len(self._entries)

    def divergence(self, what: str) -> Diverged:
        entry = self._entries[self.number]
        topic = f" on the topic {entry.recorded.topic!r}" if entry.recorded.topic else ""
        return Diverged(
            f"the task {what}, but the job's record {self.number + 1} is {entry.recorded.kind} "
            f"{entry.name!r}{topic}. Its code has changed, or its course depends on something that "
            f"is not in a step. Fix that and retry the job, or use from_step={entry.name!r}"
        )

    # Recording

    def new_operation(self, recorded: Recorded) -> Operation:
        recorded.version = 0 if self.number else self.version
        text = json.encode(recorded).decode()
        self._add_size(text)
        waits = recorded.kind is not StepKind.STEP
        return Operation(
            self.number, self.name, text, waits, recorded.topic, recorded.delay, recorded.until
        )

    def open_operation(self, entry: Entry) -> Operation:
        """A wait that is recorded keeps its deadline."""
        return Operation(
            self.number, self.name, "", True, entry.recorded.topic, None, entry.deadline
        )

    async def record(self, operation: Operation, blocks: bool) -> str | None:
        """Returns the ending of a receive. If that must wait, nothing is recorded."""
        ending = (await self._ask(operation, blocks)).ending
        if operation.is_recorded_by(ending):
            self._context.job.attempts = 0
            if ending:
                self._add_size(ending)
            if forced := self._runner.after_record(self._context):
                self.end(forced)
        return ending

    async def record_ending(self, ending: str, blocks: bool) -> None:
        self._add_size(ending)
        await self.record(Operation(self.number, self.name, "", True, ending=ending), blocks)

    async def before_side_effect(self, blocks: bool) -> None:
        """After a freeze the job may be another worker's, which has recorded the next step."""
        lease = self._context.runner.app.settings.lease
        longest = min(_CONFIRM_AFTER, lease / 2)
        while (now := monotonic()) > self._confirmed_at + longest:
            self._confirmed_at, longest = now, lease
            await self._ask(wire.Ask.LEASE, blocks)
        if self._must_leave:
            self.end((wire.HANDED_BACK, ""))

    def _add_size(self, text: str) -> None:
        self._size += size_of(text)
        if self._size > MAX_RECORD_BYTES:
            message = f"{self.name!r} takes the job's records past their limit of 16 MiB"
            self.fail(InvalidJob(f"{message}. Keep large values elsewhere, and return a key"))

    async def _ask(self, request: wire.Request, blocks: bool) -> wire.Answer:
        runner, context = self._runner, self._context
        try:
            answer = runner.ask(context, request) if blocks else await runner.aask(context, request)
        except BaseException as error:
            self.break_off(error)
            raise
        if answer.refusal:
            what = "to read its records" if request is wire.Ask.RECORDS else repr(self.name)
            self.fail(InvalidJob(f"the store refused {what}: {answer.refusal}"))
        self.raise_if_over()
        self._must_leave = answer.must_leave
        return answer

    # Ending the run

    @property
    def is_over(self) -> bool:
        return self.ending is not None or self._context.is_stopped

    def raise_if_over(self) -> None:
        if self._context.is_stopped:
            raise JobStopped
        if self.ending:
            self._swallowed += 1
            if self._swallowed == _MOST_SWALLOWED:  # A loop around a bare `except` never ends.
                self._runner.report_ending(self._context, self.ending, must_stop=True)
            raise Suspended

    def failure_to_record(self, error: BaseException) -> Failure:
        """For what a step has raised. If it is not to be recorded, the run ends."""
        if self.ending is None and isinstance(error, Exception | SystemExit | BaseExceptionGroup):
            outcome = self._runner.step_raised(self._context, self.name, error)
            if isinstance(outcome, Failure):
                return outcome
            self.end(outcome, error)
        self.break_off(error)
        if isinstance(error, Exception):
            self.raise_if_over()
        raise error

    def break_off(self, error: BaseException) -> None:
        """An operation was interrupted, as by `asyncio.timeout`. No replay could do the same."""
        if self.is_over or self._context.has_ended or isinstance(error, self._runner.interruptions):
            return
        if not isinstance(error, Exception):
            fix = "A time limit belongs inside the step's function"
            cause, error = error, Interrupted(f"{self.name!r} got a {type(error).__name__}. {fix}")
            error.__cause__ = cause
        self._runner.raised(self._context, error)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """A bad value fails the job at once, since a retry would meet it again."""
        try:
            yield
        except InvalidJob as error:
            self.fail(error)

    def fail(self, error: Exception) -> NoReturn:
        self._set_failure(error)
        raise Suspended(fails_job=True) from error

    def _set_failure(self, error: Exception) -> None:
        if self.ending is None:
            self.set_ending(self._runner.fail(self._context, with_callers(error)))

    def end(self, ending: Ending, cause: BaseException | None = None) -> NoReturn:
        self.set_ending(ending)
        raise Suspended from cause

    def set_ending(self, ending: Ending) -> None:
        if self.ending is None:
            self.ending = ending
            self._runner.report_ending(self._context, ending, must_stop=False)
