"""Which job of a group gets the next slot.

A group has at most one ready job at a time, and claiming that offers a slot to the next. This keeps
the group's order whatever the priorities, and it makes groups take turns.

A transaction that changes a group locks it last of all, and only then reads its line. So of two
such transactions, the later one sees what both did. One that finds the group locked does not wait:
it stores the group as unfilled, and the next claim looks at it.
"""

from collections import Counter, defaultdict

from jobyard.model.states import State
from jobyard.stores.rules.unit_of_work import UnitOfWork


def note_group(work: UnitOfWork, queue: str, group: str | None) -> None:
    """The group may now have a slot to give."""
    if group is not None:
        work.groups_to_fill[queue].add(group)


def has_slot(holders: int, group_limit: int, state: str, due_at: int, now: int) -> bool:
    """Whether the head of a line may start, once its group has no ready job."""
    return holders < group_limit and (due_at <= now or state == State.BLOCKED)


def fill_slots(work: UnitOfWork) -> None:
    """Make the head of each noted group ready if it may start."""
    work.flush()
    if not work.groups_to_fill:
        return
    now, chosen = work.now, defaultdict[str, list[int]](list)
    for queue, heads in work.transaction.lock_groups(work.groups_to_fill).items():
        states = Counter[str]()
        for _, seq, state, due_at, group_limit, holders, ready_holders, _ in heads:
            if not ready_holders and has_slot(holders, group_limit, state, due_at, now):
                chosen[state].append(seq)
                states[state] += 1
        for state, count in states.items():
            work.count_move(queue, state, State.READY, count)
    work.groups_to_fill.clear()
    for state, seqs in chosen.items():
        work.transaction.give_slots(seqs, state)
