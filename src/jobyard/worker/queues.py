"""Which queues a worker serves, in what order, and whether they are idle."""

from __future__ import annotations

import re
from collections.abc import Iterable

from jobyard.client.listing import pages
from jobyard.client.parts import AppParts
from jobyard.model.names import queue_name, serves
from jobyard.model.outcomes import notes_of
from jobyard.model.records import Query, QueueStats
from jobyard.model.states import State
from jobyard.model.times import MINUTE

_GLOB = re.compile(r"[*?\[\]!]")
_PAGE = 500


class ServedQueues:
    def __init__(self, app: AppParts, patterns: Iterable[str] | None) -> None:
        self._app = app
        self._given = [patterns] if isinstance(patterns, str) else list(patterns or ())
        for pattern in self._given:
            queue_name(_GLOB.sub("x", pattern))
        self.has_globs = any(map(_GLOB.search, self._given))
        self.order: list[str] = []

    @property
    def patterns(self) -> list[str]:
        if self._given:
            return list(dict.fromkeys([*self._given, *self._app.registry.worker_hooks.queues]))
        named = {task.queue for task in list(self._app.tasks.values())}
        return sorted({"default"} | named | self._app.registry.extra_queues)

    def refresh(self) -> bool:
        """Follow new tasks and, for globs, new queues. Returns whether any were found."""
        patterns = self.patterns
        names = {pattern for pattern in patterns if not _GLOB.search(pattern)}
        if self.has_globs:
            globs = [pattern for pattern in patterns if pattern not in names]
            known, ready = set(self.order), self._app.store.queries.ready_queues()
            names.update(queue for queue in ready if queue in known or serves(globs, queue))
        new = sorted(names.difference(self.order))
        self.order = new + [name for name in self.order if name in names]
        return bool(new)

    def served(self, queues: set[str]) -> None:
        """Move queues that have given jobs to the back, so that no queue starves another."""
        if len(self.order) > 1:
            self.order.sort(key=queues.__contains__)

    def stats(self) -> list[QueueStats]:
        patterns = self.patterns
        return [one for one in self._app.store.queries.stats() if serves(patterns, one.name)]

    def are_idle(self, has_deferred: bool) -> bool:
        """Nothing is ready, running, or due within a minute. Paused queues do not count."""
        if self._app.backend.has_jobs_on_the_way():
            return False
        # This looks twice, since a job can move from one count to the other between reads.
        return all(self._look_idle(has_deferred) for _ in range(2))

    def _look_idle(self, has_deferred: bool) -> bool:
        stats = self.stats()
        if any(one.running or (one.ready and not one.paused) for one in stats):
            return False
        waiting = [one.name for one in stats if one.unfinished and not one.paused]
        due_in = self._app.store.queries.next_due(waiting) if waiting else None
        if due_in is None or due_in > MINUTE:
            return True
        return has_deferred and not any(map(self._has_known_job_soon, waiting))

    def _has_known_job_soon(self, queue: str) -> bool:
        """Whether a job of a known task is due soon. Deferred jobs would keep a burst going."""
        store = self._app.store
        soon = store.queries.now() + MINUTE
        return any(
            not notes_of(job.notes).since and (job.due_at or 0) <= soon
            for page in pages(store, Query(states=[State.SCHEDULED], queue=queue), _PAGE)
            for job in page
        )
