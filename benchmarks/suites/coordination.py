"""Groups and flows on SQLite, against the plain drain of the same run."""

from benchmarks.harness import System, throughput, trial
from benchmarks.report import Row, medians
from jobyard import App, Spec
from jobyard.model.records import ClaimRequest
from jobyard.model.times import DAY
from jobyard.worker.fetcher import POLL

N = 100_000


def jobyard(**tuning):
    return System("jobyard", tuning)


def behind_stuck_group(parked=1_000_000):
    with trial(jobyard(), N) as one:
        app = App(one.url)
        stuck = Spec("noop", {"i": -1}, group="stuck")
        for _ in range(parked // 10_000):
            app.enqueue_many([stuck] * 10_000)
        app.store.transitions.claim(ClaimRequest(["default"], "stuck:0", DAY, 1))
        one.produce("bulk")
        return one.drain()


def run(rounds):
    m = medians(
        rounds,
        plain=lambda: throughput(jobyard(), N),
        parked=behind_stuck_group,
        wide=lambda: throughput(jobyard(shape="fan"), 20_001),
        narrow=lambda: throughput(jobyard(shape="fan"), 2001),
        group=lambda: throughput(jobyard(groups=1), 1000),
        pipeline=lambda: throughput(jobyard(shape="line"), 1000),
    )
    rate = {name: figures["drain"] for name, figures in m.items()}
    plain = ("/s", rate["plain"], "plain")
    yield Row("Plain jobs behind 1,000,000 of a stuck group", rate["parked"], *plain, at_least=0.8)
    yield Row("A 20,000-way parallel and its merge", rate["wide"], *plain, at_least=0.4)
    yield Row(
        "The same, against 2,000-way", rate["wide"], "/s", rate["narrow"], "2,000", at_least=0.8
    )
    for name in ("group", "pipeline"):
        # A step must take no more than a hundredth of a poll.
        yield Row(f"One step of a {name} of 1,000", 1000 / rate[name], "ms", at_most=10 * POLL)
