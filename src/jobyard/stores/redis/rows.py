"""The fields of a packed row; see lua/lib/rows.lua."""

from functools import lru_cache

from msgspec import Raw, msgpack

from jobyard.model.fields import JobTemplate
from jobyard.model.states import State
from jobyard.stores.admission import SHORT_FIELDS

INSTANT_DIGITS = 16

ROW_FIELDS = [
    *("state", "queue", "task", "priority", "options", "token", "started_at", "lease_until"),
    *("finished_at", "prune_at", "due_at", "wake_at", "expires_at", "delay", "group_slot"),
    *("stop_request", "no_prefetch", "attempts", "rescues", "notes", "progress", "label"),
    *("description", "group", "group_limit", "unique", "parent", "position", "cause"),
    "has_follow_ups",
    # Only a flow has these. A job that has no `kind` is a task.
    *("kind", "size", "pending", "max_failures", "failures", "phase", "next_member", "holds_cause"),
    # A batch has this if its jobs all returned one short value. It hides any in `results`.
    "result",
    *("awaits_turn", "pool", "args_size", "records", "is_throttled", "schedule"),
]
"""A packed row names each field by its place here, from 1, so new ones go at the end."""

_NUMBERS = {name: number for number, name in enumerate(ROW_FIELDS, 1)}


@lru_cache(maxsize=256)
def ready_batch(template: JobTemplate, args_size: int) -> Raw:
    """What add_ready.lua needs of jobs that share a row. Lua would take longer to work it out."""
    values = {name: getattr(template, name) for name in SHORT_FIELDS}
    values |= {"state": State.READY, "args_size": args_size}
    row = {_NUMBERS[name]: value for name, value in values.items() if value not in (None, 0)}
    packed = msgpack.encode(row)
    batch = {name: values[name] for name in ("task", "queue", "pool")}
    batch["priority"] = str(template.priority)
    # Lua reads no MessagePack binary, so the bytes get the header of a string.
    batch["packed"] = Raw(b"\xdb" + len(packed).to_bytes(4) + packed)
    batch |= {} if template.label is None else {"label": template.label}
    return Raw(msgpack.encode(batch))
