"""What a database provides to the rules. None of it decides anything.

It has four tables. Jobs are `StoredJob` rows. Records are those of `model.job_records`, and change
only under the lock of their job. Counts hold the number of jobs by queue and state. Entries are the
texts of `stores.entries`.

A row that a write transaction loads is locked until that ends. So is a scope, which is a name for
something that has no row. Unrelated work shares no lock, and locks are taken in this order:

1. The scopes of entries and of capacities.
2. The top row of each flow, and then other rows.
3. The scopes of limited queues and of groups. Nothing waits for the holder of one of these,
   except a change of one group's settings, which takes that lock first.
4. The counts, which are written together with the commit.

A database that has one writer at a time may ignore scopes, or treat them all as one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from jobyard.model.fields import JobTemplate, StoredJob
from jobyard.model.job_records import Record, RecordKind
from jobyard.model.records import ClaimedJob, ClaimRequest, ClaimWindow, NewJob, Outcome
from jobyard.model.states import Pool
from jobyard.stores.admission import Conflicts, Wanted
from jobyard.stores.contract import Admin
from jobyard.stores.entries import Entry, EntryKind, GroupEntries, WholeEntry

T = TypeVar("T")

CURRENT = 0
"""The minute of a count of jobs as they are now. Any other minute counts that minute's endings."""

CountChanges = Mapping[tuple[int, str, str], int]
"""By (minute, queue, state)."""

Group = tuple[str, str]
"""Its queue and its name."""

Groups = Mapping[str, Collection[str]]
"""Names, by queue."""

EntryChanges = Mapping[tuple[EntryKind, str, str], Entry | None]
"""By (kind, name, part). None deletes the entry and, if its part is empty, all its parts."""

Overdue = Literal["due", "expired", "lapsed"]
"""A job's `wake_at` has come; or its `expires_at` has, before it ran; or its lease has ended."""


def entry_scope(kind: str, name: str) -> str:
    return f"entry {kind} {name}"


def group_scope(queue: str, name: str) -> str:
    return f"group {queue} {name}"


UNIQUE_KEYS = ""
"""A key that is yet to be passed on is stored as a group of this queue, which no real one is."""


class Collision(Exception):
    """Another transaction got there first. Roll this one back, and run it again."""


class KeyInDoubt(Exception):
    """A caller's open transaction holds a job with this unique key, and may yet roll back."""

    def __init__(self, follow_up_key: str | None) -> None:
        self.follow_up_key = follow_up_key


class ReadyRange(NamedTuple):
    """The ready jobs that one scan of an index gives, in the order of a claim."""

    queue: str
    is_grouped: bool
    pool: Pool


class LoneRange(NamedTuple):
    """An ungrouped range, in a queue whose settings had no limit and no pause."""

    ready: ReadyRange
    settings: str | None


Candidates = dict[ReadyRange, list[ClaimedJob]]


class QueueUse(NamedTuple):
    """What decides how many jobs a queue may give."""

    settings: str | None
    rate_window: str | None
    running: int
    """It need not be counted if there are no settings."""
    has_wide_groups: bool
    """Whether any job in a group's line has a limit above 1."""
    has_group_entries: bool
    """Whether any of its groups has settings or a hold."""


class Snapshot(NamedTuple):
    """What a claim reads of the store before it takes any lock."""

    now: int
    next_wake: int | None
    """The earliest `wake_at` of any job."""
    has_unfilled_groups: bool
    queues: dict[str, QueueUse]
    """Those of the queues that have ready jobs."""
    ready: dict[ReadyRange, int]
    """How many jobs each of their ranges has, if any."""


class PendingMaintenance(NamedTuple):
    """What a sweep would find."""

    now: int
    next_wake: int | None
    expired: bool
    lapsed: bool
    prunable: bool
    stale_metadata: bool


class GroupHead(NamedTuple):
    """The first job in a group's line, and how many of the group's slots are held."""

    group: str
    seq: int
    state: str
    due_at: int
    group_limit: int
    holders: int
    ready_holders: int
    """It need not be counted when the limit is 1."""
    has_key: bool = False
    """As for a `WaitingJob`."""


class WaitingJob(NamedTuple):
    """A job in a group's line, as a claim would get it."""

    job: ClaimedJob
    state: str
    expires_at: int | None
    pool: str
    has_key: bool
    """It has a unique key, so a debounced enqueue may replace it until it is locked."""


class Line(NamedTuple):
    """The front of a group's line, and how many of the group's slots are held."""

    holders: int
    ready_holders: int
    waiting: list[WaitingJob]


class MemberRange(NamedTuple):
    """A flow's first members from a position on."""

    parent: str
    start: int
    limit: int


class Ancestor(NamedTuple):
    """Where a job stands in its flow."""

    seq: int
    parent: str | None


