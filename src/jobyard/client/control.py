"""Cancelling, retrying and removing many jobs, among which may be flows and their members.

A flow goes first, and its members share its fate. Cancelled one by one, they would make it fail.
"""

from collections.abc import Iterable
from typing import NamedTuple

from jobyard.model import names
from jobyard.model.states import FINAL, State, Verdict
from jobyard.stores.contract import Action, Seen, Store

APPLIES_TO: dict[Action, list[State]] = {
    "retry": [State.FAILED, State.CANCELLED],
    "cancel": [state for state in State if state not in FINAL],
    "remove": list(State),
}

_PAGE = 500


class _Snapshot(NamedTuple):
    """As much of a job as tells what an action did to it."""

    parent: str | None
    state: State
    finished_at: int | None
    cancelling: bool


def control(
    store: Store, action: Action, ids: Iterable[str], seen: Seen | None = None
) -> dict[str, Verdict]:
    verdicts = dict.fromkeys(ids, Verdict.NOT_FOUND)
    left = [id for id in verdicts if names.is_key(id)]
    jobs = _read_with_flows(store, left) if len(left) > 1 else {}
    flows = {id: _flow_among(verdicts, id, jobs) for id in left}
    while left:
        waiting = set(left)
        tops = [id for id in left if flows[id] not in waiting]
        with_flow = {id for id in tops if _went_with_flow(id, flows, verdicts)}
        verdicts |= dict.fromkeys(
            with_flow, Verdict.OK if action == "remove" else Verdict.WRONG_STATE
        )
        own = [id for id in tops if id not in with_flow]
        verdicts |= zip(own, store.transitions.control(action, own, seen), strict=True)
        left = [id for id in left if flows[id] in waiting]
    return verdicts | _verdicts_of_members(store, action, verdicts, jobs)


def _verdicts_of_members(
    store: Store, action: Action, verdicts: dict[str, Verdict], jobs: dict[str, _Snapshot]
) -> dict[str, Verdict]:
    """What became of the members that went with their flow, or with another step of a pipeline."""
    late = [
        id
        for id, verdict in verdicts.items()
        if verdict is Verdict.WRONG_STATE and id in jobs
        if jobs[id].parent and jobs[id].state in APPLIES_TO[action]
    ]
    found = _read_with_flows(store, late) if action != "remove" else {}
    return {id: _verdict(action, jobs[id], found[id]) for id in late if id in found}


def _verdict(action: Action, before: _Snapshot, now: _Snapshot) -> Verdict:
    if action == "retry":  # A failure that its flow has tolerated is not run again.
        return Verdict.OK if now.finished_at != before.finished_at else Verdict.CONFLICT
    return Verdict.OK if now.cancelling or now.state is State.CANCELLED else Verdict.WRONG_STATE


def _read_with_flows(store: Store, ids: list[str]) -> dict[str, _Snapshot]:
    """Read these jobs, and every flow above them."""
    jobs: dict[str, _Snapshot] = {}
    while ids:
        above = set()
        for start in range(0, len(ids), _PAGE):
            for job in store.queries.get(ids[start : start + _PAGE], with_args=False):
                jobs[job.id] = _Snapshot(job.parent, job.state, job.finished_at, job.cancelling)
                above.add(job.parent)
        ids = [id for id in above if id and id not in jobs]
    return jobs


def _flow_among(chosen: dict[str, Verdict], id: str, jobs: dict[str, _Snapshot]) -> str | None:
    """The nearest flow above this job that was chosen too."""
    while id in jobs and (parent := jobs[id].parent):
        if parent in chosen:
            return parent
        id = parent
    return None


def _went_with_flow(id: str, flows: dict[str, str | None], verdicts: dict[str, Verdict]) -> bool:
    """Whether the action was done to a flow above this job."""
    flow = flows[id]
    return flow is not None and (bool(verdicts[flow]) or _went_with_flow(flow, flows, verdicts))
