"""From specs to the jobs that a store adds."""

import contextlib
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec import json, structs

from jobyard.model.definition import options_of
from jobyard.model.errors import InvalidJob
from jobyard.model.fields import ATTRIBUTES, NO_GROUP_LIMIT, JobTemplate
from jobyard.model.ids import new_id, new_ids
from jobyard.model.job_records import size_of
from jobyard.model.options import HANDED_DOWN, Options
from jobyard.model.pending import show_to_hooks
from jobyard.model.policy import Policy, StoredOptions, inherited_meta, stored_options
from jobyard.model.records import ClaimedJob, FollowUps, NewJob
from jobyard.model.specs import Spec, check_member, check_size
from jobyard.model.states import Kind, Pool
from jobyard.model.tasks import Tasks
from jobyard.model.times import micros, to_instant

_MOST_DELAYS = 20
_NEEDS = {"group_limit": "group", "debounce": "unique", "max_wait": "debounce"}
_FOLLOW_UPS = FollowUps.__struct_fields__


def plan(spec: Spec[Any], tasks: Tasks, id: str | None = None) -> list[NewJob]:
    """The spec's job, followed by its members. `id` is used unless the spec names its own."""
    if not isinstance(spec, Spec):
        raise InvalidJob(f"expected a spec, such as task.spec(), not {type(spec).__name__}")
    options = spec.options
    id = options.given.get("id") or id or new_id()
    if options.template and spec.payload and not tasks.enqueue_hooks:
        return [NewJob(id, spec.payload, options.template)]
    return _Planner(tasks).tree(spec, id)


def plan_returned(spec: Spec[Any], tasks: Tasks, parent: str) -> list[NewJob]:
    """The jobs of a spec that a task returned."""
    check_member(spec)
    return _Planner(tasks).tree(spec, new_id(), parent=parent)


def plan_on_failure(job: ClaimedJob, tasks: Tasks) -> list[NewJob]:
    """The follow-up that a known task declares, for one of its jobs that has failed."""
    spec = tasks[job.task].on_failure
    meta = inherited_meta(stored_options(job.options).meta)
    return _Planner(tasks).tree(spec, new_id(), meta=meta) if spec else []


def numbered(jobs: Sequence[NewJob]) -> list[NewJob]:
    """Replace the jobs' random ids with their indexes, so that equal specs give equal text."""
    ids: dict[str | None, str] = {job.id: str(index) for index, job in enumerate(jobs)}
    return [structs.replace(job, id=ids[job.id], parent=ids.get(job.parent)) for job in jobs]


def other_tasks_in(spec: Spec[Any], tasks: Tasks) -> set[str]:
    """The tasks that it names and the app lacks. Planning it needs their published routes."""
    pending, seen, names = [spec], set(), set()
    while pending:
        if id(one := pending.pop()) not in seen:
            seen.add(id(one))
            if one.payload is None and one.task not in tasks:
                names.add(one.task)
            pending += one.flow.members if one.flow else ()
            pending += filter(None, map(one.options.given.get, _FOLLOW_UPS))
    return names


