"""Recording the operations of running jobs, and giving signals to jobs."""

from collections.abc import Sequence

from jobyard.model.fields import StoredJob
from jobyard.model.job_records import (
    MAX_RECORD_BYTES,
    MAX_UNREAD_SIGNALS,
    NewSignal,
    Operation,
    Record,
    RecordKind,
    RecordSummary,
    size_of,
    summary_of,
)
from jobyard.model.records import ClaimedJob, LeaseStatus, RecordReply
from jobyard.model.states import FINAL, Verdict
from jobyard.stores.rules import lifecycle, records
from jobyard.stores.rules.database import RecordKey
from jobyard.stores.rules.unit_of_work import UnitOfWork


def record(
    work: UnitOfWork, operations: Sequence[tuple[ClaimedJob, Operation]]
) -> list[RecordReply]:
    rows, busy = work.lock_rows([job.seq for job, _ in operations], wait=False)
    replies, held = [], []
    for job, operation in operations:
        status = lifecycle.lease_status(rows.get(job.seq), job.token)
        is_held = status is LeaseStatus.HELD
        replies.append(reply := RecordReply(None if is_held and job.seq in busy else status))
        if reply.status is LeaseStatus.HELD:
            held.append((rows[job.seq], operation, reply))
    records.read_mailboxes(work, ((row, operation) for row, operation, _ in held))
    repeats = {}
    for row, operation, reply in held:
        summary = summary_of(row.records)
        if operation.number >= summary.count - (summary.is_open or operation.ending is not None):
            reply.ending = _apply(work, row, summary, operation)
        elif operation.topic is not None:
            repeats[RecordKey(row.seq, RecordKind.ENDING, "", operation.number)] = reply
    for one in work.transaction.first_records(list(repeats)) if repeats else ():
        repeats[RecordKey(one.job, one.kind, "", one.number)].ending = one.value
    return replies


def _apply(
    work: UnitOfWork, row: StoredJob, summary: RecordSummary, operation: Operation
) -> str | None:
    ending = records.take_ending(work, row, summary, operation) if operation.waits else None
    if ending is None and operation.waits:
        return None
    records.begin(work, row, summary, operation)
    if ending is not None:
        records.end(work, row, summary, ending)
    records.save(work, row, summary)
    return None if operation.topic is None else ending


def send(id: str, signal: NewSignal, work: UnitOfWork) -> Verdict:
    if (row := work.load([id]).get(id)) is None:
        return Verdict.NOT_FOUND
    summary, key = summary_of(row.records), RecordKey(row.seq, RecordKind.SIGNAL_ID, signal.id)
    if summary.sent and work.transaction.first_records([key]):
        return Verdict.OK
    if row.state in FINAL or row.stop_request or not row.kind.runs_own_code:
        return Verdict.WRONG_STATE
    if summary.topic == signal.topic and (row.wake_at is None or work.now < row.wake_at):
        records.end(work, row, summary, signal.value)
        lifecycle.resume(work, row)
    else:
        summary.unread += 1
        summary.unread_size += size_of(signal.value)
        if summary.unread > MAX_UNREAD_SIGNALS or summary.unread_size > MAX_RECORD_BYTES:
            return Verdict.CONFLICT
        place = (row.seq, RecordKind.SIGNAL, signal.topic, summary.sent)
        work.new_records.append(Record(*place, work.now, signal.value))
    work.new_records.append(Record(*key, work.now, ""))
    summary.sent += 1
    records.save(work, row, summary)
    return Verdict.OK
