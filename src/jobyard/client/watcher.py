"""The thread behind `result` and `aresult`, which polls for all of an app's waiters at once."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from jobyard.client.results import read_states
from jobyard.events import AutoResetEvent
from jobyard.fork import PerProcess
from jobyard.model.errors import StoreUnavailable
from jobyard.model.fields import StoredJob
from jobyard.model.names import is_key

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Executor

    from jobyard.client.parts import AppParts

T = TypeVar("T")

_LONGEST_PAUSE = 0.25
_JOBS_A_READ = 200
"""Fewer than a poll takes, since each job comes with its result."""
_READERS = 8

Seen = StoredJob | StoreUnavailable | None
"""A job without its arguments, or the outage that hid it. On None the waiter reads the job itself,
and so meets its own error."""


class Wait:
    """It lasts until the job has ended or is gone, or until the job is read at the time `until`."""

    def __init__(
        self, id: str, since: float, until: float, may_be_missing: Callable[[], bool]
    ) -> None:
        self.id = id
        self.since = since
        self.until = until
        self.may_be_missing = may_be_missing
        self.seen: Seen = None
        self.is_over = False
        self.waiter: AutoResetEvent | asyncio.Future[None]

    def block(self, app: AppParts) -> Seen:
        self.waiter = event = AutoResetEvent()
        try:
            if not _join(app, self):
                time.sleep(self._pause())
            # Short waits let in an exception that another thread raises in this one.
            while not self.is_over:
                event.wait(_LONGEST_PAUSE)
        finally:
            self.is_over = True
        return self.seen

    async def suspend(self, app: AppParts) -> Seen:
        import asyncio

        self.waiter = future = asyncio.get_running_loop().create_future()
        try:
            await (future if _join(app, self) else asyncio.sleep(self._pause()))
        finally:
            self.is_over = True
        return self.seen

    def next_poll(self, now: float) -> float:
        """Polls fall on multiples of the pause, so that waits which began apart share them."""
        pause = self._pause()
        return min((now // pause + 1) * pause, self.until)

    def _pause(self) -> float:
        """About a tenth of the time waited so far, as a power of two."""
        waited = max(time.monotonic() - self.since, 0)
        return min(2.0 ** round(math.log2(0.002 + waited / 10)), _LONGEST_PAUSE)


class _Watcher:
    """One thread's work. It ends when nobody waits, so an idle process has no such thread."""

    def __init__(self, app: AppParts) -> None:
        self._app = app
        self.arrivals: deque[Wait] = deque()
        self.arrival = AutoResetEvent()
        self._polls = defaultdict[float, list[Wait]](list)
        """The waits, by the time of their next poll."""

    def run(self) -> None:
        while self._has_waits():
            now = time.monotonic()
            self._take_arrivals(now)
            if (due := min(self._polls, default=now)) > now and self.arrival.wait(due - now):
                continue
            now = max(due, time.monotonic())  # A test may have frozen the clock.
            times = [at for at in self._polls if at <= now]
            waits = [wait for at in times for wait in self._polls.pop(at) if not wait.is_over]
            self._poll(waits, now)
            self._schedule(waits, time.monotonic())

    def abandon(self) -> None:
        """Send the waiters away to read for themselves, since the thread has not started."""
        lock, watchers = _running.get()
        with lock:
            if watchers.get(self._app) is self:
                del watchers[self._app]
        _end([(wait, None) for wait in self.arrivals.copy()])

    def _has_waits(self) -> bool:
        lock, watchers = _running.get()
        with lock:
            has_waits = bool(self._polls or self.arrivals)
            if not has_waits and watchers.get(self._app) is self:
                del watchers[self._app]
            return has_waits

    def _take_arrivals(self, now: float) -> None:
        self._schedule([self.arrivals.popleft() for _ in range(len(self.arrivals))], now)

    def _schedule(self, waits: list[Wait], now: float) -> None:
        for wait in waits:
            if not wait.is_over:
                self._polls[wait.next_poll(now)].append(wait)

    def _poll(self, waits: list[Wait], now: float) -> None:
        try:
            for answers in self._answers(waits, now):
                _end(answers)
        except StoreUnavailable as error:
            # Those whose time ran out meanwhile end too, or they would wait out a second deadline.
            now = max(now, time.monotonic())
            self._take_arrivals(now)
            others = [wait for some in self._polls.values() for wait in some]
            _end([(wait, error) for wait in waits + others if wait.until <= now])
        except Exception:
            _end([(wait, None) for wait in waits])

    def _answers(self, waits: list[Wait], now: float) -> Iterator[list[tuple[Wait, Seen]]]:
        if not waits:
            return
        store = self._app.store
        states = read_states(store, {wait.id for wait in waits if wait.until > now})
        to_read = defaultdict(list)
        gone: list[tuple[Wait, Seen]] = []
        for wait in waits:
            state = states.get(wait.id)
            if not is_key(wait.id):
                gone.append((wait, None))
            elif wait.until <= now or (state and state.final):
                to_read[wait.id].append(wait)
            elif not state and not wait.may_be_missing():
                gone.append((wait, None))
        yield gone
        ids = list(to_read)
        for start in range(0, len(ids), _JOBS_A_READ):
            some = ids[start : start + _JOBS_A_READ]
            found = {job.id: job for job in store.queries.get(some, with_args=False)}
            yield [(wait, found.get(id)) for id in some for wait in to_read[id]]


_running: PerProcess[tuple[threading.Lock, dict[AppParts, _Watcher]]] = PerProcess(
    lambda: (threading.Lock(), {})
)


def _join(app: AppParts, wait: Wait) -> bool:
    """False if no thread can be started, as while the interpreter exits."""
    lock, watchers = _running.get()
    fresh = _Watcher(app)
    try:
        with lock:
            watcher = watchers.setdefault(app, fresh)
            watcher.arrivals.append(wait)
        if watcher is fresh:
            threading.Thread(target=fresh.run, name="jobyard-results", daemon=True).start()
        else:
            watcher.arrival.set()
    except BaseException as error:  # A job that is stopped here must not strand other waiters.
        fresh.abandon()
        if type(error) is not RuntimeError:
            raise
        return False
    return True


def _end(answers: list[tuple[Wait, Seen]]) -> None:
    by_loop = defaultdict(list)
    for wait, seen in answers:
        if wait.is_over:
            continue
        wait.seen = seen
        wait.is_over = True
        if isinstance(wait.waiter, AutoResetEvent):
            wait.waiter.set()
        else:
            by_loop[wait.waiter.get_loop()].append(wait.waiter)
    for loop, futures in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


def _start_readers() -> Executor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_READERS, thread_name_prefix="jobyard-read")


_readers = PerProcess(_start_readers)


async def in_reader(work: Callable[..., T], *args: Any) -> T:
    """Read a flow or decode a result, without holding up the polls or the app's own executor."""
    import asyncio
    import contextvars

    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    return await loop.run_in_executor(_readers.get(), context.run, work, *args)