class Prunable(NamedTuple):
    """A finished job that is due to be deleted."""

    seq: int
    queue: str
    state: str
    flow_id: str | None
    """Its id, if it has members."""
    size: int
    records: str | None


class RecordKey(NamedTuple):
    """The first of a job's records that has this kind and name, and this number or a higher."""

    job: int
    kind: RecordKind
    name: str
    number: int = 0


class RecordRange(NamedTuple):
    """A job's records of one kind, whatever their names, with numbers from `first` to `last`."""

    job: int
    kind: RecordKind
    first: int
    last: int


class Transaction(Protocol):
    """One transaction, or one series of reads that need not be a transaction.

    A method whose name starts with `lock_` locks the rows that it returns. It leaves out their
    `UNREAD_FIELDS`.
    """

    is_only_writer: bool = False
    """No other transaction writes meanwhile, so the order of locks does not matter."""
    has_met_lock: bool = False
    """An earlier try waited for a lock. This one does without each job or scope that might."""
    waived_keys: Collection[str] = ()
    """A follow-up that asks for one of these is added without it."""

    def now(self) -> int:
        """The store's clock. It stands still for a transaction, except that a lock moves it on."""

    def expect_locks(self) -> None:
        """The work may span jobs. A database that treats all scopes as one locks that now."""

    def lock(self, scopes: Collection[str]) -> None:
        """Wait for these scopes, before any row is loaded or written."""

    # Adding

    def find_conflicts(self, wanted: Wanted) -> Conflicts: ...

    def insert(self, rows: Sequence[StoredJob]) -> None:
        """Insert in order, with rising `seq`. Raises `Collision` on a stored id or a held key."""

    # Claiming and completing

    def snapshot(self, queues: Sequence[str], most: int) -> Snapshot:
        """It counts no more than `most` jobs in a range."""

    def lock_queues(self, queues: Sequence[str]) -> dict[str, QueueUse]:
        """Those that no other claim has locked, as they are once this one has."""

    def lock_ready(self, limits: Mapping[ReadyRange, int], token: str, now: int) -> Candidates:
        """The first jobs of each range that have not expired by `now`, and that none has locked.

        A job whose `args_size` is above 0 comes with empty `args`.
        """

    def lock_window(
        self, window: ClaimWindow, limits: Mapping[ReadyRange, int], token: str, now: int
    ) -> Candidates:
        """As `lock_ready`, for the window's part of some ungrouped ranges of its queue."""

    def args(self, seqs: Sequence[int]) -> dict[int, str]: ...

    def start(self, seqs: Sequence[int], token: str, lease_until: int) -> None:
        """Make jobs running, as of now."""

    def complete(self, outcomes: Sequence[Outcome], retention: int) -> int:
        """Complete those jobs that run under their tokens, have no successor and were not asked
        to stop, as of now.

        It clears their notes and group slots, and returns how many there were.
        """

    # Groups

    def lock_groups(self, groups: Groups) -> dict[str, list[GroupHead]]:
        """By queue: the head of each of these groups that has a line, first by (due_at, seq).

        A group that another transaction has locked is left out, and stored as unfilled. No head's
        row is locked.
        """

    def note_unfilled(self, groups: Sequence[Group]) -> None: ...

    def group_entries(self, groups: Groups) -> GroupEntries: ...

    def lock_group_entries(self, groups: Groups) -> tuple[set[Group], GroupEntries]:
        """Returns the groups that another transaction has locked, and the entries of the others."""

    def lock_throttled(self, queue: str, first: str, last: str | None) -> list[StoredJob]:
        """Up to `MAX_BATCH` throttled jobs of the groups with these names and those between, in
        the order of the names.
        """

    def take_unfilled_groups(self) -> list[Group]:
        """Some of the unfilled groups, which then no longer are."""

    def lock_lines(self, limits: Mapping[Group, int], token: str) -> dict[Group, Line]:
        """For each of these groups that has a line, unless another transaction has locked it."""

    def give_slots(self, seqs: Sequence[int], state: str) -> None:
        """Make waiting jobs ready and holders of a slot, due as of now, with no `wake_at`.

        It is a `Collision`, by the commit, if one has left its line or is no longer in this state.
        """

    # Any other change of a job

    def ancestors(self, ids: Sequence[str]) -> dict[str, Ancestor]:
        """By id: those of the jobs that exist, and every flow above them. It locks none."""

    def lock_by_seq(self, seqs: Sequence[int], *, wait: bool = True) -> list[StoredJob]:
        """In the order of `seq`. Unless `wait`, it passes over rows that others have locked."""

    def peek(self, seqs: Sequence[int]) -> list[StoredJob]:
        """As `lock_by_seq`, but it locks none, and waits for none."""

    def lock_by_id(self, ids: Sequence[str]) -> list[StoredJob]: ...

    def lock_members(self, ranges: Sequence[MemberRange]) -> list[StoredJob]:
        """In any order."""

    def lock_running(self, token: str) -> list[StoredJob]: ...

    def lock_overdue(self, how: Overdue, at: int) -> list[StoredJob]:
        """Up to `MAX_BATCH` jobs that are overdue as of `at`. Due ones come earliest first."""

    def lock_prunable(self, limit: int) -> list[Prunable]:
        """Jobs whose `prune_at` has come."""

    def pending_maintenance(self) -> PendingMaintenance: ...

    def update(self, fields: Sequence[str], changes: Sequence[Sequence[Any]]) -> None:
        """Each change is a value for each field, and then a seq. A held key is a `Collision`."""

    def delete(self, seqs: Sequence[int]) -> None: ...

    # Records

    def records(self, seqs: Sequence[int], kinds: Sequence[RecordKind]) -> list[Record]: ...

    def first_records(self, keys: Sequence[RecordKey]) -> list[Record]:
        """Those that exist, in any order."""

    def insert_records(self, records: Sequence[Record], /) -> None: ...

    def delete_records(self, ranges: Sequence[RecordRange]) -> None: ...

    def delete_all_records(self, seqs: Sequence[int]) -> None: ...

    # Counts and entries

    def add_counts(self, changes: CountChanges) -> None:
        """It is the last write of a transaction."""

    def counts(self, queue: str | None) -> dict[tuple[str, str], int]:
        """Jobs by (queue, state), at one moment."""

    def stored_counts(self, queues: Sequence[str]) -> dict[tuple[str, str], int]:
        """As `counts`, without the states that are `COUNTED_BY_ROWS`. It reads no job."""

    def entries(
        self, kind: EntryKind, names: Sequence[str] | None, part: str = ""
    ) -> dict[str, Entry]:
        """By name. Only a counter has further parts, one for each child."""

    def entries_after(self, kind: EntryKind, name: str, part: str, limit: int) -> list[WholeEntry]:
        """In order, without their `due_at`."""

    def entry_names(self, kind: EntryKind, first: str, limit: int) -> list[str]:
        """In order, from this name on."""

    def lock_entries(self, kind: EntryKind, names: Sequence[str]) -> dict[str, Entry]:
        """As `entries`. It waits for those that others have locked."""

    def due_entries(self, limit: int) -> tuple[list[str], int | None]:
        """As `Entries.read_due`."""

    def put_entries(self, changes: EntryChanges) -> None: ...

    def vacuum_metadata(self) -> bool:
        """Delete expired entries, with all their parts, and old history. True if more is left."""


