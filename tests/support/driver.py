"""Drives a store by hand, as producers and workers would, through the contract alone.

Tests give each job a task name of its own, and then speak of it by that name.
"""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from msgspec import structs

from jobyard import Spec
from jobyard.model import outcomes
from jobyard.model.failures import failure
from jobyard.model.job_records import NewSignal, Operation, RecordKind
from jobyard.model.planning import plan, plan_returned
from jobyard.model.records import ClaimRequest, LeaseStatus, Outcome, Query
from jobyard.model.states import Pool, State
from jobyard.model.steps import Suspension
from jobyard.model.tasks import Tasks
from jobyard.model.times import MINUTE
from tests.support.waiting import wait_until

HOUR = 3600
"""A delay that no test waits out."""
MOMENT = 0.02
"""A delay that tests do wait out."""
LEASE = 60 * MINUTE
BOOM = failure("Boom", "it broke")

AWKWARD_KEYS = [
    *("a", "A", "a ", " a", "á", "a\u0301", "ss", "ß", "1", "01", "1.0", "null", "a\tb\nc"),
    *("{a}", "a:b", "a,b", "a.b", "$a", "%s", "a%", "a_", "?", "*", "'\"`", "\\", "[1]"),
    *("😀", "😁", "x" * 255, "x" * 254 + "y", "😀" * 255, "😀" * 254 + "😁"),
]
"""All different, though some collation, parser or index would confuse or choke on them."""

_claims = itertools.count()


def new_token():
    return f"worker:{next(_claims)}"


def specs(names, **options):
    return [Spec(name, **options) for name in names]


def names(jobs):
    return [job.task for job in jobs]


def backing_off(job, delay=0):
    return Outcome(job, State.SCHEDULED, error=BOOM.encode(), spent=True, delay=delay)


def receiving(number, topic="t", **deadline):
    return Operation(number, f"op-{number}", "{}", True, topic, **deadline)


def sleeping(number, delay):
    return Operation(number, f"op-{number}", "{}", True, delay=delay)


def waiting_in(job, operation, children=None):
    return outcomes.suspended(job, Suspension(operation, "it waits", children))


def race(count, work):
    """Call `work(n)` on this many threads at once, and return the answers."""
    barrier = threading.Barrier(count)

    def run(n):
        barrier.wait()
        return work(n)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


