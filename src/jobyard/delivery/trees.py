"""Planned jobs in transit to the store: fixing their start times, and sending them in batches."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from msgspec import structs

from jobyard.model.records import NewJob
from jobyard.model.states import Kind

T = TypeVar("T")

BATCH_TREES = 1000
_BATCH_BYTES = 4 * 2**20


def with_absolute_times(jobs: Sequence[NewJob], enqueued_at: int) -> list[NewJob]:
    """Turn `delay` and `expires` into instants, so that time in the broker or the spool counts.

    A job that waits for an earlier member keeps its `delay`, which counts from that one's ending.
    """
    if not any(job.template.delay or job.template.expires_in is not None for job in jobs):
        return list(jobs)
    changed = []
    # This has the kind and the start of each flow that waits for no earlier member.
    flows: dict[str | None, tuple[Kind, int]] = {None: (Kind.PARALLEL, enqueued_at)}
    for job in jobs:
        template = job.template
        if template.expires_in is not None:
            expires_at = enqueued_at + template.expires_in
            template = structs.replace(template, expires_in=None, expires_at=expires_at)
        flow_kind, flow_start = flows.get(job.parent, (None, 0))
        if flow_kind and flow_kind.starts_at_once(job.position):
            start = max(flow_start + template.delay, template.run_at or 0)
            flows[job.id] = (template.kind, start)
            if template.delay:
                template = structs.replace(template, delay=0, run_at=start)
        changed.append(structs.replace(job, template=template))
    return changed


def first_batch(items: Iterable[T], measure: Callable[[T], tuple[int, int]]) -> list[T]:
    """Read items until they fill a batch. `measure` gives an item's count and its bytes."""
    batch, count, size = [], 0, 0
    for item in items:
        batch.append(item)
        item_count, item_size = measure(item)
        count, size = count + item_count, size + item_size
        if count >= BATCH_TREES or size >= _BATCH_BYTES:
            break
    return batch


def send_in_halves(
    batch: Sequence[T], send: Callable[[Sequence[T]], object], refusal: type[Exception]
) -> list[tuple[T, Exception]]:
    """Send a batch in order, halving each part that is refused, so that one item fails no other.

    Returns the items that were refused on their own, each with its error.
    """
    try:
        send(batch)
        return []
    except refusal as error:
        if len(batch) == 1:
            return [(batch[0], error)]
    halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    return [refused for half in halves for refused in send_in_halves(half, send, refusal)]