UNREAD_FIELDS = (
    *("args", "result", "options", "progress", "description", "label", "cause"),
    *("priority", "no_prefetch", "expires_at", "started_at"),
    *("lease_until", "finished_at", "prune_at", "pool", "args_size"),
)
"""Rules may write these, but never read them. Leaving them out skips the large texts."""

X = TypeVar("X", bound=Transaction, covariant=True)


class Database(Admin, ABC, Generic[X]):
    """Runs transactions. It may also have shortcuts, each of which is a single statement."""

    location: str
    namespace: str
    lost_replies = 0
    """How often it has run a transaction again without knowing whether that had committed."""

    @abstractmethod
    def read(self, work: Callable[[X], T]) -> T:
        """Run reads, taking no locks."""

    @abstractmethod
    def write(self, work: Callable[[X], T], *, repeatable: bool = True) -> T:
        """Run one transaction, and again after a `Collision` or a deadlock.

        Unless `repeatable`, it is not run again when it is unknown whether it was committed.
        """

    def write_shared(self, work: Callable[[X], T]) -> T:
        """As `write`. It may be run by another thread, in one transaction with that one's work."""
        return self.write(work)

    def add_ready(
        self, jobs: Sequence[NewJob], templates: set[JobTemplate], args_by_id: dict[str, str]
    ) -> bool:
        """Insert jobs as ready, unless an id is taken or there is a capacity."""
        return False

    def claim_ungrouped(
        self, lone: LoneRange, request: ClaimRequest, most: int
    ) -> tuple[list[ClaimedJob], Snapshot | None]:
        """Claim from a range in one statement, if the store can. A snapshot may come with that,
        which need list no ready jobs if the claim is full.

        It takes no job if the settings have changed, or if the claim could have one from an earlier
        queue, or from another range of this one.
        """
        return [], None

    def complete_alone(self, outcomes: Sequence[Outcome], retention: int) -> Sequence[Outcome]:
        """Complete jobs that are tied to no other. Returns those that it leaves to the rules."""
        return outcomes
