"""The `Transitions` contract: each operation as one transaction, or a few bounded ones."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from jobyard.model import failures
from jobyard.model.errors import StoreUnavailable
from jobyard.model.fields import StopRequest
from jobyard.model.job_records import NewSignal, Operation
from jobyard.model.records import (
    Claim,
    ClaimedJob,
    ClaimRequest,
    LeaseStatus,
    NewJob,
    Outcome,
    RecordReply,
    Retention,
    SweepResult,
    trees,
)
from jobyard.model.states import FINAL, Kind, Pool, State, Verdict
from jobyard.model.times import time_until
from jobyard.stores import admission
from jobyard.stores.contract import CONTROL_BATCH, MAX_BATCH, AnyAction, Seen, Transitions
from jobyard.stores.rules import (
    adding,
    capacities,
    claiming,
    lifecycle,
    pruning,
    records,
    shares,
    steps,
    throttling,
)
from jobyard.stores.rules.control import control
from jobyard.stores.rules.database import (
    UNIQUE_KEYS,
    Collision,
    Database,
    KeyInDoubt,
    LoneRange,
    Snapshot,
    Transaction,
)
from jobyard.stores.rules.flows import conclude, propagate
from jobyard.stores.rules.groups import note_group
from jobyard.stores.rules.shares import Share
from jobyard.stores.rules.unit_of_work import UnitOfWork

T = TypeVar("T")

_DOUBT_TIMEOUT = 3.4
"""Seconds to wait for a caller's transaction that holds a unique key, within `CALL_DEADLINE`."""

_FEW_QUEUES = 32
"""With more, trying the last claim's range first would probe too many earlier queues."""


class _Shortfall(Exception):
    """`Transaction.complete` met a stale token, a successor or a request to stop."""


