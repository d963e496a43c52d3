"""A Jobyard task for each Celery task."""

import contextlib
from functools import cache, partial
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded
from celery.utils.time import rate
from msgspec import structs

from jobyard.client.context import current
from jobyard.client.resources import Resource
from jobyard.contrib.celery import messages
from jobyard.contrib.celery.revocations import Revocations
from jobyard.contrib.celery.running import REPORT, REPORTS, TaskExecutor, report
from jobyard.model.definition import Definition
from jobyard.model.specs import Spec


class CeleryDefinition(Definition):
    """It has Celery's defaults: one attempt, no time limit, and no rerun without `acks_late`."""

    soft_timeout_error = SoftTimeLimitExceeded

    def __init__(self, task: Any, revocations: Revocations, process: Resource[None]) -> None:
        self.executor = cache(partial(TaskExecutor, task, revocations))

        def run(args: Any = (), kwargs: Any = None, celery: Any = None) -> Any:
            """The parameters say what a job may hold. The executor reads them from the job."""
            process.get()
            return self.executor().run(current())

        queue = messages.queue_name(queue_of(task))
        options: dict[str, Any] = {
            "queue": queue,
            "max_attempts": 1,
            "timeout": None,
            **messages.time_limits(task.time_limit, task.soft_time_limit),
            "on_failure": Spec(REPORT),
        }
        # Celery's own tasks carry a canvas on, which would be lost with them.
        rerun = bool(task.acks_late) or task.name.startswith("celery.")
        super().__init__(run, task.app.jobyard.tasks.codecs, options, name=task.name, rerun=rerun)
        self.rate = _rate_of(task.rate_limit) if messages.has_rate_limit(task) else None
        self.route = structs.replace(self.route, has_rate=bool(self.rate))

    def decode_call(self, text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), {}

    def encode_result(self, value: Any) -> str:
        return str(value)


def declare(celery_app: Any, process: Resource[None]) -> None:
    app = celery_app.jobyard
    revocations = Revocations(app)
    for name, task in celery_app.tasks.items():
        if not isinstance(app.tasks.get(name), CeleryDefinition):
            app.tasks.add(CeleryDefinition(task, revocations, process))
    if REPORT not in app.tasks:
        app.task(name=REPORT, queue=REPORTS, keep_result=False)(report)
    app.registry.extra_queues.update(map(messages.queue_name, celery_app.amqp.queues))


def queue_of(task: Any) -> str:
    """Where a call that gives no options goes. A router may need the call's arguments."""
    given = {"queue": queue} if (queue := getattr(task, "queue", None)) else {}
    with contextlib.suppress(Exception):
        return str(task.app.amqp.router.route(given, task.name, (), {}, task)["queue"].name)
    return str(task.app.conf.task_default_queue)


def _rate_of(limit: str | float | None) -> tuple[int, float] | None:
    """Return the starts per window, and its seconds: about one, or the gap between two starts."""
    if not (per_second := rate(limit)):
        return None
    starts = max(1, round(per_second))
    return starts, starts / per_second
