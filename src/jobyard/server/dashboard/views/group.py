"""A queue's groups, and one of them, which need not have jobs: its pause, hold and limits."""

from typing import Any

from jobyard.client.groups import resume
from jobyard.client.queue import Group
from jobyard.client.reasons import Reason, reasons_given
from jobyard.model.names import key
from jobyard.model.records import GroupStats, QueueStats
from jobyard.server.dashboard.context import Reply, RequestContext
from jobyard.server.dashboard.formats import group_rate
from jobyard.server.dashboard.rows import JobRow, row_of
from jobyard.server.dashboard.views.queues import known_queue
from jobyard.server.operations import groups, queues
from jobyard.server.operations.paging import NamePaging

_GROUPS_SHOWN = 50
_HOLDERS_SHOWN = 3
_MOST_QUEUES = 30


def listing(context: RequestContext) -> Reply:
    service, chosen = context.service, context.query.get("queue")
    busy = [stats.name for stats in queues.all_stats(service) if stats.unfinished]
    if chosen is None:
        first, names = NamePaging(limit=1), busy[:_MOST_QUEUES]
        chosen = next((q for q in names if groups.list_groups(service, q, first).groups), "default")
    elif chosen not in busy:
        known_queue(context, chosen)
    after, text = (key(name, context.query.get(name, ""), shortest=0) for name in ("after", "text"))
    paging = NamePaging(after, _GROUPS_SHOWN)
    if text:
        found = groups.search_groups(service, chosen, text, paging)
    else:
        found = groups.list_groups(service, chosen, paging)
    return context.render(
        "groups",
        queues=sorted({*busy, chosen}),
        queue=chosen,
        text=text,
        groups=found.groups,
        next=found.next,
        holders=_holders(context, queues.stats_of(service, chosen), found.groups),
    )


def page(context: RequestContext) -> Reply:
    group = _group_of(context)
    stats = group.stats()
    queue = queues.stats_of(context.service, known_queue(context, group.queue))
    holders = _holders(context, queue, [stats])
    return context.render("group", group=stats, queue=queue, limits=_limits(stats), holders=holders)


def _holders(
    context: RequestContext, queue: QueueStats, shown: list[GroupStats]
) -> dict[str, list[tuple[JobRow, list[Reason]]]]:
    """By group: some jobs that have its slots, and why each is not running."""
    names, workers = [group.name for group in shown], context.app.workers()
    found = groups.slot_holders(context.service, queue.name, names, _HOLDERS_SHOWN)
    return {
        one.name: [
            (row_of(job), reasons_given(job, queue, workers, one))
            for job in found
            if job.group == one.name
        ]
        for one in shown
    }


def pause(context: RequestContext) -> Reply:
    group = _group_of(context)
    name = group.name
    if context.form.get("action") != "resume":
        report = f"Paused {name}. Its running jobs will finish."
        if group.stats().paused:
            report = f"Nothing changed: {name} was already paused."
        group.pause()
    elif stops := resume(group):
        context.service.dispatcher.wake()
        report = f"Resumed {name}{', and ended its hold' if 'held' in stops else ''}."
    else:
        report = f"Nothing changed: {name} was neither paused nor held."
    return context.redirect(context.back, report)


def set_limits(context: RequestContext) -> Reply:
    """Save the rate with its period, or a later change to the queue's period would change it."""
    group = _group_of(context)
    stored = _limits(group.stats())
    shown = {name: context.number(f"shown_{name}") for name in stored}
    if stored != shown:
        done = "Nothing was changed, since the rate changed after you opened the page."
    elif context.form.get("action") == "reset":
        group.reset_limits()
        done = "It follows the queue's group rate."
    else:
        group.set_limits(rate=context.number("rate"), per=context.period("per"))
        done = "Saved as its own rate."
    return context.redirect(context.back, f"{done} {group.name} has {_rate_of(group.stats())}.")


def _group_of(context: RequestContext) -> Group:
    return context.app.queue(context.query.get("queue", "")).group(context.query.get("name", ""))


def _limits(stats: GroupStats) -> dict[str, Any]:
    return {"rate": stats.rate, "per": stats.per}


def _rate_of(stats: GroupStats) -> str:
    return f"rate {group_rate(stats)}" if stats.rate else "no limit"
