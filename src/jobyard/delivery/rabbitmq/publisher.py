"""One thread that owns a publishing connection: it reconnects, and answers heartbeats."""

from __future__ import annotations

import contextlib
import logging
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from pika import BasicProperties, SelectConnection
from pika.adapters.select_connection import IOLoop
from pika.channel import Channel
from pika.spec import Basic

from jobyard.delivery.rabbitmq.layout import RECONNECT_PAUSE, Layout
from jobyard.model.errors import InvalidJob, JobyardError, StoreUnavailable

log = logging.getLogger("jobyard")

_NOTICE_GAP = 0.002
_FAREWELL = 0.5
_TOO_LARGE = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")


class Message(NamedTuple):
    queue: str
    body: bytes
    properties: BasicProperties


class _Batch:
    def __init__(self, messages: Sequence[Message]) -> None:
        self.messages = messages
        self.unconfirmed = len(messages)
        self.published = False
        self.heard_at = monotonic()
        self.error: JobyardError | None = None
        self.done = threading.Event()


class Publisher:
    """`send`, `notify`, `close` and `fault` are for any thread of the process that made it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.fault: str | None = None
        """Why the broker takes nothing, as far as is known without asking it."""
        self._lock = threading.Lock()
        self._batches: list[_Batch] = []
        self._notices: set[str] = set()
        self._loop: IOLoop | None = None
        """Set while the connection is ready for messages."""
        self._closed = False
        self._hurry = threading.Event()
        self._complained = False
        self._thread = threading.Thread(target=self._run, name="jobyard-rabbitmq", daemon=True)
        self._thread.start()

    def send(self, messages: Sequence[Message], patience: float) -> None:
        """Return once all are confirmed, or raise after `patience` seconds with no confirmation."""
        if self._loop and (fault := self.fault):  # Stalled: more would only pile up in memory.
            raise StoreUnavailable(fault)
        batch = _Batch(messages)
        with self._lock:
            self._batches.append(batch)
        try:
            self._soon(self._publish_batches)
            self._hurry.set()
            while not batch.done.wait(batch.heard_at + patience - monotonic()):
                if monotonic() >= batch.heard_at + patience:
                    raise StoreUnavailable(self._stall("it does not confirm messages"))
        finally:
            with self._lock:
                self._batches.remove(batch)
        if batch.error:
            raise batch.error

    def notify(self, queues: Iterable[str]) -> None:
        """Never waits. Notices are merged, and dropped while the broker takes nothing."""
        if self.fault is None:
            with self._lock:
                is_first = not self._notices
                self._notices.update(queues)
            if is_first:
                self._soon(self._publish_notices)

    def close(self) -> None:
        self._closed = True
        self._hurry.set()
        self._soon(self._hang_up)
        if self._loop and self.fault is None:
            self._thread.join(_FAREWELL)

    def _soon(self, work: Callable[[], None]) -> None:
        with self._lock:
            if self._loop:
                self._loop.add_callback_threadsafe(work)

    def _stall(self, why: str) -> str:
        self.fault = fault = self.fault or f"the broker {self._layout.location} is stalled: {why}"
        return fault

    # The rest runs on the publisher's thread.

    def _run(self) -> None:
        while not self._closed or self._batches:
            try:
                self._serve()
            except Exception as error:
                self._hurry.clear()
                self._give_up(self._layout.describe(error))
                self._hurry.wait(RECONNECT_PAUSE)

    def _give_up(self, fault: str) -> None:
        if not self._complained:
            log.warning("%s", fault)
        self.fault, self._complained = fault, True
        with self._lock:
            self._notices.clear()
            for batch in self._batches:
                _end(batch, StoreUnavailable(fault))

    def _serve(self) -> None:
        """One connection's life. Raises unless it is worth trying again at once."""
        with self._layout.connection():
            pass
        self._unconfirmed: dict[int, _Batch | None] = {}
        self._tag = 0
        self._noticed_at = 0.0
        self._ending: BaseException | None = None
        began = monotonic()
        with contextlib.closing(IOLoop()) as loop:
            ended = partial(self._on_end, loop)
            self._connection = SelectConnection(
                self._layout.parameters, self._on_open, ended, ended, loop
            )
            try:
                loop.start()
            finally:
                with self._lock:
                    was_ready, self._loop = self._loop is not None, None
        assert self._ending
        if was_ready and (limit := _TOO_LARGE.search(str(self._ending))):
            self._refuse_larger_than(int(limit[1]))
        elif not self._closed and (not was_ready or monotonic() - began < RECONNECT_PAUSE):
            raise self._ending

    def _refuse_larger_than(self, limit: int) -> None:
        for batch in list(self._batches):
            if (size := max(len(message.body) for message in batch.messages)) > limit:
                text = f"a message of {size:,} bytes is over the broker's limit of {limit:,}"
                _end(batch, InvalidJob(text))

    def _on_open(self, _: object) -> None:
        self._connection.add_on_connection_blocked_callback(self._on_blocked)
        self._connection.add_on_connection_unblocked_callback(self._on_unblocked)
        self._connection.channel(on_open_callback=self._on_channel)

    def _on_channel(self, channel: Channel) -> None:
        self._channel, self._blocked = channel, False
        channel.add_on_close_callback(lambda _, error: self._hang_up(error))
        channel.add_on_return_callback(self._on_return)
        channel.confirm_delivery(self._on_confirm, self._on_ready)

    def _on_ready(self, _: object) -> None:
        if self._complained:
            log.info("the broker is back")
        with self._lock:
            self._loop = self._connection.ioloop
            self.fault, self._complained = None, False
            for batch in self._batches:  # Their ids make it harmless to send them again.
                batch.published, batch.unconfirmed = False, len(batch.messages)
        self._publish_batches()
        self._publish_notices()
        if self._closed and not self._batches:
            self._hang_up()

    def _on_blocked(self, _: object, frame: Any) -> None:
        self._blocked = True
        log.warning("%s", self._stall(frame.method.reason))

    def _on_unblocked(self, *_: object) -> None:
        self._blocked, self.fault = False, None

    def _publish_batches(self) -> None:
        for batch in list(self._batches):
            if self._channel.is_open and not (batch.published or batch.done.is_set()):
                batch.published = True
                for queue, body, properties in batch.messages:
                    self._channel.basic_publish("", queue, body, properties, mandatory=True)
                    self._await_confirmation(batch)
                batch.heard_at = monotonic()

    def _publish_notices(self) -> None:
        if (wait := self._noticed_at + _NOTICE_GAP - monotonic()) > 0:
            self._connection.ioloop.call_later(wait, self._publish_notices)
            return
        with self._lock:
            queues, self._notices = self._notices, set()
        for queue in queues if self._channel.is_open else ():
            self._channel.basic_publish(self._layout.notices, queue, b"")
            self._await_confirmation(None)
            self._noticed_at = monotonic()

    def _await_confirmation(self, batch: _Batch | None) -> None:
        self._tag += 1
        self._unconfirmed[self._tag] = batch

    def _on_confirm(self, frame: Any) -> None:
        answer, now = frame.method, monotonic()
        first = next(iter(self._unconfirmed), 1) if answer.multiple else answer.delivery_tag
        for tag in range(first, answer.delivery_tag + 1):
            if batch := self._unconfirmed.pop(tag, None):
                batch.unconfirmed -= 1
                batch.heard_at = now
                if isinstance(answer, Basic.Nack):
                    text = f"the broker {self._layout.location} refused a message: is a queue full?"
                    _end(batch, StoreUnavailable(text))
                elif not batch.unconfirmed:
                    batch.done.set()
        if not self._blocked:
            self.fault = None

    def _on_return(self, _: object, method: Any, *__: object) -> None:
        """Its confirmation is about to follow, and must not count. Reconnecting makes the queue."""
        self._unconfirmed.clear()
        self._hang_up(LookupError(f"the queue {method.routing_key!r} was deleted"))

    def _hang_up(self, reason: BaseException | None = None) -> None:
        self._ending = self._ending or reason
        if self._connection.is_open:
            self._connection.close()

    def _on_end(self, loop: IOLoop, _: object, error: BaseException) -> None:
        self._ending = self._ending or error
        loop.stop()


def _end(batch: _Batch, error: JobyardError) -> None:
    if not batch.done.is_set():
        batch.error = error
        batch.done.set()
