"""The filters of `jobyard jobs`, and acting on all the jobs that match them."""

import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Annotated

from cyclopts import Parameter

from jobyard.app import App
from jobyard.cli.output import print_json, print_note
from jobyard.cli.target import FLAG_ONLY
from jobyard.client.listing import states_of
from jobyard.client.steps import retryable_from
from jobyard.model.errors import InvalidJob
from jobyard.model.records import Query
from jobyard.model.states import State
from jobyard.server.operations import Service
from jobyard.server.operations.bulk import DONE, Choice, Effect
from jobyard.server.operations.confirmation import Confirmation
from jobyard.server.operations.listing import name_filters
from jobyard.stores.contract import Action

_Name = Annotated[str | None, FLAG_ONLY]

Yes = Annotated[bool, Parameter(alias="-y", help="With filters: do not ask first."), FLAG_ONLY]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class JobFilters:
    state: Annotated[list[State] | None, FLAG_ONLY] = None
    queue: Annotated[_Name, Parameter(alias="-q")] = None
    task: _Name = None
    group: _Name = None
    label: _Name = None
    parent: _Name = None
    schedule: _Name = None
    text: _Name = None
    """A part of the label or the arguments, in any case."""

    @property
    def names(self) -> dict[str, str]:
        given = {name: one for name, one in asdict(self).items() if isinstance(one, str)}
        # An unset variable in a script must not turn a filter into all jobs.
        if empty := [name for name in given if not given[name]]:
            raise InvalidJob(f"--{empty[0]} is empty")
        return given

    @property
    def query(self) -> Query:
        return Query(states=states_of(self.state), **name_filters(self.names))


NO_FILTERS = JobFilters()


def act_on_matches(
    app: App, action: Action, filters: JobFilters, *, yes: bool, as_json: bool
) -> int:
    """Count the matching jobs, ask, and act on those that are still as they were counted."""
    service = Service(app)
    given = filters.names | {"state": ",".join(filters.state or ())}
    parts = list(_counted(service, Choice(action, app.store.queries.now(), given)))
    counted, done = Effect(), Effect()
    for part in parts:
        counted.add(part.counted)
    if counted.jobs and not (yes or _is_confirmed(f"{action.capitalize()} {_described(counted)}?")):
        print_note("nothing was changed")
        return 1
    for part in parts:
        while part.parts:
            part.carry_out(service)
        done.add(part.done)
    left = sum(part.changed + sum(part.skipped.values()) for part in parts)
    return _report(action, done, left, f"No job that matches can be {DONE[action]}.", as_json)


def retry_matches_from(
    app: App, step: str, filters: JobFilters, *, yes: bool, as_json: bool
) -> int:
    """As `act_on_matches`, for the jobs that have recorded this step."""
    seen = retryable_from(app.store, filters.query, step)
    if seen and not (yes or _is_confirmed(f"Retry {_described(Effect(jobs=len(seen)))}?")):
        print_note("nothing was changed")
        return 1
    done = sum(map(bool, app.store.transitions.control("retry", list(seen), seen, step)))
    nothing = "No job that matches can be retried from that step."
    return _report("retry", Effect(jobs=done), len(seen) - done, nothing, as_json)


def _report(action: Action, done: Effect, left: int, nothing: str, as_json: bool) -> int:
    if as_json:
        print_json({"jobs": done.jobs, "members": done.members, "left": left})
    elif done.jobs or left:
        others = f" {left:,} were left, since they have changed or their flow or key forbids it."
        print(f"{DONE[action].capitalize()} {_described(done)}.{others if left else ''}")
    else:
        print(nothing)
    return int(bool(left))


def _counted(service: Service, choice: Choice) -> Iterator[Confirmation]:
    """Count into several confirmations, since each holds a bounded number of jobs."""
    cursor: int | None = 0
    while cursor is not None:
        part = Confirmation(choice, cursor=cursor)
        while part.can_count_more:
            part.count(service, lambda _: "")
        cursor = part.cursor
        yield part


def _described(effect: Effect) -> str:
    at_least = "" if effect.is_exact else "at least "
    facts = {"members of flows": effect.members, "running": effect.running}
    facts["with follow-ups that will start"] = effect.follow_ups
    more = ", ".join(f"{at_least}{count:,} {what}" for what, count in facts.items() if count)
    return f"{effect.jobs:,} job{'s' * (effect.jobs != 1)}" + (more and f" ({more})")


def _is_confirmed(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        print(file=sys.stderr)
        raise InvalidJob("there is nobody to ask; give --yes")
    return answer.strip().lower() in ("y", "yes")
