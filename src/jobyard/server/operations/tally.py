"""Counting failed jobs by task and error type, in bounded steps.

The caller keeps the tally between steps, so any replica can take the next one.
"""

from time import monotonic

from msgspec import DecodeError, Struct, json

from jobyard.model.errors import InvalidJob
from jobyard.model.fields import StoredJob
from jobyard.model.records import Query
from jobyard.model.states import State
from jobyard.server.operations.bulk import can_retry, needs_whole_flow, path_above
from jobyard.server.operations.jobs import flows_above
from jobyard.server.operations.selection import FIRST_STEP, Scan, last_error
from jobyard.server.operations.service import Service

_STEP_SECONDS = 0.4
_BATCH = 1000
_MOST_KINDS = 200
_MESSAGE = 200


class Cluster(Struct, array_like=True):
    """The failures of one task with one type of error."""

    task: str
    type: str
    start: int | None
    """A cursor from which a list finds them at once."""
    first_at: int
    latest_at: int = 0
    latest_id: str = ""
    queue: str = ""
    message: str = ""
    count: int = 0
    retryable: int = 0
    removable: int = 0
    members: int = 0
    flow: str | None = None
    """The id of the newest member's flow."""


class Tally(Struct):
    clusters: list[Cluster] = []
    counted: int = 0
    flows: int = 0
    """How many are flows that failed through a member. Only that member is in a cluster."""
    others: int = 0
    """How many are of kinds that there was no room for."""
    cursor: int | None = None
    """Where counting goes on. After a step, None means that it has reached the end."""

    def count(self, service: Service) -> None:
        """Take one step, newest first."""
        deadline = monotonic() + _STEP_SECONDS
        most = FIRST_STEP if self.cursor is None else _BATCH
        while True:
            scan = Scan(service, Query(states=[State.FAILED]), self.cursor, most)
            self._add(service, list(scan))
            is_first, self.cursor = self.cursor is None, scan.cursor
            if is_first or self.cursor is None or monotonic() > deadline:
                break
        self.clusters.sort(key=lambda one: (-one.count, one.task, one.type))

    def _add(self, service: Service, jobs: list[StoredJob]) -> None:
        known = {job.id: job for job in (*jobs, *flows_above(service, jobs))}
        clusters = {(one.task, one.type): one for one in self.clusters}
        self.counted += len(jobs)
        for job in jobs:
            error, at = last_error(job), job.finished_at or job.created_at
            kind = job.task, error.type if error else ""
            if job.is_flow and kind[1] == "FlowFailed":
                self.flows += 1
                continue
            if kind not in clusters and len(clusters) >= _MOST_KINDS:
                self.others += 1
                continue
            if kind not in clusters:
                clusters[kind] = Cluster(*kind, self.cursor and job.seq + 1, at)
            one = clusters[kind]
            one.count += 1
            one.retryable += can_retry(job, path_above(job, known))
            one.removable += not needs_whole_flow("remove", job)
            one.members += job.parent is not None
            one.flow, one.first_at = one.flow or job.parent, min(one.first_at, at)
            if at > one.latest_at:
                one.latest_at, one.latest_id, one.queue = at, job.id, job.queue
                one.message = error.message[:_MESSAGE] if error else ""
        self.clusters = list(clusters.values())

    def encode(self) -> str:
        return json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> "Tally":
        try:
            return json.decode(text, type=cls)
        except DecodeError:
            raise InvalidJob("this count is damaged; open the page again") from None
