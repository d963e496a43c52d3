"""Workers, and what each runs."""

from collections import defaultdict

from jobyard.model.records import Query
from jobyard.model.states import State
from jobyard.server.dashboard.finding import Scan
from jobyard.server.dashboard.rows import JobRow, row_of
from jobyard.server.dashboard.visit import Reply, Visit


def listing(visit: Visit) -> Reply:
    workers = visit.app.workers()
    scan = Scan(visit.store, Query(states=[State.RUNNING]))
    running: defaultdict[str, list[JobRow]] = defaultdict(list)
    for record in scan:
        running[record.worker or ""].append(row_of(record))
    for rows in running.values():
        rows.sort(key=lambda row: row.moment[1])  # The one that may be stuck comes first.
    return visit.render(
        "workers",
        workers=workers,
        running=dict(running),
        unlisted=sorted(running.keys() - {worker.id for worker in workers}),
        is_partial=scan.cursor is not None,
    )
