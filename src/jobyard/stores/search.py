"""Finding text in jobs. No index helps, so each page looks at a bounded number of them."""

import json
import math
from collections.abc import Callable, Sequence

from msgspec import structs

from jobyard.model.records import Page, Query
from jobyard.stores.contract import PAGE_BYTES, Queries

Brief = tuple[int, str, int, str | None, str, int]
"""A job's seq, id, created_at, label, `args` unless they are large, and `args_size`."""

BRIEFS_AT_ONCE = 20_000
_JOBS_AT_ONCE = 1000


def matcher(text: str) -> Callable[[str | None, str], bool]:
    """It takes a label and arguments. In those, quotes and the like are escaped, as JSON has it."""
    plain = text.casefold()
    escaped = json.dumps(plain, ensure_ascii=False)[1:-1]

    def matches(label: str | None, args: str) -> bool:
        folded = args.casefold()
        if plain in folded or escaped in folded or (label and plain in label.casefold()):
            return True
        # Some producers escape all that is not ASCII.
        return "\\u" in args and not plain.isascii() and escaped in _unescaped(args).casefold()

    return matches


def _unescaped(args: str) -> str:
    try:
        return json.dumps(json.loads(args), ensure_ascii=False)
    except (ValueError, RecursionError):
        return args


def in_jobs(queries: Queries, query: Query, cursor: int | None, limit: int) -> Page:
    """Look at one page of the jobs that match the other filters."""
    page = queries.find(structs.replace(query, text=None), cursor, _JOBS_AT_ONCE)
    matches = matcher(query.text or "")
    found = [job for job in page.jobs if matches(job.label, job.args)]
    if len(found) > limit:
        return Page(found[:limit], found[limit - 1].seq, found[limit - 1].created_at)
    return Page(found, page.cursor, page.jobs[-1].created_at if page.jobs else None)


def has_no_index(query: Query) -> bool:
    """Whether it has only text and times, so that every job must be looked at."""
    names = (query.queue, query.task, query.group, query.label, query.parent, query.schedule)
    return not query.states and all(name is None for name in names)


def in_briefs(queries: Queries, query: Query, briefs: Sequence[Brief], limit: int) -> Page:
    """For a query that `has_no_index`. Only matches and large jobs are read whole."""
    matches, ids, size = matcher(query.text or ""), list[str](), 0
    since, until = query.since or 0, math.inf if query.until is None else query.until
    seq = reached = None
    for seq, id, reached, label, args, args_size in briefs:  # noqa: B007 The last ones are used.
        if (args_size or matches(label, args)) and since <= reached < until:
            ids.append(id)
            if len(ids) == limit or (size := size + args_size) >= PAGE_BYTES:
                break
    else:
        seq = seq if len(briefs) == BRIEFS_AT_ONCE else None
    jobs = {
        job.id: job for job in (queries.get(ids) if ids else ()) if matches(job.label, job.args)
    }
    return Page([jobs[id] for id in ids if id in jobs], seq, reached)
