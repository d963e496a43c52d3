"""The records that a job owns, and takes with it when it is deleted.

An operation is one call of `step`, `sleep`, `receive` or `call`. Each has a `STEP` record, and all
but `step` get an `ENDING` once their wait is over.
"""

from enum import StrEnum

from msgspec import Struct, json

MAX_OPERATIONS = 10_000
MAX_UNREAD_SIGNALS = 1000
MAX_RECORD_BYTES = 16 * 2**20
"""For a job's operations, and again for its unread signals."""
LOGS_KEPT = 20
LOG_BYTES = 64 * 1024


class RecordKind(StrEnum):
    STEP = "step"
    """By the operation's name and number. A store does not look inside; see `steps.Recorded`."""
    ENDING = "ending"
    """By the operation's number. It holds a signal's value or a call's outcome, or else nothing."""
    SIGNAL = "signal"
    """An unread signal's value, by its topic and its place among the job's signals."""
    SIGNAL_ID = "signal_id"
    """By the id of a signal that the job has had."""
    LOG = "log"
    """What one run logged, by its place among the job's logs."""


OPERATION_KINDS = (RecordKind.STEP, RecordKind.ENDING)


class Record(Struct, array_like=True, gc=False):
    job: int
    """The job's `seq`."""
    kind: RecordKind
    name: str
    number: int
    created_at: int
    value: str


class RecordSummary(Struct, omit_defaults=True, gc=False):
    """A job's `records` field: what the rules need to know of its records without reading them."""

    count: int = 0
    """How many operations it has."""
    size: int = 0
    """Their bytes."""
    is_open: bool = False
    """The last one has no ending yet."""
    is_suspended: bool = False
    """The job waits in that one, for its `wake_at` or for a signal."""
    topic: str | None = None
    """The signal's."""
    sent: int = 0
    """How many signals it has had."""
    unread: int = 0
    unread_size: int = 0
    logs: int = 0
    """How many logs it has had."""

    def encode(self) -> str:
        return json.encode(self).decode()


_decode_summary = json.Decoder(RecordSummary).decode


def summary_of(text: str | None) -> RecordSummary:
    return _decode_summary(text) if text else RecordSummary()


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


class Operation(Struct, omit_defaults=True, gc=False):
    """What a run asks the store to record."""

    number: int
    name: str
    text: str
    """The `STEP` record's value. It is ignored if that record is stored already."""
    waits: bool = False
    """Whether it needs an ending."""
    topic: str | None = None
    """A signal of this topic ends it."""
    delay: int | None = None
    until: int | None = None
    """It ends after `delay`, or at this instant, if nothing has ended it before."""
    ending: str | None = None
    """The run itself gives the last operation this ending, in place of any that it has."""

    def is_recorded_by(self, ending: str | None) -> bool:
        """Whether `Transitions.record` has stored it, given the ending in the reply."""
        return self.topic is None or ending is not None


class NewSignal(Struct, frozen=True):
    topic: str
    value: str
    id: str
