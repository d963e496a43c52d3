"""Holds the ledger against the store. Each check yields a line for each thing that is wrong."""

import math
import time
from collections import Counter, defaultdict
from itertools import pairwise

from msgspec import json

from jobyard.client import steps
from jobyard.client.listing import pages
from jobyard.model.failures import decode_errors
from jobyard.model.records import Query
from jobyard.model.times import SECOND
from tests.chaos import rules
from tests.chaos.ledger import Accepted, Edited, Ended, Fault, Replayed, Started, Stepped

_CLOCK_SLACK = 0.01
"""Seconds by which a store's clock may be coarser than the ledger's."""


class Evidence:
    def __init__(self, events, store, calm_at, lease):
        """`calm_at` is when the last fault was over, on the store's clock."""
        self.calm_at, self.lease = calm_at, lease
        self.epoch = time.time() - time.monotonic()
        """The store's time when the ledger's was 0."""
        by_type = _grouped(events, type)
        self.accepted, self.faults = by_type[Accepted], by_type[Fault]
        self.last_edits = {edit.key: edit.place for edit in by_type[Edited]}
        self.runs = _grouped(by_type[Started], lambda start: start.job)
        self.ends = {end.run: end for end in by_type[Ended]}
        self.stats, self.history = store.queries.stats(), store.queries.history(0)
        self.jobs = {job.id: job for page in pages(store, Query(), 1000) for job in page}
        in_order = sorted(self.jobs.values(), key=lambda job: job.position)
        self.members = _grouped(in_order, lambda job: job.parent)
        self.stepped, self.replayed = (
            _grouped(by_type[kind], lambda one: (one.job, one.name)) for kind in (Stepped, Replayed)
        )
        sagas = [job for job in self.jobs.values() if job.task.startswith(rules.SAGA)]
        self.steps = {job.id: steps.steps_of(store, job) for job in sagas}
        self.unread = {job.id: steps.signals_of(store, job) for job in sagas}

    def recorded_run(self, job):
        """The run that the job's outcome names, if it names one."""
        if job.kind == "parent":
            named = self.members[job.id][0].label
        elif job.state == "failed":
            named = decode_errors(job.errors)[-1].message
        else:
            named = job.result and json.decode(job.result)
        return next((start for start in self.runs[job.id] if start.run == named), None)

    def was_harmed(self, start):
        """Whether a fault struck this run's process between its claim and the job's last start."""
        return self._struck(start, max(other.at for other in self.runs[start.job]))

    def was_lost(self, job):
        """Whether a fault struck the job before it ended. If it never started, any may have."""
        claimed, ended = (at / SECOND - self.epoch for at in (job.started_at, job.finished_at))
        if starts := self.runs[job.id]:
            return self._struck(starts[-1], ended)
        return any(self._harmful_faults(claimed - _CLOCK_SLACK, ended))

    def _struck(self, start, until):
        faults = self._harmful_faults(start.claimed, until)
        return any(start.worker in fault.workers or start.pid == fault.pid for fault in faults)

    def _harmful_faults(self, since, until):
        """A worker that was away for less than the lease has lost nothing."""
        return (
            fault
            for fault in self.faults
            if fault.ended >= since and fault.began <= until
            if fault.away is None or fault.away >= self.lease
        )

    def spare_runs(self, job):
        """The runs that no fault harmed, and whose outcome is not the job's."""
        recorded = self.recorded_run(job)
        others = [start for start in self.runs[job.id] if start is not recorded]
        return [start for start in others if not self.was_harmed(start)]

    def tree_of(self, job):
        """The job and all below it."""
        return [job, *(one for member in self.members[job.id] for one in self.tree_of(member))]

    def spans(self, jobs):
        """(start, end, job) of each run that surely held its lease, by start."""
        held = [
            (start.at, self.ends[start.run].at, job)
            for job in jobs
            if job.state.final
            for start in (self.recorded_run(job), *self.spare_runs(job))
            if start and start.run in self.ends
        ]
        return sorted(held, key=lambda span: span[0])


def every_accepted_job_ended(seen):
    for accepted in seen.accepted:
        if accepted.job not in seen.jobs:
            yield f"{accepted.job} was accepted and is not stored"
    for id in seen.runs.keys() - seen.jobs.keys():
        yield f"{id} ran and is not stored"
    for job in seen.jobs.values():
        # The schedule fires for as long as a worker lives.
        if not job.state.final and (job.queue != rules.TICKS or job.created_at < seen.calm_at):
            yield f"{job.id} is still {job.state}"


