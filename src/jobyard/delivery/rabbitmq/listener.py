"""A worker's thread that moves jobs from the broker into the store, and receives notices.

A message is acknowledged as soon as its job is stored, so no delivery is ever a lease. A quorum
queue drops a message that has come back too often, so none is sent back to it a second time.
"""

import contextlib
import hashlib
import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from time import monotonic
from typing import Any

from msgspec import Struct
from pika import BasicProperties

from jobyard.delivery.rabbitmq import messages
from jobyard.delivery.rabbitmq.connection import RECONNECT_PAUSE, BrokerConnection
from jobyard.delivery.rabbitmq.publisher import Publisher
from jobyard.delivery.rabbitmq.topology import Topology
from jobyard.delivery.trees import first_batch, send_in_halves
from jobyard.log import log
from jobyard.model.errors import InvalidJob, JobyardError, StoreUnavailable
from jobyard.model.ids import new_id
from jobyard.model.records import NewJob
from jobyard.model.tasks import Tasks
from jobyard.stores.contract import CALL_DEADLINE, Store

# Seconds.
_STOP_TIMEOUT = 1
_BURST_RECONNECT_TIMEOUT = 5
_PROBE_INTERVAL = 5
_STORE_RETRY_TIMEOUT = 10


class _Delivery(Struct):
    """An unacknowledged message. Reading it fills in its jobs, or why it is invalid."""

    tag: int
    redelivered: bool
    properties: BasicProperties
    body: bytes
    jobs: Sequence[NewJob] = ()
    refusal: str = ""

    @property
    def was_requeued(self) -> bool:
        """Whether the message has gone back to a quorum queue before."""
        return bool((self.properties.headers or {}).get("x-delivery-count"))


