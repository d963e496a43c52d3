"""A job as JSON, which the service and the broker both take, and how it becomes a spec.

Unknown fields are ignored. Null or an empty string is the same as leaving a field out, because
some languages send every field. The exception is a null `timeout`, which means no limit.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import UNSET, Meta, UnsetType, field, json

from jobyard.model import names
from jobyard.model.errors import InvalidJob
from jobyard.model.fields import ATTRIBUTES, JobAttributes, Key
from jobyard.model.options import Options
from jobyard.model.policy import Policy, own_meta
from jobyard.model.specs import (
    MAX_JOBS,
    MAX_MEMBERS,
    Spec,
    check_size,
    checked_spec,
    parallel,
    pipeline,
)
from jobyard.model.tasks import Tasks
from jobyard.model.times import aware
from jobyard.model.values.text import MAX_PAYLOAD

T = TypeVar("T")

Seconds = Annotated[float, Meta(ge=0, description="Seconds.")]
Time = Annotated[str, Meta(description="RFC 3339. A time with no zone is UTC.")]
_Timeout = Annotated[float, Meta(description="0 or less is the task's own, and null is no limit.")]
_Delays = Annotated[
    list[Seconds], Meta(min_length=1, max_length=20, description="The last delay repeats.")
]

_MOST_REQUESTS = 2 * MAX_JOBS
"""A job may count twice, because an empty request stands for having no `on_failure`."""
_counter: ContextVar[Iterator[int] | None] = ContextVar("requests", default=None)

_AS_GIVEN = (
    *ATTRIBUTES,
    *("queue", "priority", "max_attempts", "backoff", "id", "delay", "group_limit"),
    *("soft_timeout", "debounce", "max_wait"),
)
"""The fields of a request that become the options of the same name."""


class TooLarge(InvalidJob):
    """A request past a limit on size."""


class JobRequest(JobAttributes, kw_only=True, omit_defaults=True, gc=True):
    """A job. It names exactly one of `task_name`, `pipeline` and `parallel`."""

    label: Annotated[Key, Meta(description="The job's label.")] | None = field(
        default=None, name="name"
    )
    task_name: Key | None = None
    task_params: dict[str, Any] | None = None
    timeout: _Timeout | UnsetType | None = UNSET
    run_at: Time | None = None
    use_previous_results: bool | None = None
    queue: str | None = None
    priority: Annotated[int, Meta(ge=-100, le=100)] | None = None
    max_attempts: Annotated[int, Meta(ge=1)] | None = None
    backoff: Seconds | _Delays | None = None
    id: Key | None = None
    delay: Seconds | None = None
    expires: Seconds | Time | None = None
    group_limit: Annotated[int, Meta(ge=0, description="0 is no limit.")] | None = None
    soft_timeout: Seconds | None = None
    debounce: Seconds | None = None
    max_wait: Seconds | None = None
    meta: dict[str, str] | None = None
    on_failure: JobRequest | None = None
    on_finish: JobRequest | None = None
    pipeline: list[JobRequest] | None = None
    parallel: list[JobRequest] | None = None
    max_failures: Annotated[int, Meta(ge=0)] | None = None

    def __post_init__(self) -> None:
        # Decoding stops at the limit, because a job of 3 bytes in JSON takes 200 in memory.
        if (counter := _counter.get()) and next(counter) > _MOST_REQUESTS:
            raise ValueError(f"one request holds at most {MAX_MEMBERS:,} jobs")


def decode(body: bytes | str, shape: type[T]) -> T:
    """Decode a JSON body. Raises `InvalidJob`, naming the field."""
    if isinstance(body, bytes):
        body = body.removeprefix(b"\xef\xbb\xbf")  # Editors on Windows save a byte-order mark.
    token = _counter.set(itertools.count(1))
    try:
        return json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        raise InvalidJob(str(error)) from None
    except RecursionError:
        raise InvalidJob("the JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidJob(f"the body is not valid JSON in UTF-8: {error}") from None
    finally:
        _counter.reset(token)


def parse_time(name: str, text: str) -> datetime:
    try:
        moment = msgspec.convert(text, datetime)
        moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        moment.astimezone(UTC)
    except (msgspec.ValidationError, OverflowError):
        example = "an RFC 3339 time such as 2030-06-06T15:04:05Z"
        raise InvalidJob(f"{name} must be {example}, not {text!r:.60}") from None
    return aware(name, moment)


def to_spec(
    request: JobRequest,
    tasks: Tasks | None = None,
    *,
    timeout_unit: float = 1,
    meta: Mapping[str, str] | None = None,
    path: str = "",
    planned: bool = False,
) -> Spec[Any]:
    """Turn a request into a spec. Raises `InvalidJob`, naming the field below any `path`.

    With `tasks`, arguments are checked now, and a job on one of their queues must name one of
    them. `timeout_unit` is in seconds. Every job of the request gets `meta`, under its own.
    A `planned` request was written from jobs that Jobyard had checked, and is taken as it is.
    """
    return _Reader(tasks, timeout_unit, meta or {}, planned).spec(request, path, None, 0)


class _Reader:
    """Converts a request and those nested in it, with the settings of one `to_spec` call."""

    def __init__(
        self, tasks: Tasks | None, timeout_unit: float, meta: Mapping[str, str], planned: bool
    ) -> None:
        self._planned = planned
        self._tasks = tasks
        self._timeout_unit = timeout_unit
        self._meta = meta

    def spec(self, request: JobRequest, path: str, queue: str | None, depth: int) -> Spec[Any]:
        """Convert one request. `queue` is the queue of the flow that holds it."""
        check_size(0, 0, depth)
        queue, below = request.queue or queue, f"{path}." if path else ""
        kind = "pipeline" if request.pipeline is not None else "parallel"
        members = [
            self.spec(member, f"{below}{kind}[{index}]", queue, depth + 1)
            for index, member in enumerate(getattr(request, kind) or ())
        ]
        follow_ups: dict[str, Spec[Any] | None] = {
            name: self.spec(follow_up, below + name, None, depth + 1)
            for name in ("on_failure", "on_finish")
            if (follow_up := getattr(request, name))
            and not (self._planned and follow_up == JobRequest())
        }
        if self._planned and request.on_failure == JobRequest():  # This turns the task's off.
            follow_ups["on_failure"] = None
        try:
            options: dict[str, Any] = self._options(request) | follow_ups
            # Planned `meta` is not checked, since flows and hooks may have taken it past the limit.
            meta = options.pop("meta", None) if self._planned else None
            if request.pipeline is None and request.parallel is None:
                spec = self._task(request, queue, options)
            else:
                spec = _flow(request, members).using(**options)
            if meta:
                spec.options = Options(spec.options.given | {"meta": meta})
            return spec
        except InvalidJob as error:
            raise type(error)(f"{path}: {error}" if path else str(error)) from None

    def _options(self, request: JobRequest) -> dict[str, Any]:
        options = {
            name: value for name in _AS_GIVEN if (value := getattr(request, name)) not in (None, "")
        }
        # A planned request has 0 where the job turns its task's soft timeout off.
        options |= {
            name: None for name in ("group_limit", "soft_timeout") if options.get(name) == 0
        }
        if request.run_at:
            options["run_at"] = parse_time("run_at", request.run_at)
        if request.label:  # The refusal must name the field as the request does.
            names.key("name", request.label)
        if isinstance(delays := request.backoff, list):
            options["backoff"] = Policy(backoff=delays).delay_after
        if request.timeout is None:
            options["timeout"] = None
        elif request.timeout is not UNSET and request.timeout > 0:
            options["timeout"] = request.timeout * self._timeout_unit
        if (expires := request.expires) not in (None, ""):
            options["expires"] = parse_time("expires", expires) if type(expires) is str else expires
        if request.max_failures and request.parallel is None:
            raise InvalidJob("max_failures needs parallel")
        # A planned request's `run_at` may come from a delay, and is then not what was requested.
        start = None if self._planned else options.get("run_at")
        own = own_meta(request.use_previous_results, start)
        if meta := {**self._meta, **(request.meta or {}), **own}:
            options["meta"] = meta
        return options

    def _task(self, request: JobRequest, queue: str | None, options: dict[str, Any]) -> Spec[Any]:
        if not request.task_name:
            raise InvalidJob("task_name required")
        name, params = names.key("task_name", request.task_name), request.task_params or {}
        if self._planned:
            spec: Spec[Any] = Spec(name, **options)
            spec.payload = json.encode(params).decode()  # It is already in its stored form.
            return spec
        if self._tasks is None:
            return Spec(name, params, **options)
        known = self._tasks.get(name)
        if known is None and queue in {None, "default", *(t.queue for t in self._tasks.values())}:
            raise InvalidJob(
                f"{name} is not a valid task name - valid tasks: {self._tasks.names()}; "
                "task_name may be any other only with a queue that is not the app's own"
            )
        try:
            args = self._tasks.encode_named(name, params)
        except InvalidJob as error:
            kind = TooLarge if len(json.encode(params)) > MAX_PAYLOAD else InvalidJob
            raise kind(f"task_params: {error}") from None
        return checked_spec(name, args, (known.options if known else Options({})).updated(options))


def _flow(request: JobRequest, members: list[Spec[Any]]) -> Spec[Any]:
    if request.task_name or (request.pipeline is not None and request.parallel is not None):
        raise InvalidJob("give only one of task_name, pipeline and parallel")
    if request.task_params:
        raise InvalidJob("task_params belongs to a task, not to a flow")
    if request.pipeline is not None:
        return pipeline(members)
    return parallel(members, max_failures=request.max_failures or 0)
