"""How one job moves between states, and what each move sets off."""

from collections.abc import Sequence
from typing import Any

from msgspec import json, structs

from jobyard.model import failures
from jobyard.model.fields import GroupSlot, Phase, StopRequest, StoredJob
from jobyard.model.ids import new_ids
from jobyard.model.job_records import Operation, summary_of
from jobyard.model.outcomes import IN_CALL, lasting_notes
from jobyard.model.records import FollowUps, LeaseStatus, NewJob, Outcome
from jobyard.model.states import FINAL, Kind, State, Verdict
from jobyard.stores.rules import records, throttling
from jobyard.stores.rules.groups import note_group
from jobyard.stores.rules.rows import start_state
from jobyard.stores.rules.unit_of_work import UnitOfWork

# Starting


def start(work: UnitOfWork, row: StoredJob) -> None:
    work.change(row, **start_state(row, work.now))
    _after_start(work, row)


def wake(work: UnitOfWork, row: StoredJob) -> None:
    """Move a job on whose `wake_at` has come."""
    if row.records and (summary := summary_of(row.records)).is_suspended:
        records.end(work, row, summary, "")
        records.save(work, row, summary)
        resume(work, row)
        return
    if row.is_throttled:
        throttling.release(work, row)
    elif row.awaits_turn and not (row.parent or row.stop_request):
        work.change(row, wake_at=None)
        work.keys_to_pass.add(row.unique or "")
    elif row.state is State.SCHEDULED and (row.due_at or 0) > work.now:
        work.change(row, wake_at=row.due_at)
    elif row.state is State.SCHEDULED:
        waits = row.is_flow or row.group_slot is GroupSlot.WAITING
        work.change(row, state=State.BLOCKED if waits else State.READY, wake_at=None)
    elif not row.is_flow:
        work.change(row, wake_at=None)
    _after_start(work, row)


def resume(work: UnitOfWork, row: StoredJob) -> None:
    """Have a job run again, now that its wait is over."""
    work.change(row, notes=lasting_notes(row.notes), due_at=work.now, wake_at=None)
    if row.is_grouped and not row.group_slot:  # It was cancelled in a call, and then retried.
        start(work, row)
    else:
        work.change(row, state=State.READY)


def _after_start(work: UnitOfWork, row: StoredJob) -> None:
    if row.is_flow:
        work.flows_to_advance[row.id] = row
    elif row.group_slot is GroupSlot.WAITING:
        note_group(work, row.queue, row.group)


# Leaving a worker


def is_held(row: StoredJob, token: str) -> bool:
    return row.state is State.RUNNING and row.token == token


def lease_status(row: StoredJob | None, token: str) -> LeaseStatus:
    if not (row and is_held(row, token)):
        return LeaseStatus.LOST
    return LeaseStatus.CANCELLED if row.stop_request else LeaseStatus.HELD


def settle(work: UnitOfWork, row: StoredJob, outcome: Outcome) -> None:
    state = outcome.state
    if outcome.log:
        records.keep_log(work, row, outcome.log)
    if outcome.spent:
        work.change(row, attempts=row.attempts + 1)
    if outcome.error:
        _append_error(work, row, outcome.error)
    if state in FINAL:
        finish(work, row, state, outcome.on_failure, notes=outcome.notes, result=outcome.result)
        return
    if outcome.operation and not row.stop_request:
        _wait(work, row, outcome, outcome.operation)
        return
    if state is not State.READY:
        work.change(row, notes=None if outcome.operation else outcome.notes)
    if row.stop_request:
        finish(work, row, State.CANCELLED)
    elif outcome.route:
        _reroute(work, row, *outcome.route)
    elif state is State.READY:
        hand_back(work, row)
    elif state is State.SCHEDULED:
        _postpone(work, row, outcome.delay)
    else:
        _become_parent(work, row, outcome.children or [])


def hand_back(work: UnitOfWork, row: StoredJob) -> None:
    if row.stop_request:
        finish(work, row, State.CANCELLED)
    else:
        work.change(row, state=State.READY, token=None, started_at=None)


def rescue(work: UnitOfWork, row: StoredJob) -> None:
    """Take a job back from a worker that is gone."""
    work.change(row, rescues=row.rescues + 1, no_prefetch=True)
    if row.stop_request:
        finish(work, row, State.CANCELLED)
    elif not work.may_rerun(row.task):
        fail(work, row, failures.NOT_RERUN)
    elif row.rescues >= failures.MAX_RESCUES:
        fail(work, row, failures.WORKER_LOST)
    else:
        _postpone(work, row, failures.rescue_delay())


