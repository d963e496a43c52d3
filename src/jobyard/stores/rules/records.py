"""How a job's operations begin and end, and how its mailbox is read.

Each function changes the job's `summary` in place, and its caller then calls `save`.
"""

from collections.abc import Iterable

from jobyard.model.fields import StoredJob
from jobyard.model.job_records import (
    LOGS_KEPT,
    OPERATION_KINDS,
    Operation,
    Record,
    RecordKind,
    RecordSummary,
    size_of,
    summary_of,
)
from jobyard.stores.rules.database import RecordKey, RecordRange
from jobyard.stores.rules.unit_of_work import UnitOfWork


def save(work: UnitOfWork, row: StoredJob, summary: RecordSummary) -> None:
    work.change(row, records=summary.encode())


def begin(work: UnitOfWork, row: StoredJob, summary: RecordSummary, operation: Operation) -> None:
    """Store an operation's record, unless an earlier run has."""
    if operation.number < summary.count:
        return
    name, text = operation.name, operation.text
    work.new_records.append(Record(row.seq, RecordKind.STEP, name, summary.count, work.now, text))
    summary.count += 1
    summary.size += size_of(text)
    summary.is_open = operation.waits
    if summary.count == 1:
        work.change(row, expires_at=None)
    _start_attempts_again(work, row)


def end(work: UnitOfWork, row: StoredJob, summary: RecordSummary, ending: str) -> None:
    """Store the ending of the last operation, in place of any that it has."""
    number = summary.count - 1
    if not summary.is_open:
        work.dropped_records.append(RecordRange(row.seq, RecordKind.ENDING, number, number))
    work.new_records.append(Record(row.seq, RecordKind.ENDING, "", number, work.now, ending))
    summary.size += size_of(ending)
    summary.is_open = False
    end_suspension(summary)
    _start_attempts_again(work, row)


def keep_log(work: UnitOfWork, row: StoredJob, text: str) -> None:
    summary = summary_of(row.records)
    work.new_records.append(Record(row.seq, RecordKind.LOG, "", summary.logs, work.now, text))
    if (oldest := summary.logs - LOGS_KEPT) >= 0:
        work.dropped_records.append(RecordRange(row.seq, RecordKind.LOG, oldest, oldest))
    summary.logs += 1
    save(work, row, summary)


def _start_attempts_again(work: UnitOfWork, row: StoredJob) -> None:
    if row.attempts or row.rescues:
        work.change(row, attempts=0, rescues=0)


def end_suspension(summary: RecordSummary) -> None:
    summary.is_suspended, summary.topic = False, None


def deadline_of(operation: Operation, now: int) -> int | None:
    return operation.until if operation.delay is None else now + operation.delay


def read_mailboxes(work: UnitOfWork, operations: Iterable[tuple[StoredJob, Operation]]) -> None:
    """Load the signals that `take_ending` may need."""
    keys = [
        RecordKey(row.seq, RecordKind.SIGNAL, operation.topic)
        for row, operation in operations
        if operation.topic is not None and summary_of(row.records).unread
    ]
    if keys:
        work.first_signals |= {one.job: one for one in work.transaction.first_records(keys)}


def take_ending(
    work: UnitOfWork, row: StoredJob, summary: RecordSummary, operation: Operation
) -> str | None:
    """The ending of an operation that need not wait. It takes the signal out of the mailbox."""
    if operation.ending is not None:
        return operation.ending
    deadline, signal = deadline_of(operation, work.now), work.first_signals.pop(row.seq, None)
    # A job that was cancelled and retried comes back to a wait whose deadline may be long past.
    is_resumed = operation.number < summary.count
    if signal and not (is_resumed and deadline is not None and signal.created_at >= deadline):
        work.dropped_records.append(RecordRange(row.seq, signal.kind, signal.number, signal.number))
        summary.unread -= 1
        summary.unread_size -= size_of(signal.value)
        return signal.value
    return "" if deadline is not None and deadline <= work.now else None


def drop_operations(work: UnitOfWork, row: StoredJob, name: str) -> bool:
    """Drop the operation of this name and the later ones. False if there is none."""
    stored = work.transaction.records([row.seq], OPERATION_KINDS) if row.records else []
    first = next((one.number for one in stored if one.name == name), None)
    if first is None:
        return False
    summary = summary_of(row.records)
    work.dropped_records += [RecordRange(row.seq, k, first, summary.count) for k in OPERATION_KINDS]
    summary.count, summary.is_open = first, False
    summary.size = sum(size_of(one.value) for one in stored if one.number < first)
    save(work, row, summary)
    return True
