"""How many jobs more workers could start now, which is what an autoscaler should follow."""

from collections.abc import Sequence

from jobyard.client.groups import stops_of
from jobyard.model.records import GroupStats, QueueStats
from jobyard.stores.contract import Store

_MOST_GROUPS = 1000


def claimable(store: Store, queues: Sequence[QueueStats]) -> dict[str, int]:
    """By queue. Jobs that a pause or a limit holds back are left out."""
    rated = {queue.name: queue.limits for queue in queues if queue.limits.rate and queue.ready}
    allowances = store.metadata.allowances(rated) if rated else {}
    counts = dict.fromkeys((queue.name for queue in queues), 0)
    lined = [queue.name for queue in queues if queue.ready and queue.blocked]
    wide = set(store.queries.queues_with_wide_groups(lined) if lined else ())
    for queue in queues:
        if queue.ready and not queue.paused:
            behind = _behind_ready(store, queue) if queue.name in wide else 0
            bounds = [queue.ready + behind, allowances.get(queue.name)]
            bounds.append(queue.limits.concurrency and queue.limits.concurrency - queue.running)
            counts[queue.name] = max(0, min(one for one in bounds if one is not None))
    return counts


def _behind_ready(store: Store, queue: QueueStats) -> int:
    """A group has one ready job at a time, however many free slots its limit leaves."""
    groups = store.queries.groups(queue.name, None, _MOST_GROUPS)
    wide = [group for group in groups if group.limit != 1 and group.waiting]
    if not wide:
        return 0
    wide = store.metadata.with_limits(queue.name, wide)
    allowances = store.metadata.group_allowances(queue.name, wide)
    return min(queue.blocked, sum(_free_slots(one, allowances.get(one.name)) for one in wide))


def _free_slots(group: GroupStats, allowance: int | None) -> int:
    if stops_of(group):
        return 0
    bounds = [group.waiting]
    bounds += [] if group.limit is None else [group.limit - group.in_flight]
    bounds += [] if allowance is None else [allowance - 1]  # Its ready job takes the first.
    return max(0, min(bounds))
