"""Many added schedules, stored quickly."""

from msgspec import json, structs

from jobyard import Spec
from jobyard.model.planning import numbered, plan
from jobyard.model.schedules import Schedule
from jobyard.model.tasks import Tasks
from jobyard.stores.entries import Change, EntryKind

YEARLY = "0 7 1 1 *"


def fill_schedules(store, count, due):
    """They are named s0, s1 and so on. Every tenth is due now, up to `due` of them."""
    metadata, now = store.metadata, store.queries.now()
    text = json.encode(numbered(plan(spec := Spec("t", {"n": 1}), Tasks()))).decode()
    record = Schedule("s", spec, YEARLY, None, "UTC", 1, Tasks()).added(text, now, None)
    # Each batch is one transaction, which must end within a store's deadline on a busy machine.
    for start in range(0, count, 100):
        changes = []
        for n in range(start, min(count, start + 100)):
            next_at = now if n % 10 == 0 and n < 10 * due else record.next_at
            value = json.encode(structs.replace(record, name=f"s{n}", next_at=next_at)).decode()
            changes.append(Change(EntryKind.SCHEDULE, f"s{n}", value, due_at=next_at))
            changes.append(Change(EntryKind.SCHEDULE_SPEC, f"s{n}", text))
        metadata._entries.compare_and_set([], changes)
