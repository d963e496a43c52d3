"""`jobyard workers`."""

from jobyard.cli.output import AsJson, print_listing
from jobyard.cli.target import DEFAULT_TARGET, Target
from jobyard.client.listing import workers_of
from jobyard.model.info import WorkerInfo


def workers(*, as_json: AsJson = False, target: Target = DEFAULT_TARGET) -> None:
    """List the workers that are running."""
    print_listing(workers_of(target.for_reading()), as_json, _row, "No workers are running.")


def _row(one: WorkerInfo) -> dict[str, object]:
    row = {"id": one.id, "host": one.host, "pid": one.pid, "queues": " ".join(one.queues)}
    return dict(row, processes=one.processes, concurrency=one.concurrency, started=one.started_at)
