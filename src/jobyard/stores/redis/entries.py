"""The `Entries` contract, as calls of scripts."""

from collections.abc import Sequence

from msgspec import Struct

from jobyard.model.records import NewJob
from jobyard.stores.entries import (
    GROUP_KINDS,
    Change,
    Entries,
    Entry,
    EntryKind,
    Expected,
    GroupEntries,
)
from jobyard.stores.redis.client import ScriptClient
from jobyard.stores.redis.scripts import Script


class _Found(Struct):
    name: str
    value: str
    expires_at: int | None = None


_READ = Script("entries", tuple[list[_Found], int])
_COMPARE_AND_SET = Script("compare_and_set", tuple[bool])
_SCHEDULE_NAMES = Script("schedule_names", tuple[list[str]])
_DUE = Script("due_entries", tuple[list[str], int | None, int])
_READ_GROUPS = Script("group_entries", tuple[list[tuple[EntryKind, str, str]], int])
_SET_GROUP = Script("set_group", tuple[bool])
_RELEASE = Script("release", tuple[str | None])
_USE_COUNTER = Script("use_counter", tuple[int | None, int | None])


class RedisEntries(Entries):
    def __init__(self, client: ScriptClient) -> None:
        self._run = client.run

    def read(self, kind: EntryKind, names: Sequence[str] | None) -> tuple[dict[str, Entry], int]:
        found, now = self._run(_READ, kind, names)
        return {one.name: Entry(one.value, one.expires_at) for one in found}, now

    def compare_and_set(
        self, expected: Expected, changes: Sequence[Change], jobs: Sequence[NewJob] = ()
    ) -> bool:
        return self._run(_COMPARE_AND_SET, expected, changes, jobs)[0]

    def schedule_names(self, first: str, limit: int) -> list[str]:
        return self._run(_SCHEDULE_NAMES, first, str(limit))[0]

    def read_due(self, limit: int) -> tuple[list[str], int | None, int]:
        return self._run(_DUE, limit)

    def read_groups(self, queue: str, names: Sequence[str]) -> tuple[GroupEntries, int]:
        found, now = self._run(_READ_GROUPS, queue, names, GROUP_KINDS)
        return {(kind, queue, name): value for kind, name, value in found}, now

    def set_group(
        self, queue: str, name: str, old: str | None, new: str | None, *, lifts_hold: bool
    ) -> bool:
        (is_set,) = self._run(_SET_GROUP, queue, name, old, new, lifts_hold)
        if is_set:
            self._release(queue, name)
        return is_set

    def release_groups(self, queue: str) -> None:
        self._release(queue, None)

    def _release(self, queue: str, group: str | None) -> None:
        after: str | None = "0"
        while after:
            (after,) = self._run(_RELEASE, queue, group, after)

    def use_counter(
        self, key: str, count: int | None, child: str | None
    ) -> tuple[int | None, int | None]:
        return self._run(_USE_COUNTER, key, count, child)
