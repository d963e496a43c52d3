"""Random, seeded histories of the whole contract, each step checked against a plain model."""

import contextlib
import uuid
from collections import Counter, defaultdict

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec import json, structs

from jobyard import QueueFull, Spec, parallel, pipeline
from jobyard.model import outcomes
from jobyard.model.failures import MAX_RESCUES
from jobyard.model.job_records import NewSignal, Operation, RecordKind
from jobyard.model.planning import plan, plan_returned
from jobyard.model.records import Declared, LeaseStatus, Retention, Route
from jobyard.model.tasks import Tasks
from jobyard.model.times import DAY, SECOND
from jobyard.stores import open_store
from tests.support import reference as model
from tests.support.driver import (
    BOOM,
    HOUR,
    LEASE,
    Driver,
    backing_off,
    receiving,
    sleeping,
    waiting_in,
)
from tests.support.waiting import wait_until

EXAMPLES = {"sqlite": 40, "mongodb": 3}
QUEUES = ("default", "other")
INSTANT = 1e-6
FOLLOW_UPS = {"on_failure": Spec("alarm", queue="after"), "on_finish": Spec("tidy", queue="after")}

queues = st.sampled_from(["default", *QUEUES])
topics = st.sampled_from("ttu")
picks = st.integers(0, 50)
rarely = st.sampled_from([False, False, False, True])
extras = st.sampled_from([{}, {}, {}, {}, {"delay": INSTANT}, {"delay": HOUR}, FOLLOW_UPS])
groups = st.just({}) | st.fixed_dictionaries(
    {"group": st.sampled_from("ggh"), "group_limit": st.sampled_from([1, 1, 2, 3])}
)
tasks = st.builds(
    lambda name, queue, priority, group, extra: Spec(
        name, queue=queue, priority=priority, **group, **extra
    ),
    *(st.sampled_from(["t", "t", "once"]), queues, st.integers(0, 1), groups, extras),
)


def flows_of(members):
    some = st.lists(members, max_size=3)
    flows = st.builds(pipeline, some) | st.builds(parallel, some, max_failures=st.integers(0, 1))
    return st.builds(lambda flow, extra: flow.using(**extra), flows, extras)


any_spec = tasks | flows_of(tasks | flows_of(tasks | flows_of(tasks)))


def pick(jobs, index):
    return list(jobs)[-1 - index % len(jobs)]


