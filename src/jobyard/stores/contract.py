"""The seam between Jobyard and a database: a `Store`, and the small contracts that it is made of.

Each operation is synchronous, atomic, and safe across threads and `fork`, and it uses the store's
clock. Making a store does no I/O. Its first use creates the schema, or migrates it.

A call that cannot reach the store raises `StoreUnavailable`, and the next one reconnects. Such a
call may still have taken effect, so every write is harmless to repeat, except `claim`: a store
never repeats that by itself, and its caller follows a failed one with `abandon`.

The round trips of a call do not grow with its jobs, flows, groups, queues or schedules, up to
`MAX_BATCH` of them. tests/conformance/test_round_trips.py counts them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from jobyard.model.errors import InvalidJob
from jobyard.model.fields import StoredJob
from jobyard.model.job_records import NewSignal, Operation, Record, RecordKind
from jobyard.model.records import (
    Claim,
    ClaimedJob,
    ClaimRequest,
    Endings,
    Finding,
    GroupStats,
    LeaseStatus,
    NewJob,
    Outcome,
    Page,
    Query,
    QueueStats,
    RecordReply,
    SweepResult,
)
from jobyard.model.states import State, Verdict
from jobyard.model.times import DAY, MINUTE
from jobyard.stores.entries import EntryKind, Expected, WholeEntry
from jobyard.stores.metadata import Metadata
from jobyard.stores.migrations import ProgressCallback
from jobyard.stores.task_stats import TaskHistory

CALL_DEADLINE = 4.5
"""Seconds within which a call that cannot reach the store raises `StoreUnavailable`."""

ARGS_BLOCK = 4096
"""Shorter arguments do not count towards the bytes of a claim."""

LARGE_ARGS = 128 * 1024
"""A job whose arguments are longer is never prefetched."""

PAGE_BYTES = 16 * 2**20
"""A page of jobs ends once it has so many bytes of arguments, and of results or errors."""

MAX_BATCH = 2000
"""About how many jobs one atomic step of a sweep or of a flow may touch."""

CONTROL_BATCH = 1000
"""How many jobs are cancelled, retried or removed in one atomic step."""

HISTORY = DAY + 60 * MINUTE
"""For how long `history` remembers."""

Action = Literal["cancel", "retry", "remove"]
AnyAction = Action | Literal["run_now", "cancel_waiting"]
"""The last leaves a job alone if a worker has it."""

Seen = Mapping[str, tuple[int, bool]]
"""By id: a job's `seq`, and whether it had ended, when the caller read it."""


