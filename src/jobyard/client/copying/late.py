"""Enqueueing at the target what has reached the source after the first pass.

The target is at work by then, so these jobs go through admission as any producer's do. They are
marked as taken last. After a kill, their ids and those of their signals make the repeat harmless.
"""

import contextlib
from collections import defaultdict
from operator import attrgetter

from msgspec import json

from jobyard.client.copying.marks import Target
from jobyard.client.copying.trees import records_of
from jobyard.model.errors import CounterError
from jobyard.model.fields import COPIED_FIELDS, JobTemplate, StoredJob
from jobyard.model.ids import ExistingId
from jobyard.model.job_records import NewSignal, Record, RecordKind, summary_of
from jobyard.model.records import NewJob
from jobyard.stores.contract import Store
from jobyard.stores.entries import EntryKind

_CHANGED = "it has begun, or a member was cancelled, at the source"
_KEY_HELD = "another job has its unique key; copy again once that has ended"
_ID_TAKEN = "another job has its id"


def add_counters(source: Store, target: Store) -> None:
    """A producer may have made one for the jobs that it then enqueued."""
    for page in source.transfer.entries(EntryKind.COUNTER):
        for entry in [one for one in page if not one.part]:
            initial, remaining = json.decode(entry.value)
            if initial == remaining:
                with contextlib.suppress(CounterError):  # The target has made its own since.
                    target.metadata.init_counter(entry.name, initial)


def enqueue(
    source: Store, target: Target, trees: list[list[StoredJob]], left: dict[str, str]
) -> int:
    """Returns how many jobs it has added, and notes in `left` those that it could not."""
    # The target makes its own ticks.
    wanted = [tree for tree in trees if not (tree[0].state.final or tree[0].schedule)]
    left |= {tree[0].id: _CHANGED for tree in wanted if any(map(_is_changed, tree))}
    wanted = [tree for tree in wanted if tree[0].id not in left]
    store, added = target.store, 0
    stored = {job.id: job for job in store.queries.get([tree[0].id for tree in wanted])}
    jobs = [_new_job(job) for tree in wanted for job in tree]
    for tree, id in zip(wanted, store.transitions.add(jobs, waive_capacity=True), strict=True):
        root = tree[0]
        if id != root.id:
            left[root.id] = _KEY_HELD
        elif id in stored and not _is_same(stored[id], root):
            left[root.id] = _ID_TAKEN
        elif not isinstance(id, ExistingId):
            added += len(tree)
    _send_signals(source, store, [job for one in wanted if one[0].id not in left for job in one])
    roots = [tree[0] for tree in trees if tree[0].id not in left]
    while (roots := target.not_taken(roots)) and not target.restore([], [], [], roots):
        pass
    return added


def _is_changed(job: StoredJob) -> bool:
    has_run = job.token or job.attempts or summary_of(job.records).count
    return bool(has_run or job.state.final or job.stop_request)


def _is_same(stored: StoredJob, job: StoredJob) -> bool:
    """Whether a pass that was killed has added it. The first pass keeps a job's earlier time."""
    return (stored.task, stored.args) == (job.task, job.args) and stored.created_at > job.created_at


def _new_job(job: StoredJob) -> NewJob:
    fields = {name: getattr(job, name) for name in COPIED_FIELDS}
    if not job.awaits_turn:
        fields["delay"] = 0
    template = JobTemplate(**fields, run_at=job.due_at)
    return NewJob(job.id, job.args, template, job.parent, job.position)


def _send_signals(source: Store, target: Store, jobs: list[StoredJob]) -> None:
    """A job that has not run has as many signals as ids, which were stored at the same times."""
    signals, ids = defaultdict[int, list[Record]](list), defaultdict[int, list[str]](list)
    for one in sorted(records_of(source, jobs), key=attrgetter("number", "created_at", "name")):
        if one.kind is RecordKind.SIGNAL:
            signals[one.job].append(one)
        elif one.kind is RecordKind.SIGNAL_ID:
            ids[one.job].append(one.name)
    for job in jobs:
        for one, id in zip(signals.get(job.seq, ()), ids.get(job.seq, ()), strict=True):
            target.transitions.send(job.id, NewSignal(one.name, one.value, id))
