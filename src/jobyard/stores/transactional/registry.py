"""The parts of the contract that live in entries: queue settings, schedules, counters, workers."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec import json

from jobyard.model.limits import LimitValues
from jobyard.model.records import NewJob, ScheduleRecord, WorkerRecord
from jobyard.model.times import DAY
from jobyard.stores import contract
from jobyard.stores.transactional.claiming import QUEUE, QueueSettings
from jobyard.stores.transactional.flows import Cascade
from jobyard.stores.transactional.tables import Tables

T = TypeVar("T")

_SCHEDULE, _COUNTER, _WORKER = "schedule", "counter", "worker"


class Registry(contract.Store):
    @abstractmethod
    def _read(self, work: Callable[[Tables], T]) -> T:
        """Run reads, taking no locks."""

    @abstractmethod
    def _write(self, work: Callable[[Tables], T], *, repeatable: bool = True) -> T:
        """Run one transaction, again after a `Collision` or a deadlock.

        Unless `repeatable`, it is not run again when it is unknown whether it was committed.
        """

    def _exclusively(self, work: Callable[[Cascade], T]) -> T:
        def transaction(tables: Tables) -> T:
            tables.lock()
            cascade = Cascade(tables, self.retention)
            answer = work(cascade)
            cascade.conclude()
            return answer

        return self._write(transaction)

    def configure_queue(
        self,
        name: str,
        *,
        paused: bool | None = None,
        declared: LimitValues | None = None,
        overrides: LimitValues | None = None,
        reset: bool = False,
    ) -> None:
        def configure(cascade: Cascade) -> None:
            settings = QueueSettings.decode(cascade.tables.entry(QUEUE, name))
            if paused is not None:
                settings.paused = paused
            if declared is not None:
                settings.declared = declared
            settings.overrides = ({} if reset else settings.overrides) | (overrides or {})
            cascade.tables.put_entry(QUEUE, name, settings.encode())

        self._exclusively(configure)

    def advance_schedule(
        self, before: ScheduleRecord | None, after: ScheduleRecord, jobs: Sequence[NewJob]
    ) -> bool:
        def advance(cascade: Cascade) -> bool:
            stored = cascade.tables.entry(_SCHEDULE, after.name)
            if (json.decode(stored, type=ScheduleRecord) if stored else None) != before:
                return False
            prune_at = max(after.next_at, cascade.now) + max(self.retention.failed, DAY)
            cascade.tables.put_entry(_SCHEDULE, after.name, json.encode(after).decode(), prune_at)
            if jobs:
                cascade.insert(cascade.unstored(jobs)[1])
            return True

        return self._exclusively(advance)

    def schedules(self) -> list[ScheduleRecord]:
        entries = self._read(lambda tables: tables.entries(_SCHEDULE))
        return [json.decode(entry.value, type=ScheduleRecord) for entry in sorted(entries)]

    def init_counter(self, key: str, count: int) -> None:
        def init(cascade: Cascade) -> None:
            initial, remaining = _counter(cascade, key) or (count, count)
            if initial != count:
                raise contract.counter_differs(key, initial)
            self._keep_counter(cascade, key, initial, remaining)

        self._exclusively(init)

    def ack_counter(self, key: str, child: str) -> int:
        def ack(cascade: Cascade) -> int:
            counter = _counter(cascade, key)
            if counter is None:
                raise contract.counter_missing(key)
            initial, remaining = counter
            answer = cascade.tables.entry(_COUNTER, key, child)
            if answer is None:
                if remaining == 0:
                    raise contract.counter_spent(key)
                remaining -= 1
                answer = str(remaining)
                cascade.tables.put_entry(_COUNTER, key, answer, part=child)
            self._keep_counter(cascade, key, initial, remaining)
            return int(answer)

        return self._exclusively(ack)

    def _keep_counter(self, cascade: Cascade, key: str, initial: int, remaining: int) -> None:
        prune_at = cascade.now + self.retention.failed
        cascade.tables.put_entry(_COUNTER, key, f"[{initial},{remaining}]", prune_at)

    def announce(self, worker: str, info: str, lifetime: int) -> None:
        def put(tables: Tables) -> None:
            until = tables.now() + lifetime
            value = json.encode((WorkerRecord(worker, info, tables.now()), until)).decode()
            tables.put_entry(_WORKER, worker, value, until)

        self._write(put)

    def workers(self) -> list[WorkerRecord]:
        entries, now = self._read(lambda tables: (tables.entries(_WORKER), tables.now()))
        listed = (json.decode(e.value, type=tuple[WorkerRecord, int]) for e in sorted(entries))
        return [worker for worker, until in listed if until > now]


def _counter(cascade: Cascade, key: str) -> tuple[int, int] | None:
    stored = cascade.tables.entry(_COUNTER, key)
    return json.decode(stored, type=tuple[int, int]) if stored else None
