"""Countdowns that jobs share."""

from typing import Annotated

from msgspec import Meta, Struct

from jobyard.model.fields import Key
from jobyard.server.operations.service import Service


class Countdown(Struct):
    n: Annotated[int, Meta(ge=0)]


class Child(Struct):
    child_id: Key


class Remaining(Struct):
    remaining: int


def init_counter(service: Service, key: str, body: Countdown) -> None:
    """Start a countdown from `n`. A repeat with the same `n` changes nothing."""
    service.app.counter(key).init(body.n)


def ack_counter(service: Service, key: str, body: Child) -> Remaining:
    """Count one child. A repeat gives the first answer."""
    return Remaining(service.app.counter(key).ack(body.child_id))
