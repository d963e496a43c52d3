"""A worker's thread that moves jobs from the broker into the store, and hears notices.

A message is acknowledged as soon as its job is stored, so no delivery is ever a lease.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from pika import BasicProperties, BlockingConnection
from pika.adapters.blocking_connection import BlockingChannel
from pika.exceptions import AMQPError

from jobyard.delivery.rabbitmq import messages
from jobyard.delivery.rabbitmq.layout import RECONNECT_PAUSE
from jobyard.delivery.trees import BATCH_BYTES, Tree, check_writable, send_sorting_out
from jobyard.model.errors import InvalidJob, JobyardError, StoreUnavailable
from jobyard.model.ids import new_id
from jobyard.model.planning import Tasks
from jobyard.stores.contract import CALL_DEADLINE, Store

if TYPE_CHECKING:
    from jobyard.delivery.rabbitmq.broker import Broker

log = logging.getLogger("jobyard")

_LOOK_EVERY = 1
_FAREWELL = 1


class _Delivery(NamedTuple):
    tag: int
    redelivered: bool
    properties: BasicProperties
    body: bytes


class Listener:
    def __init__(
        self,
        broker: Broker,
        store: Callable[[], Store],
        tasks: Tasks,
        wake: Callable[[], None],
        patterns: Callable[[], list[str]],
    ) -> None:
        self._broker = broker
        self._layout = broker.layout
        self._store = store
        self._tasks = tasks
        self._wake = wake
        self._patterns = patterns
        self._stopped = threading.Event()
        self._connection: BlockingConnection | None = None
        self._complaint: str | None = None
        self._is_asked = self._was_empty = False
        self._ids_given: list[tuple[bytes, str]] = []
        """By digest: the ids made up for messages that are not yet acknowledged."""
        self._ids_owed: defaultdict[bytes, deque[str]] = defaultdict(deque)
        """Those of messages that went back to the broker, and may be in the store already."""
        self._thread = threading.Thread(target=self._run, name="jobyard-rabbitmq-in", daemon=True)
        self._thread.start()

    def may_hold_jobs(self) -> bool:
        """Never waits: it gives the count that the previous call asked for."""
        was_empty, self._was_empty = self._was_empty, False
        if not was_empty:
            self._is_asked = True
            self._nudge()
        return not (was_empty or self._complaint)

    def stop(self) -> None:
        self._stopped.set()
        self._nudge()
        self._thread.join(_FAREWELL)

    def _nudge(self) -> None:
        if connection := self._connection:
            with contextlib.suppress(AMQPError, AssertionError, OSError):  # It has just closed.
                connection.add_callback_threadsafe(lambda: None)

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                with self._layout.connection() as self._connection:
                    # While it cannot store jobs, it leaves the queues to a worker that can.
                    check_writable(self._store())
                    self._listen(self._connection)
            except Exception as error:
                self._complain(error)
            self._connection = None
            for digest, id in self._ids_given:
                self._ids_owed[digest].append(id)
            self._ids_given.clear()
            self._await_store()

    def _await_store(self) -> None:
        while not self._stopped.wait(RECONNECT_PAUSE):
            with contextlib.suppress(Exception):  # The supervisor reports on the store.
                return check_writable(self._store())

    def _complain(self, error: Exception) -> None:
        if not (self._complaint or isinstance(error, JobyardError) or self._stopped.is_set()):
            self._complaint = self._layout.describe(error)
            log.error("%s; waiting for it", self._complaint)

    def _listen(self, connection: BlockingConnection) -> None:
        channel, inbox, heard = connection.channel(), list[_Delivery](), set[str]()

        def receive(_: object, method: Any, properties: BasicProperties, body: bytes) -> None:
            inbox.append(_Delivery(method.delivery_tag, method.redelivered, properties, body))

        channel.add_on_cancel_callback(_raise_cancelled)
        channel.basic_qos(prefetch_count=self._layout.prefetch)
        for queue in self._layout.job_queues:
            channel.basic_consume(queue, receive)
        if self._complaint:
            log.info("the broker is back")
        self._complaint = None
        while not self._stopped.is_set():
            for pattern in set(self._patterns()) - heard:
                queue = self._layout.declare_notices(channel, pattern)
                channel.basic_consume(queue, partial(self._on_notice, pattern), auto_ack=True)
                heard.add(pattern)
            if self._is_asked and not inbox:
                self._is_asked = False
                counts = [channel.queue_declare(q, passive=True) for q in self._layout.job_queues]
                connection.process_data_events(0)
                self._was_empty = not inbox and not any(c.method.message_count for c in counts)
            elif not inbox:
                connection.process_data_events(_LOOK_EVERY)
            if channel.is_closed:
                raise ConnectionError("it closed the channel")
            if inbox:
                self._take(channel, list(_first_batch(inbox)))

    def _on_notice(self, pattern: str, _: object, method: Any, *__: object) -> None:
        if fnmatchcase(method.routing_key, pattern):
            self._wake()

    def _take(self, channel: BlockingChannel, batch: list[_Delivery]) -> None:
        self._was_empty = False
        good: list[tuple[_Delivery, Tree]] = []
        bad: list[tuple[_Delivery, str]] = []
        for one in batch:
            try:
                make_id = partial(self._id_for, one)
                good.append((one, messages.read(one.body, one.properties, self._tasks, make_id)))
            except InvalidJob as error:
                bad.append((one, str(error)))
        if good:
            refusals = send_sorting_out([tree for _, tree in good], self._add)
            bad += [(good[index][0], reason) for index, reason in refusals.items()]
        if self._ids_given:
            # After an acknowledgement that may or may not have arrived, a redelivery cannot be
            # told from a twin. So make sure of the connection while the ids are still of use.
            channel.basic_qos(prefetch_count=self._layout.prefetch)
            self._ids_given.clear()
        kept = self._bury(channel, bad) if bad else set()
        if last := max((one.tag for one in batch if one.tag not in kept), default=None):
            channel.basic_ack(last, multiple=True)

    def _add(self, jobs: Tree) -> None:
        self._store().add(jobs, waive_capacity=True)
        self._wake()
        served = self._patterns()
        self._broker.notify([job for job in jobs if job.profile.queue not in served])

    def _id_for(self, delivery: _Delivery) -> str:
        digest = hashlib.blake2b(delivery.body, digest_size=16).digest()
        if delivery.redelivered and digest in self._ids_owed:
            id = self._ids_owed[digest].popleft()
            if not self._ids_owed[digest]:
                del self._ids_owed[digest]
        else:
            id = new_id()
        self._ids_given.append((digest, id))
        return id

    def _bury(self, channel: BlockingChannel, bad: list[tuple[_Delivery, str]]) -> set[int]:
        """Returns the tags of those that went back to their queue instead."""
        dead = self._layout.dead
        letters = [messages.dead_letter(dead, one.body, one.properties, why) for one, why in bad]
        try:
            self._broker.publisher().send(letters, CALL_DEADLINE)
        except (StoreUnavailable, InvalidJob):
            # As under a memory alarm, which only taking the good messages will end.
            self._stopped.wait(RECONNECT_PAUSE)
            for one, _ in bad:
                channel.basic_nack(one.tag, requeue=True)
            return {one.tag for one, _ in bad}
        for _, why in bad:
            log.warning("moved a message to %s: %.300s", dead, why)
        return set()


def _first_batch(inbox: list[_Delivery]) -> Iterator[_Delivery]:
    count = size = 0
    while count < len(inbox) and size < BATCH_BYTES:
        yield inbox[count]
        size += len(inbox[count].body)
        count += 1
    del inbox[:count]


def _raise_cancelled(_: object) -> None:
    raise ConnectionError("one of its queues was deleted")
