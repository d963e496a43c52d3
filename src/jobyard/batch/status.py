"""Telling others how far a run has come: the status file and a Prometheus Pushgateway."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from msgspec import json

from jobyard.batch.locations import FileError, Location
from jobyard.batch.source import Shard
from jobyard.log import log
from jobyard.model.errors import ConfigurationError

REPORT_EVERY = 5
_PUSH_TIMEOUT = 3


class Counts(NamedTuple):
    """How many of this shard's items have ended, in this run and in earlier ones."""

    succeeded: int
    failed: int
    total: int
    total_is_known: bool
    """While a stream is open, `total` is how many have arrived."""

    @property
    def done(self) -> int:
        return self.succeeded + self.failed


@contextlib.contextmanager
def repeating(report: Callable[[], None], every: float) -> Iterator[None]:
    """Report at the start, at intervals and at the end, on another thread since it may be slow."""
    ended = threading.Event()

    def follow() -> None:
        report()
        while not ended.wait(every):
            report()
        report()

    thread = threading.Thread(target=follow, name="jobyard-status", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def append_status(location: Location, counts: Counts) -> None:
    line = {
        "timestamp": datetime.now().astimezone().isoformat(timespec="seconds"),
        "num_failed": counts.failed,
        "num_succeed": counts.succeeded,
        "num_done": counts.done,
        "num_total": counts.total,
    }
    try:
        with location.explaining("write"):
            location.write(json.encode(line) + b"\n", append=True)
    except (FileError, BrokenPipeError) as error:
        log.warning("%s", error)


class Pushgateway:
    """Calling it pushes the counts. A gateway that is down is logged, and stops nothing."""

    def __init__(self, url: str, job: str, shard: Shard) -> None:
        from prometheus_client import CollectorRegistry, Gauge, exposition  # It is slow to import.

        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url:
            raise ConfigurationError("--pushgateway takes a URL, such as http://localhost:9091")
        self._address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        username, password = unquote(parts.username or "") or None, unquote(parts.password or "")
        registry = CollectorRegistry()
        self._gauges = [
            Gauge("num_total", "Items in this shard.", registry=registry),
            Gauge("num_finished", "Items that have succeeded or failed.", registry=registry),
            Gauge("num_succeed", "Items that have succeeded.", registry=registry),
            Gauge("num_failed", "Items that have failed their last attempt.", registry=registry),
        ]
        instance = f"{os.uname().nodename}-shard-{shard.number}-of-{shard.of}"
        self._push = partial(
            exposition.push_to_gateway,
            self._address,
            job,
            registry,
            {"instance": instance},
            _PUSH_TIMEOUT,
            partial(exposition.basic_auth_handler, username=username, password=password),
        )
        self._is_down = False

    def __call__(self, counts: Counts) -> None:
        values = (counts.total, counts.done, counts.succeeded, counts.failed)
        for gauge, value in zip(self._gauges, values, strict=True):
            gauge.set(value)
        try:
            self._push()
        except Exception as error:
            if not self._is_down:
                log.warning("cannot push to %s, and carrying on: %s", self._address, error)
            self._is_down = True
        else:
            self._is_down = False
