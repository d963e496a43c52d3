"""A process that enqueues its share of the jobs, as fast as the campaign allows."""

import contextlib
import itertools
import os
import random
import sys
import time
from pathlib import Path

from jobyard import App, Spec, StoreUnavailable, parallel, pipeline
from tests.chaos import ledger, rules

_BATCH = 100
_GROUPS = 40
_TENANTS = 3
_UNIQUE_KEYS = 30
_JOBS_IN_A_FLOW = 9


class Orders:
    """Each kind of job, as (spec, its delay, how many jobs it surely makes)."""

    def __init__(self, name, seed):
        self._name = name
        self._chance = random.Random(f"{seed}/{name}")
        self._serials = itertools.count()

    def next(self):
        kinds = {self._plain: 72, self._grouped: 12, self._delayed: 7}
        kinds |= {self._unique: 4, self._metered: 3, self._flow: 2, self._saga: 3}
        kinds |= {self._of_a_tenant: 1, self._debounced: 4, self._once: 2}
        (kind,) = self._chance.choices(list(kinds), list(kinds.values()))
        spec, delay, size = kind()
        if kind == self._debounced:
            return spec, delay, size
        return spec.using(id=f"{self._name}-{next(self._serials)}"), delay, size

    def _job(self, **params):
        pick = self._chance.choices
        (task,) = pick(["in_loop", "in_thread", "in_process", "moving"], [83, 10, 5, 2])
        (seconds,) = pick([0, 0.02, 0.8 if task in ("in_loop", "in_thread") else 0.05], [88, 9, 3])
        (fate,) = pick([None, "stumbles", "fails"], [94, 4, 2])
        return Spec(task, {"seconds": seconds, "fate": fate} | params)

    def _plain(self):
        queue, priority = self._chance.choice(["default", "other"]), self._chance.randrange(2)
        return self._job().using(queue=queue, priority=priority), 0, 1

    def _grouped(self):
        number = self._chance.randrange(_GROUPS)
        limit = 1 if number % 4 else 2
        job = self._job(place=next(self._serials), limit=limit)
        options = {"group_limit": limit, "priority": self._chance.randrange(2)}
        return job.using(group=f"{self._name}-{number}", **options), 0, 1

    def _delayed(self):
        delay = self._chance.uniform(0.1, 2)
        return self._job().using(delay=delay), delay, 1

    def _unique(self):
        return self._job().using(unique=f"key-{self._chance.randrange(_UNIQUE_KEYS)}"), 0, 0

    def _metered(self):
        return self._job().using(queue=rules.METERED), 0, 1

    def _of_a_tenant(self):
        group = f"tenant-{self._chance.randrange(_TENANTS)}"
        return self._job().using(queue=rules.TENANTS, group=group, group_limit=None), 0, 1

    def _debounced(self):
        key, debounce = (
            f"{self._name}-doc-{self._chance.randrange(3)}",
            self._chance.choice([0, 0.1]),
        )
        job = self._job(place=next(self._serials), fate=None)
        return job.using(unique=key, debounce=debounce, max_wait=0.3), 0, 0

    def _once(self):
        kind, seconds = self._chance.choice([("in_thread", 0.3), ("in_process", 0.02)])
        return Spec(f"{rules.ONCE} {kind}", {"seconds": seconds}), 0, 1

    def _saga(self):
        (kind,) = self._chance.choices(["in_loop", "in_thread", "in_process"], [6, 2, 2])
        return Spec(f"{rules.SAGA} {kind}"), 0, 2

    def _flow(self):
        middle = parallel(self._job(), self._job().using(queue="other"), self._job())
        flow = pipeline(self._job(), middle, Spec("delegate"), self._job())
        follow_ups = {when: Spec("in_loop", label=when) for when in ("on_finish", "on_failure")}
        return flow.using(**follow_ups), 0, _JOBS_IN_A_FLOW


def patiently(call, *args, **kwargs):
    """Ids make each enqueue and each signal harmless to repeat."""
    while True:
        with contextlib.suppress(StoreUnavailable):
            return call(*args, **kwargs)
        time.sleep(0.2)


def main(name, seed, share):
    folder = Path(os.environ["CHAOS_FOLDER"])
    app, orders, made = App(namespace=os.environ["CHAOS_NAMESPACE"]), Orders(name, seed), 0
    unsent = []
    while made < share or unsent:
        allowed = share * float(os.readlink(folder / "progress"))
        batch = []
        while made < min(share, allowed) and len(batch) < _BATCH:
            batch.append(orders.next())
            made += batch[-1][2]
        offered = time.monotonic()
        jobs = patiently(app.enqueue_many, [spec for spec, _, _ in batch])
        for job, (spec, delay, _) in zip(jobs, batch, strict=True):
            if "debounce" in spec.options.given:
                key = spec.options.given["unique"]
                ledger.write(folder, ledger.Edited(key, spec.params["place"]))
            due = offered + delay if delay else 0
            ledger.write(folder, ledger.Accepted(job.id, due, time.monotonic()))
        # Each job gets one signal a round, so that some come before the wait and some during it.
        signals = [signal for signal in rules.SIGNALS for _ in range(2)]
        for job, (spec, _, _) in zip(jobs, batch, strict=True):
            unsent += [(job, list(signals))] if spec.task.startswith(rules.SAGA) else []
        for job, left in unsent:
            assert patiently(job.send, "answers", signal := left.pop(0), id=signal)
        unsent = [(job, left) for job, left in unsent if left]
        time.sleep(0.02)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
