"""Enqueueing with a fallback: to the store, or else through the broker, or else into the spool."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from jobyard.delivery.spool import OTHER_STORE_FIX, Spool
from jobyard.delivery.trees import with_absolute_times
from jobyard.fork import PerProcess
from jobyard.log import log
from jobyard.model.errors import InvalidJob, JobyardError, StoreUnavailable, missing_extra
from jobyard.model.ids import BufferedId
from jobyard.model.records import Finding, NewJob, trees
from jobyard.model.tasks import Tasks
from jobyard.stores.contract import CALL_DEADLINE, Store

if TYPE_CHECKING:
    from jobyard.delivery.rabbitmq.broker import Broker

T = TypeVar("T")

# Seconds.
_RECOVERY_INTERVAL = 0.25
_FLUSH_PER_ENQUEUE = 0.05
_MIN_BROKER_TIMEOUT = 0.4
_CLOSE_TIMEOUT = 3 * CALL_DEADLINE  # A batch may try the broker, the store, and the broker again.


class UniqueNeedsStore(InvalidJob, StoreUnavailable):
    """Only the store can check a unique key. The same call may succeed when the store is back."""


class _Recovery:
    """The state of one process's thread that probes a failed store and flushes the spool."""

    def __init__(self) -> None:
        self.started = threading.Lock()
        """Whoever takes this lock starts the thread. It is never released."""
        self.closed = threading.Event()
        self.sending = threading.Lock()
        """The thread holds this lock while it uses the spool, and `close` waits for it."""
        self.store_fault: str | None = None
        """Why the store is taken to be down. No call waits for it until a probe succeeds."""
        self.last_warning = ""


