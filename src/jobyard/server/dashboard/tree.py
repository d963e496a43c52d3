"""The part of a flow that fits on a page."""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import islice

from jobyard.model.fields import StoredJob
from jobyard.model.records import Query
from jobyard.model.states import State
from jobyard.server.dashboard.rows import JobRow, row_of
from jobyard.server.operations import Service, jobs
from jobyard.server.operations.bulk import can_retry
from jobyard.server.operations.selection import Scan

_MOST_ANCESTORS = 12
_MOST_OPENED = 25
_FIRST_MEMBERS = 10
_NOTABLE_MEMBERS = 10
_MOST_COUNTED = 500
_UNFINISHED = tuple(state for state in State if not state.final)
_UNSUCCESSFUL = (State.FAILED, State.CANCELLED)


@dataclass
class Node:
    """A job in the tree, with those of its members that are shown."""

    row: JobRow
    above: list[StoredJob] = field(default_factory=list)
    """The flows that hold it, nearest first."""
    members: list["Node"] = field(default_factory=list)
    counts: dict[tuple[State, ...], int] = field(default_factory=dict)
    """How many members are in each set of states, if there are too many to list."""

    @property
    def hidden(self) -> int:
        return self.row.job.size - len(self.members)

    @property
    def can_retry(self) -> bool:
        return can_retry(self.row.job, self.above)


def tree_around(service: Service, record: StoredJob) -> Node:
    """The tree of the job's flow. It holds the path to the job, and favours failed members."""
    path = [record, *islice(jobs.flows_above(service, [record]), _MOST_ANCESTORS)]
    on_path = {one.parent: one for one in path[:-1]}
    root = Node(row_of(path[-1]))
    unopened, opened = deque([root]), 0
    while unopened and opened < _MOST_OPENED:
        node = unopened.popleft()
        flow = node.row.job
        members = _members(service, flow)
        if next_on_path := on_path.get(flow.id):
            members[next_on_path.position] = next_on_path
        above = [flow, *node.above]
        node.members = [Node(row_of(members[position]), above) for position in sorted(members)]
        node.counts = _counts(service, flow) if flow.size > _FIRST_MEMBERS else {}
        opened += 1
        flows = [member for member in node.members if member.row.job.size]
        next_id = next_on_path.id if next_on_path else None
        for member in sorted(flows, key=lambda one: one.row.job.id == next_id):
            job = member.row.job
            is_urgent = job.state is State.FAILED or job.id == next_id
            (unopened.appendleft if is_urgent else unopened.append)(member)
    return root


def _counts(service: Service, flow: StoredJob) -> dict[tuple[State, ...], int]:
    """A flow keeps coarse counts. Those that are small enough to read are split by state."""
    counts: dict[tuple[State, ...], int] = {}
    # A task keeps no count of the failures of its earlier calls.
    failures = flow.failures if flow.first_member == 0 else None
    for states, known in ((_UNSUCCESSFUL, failures), (_UNFINISHED, flow.pending)):
        if known is None or 0 < known <= _MOST_COUNTED:
            scan = Scan(service, Query(parent=flow.id, states=states), most=_MOST_COUNTED)
            found = Counter(member.state for member in scan)
            if scan.cursor is None:
                counts |= {(state,): found[state] for state in states}
                continue
        if known is None:
            return {}
        counts[states] = known
    counts[State.COMPLETED,] = max(0, flow.size - sum(counts.values()))
    return {states: count for states, count in counts.items() if count}


def _members(service: Service, flow: StoredJob) -> dict[int, StoredJob]:
    # Of a task's calls, the latest matter most.
    start = max(0, min(flow.first_member, flow.size - _FIRST_MEMBERS))
    found = jobs.some_members(service, flow, start, _FIRST_MEMBERS)
    if flow.size > _FIRST_MEMBERS:
        for states in ([State.FAILED], [State.RUNNING, State.CANCELLED]):
            found += Scan(service, Query(parent=flow.id, states=states), most=_NOTABLE_MEMBERS)
    return {member.position: member for member in found}