class _Planner:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._count = self._bytes = 0

    def tree(
        self,
        spec: Spec[Any],
        id: str,
        depth: int = 1,
        *,
        parent: str | None = None,
        meta: dict[str, str] | None = None,
    ) -> list[NewJob]:
        jobs: list[NewJob] = []
        inherited = {"meta": meta} if meta else {}
        self._add(jobs, spec, NewJob(id, "", _UNPLANNED, parent), inherited, depth)
        return jobs

    def _add(
        self,
        jobs: list[NewJob],
        spec: Spec[Any],
        job: NewJob,
        inherited: dict[str, Any],
        depth: int,
    ) -> None:
        """`inherited` holds the options that its flow hands down."""
        jobs.append(job)
        job.args, options = self._resolve(spec)
        given = _with_inherited(inherited, options) if inherited else options.given
        if spec.flow:
            handed = {name: given[name] for name in HANDED_DOWN if name in given}
            own = {name: value for name, value in given.items() if name not in handed}
            if meta := inherited_meta(given.get("meta")):
                handed["meta"] = meta
            first, members = len(jobs), spec.flow.members
            for position, id in enumerate(new_ids(len(members))):
                member = NewJob(id, "", _UNPLANNED, job.id, position)
                self._add(jobs, members[position], member, handed, depth + 1)
            own["queue"] = given.get("queue") or (jobs[first].template.queue if members else None)
            job.template = self._template(spec, own, depth)
        elif inherited or (self._tasks.enqueue_hooks and given.keys() & _FOLLOW_UPS):
            job.template = self._template(spec, given, depth)
        else:
            job.template = options.template = options.template or self._template(spec, given, depth)
        if self._tasks.enqueue_hooks:
            show_to_hooks(job, self._tasks.enqueue_hooks)
        self._count += 1
        self._bytes += size_of(job.args) + len(job.template.follow_ups or "") * (depth > 1)
        check_size(self._count, self._bytes, depth - 1)

    def _resolve(self, spec: Spec[Any]) -> tuple[str, Options]:
        if spec.params is None:
            return spec.payload or "", spec.options
        tasks, own = self._tasks, spec.options.given
        args = spec.payload or tasks.encode_named(spec.task, spec.params)
        # The task's options keep a template, which must not get an alias for its name.
        if spec.task in tasks and not own and tasks[spec.task].name == spec.task:
            return args, tasks[spec.task].options
        # A planned message has settled its queue and priority, if it names the queue.
        route = None if spec.payload and "queue" in own else tasks.route_of(spec.task)
        if route is None:
            is_unrouted = tasks.published is not None and "queue" not in own
            return args, Options(own | {"unrouted": True} if is_unrouted else own)
        return args, Options(options_of(route).given | own, route.declared)

    def _template(self, spec: Spec[Any], given: dict[str, Any], depth: int) -> JobTemplate:
        expires, run_at, flow = given.get("expires"), given.get("run_at"), spec.flow
        for name, needed in _NEEDS.items():
            if given.get(name) is not None and needed not in given:
                raise InvalidJob(f"{name} needs {'a group' if needed == 'group' else needed + '='}")
        if flow and "debounce" in given:
            raise InvalidJob("a flow takes no debounce; debounce a task that returns the flow")
        # A planned message has both forms of its arguments, and has been accepted already.
        is_planned = spec.payload and spec.params is not None
        if "soft_timeout" in given and spec.task in self._tasks and not (flow or is_planned):
            self._tasks[spec.task].check_soft_timeout(given)
        debounce, max_wait = given.get("debounce"), given.get("max_wait")
        route = None if flow else self._tasks.route_of(spec.task)
        return JobTemplate(
            task=spec.task,
            queue=given.get("queue") or "default",
            priority=given.get("priority", 0),
            options=_stored_options(given),
            delay=micros(given.get("delay", 0)),
            run_at=None if run_at is None else to_instant(run_at),
            expires_in=micros(expires) if isinstance(expires, int | float) else None,
            expires_at=to_instant(expires) if isinstance(expires, datetime) else None,
            group_limit=given.get("group_limit", 1) or NO_GROUP_LIMIT,
            follow_ups=self._follow_ups(given, depth),
            kind=flow.kind if flow else Kind.TASK,
            size=len(flow.members) if flow else 0,
            max_failures=flow.max_failures if flow else 0,
            pool=route.pool if route else Pool.UNKNOWN,
            debounce=None if debounce is None else micros(debounce),
            max_wait=None if max_wait is None else micros(max_wait),
            **{name: given[name] for name in ATTRIBUTES if name in given},
        )

    def _follow_ups(self, given: dict[str, Any], depth: int) -> str | None:
        check_size(self._count, self._bytes, depth - 1)
        planned = {
            name: self.tree(given[name], new_id(), depth + 1) if given[name] else []
            for name in _FOLLOW_UPS
            if name in given
        }
        if not planned:
            return None
        text = json.encode(FollowUps(**planned)).decode()
        check_size(self._count, len(text), 0)
        return text


_UNPLANNED = JobTemplate("", "")


def _with_inherited(inherited: dict[str, Any], options: Options) -> dict[str, Any]:
    """A member's options, over those of its flow."""
    given = {name: inherited[name] for name in inherited if name not in options.declared}
    given |= options.given
    if "meta" in inherited:
        given["meta"] = inherited["meta"] | given["meta"]
    return given


def _stored_options(given: dict[str, Any]) -> str | None:
    stored = {name: given[name] for name in StoredOptions.__struct_fields__ if name in given}
    if "queue" in given:
        stored.pop("unrouted", None)
    if callable(stored.get("backoff")):
        policy = Policy(backoff=stored["backoff"])
        retries = min(_MOST_DELAYS, max(1, given.get("max_attempts", _MOST_DELAYS) - 1))
        stored["backoff"] = delays = [policy.delay_after(1)]
        # The function may cover no more attempts than its task makes.
        with contextlib.suppress(*[] if "max_attempts" in given else [LookupError, InvalidJob]):
            for attempt in range(2, retries + 1):
                delays.append(policy.delay_after(attempt))
    return json.encode(stored).decode() if stored else None