class TransactionalTransitions(Transitions):
    def __init__(self, database: Database[Transaction], retention: Retention) -> None:
        self._database = database
        self._retention = retention
        self._grouped_first: dict[str, bool] = {}
        self._lone_ranges: dict[Pool, LoneRange | None] = {}

    def _run(self, rule: Callable[[UnitOfWork], T]) -> T:
        """Run a rule and all that it sets off, as one transaction."""

        def transact(transaction: Transaction) -> T:
            transaction.expect_locks()
            answer = rule(work := UnitOfWork(transaction, self._retention))
            conclude(work)
            return answer

        return self._database.write(transact)

    # The way in

    def add(self, jobs: Sequence[NewJob], *, waive_capacity: bool = False) -> list[str]:
        database, templates = self._database, admission.templates_of(jobs)
        lost_replies = database.lost_replies
        args_by_id = admission.ready_args(jobs, templates)
        if args_by_id and database.add_ready(jobs, templates, args_by_id):
            return list(args_by_id)
        pause, give_up = 0.005, time.monotonic() + _DOUBT_TIMEOUT
        while jobs:
            try:
                ids = database.write_shared(partial(self._add, jobs, waive_capacity))
            except KeyInDoubt:
                if time.monotonic() > give_up:
                    reason = "a transaction that is still open has added a job with this unique key"
                    raise StoreUnavailable(f"{database.location}: {reason}") from None
                time.sleep(pause := min(0.5, 2 * pause))  # It holds no lock here, so workers go on.
            else:
                is_certain = lost_replies == database.lost_replies
                return ids if is_certain else admission.after_lost_reply(jobs, ids)
        return []

    def _add(
        self, jobs: Sequence[NewJob], waive_capacity: bool, transaction: Transaction
    ) -> list[str]:
        whole, templates = trees(jobs), admission.templates_of(jobs)
        # An empty flow ends as it is added, which may start any job.
        has_empty = any(one.kind is not Kind.TASK and one.size == 0 for one in templates)
        if has_empty or any(one.group is not None for one in templates):
            transaction.expect_locks()
        conflicts = transaction.find_conflicts(wanted := admission.wanted_by(whole))
        if conflicts.capacities and not waive_capacity:
            transaction.lock(capacities.scopes(locked := conflicts.capacities))
            conflicts = transaction.find_conflicts(wanted)
            if conflicts.capacities.keys() - locked:
                raise Collision("a queue has just been given a capacity")
        work = UnitOfWork(transaction, self._retention)
        if has_empty:
            work.use_declared_retention()
        ids = adding.add(work, whole, conflicts, waive_capacity=waive_capacity)
        conclude(work)
        return ids

    # Running

    def claim(self, request: ClaimRequest) -> Claim:
        # A range that stood alone at the last claim most likely still does.
        tried, taken, snapshot = None, list[ClaimedJob](), None
        lone = None if request.window else self._lone_ranges.get(request.pool)
        if lone and len(request.queues) <= _FEW_QUEUES and lone.ready.queue in request.queues:
            tried, (taken, snapshot) = lone, self._claim_ungrouped(lone, request)
        snapshot = snapshot or self._snapshot(request)
        if snapshot.has_unfilled_groups:
            self._run(_note_unfilled_groups)
            snapshot = self._snapshot(request)
        all_shares = shares.shares_of(snapshot, request)
        open_shares = [share for share in all_shares if share.is_open]
        closed = [share.opens_in(snapshot.now) for share in all_shares if not share.is_open]
        if open_shares and not (taken or request.window):
            lone = self._lone_ranges[request.pool] = shares.lone_range(open_shares)
            if lone and lone != tried:
                taken, later = self._claim_ungrouped(lone, request)
                snapshot = later or snapshot
        claim = self._claim_others(request, open_shares, taken, snapshot.now)
        claim.jobs[:0] = taken
        for wait in (*closed, claiming.AFTER_BUSY if snapshot.has_unfilled_groups else None):
            claiming.retry_within(claim, wait)
        claim.sweep_in = time_until(snapshot.next_wake, claim.now)
        return claim

    def _claim_ungrouped(
        self, lone: LoneRange, request: ClaimRequest
    ) -> tuple[list[ClaimedJob], Snapshot | None]:
        return self._database.claim_ungrouped(lone, request, shares.most_counted(request))

    def _snapshot(self, request: ClaimRequest) -> Snapshot:
        most = shares.most_counted(request)
        return self._database.read(lambda transaction: transaction.snapshot(request.queues, most))

    def _claim_others(
        self, request: ClaimRequest, all_shares: list[Share], taken: list[ClaimedJob], now: int
    ) -> Claim:
        if taken:
            all_shares = [share for share in all_shares if share.name != taken[0].queue]
        if not all_shares or len(taken) == request.slots + request.prefetch:
            return Claim([], now)
        left = claiming.what_is_left(request, taken)

        def transact(transaction: Transaction) -> Claim:
            if any(
                one.is_limited or one.has_wide_groups or one.limits_groups for one in all_shares
            ):
                transaction.expect_locks()
            work = UnitOfWork(transaction, self._retention)
            taking = claiming.Claiming(work, left, self._grouped_first, now, has_begun=bool(taken))
            return taking.run(all_shares)

        return self._database.write(transact, repeatable=False)

    def heartbeat(
        self,
        jobs: Sequence[ClaimedJob],
        lease: int,
        progress: Mapping[int, str] | None = None,
        notes: Mapping[int, str] | None = None,
        busy: list[ClaimedJob] | None = None,
    ) -> list[LeaseStatus]:
        texts = {"progress": progress or {}, "notes": notes or {}}
        unsent: list[ClaimedJob] = []

        def renew(
            jobs: Sequence[ClaimedJob], wait: bool, transaction: Transaction
        ) -> list[LeaseStatus]:
            unsent.clear()
            work, seqs = UnitOfWork(transaction, self._retention), {job.seq for job in jobs}
            rows, locked = work.lock_rows(seqs, wait=wait)
            statuses = [lifecycle.lease_status(rows.get(job.seq), job.token) for job in jobs]
            for job, status in zip(jobs, statuses, strict=True):
                if status is LeaseStatus.LOST:
                    continue
                own = {name: one[job.seq] for name, one in texts.items() if job.seq in one}
                if job.seq not in locked:
                    work.change(rows[job.seq], lease_until=work.now + lease, **own)
                elif own:
                    unsent.append(job)
            work.close()
            return statuses

        # One locked row must not hold up the other leases. No sweep can rescue it meanwhile.
        statuses = self._database.write(partial(renew, jobs, False)) if jobs else []
        if busy is not None:
            busy += unsent
        elif unsent:
            self._database.write(partial(renew, list(unsent), True))
        return statuses

    def record(self, operations: Sequence[tuple[ClaimedJob, Operation]]) -> list[RecordReply]:
        def transact(transaction: Transaction) -> list[RecordReply]:
            replies = steps.record(work := UnitOfWork(transaction, self._retention), operations)
            work.close()
            return replies

        return self._database.write(transact) if operations else []

    def send(self, id: str, signal: NewSignal) -> Verdict:
        return self._run(partial(steps.send, id, signal))

    def abandon(self, token: str) -> None:
        def hand_back(work: UnitOfWork) -> None:
            for row in work.track(work.transaction.lock_running(token)):
                lifecycle.hand_back(work, row)

        self._run(hand_back)

    # The way out

    def settle(
        self, outcomes: Sequence[Outcome], busy: list[Outcome] | None = None
    ) -> list[Outcome]:
        # A completed job that has no parent and no follow-ups ends without its row being loaded.
        simple = [
            one
            for one in outcomes
            if one.result is not None and not (one.job.has_dependents or one.log or one.was_busy)
        ]
        others: Sequence[Outcome] = ()
        if len(simple) < len(outcomes):
            are_simple = set(map(id, simple))
            others = [one for one in outcomes if id(one) not in are_simple]
        elif not any(one.job.group for one in simple):
            outcomes = self._database.complete_alone(simple, self._retention.completed)
            simple = list(outcomes)
        if not outcomes:
            return []
        settle = partial(self._settle, busy is None)
        try:
            refused, skipped = self._database.write(partial(settle, simple, others))
        except _Shortfall:
            refused, skipped = self._database.write(partial(settle, (), outcomes))
        if busy is not None:
            busy += skipped
        for outcome in skipped:
            outcome.was_busy = True
        return refused

    def _settle(
        self,
        waits: bool,
        simple: Sequence[Outcome],
        others: Sequence[Outcome],
        transaction: Transaction,
    ) -> tuple[list[Outcome], list[Outcome]]:
        """Returns the outcomes that it refused, and those whose job or flow was busy."""
        if transaction.has_met_lock and not waits:
            simple, others = (), [*simple, *others]
        grouped = [one.job for one in simple if one.job.group]
        if grouped or any(map(_reaches_others, others)):
            transaction.expect_locks()
        if simple and transaction.complete(simple, self._retention.completed) != len(simple):
            raise _Shortfall
        # Only an ending reaches the flows above a job.
        tied = [one.job.id for one in others if one.job.has_dependents and one.state in FINAL]
        work = UnitOfWork(transaction, self._retention)
        work.allow_for(len(tied))
        for queue, count in Counter([one.job.queue for one in simple]).items():
            work.count_move(queue, State.RUNNING, State.COMPLETED, count)
        for job in grouped:
            note_group(work, job.queue, job.group)
        busy = work.lock_flows_above(tied, wait=waits)
        seqs = {one.job.seq for one in others if one.job.id not in busy}
        found, locked = work.lock_rows(seqs, wait=waits)
        rows = {row.seq: row for row in work.track(found[seq] for seq in found.keys() - locked)}
        waiting = [(rows.get(one.job.seq), one.job, one.operation) for one in others]
        records.read_mailboxes(
            work,
            ((row, op) for row, job, op in waiting if op and row and row.token == job.token),
        )
        refused, skipped = [], []
        for outcome in others:
            row = rows.get(outcome.job.seq)
            if outcome.job.id in busy or outcome.job.seq in locked:
                skipped.append(outcome)
            elif row and lifecycle.is_held(row, outcome.job.token):
                lifecycle.settle(work, row, outcome)
            else:
                refused.append(outcome)
        unapplied = {*map(id, refused), *map(id, skipped)}
        throttling.hold_groups(work, (one for one in others if id(one) not in unapplied))
        conclude(work)
        return refused, skipped

    # The sweep

    def sweep(self, rescue_before: int | None = None) -> SweepResult:
        pending = self._database.read(lambda transaction: transaction.pending_maintenance())
        swept = SweepResult(pending.now, bool(pending.lapsed))
        swept.sweep_in = time_until(pending.next_wake, pending.now)
        if swept.sweep_in == 0 or pending.expired or (rescue_before and pending.lapsed):
            swept.rescued, swept.more = self._run(partial(_move_overdue, rescue_before))
            snapshot = self._database.read(lambda transaction: transaction.snapshot([], 1))
            swept.sweep_in = time_until(snapshot.next_wake, snapshot.now)
        if pending.prunable:
            swept.more |= self._run(_prune)
        if pending.stale_metadata:
            swept.more |= self._run(lambda work: work.transaction.vacuum_metadata())
        return swept

    # Control by hand

    def control(
        self,
        action: AnyAction,
        ids: Sequence[str],
        seen: Seen | None = None,
        from_step: str | None = None,
    ) -> list[Verdict]:
        def carry_on(work: UnitOfWork) -> bool:
            work.use_declared_retention()
            return _move_overdue(None, work)[1]

        all_verdicts = []
        for start in range(0, len(ids), CONTROL_BATCH):
            batch = ids[start : start + CONTROL_BATCH]
            verdicts, more, removed = self._run(
                partial(control, action, batch, seen or {}, from_step)
            )
            all_verdicts += verdicts
            while more:  # There may be no worker to finish a large flow.
                more = self._run(carry_on)
            self.purge(removed)
        return all_verdicts

    def purge(self, seqs: Sequence[int]) -> None:
        def step(seqs: Sequence[int], work: UnitOfWork) -> list[int]:
            stopped = [
                pruning.prunable_of(row)
                for row in work.transaction.lock_by_seq(sorted(seqs))
                if row.stop_request is StopRequest.REMOVE and row.state in FINAL
            ]
            return [flow.seq for flow in pruning.purge(work, stopped)]

        while seqs:
            seqs = self._run(partial(step, seqs))

    def edit(self, id: str, changes: Mapping[str, str | None]) -> bool:
        def apply(work: UnitOfWork) -> bool:
            row = work.load([id]).get(id)
            if row and changes:
                work.change(row, **changes)
            return row is not None

        return self._run(apply)


