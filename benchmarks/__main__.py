"""Run benchmark suites, and print their figures and the targets that they miss. Linux only."""

import argparse
import importlib
import pkgutil
import signal
import sys
from pathlib import Path

from benchmarks.report import print_report

SUITES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / "suites")])]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--rounds", type=int, default=3, help="figures are medians over these")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that servers are stopped.
    for name in arguments.suites:
        suite = importlib.import_module(f"benchmarks.suites.{name}")
        print_report(name, list(suite.run(arguments.rounds)))


main()
