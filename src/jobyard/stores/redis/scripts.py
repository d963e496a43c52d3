"""Scripts are put together from lua/: constants, the libraries that one needs, and its own file.

A file names its libraries in a first line such as `-- needs: groups queues`. They share their
top-level locals with whatever follows. A script takes one MessagePack array and returns another.
"""

import re
from enum import Enum
from functools import cached_property
from hashlib import sha1
from pathlib import Path
from typing import Generic, TypeVar

from msgspec import json, msgpack

from jobyard.model import failures, fields, job_records, limits, outcomes, times
from jobyard.model.fields import GroupSlot, Phase, StopRequest
from jobyard.model.records import Declared, LeaseStatus
from jobyard.model.states import Kind, Pool, State, Verdict
from jobyard.stores import contract
from jobyard.stores.entries import EntryKind
from jobyard.stores.migrations import CURRENT_VERSION
from jobyard.stores.redis import rows

T = TypeVar("T")

WAKE_CHANNEL = "wake-ups"
SCHEMA_CHANGED = "the schema has changed"

COMMANDS = {
    "TIME": 0,
    **dict.fromkeys(["EXISTS", "UNLINK", "HGETALL", "HKEYS", "HLEN", "ZCARD"], 1),
    **dict.fromkeys(["HGET", "HMGET", "HDEL", "HEXISTS", "ZREM", "ZSCAN", "ZSCORE", "HSCAN"], 2),
    **dict.fromkeys(["HSTRLEN", "ZMSCORE", "RENAME"], 2),
    **dict.fromkeys(["HSET", "HINCRBY", "ZADD", "ZCOUNT", "ZRANGE"], 3),
    **dict.fromkeys(["ZRANGEBYSCORE", "ZREVRANGEBYSCORE", "ZRANGEBYLEX"], 3),
}
"""Those that scripts cannot do without, and the fewest arguments of each."""

_FOLDER = Path(__file__).parent / "lua"
_NEEDS = re.compile(r"-- needs: (.+)")
_WORDS = re.compile(r"--.*|'[^'\n]*'|\w+")
"""A comment or a string counts as one word, so that no name in it is replaced."""


def _from(module: object, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


def _prefixed(prefix: str, members: type[Enum]) -> dict[str, object]:
    return {f"{prefix}_{one.name}": one for one in members}


def _as_lua(value: object) -> str:
    """A tuple of names becomes a set."""
    if isinstance(value, list):
        return "{ " + ", ".join(map(_as_lua, value)) + " }"
    if isinstance(value, tuple):
        return "{ " + ", ".join(f"['{name}'] = true" for name in value) + " }"
    return json.encode(value).decode()


_CONSTANTS: dict[str, object] = {
    **State.__members__,
    **Kind.__members__,
    **Phase.__members__,
    **_prefixed("VERDICT", Verdict),
    **_prefixed("LEASE", LeaseStatus),
    **_prefixed("DECLARED", Declared),
    **_prefixed("ENTRY", EntryKind),
    **_prefixed("POOL", Pool),
    **_prefixed("RECORD", job_records.RecordKind),
    **_prefixed("SLOT", GroupSlot),
    **_prefixed("STOP", StopRequest),
    **_from(times, "SECOND MINUTE DAY"),
    **_from(contract, "ARGS_BLOCK LARGE_ARGS PAGE_BYTES MAX_BATCH HISTORY"),
    **_from(failures, "ERRORS_KEPT MAX_RESCUES EXPIRED WORKER_LOST NOT_RERUN FLOW_FAILED"),
    **_from(fields, "ATTRIBUTES COPIED_FIELDS"),
    **_from(job_records, "LOGS_KEPT MAX_RECORD_BYTES MAX_UNREAD_SIGNALS OPERATION_KINDS"),
    **_from(rows, "INSTANT_DIGITS ROW_FIELDS"),
    "ALONE": outcomes.ALONE.encode(),
    "IN_CALL": outcomes.IN_CALL,
    "SCHEMA_VERSION": CURRENT_VERSION,
    "SCHEMA_CHANGED": SCHEMA_CHANGED,
    "WINDOW_SLICES": limits.WINDOW_SLICES,
    "DEFAULT_PER": limits.Limits().per,
    "WAKE_CHANNEL": WAKE_CHANNEL,
}
_TABLES = {name: _as_lua(v) for name, v in _CONSTANTS.items() if isinstance(v, list | tuple)}
_SCALARS = {name: _as_lua(v) for name, v in _CONSTANTS.items() if name not in _TABLES}
"""These are written in where they are used, since a script may have only 200 locals."""


class Script(Generic[T]):
    """`repeatable`: it may be sent again if its reply is lost, and will give the same answer.
    `when_full`: it runs even if the server is out of memory, as all that drains the store must.
    `any_version`: it runs whatever the version of the schema is.
    """

    def __init__(
        self,
        name: str,
        reply: type[T],
        *,
        repeatable: bool = True,
        when_full: bool = True,
        any_version: bool = False,
    ) -> None:
        self._when_full = when_full
        self._files = [name] if any_version else ["lib/version", name]
        self.repeatable = repeatable
        self.decode = msgpack.Decoder(reply).decode

    @cached_property
    def source(self) -> bytes:
        included: set[str] = set()
        paths = (_FOLDER / f"{name}.lua" for name in self._files)
        body = "\n".join(text for path in paths for text in _with_libraries(path, included))
        used = set(_WORDS.findall(body))
        constants = [f"local {name} = {text}" for name, text in _TABLES.items() if name in used]
        body = _WORDS.sub(lambda word: _SCALARS.get(word[0], word[0]), body)
        # With this line the server refuses a script whole, when it is full, a replica or unable
        # to write its disk, instead of at some write within.
        shebang = "#!lua flags=allow-oom" if self._when_full else "#!lua"
        return "\n".join([shebang, *constants, body]).encode()

    @cached_property
    def sha(self) -> bytes:
        return sha1(self.source, usedforsecurity=False).hexdigest().encode()


def _with_libraries(path: Path, included: set[str]) -> list[str]:
    text, texts = path.read_text(encoding="utf-8"), []
    needs = _NEEDS.match(text)
    for name in needs[1].split() if needs else ():
        if name not in included:
            included.add(name)
            texts += _with_libraries(_FOLDER / "lib" / f"{name}.lua", included)
    return [*texts, text]
