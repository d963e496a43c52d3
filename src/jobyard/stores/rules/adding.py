"""Adding jobs in a transaction: what `stores.admission` needs looked up, and the insert."""

from collections import Counter
from collections.abc import Container, Sequence

from msgspec import structs

from jobyard.model.fields import StopRequest, StoredJob
from jobyard.model.ids import new_ids
from jobyard.model.records import NewJob, Tree, trees
from jobyard.model.states import State
from jobyard.stores import admission
from jobyard.stores.admission import Conflicts
from jobyard.stores.rules import capacities
from jobyard.stores.rules.database import KeyInDoubt, MemberRange
from jobyard.stores.rules.groups import note_group
from jobyard.stores.rules.rows import new_rows, replacement
from jobyard.stores.rules.unit_of_work import UnitOfWork


def add_without_capacity(work: UnitOfWork, jobs: Sequence[NewJob]) -> list[str]:
    """Add follow-ups or a schedule's tick, which a full queue must not refuse."""
    work.flush()  # An ending in this transaction may have freed a key.
    whole = trees(jobs)
    conflicts = work.transaction.find_conflicts(admission.wanted_by(whole))
    return add(work, whole, conflicts, waive_capacity=True)


def add(
    work: UnitOfWork, whole: list[Tree], conflicts: Conflicts, *, waive_capacity: bool
) -> list[str]:
    """Unless `waive_capacity`, the caller has locked the capacities among the conflicts."""
    if conflicts.removed:
        release_ids(work, list(conflicts.removed))
        fresh_look = work.transaction.find_conflicts(admission.wanted_by(whole))
        conflicts.stored, conflicts.holders = fresh_look.stored, fresh_look.holders
        conflicts.stopping = fresh_look.stopping
    if wanted := admission.ids_to_load(whole, conflicts):
        work.transaction.expect_locks()
        if waive_capacity:  # A caller's open transaction must not hold up a worker.
            rows, conflicts.fixed = work.load_unless_busy(list(wanted))
        else:
            rows = list(work.load(list(wanted)).values())
        conflicts.add_rows(wanted, rows)
        if conflicts.fixed:
            whole = [_past_locked_successor(work, tree, conflicts) for tree in whole]
    admitted = admission.admit(whole, conflicts)
    if conflicts.capacities and not waive_capacity:
        counts = capacities.counts(work, list(conflicts.capacities))
        admission.check_capacities(admitted.fresh, conflicts.capacities, counts)
    jobs = [job for tree in admitted.fresh for job in tree]
    work.without_capacity |= {job.template.queue for job in jobs}.difference(conflicts.capacities)
    insert(work, jobs, admitted.successors)
    for row, job in admitted.replacements.values():
        _replace(work, row, job)
    for job in jobs if admitted.successors else ():
        if job.id in admitted.successors:
            _tell_holder(work, job.template.unique or "", conflicts)
    return admitted.ids


def _past_locked_successor(work: UnitOfWork, tree: Tree, conflicts: Conflicts) -> Tree:
    """A debounced job can neither replace a successor that another has locked, nor be dropped."""
    job, key = tree[0], tree[0].template.unique or ""
    is_locked = (
        row.awaits_turn and row.id in conflicts.fixed for row in conflicts.rows.get(key, ())
    )
    if job.template.debounce is None or not any(is_locked):
        return tree
    if key not in work.transaction.waived_keys:
        raise KeyInDoubt(key if job.id in work.causes else None)
    return [structs.replace(job, template=structs.replace(job.template, unique=None))]


def _replace(work: UnitOfWork, row: StoredJob, job: NewJob) -> None:
    changes = replacement(row, job, work.now)
    note_group(work, row.queue, row.group)
    if (queue := job.template.queue) != row.queue:
        work.count_move(row.queue, row.state, None)
        work.count_move(queue, None, row.state)
        row.queue = queue
    work.change(row, **changes, cause=work.causes.get(job.id))
    note_group(work, row.queue, row.group)


def _tell_holder(work: UnitOfWork, key: str, conflicts: Conflicts) -> None:
    holder = next(iter(conflicts.rows.get(key, ())), None)
    if holder and holder.id not in conflicts.fixed:
        work.change(holder, has_successor=True)
    else:
        work.keys_to_pass.add(key)


def release_ids(work: UnitOfWork, ids: list[str]) -> None:
    """Free the ids of removed jobs that have yet to stop, so that new jobs can have them.

    Each of those goes on stopping under a fresh id.
    """
    work.transaction.expect_locks()
    # The unit of work remembers rows by id, so it must not track these.
    found = work.transaction.lock_by_id(ids)
    rows = [row for row in found if row.stop_request is StopRequest.REMOVE]
    renamed = dict(zip((row.id for row in rows), new_ids(len(rows)), strict=True))
    for row in rows:
        work.change_unloaded(row.seq, {"id": renamed[row.id]})
    ranges = [MemberRange(row.id, 0, row.size) for row in rows if row.size]
    for member in work.transaction.lock_members(ranges) if ranges else ():
        work.change_unloaded(member.seq, {"parent": renamed[member.parent or ""]})
    work.flush()


def insert(work: UnitOfWork, jobs: Sequence[NewJob], successors: Container[str] = ()) -> None:
    """Store whole trees, with every job started whose turn it already is."""
    rows = new_rows(jobs, work.now, successors)
    for (queue, state), count in Counter((row.queue, row.state) for row in rows).items():
        work.count_move(queue, None, state, count)
    for row in rows if work.causes else ():
        row.cause = work.causes.get(row.id)
    empty_flows = []
    for row in [row for row in rows if row.group_slot or row.wake_at]:
        if row.state is State.BLOCKED and row.is_flow:
            empty_flows.append(row.id)
        elif row.state is State.BLOCKED:
            note_group(work, row.queue, row.group)
    if rows:
        work.transaction.insert(rows)
    work.flows_to_advance |= work.load(empty_flows)