class Machine(RuleBasedStateMachine):
    def __init__(self, backend):
        super().__init__()
        namespace = f"m{uuid.uuid4().hex[:12]}"
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(backend.drop, namespace)
        self.store, self.hasty_store = (
            self.cleanup.enter_context(
                contextlib.closing(open_store(backend.url_for(namespace), namespace, retention))
            )
            for retention in (Retention(), Retention(0, 0))
        )
        self.yard = Driver(self.store)
        routes = json.encode({"once": Route(rerun=False)}).decode()
        assert self.store.metadata.declare(None, {Declared.ROUTES: routes}, {})
        self.model = model.Reference()
        self.held, self.stale, self.owners = {}, [], {}
        self.rescues = 0

    def teardown(self):
        self.cleanup.close()

    @contextlib.contextmanager
    def acting(self, prune):
        """With `prune`, what ends in this step is kept for no time."""
        self.model.keeps_endings = not prune
        yield self.hasty_store if prune else self.store
        self.model.advance_flows()
        self.model.keeps_endings = True

    def release(self, index):
        claimed = self.held.pop(pick(self.held, index))
        self.stale.append(claimed)
        return claimed, self.model.jobs[claimed.id]

    @initialize(specs=st.lists(any_spec, min_size=2, max_size=5))
    def begin(self, specs):
        for spec in specs:
            self.add(spec, unique=None)
        self.store_agrees_with_the_model()
        self.claim("default", 3)

    @rule(spec=any_spec, unique=st.sampled_from([None, None, "k", "l"]))
    def add(self, spec, unique):
        self._add(plan(spec.using(unique=unique), Tasks()))

    @rule(task=tasks, unique=st.sampled_from("kkl"))
    def debounce(self, task, unique):
        self._add(plan(task.using(delay=None).using(unique=unique, debounce=0), Tasks()))

    def _add(self, tree):
        template = tree[0].template
        holder, is_debounced = self.model.holder(template.unique), template.debounce is not None
        if holder and is_debounced and not holder.has_started:
            assert self.store.transitions.add(tree) == [holder.id]
            self.model.replace(holder, template)
        elif holder and (holder.state == model.DORMANT or not (is_debounced or holder.stopping)):
            assert self.store.transitions.add(tree) == [holder.id]
        elif self.model.has_room(tree):
            assert self.store.transitions.add(tree) == [tree[0].id]
            self.model.add(tree, is_successor=bool(holder))
            self.model.advance_flows()
        else:
            with pytest.raises(QueueFull):
                self.store.transitions.add(tree)

    @rule(
        task=tasks, before=st.lists(tasks, max_size=2), shape=st.sampled_from([pipeline, parallel])
    )
    def add_and_expire(self, task, before, shape):
        task = task.using(expires=INSTANT, delay=None)
        tree = plan(shape(before, task) if before else task, Tasks())
        self._add(tree)
        if job := self.model.jobs.get(tree[-1].id):
            self.yard.sweep_until(lambda: self.store.queries.get([job.id])[0].state.final)
            self.model.end(job, model.FAILED)

    @rule(queue=queues, slots=st.integers(1, 4))
    def claim(self, queue, slots):
        jobs = (claim := self.yard.ask(slots, [queue])).jobs
        for claimed in jobs:
            job, startable = self.model.jobs[claimed.id], self.model.startable(queue)
            assert job in startable
            if plain := [one for one in startable if not one.group]:
                first = max(plain, key=lambda one: one.template.priority)
                assert job is first or (job.group and claimed.priority >= first.template.priority)
            assert claimed.attempts == job.attempts
            job.state, job.holds_slot, job.has_token = model.RUNNING, True, True
            self.model.claims[job.group] += self.model.group_rates.get(job.group) is not None
            self.held[job.id] = claimed
        assert len(jobs) <= slots
        if claim.more and len(jobs) < slots:
            return self.claim(queue, slots - len(jobs))
        assert len(jobs) == slots or not self.model.startable(queue, surely=True)

    @precondition(lambda self: self.held)
    @rule(
        which=st.lists(st.tuples(picks, st.sampled_from("cccffxsbh")), min_size=1, max_size=3),
        prune=rarely,
    )
    def settle(self, which, prune):
        with self.acting(prune) as store:
            batch = [self._outcome(*self.release(index), how) for index, how in which if self.held]
            assert store.transitions.settle(batch) == []

    def _outcome(self, claimed, job, how):
        job.attempts += how in "fb"
        job.has_token = how != "h" or job.stopping
        if how in "cfx":
            self.model.end(
                job, {"c": model.COMPLETED, "f": model.FAILED, "x": model.CANCELLED}[how]
            )
        else:
            self.model.postpone(job, {"s": model.LATER, "b": model.SOON, "h": model.DUE}[how])
        return {
            "c": outcomes.completed(claimed, "1"),
            "f": outcomes.failed(claimed, BOOM),
            "x": outcomes.cancelled(claimed),
            "s": outcomes.snoozed(claimed, HOUR),
            "b": backing_off(claimed),
            "h": outcomes.handed_back(claimed),
        }[how]

    @precondition(lambda self: self.held)
    @rule(index=picks, spec=any_spec)
    def return_a_spec(self, index, spec):
        claimed, job = self.release(index)
        tree = plan_returned(spec, Tasks(), job.id)
        self.yard.settle(outcomes.delegated(claimed, tree))
        self.model.delegate(job, tree)

    @precondition(lambda self: self.held)
    @rule(index=picks, topic=st.none() | topics)
    def record_a_step_or_take_a_signal(self, index, topic):
        claimed = self.held[pick(self.held, index)]
        job = self.model.jobs[claimed.id]
        number, ending, status = job.next_operation, None, LeaseStatus.HELD
        if topic:
            operation = receiving(number, topic)
        elif job.is_in_operation:
            operation = Operation(number, f"op-{number}", "", True, ending="own")
        else:
            operation = Operation(number, f"op-{number}", "{}")
        if job.stopping:
            status = LeaseStatus.CANCELLED
        elif not topic:
            job.record(operation.ending or model.STEP)
        elif ending := job.take_signal(topic):
            job.record(ending)
        for _ in range(2):  # The second is what follows a lost reply.
            (reply,) = self.store.transitions.record([(claimed, operation)])
            assert (reply.status, reply.ending) == (status, ending)

    @precondition(lambda self: self.held)
    @rule(index=picks, topic=st.none() | topics, is_brief=rarely)
    def sleep_or_receive(self, index, topic, is_brief):
        claimed, job = self.release(index)
        number, delay = job.next_operation, 1 if is_brief else DAY
        operation = receiving(number, topic, delay=delay) if topic else sleeping(number, delay)
        self.yard.settle(waiting_in(claimed, operation))
        self.model.wait(job, topic, model.SOON if is_brief else model.LATER)

    @precondition(lambda self: self.held)
    @rule(index=picks, spec=any_spec)
    def call(self, index, spec):
        claimed, job = self.release(index)
        # A worker refuses a call into a group whose slot a caller keeps.
        tree = plan_returned(spec, Tasks(), job.id)
        for new in tree:
            if new.template.group:
                new.template = structs.replace(new.template, group=f"under {job.id}")
        self.yard.settle(waiting_in(claimed, sleeping(job.next_operation, None), tree))
        self.model.call(job, tree)

    @precondition(lambda self: self.model.jobs)
    @rule(index=picks, topic=topics, id=st.sampled_from("abcdefgh"), to_a_waiter=st.booleans())
    def send(self, index, topic, id, to_a_waiter):
        jobs = self.model.jobs.values()
        awaiting = [job for job in jobs if job.topic or job.id in self.held]
        job = pick(awaiting if to_a_waiter and awaiting else jobs, index)
        signal = NewSignal(topic, str(self.model.step), id)
        verdict = self.model.send(job, *structs.astuple(signal))
        assert self.store.transitions.send(job.id, signal) == verdict

    @precondition(lambda self: any(j.retryable and j.endings for j in self.model.jobs.values()))
    @rule(index=picks, step=picks)
    def retry_from_a_step(self, index, step):
        job = pick([j for j in self.model.jobs.values() if j.retryable and j.endings], index)
        step %= len(job.endings)
        verdicts = self.store.transitions.control("retry", [job.id], from_step=f"op-{step}")
        assert verdicts == [self.model.retry(job, step)]

    @precondition(lambda self: self.held and self.rescues < MAX_RESCUES - 1)
    @rule(index=picks)
    def lose_a_worker(self, index):
        claimed, job = self.release(index)
        status = LeaseStatus.CANCELLED if job.stopping else LeaseStatus.HELD
        assert self.store.transitions.heartbeat([claimed], 1) == [status]
        assert wait_until(
            lambda: self.store.transitions.sweep(self.store.queries.now()).rescued
        ) == [job.id]
        if job.template.task == "once" and not job.stopping:
            self.model.end(job, model.FAILED)
        else:
            self.model.postpone(job, model.SOON)
        self.rescues += 1

    @precondition(lambda self: self.stale)
    @rule(index=picks)
    def use_a_stale_token(self, index):
        late = outcomes.completed(pick(self.stale, index), "0")
        assert self.store.transitions.settle([late]) == [late]
        assert self.store.transitions.heartbeat([late.job], LEASE) == [LeaseStatus.LOST]

    @precondition(lambda self: self.model.jobs)
    @rule(index=picks, act=st.sampled_from(["cancel", "cancel", "retry", "remove"]), prune=rarely)
    def steer(self, index, act, prune):
        job = pick(self.model.jobs.values(), index)
        with self.acting(prune) as store:
            assert store.transitions.control(act, [job.id]) == [getattr(self.model, act)(job)]

    @precondition(lambda self: any(job.retryable for job in self.model.jobs.values()))
    @rule(index=picks)
    def retry(self, index):
        job = pick([job for job in self.model.jobs.values() if job.retryable], index)
        assert self.store.transitions.control("retry", [job.id]) == [self.model.retry(job)]

    @rule(
        queue=queues,
        paused=rarely,
        concurrency=st.sampled_from([None, 1, 3]),
        capacity=st.sampled_from([None, None, 10]),
    )
    def configure(self, queue, paused, **limits):
        self.store.metadata.configure_queue(queue, paused=paused, overrides=limits)
        self.model.paused = self.model.paused - {queue} | ({queue} if paused else set())
        self.model.limits |= {(queue, name): value for name, value in limits.items()}

    @rule(
        queue=queues,
        name=st.sampled_from("ggh"),
        paused=rarely,
        rate=st.sampled_from([None, 1, 2, 5]),
    )
    def configure_group(self, queue, name, paused, rate):
        limits, group = {"rate": rate, "per": HOUR}, (queue, name)
        self.store.metadata.configure_group(queue, name, paused=paused, overrides=limits)
        self.model.paused_groups = self.model.paused_groups - {group} | (
            {group} if paused else set()
        )
        self.model.group_rates[group] = rate

    @precondition(lambda self: self.model.step > 20)
    @rule()
    def every_job_ends_once_work_stops(self):
        for queue in QUEUES:
            self.configure(queue, False, concurrency=None, capacity=None)
        for group in list(self.model.group_rates):
            self.configure_group(*group, paused=False, rate=None)
        while unfinished := self.model.unfinished():
            if later := [job for job in unfinished if job.state in (model.LATER, model.WAITING)]:
                assert self.store.transitions.control("cancel", [later[0].id]) == [
                    self.model.cancel(later[0])
                ]
            else:
                for queue in QUEUES:
                    self.claim(queue, 100)
                assert self.held
                self.settle([(0, "c")] * len(self.held), prune=False)
            self.store_agrees_with_the_model()
        assert [self.yard.groups(queue) for queue in QUEUES] == [{}, {}]

    @invariant()
    def store_agrees_with_the_model(self):
        self.model.sweep()
        self.model.step += 1
        records = wait_until(self._records_once_swept)[0]
        jobs = {record.id: record for record in records if record.queue != "after"}
        assert jobs.keys() == self.model.jobs.keys()
        for id, job in self.model.jobs.items():
            assert jobs[id].state in job.stored_states, job
            assert jobs[id].cancelling == (job.stopping and not job.final), job
        follow_ups = Counter(record.cause for record in records if record.queue == "after")
        assert follow_ups == self.model.follow_ups
        self.yard.check_stats(records)
        self._check_what_jobs_own(jobs)

    def _check_what_jobs_own(self, jobs):
        self.owners |= {job.seq: id for id, job in jobs.items() if job.records}
        found = self.owners and self.store.queries.records(list(self.owners), list(RecordKind))
        stored = defaultdict(list)
        for one in sorted(found, key=lambda one: one.number):
            stored[self.owners[one.job], one.kind].append(one)
        assert {id for id, _ in stored} <= jobs.keys()
        for id, job in self.model.jobs.items():
            endings = {one.number: one.value for one in stored[id, RecordKind.ENDING]}
            assert len(stored[id, RecordKind.STEP]) == len(job.endings)
            assert endings == {
                n: e for n, e in enumerate(job.endings) if e not in (None, model.STEP)
            }
            assert [(one.name, one.value) for one in stored[id, RecordKind.SIGNAL]] == job.mailbox

    def _records_once_swept(self):
        swept = self.store.transitions.sweep()
        is_settled = not swept.more and (swept.sweep_in is None or swept.sweep_in > 60 * SECOND)
        records = self.yard.find() if is_settled else []
        # The sweep that ends a job need not be the one that prunes it.
        is_pruned = all(one.id in self.model.jobs or not one.state.final for one in records)
        return is_settled and is_pruned and [records]


def test_a_store_behaves_as_the_model(backend, store_name, prompt_rescues):
    run_state_machine_as_test(
        lambda: Machine(backend),
        settings=settings(
            max_examples=EXAMPLES.get(store_name, 10),
            stateful_step_count=40,
            phases=[Phase.generate],
        ),
    )
