"""`step`, `sleep`, `receive` and `call`: each gives its recorded outcome, or brings one about."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime, timedelta
from functools import partial
from inspect import iscoroutine
from operator import attrgetter
from time import perf_counter_ns
from types import CoroutineType
from typing import Any, NoReturn

from msgspec import Raw, json

from jobyard.client import results
from jobyard.client.context import JobContext
from jobyard.client.job import Job
from jobyard.model import names
from jobyard.model.errors import InvalidJob, JobyardError, ReceiveTimeout, StepFailed
from jobyard.model.failures import Diverged, InvalidResult
from jobyard.model.job_records import Operation
from jobyard.model.records import NewJob
from jobyard.model.signature import step_converter
from jobyard.model.specs import Spec
from jobyard.model.steps import Entry, Recorded, StepKind, Suspension, call_ending, no_signal
from jobyard.model.times import Duration, aware, micros, seconds, to_instant
from jobyard.model.values import codec
from jobyard.model.values.converters import Converter, Custom, TypeCodec, Unknown
from jobyard.model.values.ordering import with_ordered_sets
from jobyard.model.values.text import plain_json
from jobyard.worker import calls, wire
from jobyard.worker.replay import Replay, StepRunner

_AWAITABLE = (CoroutineType, Awaitable)
_NOTHING = contextlib.nullcontext()
_UUID_NAMESPACE = "6f1c0c5e-6b0a-4f0e-9d53-6a6f62796172"
_RESULT_FIX = (
    "For a lambda or another's function, give step a def of your own that annotates its result, "
    "or returns None"
)


class Operations:
    """Those of one run. With `blocks`, a coroutine here never suspends."""

    def __init__(self, runner: StepRunner, context: JobContext) -> None:
        self._context, self._app = context, context.runner.app
        self.replay = Replay(runner, context)
        self._is_in_step = False

    @property
    def version(self) -> int:
        return self.replay.version

    @property
    def step_key(self) -> str:
        from uuid import UUID, uuid5

        if not self._is_in_step:
            raise JobyardError("step_key names the running step; read it in the step's function")
        place = (self._app.settings.namespace, self._context.id, self.replay.name)
        return str(uuid5(UUID(_UUID_NAMESPACE), "\0".join(place)))

    def expect(self, name: str) -> None:
        self.replay.unawaited[str(name)] = None

    # Steps

    async def step(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, blocks: bool
    ) -> Any:
        replay = self.replay
        if replay.is_over and not blocks:
            await _give_way()
        entry = replay.begin(name, StepKind.STEP)
        try:
            converter = self._converter_of(function, args)
            if entry is None:
                await replay.before_side_effect(blocks)
                recorded = await self._run(converter, partial(function, *args, **kwargs), blocks)
                await replay.record(replay.new_operation(recorded), blocks)
            else:
                recorded = entry.recorded
            if recorded.error:
                raise StepFailed(name, recorded.error)
            stored = bytes(recorded.value).decode()
            try:
                value = codec.load(converter, stored, "its recorded result no longer fits")
            except InvalidJob as error:
                replay.fail(Diverged(f"step {name!r}: {error}"))
            return with_ordered_sets(value) if "[" in stored else value
        finally:
            replay.finish()

    def _converter_of(self, function: Any, args: Any) -> Converter:
        """It refuses, before any side effect, a function whose result could not be recorded."""
        if not callable(function):
            if iscoroutine(function):
                function.close()
            self.replay.fail(
                InvalidJob(
                    f"step {self.replay.name!r} takes a function and its arguments, as in "
                    f"step(name, charge, order), and not a {type(function).__name__}"
                )
            )
        if args and function is getattr(sys.modules.get("asyncio"), "to_thread", None):
            function = args[0]
        converter = step_converter(function, self._app.tasks.codecs)
        if isinstance(converter, Unknown) and converter.annotation is Job:
            return Custom(
                Job, TypeCodec(Job, attrgetter("id"), partial(Job, self._app, created=None))
            )
        return self._storable(converter)

    def _storable(self, converter: Converter) -> Converter:
        if isinstance(converter, Unknown):
            self.replay.fail(converter.refusal().error(f"the value of {self.replay.name!r}"))
        return converter

    async def _run(self, converter: Converter, call: Callable[[], Any], blocks: bool) -> Recorded:
        """Run a step's function, and return what to record."""
        replay, wrapper, began = self.replay, self._app.registry.step_wrapper, perf_counter_ns()
        name, self._is_in_step = replay.name, True
        try:
            with wrapper(self._context, name) if wrapper else _NOTHING:
                value = call()
                if not blocks and isinstance(value, _AWAITABLE):
                    value = await value
        except BaseException as error:
            return Recorded(error=replay.failure_to_record(error), took=_since(began))
        finally:
            self._is_in_step = False
        if self._context.is_forked:
            sys.exit()
        if replay.ending:
            replay.raise_if_over()
        if iscoroutine(value):
            value.close()
            replay.fail(
                InvalidJob(f"step {name!r} gave a coroutine that never ran; use await astep")
            )
        try:
            stored = codec.dump(converter, value, f"the result of step {name!r}")
        except InvalidJob as error:
            replay.fail(InvalidResult(f"{error}. {_RESULT_FIX}"))
        return Recorded(value=Raw(stored), took=_since(began))

    # Waits

    @contextlib.asynccontextmanager
    async def _waiting(
        self, name: str, kind: StepKind, blocks: bool
    ) -> AsyncIterator[Entry | None]:
        replay = self.replay
        if replay.is_over and not blocks:
            await _give_way()
        entry = replay.begin(name, kind)
        try:
            if kind is not StepKind.SLEEP and not self._app.tasks[self._context.task].is_stored:
                replay.fail(InvalidJob(f"{kind} needs a stored job, and an item of map is none"))
            if not (blocks or (entry and entry.ending is not None)):
                await _give_way()  # An operation that was started beside this one is now refused.
                replay.raise_if_over()
            yield entry
        except BaseException as error:
            if not isinstance(error, StepFailed | ReceiveTimeout):
                replay.break_off(error)
            raise
        finally:
            replay.finish()

    def _wait(self, entry: Entry | None, recorded: Recorded, what: str, end: object) -> Operation:
        """`end` may be worked out from the time, so it is looked at only for a new wait."""
        if entry:
            return self.replay.open_operation(entry)
        with self.replay.checking():
            if isinstance(end, datetime):
                recorded.until = to_instant(aware(what, end))
            elif end is not None or recorded.kind is StepKind.SLEEP:
                recorded.delay = micros(seconds(what, end))
        return self.replay.new_operation(recorded)

    def _suspend(
        self, operation: Operation, note: str, children: list[NewJob] | None = None
    ) -> NoReturn:
        how = Suspension(operation, note, children)
        self.replay.end((wire.SUSPENDED, json.encode(how).decode()))

    async def sleep(self, name: str, until: Duration | datetime, blocks: bool) -> None:
        async with self._waiting(name, StepKind.SLEEP, blocks) as entry:
            if not (entry and entry.ending is not None):
                operation = self._wait(entry, Recorded(StepKind.SLEEP), "a sleep", until)
                self._suspend(operation, f"it sleeps in {name!r}")

    async def receive(
        self,
        name: str,
        type: Any,
        timeout: Duration | datetime | None,
        topic: str | None,
        blocks: bool,
    ) -> Any:
        replay = self.replay
        async with self._waiting(name, StepKind.RECEIVE, blocks) as entry:
            with replay.checking():
                topic = name if topic is None else names.key("a topic", topic)
                if isinstance(type, str | int | float | timedelta | datetime):
                    raise InvalidJob(
                        f"receive takes a type, not {type!r:.99}; name timeout= or topic="
                    )
            converter = self._storable(self._app.tasks.codecs.converter(type))
            if entry and entry.recorded.topic != topic:
                replay.fail(replay.divergence(f"receives {name!r} on the topic {topic!r}"))
            if (sent := entry.ending if entry else None) is None:
                recorded = Recorded(StepKind.RECEIVE, topic=topic)
                operation = self._wait(entry, recorded, "timeout", timeout)
                if (sent := await replay.record(operation, blocks)) is None:
                    self._suspend(operation, f"it waits for a signal on {topic!r}")
            if not sent:
                raise ReceiveTimeout(no_signal(topic))
            try:
                value = codec.load(converter, sent, f"the signal on {topic!r}")
            except InvalidJob as error:
                replay.fail(InvalidJob(f"{error}. retry(from_step={name!r}) waits for another"))
            if replay.is_last and (whole := _with_defaults(converter, value, sent)):
                await replay.record_ending(whole, blocks)
            return with_ordered_sets(value)

    async def call(self, name: str, spec: Spec[Any], blocks: bool) -> Any:
        context, replay = self._context, self.replay
        async with self._waiting(name, StepKind.CALL, blocks) as entry:
            if entry is None:
                with replay.checking():
                    children = await calls.plan_call(context, spec, blocks)
                child = children[0]
                operation = replay.new_operation(Recorded(StepKind.CALL, child=child.id))
                note = f"it waits in {name!r} for job {child.id} ({child.template.task})"
                self._suspend(operation, note, children)
            if (ending := entry.ending) is None:
                ending = await calls.read_ending(context, entry.recorded.child or "", blocks)
                await replay.record_ending(ending, blocks)
            result, failure = call_ending(ending)
            if failure:
                raise StepFailed(name, failure)
            try:
                return with_ordered_sets(results.decode_result(self._app.tasks, result))
            except InvalidJob as error:
                replay.fail(Diverged(f"the recorded result of {name!r} no longer fits: {error}"))


def _with_defaults(converter: Converter, value: Any, sent: str) -> str | None:
    """The signal as it was read, if its type has filled in fields. A replay would get new ones."""
    with contextlib.suppress(InvalidJob):
        whole = codec.dump(converter, value, "") if "{" in sent else sent
        if whole != sent and json.decode(plain_json(whole)) != json.decode(plain_json(sent)):
            return whole
    return None


def _since(began: int) -> int:
    return (perf_counter_ns() - began) // 1000


async def _give_way() -> None:
    import asyncio

    await asyncio.sleep(0)