class Transitions(Protocol):
    """Everything that changes a job."""

    def add(self, jobs: Sequence[NewJob], *, waive_capacity: bool = False) -> list[str]:
        """Store all the jobs or none, and return an id for each that has no parent.

        `admission` decides which of them are new. Raises `QueueFull`.
        """

    def claim(self, request: ClaimRequest) -> Claim:
        """Lease ready jobs, and return them in the order in which they should start.

        Within a queue: higher priority first; then grouped and ungrouped jobs by turns;
        ungrouped ones in the order they were added, grouped ones in the order they got their slot.
        Paused queues and expired jobs give nothing. A job whose group is paused, held or at its
        rate is throttled: it stops being ready until the group opens.

        Beyond `slots`, a queue with a concurrency or rate limit gives nothing, and any other
        stops at the first job that was ever rescued, has `LARGE_ARGS`, has a group limit
        above 1, has used half of its group's rate, or is of a task in `no_prefetch`. The claim
        ends before the job that would take it past `max_bytes`.

        A claim for one pool never reads the jobs of the other, so no backlog there delays it. It
        reads those of `Pool.UNKNOWN`, and moves any job of a skipped task to the other pool,
        looking about `MAX_BATCH` jobs ahead. On a limited queue it reads all pools instead, and a
        skipped task stops it, to keep strict order.

        A `window` hides the other ungrouped jobs of its queue, so that a worker can look past them.
        """

    def settle(
        self, outcomes: Sequence[Outcome], busy: list[Outcome] | None = None
    ) -> list[Outcome]:
        """Apply the outcomes, and return those refused because their token is stale.

        A job that was asked to stop ends `cancelled` unless it has completed or failed.

        Given `busy`, it waits for no job or flow that another transaction has locked. Their
        outcomes are added to that list, for the caller to settle later.
        """

    def heartbeat(
        self,
        jobs: Sequence[ClaimedJob],
        lease: int,
        progress: Mapping[int, str] | None = None,
        notes: Mapping[int, str] | None = None,
        busy: list[ClaimedJob] | None = None,
    ) -> list[LeaseStatus]:
        """Set each lease to end `lease` from now, even if it has lapsed. The texts are by `seq`.

        Given `busy`, it does not wait to store the texts of a job that another transaction has
        locked, and adds that job to the list.
        """

    def record(self, operations: Sequence[tuple[ClaimedJob, Operation]]) -> list[RecordReply]:
        """Record those operations of running jobs that need no wait. A job has one at most.

        A job that was asked to stop records nothing. Each record starts the job's attempts and
        rescues again, and takes its expiry away. One that is stored already stays as it is.
        """

    def send(self, id: str, signal: NewSignal) -> Verdict:
        """Give a signal to a task that has not ended or been cancelled.

        If the job waits for that topic and its deadline has not come, the wait ends. Otherwise the
        signal is kept, unless the mailbox is full, which is a conflict. An id that the job has had
        changes nothing, and is `OK`.
        """

    def abandon(self, token: str) -> None:
        """Hand back whatever runs under this token, since the reply to its claim was lost."""

    def sweep(self, rescue_before: int | None = None) -> SweepResult:
        """Take one bounded step of each kind: start what is due, carry on flows, fail what has
        expired, prune, and take back running jobs whose lease ended before `rescue_before`.
        One of those fails instead if its task is declared not to be rerun.
        """

    def control(
        self,
        action: AnyAction,
        ids: Sequence[str],
        seen: Seen | None = None,
        from_step: str | None = None,
    ) -> list[Verdict]:
        """Cancel, retry or remove each job.

        cancel  Ends an unfinished job, or asks it to stop if it runs. A flow ends with its members.
        retry   Starts a failed or cancelled job again, now, with full attempts and no expiry. It is
                a conflict if its unique key is held, if its flow has completed or is cancelling,
                or if its caller has gone on. `from_step` first drops the operation of that name
                and the later ones, and is a conflict if there is none.
        remove  Cancels, and then deletes: at once, or at the sweep after the last running member
                has stopped. A member of a flow is a conflict.
        run_now Makes a scheduled job due, unless it is its group's limits that hold it back.

        A job in `seen` is not found if its `seq` is another, and is in the wrong state if it had
        ended and no longer has.
        """

    def purge(self, seqs: Sequence[int]) -> None:
        """Delete those of these jobs that were removed and have since stopped."""

    def edit(self, id: str, changes: Mapping[str, str | None]) -> bool:
        """Replace a job's `label`, `description` or `result`. False if there is no such job."""


class Queries(Protocol):
    """Reads, which lock nothing."""

    def now(self) -> int: ...

    def get(self, ids: Sequence[str], *, with_args: bool = True) -> list[StoredJob]:
        """Those of the jobs that exist, in any order. Unless `with_args`, their `args` is empty."""

    def states(self, ids: Sequence[str]) -> dict[str, State]:
        """By id, for those of the jobs that exist."""

    def children(
        self, parent: str, start: int, limit: int, *, with_args: bool = True
    ) -> list[StoredJob]:
        """A flow's members in order, from position `start`."""

    def records(self, seqs: Sequence[int], kinds: Sequence[RecordKind]) -> list[Record]:
        """The jobs' records of these kinds, in any order."""

    def find(self, query: Query, cursor: int | None, limit: int) -> Page:
        """Matches whose `seq` is below `cursor`, falling; or oldest first, above it and rising."""

    def stats(self, queue: str | None = None) -> list[QueueStats]:
        """By name: every queue that has jobs or settings, or just this one, even if it has none."""

    def ready_queues(self) -> list[str]:
        """The queues that have ready jobs. It is cheap, whatever the backlog."""

    def next_due(self, queues: Sequence[str]) -> int | None:
        """How long until the first scheduled job of these queues is due; 0 if it already is."""

    def groups(self, queue: str, after: str | None, limit: int) -> list[GroupStats]:
        """The groups that have jobs in flight or waiting, by name."""

    def group(self, queue: str, name: str) -> GroupStats | None:
        """As `groups`, for one."""

    def queues_with_wide_groups(self, queues: Sequence[str]) -> list[str]:
        """Those of these queues where a job whose group limit is above 1 waits for a slot."""

    def holders(self, queue: str, groups: Sequence[str], most: int) -> list[StoredJob]:
        """Up to `most` of the jobs that have each group's slots, without their `args`."""

    def history(self, since: int) -> list[Endings]:
        """Endings per minute, sorted. Retrying, removing and pruning do not take any back."""


