"""A connection that one thread drives by plain calls. Only `nudge` is for other threads.

pika's own blocking connection is deprecated, and awaits each confirmation before the next message.
"""

import contextlib
import re
import threading
from collections.abc import Callable
from typing import Any, Self

from pika import SelectConnection, URLParameters
from pika.adapters.select_connection import IOLoop
from pika.channel import Channel

RECONNECT_PAUSE = 0.25


class Link:
    """Callbacks run, and heartbeats are answered, only while its thread is in `wait`."""

    channel: Channel

    def __init__(self, parameters: URLParameters) -> None:
        self._loop = IOLoop()
        self._loop.activate_poller()
        self._error: BaseException | None = None
        self._nudging = threading.Lock()
        self._is_ended = False
        self.connection = SelectConnection(parameters, None, self.fail, self.fail, self._loop)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            while not self.connection.is_open:
                self.wait()
            self.open_channel()
            on_error.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if self.connection.is_open:
            self.connection.close()
        while self.connection.is_closing:
            self._turn(1)
        with self._nudging:
            self._is_ended = True
            self._loop.close()

    @property
    def server_version(self) -> tuple[int, ...]:
        version = (self.connection.server_properties or {}).get("version")
        return tuple(map(int, re.findall(r"\d+", str(version))))

    def open_channel(self) -> None:
        """The broker closes the channel at any refusal. A new one lets the link go on."""
        self._error = None
        self.channel = self.connection.channel()
        self.channel.add_on_close_callback(self.fail)
        while not self.channel.is_open:
            self.wait()

    def call(self, method: Callable[..., object], *arguments: Any, **options: Any) -> Any:
        """Call one of the channel's methods, and return the broker's reply."""
        replies: list[Any] = []
        method(*arguments, **options, callback=replies.append)
        while not replies:
            self.wait()
        return replies[0].method

    def wait(self, timeout: float = 1) -> None:
        """Until anything happens. Raises once the channel or the connection has ended."""
        self._turn(timeout)
        if self._error:
            raise self._error

    def nudge(self) -> None:
        """End the current or the next `wait`."""
        with self._nudging:
            if not self._is_ended:
                self._loop.add_callback_threadsafe(_nothing)

    def fail(self, _: object, error: BaseException) -> None:
        self._error = self._error or error

    def _turn(self, timeout: float) -> None:
        timer = self._loop.call_later(timeout, _nothing)
        self._loop.poll()
        self._loop.process_timeouts()
        self._loop.remove_timeout(timer)


def _nothing() -> None:
    pass
