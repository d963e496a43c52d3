"""The `Transfer` contract, as calls of scripts. Groups and counters are hashes of their own."""

from collections.abc import Iterator, Sequence

from msgspec import json

from jobyard.model.fields import StoredJob
from jobyard.model.job_records import Record
from jobyard.stores.contract import Transfer
from jobyard.stores.entries import GROUP_KINDS, EntryKind, Expected, WholeEntry
from jobyard.stores.redis.client import ScriptClient
from jobyard.stores.redis.scripts import Script

_Fields = list[tuple[str, str, int]]
"""Each field of a hash with its value, and with its expiry or else 0."""

_FOLLOW_UPS = Script("follow_ups", tuple[list[str | bool]])
_SCAN = Script("scan_entries", tuple[str, _Fields])
_OWNERS = Script("entry_owners", tuple[str, list[tuple[str, int]]])
_RESTORE = Script("restore", tuple[bool], when_full=False)


class RedisTransfer(Transfer):
    def __init__(self, client: ScriptClient) -> None:
        self._run = client.run

    def follow_ups(self, seqs: Sequence[int]) -> dict[int, str]:
        (texts,) = self._run(_FOLLOW_UPS, list(map(str, seqs)))
        return {seq: text for seq, text in zip(seqs, texts, strict=True) if isinstance(text, str)}

    def entries(self, kind: EntryKind) -> Iterator[list[WholeEntry]]:
        if kind is EntryKind.COUNTER:
            for name, expires_at in self._owners("stale", "counter:*"):
                yield _counter(name, [one for page in self._scan(name) for one in page], expires_at)
        elif kind in GROUP_KINDS:
            for queue, _ in self._owners("group_queues", "*"):
                for page in self._scan(f"entries:{kind}:{queue}", "groups", f"{kind}:{queue}:"):
                    yield [
                        WholeEntry(kind, queue, group, text, at or None) for group, text, at in page
                    ]
        else:
            for page in self._scan(f"entries:{kind}", kind):
                yield [WholeEntry(kind, name, "", text, at or None) for name, text, at in page]

    def _owners(self, index: str, pattern: str) -> Iterator[tuple[str, int]]:
        cursor = None
        while cursor != "0":
            cursor, found = self._run(_OWNERS, index, cursor or "0", pattern)
            yield from found

    def _scan(self, hash: str, stale: str = "", prefix: str = "") -> Iterator[_Fields]:
        cursor = None
        while cursor != "0":
            cursor, found = self._run(_SCAN, hash, cursor or "0", f"stale:{stale}", prefix)
            yield found

    def restore(
        self,
        jobs: Sequence[StoredJob],
        records: Sequence[Record],
        entries: Sequence[WholeEntry],
        expected: Expected = (),
    ) -> bool:
        return self._run(_RESTORE, jobs, records, entries, expected)[0]


def _counter(name: str, fields: _Fields, expires_at: int) -> list[WholeEntry]:
    key, values = name.removeprefix("counter:"), {field: value for field, value, _ in fields}
    counts = json.encode([int(values.pop(one)) for one in ("initial", "remaining")]).decode()
    children = (
        WholeEntry(EntryKind.COUNTER, key, child.removeprefix("child:"), left)
        for child, left in values.items()
    )
    return [WholeEntry(EntryKind.COUNTER, key, "", counts, expires_at), *children]
