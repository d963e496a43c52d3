"""The thread that publishes a process's jobs and notices. It reconnects by itself."""

import re
import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple, Self

from pika import BasicProperties
from pika.spec import Basic

from jobyard.delivery.rabbitmq.connection import RECONNECT_PAUSE, BrokerConnection
from jobyard.delivery.rabbitmq.topology import Topology
from jobyard.log import log
from jobyard.model.errors import InvalidJob, JobyardError, StoreUnavailable

# Seconds.
_NOTICE_INTERVAL = 0.002
_CLOSE_TIMEOUT = 0.5
_MUTE_AFTER_REFUSED_NOTICE = 300

_MAX_TRIES = 3
_TOO_LARGE = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")


class Message(NamedTuple):
    queue: str
    body: bytes
    properties: BasicProperties


class _Batch:
    """The messages of one `send`, and how far the broker has confirmed them."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self.messages = messages
        self.unconfirmed = len(messages)
        self.connection: BrokerConnection | None = None
        """The connection on which the batch was last published."""
        self.tries = 0
        self.progress_at = monotonic()
        self.error: JobyardError | None = None
        self.done = threading.Event()

    def fail(self, error: JobyardError) -> None:
        if not self.done.is_set():
            self.error = error
            self.done.set()


class Publisher:
    """Any thread of the process that made it may use its public members."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.fault: str | None = None
        """Why the broker takes no messages, as far as is known without asking it."""
        self._lock = threading.Lock()
        self._batches: list[_Batch] = []
        self._notices: set[str] = set()
        self._connection: BrokerConnection | None = None
        """It is set only while the connection is ready for messages."""
        self._closed = False
        self._reconnect_now = threading.Event()
        self._has_warned = False
        self._muted_until = 0.0
        self._thread = threading.Thread(target=self._run, name="jobyard-rabbitmq", daemon=True)
        self._started = threading.Lock()

    def start_once(self) -> Self:
        if self._started.acquire(blocking=False):  # The lock is never released.
            self._thread.start()
        return self

    def send(self, messages: Sequence[Message], timeout: float) -> None:
        """Return once all are confirmed, or raise after `timeout` seconds with no confirmation."""
        if self._connection and (fault := self.fault):  # A stalled connection would only buffer.
            raise StoreUnavailable(fault)
        batch = _Batch(messages)
        with self._lock:
            self._batches.append(batch)
        try:
            self._wake()
            self._reconnect_now.set()
            while not batch.done.wait(batch.progress_at + timeout - monotonic()):
                if monotonic() >= batch.progress_at + timeout:
                    fault = self.fault or self._mark_stalled("it does not confirm messages")
                    raise StoreUnavailable(fault)
        finally:
            with self._lock:
                self._batches.remove(batch)
        if batch.error:
            raise batch.error

    def notify(self, queues: set[str]) -> None:
        """Wake these queues' workers, without waiting. Notices are dropped during a fault."""
        if queues and self.fault is None and monotonic() > self._muted_until:
            with self._lock:
                is_first = not self._notices
                self._notices.update(queues)
            if is_first:
                self._wake()

    def close(self) -> None:
        self._closed = True
        self._reconnect_now.set()
        self._wake()
        if self._connection and self.fault is None:
            self._thread.join(_CLOSE_TIMEOUT)

    def _wake(self) -> None:
        if connection := self._connection:
            connection.wake()

    def _mark_stalled(self, why: str) -> str:
        self.fault = fault = f"the broker {self._topology.location} is stalled: {why}"
        return fault

    # The rest runs on the publisher's thread.

    def _run(self) -> None:
        while self._should_run():
            self._reconnect_now.clear()
            # A failure fails only these batches. A later one gets a connection attempt of its own.
            waiting = self._pending()
            try:
                with self._topology.connect() as connection:
                    self._serve(connection)
            except Exception as error:
                self._fail_to_connect(waiting, self._topology.describe(error))
            self._reconnect_now.wait(0 if self._pending() else RECONNECT_PAUSE)

    def _should_run(self) -> bool:
        return not self._closed or bool(self._pending())

    def _pending(self) -> list[_Batch]:
        return [batch for batch in list(self._batches) if not batch.done.is_set()]

    def _fail_to_connect(self, batches: list[_Batch], fault: str) -> None:
        if not (self._has_warned or self._closed):
            log.warning("%s", fault)
        self.fault, self._has_warned = fault, True
        with self._lock:
            self._notices.clear()
        for batch in batches:
            batch.fail(StoreUnavailable(fault))

    def _serve(self, connection: BrokerConnection) -> None:
        """Publish until the connection ends. The next connection sends again what this one left
        unconfirmed, which is harmless because each job has its id.
        """
        self._unconfirmed: dict[int, _Batch | None] = {}
        self._tag, self._notified_at, self._blocked = 0, 0.0, False
        connection.pika.add_on_connection_blocked_callback(self._on_blocked)
        connection.pika.add_on_connection_unblocked_callback(self._on_unblocked)
        connection.channel.add_on_return_callback(self._on_return)
        connection.call(connection.channel.confirm_delivery, self._on_confirm)
        if self._has_warned:
            log.info("the broker is back")
        self.fault, self._has_warned, self._connection = None, False, connection
        try:
            while self._should_run():
                if not (self._blocked or self._unconfirmed):
                    self.fault = None
                self._publish_batches(connection)
                connection.wait(self._publish_notices(connection))
            self._notified_at = 0
            self._publish_notices(connection)
        except Exception as error:
            if self._topology.refuses_notices(error):
                self._muted_until = monotonic() + _MUTE_AFTER_REFUSED_NOTICE
                self._notices.clear()
            self._fail_unsendable(error)
        finally:
            self._connection = None

    def _fail_unsendable(self, error: Exception) -> None:
        limit = int(match[1]) if (match := _TOO_LARGE.search(str(error))) else 0
        for batch in self._pending():
            size = max(len(message.body) for message in batch.messages)
            if limit and size > limit:
                text = f"a message of {size:,} bytes is over the broker's limit of {limit:,}"
                batch.fail(InvalidJob(text))
            elif batch.tries >= _MAX_TRIES:
                batch.fail(StoreUnavailable(self._topology.describe(error)))

    def _on_blocked(self, _: object, frame: Any) -> None:
        self._blocked = True
        log.warning("%s", self._mark_stalled(frame.method.reason))

    def _on_unblocked(self, *_: object) -> None:
        self._blocked = False

    def _publish_batches(self, connection: BrokerConnection) -> None:
        for batch in self._pending():
            if batch.connection is not connection:
                batch.connection, batch.unconfirmed = connection, len(batch.messages)
                batch.tries += 1
                for queue, body, properties in batch.messages:
                    connection.channel.basic_publish("", queue, body, properties, mandatory=True)
                    self._expect_confirmation(batch)

    def _publish_notices(self, connection: BrokerConnection) -> float:
        """Publish the waiting notices, if it is time. Returns the seconds until the next call."""
        if (wait := self._notified_at + _NOTICE_INTERVAL - monotonic()) > 0:
            return wait
        with self._lock:
            queues, self._notices = self._notices, set()
        for queue in queues:
            connection.channel.basic_publish(self._topology.notices, queue, b"")
            self._expect_confirmation(None)
            self._notified_at = monotonic()
        return 1

    def _expect_confirmation(self, batch: _Batch | None) -> None:
        self._tag += 1
        self._unconfirmed[self._tag] = batch

    def _on_confirm(self, frame: Any) -> None:
        answer, now = frame.method, monotonic()
        first = next(iter(self._unconfirmed), 1) if answer.multiple else answer.delivery_tag
        for tag in range(first, answer.delivery_tag + 1):
            if batch := self._unconfirmed.pop(tag, None):
                batch.unconfirmed -= 1
                batch.progress_at = now
                if isinstance(answer, Basic.Nack):
                    broker = f"the broker {self._topology.location}"
                    batch.fail(StoreUnavailable(f"{broker} refused a message: is a queue full?"))
                elif not batch.unconfirmed:
                    batch.done.set()

    def _on_return(self, _: object, method: Any, *__: object) -> None:
        """A message found no queue, so reconnect, which declares the queue again."""
        self._unconfirmed.clear()  # The broker confirms a returned message, which must not count.
        assert self._connection
        self._connection.fail(None, LookupError(f"the queue {method.routing_key!r} does not exist"))
