"""The promises as a small, slow model, against which the state machine checks a store.

It knows nothing of admission, cursors or steps: it applies each rule until nothing changes.
"""

from collections import Counter
from dataclasses import dataclass, field

from jobyard.model.fields import JobTemplate
from jobyard.model.states import FINAL, Kind, Verdict
from jobyard.model.times import SECOND

DORMANT, SOON, LATER, DUE, RUNNING = "dormant", "soon", "later", "due", "running"
WAITING, STEP = "waiting", "step"
COMPLETED, FAILED, CANCELLED = "completed", "failed", "cancelled"


@dataclass(eq=False)
class Job:
    id: str
    template: JobTemplate
    parent: "Job | None"
    kind: Kind
    children: list["Job"] = field(default_factory=list)
    state: str = DORMANT
    due_step: int | None = None
    """The step at which its turn last came."""
    holds_slot: bool = False
    stopping: bool = False
    doomed: bool = False
    has_token: bool = False
    is_throttled: bool = False
    """Its group has been closed while it was due, so a store may have set it aside."""
    attempts: int = 0
    earlier_children: list["Job"] = field(default_factory=list)
    endings: list[str | None] = field(default_factory=list)
    """One for each operation: None while it is open, and STEP for one that needs none."""
    topic: str | None = None
    """What it waits for."""
    mailbox: list[tuple[str, str]] = field(default_factory=list)
    signal_ids: set[str] = field(default_factory=set)

    @property
    def is_in_operation(self):
        return self.endings[-1:] == [None]

    @property
    def next_operation(self):
        return len(self.endings) - self.is_in_operation

    def record(self, ending):
        if not self.is_in_operation:
            self.endings.append(None)
            self.attempts = 0
        if ending is not None:
            self.attempts = 0
        self.endings[-1] = ending

    def take_signal(self, topic):
        if found := next((one for one in self.mailbox if one[0] == topic), None):
            self.mailbox.remove(found)
        return found and found[1]

    @property
    def final(self):
        return self.state in FINAL

    @property
    def retryable(self):
        return self.state in (FAILED, CANCELLED)

    @property
    def has_started(self):
        is_used = self.has_token or self.attempts or self.endings
        return self.kind is not Kind.TASK or bool(is_used)

    @property
    def root(self):
        return self.parent.root if self.parent else self

    @property
    def group(self):
        if self.kind in (Kind.TASK, Kind.CALLER) and self.template.group:
            return self.template.queue, self.template.group

    @property
    def stored_states(self):
        """What a store may call it."""
        if self.state == DUE and self.is_throttled:
            return {"ready", "blocked", "scheduled"}
        if self.state == DUE and self.kind is Kind.TASK:
            return {"ready", "blocked"} if self.group and not self.holds_slot else {"ready"}
        stored = {DORMANT: "blocked", DUE: "blocked", WAITING: "blocked", LATER: "scheduled"}
        return {stored.get(self.state, self.state)}


