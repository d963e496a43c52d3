"""Retrying, cancelling and removing: asking first, and then saying what was done."""

from urllib.parse import unquote

from jobyard.model.states import Verdict
from jobyard.server.dashboard.context import Reply, RequestContext
from jobyard.server.dashboard.formats import counted, json_preview
from jobyard.server.dashboard.steps import failed_in_step
from jobyard.server.operations import jobs
from jobyard.server.operations.bulk import DONE, Choice, Effect, action_named
from jobyard.server.operations.confirmation import Confirmation
from jobyard.server.operations.selection import Selection

WHY_NOT = {
    ("retry", Verdict.WRONG_STATE): "not failed or cancelled",
    ("retry", Verdict.CONFLICT): "its unique key is held, or its flow or caller has moved on",
    ("cancel", Verdict.WRONG_STATE): "already ended",
    ("remove", Verdict.CONFLICT): "part of a flow, which is removed whole",
}


def confirm_selected(context: RequestContext) -> Reply:
    """Ask about the jobs that were ticked in a list, or linked to. See the `pick` macro."""
    fields = context.fields or [*context.query.items()]
    action = action_named(dict(fields).get("action"))
    picks = [value.partition(":") for name, value in fields if name == "job"]
    created = {unquote(id): at for at, _, id in picks}
    if not created:
        return context.redirect(context.back, "Select some jobs first.")
    confirmation = Confirmation.of_picked(context.service, action, created, context.now)
    return _ask(context, confirmation, context.back)


def confirm_matching(context: RequestContext) -> Reply:
    action = action_named(context.query.get("action"))
    filters = Selection.of(context.query, 0).given
    back = context.back if "back" in context.query else context.url("jobs", **filters)
    return _ask(context, Confirmation(Choice(action, context.now, filters)), back)


def count_more(context: RequestContext) -> Reply:
    return _ask(context, _received(context), context.back)


def carry_out(context: RequestContext) -> Reply:
    """Take one bounded step. If more remain, the page that this returns requests the next."""
    confirmation = _received(context)
    confirmation.carry_out(context.service)
    report = _report(confirmation)
    if confirmation.parts:
        return context.render("working", confirmation=confirmation, so_far=report)
    has_removed = confirmation.choice.action == "remove" and confirmation.done.jobs
    is_gone = has_removed and context.back.startswith(context.url("job") + "?")
    return context.redirect(context.url("jobs") if is_gone else context.back, report)


def _received(context: RequestContext) -> Confirmation:
    return Confirmation.decode(context.form.get("confirmation", ""))


def _ask(context: RequestContext, confirmation: Confirmation, back: str) -> Reply:
    confirmation.count(context.service, json_preview)
    words = {"jobs": _jobs(confirmation.counted), "skipped": _skipped(confirmation)}
    replays = _replays_a_failure(context, confirmation)
    return context.render("confirm", confirmation=confirmation, back=back, replays=replays, **words)


def _replays_a_failure(context: RequestContext, confirmation: Confirmation) -> bool:
    """Whether a listed job failed in a step. This is checked only once counting has ended."""
    if confirmation.choice.action != "retry" or confirmation.can_count_more:
        return False
    listed = jobs.read_jobs(context.service, [job.id for job in confirmation.listed])
    return any(map(failed_in_step, listed))


def _jobs(effect: Effect) -> str:
    if effect.is_exact and not effect.members:
        return counted(effect.jobs)
    members = counted(effect.members, "flow member")
    return f"{counted(effect.jobs)} and {'' if effect.is_exact else 'at least '}{members}"


def _skipped(confirmation: Confirmation) -> list[str]:
    action = confirmation.choice.action
    return [
        f"{count:,}: {WHY_NOT.get((action, verdict), 'no longer stored')}."
        for verdict, count in confirmation.skipped.items()
    ]


def _report(confirmation: Confirmation) -> str:
    done = confirmation.done
    sentences = [f"{DONE[confirmation.choice.action].capitalize()} {_jobs(done)}."]
    if done.running:
        sentences.append(f"{counted(done.running, 'running job')} may take a moment to stop.")
    if confirmation.changed:
        sentences.append(f"Skipped {confirmation.changed:,}: changed or gone since you were asked.")
    sentences += [f"Skipped {reason}" for reason in _skipped(confirmation)]
    if confirmation.cursor is not None:
        sentences.append("More jobs may match.")
    return " ".join(sentences)