def _reaches_others(outcome: Outcome) -> bool:
    may_follow_up = outcome.state is State.FAILED and outcome.on_failure != []
    job = outcome.job
    return bool(job.has_dependents or job.group or outcome.children or may_follow_up)


def _note_unfilled_groups(work: UnitOfWork) -> None:
    for queue, name in work.transaction.take_unfilled_groups():
        if queue == UNIQUE_KEYS:
            work.keys_to_pass.add(name)
        else:
            note_group(work, queue, name)


def _move_overdue(rescue_before: int | None, work: UnitOfWork) -> tuple[list[str], bool]:
    """Expire, rescue and wake jobs. Returns the ids of the rescued, and whether more is due."""
    lock_overdue = work.transaction.lock_overdue
    expired = work.track(lock_overdue("expired", work.now))
    lapsed = work.track(lock_overdue("lapsed", rescue_before)) if rescue_before else []
    due = work.track(lock_overdue("due", work.now))
    is_full = MAX_BATCH in (len(expired), len(lapsed), len(due))
    work.allow_for(len(expired) + len(lapsed) + len(due))
    # Waking a task tells its flow nothing. Any other job of a busy flow is left for a later sweep.
    may_end = [*expired, *lapsed, *(row for row in due if row.is_flow)]
    busy = work.lock_flows_above([row.id for row in may_end if row.parent], wait=False)
    expired, lapsed, due = (
        [row for row in rows if row.id not in busy] for rows in (expired, lapsed, due)
    )
    for row in expired:
        lifecycle.fail(work, row, failures.EXPIRED)
    for row in lapsed:
        lifecycle.rescue(work, row)
    for row in due:
        if row.state not in FINAL:
            lifecycle.wake(work, row)
    propagate(work)
    return [row.id for row in lapsed], work.cut_short or is_full


def _prune(work: UnitOfWork) -> bool:
    jobs = work.transaction.lock_prunable(MAX_BATCH)
    return bool(pruning.purge(work, jobs)) or len(jobs) == MAX_BATCH
