"""The `Transfer` contract, as transactions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import structs

from jobyard.model.fields import StoredJob
from jobyard.model.job_records import Record
from jobyard.stores.contract import MAX_BATCH, Transfer
from jobyard.stores.entries import Entry, EntryKind, Expected, WholeEntry
from jobyard.stores.rules.database import CURRENT, Database, Transaction
from jobyard.stores.rules.entries import are_as_expected
from jobyard.stores.rules.rows import COUNTED_BY_ROWS


class TransactionalTransfer(Transfer):
    def __init__(self, database: Database[Transaction]) -> None:
        self._database = database

    def follow_ups(self, seqs: Sequence[int]) -> dict[int, str]:
        rows = self._database.read(lambda transaction: transaction.peek(seqs))
        return {row.seq: row.follow_ups for row in rows if row.follow_ups}

    def entries(self, kind: EntryKind) -> Iterator[list[WholeEntry]]:
        def read(after: tuple[str, str], transaction: Transaction) -> list[WholeEntry]:
            return transaction.entries_after(kind, *after, MAX_BATCH)

        after = ("", "")
        while page := self._database.read(partial(read, after)):
            yield page
            after = (page[-1].name, page[-1].part)

    def restore(
        self,
        jobs: Sequence[StoredJob],
        records: Sequence[Record],
        entries: Sequence[WholeEntry],
        expected: Expected = (),
    ) -> bool:
        def transact(transaction: Transaction) -> bool:
            if not are_as_expected(transaction, expected):
                return False
            transaction.put_entries({one[:3]: Entry(*one[3:]) for one in entries})
            if jobs:
                _insert(transaction, jobs, records)
            return True

        return self._database.write(transact)


def _insert(transaction: Transaction, jobs: Sequence[StoredJob], records: Sequence[Record]) -> None:
    now = transaction.now()
    # Redis marks no holder, so the sweep is to tell each of its successor.
    transaction.insert(
        [structs.replace(job, wake_at=now) if job.is_successor else job for job in jobs]
    )
    if records:
        ids = {job.seq: job.id for job in jobs if job.records}
        new = transaction.ancestors(list(ids.values()))
        transaction.insert_records(
            [structs.replace(one, job=new[ids[one.job]].seq) for one in records]
        )
    # A queue that has a capacity counts its stored jobs again at its first enqueue.
    states = (
        (CURRENT, job.queue, job.state.value) for job in jobs if job.state not in COUNTED_BY_ROWS
    )
    if counts := Counter(states):
        transaction.add_counts(dict(sorted(counts.items())))
