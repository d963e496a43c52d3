"""Each task's runs over the last hour, day and week, kept as entries.

A period is cut into slices. An entry is named `PERIOD:START:SHARD`, and has the runs that ended in
one slice, for the tasks of one shard. So a write is small however many tasks there are.
"""

import zlib
from collections import defaultdict
from typing import NamedTuple

from msgspec import Struct, field, json

from jobyard.model.run_stats import Period, RunsByTask, merge_into
from jobyard.model.times import DAY, MINUTE
from jobyard.stores.entries import Change, Entries, EntryKind

_HOUR = 60 * MINUTE
_LENGTHS: dict[Period, tuple[int, int]] = {
    "hour": (_HOUR, MINUTE),
    "day": (DAY, _HOUR // 2),
    "week": (7 * DAY, 4 * _HOUR),
}
"""That of each period, and that of its slices."""

_SHARDS = 8
_WRITES_KEPT = 32


class _Stored(Struct):
    runs: RunsByTask = field(default_factory=dict)
    writes: list[str] = field(default_factory=list)
    """The ids of the latest writes, so that one whose reply was lost is not counted twice."""


class Slice(NamedTuple):
    start: int
    length: int
    """The last slice ends now, so it is shorter."""
    runs: RunsByTask


_decode = json.Decoder(_Stored).decode


class TaskHistory:
    def __init__(self, entries: Entries) -> None:
        self._entries = entries

    def add(self, runs: RunsByTask, at: int, id: str) -> bool:
        """Count these runs, once for each `id`. False if another write came between: ask again."""
        shards = defaultdict[int, RunsByTask](dict)
        for task, some in runs.items():
            shards[_shard_of(task)][task] = some
        wanted = {
            f"{period}:{at - at % step}:{shard}": (shards[shard], length + step)
            for period, (length, step) in _LENGTHS.items()
            for shard in shards
        }
        kind, expected, changes = EntryKind.TASK_STATS, [], []
        found, _ = self._entries.read(kind, list(wanted))
        for name, (more, lifetime) in wanted.items():
            text = found[name].value if name in found else None
            stored = _decode(text or "{}")
            if id in stored.writes:
                return True
            merge_into(stored.runs, more)
            stored.writes = [id, *stored.writes][:_WRITES_KEPT]
            expected.append((kind, name, text))
            changes.append(Change(kind, name, json.encode(stored).decode(), lifetime))
        return self._entries.compare_and_set(expected, changes)

    def read(self, period: Period, now: int, task: str | None = None) -> list[Slice]:
        """Oldest first. Given a task, they may leave out the others."""
        length, step = _LENGTHS[period]
        last = now - now % step
        starts = range(last - length, last + step, step)
        shards = range(_SHARDS) if task is None else [_shard_of(task)]
        names = {f"{period}:{start}:{shard}": start for start in starts for shard in shards}
        runs: dict[int, RunsByTask] = {start: {} for start in starts}
        for name, entry in self._entries.read(EntryKind.TASK_STATS, list(names))[0].items():
            runs[names[name]] |= _decode(entry.value).runs
        return [Slice(start, min(step, now - start + 1), runs[start]) for start in starts]


def _shard_of(task: str) -> int:
    return zlib.crc32(task.encode()) % _SHARDS
