"""Which new jobs a store takes. Every way in follows these rules; Lua has them in admission.lua."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct, field, structs

from jobyard.model.fields import JobTemplate, StoredJob
from jobyard.model.ids import ExistingId, UncertainId
from jobyard.model.job_records import summary_of
from jobyard.model.records import NewJob, Tree
from jobyard.model.states import FINAL, Kind
from jobyard.stores.contract import LARGE_ARGS
from jobyard.stores.errors import queue_full
from jobyard.stores.queues import STORED

SHORT_FIELDS = ("task", "queue", "priority", "options", "label", "description", "pool")
"""All that a short insert stores of a template. It serves only jobs that set no other field."""

_other_values = attrgetter(*sorted(set(JobTemplate.__struct_fields__) - set(SHORT_FIELDS)))
_OTHER_DEFAULTS = _other_values(JobTemplate("", ""))


class Conflicts(Struct):
    """What a store holds that may keep some new jobs out."""

    stored: set[str] = field(default_factory=set)
    """Those of their ids that are taken."""
    removed: set[str] = field(default_factory=set)
    """Those among them whose job was removed, and has yet to stop. A store frees these first."""
    holders: dict[str, list[str]] = field(default_factory=dict)
    """By unique key: the ids of the unfinished jobs that have it, one of which is a successor."""
    stopping: set[str] = field(default_factory=set)
    """Those of the keys whose job is being cancelled or removed."""
    rows: dict[str, list[StoredJob]] = field(default_factory=dict)
    """By unique key: the same jobs, for the keys of `ids_to_load`, which a store loads next."""
    fixed: set[str] = field(default_factory=set)
    """The ids of those among them that this transaction cannot change."""
    capacities: dict[str, int] = field(default_factory=dict)
    """By queue."""

    def add_rows(self, ids: dict[str, str], rows: Iterable[StoredJob]) -> None:
        """Any of the jobs may have ended since its id was read."""
        self.rows |= {key: [] for key in ids.values()}
        for row in rows:
            if row.state not in FINAL and row.unique == ids[row.id]:
                self.rows[ids[row.id]].append(row)


class Admitted(NamedTuple):
    ids: list[str]
    """The id that each tree is known by."""
    fresh: list[Tree]
    successors: set[str]
    """The ids of the fresh jobs that wait for the ending of another with their key."""
    replacements: dict[str, tuple[StoredJob, NewJob]]
    """By id: a job that has not started, and the debounced one that it is to become."""


class Wanted(NamedTuple):
    """What some new jobs ask for, and so what a store must look up."""

    ids: list[str]
    keys: list[str]
    queues: list[str]


def wanted_by(trees: Sequence[Tree]) -> Wanted:
    return Wanted(
        [tree[0].id for tree in trees],
        [key for tree in trees if (key := tree[0].template.unique) is not None],
        list({job.template.queue for tree in trees for job in tree}),
    )


def ids_to_load(trees: Sequence[Tree], conflicts: Conflicts) -> dict[str, str]:
    """The jobs that `admit` must know more of than their ids, each with its key."""
    debounced = {tree[0].template.unique for tree in trees if tree[0].template.debounce is not None}
    followed = {key for key, ids in conflicts.holders.items() if len(ids) > 1}
    keys = conflicts.holders.keys() & (debounced | conflicts.stopping | followed)
    return {id: key for key in keys if key for id in conflicts.holders[key]}


class _Latest(NamedTuple):
    """The job that a new one with the same key meets: the successor, or else the holder."""

    id: str
    is_successor: bool = False
    is_stopping: bool = False
    pending: StoredJob | Tree | None = None
    """The job, if it is a task that has not started."""


def _latest_of(key: str, conflicts: Conflicts) -> _Latest | None:
    if key not in conflicts.rows:
        return _Latest(conflicts.holders[key][0]) if key in conflicts.holders else None
    if (row := max(conflicts.rows[key], key=attrgetter("awaits_turn"), default=None)) is None:
        return None
    pending = row if is_pending(row) and row.id not in conflicts.fixed else None
    return _Latest(row.id, row.awaits_turn, row.stop_request is not None, pending)


def is_pending(row: StoredJob) -> bool:
    return not (row.is_flow or row.token or row.attempts or summary_of(row.records).count)


def admit(trees: Sequence[Tree], conflicts: Conflicts) -> Admitted:
    """What becomes of each tree. One that adds no job is known by an `ExistingId`.

    A tree whose id is stored adds nothing. Nor does one whose unique key an unfinished job has,
    except that:

    - a debounced job takes the place of one that has not started, or else becomes its successor;
    - any job becomes the successor of one that is being stopped.
    """
    admitted, stored = Admitted([], [], set(), {}), set(conflicts.stored)
    latest: dict[str, _Latest | None] = {}
    for tree in trees:
        job, key = tree[0], tree[0].template.unique
        if job.id in stored:
            admitted.ids.append(ExistingId(job.id))
            continue
        met = None if key is None else latest.get(key) or _latest_of(key, conflicts)
        is_debounced = job.template.debounce is not None
        if met and is_debounced and isinstance(met.pending, list):
            template = structs.replace(job.template, schedule=met.pending[0].template.schedule)
            met.pending[0] = structs.replace(job, id=met.id, template=template)
        elif met and is_debounced and met.pending and not isinstance(met.pending, list):
            admitted.replacements[met.id] = (met.pending, job)
        elif not met or ((is_debounced or met.is_stopping) and not met.is_successor):
            stored.add(job.id)
            admitted.ids.append(job.id)
            admitted.fresh.append(own := list(tree))
            if key is not None:
                is_task = job.template.kind is Kind.TASK
                latest[key] = _Latest(job.id, bool(met), pending=own if is_task else None)
                admitted.successors.update([job.id] if met else ())
            continue
        admitted.ids.append(ExistingId(met.id))
    return admitted


def check_capacities(
    fresh: Iterable[Tree], capacities: Mapping[str, int], counts: Mapping[tuple[str, str], int]
) -> None:
    """Raises `QueueFull`. `counts` is by (queue, state), and need only have the stored counts."""
    arrivals = Counter(job.template.queue for tree in fresh for job in tree)
    for queue, capacity in capacities.items():
        finished = sum(counts.get((queue, state), 0) for state in FINAL)
        unfinished = counts.get((queue, STORED), 0) - finished
        if arrivals[queue] and unfinished + arrivals[queue] > capacity:
            raise queue_full(queue, capacity)


def templates_of(jobs: Sequence[NewJob]) -> set[JobTemplate]:
    # Most jobs share the object of the one before, which is quicker to tell than to hash.
    templates, last = set(), None
    for job in jobs:
        if job.template is not last:
            templates.add(last := job.template)
    return templates


def ready_args(jobs: Sequence[NewJob], templates: Iterable[JobTemplate]) -> dict[str, str] | None:
    """The jobs' arguments by id, if a store may try a short insert, which looks nothing up.

    A short insert adds nothing if an id is taken or a queue has a capacity. The store then takes
    the general path.
    """
    for template in templates:
        if _other_values(template) != _OTHER_DEFAULTS:
            return None
    args_by_id = {job.id: job.args for job in jobs if len(job.args) <= LARGE_ARGS}
    return args_by_id if len(args_by_id) == len(jobs) else None


def after_lost_reply(jobs: Sequence[NewJob], ids: list[str]) -> list[str]:
    """The answer of an `add` that was sent twice, and may have found its own jobs stored."""
    own = {job.id for job in jobs}
    return [UncertainId(id) if isinstance(id, ExistingId) and id in own else id for id in ids]
