"""Retrying, cancelling and removing in bulk: the jobs that are chosen, and the effect on them."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from jobyard.client.control import APPLIES_TO
from jobyard.model.errors import InvalidJob
from jobyard.model.fields import Phase, StoredJob
from jobyard.model.specs import MAX_JOBS
from jobyard.model.states import State
from jobyard.server.operations.jobs import flows_above, read_jobs
from jobyard.server.operations.selection import Selection, size_of
from jobyard.server.operations.service import Service
from jobyard.stores.contract import Action, Store

DONE: dict[Action, str] = {"retry": "retried", "cancel": "cancelled", "remove": "removed"}

_BATCH = 250
_PAGE = 200
_MOST_READS = 500
_MOST_BYTES = 32 * 2**20


class Effect(Struct, array_like=True):
    """What an action does to some jobs and, if they are flows, to their members."""

    jobs: int = 0
    members: int = 0
    """How many members, at any depth, the action applies to."""
    running: int = 0
    follow_ups: int = 0
    """How many of the jobs and members have follow-ups that the action leads to."""
    is_exact: bool = True
    """False if a flow was too large to read whole, so that there may be more of each."""

    def add(self, other: "Effect") -> None:
        self.jobs += other.jobs
        self.members += other.members
        self.running += other.running
        self.follow_ups += other.follow_ups
        self.is_exact &= other.is_exact


def action_named(name: str | None) -> Action:
    for action in APPLIES_TO:
        if action == name:
            return action
    raise InvalidJob(f"the action must be one of {', '.join(APPLIES_TO)}")


def actions_for(states: Sequence[State]) -> list[Action]:
    return [name for name, fit in APPLIES_TO.items() if not states or set(states) & set(fit)]


def needs_whole_flow(action: Action, job: StoredJob) -> bool:
    return action == "remove" and job.parent is not None


def can_retry(job: StoredJob, above: Iterable[StoredJob]) -> bool:
    """False if the store is sure to refuse. `above` are the flows that hold it, nearest first."""
    if job.state not in APPLIES_TO["retry"]:
        return False
    for flow in above:
        if job.position < flow.first_member:  # Its caller has had its outcome.
            return False
        if flow.state not in APPLIES_TO["retry"]:
            return flow.state is not State.COMPLETED and flow.phase is not Phase.CANCELLING
        job = flow
    return True


def path_above(job: StoredJob, known: Mapping[str, StoredJob]) -> Iterator[StoredJob]:
    while job.parent and job.parent in known:
        job = known[job.parent]
        yield job


def effect_of(store: Store, action: Action, job: StoredJob) -> Effect:
    """Count what the action would do to a job, reading a bounded number of its members."""
    effect, unread = Effect(jobs=1), deque[tuple[str, int]]()
    sizes: list[int] = []

    def note(one: StoredJob) -> None:
        effect.running += one.state is State.RUNNING
        effect.follow_ups += one.has_follow_ups and (action == "retry" or not one.state.final)
        first = 0 if action == "remove" else one.first_member
        unread.extend((one.id, start) for start in range(first, one.size, _PAGE))
        sizes.append(one.size)

    note(job)
    seen = reads = size = 0
    while unread and seen < MAX_JOBS and reads < _MOST_READS and size < _MOST_BYTES:
        members = store.queries.children(*unread.popleft(), _PAGE)
        seen, reads, size = seen + len(members), reads + 1, size + sum(map(size_of, members))
        for member in members:
            if member.state in APPLIES_TO[action]:
                note(member)
    # Every member is removed, so those that were not read can be counted too.
    effect.members = sum(sizes) if action == "remove" else len(sizes) - 1
    effect.is_exact = not unread
    return effect


class Batch(NamedTuple):
    jobs: list[tuple[StoredJob, Effect]]
    refused: int
    """How many members were left out: they need their whole flow, or it has moved on."""
    cursor: int | None
    """The `seq` after which to go on, or None if that was all."""


class Choice(Struct, dict=True):
    """An action, and the jobs chosen for it: some that were picked, or all that match filters."""

    action: Action
    asked_at: int
    filters: dict[str, str] = {}
    picked: dict[str, int] | None = None
    """When each job was created, by its id, since a new job may take the id of a removed one."""

    @cached_property
    def selection(self) -> Selection | None:
        asked = Selection.of(self.filters, self.asked_at)
        return asked.narrowed(APPLIES_TO[self.action], self.asked_at + 1)

    def batch(self, service: Service, after: int | None, deadline: float) -> Batch:
        """The next jobs, oldest first, so that a flow comes before its members.

        A member whose flow is chosen too is part of that flow's effect, and is not listed.
        """
        records, cursor = self._read(service, after)
        records = list(filter(self._includes, records))
        known = {job.id: job for job in (*records, *flows_above(service, records))}
        jobs, refused = [], 0
        for job in records:
            if self.action == "retry" and not can_retry(job, path_above(job, known)):
                refused += 1
                continue
            if self._goes_with_its_flow(job, known):
                continue
            if needs_whole_flow(self.action, job):
                refused += 1
                continue
            jobs.append((job, effect_of(service.store, self.action, job)))
            if job.size and job is not records[-1] and time.monotonic() > deadline:
                return Batch(jobs, refused, job.seq)
        return Batch(jobs, refused, cursor)

    def _read(self, service: Service, after: int | None) -> tuple[list[StoredJob], int | None]:
        if self.picked is not None:
            found = sorted(read_jobs(service, self.picked), key=lambda job: job.seq)
            return [job for job in found if after is None or job.seq > after], None
        if self.selection is None:
            return [], None
        scan = self.selection.scan(service, after, _BATCH)
        return list(scan), scan.cursor

    def _includes(self, job: StoredJob) -> bool:
        return (
            self.selection is not None
            and self.selection.matches(job)
            and (job.finished_at or 0) <= self.asked_at
            and (self.picked is None or self.picked.get(job.id) == job.created_at)
        )

    def _goes_with_its_flow(self, job: StoredJob, known: dict[str, StoredJob]) -> bool:
        flows = path_above(job, known)
        return any(self._includes(one) and not needs_whole_flow(self.action, one) for one in flows)
