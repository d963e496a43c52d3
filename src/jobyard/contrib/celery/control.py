"""Celery's remote control, answered from the store."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from celery import states
from celery.app import control
from celery.utils.functional import maybe_list
from celery.utils.nodenames import nodename
from msgspec import json

from jobyard.app import App
from jobyard.client import listing
from jobyard.contrib.celery import messages, results, revocations
from jobyard.contrib.celery.running import REPORT, REPORTS
from jobyard.contrib.celery.transactions import after_commit
from jobyard.model.fields import StoredJob
from jobyard.model.info import WorkerInfo
from jobyard.model.planning import plan
from jobyard.model.records import Declared, Query, Route
from jobyard.model.specs import Spec
from jobyard.model.states import State
from jobyard.model.times import DAY, SECOND

_PAGE = 500
_WAITING = [State.READY, State.SCHEDULED, State.BLOCKED]
_PLACEHOLDER = "jobyard.celery.revoked"

Answer = Callable[[WorkerInfo], Any]


class Control(control.Control):
    def broadcast(
        self,
        command: str,
        arguments: dict[str, Any] | None = None,
        destination: list[str] | None = None,
        reply: bool = False,
        callback: Callable[[Any], object] | None = None,
        limit: int | None = None,
        **_: Any,
    ) -> list[dict[str, Any]] | None:
        """A command is carried out here, once, and then answered for each living worker."""
        if command not in _COMMANDS:
            raise NotImplementedError(
                f"Jobyard has no counterpart of the command {command!r}; "
                f"it answers {', '.join(_COMMANDS)}"
            )
        answer = _COMMANDS[command](self.app, **arguments or {})
        if not reply:
            return None
        nodes = _nodes(self.app.jobyard)
        names = [name for name in nodes if not destination or name in maybe_list(destination)]
        replies = [{name: answer(nodes[name])} for name in names[:limit]]
        if callback:
            for one in replies:
                callback(one)
        return replies


def _nodes(app: App) -> dict[str, WorkerInfo]:
    """The oldest worker on a host has Celery's default name, which health checks use."""
    nodes: dict[str, WorkerInfo] = {}
    for worker in sorted(app.workers(), key=lambda one: one.started_at):
        name = nodename("celery", worker.host)
        nodes[nodename(f"celery-{worker.id}", worker.host) if name in nodes else name] = worker
    return nodes


def _celery_jobs(app: App, **filters: Any) -> Iterator[list[StoredJob]]:
    """Page by page, without the app's native jobs."""
    for page in listing.pages(app.store, Query(**filters), _PAGE):
        yield [job for job in page if messages.is_message(job.args)]


def _running(app: App) -> list[tuple[StoredJob, messages.Message]]:
    pages = _celery_jobs(app, states=[State.RUNNING])
    return [(job, messages.decode(job.args)) for jobs in pages for job in jobs]


def _cancel_waiting(app: App, ids: list[str]) -> list[str]:
    verdicts = app.store.transitions.control("cancel_waiting", ids)
    return [id for id, verdict in zip(ids, verdicts, strict=True) if verdict]


def purge(app: App, queue: str) -> int:
    count = 0
    for jobs in _celery_jobs(app, states=_WAITING, queue=queue):
        app.remove(ids := _cancel_waiting(app, [job.id for job in jobs]))
        count += len(ids)
    return count


def _revoke(celery_app: Any, task_id: Any, terminate: bool = False, **_: Any) -> Answer:
    ids = [str(id) for id in maybe_list(task_id)]
    after_commit(celery_app.jobyard, partial(_revoke_ids, celery_app, ids, terminate))
    return lambda _: {"ok": f"tasks {set(ids)} flagged as revoked"}


def _revoke_ids(celery_app: Any, ids: list[str], terminate: bool) -> None:
    app = celery_app.jobyard
    # A task that is yet to be published finds its id taken, by a job that is cancelled.
    _add(app, [Spec(_PLACEHOLDER, id=id, delay=DAY / SECOND) for id in ids])
    cancelled = set(_cancel_waiting(app, ids))
    jobs = {job.id: job for job in app.store.queries.get(ids, with_args=False)}
    others = [id for id in ids if id not in cancelled]
    revocations.add_ids(app, others, revocations.SHORT_LIFETIME)
    for id in others:  # Later jobs have it as their label.
        pages = _celery_jobs(app, states=[*_WAITING, State.RUNNING], label=id)
        later = {job.id: job for page in pages for job in page}
        jobs |= later
        cancelled.update(_cancel_waiting(app, list(later)) if later else ())
    active = [job for job in jobs.values() if not (job.id in cancelled or job.state.final)]
    revocations.add_ids(app, [job.label or job.id for job in active], revocations.LONG_LIFETIME)
    for id in cancelled:
        _mark_as_revoked(celery_app, jobs[id].label or id)
    _report(app, [id for id in cancelled if jobs[id].task != _PLACEHOLDER], terminated=False)
    _terminate(app, active if terminate else [])