def each_job_has_one_outcome(seen):
    for job in seen.jobs.values():
        if job.kind != "task" or not job.state.final or job.id in seen.steps:
            continue
        if job.task.startswith(rules.ONCE) and job.state == "failed":
            continue  # Its own check says whether it should have.
        fate = "failed" if json.decode(job.args).get("fate") == "fails" else "completed"
        if job.state == "cancelled" and job.parent and not seen.runs[job.id]:
            continue  # The check of pipelines says whether it should have been.
        recorded = seen.recorded_run(job)
        if job.state != fate or not recorded or recorded.run not in seen.ends:
            yield f"{job.id} is {job.state}, which is the outcome of none of its runs"
        elif any(other.claimed > recorded.at for other in seen.runs[job.id]):
            yield f"{job.id} has the outcome of a run that was not its last"
    stored = Counter((job.queue, job.state) for job in seen.jobs.values() if job.state.final)
    endings = Counter()
    for minute in seen.history:
        endings[minute.queue, minute.state] += minute.count
    counts = {stats.name: stats for stats in seen.stats}
    for queue, state in stored | endings:
        jobs, ended = stored[queue, state], endings[queue, state]
        counted = getattr(counts[queue], state)
        if not jobs == ended == counted:
            yield f"{jobs} jobs of {queue} are {state}: {ended} endings, and a count of {counted}"


def each_rerun_has_a_cause(seen):
    for job in seen.jobs.values():
        if len(seen.runs[job.id]) > 1 and (recorded := seen.recorded_run(job)):
            attempts = {recorded.attempt}
            for start in seen.spare_runs(job):
                raised = start.run in seen.ends and seen.ends[start.run].raised
                if not raised or start.attempt in attempts:
                    yield f"{job.id} ran again, and no fault had harmed {start}"
                attempts.add(start.attempt)


def groups_kept_their_order_and_limit(seen):
    grouped = (job for job in seen.jobs.values() if job.group and job.queue != rules.TENANTS)
    for group, jobs in _grouped(grouped, lambda job: job.group).items():
        spans, limit = seen.spans(jobs), json.decode(jobs[0].args)["limit"]
        if (most := _most_at_once(spans)) > limit:
            yield f"group {group} ran {most} jobs at once, and its limit is {limit}"
        # Two workers that claim in order may start in either, so only a line of one shows it.
        for (_, _, earlier), (_, _, later) in pairwise(spans if limit == 1 else ()):
            if json.decode(earlier.args)["place"] > json.decode(later.args)["place"]:
                yield f"group {group} ran {earlier.id} before {later.id}"


def the_queue_kept_its_limits(seen):
    jobs = [job for job in seen.jobs.values() if job.queue == rules.METERED]
    if (most := _most_at_once(seen.spans(jobs))) > rules.LIMITS.concurrency:
        yield f"{rules.METERED} ran {most} jobs at once"
    if (most := _most_claims(seen, jobs, rules.LIMITS.per)) > rules.LIMITS.rate:
        yield f"{rules.METERED} gave {most} jobs within {rules.LIMITS.per} s"


def each_tenant_kept_its_rate(seen):
    limits, jobs = (
        rules.TENANT_LIMITS,
        (job for job in seen.jobs.values() if job.queue == rules.TENANTS),
    )
    for group, own in _grouped(jobs, lambda job: job.group).items():
        if (most := _most_claims(seen, own, limits.group_per)) > limits.group_rate:
            yield f"{group} had {most} claims within {limits.group_per} s"


def _most_claims(seen, jobs, per):
    window = per * SECOND
    claims = [(job.started_at, job.started_at + window) for job in jobs if job.started_at]
    # The store knows only a job's last claim. The ledger has them all, each between two times:
    # these are the starts of the windows that surely held it.
    # A job whose runner died starts again under the same claim, so only its first start counts.
    runs = (start for job in jobs for start in reversed(seen.runs[job.id]))
    starts = {(start.job, start.worker, start.claimed): start for start in runs}.values()
    windows = [(start.at + _CLOCK_SLACK - per, start.claimed) for start in starts]
    return max(_most_at_once(claims), _most_at_once(one for one in windows if one[0] < one[1]))


def the_last_edit_ran_and_runs_never_overlapped(seen):
    by_key = _grouped(seen.jobs.values(), lambda job: job.unique)
    for key, place in seen.last_edits.items():
        spans = seen.spans(by_key[key])
        if _most_at_once(spans) > 1:
            yield f"two jobs with the key {key} ran at once"
        if not spans or seen.recorded_run(spans[-1][2]).place != place:
            yield f"the last run for {key} did not have the last arguments"


def work_that_must_not_repeat_started_once(seen):
    for job in (job for job in seen.jobs.values() if job.task.startswith(rules.ONCE)):
        if len(seen.runs[job.id]) > 1:
            yield f"{job.id} started {len(seen.runs[job.id])} times"
        if job.state == "failed" and not (
            decode_errors(job.errors)[-1].type == "WorkerLost" and seen.was_lost(job)
        ):
            yield f"{job.id} failed, and had not lost its worker"


