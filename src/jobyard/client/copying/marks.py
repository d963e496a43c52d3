"""What a copy notes in each store, so that it can be run again and takes no job twice.

The source has a random id, and gets a new one if any of its queues is resumed. The target notes
that id, and keeps a bitmap of the source's seqs that it has taken. So a job stays taken even after
it has run and been pruned there.
"""

import os
from collections.abc import Collection, Sequence

from msgspec import UNSET, Struct, json, structs

from jobyard.model.errors import ConfigurationError
from jobyard.model.fields import StoredJob
from jobyard.model.job_records import Record
from jobyard.model.records import Declared, Finding, NewJob, Route
from jobyard.model.states import State
from jobyard.stores.contract import Store
from jobyard.stores.entries import Change, EntryKind, WholeEntry
from jobyard.stores.queues import QueueSettings

PREFIX = "jobyard-copy:"
_SOURCE, _TARGET = f"{PREFIX}source", f"{PREFIX}target"
_BITS = 8192


class _SourceMark(Struct):
    id: str
    paused: set[str] = set()


class _TargetMark(Struct):
    source: str
    has_ended: bool = False


def _read(store: Store, name: str) -> str | None:
    return store.metadata.values([name]).get(name)


def _settings(store: Store) -> dict[str, str]:
    return {one.name: one.value for page in store.transfer.entries(EntryKind.QUEUE) for one in page}


def _replace(store: Store, name: str, old: str | None, new: Struct) -> bool:
    change = Change(EntryKind.VALUE, name, json.encode(new).decode())
    return store.metadata.compare_and_set([(EntryKind.VALUE, name, old)], [change])


def diagnose(store: Store) -> Finding | None:
    """If a copy has paused this store's queues, the usual advice would run jobs twice."""
    if (text := _read(store, _TARGET)) and not json.decode(text, type=_TargetMark).has_ended:
        return Finding("copy", "a copy to this namespace has not ended", "run jobyard copy again")
    if not all(map(_was_resumed, _settings(store).values())):
        detail = "this namespace has been copied, so its queues are paused. Resuming them would"
        return Finding("copy", f"{detail} run jobs that the other store has too")
    return None


class Source:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._mark = self._note(set())
        self.id = self._mark.id

    def _note(self, paused: set[str]) -> _SourceMark:
        while True:
            text = _read(self._store, _SOURCE)
            mark = json.decode(text, type=_SourceMark) if text else None
            stored = _settings(self._store)
            if mark is None or any(_was_resumed(stored.get(queue)) for queue in mark.paused):
                mark = _SourceMark(os.urandom(8).hex())
            mark.paused |= paused
            if _replace(self._store, _SOURCE, text, mark):
                return mark

    def queues(self) -> set[str]:
        """A queue may be empty now, and yet get the ticks of a schedule."""
        routes = self._store.metadata.declared_text(Declared.ROUTES) or "{}"
        names = {route.queue for route in json.decode(routes, type=dict[str, Route]).values()}
        for page in self._store.transfer.entries(EntryKind.SCHEDULE_SPEC):
            for spec in page:
                names |= {job.template.queue for job in json.decode(spec.value, type=list[NewJob])}
        return names | {queue.name for queue in self._store.queries.stats()}

    def pause(self, queues: set[str]) -> set[str]:
        """Returns those that it had not paused before."""
        if new := queues - self._mark.paused:
            for queue in new:
                self._store.metadata.configure_queue(queue, paused=True, for_copy=True)
            self._mark = self._note(new)
            if self._mark.id != self.id:
                raise ConfigurationError("a queue of the source was resumed during the copy")
        return new


def _was_resumed(settings: str | None) -> bool:
    return QueueSettings.decode(settings).paused_before_copy is UNSET


class Target:
    def __init__(self, store: Store, source: str) -> None:
        self.store = store
        where = f"{store.location} (namespace {store.namespace})"
        if (own := _read(store, _SOURCE)) and json.decode(own, type=_SourceMark).id == source:
            raise ConfigurationError("the source and the target are the same")
        while (text := _read(store, _TARGET)) is None:
            if any(getattr(one, state) for one in store.queries.stats() for state in State):
                raise ConfigurationError(f"{where} has jobs of its own; copy to an empty namespace")
            self._check_workers()
            _replace(store, _TARGET, None, _TargetMark(source))
        self._text, self._mark = text, json.decode(text, type=_TargetMark)
        self.has_ended = self._mark.has_ended
        if self._mark.source != source:
            raise ConfigurationError(
                f"{where} holds a copy of another source, or of this one from before its queues "
                "were resumed. Adding to it could run jobs twice; copy to an empty namespace"
            )
        if not self.has_ended:
            self._check_workers()

    def _check_workers(self) -> None:
        if self.store.metadata.workers():
            location = self.store.location
            raise ConfigurationError(f"{location} lists workers; start them after the copy")

    def not_taken(self, roots: Sequence[StoredJob]) -> list[StoredJob]:
        bits = self._bitmaps(roots)[1]
        return [job for job in roots if not bits[job.seq // _BITS] >> job.seq % _BITS & 1]

    def _bitmaps(self, roots: Collection[StoredJob]) -> tuple[dict[str, str], dict[int, int]]:
        indexes = {job.seq // _BITS for job in roots}
        stored = self.store.metadata.values([f"{PREFIX}{n}" for n in indexes]) if roots else {}
        return stored, {index: int(stored.get(f"{PREFIX}{index}", "0"), 16) for index in indexes}

    def restore(
        self,
        jobs: Sequence[StoredJob],
        records: Sequence[Record],
        entries: Sequence[WholeEntry],
        roots: Collection[StoredJob] = (),
    ) -> bool:
        """Store these and mark the roots as taken, all at once. False if any was taken already."""
        while True:
            stored, bitmaps = self._bitmaps(roots)
            for job in roots:
                if bitmaps[job.seq // _BITS] >> job.seq % _BITS & 1:
                    return False
                bitmaps[job.seq // _BITS] |= 1 << job.seq % _BITS
            kind = EntryKind.VALUE
            marks = [WholeEntry(kind, f"{PREFIX}{n}", "", f"{b:x}") for n, b in bitmaps.items()]
            expected = [(kind, one.name, stored.get(one.name)) for one in marks]
            expected.append((kind, _TARGET, self._text))
            if self.store.transfer.restore(jobs, records, [*entries, *marks], expected):
                return True
            if _read(self.store, _TARGET) != self._text:
                raise ConfigurationError("another copy to this target has ended first")

    def end(self) -> None:
        """Resume the queues that only the copy has paused."""
        ended = json.encode(structs.replace(self._mark, has_ended=True)).decode()
        changes = [Change(EntryKind.VALUE, _TARGET, ended)]
        for queue, text in _settings(self.store).items():
            settings = QueueSettings.decode(text)
            if settings.paused_before_copy is not UNSET:
                settings.paused, settings.paused_before_copy = settings.paused_before_copy, UNSET
                # A queue that was only paused for the copy is not to stay listed.
                kept = None if settings == QueueSettings() else json.encode(settings).decode()
                changes.append(Change(EntryKind.QUEUE, queue, kept))
        # If this fails, another copy has done the same.
        self.store.metadata.compare_and_set([(EntryKind.VALUE, _TARGET, self._text)], changes)