class Listener:
    def __init__(
        self,
        topology: Topology,
        publisher: Callable[[], Publisher],
        store: Callable[[], Store],
        tasks: Tasks,
        wake: Callable[[], None],
        patterns: Callable[[], list[str]],
    ) -> None:
        self._topology = topology
        self._publisher = publisher
        self._store = store
        self._tasks = tasks
        self._wake_worker = wake
        self._patterns = patterns
        self._stopped = threading.Event()
        self._connection: BrokerConnection | None = None
        self._lost_at = math.inf
        self._wants_count = self._was_empty = False
        self._may_use_notices = self._may_publish = True
        self._inbox: list[_Delivery] = []
        self._dead_letters: list[_Delivery] = []
        """Invalid messages that the dead-letter queue has not taken yet."""
        self._unacked_ids: list[tuple[bytes, str]] = []
        """The ids generated for unacknowledged messages, each with the digest of its body."""
        self._redelivery_ids: defaultdict[bytes, deque[str]] = defaultdict(deque)
        """By digest: the generated ids of requeued messages, whose jobs may be stored already."""
        self._thread = threading.Thread(target=self._run, name="jobyard-rabbitmq-in", daemon=True)
        self._thread.start()

    def may_hold_jobs(self) -> bool:
        """It never waits, but answers from the count that the previous call asked for."""
        was_empty, self._was_empty = self._was_empty, False
        if not was_empty:
            self._wants_count = True
            self._wake_thread()
        return not was_empty and monotonic() < self._lost_at + _BURST_RECONNECT_TIMEOUT

    def stop(self) -> None:
        self._stopped.set()
        self._wake_thread()
        self._thread.join(_STOP_TIMEOUT)
        # A slow store may keep the thread past the app's close, and it must open no publisher then.
        self._may_publish = False

    def _wake_thread(self) -> None:
        if connection := self._connection:
            connection.wake()

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                with self._topology.connect() as self._connection:
                    # A worker that cannot store jobs leaves the queues to one that can.
                    self._store().check_writable()
                    self._listen(self._connection)
            except Exception as error:
                self._log_failure(error)
            for digest, id in self._unacked_ids:
                self._redelivery_ids[digest].append(id)
            self._unacked_ids.clear()
            self._await_store()

    def _await_store(self) -> None:
        while not self._stopped.wait(RECONNECT_PAUSE):
            with contextlib.suppress(Exception):  # The supervisor reports on the store.
                return self._store().check_writable()

    def _log_failure(self, error: Exception) -> None:
        if self._may_use_notices and self._topology.refuses_notices(error):
            self._may_use_notices = False
            log.warning("%s; polling for jobs instead", error)
        elif self._lost_at == math.inf and not isinstance(error, JobyardError):
            self._lost_at = monotonic()
            log.error("%s; waiting for it", self._topology.describe(error))

    def _listen(self, connection: BrokerConnection) -> None:
        self._inbox, self._dead_letters = [], []
        channel, inbox, subscribed = connection.channel, self._inbox, set[str]()

        def receive(_: object, method: Any, properties: BasicProperties, body: bytes) -> None:
            inbox.append(_Delivery(method.delivery_tag, method.redelivered, properties, body))

        deleted = LookupError("a queue was deleted")
        channel.add_on_cancel_callback(partial(connection.fail, error=deleted))
        connection.call(channel.basic_qos, prefetch_count=self._topology.prefetch)
        self._subscribe(connection, subscribed)  # It is first, as a refusal closes the channel.
        for queue in self._topology.job_queues:
            connection.call(channel.basic_consume, queue, receive)
        if self._lost_at < math.inf:
            log.info("the broker is back")
        self._lost_at = math.inf
        probe_at = monotonic() + _PROBE_INTERVAL
        while not self._stopped.is_set():
            self._subscribe(connection, subscribed)
            if self._wants_count and not inbox:
                self._wants_count = False
                self._was_empty = not (self._count_ready(connection) or inbox)
            connection.wait(0 if inbox or self._wants_count or self._stopped.is_set() else 1)
            if inbox:
                self._store_batch(connection)
            elif monotonic() > probe_at:
                self._probe_store(connection)
                probe_at = monotonic() + _PROBE_INTERVAL
            if self._dead_letters and self._may_publish:
                self._move_dead_letters(connection)

    def _subscribe(self, connection: BrokerConnection, subscribed: set[str]) -> None:
        for pattern in set(self._patterns()) - subscribed if self._may_use_notices else ():
            queue = self._topology.declare_notices(connection, pattern)
            on_notice = partial(self._on_notice, pattern)
            connection.call(connection.channel.basic_consume, queue, on_notice, auto_ack=True)
            subscribed.add(pattern)

    def _count_ready(self, connection: BrokerConnection) -> int:
        inspect = partial(connection.call, connection.channel.queue_declare, passive=True)
        return sum(inspect(queue).message_count for queue in self._topology.job_queues)

    def _on_notice(self, pattern: str, _: object, method: Any, *__: object) -> None:
        if fnmatchcase(method.routing_key, pattern):
            self._wake_worker()

    def _store_batch(self, connection: BrokerConnection) -> None:
        """Store the oldest messages of the inbox, and acknowledge those that were valid jobs."""
        batch = first_batch(self._inbox, lambda one: (1, len(one.body)))
        del self._inbox[: len(batch)]
        self._was_empty = False
        for one in batch:
            try:
                make_id = partial(self._id_for, one)
                one.jobs = messages.read(one.body, one.properties, self._tasks, make_id)
            except InvalidJob as error:
                one.refusal = str(error)
            except Exception as error:  # A validator may raise anything, and must block no queue.
                one.refusal = f"{type(error).__name__}: {error}"
        self._dead_letters += [one for one in batch if not one.jobs]
        valid = [one for one in batch if one.jobs]
        for one, refusal in self._add_with_retries(connection, valid) if valid else ():
            one.jobs, one.refusal = (), str(refusal)
            self._dead_letters.append(one)
        if self._unacked_ids:
            # A round trip checks the connection before the generated ids are forgotten. If the
            # acknowledgement were lost, a redelivery could not be told from an identical message.
            connection.call(connection.channel.basic_qos, prefetch_count=self._topology.prefetch)
            self._unacked_ids.clear()
        if self._dead_letters:
            for tag in [one.tag for one in batch if one.jobs]:
                connection.channel.basic_ack(tag)
        else:
            connection.channel.basic_ack(batch[-1].tag, multiple=True)
        connection.wait(0)

    def _add_with_retries(
        self, connection: BrokerConnection, batch: list[_Delivery]
    ) -> list[tuple[_Delivery, Exception]]:
        """Store the messages' jobs, and return the messages that the store refuses as invalid.

        After a timeout it raises, which requeues them once, in case only this worker is cut off.
        """
        deadline = monotonic() + _STORE_RETRY_TIMEOUT
        has_failed = False
        while True:
            try:
                return send_in_halves(batch, self._add, InvalidJob)
            except Exception as error:
                if not has_failed:
                    log.warning("holding messages that the store does not take: %s", error)
                has_failed = True
                _receive_for(connection, RECONNECT_PAUSE)
                unacked = [*batch, *self._inbox, *self._dead_letters]
                may_requeue = not any(one.was_requeued for one in unacked)
                if (may_requeue and monotonic() > deadline) or self._stopped.is_set():
                    raise

    def _probe_store(self, connection: BrokerConnection) -> None:
        """Raise, and so disconnect, if the store is down and this worker holds no messages."""
        try:
            self._store().check_writable()
        except Exception:
            _receive_for(connection, RECONNECT_PAUSE)
            if not (self._inbox or self._dead_letters):
                raise

    def _add(self, batch: Sequence[_Delivery]) -> None:
        jobs = [job for one in batch for job in one.jobs]
        self._store().transitions.add(jobs, waive_capacity=True)
        self._wake_worker()
        if self._may_publish:
            self._publisher().notify({job.template.queue for job in jobs} - {*self._patterns()})

    def _id_for(self, delivery: _Delivery) -> str:
        digest = hashlib.blake2b(delivery.body, digest_size=16).digest()
        if delivery.redelivered and digest in self._redelivery_ids:
            id = self._redelivery_ids[digest].popleft()
            if not self._redelivery_ids[digest]:
                del self._redelivery_ids[digest]
        else:
            id = new_id()
        self._unacked_ids.append((digest, id))
        return id

    def _move_dead_letters(self, connection: BrokerConnection) -> None:
        dead, bad = self._topology.dead, self._dead_letters
        letters = [messages.dead_letter(dead, one.body, one.properties, one.refusal) for one in bad]
        try:
            self._publisher().send(letters, CALL_DEADLINE)
        except (StoreUnavailable, InvalidJob):
            return  # A memory alarm blocks publishing until the valid messages are consumed.
        self._dead_letters = []
        for one in bad:
            connection.channel.basic_ack(one.tag)
            log.warning("moved a message to %s: %.300s", dead, one.refusal)
        connection.wait(0)


def _receive_for(connection: BrokerConnection, seconds: float) -> None:
    until = monotonic() + seconds
    while (left := until - monotonic()) > 0:
        connection.wait(left)
