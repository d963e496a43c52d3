"""What `jobyard doctor` finds wrong with a store's jobs and schedules."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from time import monotonic

from jobyard.client.copying import marks
from jobyard.client.listing import pages, workers_of
from jobyard.client.overdue import is_overdue
from jobyard.client.published import living_manifests
from jobyard.model.fields import StoredJob
from jobyard.model.info import WorkerInfo
from jobyard.model.names import serves
from jobyard.model.outcomes import notes_of, unknown_reason
from jobyard.model.records import Finding, Query, QueueStats
from jobyard.model.run_stats import duration_words
from jobyard.model.states import State
from jobyard.model.times import SECOND
from jobyard.stores.contract import MAX_BATCH, Store

_WAITING = (State.SCHEDULED, State.READY, State.BLOCKED)
_LOOK_FOR = 5
"""Seconds for looking through waiting jobs."""
_MOST_NAMED = 20


def examine_work(store: Store) -> Iterator[Finding]:
    workers, queues = workers_of(store), store.queries.stats()
    yield Finding("workers", f"{len(workers)} running")
    if copied := marks.diagnose(store):
        yield copied
        return
    for queue in queues:
        subject, waiting = f"queue {queue.name}", f"{queue.unfinished:,} unfinished jobs"
        if queue.unfinished and not any(serves(one.queues, queue.name) for one in workers):
            fix = f"jobyard worker APP -q {queue.name}"
            yield Finding(subject, f"{waiting}, and no worker serves it", fix)
        if queue.unfinished and queue.paused:
            fix = f"jobyard queues resume {queue.name}"
            yield Finding(subject, f"{waiting}, and it is paused", fix)
    if workers:
        yield from _jobs_without_code(store, workers, queues)
    yield from _overdue_schedules(store)


def _jobs_without_code(
    store: Store, workers: Sequence[WorkerInfo], queues: Sequence[QueueStats]
) -> Iterator[Finding]:
    """Remote workers publish no tasks, so on their queues only a job that was deferred counts."""
    manifests, seen = living_manifests(store), 0
    counts = Counter[tuple[str, str, str]]()
    deadline, is_whole = monotonic() + _LOOK_FOR, True
    for page in pages(store, Query(states=_WAITING, oldest_first=True), MAX_BATCH):
        if not (is_whole := monotonic() < deadline):
            break
        seen += len(page)
        tasks = (job for job in page if not job.is_flow)
        counts.update((job.queue, job.task, _deferral_note(job)) for job in tasks)
    unknown, deferred = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for (queue, task, note), count in counts.items():
        serving = [one for one in workers if serves(one.queues, queue)]
        local = [manifests[one.id] for one in serving if one.id in manifests and not one.is_remote]
        is_certain = note or len(local) == len(serving)
        if serving and is_certain and not any(task in one.routes for one in local):
            unknown[queue, task] += count
        elif note and not note.endswith(unknown_reason(task)):  # Such a job will now run.
            deferred[task, note] += count
    at_least = "" if is_whole else "at least "
    for (queue, task), count in unknown.most_common(_MOST_NAMED):
        detail = f"no worker of the queue {queue} knows it. Jobs that wait: {at_least}{count:,}"
        cancel = shlex.join(["jobyard", "jobs", "cancel", f"--task={task}", f"--queue={queue}"])
        fix = f"deploy the task, give its new name aliases=, or run: {cancel}"
        yield Finding(f"task {task}", detail, fix)
    if unknown and (more := len(unknown) - _MOST_NAMED) > 0:
        yield Finding("tasks", f"{more:,} more are unknown", "as above")
    for (task, note), count in deferred.most_common(_MOST_NAMED):
        detail = f"{at_least}{count:,} of its jobs wait, last {note}"
        fix = "deploy code that can run them, or cancel them"
        yield Finding(f"task {task}", detail, fix)
    if not is_whole:
        total = sum(queue.unfinished - queue.running for queue in queues)
        yield Finding("tasks", f"only the oldest {seen:,} of {total:,} waiting jobs were checked")


def _deferral_note(job: StoredJob) -> str:
    notes = notes_of(job.notes)
    return notes.note if notes.since else ""


def _overdue_schedules(store: Store) -> Iterator[Finding]:
    now = store.queries.now()
    late = [one for one in store.metadata.schedules() if is_overdue(one, now)]
    for one in late[:_MOST_NAMED]:
        detail = f"its tick was due {duration_words((now - one.next_at) / SECOND)} ago"
        remove = shlex.join(["jobyard", "schedules", "remove", one.name])
        fix = f"start a worker whose code declares it or, if none does any more, run: {remove}"
        yield Finding(f"schedule {one.name}", detail, "start a worker" if one.is_added else fix)
    if (more := len(late) - _MOST_NAMED) > 0:
        yield Finding("schedules", f"{more:,} more are overdue", "as above")
