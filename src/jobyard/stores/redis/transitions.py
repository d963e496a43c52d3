"""The `Transitions` contract, as calls of scripts.

Lua reads MessagePack's nil as a missing value, and a job's seq travels as text, as Redis holds it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Raw, Struct, convert, structs

from jobyard.model import failures
from jobyard.model.fields import JobTemplate
from jobyard.model.ids import ExistingId
from jobyard.model.job_records import NewSignal, Operation
from jobyard.model.records import (
    Claim,
    ClaimedJob,
    ClaimRequest,
    LeaseStatus,
    NewJob,
    Outcome,
    RecordReply,
    SweepResult,
)
from jobyard.model.states import Verdict
from jobyard.stores import admission
from jobyard.stores.contract import ARGS_BLOCK, CONTROL_BATCH, AnyAction, Seen, Transitions
from jobyard.stores.errors import queue_full
from jobyard.stores.redis.client import ScriptClient
from jobyard.stores.redis.rows import INSTANT_DIGITS, ready_batch
from jobyard.stores.redis.scripts import Script

_SHORT_RESULT = 32


class _SharedFields(Struct, gc=False):
    """What the jobs of one batch have in common, and the group of each."""

    task: str
    queue: str
    attempts: int
    priority: int
    has_dependents: int
    args_size: int
    group_limit: int
    no_prefetch: bool = False
    due_at: int = 0
    options: str | None = None
    groups: list[str] | None = None
    notes: str | None = None
    records: str | None = None


class _ClaimReply(Struct, array_like=True):
    seqs: list[str]
    identities: list[str]
    args: list[str | None]
    shared_numbers: list[int]
    shared_fields: list[_SharedFields]
    ungrouped_first: list[tuple[str, bool]]
    now: int
    retry_in: int | None
    sweep_in: int | None
    more: bool
    has_emptied_window: bool
    need_slots: list[str]


_ADD_READY = Script("add_ready", tuple[bool], when_full=False)
_ADD_READY_ONE = Script("add_ready_one", tuple[bool], when_full=False, any_version=True)
_ADD = Script("add", tuple[tuple[str, int] | None, list[str], list[bool]], when_full=False)
_CLAIM = Script("claim", _ClaimReply, repeatable=False)
_SETTLE = Script("settle", tuple[list[tuple[int, str]], list[int]], repeatable=False)
_HEARTBEAT = Script("heartbeat", tuple[list[LeaseStatus]])
_RECORD = Script("record", tuple[list[RecordReply]])
_SEND = Script("send", tuple[Verdict], when_full=False)
_ABANDON = Script("abandon", tuple[str | None, str])
_SWEEP = Script("sweep", tuple[int, bool, list[str], bool, int | None])
_CONTROL = Script("control", tuple[list[Verdict], bool, list[str]], repeatable=False)
_PURGE = Script("purge", tuple[list[str]])
_EDIT = Script("edit", tuple[bool])


class RedisTransitions(Transitions):
    def __init__(self, client: ScriptClient) -> None:
        self._client = client
        self._run = client.run
        self._ungrouped_first: dict[str, bool] = {}
        """By queue: whether the next start goes to a job with no group."""

    def add(self, jobs: Sequence[NewJob], *, waive_capacity: bool = False) -> list[str]:
        add, lost_replies = self._client.run_add, self._client.lost_replies
        templates = admission.templates_of(jobs)
        if args_by_id := admission.ready_args(jobs, templates):
            ids, args = list(args_by_id), list(args_by_id.values())
            batches, numbers = _batches_of(jobs, templates, args)
            if len(jobs) == 1:
                (is_added,) = add(_ADD_READY_ONE, ids[0], args[0], batches[0])
            else:
                (is_added,) = add(_ADD_READY, ids, args, batches, numbers)
            if is_added:
                return ids
        full, ids, are_new = add(_ADD, jobs, waive_capacity)
        if full:
            raise queue_full(*full)
        ids = [id if new else ExistingId(id) for id, new in zip(ids, are_new, strict=True)]
        is_certain = lost_replies == self._client.lost_replies
        return ids if is_certain else admission.after_lost_reply(jobs, ids)

    def claim(self, request: ClaimRequest) -> Claim:
        arguments = (self._ungrouped_first, *structs.astuple(request))
        reply, read = self._client.run_claim(_CLAIM, arguments, _seqs_without_args)
        all_args = reply.args or [None if args is None else args.decode() for args in read]
        self._ungrouped_first.update(reply.ungrouped_first)
        all_shared, token = (
            map(reply.shared_fields.__getitem__, reply.shared_numbers),
            request.token,
        )
        for shared in reply.shared_fields:
            if shared.groups:
                shared.groups.reverse()
        instants = [identity[:INSTANT_DIGITS] for identity in reply.identities]
        # This is three times as fast as `int`.
        seqs, created = convert([reply.seqs, instants], list[list[int]], strict=False)
        jobs = [
            ClaimedJob(
                seq,
                identity[INSTANT_DIGITS:],
                shared.task,
                args or "",
                shared.options,
                shared.attempts,
                shared.priority,
                shared.groups.pop() if shared.groups else None,
                shared.notes,
                shared.records,
                shared.has_dependents,
                shared.no_prefetch,
                shared.args_size,
                shared.due_at or created_at,
                shared.group_limit,
                shared.queue,
                token,
            )
            for seq, identity, created_at, args, shared in zip(
                seqs, reply.identities, created, all_args, all_shared, strict=True
            )
        ]
        if None in all_args:  # A job was removed while this process stood still.
            jobs = [job for job, args in zip(jobs, all_args, strict=True) if args is not None]
        claim = Claim(jobs, reply.now, reply.retry_in, reply.sweep_in, reply.more)
        claim.has_emptied_window, claim.need_slots = reply.has_emptied_window, reply.need_slots
        return claim

    def settle(
        self, outcomes: Sequence[Outcome], busy: list[Outcome] | None = None
    ) -> list[Outcome]:
        """Scripts run one at a time, so no job or flow is ever busy."""
        results: defaultdict[str, dict[str, str]] = defaultdict(dict)
        others = []
        for outcome in outcomes:
            job = outcome.job
            if outcome.result is not None and not (job.has_dependents or outcome.log):
                results[job.token].setdefault(str(job.seq), outcome.result)
            else:
                others.append(outcome)
        completions = {token: _result_columns(by_seq) for token, by_seq in results.items()}
        stale, refused = self._run(_SETTLE, completions, list(map(_without_job, others)))
        if not stale and not refused:
            return []
        claims, objects = set(stale), {id(others[index]) for index in refused}
        return [
            one for one in outcomes if (one.job.seq, one.job.token) in claims or id(one) in objects
        ]

    def heartbeat(
        self,
        jobs: Sequence[ClaimedJob],
        lease: int,
        progress: Mapping[int, str] | None = None,
        notes: Mapping[int, str] | None = None,
        busy: list[ClaimedJob] | None = None,
    ) -> list[LeaseStatus]:
        if not jobs:
            return []
        seqs, tokens = [str(job.seq) for job in jobs], [job.token for job in jobs]
        texts = ({str(seq): text for seq, text in (one or {}).items()} for one in (progress, notes))
        return self._run(_HEARTBEAT, seqs, tokens, lease, *texts)[0]

    def record(self, operations: Sequence[tuple[ClaimedJob, Operation]]) -> list[RecordReply]:
        columns = ((str(job.seq), job.token, operation) for job, operation in operations)
        return self._run(_RECORD, *zip(*columns, strict=True))[0] if operations else []

    def send(self, id: str, signal: NewSignal) -> Verdict:
        return self._run(_SEND, id, signal)[0]

    def abandon(self, token: str) -> None:
        queue, cursor = self._run(_ABANDON, token, None, "0")
        while queue:
            queue, cursor = self._run(_ABANDON, token, queue, cursor)

    def sweep(self, rescue_before: int | None = None, *, prunes: bool = True) -> SweepResult:
        return SweepResult(*self._run(_SWEEP, rescue_before, failures.RESCUE_SPREAD, prunes))

    def control(
        self,
        action: AnyAction,
        ids: Sequence[str],
        seen: Seen | None = None,
        from_step: str | None = None,
    ) -> list[Verdict]:
        all_verdicts, seen = [], seen or {}
        for start in range(0, len(ids), CONTROL_BATCH):
            batch = ids[start : start + CONTROL_BATCH]
            read = {id: (str(seen[id][0]), seen[id][1]) for id in batch if id in seen}
            verdicts, more, removed = self._run(_CONTROL, action, batch, read, from_step)
            all_verdicts += verdicts
            while more:  # There may be no worker to finish a large flow.
                more = self.sweep(prunes=False).more
            self.purge(list(map(int, removed)))
        return all_verdicts

    def purge(self, seqs: Sequence[int]) -> None:
        left = list(map(str, seqs))
        while left:
            (left,) = self._run(_PURGE, left)

    def edit(self, id: str, changes: Mapping[str, str | None]) -> bool:
        return self._run(_EDIT, id, list(changes.items()))[0]


def _seqs_without_args(reply: _ClaimReply) -> list[str]:
    return [] if reply.args else reply.seqs


def _batches_of(
    jobs: Sequence[NewJob], templates: set[JobTemplate], args: list[str]
) -> tuple[list[Raw], list[int]]:
    """Jobs share a batch if they have one template and one `args_size`."""
    if len(templates) == 1 and max(map(len, args)) < ARGS_BLOCK:
        return [ready_batch(jobs[0].template, 0)], []
    keys = [(job.template, len(job.args) // ARGS_BLOCK * ARGS_BLOCK) for job in jobs]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys), 1)}
    return [ready_batch(*key) for key in numbers], [numbers[key] for key in keys]


def _result_columns(by_seq: dict[str, str]) -> tuple[list[str], list[str] | str]:
    """Most tasks return None. A short result that all share is sent once, and kept in their row."""
    results = [*by_seq.values()]
    shared = len(results[0]) <= _SHORT_RESULT and results.count(results[0]) == len(results)
    return [*by_seq], results[0] if shared else results


def _without_job(outcome: Outcome) -> dict[str, object]:
    """The outcome, with only the seq and the token of its job."""
    job = outcome.job
    return structs.asdict(outcome) | {"job": None, "seq": str(job.seq), "token": job.token}
