"""How many jobs a queue with a capacity holds, without counting them at each enqueue.

Such a queue keeps a count of its `STORED` jobs. That is set right as the capacity is given, and
again now and then, since an enqueue that was under way at that moment may have been missed.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from jobyard.model.times import MINUTE
from jobyard.stores.entries import Entry, EntryKind
from jobyard.stores.queues import STORED
from jobyard.stores.rules.database import entry_scope
from jobyard.stores.rules.unit_of_work import UnitOfWork

_RECOUNT_AFTER = 10 * MINUTE


def scopes(queues: Iterable[str]) -> list[str]:
    return [entry_scope(EntryKind.CAPACITY, queue) for queue in queues]


def counts(work: UnitOfWork, queues: Sequence[str]) -> dict[tuple[str, str], int]:
    """As `Transaction.stored_counts`. The caller has locked the queues' `scopes`."""
    recounted = work.transaction.entries(EntryKind.RECOUNTED, queues)
    if len(recounted) < len(queues):
        return recount(work, queues)
    return work.transaction.stored_counts(queues)


def recount(work: UnitOfWork, queues: Sequence[str]) -> dict[tuple[str, str], int]:
    found = work.transaction.counts(queues[0] if len(queues) == 1 else None)
    totals = Counter[str]()
    for (queue, state), count in found.items():
        totals[queue] += 0 if state == STORED else count
    for queue in queues:
        work.count_stored(queue, totals[queue] - found.get((queue, STORED), 0))
        found[queue, STORED] = totals[queue]
    mark = Entry("", expires_at=work.now + _RECOUNT_AFTER)
    work.transaction.put_entries({(EntryKind.RECOUNTED, queue, ""): mark for queue in queues})
    return found
