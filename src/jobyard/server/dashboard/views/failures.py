"""Failed jobs by task and error type."""

from dataclasses import dataclass

from jobyard.model.states import Kind, State
from jobyard.server.dashboard.finding import Selection, whole_number
from jobyard.server.dashboard.rows import JobRow, row_of
from jobyard.server.dashboard.visit import Reply, Visit


@dataclass
class Cluster:
    latest: JobRow
    first_at: int
    count: int = 0


def grouped(visit: Visit) -> Reply:
    selection = Selection.of({"state": State.FAILED}, visit.now)
    scan = selection.scan(visit.store, whole_number(visit.query, "cursor"))
    clusters: dict[tuple[str, str], Cluster] = {}
    scanned = flows = 0
    for record in scan:
        scanned += 1
        row = row_of(record)
        kind, at = row.error.type if row.error else "", row.moment[1]
        if record.kind is not Kind.TASK and kind == "FlowFailed":
            flows += 1  # Only the echo of a member's ending.
            continue
        cluster = clusters.setdefault((record.task, kind), Cluster(row, at))
        cluster.count += 1
        cluster.first_at = min(cluster.first_at, at)
        if at > cluster.latest.moment[1]:
            cluster.latest = row
    return visit.render(
        "failures",
        clusters=sorted(clusters.items(), key=lambda item: (-item[1].count, item[0])),
        scanned=scanned,
        flows=flows,
        older=scan.cursor,
    )
