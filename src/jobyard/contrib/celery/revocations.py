"""What is revoked, where cancelling a job cannot say it.

A task that is revoked before it is published gets a cancelled job under its id. One value of
the store lists the revoked stamps, and the tasks that were running or had replaced themselves.
"""

import time
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from celery.utils.functional import maybe_list
from kombu.utils import json

from jobyard.app import App
from jobyard.contrib.celery import internals
from jobyard.model.records import ClaimedJob
from jobyard.model.states import State
from jobyard.model.times import micros

_KEY = "celery-revoked"
_MAX_ENTRIES = 2000
_BY_ID = ""
"""In place of a stamp's name."""
# Seconds.
SHORT_LIFETIME = 3 * 3600
"""As in Celery."""
LONG_LIFETIME = 30 * 86_400
"""For what a retry must find, however long it has waited to start."""
_FRESH_FOR = 0.1
"""A job that was claimed ahead is handed back only after a longer wait."""


def add_ids(app: App, ids: list[str], seconds: float) -> None:
    if ids:
        add_stamps(app, {_BY_ID: ids}, seconds)


def add_stamps(app: App, stamps: Mapping[str, Any], seconds: float = SHORT_LIFETIME) -> None:
    now = time.time()
    new = [[now + seconds, name, one] for name in stamps for one in maybe_list(stamps[name]) or ()]

    def edit(text: str | None) -> str:
        kept = (one for one in json.loads(text or "[]") + new if one[0] > now)
        return str(json.dumps(sorted(kept, key=itemgetter(0))[-_MAX_ENTRIES:]))

    app.store.metadata.edit_value(_KEY, edit, micros(LONG_LIFETIME))


class Revocations:
    """A runner's copy of that list. A plain job's first run does not need to read it."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._ids: set[str] = set()
        self._stamps: dict[str, list[Any]] = {}
        self._read_at = -_FRESH_FOR

    def is_revoked(self, request: Any, job: ClaimedJob) -> bool:
        """Whether the task is revoked or has expired. If so, Celery has been told."""
        is_stale = request.task.acks_late and time.monotonic() > self._read_at + _FRESH_FOR
        shares_id = request.id != job.id
        if is_stale or shares_id or job.attempts or request.stamped_headers:
            self._read()
        ids = self._ids
        if shares_id and State.CANCELLED in self._app.store.queries.states([request.id]).values():
            ids = {request.id}
        return internals.is_revoked(request, ids, self._stamps if request.stamped_headers else {})

    def _read(self) -> None:
        self._read_at = time.monotonic()
        stamps: dict[str, list[Any]] = {}
        text = self._app.store.metadata.values([_KEY]).get(_KEY, "[]")
        for until, name, value in json.loads(text):
            if until > time.time():
                stamps.setdefault(name, []).append(value)
        self._ids, self._stamps = set(stamps.pop(_BY_ID, ())), stamps