class FallbackEnqueuer:
    """It is safe across threads and `fork`. After `close`, the next use starts it again."""

    def __init__(
        self,
        store: Callable[[], Store] | None,
        namespace: str,
        broker: str | None,
        spool: str | None,
        store_location: str | None,
    ) -> None:
        self._store = store
        self._broker = _open_broker(broker, namespace) if broker else None
        location = store_location or (self._broker.topology.location if self._broker else "")
        self.spool = Spool(spool, namespace, location) if spool else None
        self._recovery = PerProcess(_Recovery)

    def add(self, jobs: Sequence[NewJob]) -> list[str]:
        """As `Transitions.add`, but a job that is not in the store yet gets a `BufferedId`."""
        self.start()
        if any(job.template.unique is not None for job in jobs):
            return self._add_unique(jobs)
        enqueued_at = time.time_ns() // 1000
        try:
            # New jobs must stay behind spooled ones, so each enqueue helps to empty the spool.
            has_backlog = self._spool_has_jobs()
            if has_backlog and (self._is_store_up() or self._is_broker_up()):
                self.flush(monotonic() + _FLUSH_PER_ENQUEUE)
            if not (has_backlog and self._spool_has_jobs()):
                return self._send(jobs, enqueued_at)
        except StoreUnavailable as error:
            if not self.spool:
                raise
            self._warn_once(f"keeping jobs in the spool {self.spool.path}: {error}")
        assert self.spool
        behind_broker = self._broker is not None and self._broker.has_jobs_in_transit
        self.spool.append(trees(with_absolute_times(jobs, enqueued_at)), behind_broker)
        return _buffered_ids(jobs)

    def flush(self, deadline: float = math.inf) -> tuple[int, list[str]]:
        """Send spooled jobs until none is left or the deadline has passed.

        Returns how many were sent, and why any were set aside. Raises `StoreUnavailable`.
        """
        assert self.spool
        sent, refusals = 0, []
        with self.spool.sender_lock(deadline) as is_locked:
            while is_locked:
                count, refused = self.spool.send_oldest(self._send_spooled)
                sent += count
                refusals += refused
                for refusal in refused:
                    log.error("set aside in the spool %s: %s", self.spool.path, refusal)
                if not (count or refused) or monotonic() > deadline:
                    break
        return sent, refusals

    def ask_store(self, read: Callable[[Store], T]) -> T:
        """Raises `LookupError` if the store is down, and the next job then does not wait for it."""
        self.start()
        if self._store and self._is_store_up():
            try:
                return read(self._store())
            except StoreUnavailable as error:
                self._mark_store_down(error)
        raise LookupError

    def diagnose(self) -> list[Finding]:
        return [found for part in (self._broker, self.spool) if part for found in part.diagnose()]

    def close(self) -> None:
        """It waits for a batch under way, which would otherwise reopen what is closed here."""
        try:
            if recovery := self._recovery.peek():
                recovery.closed.set()
                if recovery.sending.acquire(timeout=_CLOSE_TIMEOUT):
                    recovery.sending.release()
        finally:
            if recovery := self._recovery.pop():  # Another may have started during the wait.
                recovery.closed.set()
            for part in (self._broker, self.spool):
                if part:
                    part.close()

    # Choosing between the store and the broker

    def _spool_has_jobs(self) -> bool:
        try:
            return self.spool is not None and self.spool.has_jobs()
        except StoreUnavailable as error:  # The store and the broker can work without the spool.
            self._warn_once(f"no job can be spooled: {error}")
            return False

    def _is_store_up(self) -> bool:
        return self._store is not None and self._recovery.get().store_fault is None

    def _is_broker_up(self) -> bool:
        return self._broker is not None and self._broker.publisher().fault is None

    def _mark_store_down(self, error: StoreUnavailable) -> None:
        if self._is_store_up():
            log.warning("the store is out of reach: %s", error)
        self._recovery.get().store_fault = str(error)

    def _send_spooled(self, jobs: Sequence[NewJob]) -> None:
        """Jobs that were spooled behind others in the broker follow them, to keep their order."""
        assert self.spool
        if self._is_store_up() and self._is_broker_up() and self.spool.is_behind_broker():
            assert self._broker
            with contextlib.suppress(StoreUnavailable, InvalidJob):
                return self._broker.send(trees(jobs), CALL_DEADLINE, in_order=True)
        self._send(jobs, None)

    def _send(self, jobs: Sequence[NewJob], enqueued_at: int | None) -> list[str]:
        """Try the store and then the broker. Spooled jobs, with absolute times, give no instant.

        One that is known to be down is skipped, unless the jobs have nowhere else to go.
        """
        deadline, is_spooled = monotonic() + CALL_DEADLINE, enqueued_at is None
        if self._is_store_up() or (self._store and not (self.spool or self._is_broker_up())):
            with contextlib.suppress(StoreUnavailable):
                return self._add_to_store(jobs, waive_capacity=is_spooled)
        faults = [self._recovery.get().store_fault]
        if self._broker and self.spool and (fault := self._broker.publisher().fault):
            faults.append(fault)
        elif self._broker:
            if enqueued_at is not None:
                jobs = with_absolute_times(jobs, enqueued_at)
            elif self.spool:
                self.spool.mark_behind_broker()
            timeout = max(_MIN_BROKER_TIMEOUT, deadline - monotonic())
            try:
                self._broker.send(trees(jobs), timeout, in_order=is_spooled)
                return _buffered_ids(jobs)
            except (StoreUnavailable, InvalidJob) as error:
                # A job that is too large for the broker may yet reach the store, if there is one.
                if isinstance(error, InvalidJob) and not self._store:
                    raise
                faults.append(str(error))
        raise StoreUnavailable("; and ".join(filter(None, faults)) or "the store was out of reach")

    def _add_to_store(self, jobs: Sequence[NewJob], *, waive_capacity: bool = False) -> list[str]:
        assert self._store
        try:
            store = self._store()
            if self._broker and self._broker.has_jobs_in_transit:
                self._broker.wait_until_stored(store)
            ids = store.transitions.add(jobs, waive_capacity=waive_capacity)
        except StoreUnavailable as error:
            self._mark_store_down(error)
            raise
        self._recovery.get().store_fault = None
        if self._broker:
            self._broker.publisher().notify({job.template.queue for job in jobs})
        return ids

    def _add_unique(self, jobs: Sequence[NewJob]) -> list[str]:
        refusal = "a job with `unique` cannot go through the broker or the spool"
        if not self._store:
            raise InvalidJob(f"{refusal}, and this app has no store")
        try:
            if self._is_store_up() and self._spool_has_jobs():
                self.flush(monotonic() + CALL_DEADLINE)
            fault = self._recovery.get().store_fault
            if self.spool and (fault or self._spool_has_jobs()):
                raise StoreUnavailable(fault or "earlier jobs wait in the spool")
            return self._add_to_store(jobs)
        except StoreUnavailable as error:
            raise UniqueNeedsStore(f"{refusal}: {error}") from error

    # For workers

    def watch(
        self, wake: Callable[[], None], queues: Callable[[], list[str]], tasks: Tasks
    ) -> Callable[[], None]:
        """Store the broker's jobs, and wake at its notices. Returns the function that stops it."""
        assert self._store
        self.start()
        if self._broker is None:
            return lambda: None
        return self._broker.listen(self._store, tasks, wake, queues)

    def has_jobs_on_the_way(self) -> bool:
        return self._spool_has_jobs() or bool(self._broker and self._broker.may_hold_jobs())

    # The recovery thread

    def start(self) -> None:
        """Start this process's thread, unless it runs already."""
        recovery = self._recovery.get()
        if recovery.started.acquire(blocking=False):
            if self._broker:
                self._broker.publisher()  # It connects now, to be ready if the store fails.
            threading.Thread(
                target=self._recover, args=[recovery], name="jobyard-fallback", daemon=True
            ).start()

    def _recover(self, recovery: _Recovery) -> None:
        # A failed spool is reported where it is used.
        with recovery.sending, contextlib.suppress(JobyardError):
            if self.spool and not recovery.closed.is_set():
                for other in self.spool.for_other_stores():
                    log.warning("in the spool, %s: %s", other, OTHER_STORE_FIX)
        while not recovery.closed.wait(_RECOVERY_INTERVAL):
            try:
                self._probe_store(recovery)
                while self._send_batch(recovery):
                    recovery.last_warning = ""
            except StoreUnavailable as error:
                log.debug("the spool's jobs cannot be sent yet: %s", error)
            except Exception as error:
                self._warn_once(f"the spool's jobs cannot be sent: {error}")

    def _send_batch(self, recovery: _Recovery) -> bool:
        with recovery.sending:
            has_work = not recovery.closed.is_set() and self._spool_has_jobs()
            return has_work and any(self.flush(monotonic()))

    def _probe_store(self, recovery: _Recovery) -> None:
        if self._store and recovery.store_fault:
            try:
                self._store().check_writable()
                log.info("the store is back")
            except StoreUnavailable:
                return
            except Exception as error:  # This is no outage, so enqueues must reach it and raise.
                log.error("the store cannot be used: %s", error)
            recovery.store_fault, recovery.last_warning = None, ""

    def _warn_once(self, text: str) -> None:
        if text != (recovery := self._recovery.get()).last_warning:
            recovery.last_warning = text
            log.warning("%s", text)


def _open_broker(url: str, namespace: str) -> Broker:
    try:
        from jobyard.delivery.rabbitmq.broker import Broker
    except ModuleNotFoundError as error:
        raise missing_extra("rabbitmq", "an amqp:// broker") from error
    return Broker(url, namespace)


def _buffered_ids(jobs: Sequence[NewJob]) -> list[str]:
    return [BufferedId(job.id) for job in jobs if job.parent is None]
