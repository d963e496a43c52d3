"""The order in which one queue's ready jobs start."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count

from jobyard.model.records import ClaimedJob


def merged(ranges: list[list[ClaimedJob]], *, are_grouped: bool) -> list[ClaimedJob]:
    """The jobs of several pools, as if they were of one."""
    if len(ranges) == 1:
        return ranges[0]
    if are_grouped:
        return sorted(chain(*ranges), key=lambda job: (-job.priority, job.due_at, job.seq))
    return sorted(chain(*ranges), key=lambda job: (-job.priority, job.seq))


def by_turns(
    ungrouped: Iterable[ClaimedJob],
    grouped: Iterable[ClaimedJob],
    grouped_first: bool,
    follower_of: Callable[[ClaimedJob], ClaimedJob | None],
) -> Iterator[ClaimedJob]:
    """Higher priority first, and within one priority the two sorts by turns.

    `follower_of` gives the job that the start of a grouped one makes ready.
    """
    plain, arrivals = deque(ungrouped), count()
    heap = [(-job.priority, next(arrivals), job) for job in grouped]
    while heap:
        lead = -heap[0][0] - plain[0].priority if plain else 1
        if lead > 0 or (lead == 0 and grouped_first):
            yield (job := heapq.heappop(heap)[2])
            grouped_first = False
            if follower := follower_of(job):
                heapq.heappush(heap, (-follower.priority, next(arrivals), follower))
        else:
            yield plain.popleft()
            grouped_first = True
    yield from plain