def _reroute(work: UnitOfWork, row: StoredJob, queue: str, priority: int) -> None:
    note_group(work, row.queue, row.group)
    work.count_move(row.queue, State.RUNNING, None)
    work.count_move(queue, None, State.RUNNING)
    work.change(row, queue=queue, priority=priority, token=None, started_at=None, delay=0)
    start(work, row)


def _postpone(work: UnitOfWork, row: StoredJob, delay: int) -> None:
    work.change(row, state=State.SCHEDULED, due_at=work.now + delay, wake_at=work.now + delay)


def _wait(work: UnitOfWork, row: StoredJob, outcome: Outcome, operation: Operation) -> None:
    """Suspend a job in an operation. It keeps its group's slot."""
    summary = summary_of(row.records)
    ending = records.take_ending(work, row, summary, operation)
    records.begin(work, row, summary, operation)
    work.change(row, notes=outcome.notes)
    if ending is not None:
        records.end(work, row, summary, ending)
        resume(work, row)
    elif outcome.children:
        _await_child(work, row, Kind.CALLER, outcome.children)
    else:
        summary.is_suspended, summary.topic = True, operation.topic
        deadline = records.deadline_of(operation, work.now)
        work.change(row, state=outcome.state, due_at=deadline or row.due_at, wake_at=deadline)
    records.save(work, row, summary)


def _become_parent(work: UnitOfWork, row: StoredJob, children: Sequence[NewJob]) -> None:
    note_group(work, row.queue, row.group)
    work.change(row, group_slot=None, expires_at=None)
    _await_child(work, row, Kind.PARENT, children)


def _await_child(work: UnitOfWork, row: StoredJob, kind: Kind, tree: Sequence[NewJob]) -> None:
    work.children += [structs.replace(tree[0], position=row.size), *tree[1:]]
    work.change(row, state=State.BLOCKED, kind=kind, phase=Phase.STARTING, pending=1)
    work.change(row, next_member=row.size, size=row.size + 1)


def become_task(work: UnitOfWork, row: StoredJob) -> None:
    """Undo `_await_child`, once the child has ended. That stays a member."""
    work.change(row, kind=Kind.TASK, phase=None, failures=0)


# Ending


def finish(
    work: UnitOfWork,
    row: StoredJob,
    state: State,
    on_failure: list[NewJob] | None = None,
    **fields: Any,
) -> None:
    """End a job. Every ending comes through here, unless `Transaction.complete` can do it all."""
    if row.group_slot:
        note_group(work, row.queue, row.group)
        fields["group_slot"] = None
    if row.wake_at:
        fields["wake_at"] = None
    if row.is_throttled:
        fields["is_throttled"] = False
    if row.has_successor and row.unique is not None:
        work.keys_to_pass.add(row.unique)
        fields["has_successor"] = False
    if row.schedule is not None:
        work.ended_ticks.append(row)
    if row.records and state is State.CANCELLED and row.state is not State.RUNNING:
        records.end_suspension(summary := summary_of(row.records))
        fields |= {"records": summary.encode(), "notes": None}
    is_cause = _follow_up(work, row, state, on_failure) or row.holds_cause
    if row.parent:
        work.ended_members.append((row, is_cause))
    elif row.stop_request is StopRequest.REMOVE:
        fields["prune_at"] = work.now
    else:
        fields["prune_at"] = work.now + work.retention.of(state, is_cause)
    work.change(row, state=state, finished_at=work.now, **fields)


def fail(work: UnitOfWork, row: StoredJob, error: str) -> None:
    _append_error(work, row, error)
    finish(work, row, State.FAILED)


def _append_error(work: UnitOfWork, row: StoredJob, error: str) -> None:
    work.change(row, errors=failures.append_error(row.errors, error, work.now))


def _follow_up(
    work: UnitOfWork, cause: StoredJob, state: State, of_task: list[NewJob] | None
) -> bool:
    """Note the jobs that this ending adds. Returns whether there are any."""
    if not cause.follow_ups and state is not State.FAILED:
        return False
    own = json.decode(cause.follow_ups or "{}", type=FollowUps)
    planned = own.on_finish
    if state is State.FAILED:
        on_failure = of_task if own.on_failure is None else own.on_failure
        if on_failure is None and cause.kind in (Kind.TASK, Kind.PARENT):
            on_failure = work.on_failure_of(cause.task)
        planned = (on_failure or []) + planned
    # They get fresh ids, since a job that is retried by hand ends more than once.
    renamed = dict(zip((job.id for job in planned), new_ids(len(planned)), strict=True))
    for job in planned:
        parent = job.parent and renamed[job.parent]
        work.follow_ups.append(structs.replace(job, id=renamed[job.id], parent=parent))
        work.causes[renamed[job.id]] = cause.id
    return bool(planned)