class Driver:
    def __init__(self, store):
        self.store = store
        self.ids = {}
        self.held = {}

    # Producing

    def add(self, *given, pool=Pool.UNKNOWN, **options):
        """Add the specs in one call. Returns their ids."""
        jobs = [job for spec in given for job in plan(spec, Tasks())]
        for job in jobs if pool is not Pool.UNKNOWN else ():
            job.template = structs.replace(job.template, pool=pool)
        self._remember(jobs)
        return self.store.transitions.add(jobs, **options)

    def _remember(self, jobs):
        self.ids |= {job.template.label or job.template.task: job.id for job in jobs}

    def limit(self, queue="default", **values):
        self.store.metadata.configure_queue(queue, overrides=values)

    def limit_group(self, name, paused=None, **values):
        self.store.metadata.configure_group("default", name, paused=paused, overrides=values)

    # Working

    def ask(self, slots=100, queues=("default",), lease=LEASE, **more):
        if "skip" in more:
            more.setdefault("pool", Pool.SHARED)
        claim = self.store.transitions.claim(
            ClaimRequest(list(queues), new_token(), lease, slots, **more)
        )
        self.held |= {job.task: job for job in claim.jobs}
        return claim

    def claim(self, *args, **kwargs):
        """The names of the jobs that one claim gets."""
        return names(self.ask(*args, **kwargs).jobs)

    def claim_all(self, slots=100, **more):
        """As a worker does, it asks again while the store says that there is more."""
        claims = [self.ask(slots, **more)]
        while claims[-1].more:
            claims.append(self.ask(slots, **more))
        return [job.task for claim in claims for job in claim.jobs]

    def claim_when_due(self, *args, **kwargs):
        def attempt():
            self.store.transitions.sweep()
            return self.claim(*args, **kwargs)

        return wait_until(attempt, "a job to fall due")

    def settle(self, *given):
        assert self.store.transitions.settle(given) == []

    def complete(self, *tasks):
        self.settle(*(outcomes.completed(self.held[task], "null") for task in tasks))

    def fail(self, *tasks):
        self.settle(*(outcomes.failed(self.held[task], BOOM) for task in tasks))

    def confirm_stopped(self, *tasks):
        self.settle(*(outcomes.cancelled(self.held[task]) for task in tasks))

    def delegate(self, task, spec):
        job = self.held[task]
        children = plan_returned(spec, Tasks(), job.id)
        self._remember(children)
        self.settle(outcomes.delegated(job, children))

    def record(self, task, operation):
        """A number stands for a plain step."""
        if isinstance(operation, int):
            operation = Operation(operation, f"op-{operation}", "{}")
        return self.store.transitions.record([(self.held[task], operation)])[0]

    def wait_in(self, task, operation):
        self.settle(waiting_in(self.held[task], operation))

    def call(self, task, number, spec):
        job = self.held[task]
        children = plan_returned(spec, Tasks(), job.id)
        self._remember(children)
        self.settle(waiting_in(job, Operation(number, f"op-{number}", "{}", True), children))

    def send(self, task, value, topic="t", id=None):
        return self.store.transitions.send(
            self.ids[task], NewSignal(topic, value, id or new_token())
        )

    def records(self, task, kind):
        """The values of a job's records of one kind, in order."""
        found = self.store.queries.records([self[task].seq], [RecordKind(kind)])
        return [one.value for one in sorted(found, key=lambda one: one.number)]

    def drain(self, slots=100, **more):
        """Complete jobs until none is ready. Returns the names, claim by claim."""
        claims = []
        while jobs := self.ask(slots, **more).jobs:
            self.settle(*(outcomes.completed(job, "null") for job in jobs))
            claims.append(names(jobs))
        return claims

    def let_lapse(self, *tasks):
        statuses = self.store.transitions.heartbeat([self.held[task] for task in tasks], 1)
        assert LeaseStatus.LOST not in statuses
        renewed = self.store.queries.now()
        wait_until(lambda: self.store.queries.now() > renewed + 1, "the lease to end")

    def lose_worker_of(self, *tasks):
        self.let_lapse(*tasks)
        rescued = self.store.transitions.sweep(self.store.queries.now()).rescued
        assert sorted(rescued) == sorted(self.held[task].id for task in tasks)

    def sweep(self):
        while self.store.transitions.sweep().more:
            pass

    def sweep_until(self, condition):
        return wait_until(lambda: self.store.transitions.sweep() and condition(), "the sweep")

    # Steering and looking

    def cancel(self, *jobs):
        return self.store.transitions.control("cancel", [self.ids[name] for name in jobs])

    def retry(self, *jobs):
        return self.store.transitions.control("retry", [self.ids[name] for name in jobs])

    def remove(self, *jobs):
        return self.store.transitions.control("remove", [self.ids[name] for name in jobs])

    def __getitem__(self, name):
        """A job's record, by its label or else its task."""
        (record,) = self.store.queries.get([self.ids[name]])
        return record

    def states(self, *jobs):
        """As one string, such as "ready blocked gone"."""
        records = self.store.queries.get([self.ids[name] for name in jobs])
        found = {record.id: record.state for record in records}
        return " ".join(found.get(self.ids[name], "gone") for name in jobs)

    def find(self, page_size=1000, **filters):
        page = self.store.queries.find(Query(**filters), None, page_size)
        records = list(page.jobs)
        while page.cursor is not None:
            page = self.store.queries.find(Query(**filters), page.cursor, page_size)
            assert len(page.jobs) <= page_size
            records += page.jobs
        return records

    def counts(self, queue="default"):
        (stats,) = self.store.queries.stats(queue)
        return {state.value: n for state in State if (n := getattr(stats, state))}

    def groups(self, queue="default"):
        """(in flight, limit, waiting) by name."""
        groups = self.store.queries.groups(queue, None, 1000)
        return {group.name: (group.in_flight, group.limit, group.waiting) for group in groups}

    def check_stats(self, records=None):
        records = self.find() if records is None else records
        counted = Counter((record.queue, record.state) for record in records)
        stats = {
            (s.name, state): getattr(s, state)
            for s in self.store.queries.stats()
            for state in State
        }
        assert {key: count for key, count in stats.items() if count} == counted
