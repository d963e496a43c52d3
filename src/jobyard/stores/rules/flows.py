"""How a flow starts, cancels and retries its members, in bounded steps.

A flow that runs out of budget keeps its `next_member` and gets a `wake_at`, so the sweep goes on.
"""

from msgspec import json

from jobyard.model import failures
from jobyard.model.fields import Phase, StoredJob
from jobyard.model.records import ScheduleRecord
from jobyard.model.states import FINAL, Kind, State
from jobyard.stores.contract import MAX_BATCH
from jobyard.stores.entries import Entry, EntryKind
from jobyard.stores.rules.adding import add_without_capacity, insert
from jobyard.stores.rules.groups import fill_slots
from jobyard.stores.rules.lifecycle import (
    become_task,
    cancel,
    fail,
    finish,
    is_retryable,
    reopen,
    resume,
    start,
)
from jobyard.stores.rules.successors import pass_keys
from jobyard.stores.rules.unit_of_work import UnitOfWork

_STEPS_AT_ONCE = 2


def conclude(work: UnitOfWork) -> None:
    """Work through all that the changes so far have set off, and write it."""
    propagate(work)
    if work.ended_ticks:
        _note_outcomes(work)
    fill_slots(work)
    work.close()


def propagate(work: UnitOfWork) -> None:
    """Advance flows, start successors and add follow-ups, until none is left."""
    advance_flows(work)
    while work.keys_to_pass or work.follow_ups:
        if work.keys_to_pass:
            pass_keys(work)
        else:
            jobs, work.follow_ups = work.follow_ups, []
            add_without_capacity(work, jobs)
        advance_flows(work)


def _note_outcomes(work: UnitOfWork) -> None:
    """Keep how each schedule's last job ended, for as long as the schedule is kept."""
    names, outcomes = list({row.schedule or "" for row in work.ended_ticks}), {}
    schedules = work.transaction.entries(EntryKind.SCHEDULE, names)
    for row in work.ended_ticks:
        stored = schedules.get(name := row.schedule or "")
        if stored and json.decode(stored.value, type=ScheduleRecord).last_job == row.id:
            entry = Entry(json.encode((row.id, row.state)).decode(), stored.expires_at)
            outcomes[EntryKind.SCHEDULE_OUTCOME, name, ""] = entry
    work.ended_ticks = []
    work.transaction.put_entries(outcomes)


def advance_flows(work: UnitOfWork) -> None:
    """Tell flows of endings, and let each visit its members."""
    if work.children:
        children, work.children = work.children, []
        insert(work, children)
    while work.ended_members or work.flows_to_advance:
        if work.ended_members:
            _tell_parents(work)
        else:
            _advance(work, work.flows_to_advance.popitem(last=False)[1])


def _tell_parents(work: UnitOfWork) -> None:
    ended, work.ended_members = work.ended_members, []
    parents = work.load(list({row.parent for row, _ in ended if row.parent}))
    for row, is_cause in ended:
        flow = parents[row.parent or ""]
        flow.pending -= 1
        flow.failures += row.state is not State.COMPLETED
        flow.holds_cause |= is_cause
    for flow in parents.values():
        work.change(
            flow, pending=flow.pending, failures=flow.failures, holds_cause=flow.holds_cause
        )
    work.flows_to_advance |= parents


def _advance(work: UnitOfWork, flow: StoredJob) -> None:
    if flow.state in FINAL or not flow.is_flow:
        return
    if work.budget <= 0:
        work.cut_short = True
        work.change(flow, wake_at=work.now)
        return
    work.budget -= 1
    if _is_dormant(flow):
        has_more = False
    elif _is_over(flow):
        _end_flow(work, flow)
        return
    elif _goes_by_steps(flow):
        has_more = _step_pipeline(work, flow)
    else:
        has_more = _visit_members(work, flow)
    if has_more:
        work.flows_to_advance[flow.id] = flow
    elif flow.wake_at != (wake_at := flow.due_at if flow.state is State.SCHEDULED else None):
        work.change(flow, wake_at=wake_at)


def _is_dormant(flow: StoredJob) -> bool:
    return flow.phase is Phase.STARTING and (flow.state is not State.BLOCKED or flow.awaits_turn)


def _is_over(flow: StoredJob) -> bool:
    return flow.phase is not Phase.RETRYING and flow.pending == 0


def _goes_by_steps(flow: StoredJob) -> bool:
    return flow.phase is Phase.STARTING and flow.kind is not Kind.PARALLEL


def _reach(flow: StoredJob) -> int:
    """How many members its next advance reads."""
    if flow.state in FINAL or _is_dormant(flow) or _is_over(flow):
        return 0
    return _STEPS_AT_ONCE if _goes_by_steps(flow) else MAX_BATCH


def _next_members(work: UnitOfWork, flow: StoredJob) -> list[StoredJob]:
    """If any must be loaded, so are those of the flows that come next, within the budget."""
    if missing := work.missing_members(flow, _reach(flow)):
        ranges, total = [missing], missing.limit
        for other in work.flows_to_advance.values():
            if total >= work.budget:
                break
            if missing := work.missing_members(other, _reach(other)):
                ranges.append(missing)
                total += missing.limit
        work.track(work.transaction.lock_members(ranges))
    return work.members(flow, _reach(flow))


def _end_flow(work: UnitOfWork, flow: StoredJob) -> None:
    if flow.stop_request:
        finish(work, flow, State.CANCELLED)
    elif flow.kind is Kind.CALLER:
        become_task(work, flow)
        resume(work, flow)
    elif flow.failures > flow.max_failures:
        fail(work, flow, failures.FLOW_FAILED)
    else:
        finish(work, flow, State.COMPLETED)


def _step_pipeline(work: UnitOfWork, flow: StoredJob) -> bool:
    """Start the step after those that have completed. Returns whether there is more to do."""
    for step in _next_members(work, flow):
        if is_retryable(step):
            work.change(flow, phase=Phase.CANCELLING)
            return True
        if step.state is not State.COMPLETED:
            if step.awaits_turn:
                start(work, step)
            return False
        work.change(flow, next_member=flow.next_member + 1)
    return flow.next_member < flow.size


def _visit_members(work: UnitOfWork, flow: StoredJob) -> bool:
    """Apply the flow's phase to its next members. Returns whether there is more to do."""
    if flow.next_member >= flow.size:
        if flow.phase is not Phase.RETRYING:
            return False
        work.change(flow, phase=Phase.STARTING, next_member=flow.first_member)
        return True
    members = _next_members(work, flow)
    work.budget -= len(members)
    for member in members:
        if flow.phase is Phase.RETRYING:
            if is_retryable(member):
                reopen(work, member)
        elif flow.phase is Phase.CANCELLING:
            cancel(work, member)
        elif member.awaits_turn and member.state not in FINAL:
            start(work, member)
    work.change(flow, next_member=min(flow.size, flow.next_member + MAX_BATCH))
    return True
