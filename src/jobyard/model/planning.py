"""From specs to the jobs that a store adds."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from msgspec import json

from jobyard.model.definition import Definition
from jobyard.model.errors import InvalidJob
from jobyard.model.ids import new_id, new_ids
from jobyard.model.options import HANDED_DOWN, Options
from jobyard.model.policy import Policy, StoredOptions
from jobyard.model.records import FollowUps, NewJob, Profile
from jobyard.model.signature import encode_unchecked
from jobyard.model.specs import Spec, check_member, check_size
from jobyard.model.states import Kind
from jobyard.model.times import micros, to_instant

Tasks = Mapping[str, Definition]

_BACKOFF_STEPS = 20
# Not "id": a given one may belong to a removed job that has yet to stop.
_PLAIN = frozenset({"queue", "priority", *StoredOptions.__struct_fields__})
_LABELLED = _PLAIN | {"label", "description"}


def plan(spec: Spec[Any], tasks: Tasks, id: str | None = None) -> list[NewJob]:
    """The spec's job, followed by its members. `id` is used unless the spec names its own."""
    if not isinstance(spec, Spec):
        raise InvalidJob(f"expected a spec, such as task.spec(), not {type(spec).__name__}")
    options = spec.options
    id = options.given.get("id") or id or new_id()
    if options.profile and spec.payload:
        return [NewJob(id, spec.payload, options.profile)]
    return _Planner(tasks).tree(spec, id)


def plan_returned(spec: Spec[Any], tasks: Tasks, parent: str) -> list[NewJob]:
    """The jobs of a spec that a task returned."""
    check_member(spec)
    jobs = plan(spec, tasks)
    jobs[0].parent = parent
    return jobs


class _Planner:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._count = self._bytes = 0

    def tree(self, spec: Spec[Any], id: str, depth: int = 1) -> list[NewJob]:
        jobs: list[NewJob] = []
        self._add(jobs, spec, NewJob(id, "", _UNPLANNED), {}, depth)
        return jobs

    def _add(
        self, jobs: list[NewJob], spec: Spec[Any], job: NewJob, around: dict[str, Any], depth: int
    ) -> None:
        jobs.append(job)
        job.args, options = self._resolve(spec)
        given = around | options.given if around else options.given
        if spec.flow:
            handed = {name: given[name] for name in HANDED_DOWN if name in given}
            first, members = len(jobs), spec.flow.members
            for position, id in enumerate(new_ids(len(members))):
                member = NewJob(id, "", _UNPLANNED, job.id, position)
                self._add(jobs, members[position], member, handed, depth + 1)
            own = {name: value for name, value in given.items() if name not in handed}
            own["queue"] = given.get("queue") or (jobs[first].profile.queue if members else None)
            job.profile = self._profile(spec, own, depth)
        elif around:
            job.profile = self._profile(spec, given, depth)
        else:
            job.profile = options.profile = options.profile or self._profile(spec, given, depth)
        self._count += 1
        self._bytes += _size(job.args) + len(job.profile.follow_ups or "") * (depth > 1)
        check_size(self._count, self._bytes, depth - 1)

    def _resolve(self, spec: Spec[Any]) -> tuple[str, Options]:
        if spec.payload is not None:
            return spec.payload, spec.options
        params, known = spec.params or {}, self._tasks.get(spec.task)
        if known is None:
            return encode_unchecked(spec.task, params), Options(spec.options.given)
        own = spec.options.given
        options = Options(known.options.given | own) if own else known.options
        return known.signature.encode_named(params), options

    def _profile(self, spec: Spec[Any], given: dict[str, Any], depth: int) -> Profile:
        expires, run_at, flow = given.get("expires"), given.get("run_at"), spec.flow
        if "group_limit" in given and "group" not in given:
            raise InvalidJob("group_limit needs a group")
        plain = flow is None and given.keys() <= _PLAIN
        return Profile(
            task=spec.task,
            queue=given.get("queue") or "default",
            priority=given.get("priority", 0),
            options=_stored_options(given),
            label=given.get("label"),
            description=given.get("description"),
            delay=micros(given.get("delay", 0)),
            run_at=None if run_at is None else to_instant(run_at),
            expires_in=micros(expires) if isinstance(expires, int | float) else None,
            expires_at=to_instant(expires) if isinstance(expires, datetime) else None,
            group=given.get("group"),
            group_limit=given.get("group_limit", 1),
            unique=given.get("unique"),
            follow_ups=self._follow_ups(given, depth),
            kind=flow.kind if flow else Kind.TASK,
            size=len(flow.members) if flow else 0,
            max_failures=flow.max_failures if flow else 0,
            plain=plain,
            labelled=not plain and flow is None and given.keys() <= _LABELLED,
        )

    def _follow_ups(self, given: dict[str, Any], depth: int) -> str | None:
        check_size(self._count, self._bytes, depth - 1)
        planned = {
            name: self.tree(given[name], new_id(), depth + 1)
            for name in FollowUps.__struct_fields__
            if name in given
        }
        if not planned:
            return None
        text = json.encode(FollowUps(**planned)).decode()
        check_size(self._count, len(text), 0)
        return text


_UNPLANNED = Profile("", "")


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _stored_options(given: dict[str, Any]) -> str | None:
    stored = {name: given[name] for name in StoredOptions.__struct_fields__ if name in given}
    if callable(stored.get("backoff")):
        policy = Policy(backoff=stored["backoff"])
        retries = min(_BACKOFF_STEPS, max(1, given.get("max_attempts", _BACKOFF_STEPS) - 1))
        stored["backoff"] = [policy.delay_after(attempt + 1) for attempt in range(retries)]
    return json.encode(stored).decode() if stored else None
