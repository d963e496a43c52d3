"""How a job is run and retried. Its own options override its task's, and those the defaults."""

import random
from collections.abc import Callable, Mapping
from datetime import datetime

from msgspec import UNSET, Struct, UnsetType, json, structs

from jobyard.model.times import Duration, seconds

LONGEST_BACKOFF = 3600

# These keys of `meta` describe one job alone, so its members and follow-ups do not inherit them.
# Stored jobs and broker messages hold them under these names.
_SEES_PREVIOUS = "use_previous_results"
_REQUESTED_START = "run_at"

Backoff = Duration | Callable[[int], Duration]


class StoredOptions(Struct, frozen=True):
    """The `options` text of a job: the options given for this job, without its task's.

    A backoff function is stored as a list of its delays.
    """

    max_attempts: int | UnsetType = UNSET
    backoff: float | list[float] | UnsetType = UNSET
    timeout: float | UnsetType | None = UNSET
    soft_timeout: float | UnsetType | None = UNSET
    meta: dict[str, str] | UnsetType = UNSET
    unrouted: bool | UnsetType = UNSET
    """It was enqueued by name before its task's queue was known. A worker moves it there."""

    @property
    def sees_previous(self) -> bool | None:
        """Whether the job is given the previous step's result. None, if not said, means yes."""
        return {"true": True, "false": False}.get((self.meta or {}).get(_SEES_PREVIOUS, ""))

    @property
    def requested_start(self) -> str | None:
        """The start time that a request gave, in its own zone. `due_at` moves at each retry."""
        return (self.meta or {}).get(_REQUESTED_START)


def stored_options(text: str | None) -> StoredOptions:
    try:
        return json.decode(text or "{}", type=StoredOptions)
    except ValueError:
        return StoredOptions()  # Damaged options must not stop the worker.


def own_meta(sees_previous: bool | None, requested_start: datetime | None) -> dict[str, str]:
    """The entries of `meta` from which `StoredOptions` reads these two values back."""
    meta = {_REQUESTED_START: requested_start.isoformat()} if requested_start else {}
    if sees_previous is not None:
        meta[_SEES_PREVIOUS] = "true" if sees_previous else "false"
    return meta


def inherited_meta(meta: Mapping[str, str] | UnsetType | None) -> dict[str, str]:
    """The part of its `meta` that a job passes on to its members and follow-ups."""
    own = (_SEES_PREVIOUS, _REQUESTED_START)
    return {key: text for key, text in (meta or {}).items() if key not in own}


class Policy(Struct, frozen=True):
    """The options that decide a job's attempts: how many, how far apart and how long each."""

    max_attempts: int = 3
    backoff: float | list[float] | Callable[[int], Duration] = 5
    timeout: float | None = 3600
    soft_timeout: float | None = None

    def for_job(self, options: str | None) -> "Policy":
        if options is None:
            return self
        own = structs.asdict(stored_options(options))
        return structs.replace(
            self, **{name: own[name] for name in self.__struct_fields__ if own[name] is not UNSET}
        )

    def delay_after(self, attempt: int) -> float:
        """Seconds to wait after this attempt, counted from 1, has failed."""
        backoff = self.backoff
        if isinstance(backoff, list):
            return backoff[min(attempt, len(backoff)) - 1]
        if callable(backoff):
            return seconds("a backoff function's result", backoff(attempt))
        doubled = backoff * 2.0 ** min(attempt - 1, 64)
        return min(LONGEST_BACKOFF, doubled * random.uniform(1, 1.25))


DEFAULT_POLICY = Policy()
