"""A suite's `run(rounds)` yields `Row`s, and this prints them as a Markdown table."""

import sys
from collections import defaultdict
from statistics import median
from typing import NamedTuple


class Row(NamedTuple):
    measure: str
    ours: float
    unit: str
    other: float | None = None
    other_name: str = ""
    at_least: float | None = None
    at_most: float | None = None
    """The targets bound `ours / other`, or `ours` if there is no other."""
    is_shown: bool = True
    """A row that would repeat a figure is left out of the table, and only checks its target."""


def showing_fastest(rows):
    """Of one measure against several peers, show the row of the fastest."""
    fastest = max(rows, key=lambda row: (row.other or 0) * (1 if row.unit == "/s" else -1))
    return [row._replace(is_shown=row is fastest) for row in rows]


def medians(rounds, **measures):
    """Run each measure once a round, in turn, to spread any drift. Each returns a dict."""
    samples = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for name, measure in measures.items():
            for figure, value in measure().items():
                samples[name][figure].append(value)
    return {name: {k: median(v) for k, v in found.items()} for name, found in samples.items()}


def print_report(title, rows):
    """The table is as docs/benchmarks.md has it. A line follows for each target that is missed."""
    print(f"\n### {title}\n\n| Measure | Jobyard | Against | Ratio |\n|---|---|---|---|")
    for row in filter(lambda row: row.is_shown, rows):
        print(f"| {' | '.join(_cells(row))} |")
    print()
    for row in rows:
        if target := _missed_target(row):
            print(f"Missed: {row.measure}: {target}")
    sys.stdout.flush()


def _cells(row):
    if row.other is None:
        return [row.measure, _amount(row.ours, row.unit), "", ""]
    other = f"{row.other_name} {_amount(row.other, row.unit)}"
    return [row.measure, _amount(row.ours, row.unit), other, f"{row.ours / row.other:.2f}x"]


def _missed_target(row):
    value, unit = (row.ours, f" {row.unit}") if row.other is None else (row.ours / row.other, "x")
    if row.at_least is not None and value < row.at_least:
        return f"{value:.3g}{unit}, and the target is at least {row.at_least:.3g}{unit}"
    if row.at_most is not None and value > row.at_most:
        return f"{value:.3g}{unit}, and the target is at most {row.at_most:.4g}{unit}"
    return None


def _amount(value, unit):
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
