"""Passing a unique key from a job that has ended to its successor.

A holder is marked `has_successor` under its lock, and its ending then comes here. A caller's
transaction marks nothing, and has the sweep come here instead.
"""

from jobyard.stores.admission import Wanted
from jobyard.stores.rules import lifecycle
from jobyard.stores.rules.database import UNIQUE_KEYS
from jobyard.stores.rules.unit_of_work import UnitOfWork


def pass_keys(work: UnitOfWork) -> None:
    """Start each noted key's successor if that has no holder, and otherwise mark the holder."""
    keys, work.keys_to_pass = sorted(work.keys_to_pass), set()
    work.flush()
    conflicts = work.transaction.find_conflicts(Wanted([], keys, []))
    ids = {id: key for key, holders in conflicts.holders.items() for id in holders}
    rows, busy = work.load_unless_busy(list(ids)) if ids else ([], set())
    conflicts.add_rows(ids, rows)
    unfilled = []
    for key, rows in conflicts.rows.items():
        first = min(rows, key=lambda row: row.awaits_turn, default=None)
        if first is None or not any(row.awaits_turn and not row.stop_request for row in rows):
            continue
        if first.id in busy:
            unfilled.append((UNIQUE_KEYS, key))
        elif first.awaits_turn:
            lifecycle.start(work, first)
        else:
            work.change(first, has_successor=True)
    if unfilled:
        work.transaction.note_unfilled(unfilled)
