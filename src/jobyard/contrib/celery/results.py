"""The result backend of a project that names none.

A plain result is the job's own, and so costs no write of its own. Anything else, such as a failure,
progress or a group, is a value in the store. Chords wait through `celery.chord_unlock`.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from celery import states
from celery.backends.base import KeyValueStoreBackend
from celery.exceptions import TaskRevokedError, TimeoutError
from msgspec import Raw, json

from jobyard.client.context import running
from jobyard.contrib.celery.transactions import after_commit
from jobyard.model.fields import StoredJob
from jobyard.model.names import is_key
from jobyard.model.states import State
from jobyard.model.times import micros, optional_datetime
from jobyard.model.values.text import MAX_PAYLOAD

T = TypeVar("T")

NOT_HERE = '{"celery_result":"not kept in the job"}'

_PAGE = 1000
# Seconds.
_FIRST_POLL, _GROUP_POLL = 0.005, 0.1


def result_backend(celery_app: Any, own: Callable[[], Any]) -> Any:
    """The rpc backend is the broker, and so is replaced with it."""
    named = celery_app.backend_cls or celery_app.conf.result_backend
    is_kept = named and not str(named).startswith(("rpc", "disabled"))
    return own() if is_kept else StoreBackend(app=celery_app)


def key_of(kind: str, id: str) -> str:
    key = f"celery-{kind}-{id}"
    return key if is_key(key) else hashlib.sha256(key.encode(errors="replace")).hexdigest()


class KeptResult:
    """The result that the running job will end with."""

    def __init__(self, id: str | None) -> None:
        self.id, self.text = id, NOT_HERE


_kept: ContextVar[KeptResult | None] = ContextVar("jobyard.celery.result", default=None)


@contextlib.contextmanager
def in_job(id: str | None) -> Iterator[KeptResult]:
    """With no id, the job keeps no result."""
    kept = KeptResult(id)
    token = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(token)


class StoreBackend(KeyValueStoreBackend):
    supports_autoexpire = supports_native_join = thread_safe = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._jobs = self.app.jobyard

    def _through_outage(self, call: Callable[[], T]) -> T:
        context = running.get()
        return context.through_outage(call) if context else call()

    def set(self, key: bytes, value: bytes | str) -> None:
        data = value.encode() if isinstance(value, str) else value
        name, text = _name_of(key), base64.b64encode(data).decode()
        lifetime = micros(self.expires) if self.expires else None
        self._write(partial(self._jobs.store.metadata.set_value, name, text, lifetime))

    def delete(self, key: bytes) -> None:
        self._write(partial(self._jobs.store.metadata.set_value, _name_of(key), None))

    def _write(self, write: Callable[[], object]) -> None:
        after_commit(self._jobs, partial(self._through_outage, write), only_on_sqlite=True)

    def get(self, key: bytes) -> bytes | str | None:
        return self.mget([key])[0]

    def mget(self, keys: Sequence[bytes]) -> list[bytes | str | None]:
        pages = (partial(self._read, keys[at : at + _PAGE]) for at in range(0, len(keys), _PAGE))
        return [value for read in pages for value in self._through_outage(read)]

    def _read(self, keys: Sequence[bytes]) -> list[bytes | str | None]:
        store, prefix = self._jobs.store, self.task_keyprefix
        ids = {key: key.removeprefix(prefix).decode() for key in keys if key.startswith(prefix)}
        # The jobs are read first. Whatever one stored before its end is then certain to be seen.
        wanted = list(filter(is_key, ids.values()))
        jobs = {job.id: job for job in store.queries.get(wanted, with_args=False)} if wanted else {}
        values = store.metadata.values([_name_of(key) for key in keys])
        return [self._latest(jobs.get(ids.get(key, "")), values.get(_name_of(key))) for key in keys]

    def _latest(self, job: StoredJob | None, value: str | None) -> bytes | str | None:
        stored = base64.b64decode(value) if value else None
        if job is None or self._has_expired(job):
            return stored
        kept = _kept.get()
        text = kept.text if kept and kept.id == job.id else job.result
        is_cancelled = job.state is State.CANCELLED
        if text in (None, NOT_HERE) and not is_cancelled:
            return stored
        is_own = is_cancelled or self.serializer != "json"
        if stored and is_own and self.decode(stored)["status"] in states.READY_STATES:
            return stored
        done = optional_datetime(job.finished_at)
        meta: dict[str, Any] = {"task_id": job.id, "traceback": None, "children": []}
        meta["date_done"] = done and done.isoformat()
        if is_cancelled:
            error = self.prepare_exception(TaskRevokedError("revoked"))
            return self.encode(meta | {"status": states.REVOKED, "result": error})  # type: ignore[no-any-return]
        if self.serializer != "json":  # The job is not one of Celery's.
            return stored
        return json.encode(meta | {"status": states.SUCCESS, "result": Raw(text or "")})

    def _has_expired(self, job: StoredJob) -> bool:
        if not (self.expires and job.finished_at):
            return False
        return job.finished_at < micros(time.time() - self.expires)

    def store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: Any = None,
        request: Any = None,
        **more: Any,
    ) -> Any:
        kept = _kept.get()
        if kept and kept.id == task_id and state == states.SUCCESS and self._is_plain(request):
            text = self.encode(result := self.encode_result(result, state))
            with contextlib.suppress(ValueError):  # Celery's JSON may hold NaN.
                if len(text) <= MAX_PAYLOAD and json.decode(text, type=Raw):
                    kept.text = text
                    return result
        return super().store_result(task_id, result, state, traceback, request, **more)

    def _is_plain(self, request: Any) -> bool:
        """Whether the job says all that there is to say, and lasts as long as the result must."""
        conf = self.app.conf
        lasts = (self.expires or math.inf) <= self._jobs.settings.keep_completed
        is_extended = (
            conf.result_extended or conf.result_compression or getattr(request, "children", None)
        )
        return lasts and self.serializer == "json" and not is_extended

    def forget(self, task_id: str) -> None:
        super().forget(task_id)
        jobs = self._jobs.store.queries.get([task_id], with_args=False) if is_key(task_id) else []
        if any(job.result not in (None, NOT_HERE) for job in jobs):
            self._write(partial(self._jobs.remove, [task_id]))

    def wait_for(
        self, task_id: str, timeout: float | None = None, interval: float = 0.5, **options: Any
    ) -> Any:
        """It polls often at first, since most tasks are quick."""
        if run_for_test := self._jobs.backend.run_for_test:
            run_for_test(task_id)
        began, pause = time.monotonic(), _FIRST_POLL
        while (meta := self.get_task_meta(task_id))["status"] not in states.READY_STATES:
            if on_interval := options.get("on_interval"):
                on_interval()
            if timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError("The operation timed out.")
            time.sleep(pause := min(interval, 2 * pause))
        return meta

    def iter_native(
        self,
        result: Any,
        timeout: float | None = None,
        interval: float | None = None,
        no_ack: bool = True,
        on_message: Any = None,
        on_interval: Callable[[], object] | None = None,
    ) -> Any:
        """A group behind a task that has failed will never start, so that error ends the wait."""

        def between_polls() -> None:
            if (before := getattr(result, "parent", None)) is not None and before.failed():
                before.maybe_throw()
            if on_interval:
                on_interval()

        interval = min(interval or _GROUP_POLL, _GROUP_POLL)
        return super().iter_native(result, timeout, interval, no_ack, on_message, between_polls)

    def as_uri(self, include_password: bool = False) -> str:
        return "jobyard://"


def _name_of(key: bytes) -> str:
    return key_of("result", key.decode())