def a_unique_key_had_one_job_at_a_time(seen):
    accepted_at = {one.job: one.at for one in sorted(seen.accepted, key=lambda one: -one.at)}
    unique = (job for job in seen.jobs.values() if job.unique and job.unique not in seen.last_edits)
    for key, jobs in _grouped(unique, lambda job: job.unique).items():
        lives = {}
        for start, end, job in seen.spans(jobs):
            born, _ = lives.get(job.id, (accepted_at.get(job.id, start), end))
            lives[job.id] = (min(born, start), end)
        if _most_at_once(lives.values()) > 1:
            yield f"two jobs with the key {key} were unfinished at once"


def nothing_ran_before_its_time(seen):
    for accepted in seen.accepted:
        if any(start.at < accepted.due - _CLOCK_SLACK for start in seen.runs[accepted.job]):
            yield f"{accepted.job} started before its delay was over"
    ticks = [job.created_at / SECOND for job in seen.jobs.values() if job.queue == rules.TICKS]
    if not ticks or len(ticks) > math.ceil((max(ticks) - min(ticks)) / rules.TICK) + 2:
        yield f"the schedule fired {len(ticks)} times"


def each_flow_ended_and_was_followed_up_once(seen):
    follow_ups = _grouped(seen.jobs.values(), lambda job: job.cause)
    for flow in (job for job in seen.jobs.values() if job.kind != "task" and job.state.final):
        states = [member.state for member in seen.members[flow.id]]
        if len(states) != flow.size or (flow.state == "completed") != (
            set(states) == {"completed"}
        ):
            yield f"flow {flow.id} is {flow.state}, and its members are {', '.join(states)}"
        due = ["on_failure", "on_finish"] if flow.state == "failed" else ["on_finish"]
        found = sorted(job.label for job in follow_ups[flow.id])
        if found != ([] if flow.parent else due):
            yield f"flow {flow.id} is {flow.state}, and was followed up by {found}"


def pipelines_ran_in_order_until_a_step_failed(seen):
    for flow in (job for job in seen.jobs.values() if job.kind == "pipeline"):
        free_at, has_failed = 0, False
        for step in seen.members[flow.id]:
            jobs = seen.tree_of(step)
            if any((job.state == "cancelled") != has_failed for job in jobs):
                yield f"{step.id} is {step.state} after {'a' if has_failed else 'no'} failure"
            if any(start.at < free_at for job in jobs for start in seen.runs[job.id]):
                yield f"{step.id} started before the step before it had ended"
            free_at = max((end for _, end, _ in seen.spans(jobs)), default=free_at)
            has_failed |= step.state == "failed"


def no_recorded_step_ran_again(seen):
    for id, recorded in seen.steps.items():
        if seen.jobs[id].state != "completed":
            yield f"{id} is {seen.jobs[id].state}"
        for step in recorded:
            given, runs = seen.replayed[id, step.name], seen.stepped[id, step.name]
            if {one.value for one in given} != {step.result}:
                yield f"{step.name} of {id} gave other values than its record has"
            elif any(run.called > min(one.at for one in given) for run in runs):
                yield f"{step.name} of {id} ran after it was recorded"
            elif step.kind == "step" and step.result not in {run.value for run in runs}:
                yield f"{step.name} of {id} has the result of none of its runs"
        if [one.id for one in seen.members[id]] != [one.job for one in recorded if one.job]:
            yield f"{id} has other members than it has called"


def each_signal_was_taken_once(seen):
    for id, recorded in seen.steps.items():
        taken = tuple(one.result for one in recorded if one.topic == "answers")
        if taken != rules.SIGNALS or seen.unread[id]:
            yield f"{id} took the signals {taken}, and left {seen.unread[id]}"


def no_wait_ended_early(seen):
    for id, recorded in seen.steps.items():
        for step in recorded:
            if step.until and step.finished_at and step.finished_at < step.until:
                yield f"{step.name} of {id} ended before its time"


CHECKS = (
    every_accepted_job_ended,
    each_job_has_one_outcome,
    each_rerun_has_a_cause,
    groups_kept_their_order_and_limit,
    the_queue_kept_its_limits,
    each_tenant_kept_its_rate,
    the_last_edit_ran_and_runs_never_overlapped,
    work_that_must_not_repeat_started_once,
    a_unique_key_had_one_job_at_a_time,
    nothing_ran_before_its_time,
    each_flow_ended_and_was_followed_up_once,
    pipelines_ran_in_order_until_a_step_failed,
    no_recorded_step_ran_again,
    each_signal_was_taken_once,
    no_wait_ended_early,
)


def violations(seen):
    """By the name of the check that found them."""
    return {check.__name__: found for check in CHECKS if (found := list(check(seen)))}


def _grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _most_at_once(spans):
    steps = sorted(step for span in spans for step in ((span[0], 1), (span[1], -1)))
    most = now = 0
    for _, change in steps:
        now += change
        most = max(most, now)
    return most
