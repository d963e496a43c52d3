"""A new job's row, and how rows map to columns."""

from collections import defaultdict
from collections.abc import Container, Sequence
from operator import attrgetter
from typing import Any

from msgspec import structs

from jobyard.model.fields import COPIED_FIELDS, GroupSlot, JobTemplate, Phase, StoredJob
from jobyard.model.records import NewJob, Outcome
from jobyard.model.states import Kind, State
from jobyard.stores.contract import ARGS_BLOCK, LARGE_ARGS

COUNTED_BY_ROWS = frozenset({State.READY, State.RUNNING})
"""These states have no stored count, so that an enqueue or a claim writes only its jobs."""

COLUMNS = {name: name for name in StoredJob.__struct_fields__}
"""The column of each field."""
COLUMNS.update(group="group_name", unique="unique_key")  # SQL reserves those two words.

_KEPT = ("unique", "schedule", "kind", "size", "max_failures")
_REPLACED = (
    *(name for name in COPIED_FIELDS if name not in _KEPT),
    *("args", "args_size", "no_prefetch", "is_grouped"),
)
_PLACE = ("state", "due_at", "wake_at", "group_slot", "is_throttled")

_copied_values = attrgetter(*COPIED_FIELDS)


def start_state(row: StoredJob, now: int, *, by_sweep: bool = False) -> dict[str, Any]:
    """The changes that start a job: it is new, its turn has come, or it was retried.

    With `by_sweep`, it is left to the sweep to offer a grouped job a slot.
    """
    due_at = max(now + row.delay, row.due_at or 0)
    in_line = row.is_grouped and not row.is_flow
    if due_at > now or (in_line and by_sweep):
        state, wake_at = State.SCHEDULED, due_at
    else:
        state, wake_at = (State.BLOCKED if in_line or row.is_flow else State.READY), None
    return {
        "state": state,
        "due_at": due_at,
        "wake_at": wake_at,
        "awaits_turn": False,
        "group_slot": GroupSlot.WAITING if in_line else None,
    }


def new_rows(
    jobs: Sequence[NewJob], now: int, successors: Container[str] = (), *, by_sweep: bool = False
) -> list[StoredJob]:
    """Rows for whole trees, with every job started whose turn it already is.

    With `by_sweep`, it is left to the sweep to tell a successor's holder of it.
    """
    rows = []
    started_flows: dict[str | None, Kind] = {}
    listed = {job.id for job in jobs}
    prototypes: dict[tuple[int, bool], StoredJob] = {}
    for job in jobs:
        around = started_flows.get(job.parent)
        starts = job.parent not in listed or bool(around and around.starts_at_once(job.position))
        if is_successor := job.id in successors:
            starts = False
        if (prototype := prototypes.get((id(job.template), starts))) is None:
            prototype = prototypes[id(job.template), starts] = _row_of(job.template, now)
            if starts:
                _start_new(prototype, now, by_sweep)
        row = structs.replace(
            prototype, id=job.id, args=job.args, parent=job.parent, position=job.position
        )
        if is_successor and by_sweep:
            row.wake_at = now
        if (length := len(job.args)) >= ARGS_BLOCK:
            row.args_size = length - length % ARGS_BLOCK
            row.no_prefetch |= length > LARGE_ARGS
        if row.size and starts and row.state is State.BLOCKED:
            started_flows[job.id] = row.kind
        rows.append(row)
    return rows


def _row_of(template: JobTemplate, now: int) -> StoredJob:
    copied = dict(zip(COPIED_FIELDS, _copied_values(template), strict=True))
    row = StoredJob(seq=0, id="", args="", state=State.BLOCKED, created_at=now, **copied)
    row.awaits_turn, row.due_at = True, template.run_at
    row.is_grouped, row.no_prefetch = template.group is not None, template.group_limit > 1
    if template.debounce is not None:
        row.due_at = _debounced_until(template, now, now)
    if template.expires_in is not None:
        row.expires_at = now + template.expires_in
    if row.is_flow:
        row.phase, row.pending = Phase.STARTING, row.size
    return row


def _debounced_until(template: JobTemplate, first_call: int, now: int) -> int:
    due_at = now + (template.debounce or 0)
    return due_at if template.max_wait is None else min(due_at, first_call + template.max_wait)


def replacement(old: StoredJob, job: NewJob, now: int, *, by_sweep: bool = False) -> dict[str, Any]:
    """The changes that make a job which has not started into this debounced one."""
    due_at = _debounced_until(job.template, old.created_at, now)
    job = structs.replace(job, template=structs.replace(job.template, debounce=None, run_at=due_at))
    (new,) = new_rows([job], now, [job.id] * old.awaits_turn, by_sweep=by_sweep)
    changes = {name: getattr(new, name) for name in _REPLACED}
    was_due = old.is_throttled or old.state is not State.SCHEDULED
    is_moved = (old.queue, old.group) != (new.queue, new.group)
    # A job that stays due keeps its place, so that calls which never stop cannot starve it.
    if old.awaits_turn:  # The sweep may have yet to tell its holder of it.
        changes |= {"due_at": new.due_at, "wake_at": old.wake_at or new.wake_at}
    elif is_moved or due_at > now or not was_due:
        changes |= {name: getattr(new, name) for name in _PLACE}
        if by_sweep and old.group_slot:  # The sweep offers its slot to the next in line.
            changes["wake_at"] = now
    return changes


def _start_new(row: StoredJob, now: int, by_sweep: bool) -> None:
    for name, value in start_state(row, now, by_sweep=by_sweep).items():
        setattr(row, name, value)
    if row.is_flow and row.state is State.BLOCKED:
        if row.kind is Kind.PARALLEL:  # Its members are inserted as started.
            row.next_member = row.size
        if row.size == 0:  # No member will ever end it.
            row.wake_at = now


def seqs_by_values(changes: Sequence[Sequence[Any]]) -> dict[tuple[Any, ...], list[int]]:
    """Group the changes of `Transaction.update`. A heartbeat or a flow changes many jobs alike."""
    seqs: dict[tuple[Any, ...], list[int]] = {}
    for change in changes:
        seqs.setdefault(tuple(change[:-1]), []).append(change[-1])
    return seqs


def results_by_token(outcomes: Sequence[Outcome]) -> dict[str, dict[int, str]]:
    """Group the outcomes of `Transaction.complete`. Each token's results are by seq."""
    results = defaultdict[str, dict[int, str]](dict)
    for outcome in outcomes:
        results[outcome.job.token][outcome.job.seq] = outcome.result or ""
    return results