class Transfer(Protocol):
    """What a copy of a whole namespace needs, beyond the queries."""

    def follow_ups(self, seqs: Sequence[int]) -> dict[int, str]:
        """The whole text, for those of the jobs that have any."""

    def entries(self, kind: EntryKind) -> Iterator[list[WholeEntry]]:
        """All of this kind, in pages."""

    def restore(
        self,
        jobs: Sequence[StoredJob],
        records: Sequence[Record],
        entries: Sequence[WholeEntry],
        expected: Expected = (),
    ) -> bool:
        """If all is as expected, store these as they are, and set nothing off.

        The jobs get new seqs, in order, and the records follow them. No id may be stored yet.
        """


class Admin(Protocol):
    """The schema, the server's health, and the connections."""

    def version(self) -> int:
        """The schema's version, or 0 if there is none. Asking creates and migrates nothing."""

    def migrate(self, on_progress: ProgressCallback | None = None) -> int:
        """Bring the schema up to date, and return its version. It waits for another migration."""

    def diagnose(self) -> list[Finding]:
        """What `jobyard doctor` should say of this server and its settings."""

    def close(self) -> None:
        """Drop the connections. A later call opens them again."""


class Notifier:
    """Wake-ups. This default sends none, so that workers poll."""

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        """Call `wake`, from any thread, when a claim may now find something. Returns the function
        that stops that. A wake-up is only a hint: this never raises, and it outlives outages.
        """
        return lambda: None


class ExternalTransactions:
    """Enqueues in a caller's own transaction, for `connection=`. This default refuses them."""

    def __init__(self, location: str) -> None:
        self._location = location

    def add(self, connection: object, jobs: Sequence[NewJob]) -> list[str]:
        """As `Transitions.add`, but it only inserts."""
        raise self._refusal()

    async def aadd(self, connection: object, jobs: Sequence[NewJob]) -> list[str]:
        raise self._refusal()

    def routes(self, connection: object) -> str | None:
        """Read `Declared.ROUTES` by the caller's connection, which may be the last of a pool."""
        raise self._refusal()

    async def aroutes(self, connection: object) -> str | None:
        raise self._refusal()

    def _refusal(self) -> InvalidJob:
        return InvalidJob(f"connection= needs an SQL store, and this one is {self._location}")


class Store(Struct, kw_only=True, eq=False):
    """One namespace of one database."""

    location: str
    """The URL, fit to be shown: it has no password, and any path is absolute."""
    namespace: str
    transitions: Transitions
    queries: Queries
    metadata: Metadata
    task_history: TaskHistory
    admin: Admin
    transfer: Transfer
    notifier: Notifier
    external: ExternalTransactions
    remote: bool = True
    """Whether it is a server, which may yet come up if it cannot be reached."""
    concurrent: bool = False
    """Whether it can work on a claim and on a batch of outcomes at the same time."""
    private: bool = False
    """Whether no other process can see it."""

    def check_writable(self) -> None:
        """Raises `StoreUnavailable`, also if the store only reads, or takes no new jobs."""
        self.metadata.announce("probe", "{}", lifetime=0)
        self.transitions.add([])

    def close(self) -> None:
        self.admin.close()