class Reference:
    def __init__(self):
        self.jobs = {}
        self.step = 0
        self.keeps_endings = True
        self.paused = set()
        self.limits = {}
        self.follow_ups = Counter()
        self.paused_groups, self.group_rates, self.claims = set(), {}, Counter()

    def unfinished(self, queue=None):
        jobs = self.jobs.values()
        return [job for job in jobs if not job.final and queue in (None, job.template.queue)]

    def holder(self, key):
        """The successor, if there is one."""
        holders = [job for job in self.unfinished() if key and job.template.unique == key]
        return max(holders, key=lambda job: job.state == DORMANT, default=None)

    def is_closed(self, group):
        rate = self.group_rates.get(group)
        return group in self.paused_groups or (rate is not None and self.claims[group] >= rate)

    def replace(self, job, template):
        earlier, job.template = (job.template.queue, job.group), template
        if job.state != DORMANT and (job.state != DUE or earlier != (template.queue, job.group)):
            job.holds_slot = False
            self._start(job)

    def has_room(self, tree):
        return all(
            len(self.unfinished(queue)) + count <= (self.limits.get((queue, "capacity")) or 10**9)
            for queue, count in Counter(new.template.queue for new in tree).items()
        )

    def startable(self, queue, surely=False):
        """The jobs that a claim may take next, priorities aside.

        Jobs that joined a line in one step may stand in any order. `surely` assumes the worst.
        """
        jobs = self.unfinished(queue)
        running = sum(job.state == RUNNING for job in jobs)
        if queue in self.paused or running >= (self.limits.get((queue, "concurrency")) or 10**9):
            return []
        due = [job for job in jobs if job.state == DUE and job.kind is Kind.TASK]
        return [job for job in due if self._is_next(job, surely) and not self.is_closed(job.group)]

    def _is_next(self, job, surely):
        if not job.group or job.holds_slot:
            return True
        peers = [peer for peer in self.unfinished() if peer.group == job.group]
        line = [p for p in peers if p.state == DUE and p.kind is Kind.TASK and not p.holds_slot]
        heads = [peer for peer in line if peer.due_step == job.due_step] if surely else [job]
        holders = sum(peer.holds_slot for peer in peers)
        has_room = all(holders < head.template.group_limit for head in heads)
        return has_room and all(job.due_step <= peer.due_step for peer in line)

    def add(self, tree, is_successor=False):
        for new in tree:
            parent = self.jobs.get(new.parent)
            self.jobs[new.id] = Job(new.id, new.template, parent, new.template.kind)
            if parent:
                parent.children.append(self.jobs[new.id])
        if not is_successor:
            self._start(self.jobs[tree[0].id])

    def _start(self, job, at_once=False):
        delay = 0 if at_once else job.template.delay
        job.state = LATER if delay > SECOND else SOON if delay else DUE
        job.due_step = self.step

    def end(self, job, state):
        was_holder = job.state != DORMANT
        job.state, job.holds_slot, job.topic = state, False, None
        job.doomed |= not self.keeps_endings
        if job.template.follow_ups:
            self.follow_ups[job.id] += 1 + (state == FAILED)
        if (
            (successor := self.holder(job.template.unique))
            and was_holder
            and not successor.stopping
        ):
            self._start(successor)

    def postpone(self, job, state):
        if job.stopping:
            self.end(job, CANCELLED)
        else:
            job.state = state

    def delegate(self, job, tree):
        self.postpone(job, DUE)
        if not job.final:
            job.kind, job.holds_slot = Kind.PARENT, False
            self.add(tree)

    def wait(self, job, topic, span):
        """`span` is SOON or LATER. With no topic it is a sleep."""
        if job.stopping:
            return self.end(job, CANCELLED)
        ending = job.take_signal(topic)
        if ending is None and span == SOON:
            ending = ""
        job.record(ending)
        if ending is None:
            job.state, job.topic = WAITING if topic else LATER, topic
        else:
            job.state = DUE

    def call(self, job, tree):
        self.postpone(job, DUE)
        if not job.final:
            job.record(None)
            job.kind = Kind.CALLER
            self.add(tree)

    def send(self, job, topic, value, id):
        if id in job.signal_ids:
            return Verdict.OK
        if job.final or job.stopping or job.kind not in (Kind.TASK, Kind.CALLER):
            return Verdict.WRONG_STATE
        job.signal_ids.add(id)
        if job.topic == topic:
            job.record(value)
            job.state, job.topic = DUE, None
        else:
            job.mailbox.append((topic, value))
        return Verdict.OK

    def _become_task(self, job):
        job.kind, job.children, job.earlier_children = (
            Kind.TASK,
            [],
            job.earlier_children + job.children,
        )

    def cancel(self, job):
        if job.final:
            return Verdict.WRONG_STATE
        job.stopping = True
        for child in job.children:
            self.cancel(child)
        if job.kind is Kind.TASK and job.state != RUNNING:
            self.end(job, CANCELLED)
        return Verdict.OK

    def remove(self, job):
        if job.parent:
            return Verdict.CONFLICT
        job.doomed = True
        self.cancel(job)
        return Verdict.OK

    def retry(self, job, from_step=None):
        if not job.retryable:
            return Verdict.WRONG_STATE
        ended = [job]
        while (above := ended[-1].parent) and above.retryable:
            ended.append(above)
        if (above and (above.final or above.stopping)) or self.holder(ended[-1].template.unique):
            return Verdict.CONFLICT
        if any(one.parent and one in one.parent.earlier_children for one in ended):
            return Verdict.CONFLICT
        if from_step is not None:
            del job.endings[from_step:]
            self._become_task(job)
        for one in ended:
            self._revive(one, members=one is job or one.kind is not Kind.PARALLEL)
        return Verdict.OK

    def _revive(self, job, members=True):
        job.state, job.stopping, job.doomed = DORMANT, False, False
        if job.kind is Kind.TASK:
            job.attempts = 0
        if job.due_step is not None or not job.parent:
            self._start(job, at_once=True)
        for child in job.children:
            if members and child.retryable:
                self._revive(child)

    def advance_flows(self):
        while any(self._advance(job) for job in self.unfinished() if job.kind is not Kind.TASK):
            pass

    def _advance(self, flow):
        """Returns whether anything changed."""
        if flow.state != DUE and not flow.stopping:
            return False
        left = [child for child in flow.children if child.state != COMPLETED]
        if all(child.final for child in left) and flow.kind is Kind.CALLER and not flow.stopping:
            self._become_task(flow)
            flow.due_step = self.step
            return True
        if all(child.final for child in left):
            state = FAILED if len(left) > flow.template.max_failures else COMPLETED
            self.end(flow, CANCELLED if flow.stopping else state)
            return True
        if flow.stopping:
            return False
        if flow.kind is not Kind.PARALLEL:
            if left[0].final:
                return Verdict.OK in [self.cancel(one) for one in left if not one.stopping]
            left = left[:1]
        dormant = [child for child in left if child.state == DORMANT]
        for child in dormant:
            self._start(child)
        return bool(dormant)

    def sweep(self):
        self.advance_flows()
        while soon := [job for job in self.jobs.values() if job.state == SOON]:
            for job in soon:
                job.state = DUE
            self.advance_flows()
        for job in self.jobs.values():
            job.is_throttled = job.state == DUE and self.is_closed(job.group)
        kept = (job for job in self.jobs.values() if not (job.root.doomed and job.root.final))
        self.jobs = {job.id: job for job in kept}