# Control by hand


def cancel(work: UnitOfWork, row: StoredJob, request: StopRequest = StopRequest.CANCEL) -> Verdict:
    if row.state in FINAL:
        return Verdict.WRONG_STATE
    if row.stop_request is not StopRequest.REMOVE:
        work.change(row, stop_request=request)
    if row.is_flow:
        if row.phase is not Phase.CANCELLING:
            work.change(row, phase=Phase.CANCELLING, next_member=row.first_member)
        work.flows_to_advance[row.id] = row
    elif row.state is not State.RUNNING:
        finish(work, row, State.CANCELLED)
    return Verdict.OK


def cancel_waiting(work: UnitOfWork, row: StoredJob) -> Verdict:
    return Verdict.WRONG_STATE if row.state is State.RUNNING else cancel(work, row)


def run_now(work: UnitOfWork, row: StoredJob) -> Verdict:
    if row.state is not State.SCHEDULED or row.is_throttled:
        return Verdict.WRONG_STATE
    work.change(row, due_at=work.now)
    wake(work, row)
    return Verdict.OK


def remove(work: UnitOfWork, row: StoredJob) -> Verdict:
    """Mark a job for `pruning.purge`, which deletes it once it has stopped."""
    if row.parent:
        return Verdict.CONFLICT
    if row.state not in FINAL:
        return cancel(work, row, StopRequest.REMOVE)
    work.change(row, stop_request=StopRequest.REMOVE, prune_at=work.now)
    return Verdict.OK


def retry(work: UnitOfWork, row: StoredJob, held_keys: set[str], from_step: str | None) -> Verdict:
    """Reopen a job, and each flow above it that has ended. It adds any key that it takes."""
    if not is_retryable(row):
        return Verdict.WRONG_STATE
    ended, above = [row], work.parent_of(row)
    while above and is_retryable(above):
        ended.append(above)
        above = work.parent_of(above)
    top = ended[-1]
    if top.stop_request is StopRequest.REMOVE:
        return Verdict.NOT_FOUND
    if above and (above.state is State.COMPLETED or above.phase is Phase.CANCELLING):
        return Verdict.CONFLICT
    for member, flow in zip(ended, [*ended[1:], above], strict=True):
        if flow and member.position < flow.first_member:  # Its caller has had its outcome.
            return Verdict.CONFLICT
    if top.unique in held_keys:
        return Verdict.CONFLICT
    if from_step is not None:
        if not records.drop_operations(work, row, from_step):
            return Verdict.CONFLICT
        become_task(work, row)
    if top.unique is not None:
        held_keys.add(top.unique)
    # The top goes first, so that each job finds its parent open. The other failures of a parallel
    # are left for their own retries.
    for job in reversed(ended):
        reopen(work, job, with_members=job is row or job.kind is not Kind.PARALLEL)
    return Verdict.OK


def is_retryable(row: StoredJob) -> bool:
    return row.state in (State.FAILED, State.CANCELLED)


def reopen(work: UnitOfWork, row: StoredJob, *, with_members: bool = True) -> None:
    """Undo a failed or cancelled ending. A job whose turn had come starts again at once."""
    cleared = dict.fromkeys(("finished_at", "prune_at", "expires_at", "stop_request"))
    work.change(row, state=State.BLOCKED, **cleared)
    if parent := work.parent_of(row):
        work.change(parent, pending=parent.pending + 1, failures=parent.failures - 1)
        if row.awaits_turn and parent.phase is Phase.STARTING:
            work.change(parent, next_member=min(parent.next_member, row.position))
        work.flows_to_advance[parent.id] = parent
    if row.is_flow:
        phase = Phase.RETRYING if with_members else Phase.STARTING
        work.change(row, phase=phase, next_member=row.first_member if with_members else row.size)
        if row.kind is Kind.CALLER:
            work.change(row, notes=IN_CALL)
        work.flows_to_advance[row.id] = row
    else:
        work.change(row, attempts=0, rescues=0, notes=None, progress=None)
    if not (row.awaits_turn and row.parent):
        work.change(row, delay=0, due_at=None)
        start(work, row)
