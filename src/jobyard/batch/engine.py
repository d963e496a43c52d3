"""The engine of a run: a worker on a private store, fed through a window of bounded size.

The store is in memory, and holds only the items in flight. The output is the lasting record, so a
run that follows a killed one has no leases to wait for.
"""

import atexit
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

from msgspec import Raw, json

from jobyard.batch.function import QUEUE, MapOptions, build_app, launch_for
from jobyard.batch.records import ItemRecord, id_prefix, index_of, item_id, now
from jobyard.fork import PerProcess
from jobyard.model.callables import Function
from jobyard.model.errors import StoreUnavailable
from jobyard.model.failures import Failure
from jobyard.model.fields import JobTemplate
from jobyard.model.records import NewJob, Outcome
from jobyard.model.states import State
from jobyard.model.times import micros
from jobyard.model.values.text import plain_json
from jobyard.worker.private import private_worker

_WINDOW_ITEMS = 10_000
_WINDOW_BYTES = 16 * 2**20


class _Finished(NamedTuple):
    """The output lines of some items that will not be tried again."""

    lines: list[str]
    failed: int = 0
    args_bytes: int = 0
    lines_bytes: int = 0


class Engine:
    """One thread submits items, and one, which may be the same, takes their lines of output."""

    def __init__(self, function: Function, target: str | None, options: MapOptions) -> None:
        """Runner processes import the function by `target`. Without one, it runs in this one."""
        launch = launch_for(target, options)
        self._app = build_app(function, options)
        (definition,) = self._app.tasks.values()
        self.signature = definition.signature
        self._template = JobTemplate(definition.name, QUEUE)
        self._worker = private_worker(self._app, launch, options.concurrency)
        self._worker.on_outcomes(self._collect)
        self.window = _WINDOW_ITEMS + self._worker.concurrency
        self.first_failure: list[str] = []
        """The error of the first item that failed, and then the lines of its traceback."""
        self._unstored: deque[NewJob] = deque()
        self._finished: deque[_Finished] = deque()
        # Only one thread writes each count, so that submitting an item takes no lock.
        self._submitted = self._submitted_bytes = self._taken = self._taken_bytes = 0
        self._changed = threading.Condition()
        self._store_has_work = threading.Event()
        self._input_ended = self._worker_ended = self.is_stopping = False
        self._error: BaseException | None = None
        self._threads = PerProcess[list[threading.Thread]](list)

    def start(self, run_id: str) -> Self:
        self._prefix = id_prefix(run_id)
        self._threads.get().extend(map(self.spawn, (self._run_worker, self._maintain_store)))
        # Later in Python's exit, the threads may be frozen while they hold a lock.
        atexit.register(self.close)
        return self

    def close(self) -> None:
        if not (threads := self._threads.peek()):
            return
        self.stop(0)
        if threading.current_thread() in threads:  # The garbage collector can run on any thread.
            return
        while threads:
            threads.pop().join()
        atexit.unregister(self.close)
        self._app.close()

    def spawn(self, work: Callable[[], None]) -> threading.Thread:
        """Start a thread. If it raises, the run stops and `take` raises that error."""
        thread = threading.Thread(target=self._guard, args=[work], name="jobyard-map", daemon=True)
        thread.start()
        return thread

    def stop(self, grace: float) -> None:
        self.is_stopping = True
        self._worker.stop(grace)

    @property
    def is_complete(self) -> bool:
        return self._input_ended and self._taken == self._submitted

    # Submitting

    def has_room(self) -> bool:
        in_flight = self._submitted - self._taken
        if self._submitted_bytes - self._taken_bytes > _WINDOW_BYTES:
            return in_flight < self._worker.concurrency
        return in_flight < self.window

    def wait_for_room(self) -> None:
        self._wait_until(self.has_room)

    def wait_for_signals(self) -> None:
        """Wait for the main thread to take an empty batch, and so to handle any pending signal."""
        self._publish(_Finished([]))
        self._wait_until(lambda: not self._finished)

    def submit(self, index: int, args: str) -> None:
        self._submitted += 1
        self._submitted_bytes += len(args)
        self._unstored.append(NewJob(item_id(self._prefix, index), args, self._template))
        if not self._store_has_work.is_set():
            self._store_has_work.set()

    def reject(self, index: int, error: str) -> None:
        """Fail an item that the function cannot be called with."""
        self._submitted += 1
        record = ItemRecord(index, item_id(self._prefix, index), now(), now(), 0, None, error)
        self._publish(_Finished([self._note_failure(record)], failed=1))

    def end_input(self) -> None:
        self._input_ended = True
        self._notify()

    # Taking

    def take(self, wait: bool = True) -> tuple[list[str], int] | None:
        """Return the lines that are ready and how many are failures, or None after the last."""
        while not self._finished:
            worker_ended = self._worker_ended
            if self._error:
                raise self._error
            if self.is_complete or (worker_ended and not self._finished):
                return None
            if not wait:
                return [], 0
            # The wait is short because Python handles a signal only when the main thread wakes.
            self._wait_until(lambda: self._finished or self._error or self.is_complete, 0.25)
        lines, failed = [], 0
        for _ in range(len(self._finished)):
            finished = self._finished.popleft()
            lines += finished.lines
            failed += finished.failed
            self._taken_bytes += finished.args_bytes
        self._taken += len(lines)
        self._notify()
        self._store_has_work.set()
        return lines, failed

    # Between the threads

    def _wait_until(self, is_ready: Callable[[], object], timeout: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._worker_ended or is_ready(), timeout)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _publish(self, finished: _Finished) -> None:
        self._finished.append(finished)
        self._notify()

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = self._error or error
            self.stop(0)
            self._notify()

    # The engine's own threads

    def _run_worker(self) -> None:
        self._guard(self._worker.run)  # `take` must see an error before it sees the end.
        self._worker_ended = True
        self._notify()
        self._store_has_work.set()

    def _maintain_store(self) -> None:
        """Add what was submitted, drop what has ended, and pause while nobody takes results."""
        store, queue = self._app.store, self._app.queue(QUEUE)
        jobs: list[NewJob] = []
        paused = False
        while not self._worker_ended:
            self._store_has_work.wait(0.25)
            self._store_has_work.clear()
            jobs += [self._unstored.popleft() for _ in range(len(self._unstored))]
            # The wait for the store's lock runs out if the process is suspended during it.
            with suppress(StoreUnavailable):
                store.transitions.add(jobs)
                jobs = []
                while store.transitions.sweep().more:
                    pass
                untaken = sum([finished.lines_bytes for finished in self._finished.copy()])
                if paused != (untaken > _WINDOW_BYTES):
                    (queue.resume if paused else queue.pause)()
                    paused = not paused

    def _collect(self, outcomes: list[Outcome]) -> None:
        """Publish the lines of the jobs that have ended. A job's result is already its line."""
        completed = [outcome for outcome in outcomes if outcome.result]
        lines = [outcome.result for outcome in completed if outcome.result]
        failed = []
        if len(completed) < len(outcomes):
            failed = [outcome for outcome in outcomes if outcome.state is State.FAILED]
            lines += map(self._failure_line, failed)
        if lines and not self._error:
            args_bytes = sum([len(outcome.job.args) for outcome in completed + failed])
            self._publish(_Finished(lines, len(failed), args_bytes, sum(map(len, lines))))
            self._store_has_work.set()

    def _failure_line(self, outcome: Outcome) -> str:
        job, error = outcome.job, json.decode(outcome.error or "", type=Failure)
        finished_at = now()
        started_at = finished_at - micros(self._worker.seconds_since_claim(outcome))
        text = f"{error.type}: {error.message}" if error.message else error.type
        when = (started_at, finished_at, job.attempts + 1)
        record = ItemRecord(index_of(job.id), job.id, *when, Raw(plain_json(job.args)), text)
        return self._note_failure(record, error.traceback)

    def _note_failure(self, record: ItemRecord, traceback: str = "") -> str:
        """Keep the failure if it is the first, and return its line."""
        if not self.first_failure:
            self.first_failure = [f"index {record.index}: {record.error}", *traceback.splitlines()]
        return json.encode(record).decode()