def _mark_as_revoked(celery_app: Any, id: str) -> None:
    """Callers see this at once, although a worker has yet to send the signal."""
    backend = celery_app.backend
    if isinstance(backend, results.StoreBackend):
        return  # It reads the job's state.
    if backend.get_state(id) in (states.PENDING, states.RETRY):
        backend.mark_as_revoked(id, "revoked")


def _terminate(app: App, jobs: list[StoredJob]) -> None:
    verdicts = app.cancel([job.id for job in jobs])
    _report(app, [id for id in verdicts if verdicts[id]], terminated=True)


def _report(app: App, ids: list[str], *, terminated: bool) -> None:
    _add(app, [Spec(REPORT, {"id": id, "terminated": terminated}, queue=REPORTS) for id in ids])


def _add(app: App, specs: list[Spec[Any]]) -> None:
    """Unlike an enqueue, it does not follow Django's transaction, as the cancels cannot."""
    for start in range(0, len(specs), _PAGE):
        jobs = [job for spec in specs[start : start + _PAGE] for job in plan(spec, app.tasks)]
        app.store.transitions.add(jobs, waive_capacity=True)


def _revoke_by_stamped_headers(
    celery_app: Any, headers: dict[str, Any], terminate: bool = False, **_: Any
) -> Answer:
    def matches(stamps: dict[str, Any]) -> bool:
        pairs = ((maybe_list(stamps.get(name)), maybe_list(headers[name])) for name in headers)
        return any(one in (wanted or ()) for own, wanted in pairs for one in own or ())

    app = celery_app.jobyard
    after_commit(app, partial(revocations.add_stamps, app, headers))
    if not terminate:
        return lambda _: {"ok": f"headers {headers} flagged as revoked, but not terminated"}
    _terminate(app, [job for job, one in _running(app) if matches(one.headers.get("stamps") or {})])
    return lambda _: {"ok": f"headers {headers} revoked"}


def _active(celery_app: Any, safe: bool = False) -> Answer:
    app = celery_app.jobyard
    running, names = _running(app), {one.id: name for name, one in _nodes(app).items()}

    def describe(job: StoredJob, message: messages.Message) -> dict[str, Any]:
        headers, arguments = message.headers, json.decode(job.args)
        return {
            "id": headers.get("id", job.id),
            "name": headers.get("shadow") or job.task,
            "type": job.task,
            "args": headers.get("argsrepr") if safe else arguments.get("args", []),
            "kwargs": headers.get("kwargsrepr") if safe else arguments.get("kwargs", {}),
            "hostname": names.get(job.worker or ""),
            "time_start": (job.started_at or 0) / SECOND,
            "acknowledged": True,
            "delivery_info": message.properties.get("delivery_info", {}),
            "worker_pid": None,
        }

    return lambda worker: [describe(*one) for one in running if one[0].worker == worker.id]


def _registered(celery_app: Any, builtins: bool = False, **_: Any) -> Answer:
    metadata = celery_app.jobyard.store.metadata
    digests = {one.id: json.decode(one.info).get("manifest") for one in metadata.workers()}
    manifests = json.decode(metadata.declared_text(Declared.MANIFESTS) or "{}")
    hidden = ("jobyard.",) if builtins else ("jobyard.", "celery.")

    def names(worker: WorkerInfo) -> list[str]:
        routes: dict[str, Route] = manifests.get(digests.get(worker.id), {}).get("routes", {})
        return sorted(name for name in routes if not name.startswith(hidden))

    return names


_COMMANDS: dict[str, Callable[..., Answer]] = {
    "ping": lambda *_, **__: lambda _: {"ok": "pong"},
    "active": _active,
    "registered": _registered,
    "revoke": _revoke,
    "revoke_by_stamped_headers": _revoke_by_stamped_headers,
}
