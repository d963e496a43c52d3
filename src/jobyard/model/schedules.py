"""Schedules, declared in code or added at run time, and how their stored records change."""

import hashlib
from typing import Any

from msgspec import Struct, json, structs

from jobyard.model import names
from jobyard.model.errors import InvalidJob
from jobyard.model.info import ScheduleInfo
from jobyard.model.records import ScheduleRecord
from jobyard.model.specs import Spec
from jobyard.model.states import State
from jobyard.model.tasks import Tasks
from jobyard.model.times import Duration, optional_datetime, to_datetime
from jobyard.model.timing import Timing, checked_timing
from jobyard.model.values.ordering import stable_text

_DIGEST_LENGTH = 20


class _Stored(Struct):
    """A schedule's definition. Any change to it starts a declared schedule afresh."""

    task: str
    cron: str | None
    every: float | None
    tz: str
    catch_up: int
    arguments_digest: str


def schedule_info(record: ScheduleRecord, last_state: State | None) -> ScheduleInfo:
    stored = json.decode(record.definition, type=_Stored)
    return ScheduleInfo(
        name=record.name,
        task=stored.task,
        cron=stored.cron,
        every=stored.every,
        tz=stored.tz,
        catch_up=stored.catch_up,
        last_at=optional_datetime(record.last_at),
        next_at=to_datetime(record.next_at),
        added=record.is_added,
        paused=record.paused,
        last_job=record.last_job,
        last_state=last_state,
        skipped=record.skipped,
    )


timing_of = json.Decoder(Timing).decode
"""From a definition."""


def restarted(record: ScheduleRecord, now: int) -> ScheduleRecord:
    return structs.replace(record, next_at=next(timing_of(record.definition).ticks_after(now)))


def advanced(record: ScheduleRecord, now: int, present_since: int) -> tuple[ScheduleRecord, int]:
    """The record after its due ticks, and how many jobs those give."""
    due = timing_of(record.definition).due(record.next_at, now, present_since)
    last_at, skipped = due.last_at if due.jobs else record.last_at, record.skipped + due.skipped
    return structs.replace(record, last_at=last_at, next_at=due.next_at, skipped=skipped), due.jobs


def lies_ahead(record: ScheduleRecord, now: int) -> bool:
    """Whether the record is from a clock that has since stepped back, and must start again.

    One cron tick that comes round twice is passed over, as when daylight saving ends.
    """
    timing = timing_of(record.definition)
    ticks = timing.ticks_after(now)
    if timing.cron and (record.last_at or 0) > now:
        next(ticks)
    return next(ticks) < record.next_at


class Schedule:
    def __init__(
        self,
        name: str,
        spec: Spec[Any],
        cron: str | None,
        every: Duration | None,
        tz: str,
        catch_up: int,
        tasks: Tasks,
    ) -> None:
        self.name = names.key("a schedule's name", name)
        if not isinstance(spec, Spec):
            raise InvalidJob(f"schedule {name!r} needs a spec, such as task.spec()")
        if "id" in spec.options.given:
            raise InvalidJob(f"schedule {name!r}: its spec takes no id, as each tick is a new job")
        self.spec, self.timing = spec, checked_timing(name, cron, every, tz, catch_up)
        digest = _digest(_described(spec, tasks, with_options=False))
        self._stored = _Stored(spec.task, **structs.asdict(self.timing), arguments_digest=digest)
        self.definition = json.encode(self._stored).decode()
        self.identity = _digest([self.definition, _described(spec, tasks, with_options=True)])
        """Unlike the definition, it changes with the spec's options too."""

    def goes_on_from(self, record: ScheduleRecord) -> bool:
        """Whether the record is of this definition, so that its next tick still stands."""
        if record.definition == self.definition:
            return True
        stored = json.decode(record.definition, type=_Stored)
        # The shorter digests of release 0.1 cannot be compared, and an upgrade is no change.
        is_older = len(stored.arguments_digest) < _DIGEST_LENGTH
        digest = self._stored.arguments_digest
        return is_older and structs.replace(stored, arguments_digest=digest) == self._stored

    def first(self, now: int, earlier: ScheduleRecord | None) -> ScheduleRecord:
        """Its record as it starts. The past and the pause of an earlier definition are kept."""
        record = earlier or ScheduleRecord(self.name, "", None, now)
        return restarted(structs.replace(record, definition=self.definition), now)

    def added(self, text: str, now: int, earlier: ScheduleRecord | None) -> ScheduleRecord:
        """Its record with this stored spec. If only that is new, the next tick still stands."""
        record = earlier
        if record is None or timing_of(record.definition) != self.timing:
            record = self.first(now, earlier)
        # The digest makes a tick that was planned from the earlier spec fail to commit.
        definition = json.encode(structs.replace(self._stored, arguments_digest=_digest(text)))
        return structs.replace(record, definition=definition.decode(), spec_size=len(text))


def _described(spec: Spec[Any], tasks: Tasks, *, with_options: bool) -> object:
    """The spec as text that is equal in every process, so that a restart is no change."""
    options = {
        name: _described(one, tasks, with_options=True) if isinstance(one, Spec) else one
        for name, one in (spec.options.given.items() if with_options else ())
    }
    if with_options and spec.flow:
        options["max_failures"] = spec.flow.max_failures
    members = spec.flow.members if spec.flow else []
    arguments: Any = spec.params
    # The arguments are decoded, since JSON does not tell a set from a list.
    if spec.payload and not spec.flow:
        known = tasks.get(spec.task)
        arguments = known.signature.decode_call(spec.payload) if known else spec.payload
    inner = [_described(member, tasks, with_options=with_options) for member in members]
    return spec.task, arguments, options, inner


def _digest(value: object) -> str:
    return hashlib.sha256(stable_text(value).encode()).hexdigest()[:_DIGEST_LENGTH]
