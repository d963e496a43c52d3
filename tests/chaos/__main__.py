"""`python -m tests.chaos`: a campaign on each store. It exits with 1 if any promise was broken."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from time import monotonic

from tests.chaos.campaign import Campaign
from tests.support.backends import BACKENDS

_FULL = {"jobs": 300_000, "faults": 500}
_FULL_ON_MONGODB = {"jobs": 5000, "faults": 30, "lease": 8, "pause": 3}
"""It may be running under emulation."""
_SHOWN = 10


def campaign_on(name, options):
    given = {size: value for size in _FULL if (value := getattr(options, size)) is not None}
    sizes = (_FULL_ON_MONGODB if name == "mongodb" else _FULL) | given
    folder, started = Path(tempfile.mkdtemp(prefix=f"jobyard-chaos-{name}-")), monotonic()
    report = Campaign(name, seed=options.seed, old_jobs=options.old_jobs, **sizes).run(folder)
    print(
        f"{name}: {report.jobs:,} jobs, {report.faults.total()} faults, {report.rescues:,} "
        f"rescues, {report.extra_runs:,} retries and reruns in {monotonic() - started:.0f} s"
    )
    print("  " + ", ".join(f"{kind} {count}" for kind, count in report.faults.most_common()))
    for check, found in report.violations.items():
        print(f"  BROKEN {len(found)} times: {check.replace('_', ' ')}")
        print("\n".join(f"    {line}" for line in found[:_SHOWN]))
    if report.violations:
        print(f"  The ledger and the logs are in {folder}", flush=True)
    else:
        print("  Every check held", flush=True)
        shutil.rmtree(folder)
    return not report.violations


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--stores", nargs="+", default=BACKENDS, help=" ".join(BACKENDS))
    parser.add_argument("--jobs", type=int, help="default: 300,000, and 5,000 on MongoDB")
    parser.add_argument("--faults", type=int, help="default: 500, and 30 on MongoDB")
    parser.add_argument(
        "--old-jobs", type=int, default=0, help="begin on a store that 0.1 left busy with so many"
    )
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    names = [name for word in options.stores for name in word.split(",")]
    if unknown := set(names) - set(BACKENDS):
        parser.error(f"no such store: {', '.join(sorted(unknown))}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that its processes are stopped.
    held = [campaign_on(name, options) for name in names]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
