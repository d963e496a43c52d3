"""Publishing: a kombu transport whose messages become jobs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from amqp.protocol import queue_declare_ok_t
from kombu import Connection
from kombu.exceptions import OperationalError
from kombu.transport import virtual

from jobyard.app import App
from jobyard.client.job import Job
from jobyard.contrib.celery import control, internals, messages, running
from jobyard.contrib.celery.messages import Message
from jobyard.model.errors import ConfigurationError, InvalidJob, StoreUnavailable
from jobyard.model.specs import Spec


def replace_broker(celery_app: Any) -> None:
    channel = type("Channel", (Channel,), {"celery_app": celery_app})
    transport = type("Transport", (Transport,), {"Channel": channel})

    def connect(own: Callable[..., Any], url: str | None = None, **options: Any) -> Any:
        conf = celery_app.conf
        if url and url not in (conf.broker_read_url, conf.broker_write_url):
            return own(url, **options)  # The project also talks to another broker.
        return Connection(transport=transport)

    for name in ("connection_for_read", "connection_for_write"):
        setattr(celery_app, name, partial(connect, getattr(celery_app, name)))


class Channel(virtual.Channel):
    """kombu does the routing, through direct and topic exchanges."""

    celery_app: Any
    body_encoding = None
    default_priority = None
    do_restore = False
    _has_bound_queues = False

    def basic_publish(self, message: Any, exchange: str, routing_key: str, **_: Any) -> None:
        if "task" not in message["headers"]:
            if routing_key == "task.sent":  # The worker names this setting as it starts.
                return
            raise NotImplementedError(
                "Jobyard carries only tasks, in protocol 2, so this message to "
                f"{exchange or routing_key!r} has nowhere to go"
            )
        properties = message["properties"]
        properties["delivery_info"].update(exchange=exchange, routing_key=routing_key)
        parts = (message[name] for name in ("body", "content-type", "content-encoding", "headers"))
        one = Message._make((*parts, properties))
        try:
            for queue in self._queues_for(exchange, routing_key) if exchange else [routing_key]:
                publish(self.celery_app, one, queue)
        except StoreUnavailable as error:  # Projects catch this. The store has retried already.
            raise OperationalError(str(error)) from error

    def _queues_for(self, exchange: str, routing_key: str) -> list[str]:
        if not self._has_bound_queues:
            for queue in self.celery_app.amqp.queues.values():
                queue(self).declare()
            self._has_bound_queues = True
        kind = self.typeof(exchange)
        if kind.type == "fanout":
            raise NotImplementedError(f"Jobyard gives a job to one worker, and {exchange!r} to all")
        table = self.get_table(exchange) if exchange in self.state.exchanges else []
        if queues := kind.lookup(table, exchange, routing_key, None):
            return sorted(queues)
        raise InvalidJob(f"no queue is bound to {exchange!r} with the routing key {routing_key!r}")

    def queue_declare(self, queue: str | None = None, passive: bool = False, **_: Any) -> Any:
        """Only a passive declaration counts the jobs, so that publishing need not."""
        app, name = self.celery_app.jobyard, messages.queue_name(queue or "")
        return queue_declare_ok_t(queue, app.queue(name).stats().ready if passive else 0, 0)

    def queue_purge(self, queue: str, **_: Any) -> int:
        return control.purge(self.celery_app.jobyard, messages.queue_name(queue))

    def basic_consume(self, *_: Any, **__: Any) -> None:
        raise ConfigurationError("this Celery app is attached to Jobyard; run `jobyard worker`")

    basic_get = basic_consume


class Transport(virtual.Transport):
    driver_type = driver_name = "jobyard"


def publish(celery_app: Any, message: Message, queue: str) -> None:
    options = messages.job_options(celery_app, message, queue)
    enqueue = partial(_enqueue, celery_app, message, options)
    if not running.takes_over(message, options, enqueue):
        enqueue()


def _enqueue(celery_app: Any, message: Message, options: dict[str, Any]) -> None:
    app, headers = celery_app.jobyard, message.headers
    task, id = headers["task"], str(headers["id"])
    options = options | {"id": id, "run_at": messages.eta_of(celery_app, message)}
    if _has_rate_limit(celery_app, task):
        options |= {"group": task, "group_limit": None}
    # A spool or a broker cannot say that the id is taken, as that of one of these may well be.
    if app.backend.fallback and (headers.get("retries") or headers.get("replaced_task_nesting")):
        options |= {"id": None, "label": id}
    spec = messages.spec_of(task, message, options)
    job = app.enqueue(spec)
    if job.created is None and hasattr(job, "stored_as"):  # It waits for Django's commit.
        from django.db import transaction

        transaction.on_commit(partial(_again_if_taken, app, job, spec), app.backend.database)
    else:
        _again_if_taken(app, job, spec)


def _again_if_taken(app: App, job: Job[Any], spec: Spec[Any]) -> None:
    """Celery runs each message, although `replace` and `task_id=` can give two the same id."""
    if job.created is False:
        app.enqueue(spec.using(id=None, label=job.id))


def _has_rate_limit(celery_app: Any, name: str) -> bool:
    if task := internals.known_task(celery_app, name):
        return messages.has_rate_limit(task)
    app = celery_app.jobyard
    if app.enqueuer.lacks_routes(Spec(name)):
        app.enqueuer.learn_routes()
    route = app.tasks.route_of(name)
    return bool(route and route.has_rate)
