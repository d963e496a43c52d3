"""The flags that several commands share."""

import sys
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import Parameter, validators
from msgspec import json

from jobyard.app import App
from jobyard.cli.target import FLAG_ONLY, Target
from jobyard.model.errors import InvalidJob
from jobyard.model.limits import limit_values
from jobyard.model.names import suggestion
from jobyard.model.specs import Spec

Rows = Annotated[int, Parameter(alias="-n", validator=validators.Number(gte=0, lte=sys.maxsize))]
After = Annotated[str | None, Parameter(help="List those whose names follow this."), FLAG_ONLY]
Name = Annotated[str, FLAG_ONLY]
Params = Annotated[str, Parameter(name="JSON"), FLAG_ONLY]
# A limit is text, so that it can be "off". A worker's $JOBYARD_CONCURRENCY must not become one.
Limit = Annotated[str, Parameter(metavar="N"), FLAG_ONLY]


def limits_of(**given: str) -> dict[str, Any]:
    """The limits that were given. They are checked now, before a --reset has changed anything."""
    return limit_values(_numbers(**given))


def _numbers(**given: str) -> dict[str, Any]:
    return {name: _number(name, text) for name, text in given.items() if text}


def _number(name: str, text: str) -> float | None:
    if text.lower() in ("off", "none"):
        return None
    is_seconds = name in ("per", "group_per", "soft_timeout")
    try:
        return float(text) if is_seconds else int(text)
    except ValueError:
        flag, kind = name.replace("_", "-"), "number" if is_seconds else "whole number"
        raise InvalidJob(f'--{flag} takes a {kind} or "off", not {text!r}') from None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class JobFlags:
    queue: Annotated[str | None, Parameter(alias="-q")] = None
    """The default is the task's own."""
    priority: int | None = None
    delay: float | None = None
    """Seconds before it is due."""
    group: str | None = None
    group_limit: Limit = ""
    """Jobs of its group in flight at once, or "off" for no limit."""
    unique: str | None = None
    debounce: Annotated[float | None, FLAG_ONLY] = None
    """Seconds to wait for another enqueue with this --unique key, whose arguments win."""
    max_wait: Annotated[float | None, FLAG_ONLY] = None
    """Seconds after the first enqueue at which --debounce stops delaying the job."""
    soft_timeout: Limit = ""
    """Seconds after which SoftTimeout is raised in the job, or "off"."""
    label: str | None = None

    def spec(self, task: str, params: str, id: str | None = None) -> Spec[Any]:
        try:
            arguments = json.decode(params, type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise InvalidJob(
                f'the arguments must be a JSON object such as {{"n": 1}}: {error}'
            ) from None
        options = asdict(self)
        limits = _numbers(**{name: options.pop(name) for name in ("group_limit", "soft_timeout")})
        return Spec(task, arguments, id=id, **options, **limits)


DEFAULT_JOB = JobFlags()


def check_task(target: Target, app: App, spec: Spec[Any]) -> None:
    """Refuse a task that the named app lacks, unless a queue says that another program has it."""
    if target.app and "queue" not in spec.options.given and spec.task not in app.tasks:
        hint = suggestion(spec.task, app.tasks)
        raise InvalidJob(f"{target.app} has no task {spec.task!r}{hint}")
