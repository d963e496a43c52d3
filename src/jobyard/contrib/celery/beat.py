"""Celery's periodic tasks, as schedules that any worker fires."""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any

from celery import schedules, signals
from celery.app.defaults import DEFAULTS
from celery.utils.functional import maybe_list
from kombu import serialization

from jobyard.contrib.celery import internals, messages
from jobyard.model.errors import InvalidJob
from jobyard.model.schedules import Schedule
from jobyard.model.specs import Spec

_CLEAN_UP = "celery.backend_cleanup"
_OPTIONS = {"queue", "priority", "countdown", "expires", "headers", "link", "link_error"}
_OPTIONS |= {"time_limit", "soft_time_limit", "ignore_result", "shadow", "serializer"}
_FIELDS = {"minute": 60, "hour": 24, "day_of_month": 31, "month_of_year": 12, "day_of_week": 7}


def declare(celery_app: Any) -> None:
    celery_app.jobyard.registry.schedules.update(translated(celery_app)[0])


def translated(celery_app: Any) -> tuple[dict[str, Schedule], dict[str, str]]:
    """The schedules by name, and why each other entry is left to `celery beat`."""
    entries, done, left = dict(celery_app.conf.beat_schedule or {}), {}, {}
    if celery_app.conf.result_expires and not celery_app.backend.supports_autoexpire:
        entries.setdefault(_CLEAN_UP, {"task": _CLEAN_UP, "schedule": schedules.crontab(0, 4)})
    if celery_app.conf.beat_scheduler != DEFAULTS["beat_scheduler"]:
        return {}, dict.fromkeys(entries, "the project has a beat_scheduler of its own")
    for name, entry in entries.items():
        try:
            spec, timing = _spec_of(celery_app, entry), _timing_of(celery_app, entry)
            done[name] = Schedule(name, spec, **timing, catch_up=1, tasks=celery_app.jobyard.tasks)
        except InvalidJob as error:
            left[name] = str(error)
    return done, left


def _timing_of(celery_app: Any, entry: Mapping[str, Any]) -> dict[str, Any]:
    schedule = schedules.maybe_schedule(entry["schedule"], entry.get("relative", False))
    if getattr(schedule, "nowfun", None):
        raise InvalidJob("it has a nowfun")
    if type(schedule) is schedules.schedule and not schedule.relative:
        return {"cron": None, "every": schedule.run_every, "tz": "UTC"}
    if type(schedule) is not schedules.crontab:
        raise InvalidJob("it is neither a plain interval nor a crontab")
    *fields, weekdays = (
        "*"
        if len(values := getattr(schedule, name)) == size
        else ",".join(map(str, sorted(values)))
        for name, size in _FIELDS.items()
    )
    both = "+" if "*" not in (fields[2], weekdays) else ""  # Celery needs both days to match.
    return {
        "cron": f"{' '.join(fields)} {both}{weekdays}",
        "every": None,
        "tz": str(celery_app.timezone),
    }


def _spec_of(celery_app: Any, entry: Mapping[str, Any]) -> Spec[Any]:
    """Its message has no id, so that each tick's task has that of its job."""
    name, given = entry["task"], dict(entry.get("options") or {})
    args, kwargs = entry.get("args") or (), entry.get("kwargs") or {}
    if unknown := given.keys() - _OPTIONS:
        raise InvalidJob(f"it has the option {min(unknown)}")
    if any(map(callable, (*args, *kwargs.values()))):
        raise InvalidJob("it works out an argument at each tick")
    task = internals.known_task(celery_app, name)
    for option in ("queue", "priority", "serializer", "expires"):
        if (value := getattr(task, option, None)) is not None:
            given.setdefault(option, value)
    given = celery_app.amqp.router.route(given, name, args, kwargs, task)
    if "queue" not in given or isinstance(given.get("expires"), datetime):
        raise InvalidJob("it names no queue, or expires at a fixed time")
    embed = {
        "callbacks": maybe_list(given.get("link")),
        "errbacks": maybe_list(given.get("link_error")),
    }
    serializer = given.get("serializer") or celery_app.conf.task_serializer
    content_type, encoding, body = serialization.dumps((args, kwargs, embed), serializer)
    headers = {option: given[option] for option in ("ignore_result", "shadow") if option in given}
    headers["timelimit"] = [given.get("time_limit"), given.get("soft_time_limit")]
    headers |= given.get("headers") or {}
    message = messages.Message(
        body, content_type, encoding, headers, {"priority": given.get("priority")}
    )
    options = messages.job_options(celery_app, message, given["queue"].name)
    options |= {"delay": given.get("countdown"), "expires": given.get("expires")}
    if task and messages.has_rate_limit(task):
        options |= {"group": name, "group_limit": None}
    return messages.spec_of(name, message, options)


def leave_schedules_to_workers(celery_app: Any) -> None:
    """A `celery beat` process fires only what workers do not, so that nothing ticks twice."""

    def unless_declared(
        apply: Callable[..., Any], names: set[str], entry: Any, **more: Any
    ) -> None:
        if entry.name not in names:
            apply(entry, **more)

    def on_start(sender: Any, **_: Any) -> None:
        if sender.app is celery_app:
            names, scheduler = set(translated(celery_app)[0]), sender.scheduler
            scheduler.apply_entry = partial(unless_declared, scheduler.apply_entry, names)

    signals.beat_init.connect(on_start, weak=False)
