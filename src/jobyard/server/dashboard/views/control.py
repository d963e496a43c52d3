"""Retrying, cancelling and removing: jobs that were picked, or all that match some filters."""

from collections import Counter
from collections.abc import Sequence
from urllib.parse import unquote

from jobyard.model.errors import InvalidJob
from jobyard.model.names import is_key
from jobyard.model.states import FINAL, State, Verdict
from jobyard.server.dashboard.finding import Selection, whole_number
from jobyard.server.dashboard.formats import counted
from jobyard.server.dashboard.views.queues import totals
from jobyard.server.dashboard.visit import Reply, Visit

Parents = dict[str, str | None]
"""The ids of jobs, each with that of its flow."""

_APPLIES_TO = {
    "retry": [State.FAILED, State.CANCELLED],
    "cancel": [state for state in State if state not in FINAL],
    "remove": list(State),
}
_DONE = {"retry": "Retried", "cancel": "Cancelled", "remove": "Removed"}
_WHY_NOT = {
    ("retry", Verdict.WRONG_STATE): "not failed or cancelled",
    ("retry", Verdict.CONFLICT): "its unique key is held, or its flow has moved on",
    ("cancel", Verdict.WRONG_STATE): "already ended",
    ("remove", Verdict.CONFLICT): "part of a flow, which is removed whole",
}


def actions_for(states: Sequence[State]) -> list[str]:
    return [name for name, fit in _APPLIES_TO.items() if not states or set(states) & set(fit)]


def act_on_selected(visit: Visit) -> Reply:
    action = _action(visit.form.get("action"))
    # Quoted, since a browser would rewrite the line breaks that an id may hold.
    ids = [unquote(value) for name, value in visit.fields if name == "id"]
    if not ids:
        return visit.redirect(visit.back, "Select some jobs first.")
    if action == "remove" and "confirmed" not in visit.form:
        return visit.render("confirm_removal", ids=ids)
    stored = {record.id: record.parent for record in visit.store.get(list(filter(is_key, ids)))}
    verdicts = _apply(visit, action, dict.fromkeys(ids) | stored)
    is_gone = action == "remove" and visit.back.startswith(visit.url("job") + "?")
    return visit.redirect(visit.url("jobs") if is_gone else visit.back, _report(action, verdicts))


def confirm_matching(visit: Visit) -> Reply:
    action = _action(visit.query.get("action"))
    asked = Selection.of(visit.query, visit.now)
    count, is_exact = 0, True
    if selection := asked.narrowed(_APPLIES_TO[action], visit.now + 1):
        count, is_exact = _count(visit, selection)
    return visit.render(
        "confirm_matching",
        action=action,
        filters=asked.given,
        states=selection.query.states if selection else _APPLIES_TO[action],
        count=count,
        is_exact=is_exact,
    )


def act_on_matching(visit: Visit) -> Reply:
    """One bounded step. If there is more, the page that it gives asks for the next."""
    action, asked_at = _action(visit.query.get("action")), whole_number(visit.form, "asked_at")
    if asked_at is None:
        raise InvalidJob("this needs a confirmation")
    verdicts = Counter({verdict: whole_number(visit.form, verdict) or 0 for verdict in Verdict})
    asked = Selection.of(visit.query, asked_at)
    if selection := asked.narrowed(_APPLIES_TO[action], asked_at + 1):
        scan = selection.scan(visit.store, whole_number(visit.form, "cursor"))
        parents = {record.id: record.parent for record in scan}
        verdicts += _apply(visit, action, _with_matching_flows(visit, selection, parents))
        if scan.cursor is not None:
            step = {"asked_at": asked_at, "cursor": scan.cursor}
            step |= {verdict.value: count for verdict, count in verdicts.items()}
            so_far = _report(action, verdicts)
            values = {"action": action, "filters": asked.given, "step": step, "so_far": so_far}
            return visit.render("continue_matching", **values)
    return visit.redirect(visit.back, _report(action, verdicts))


def _action(given: str | None) -> str:
    if given not in _APPLIES_TO:
        raise InvalidJob(f"the action must be one of {', '.join(_APPLIES_TO)}")
    return given


def _with_matching_flows(visit: Visit, selection: Selection, parents: Parents) -> Parents:
    """A flow is older than its members, so the scan may not have come to it yet."""
    found = parents
    while above := {id for id in found.values() if id and id not in parents}:
        found = {job.id: job.parent for job in visit.store.get([*above]) if selection.matches(job)}
        parents = parents | found
    return parents


def _apply(visit: Visit, action: str, parents: Parents) -> Counter[Verdict]:
    """Members share their flow's fate: cancelled one by one, they would make it fail instead."""
    act = {"retry": visit.app.retry, "cancel": visit.app.cancel, "remove": visit.app.remove}[action]
    verdicts: dict[str, Verdict] = {}
    left = dict(parents)
    while left:
        tops = [id for id, parent in left.items() if parent not in left]
        done = {id: Verdict.OK for id in tops if verdicts.get(left[id] or "")}
        verdicts |= done | act([id for id in tops if id not in done])
        left = {id: parent for id, parent in left.items() if id not in verdicts}
    return Counter(verdicts.values())


def _count(visit: Visit, selection: Selection) -> tuple[int, bool]:
    if selection.given.keys() <= {"state", "queue"}:
        counts = totals(visit.store.stats(selection.query.queue))
        return sum(counts[state] for state in selection.query.states), True
    scan = selection.scan(visit.store, None)
    return sum(1 for _ in scan), scan.cursor is None


def _report(action: str, verdicts: Counter[Verdict]) -> str:
    skipped = (
        f"Skipped {count:,}: {_WHY_NOT.get((action, verdict), 'no longer stored')}."
        for verdict, count in verdicts.items()
        if count and verdict is not Verdict.OK
    )
    return " ".join([f"{_DONE[action]} {counted(verdicts[Verdict.OK])}.", *skipped])
