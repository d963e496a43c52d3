"""Copying a namespace from one store to another.

The first pass copies everything as it is, and the target's queues stay paused until it has ended. A
later pass enqueues what has arrived at the source since, beside the target's own jobs.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter

from msgspec import convert, json

from jobyard.client.copying import late
from jobyard.client.copying.marks import PREFIX, Source, Target
from jobyard.client.copying.trees import batches, records_of
from jobyard.client.listing import pages
from jobyard.model.errors import ConfigurationError
from jobyard.model.fields import StoredJob
from jobyard.model.records import ClaimRequest, Query, ScheduleRecord
from jobyard.model.states import State
from jobyard.stores.contract import MAX_BATCH, Store
from jobyard.stores.entries import EntryKind, WholeEntry

_UNCOPIED = (EntryKind.RECOUNTED, EntryKind.WORKER, EntryKind.UNFILLED)


class Copy:
    def __init__(self, source: Store, target: Store) -> None:
        self._source, self._target = source, target
        self.copied = 0
        self.is_first_pass = True
        self.too_late = 0
        """How many jobs arrived too late for the first pass."""
        self.left: dict[str, str] = {}
        """By id: why a later pass has left a job at the source."""

    def run(self, on_progress: Callable[[int, int], object] = lambda *_: None) -> None:
        """`on_progress` is told how many of the source's jobs it has looked at, and of how many."""
        self._check_source()
        source = Source(self._source)
        target = Target(self._target, source.id)
        self.is_first_pass = not target.has_ended
        source.pause(source.queues())
        # This takes no job, but gives out the slots that the store has left for a claim.
        self._source.transitions.claim(ClaimRequest([], "copy:", lease=1, slots=1))
        if self.is_first_pass:
            self._copy_entries(target)
        else:
            late.add_counters(self._source, self._target)
        before = _counts(self._source)
        for trees in self._new_trees(target, before.total(), on_progress):
            queues = source.pause({job.queue for tree in trees for job in tree})
            if self.is_first_pass:
                self._copy_settings(target, queues)
                self._restore(target, trees)
            else:
                self.copied += late.enqueue(self._source, target, trees, self.left)
        self._check_source()
        if self.is_first_pass:
            self._check_counts(before)
            target.end()

    def _check_source(self) -> None:
        source = self._source
        if workers := len(source.metadata.workers()):
            raise ConfigurationError(
                f"{source.location} lists workers ({workers:,}); stop them first. One that was "
                "killed stays listed for 15 s"
            )
        if running := sum(queue.running for queue in source.queries.stats()):
            raise ConfigurationError(
                f"{source.location} has running jobs ({running:,}). If their worker has died, "
                "run one with --burst, which rescues them"
            )

    def _copy_entries(self, target: Target) -> None:
        for kind in EntryKind:
            for page in () if kind in _UNCOPIED else self._source.transfer.entries(kind):
                is_mark = kind is EntryKind.VALUE
                own = [one for one in page if not (is_mark and one.name.startswith(PREFIX))]
                target.restore([], [], list(map(_with_due_time, own)))

    def _copy_settings(self, target: Target, queues: set[str]) -> None:
        """For queues that have appeared since the entries were copied."""
        for page in self._source.transfer.entries(EntryKind.QUEUE) if queues else ():
            target.restore([], [], [one for one in page if one.name in queues])

    def _new_trees(
        self, target: Target, total: int, on_progress: Callable[[int, int], object]
    ) -> Iterator[list[list[StoredJob]]]:
        """A flow goes whole, with the job at its top."""
        seen = 0
        for page in pages(self._source, Query(oldest_first=True), MAX_BATCH):
            roots = target.not_taken([job for job in page if job.parent is None])
            yield from batches(self._source, roots)
            on_progress(seen := seen + len(page), max(seen, total))

    def _restore(self, target: Target, trees: list[list[StoredJob]]) -> None:
        while trees:
            jobs = sorted((job for tree in trees for job in tree), key=attrgetter("seq"))
            # An SQL store gives a subclass, which would be encoded as an array.
            jobs = convert(jobs, list[StoredJob], from_attributes=True)
            roots = [tree[0] for tree in trees]
            if target.restore(jobs, records_of(self._source, jobs), [], roots):
                self.copied += len(jobs)
                return
            # Another copy has taken some of them.
            seqs = {job.seq for job in target.not_taken(roots)}
            trees = [tree for tree in trees if tree[0].seq in seqs]

    def _check_counts(self, before: Counter[tuple[str, str]]) -> None:
        """Jobs may have been arriving, so the target lies between two counts of the source."""
        after, copied = _counts(self._source), _counts(self._target)
        for queue, state in (before - copied) + (copied - after):
            raise ConfigurationError(
                f"the queue {queue} has {after[queue, state]:,} {state} jobs at the source and "
                f"{copied[queue, state]:,} at the target, so one of them was changed during the "
                "copy. The target's queues stay paused. Unless jobs have been run there, stop "
                "whatever uses either store, and copy to an empty namespace"
            )
        self.too_late = (after - copied).total()


def _counts(store: Store) -> Counter[tuple[str, str]]:
    stats = store.queries.stats()
    return +Counter(
        {(one.name, state.value): getattr(one, state) for one in stats for state in State}
    )


def _with_due_time(entry: WholeEntry) -> WholeEntry:
    """A store does not give it back, so it comes from the schedule itself."""
    if entry.kind is not EntryKind.SCHEDULE:
        return entry
    return entry._replace(due_at=json.decode(entry.value, type=ScheduleRecord).due_at)
