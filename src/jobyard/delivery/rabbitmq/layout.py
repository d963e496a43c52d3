"""The broker's URL, and what a namespace has on it.

NAMESPACE.jobs.0 ...     ordinary queues of jobs
NAMESPACE.lazy.0 ...     lazy queues, for jobs with a priority below 0
NAMESPACE.dead           messages that are no job, each with its reason
NAMESPACE.notices        a topic exchange; a notice's routing key is its job's queue
NAMESPACE.notices.NAME   shared by the workers that serve this queue name or glob
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from pika import BlockingConnection, URLParameters
from pika.adapters.blocking_connection import BlockingChannel
from pika.exceptions import AMQPError, ChannelClosedByBroker
from pika.exchange_type import ExchangeType

from jobyard.model.errors import ConfigurationError
from jobyard.stores.urls import redacted

RECONNECT_PAUSE = 0.25

_EXAMPLE = "amqp://user:password@host:5672/vhost"
_CONNECTING = {"heartbeat": "10", "socket_timeout": "4", "stack_timeout": "4"}
_NOT_FOUND = 404
_GLOB = re.compile(r"[*?\[]")
# A notice is stale once the workers' own poll has come round.
_NOTICE_QUEUE = {"x-max-length": 16, "x-message-ttl": 1000, "x-expires": 60_000}


class Layout:
    def __init__(self, url: str, namespace: str) -> None:
        address, options = _split(url)
        self.location = redacted(address)
        self.prefetch = _count(options, "prefetch", 250, 65_535)
        self.ordinary = [f"{namespace}.jobs.{n}" for n in range(_count(options, "queues", 1, 64))]
        self.lazy = [f"{namespace}.lazy.{n}" for n in range(_count(options, "lazy_queues", 1, 64))]
        self.dead = f"{namespace}.dead"
        self.notices = f"{namespace}.notices"
        if name := options.pop("queue", None):
            if (
                len(name.encode()) > 255
                or name.startswith("amq.")
                or name in (self.dead, *self.lazy)
            ):
                raise ConfigurationError(f"the broker's queue cannot be named {name!r:.100}")
            self.ordinary[0] = name
        self.job_queues = list(dict.fromkeys(self.ordinary + self.lazy))
        try:
            self.parameters = URLParameters(f"{address}?{urlencode(_CONNECTING | options)}")
        except (ValueError, TypeError, SyntaxError, OSError) as error:
            detail = "its ssl_options cannot be used" if "ssl_options" in options else error
            raise ConfigurationError(f"the broker's URL: {detail}") from None

    @contextlib.contextmanager
    def connection(self) -> Iterator[BlockingConnection]:
        """A connection on which the queues of jobs are known to exist."""
        connection = BlockingConnection(self.parameters)
        try:
            self._declare(connection)
            yield connection
        finally:
            with contextlib.suppress(AMQPError):
                connection.close()

    def _declare(self, connection: BlockingConnection) -> None:
        jobs = {
            "x-single-active-consumer": True,  # Two workers would store one queue out of order.
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": self.dead,
        }
        wanted: dict[str, dict[str, Any]] = {self.dead: {}}
        wanted |= dict.fromkeys(self.ordinary, jobs)
        wanted |= dict.fromkeys(self.lazy, jobs | {"x-queue-mode": "lazy"})
        channel = connection.channel()
        for name, arguments in wanted.items():
            try:
                channel.queue_declare(name, passive=True)  # One that exists is used as it is.
            except ChannelClosedByBroker as error:
                if error.reply_code != _NOT_FOUND:
                    raise
                channel = connection.channel()
                channel.queue_declare(name, durable=True, arguments=arguments)
        channel.exchange_declare(self.notices, ExchangeType.topic, durable=True)
        channel.close()

    def declare_notices(self, channel: BlockingChannel, pattern: str) -> str:
        """The queue of notices for a queue name. That of a glob gets them all."""
        name = f"{self.notices}.{pattern}"
        channel.queue_declare(name, durable=True, auto_delete=True, arguments=_NOTICE_QUEUE)
        channel.queue_bind(name, self.notices, "#" if _GLOB.search(pattern) else pattern)
        return name

    def describe(self, error: BaseException) -> str:
        return f"the broker {self.location} cannot be used: {str(error) or repr(error)}"


def _split(url: str) -> tuple[str, dict[str, str]]:
    # No part of a URL that cannot be read is repeated: any part might be the password.
    unreadable = ConfigurationError(
        f"the broker must be a URL such as {_EXAMPLE}, with any @ / ? # in the password escaped"
    )
    try:
        parts = urlsplit(url.strip())
        _ = parts.port
    except ValueError:
        raise unreadable from None
    if parts.scheme not in ("amqp", "amqps") or "@" in parts.path + parts.query or parts.fragment:
        raise unreadable
    return f"{parts.scheme}://{parts.netloc}{parts.path}", dict(parse_qsl(parts.query))


def _count(options: dict[str, str], name: str, default: int, most: int) -> int:
    text = options.pop(name, str(default))
    if not re.fullmatch("[0-9]{1,5}", text) or not 1 <= int(text) <= most:
        raise ConfigurationError(
            f"the broker's {name} must be from 1 to {most:,}, not {text!r:.20}"
        )
    return int(text)
