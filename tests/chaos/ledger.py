"""What happened, as told outside the store. Times are `time.monotonic`, which processes share.

Writers send lines down a named pipe, which a full disk does not stop, and the campaign files them.
"""

import contextlib
import functools
import os
import shutil
import threading

from msgspec import Struct, json


class Event(Struct, tag=True, array_like=True, gc=False):
    pass


class Accepted(Event):
    """`enqueue` returned this id by `at`. The job must not start before `due`."""

    job: str
    due: float
    at: float


class Edited(Event):
    """A debounced enqueue with this key has returned. Each has a higher `place` than the last."""

    key: str
    place: int


class Started(Event):
    run: str
    job: str
    attempt: int
    worker: str
    pid: int
    claimed: float
    at: float
    place: int | None = None


class Ended(Event):
    run: str
    raised: bool
    at: float


class Stepped(Event):
    """A step's function has run, for a call of `step` that began at `called`."""

    job: str
    name: str
    value: str
    called: float


class Replayed(Event):
    """By `at`, an operation had given a task this value."""

    job: str
    name: str
    value: str | None
    at: float


class Fault(Event):
    """It may have cost `workers` their leases, or the process `pid` its jobs."""

    kind: str
    began: float
    ended: float
    workers: list[str] = []
    pid: int | None = None
    away: float | None = None
    """For how many seconds those workers were frozen or cut off, unless they were killed."""


@functools.cache
def _pipe(folder):
    return os.open(os.path.join(folder, "ledger.pipe"), os.O_WRONLY)


def write(folder, event):
    os.write(_pipe(folder), json.encode(event) + b"\n")


@contextlib.contextmanager
def recording(folder):
    """Every writer must have ended before the block does."""

    def file_lines():
        with (
            open(folder / "ledger.pipe", "rb", buffering=0) as pipe,
            open(folder / "ledger.jsonl", "wb", buffering=0) as file,
        ):
            shutil.copyfileobj(pipe, file)

    os.mkfifo(folder / "ledger.pipe")
    clerk = threading.Thread(target=file_lines, daemon=True)
    clerk.start()
    own_end = _pipe(folder)
    try:
        yield
    finally:
        os.close(own_end)
        _pipe.cache_clear()
        clerk.join()


def read(folder):
    """The events so far."""
    whole_lines, _, _ = (folder / "ledger.jsonl").read_bytes().rpartition(b"\n")
    return json.Decoder(
        Accepted | Edited | Started | Ended | Stepped | Replayed | Fault
    ).decode_lines(whole_lines)
