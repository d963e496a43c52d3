"""A Celery message as a job's arguments.

    {"args": [...], "kwargs": {...}, "celery": {"headers": ..., "properties": ..., "embed": ...}}

`args`, `kwargs` and `embed` are the three parts of a JSON body, as Celery wrote them. Any other
body is kept under `celery` in base64, and `args` and `kwargs` then only describe it. A job that
was not published by Celery may leave out any part.
"""

import contextlib
import re
from datetime import datetime
from typing import Any, NamedTuple

from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.utils import json as kombu_json
from msgspec import Raw, Struct, json

from jobyard.model.errors import InvalidJob
from jobyard.model.names import storable
from jobyard.model.options import Options
from jobyard.model.specs import Spec, checked_spec
from jobyard.model.values.text import MAX_PAYLOAD, too_large

JSON = "application/json"

_SHOWN = ("argsrepr", "kwargsrepr")
_PLAIN = (str, int, float, list, dict)
_NOT_IN_QUEUE_NAMES = re.compile(r"[^A-Za-z0-9._-]")
_LOWEST_FIRST = ("redis", "sentinel")
"""With these brokers, priority 0 is the highest."""


class Message(NamedTuple):
    body: bytes | str
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    """With `delivery_info`."""


class _Envelope(Struct, omit_defaults=True):
    headers: Raw = Raw(b"{}")
    properties: Raw = Raw(b"{}")
    embed: Raw = Raw(b"null")
    body: bytes | None = None
    content_type: str = JSON
    content_encoding: str = "utf-8"


class _Arguments(Struct, forbid_unknown_fields=True):
    args: Raw = Raw(b"[]")
    kwargs: Raw = Raw(b"{}")
    celery: _Envelope | None = None


_split = json.Decoder(tuple[Raw, Raw, Raw]).decode
_decode = json.Decoder(_Arguments).decode


def encode(message: Message) -> str:
    body, headers = message.body, message.headers
    headers = headers | {
        name: storable(str(headers[name]), MAX_PAYLOAD) for name in _SHOWN if headers.get(name)
    }
    # Any option of a call becomes a property, and RabbitMQ drops those that it does not know.
    properties = {name: one for name, one in message.properties.items() if isinstance(one, _PLAIN)}
    envelope = _Envelope(Raw(kombu_json.dumps(headers)), Raw(kombu_json.dumps(properties)))
    arguments = None
    if message.content_type == JSON and not headers.get("compression"):
        with contextlib.suppress(ValueError):  # Celery's JSON may hold NaN.
            args, kwargs, envelope.embed = _split(body)
            arguments = _Arguments(args, kwargs, envelope)
    if arguments is None:
        envelope.body = body.encode(message.content_encoding) if isinstance(body, str) else body
        envelope.content_type, envelope.content_encoding = message[1:3]
        shown = (Raw(kombu_json.dumps(headers.get(name))) for name in _SHOWN)
        arguments = _Arguments(next(shown), next(shown), envelope)
    if len(text := json.encode(arguments)) > MAX_PAYLOAD:
        raise InvalidJob(f"the message for {headers.get('task')}: {too_large(len(text))}")
    if rb"\ud" in text and not is_message(text.decode()):
        raise InvalidJob(f"the message for {headers.get('task')} has a lone surrogate in a header")
    return text.decode()


def decode(text: str) -> Message:
    """It leaves the body as it is, for `accept_content` to decide on."""
    arguments = _decode(text)
    envelope = arguments.celery or _Envelope()
    body = envelope.body or b"[%b,%b,%b]" % (arguments.args, arguments.kwargs, envelope.embed)
    headers, properties = (
        kombu_json.loads(bytes(one)) for one in (envelope.headers, envelope.properties)
    )
    return Message(body, envelope.content_type, envelope.content_encoding, headers, properties)


def queue_name(name: str) -> str:
    return _NOT_IN_QUEUE_NAMES.sub("_", name)


def priority_of(celery_app: Any, given: int | None) -> int:
    """It keeps the order that the project's broker gave it."""
    if not given:
        return 0
    url = celery_app.conf.broker_write_url or ""
    is_reversed = str(url[0] if isinstance(url, list | tuple) else url).startswith(_LOWEST_FIRST)
    return max(-100, min(100, -int(given) if is_reversed else int(given)))


def time_limits(hard: float | None, soft: float | None) -> dict[str, float]:
    limits = {"timeout": hard} if hard else {}
    return limits | ({"soft_timeout": soft} if soft and not (hard and soft >= hard) else {})


def has_rate_limit(task: Any) -> bool:
    return bool(task.rate_limit) and not task.app.conf.worker_disable_rate_limits


def eta_of(celery_app: Any, message: Message) -> datetime | None:
    eta = message.headers.get("eta")
    return maybe_make_aware(maybe_iso8601(eta), celery_app.timezone) if eta else None


def job_options(celery_app: Any, message: Message, queue: str) -> dict[str, Any]:
    """All of a job's options but its id, its start and its group."""
    return {
        "queue": queue_name(queue),
        "priority": priority_of(celery_app, message.properties.get("priority")),
        **time_limits(*message.headers.get("timelimit") or (None, None)),
    }


def spec_of(task: str, message: Message, options: dict[str, Any]) -> Spec[Any]:
    return checked_spec(task, encode(message), Options({}).updated(options))


def is_message(text: str) -> bool:
    """Whether these are the arguments of a job that Celery or its schedule has published."""
    try:
        return _decode(text).celery is not None
    except ValueError:
        return False
