"""The `Queries` contract, as calls of scripts."""

from collections.abc import Sequence

from msgspec import Struct

from jobyard.model.fields import StoredJob
from jobyard.model.job_records import Record, RecordKind
from jobyard.model.records import Endings, GroupStats, Page, Query, QueueStats
from jobyard.model.states import State
from jobyard.stores import search
from jobyard.stores.contract import MAX_BATCH, Queries
from jobyard.stores.queues import queue_stats
from jobyard.stores.redis.client import ScriptClient
from jobyard.stores.redis.scripts import Script


class _QueueReply(Struct):
    name: str
    counts: dict[str, int]
    settings: str | None = None
    wait: int | None = None


_READY_QUEUES = Script("ready_queues", tuple[list[str]])
_GET = Script("get", tuple[list[StoredJob]])
_STATES = Script("states", tuple[list[str], list[State]])
_CHILDREN = Script("children", tuple[list[StoredJob]])
_RECORDS = Script("records", tuple[list[Record]])
_FIND = Script("find", tuple[list[StoredJob], int | None])
_STATS = Script("stats", tuple[list[_QueueReply]])
_NEXT_DUE = Script("next_due", tuple[int, int | None])
_GROUPS = Script("groups", tuple[list[GroupStats]])
_QUEUES_WITH_WIDE_GROUPS = Script("queues_with_wide_groups", tuple[list[str]])
_HOLDERS = Script("holders", tuple[list[StoredJob]])
_HISTORY = Script("history", tuple[list[Endings]])


class RedisQueries(Queries):
    def __init__(self, client: ScriptClient) -> None:
        self._run = client.run

    def now(self) -> int:
        return self._run(_NEXT_DUE, ())[0]

    def get(self, ids: Sequence[str], *, with_args: bool = True) -> list[StoredJob]:
        return [job for batch in _batches(ids) for job in self._run(_GET, batch, with_args)[0]]

    def states(self, ids: Sequence[str]) -> dict[str, State]:
        states: dict[str, State] = {}
        for batch in _batches(ids):
            states.update(zip(*self._run(_STATES, batch), strict=True))
        return states

    def children(
        self, parent: str, start: int, limit: int, *, with_args: bool = True
    ) -> list[StoredJob]:
        return self._run(_CHILDREN, parent, start, limit, with_args)[0] if limit else []

    def records(self, seqs: Sequence[int], kinds: Sequence[RecordKind]) -> list[Record]:
        return self._run(_RECORDS, list(map(str, seqs)), dict.fromkeys(kinds, True))[0]

    def find(self, query: Query, cursor: int | None, limit: int) -> Page:
        if query.text:
            return search.in_jobs(self, query, cursor, limit)
        return Page(*self._run(_FIND, query, query.states or list(State), cursor, limit))

    def stats(self, queue: str | None = None) -> list[QueueStats]:
        (queues,) = self._run(_STATS, queue, list(State))
        return queue_stats(
            queue,
            {(one.name, state): count for one in queues for state, count in one.counts.items()},
            {one.name: one.settings for one in queues if one.settings},
            {one.name: one.wait for one in queues if one.wait is not None},
        )

    def ready_queues(self) -> list[str]:
        return self._run(_READY_QUEUES)[0]

    def next_due(self, queues: Sequence[str]) -> int | None:
        return self._run(_NEXT_DUE, queues)[1]

    def groups(self, queue: str, after: str | None, limit: int) -> list[GroupStats]:
        return self._run(_GROUPS, queue, f"({after or ''}", "+", limit)[0]

    def group(self, queue: str, name: str) -> GroupStats | None:
        return next(iter(self._run(_GROUPS, queue, f"[{name}", f"[{name}", 1)[0]), None)

    def queues_with_wide_groups(self, queues: Sequence[str]) -> list[str]:
        return self._run(_QUEUES_WITH_WIDE_GROUPS, queues)[0]

    def holders(self, queue: str, groups: Sequence[str], most: int) -> list[StoredJob]:
        return self._run(_HOLDERS, queue, groups, most)[0]

    def history(self, since: int) -> list[Endings]:
        return sorted(self._run(_HISTORY, since)[0])


def _batches(ids: Sequence[str]) -> list[list[str]]:
    distinct = list(dict.fromkeys(ids))
    return [distinct[start : start + MAX_BATCH] for start in range(0, len(distinct), MAX_BATCH)]
