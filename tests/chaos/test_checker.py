"""Each check objects when the evidence of a sound campaign is falsified."""

import copy
from datetime import UTC, datetime

import pytest
from msgspec import json, structs

from jobyard import State
from jobyard.model.failures import failure
from tests.chaos import checker, ledger, rules
from tests.chaos.campaign import Campaign


def completed(seen, test):
    return [job for job in seen.jobs.values() if job.state == "completed" and test(job)]


def a_plain_job(seen):
    return completed(
        seen, lambda job: job.task == "in_loop" and job.id.startswith("producer") and not job.group
    )[0]


def a_pipeline(seen):
    return completed(seen, lambda job: job.kind == "pipeline")[0]


def run_together(seen, jobs, seconds=0.001):
    for job in jobs:
        start = seen.recorded_run(job)
        start.claimed, start.at, seen.ends[start.run].at = 1, 1, 1 + seconds


def two_in_a_line(seen):
    first = completed(seen, lambda job: job.group and json.decode(job.args).get("limit") == 1)
    lines = ([job for job in first if job.group == one.group] for one in first)
    return next(line for line in lines if len(line) > 1)[:2]


def lose_a_job(seen):
    del seen.jobs[a_plain_job(seen).id]


def strand_a_tick(seen):
    tick = completed(seen, lambda job: job.queue == rules.TICKS)[0]
    tick.state, tick.created_at = State.RUNNING, seen.calm_at - 1


def run_a_job_again(seen):
    start = seen.recorded_run(a_plain_job(seen))
    again = structs.replace(start, run="again", claimed=start.at + 1, at=start.at + 1)
    seen.runs[start.job].append(again)


def end_a_job_twice(seen):
    seen.history.append(structs.replace(seen.history[0], count=1))


def rerun_after_a_fault_elsewhere(seen):
    run_a_job_again(seen)
    seen.faults.append(ledger.Fault("kill_worker", 0, float("inf"), ["another"]))


def rerun_after_a_short_freeze(seen):
    worker = seen.recorded_run(a_plain_job(seen)).worker
    run_a_job_again(seen)
    freeze = ledger.Fault("freeze_worker", 0, float("inf"), [worker], away=seen.lease)
    seen.faults.append(freeze)
    assert not list(checker.each_rerun_has_a_cause(seen))
    freeze.away -= 0.01


def overfill_a_group(seen):
    run_together(seen, two_in_a_line(seen))


def jump_a_line(seen):
    run_together(seen, two_in_a_line(seen)[:1])  # The newer one.


def overfill_the_queue(seen):
    jobs = completed(seen, lambda job: job.queue == rules.METERED)
    run_together(seen, jobs[: rules.LIMITS.concurrency + 1])


def outrun_the_rate(seen):
    too_many = rules.LIMITS.rate + 1
    start = seen.recorded_run(completed(seen, lambda job: job.queue == rules.METERED)[0])
    seen.runs[start.job] += [
        structs.replace(start, run="", worker=str(n), claimed=1, at=1) for n in range(too_many)
    ]


def outrun_a_tenants_rate(seen):
    start = seen.recorded_run(completed(seen, lambda job: job.queue == rules.TENANTS)[0])
    seen.runs[start.job] += [
        structs.replace(start, run="", worker=str(n), claimed=1, at=1)
        for n in range(rules.TENANT_LIMITS.group_rate + 1)
    ]


def lose_the_last_edit(seen):
    seen.last_edits[next(iter(seen.last_edits))] += 1


def repeat_what_must_not(seen):
    runs = seen.runs[completed(seen, lambda job: job.task.startswith(rules.ONCE))[0].id]
    runs.append(structs.replace(runs[0], run="again"))


def lose_work_in_a_short_freeze(seen):
    job = completed(seen, lambda job: job.task.startswith(rules.ONCE))[0]
    job.state, job.errors = State.FAILED, f"1 {failure('WorkerLost', 'forged').encode()}"
    worker = seen.runs[job.id][0].worker
    freeze = ledger.Fault("freeze_worker", 0, float("inf"), [worker], away=seen.lease)
    seen.faults.append(freeze)
    assert not list(checker.work_that_must_not_repeat_started_once(seen))
    freeze.away -= 0.01


def admit_two_for_a_key(seen):
    for job in completed(seen, lambda job: job.unique and job.unique not in seen.last_edits)[:2]:
        job.unique = "shared"
        seen.accepted.append(ledger.Accepted(job.id, 0, 1))


def start_early(seen):
    seen.runs[next(one.job for one in seen.accepted if one.due)][0].at = 1


def follow_up_twice(seen):
    a_plain_job(seen).cause, a_plain_job(seen).label = a_pipeline(seen).id, "on_finish"


def cancel_a_step(seen):
    seen.members[a_pipeline(seen).id][-1].state = State.CANCELLED


def hurry_a_step(seen):
    run_together(seen, seen.members[a_pipeline(seen).id][-1:])


def change_a_step(seen, name, **changes):
    steps = next(iter(seen.steps.values()))
    at = [step.name for step in steps].index(name)
    steps[at] = structs.replace(steps[at], **changes)


def run_a_step_again(seen):
    runs = next(iter(seen.stepped.values()))
    runs.append(structs.replace(runs[0], value="again", called=float("inf")))


def replace_a_record(seen):
    change_a_step(seen, "first", result="another")


def take_a_signal_twice(seen):
    change_a_step(seen, "signal-1", result=rules.SIGNALS[0])


def cut_a_sleep_short(seen):
    change_a_step(seen, "nap", until=datetime.max.replace(tzinfo=UTC))


FORGERIES = {
    checker.every_accepted_job_ended: (lose_a_job, strand_a_tick),
    checker.each_job_has_one_outcome: (run_a_job_again, end_a_job_twice),
    checker.each_rerun_has_a_cause: (rerun_after_a_fault_elsewhere, rerun_after_a_short_freeze),
    checker.groups_kept_their_order_and_limit: (overfill_a_group, jump_a_line),
    checker.the_queue_kept_its_limits: (overfill_the_queue, outrun_the_rate),
    checker.each_tenant_kept_its_rate: (outrun_a_tenants_rate,),
    checker.the_last_edit_ran_and_runs_never_overlapped: (lose_the_last_edit,),
    checker.work_that_must_not_repeat_started_once: (
        repeat_what_must_not,
        lose_work_in_a_short_freeze,
    ),
    checker.a_unique_key_had_one_job_at_a_time: (admit_two_for_a_key,),
    checker.nothing_ran_before_its_time: (start_early,),
    checker.each_flow_ended_and_was_followed_up_once: (follow_up_twice,),
    checker.pipelines_ran_in_order_until_a_step_failed: (cancel_a_step, hurry_a_step),
    checker.no_recorded_step_ran_again: (run_a_step_again, replace_a_record),
    checker.each_signal_was_taken_once: (take_a_signal_twice,),
    checker.no_wait_ended_early: (cut_a_sleep_short,),
}


@pytest.mark.stores("sqlite")
def test_every_check_can_fail(store_name, tmp_path):
    report = Campaign(store_name, jobs=600, faults=0, seed=1, lease=60, workers=1).run(tmp_path)
    assert report.violations == {}
    for check in checker.CHECKS:
        for forge in FORGERIES[check]:
            seen = copy.deepcopy(report.seen)
            forge(seen)
            assert list(check(seen)), forge.__name__
