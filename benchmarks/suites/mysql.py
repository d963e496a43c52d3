"""MariaDB against Jobyard on PostgreSQL, each server on its default settings."""

from benchmarks.databases import databases
from benchmarks.harness import System, throughput
from benchmarks.report import Row, medians


def run(rounds, jobs=50_000):
    with databases("mysql") as mariadb, databases("postgres") as postgres:
        ours, other = (System("jobyard", {"async": True}, store) for store in (mariadb, postgres))
        m = medians(
            rounds,
            bulk=lambda: throughput(ours, jobs),
            other_bulk=lambda: throughput(other, jobs),
            single=lambda: throughput(ours, jobs // 10, "single"),
            other_single=lambda: throughput(other, jobs // 10, "single"),
        )

    def against_postgres(measure, trial, figure, **target):
        rates = (m[trial][figure], "/s", m[f"other_{trial}"][figure])
        return Row(measure, *rates, "PostgreSQL", **target)

    yield against_postgres("Drain", "bulk", "drain", at_least=0.5)
    yield against_postgres("Bulk enqueue", "bulk", "enqueue")
    yield against_postgres("Single enqueue", "single", "enqueue")
