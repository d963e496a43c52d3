"""Transactions on PostgreSQL. An enqueue, a claim or a completion is often a single statement."""

import random
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import json

from jobyard.model.fields import JobTemplate
from jobyard.model.records import ClaimedJob, ClaimRequest, Finding, NewJob, Outcome
from jobyard.stores.postgres import diagnosis
from jobyard.stores.postgres.connection import Command, PostgresConnection, settings_of
from jobyard.stores.postgres.migrator import PostgresMigrator
from jobyard.stores.postgres.notifier import PostgresNotifier
from jobyard.stores.postgres.transaction import DIALECT, PostgresTransaction, run_set_up
from jobyard.stores.rules.database import Collision, LoneRange, ReadyRange, Snapshot
from jobyard.stores.sql.connection import Locked
from jobyard.stores.sql.server import ServerDatabase, ServerTransaction
from jobyard.stores.sql.statements import Statements
from jobyard.stores.sql.transaction import (
    SHARDS,
    UNGROUPED,
    short_insert,
    snapshot_calls,
    snapshot_of,
)
from jobyard.stores.urls import parse_url, switch

T = TypeVar("T")


class PostgresDatabase(ServerDatabase[PostgresConnection]):
    def __init__(self, url: str, namespace: str) -> None:
        super().__init__(url, namespace)
        parts = parse_url(url)
        wakes = switch("wakeups", parts.options.pop("wakeups", "true"))
        self._settings = settings_of(parts)
        self._statements = Statements(DIALECT, namespace)
        self._alone: set[ReadyRange] = set()
        """Ranges beside which the last snapshot saw no ready job. Their claims take none."""
        self.notifier = PostgresNotifier(self._pool, self.connect, namespace) if wakes else None

    def connect(self, deadline: float) -> PostgresConnection:
        return PostgresConnection(self._settings, self.location, deadline)

    def _transaction(self, connection: PostgresConnection, deadline: float) -> PostgresTransaction:
        return PostgresTransaction(connection, self._statements, self.location, deadline)

    def _migrator(self, connection: PostgresConnection) -> PostgresMigrator:
        return PostgresMigrator(connection, self._statements, self.location)

    def write(self, work: Callable[[ServerTransaction], T], *, repeatable: bool = True) -> T:
        def observed(transaction: ServerTransaction) -> tuple[T, bool]:
            assert isinstance(transaction, PostgresTransaction)
            return work(transaction), transaction.has_news

        answer, has_news = super().write(observed, repeatable=repeatable)
        if has_news and self.notifier:
            self.notifier.notify()
        return answer

    def add_ready(
        self, jobs: Sequence[NewJob], templates: set[JobTemplate], args_by_id: dict[str, str]
    ) -> bool:
        name, values = short_insert(jobs, templates, args_by_id)
        commands: list[Command] = [(self._statements.get(name).numbered, values)]

        notifier = self.notifier

        def insert(connection: PostgresConnection, _: float) -> tuple[bool, bool]:
            """Whether the jobs are added, and whether the workers have been told."""
            try:
                if notifier and notifier.is_quiet and connection.is_set_up:
                    return notifier.run_and_notify(connection, commands), True
                result = run_set_up(connection, self._statements, commands)[-1]
            except Collision:  # Looking for each id before inserting it would be slow.
                return False, False
            return bool(result.command_tuples), False

        is_added, has_notified = self._run(insert)
        if is_added and notifier and not has_notified:
            notifier.notify()
        return is_added

    def claim_ungrouped(
        self, lone: LoneRange, request: ClaimRequest, most: int
    ) -> tuple[list[ClaimedJob], Snapshot | None]:
        queue, pool, room = lone.ready.queue, lone.ready.pool, request.slots + request.prefetch
        parameters = {
            "queue": queue,
            "pool": pool,
            "settings": lone.settings,
            "earlier_queues": list(request.queues[: request.queues.index(queue)]),
            "other_pools": [one.value for one in request.pool.reads if one is not pool],
            "skip": list(request.skip),
            "no_prefetch": list(request.no_prefetch),
            "slots": request.slots,
            "room": room,
            "max_bytes": request.max_bytes,
            "token": request.token,
            "lease": request.lease,
        }

        take = ("claim_ungrouped", parameters)

        def claim(
            connection: PostgresConnection, deadline: float
        ) -> tuple[list[Any], Snapshot | None]:
            connection.expect_open()
            transaction = self._transaction(connection, deadline)
            if lone.ready not in self._alone:
                uses, ranges, rows = transaction.commit_with(
                    *snapshot_calls(request.queues, most), take
                )
                return rows, snapshot_of(transaction.now(), uses, ranges)
            rows, ((next_wake, has_unfilled_groups, has_ready),) = transaction.commit_with(
                take, ("after_claim", {"queues": list(request.queues)})
            )
            if has_ready and len(rows) < room:
                return rows, None
            return rows, Snapshot(transaction.now(), next_wake, has_unfilled_groups, {}, {})

        rows, snapshot = self._run(claim, repeatable=False)
        # Jobs that it could not take, as those of a paused queue, count as others.
        if snapshot and snapshot.ready.keys() <= ({lone.ready} if rows else set()):
            self._alone.add(lone.ready)
        else:
            self._alone.discard(lone.ready)
        rows.sort()
        shared = (*UNGROUPED, queue, request.token)
        jobs = [ClaimedJob(*row + shared) for row in rows]
        jobs.sort(key=attrgetter("priority"), reverse=True)
        return jobs, snapshot

    def complete_alone(self, outcomes: Sequence[Outcome], retention: int) -> Sequence[Outcome]:
        results = {one.job.seq: (one.job.token, one.result) for one in outcomes}
        if not results or len(results) < len(outcomes):  # One job has outcomes of two claims.
            return outcomes
        batch = {"seqs": list(results), "results": json.encode(results), "retention": retention}
        complete = ("complete", batch | {"now": None, "shard": random.randrange(SHARDS)})

        def run(connection: PostgresConnection, deadline: float) -> set[int]:
            try:
                (((seqs,),),) = self._transaction(connection, deadline).commit_with(complete)
            except Locked:  # The rules can pass over that job.
                connection.roll_back()
                return set()
            return set(json.decode(seqs))

        done = self._run(run)
        return [] if len(done) == len(results) else [o for o in outcomes if o.job.seq not in done]

    def diagnose(self) -> list[Finding]:
        jobs = f'"{self.namespace}_jobs"'
        return self._run(lambda one, _: list(diagnosis.findings(one, jobs)), writes=False)

    def close(self) -> None:
        if self.notifier:
            self.notifier.finish()
        super().close()
