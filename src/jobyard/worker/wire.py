"""The four pipes between a supervisor and one runner.

orders    to the runner: length-prefixed frames holding jobs, answers, a stop, a capacity or a
          dismissal.
tickets   to the runner: one serial number a job. A runner starts a job only after reading its
          ticket, and the supervisor takes jobs back by reading their tickets itself. The kernel
          gives each ticket to one of them, so the supervisor knows exactly which jobs have
          started, and can take back the rest from a runner that is stuck or dead.
reports   to the supervisor: a line of JSON as soon as a job ends, so that a later crash loses none.
stacks    to the supervisor: faulthandler's account of where the runner was when it got the stop
          signal. It needs no Python code to run, so it also comes from a job that is stuck in C.
"""

import os
import select
import signal
from collections import deque
from collections.abc import Sequence
from enum import StrEnum
from typing import Final, NamedTuple

from msgspec import Struct, json, msgpack

from jobyard.model.job_records import Operation, Record
from jobyard.model.records import ClaimedJob

TICKET_SIZE = 8
TICKET_TYPE: Final = "Q"

# Report.kind, and what the report's text then holds.
COMPLETED: Final = 0  # the result
RAISED: Final = 1  # a Failure
FAILED: Final = 2  # a Failure that is not worth a retry
SNOOZED: Final = 3  # seconds, and whether it holds its group
DELEGATED: Final = 4  # the NewJobs of the spec that it returned
STOPPED: Final = 5  # it ended after being told to stop: BLOCKING, or nothing
DEFERRED: Final = 6  # an error's type and a reason, as `outcomes.deferred` takes them
SUSPENDED: Final = 7  # a Suspension
HANDED_BACK: Final = 8  # nothing: it is to run again at once
RETRIED: Final = 9  # a Failure, the seconds if it has named them, and whether it holds its group
DECIDED: Final = 10  # the arguments of a `Decided`
# After these, the job goes on.
PROGRESS: Final = 11  # a Progress
STACK: Final = 12  # a Stack: where the job was when it was told to stop
WAITING: Final = 13  # what the job waits for, now that its function has ended
LINGERING: Final = 14  # its Ending, which holds once the daemon threads that it left have gone
HAS_RAISED: Final = 15  # its Ending, which holds even if what it left running must be killed
ASKS: Final = 16  # a Request. It waits for an Answer
LOGGED: Final = 17  # a part of what it has logged
# These are about the runner.
UP: Final = 18  # how many jobs it will start, if that is limited. It is ready to run them
BROKEN: Final = 19  # why it cannot load the app
RETIRING: Final = 20  # which limit it has reached. It takes no more tickets

BLOCKING: Final = "blocking"
"""The job was interrupted as it held up the event loop."""

STOP_SIGNAL: Final = signal.SIGUSR1

Ending = tuple[int, str]

_HEADER = 4
_READ_SIZE = 2**18


class Ends(NamedTuple):
    """A runner's ends of the pipes."""

    orders: int
    tickets: int
    reports: int
    stacks: int


class Batch(Struct, tag=True, array_like=True):
    """Jobs, whose serial numbers rise from the first one's."""

    first_serial: int
    jobs: list[ClaimedJob]


class Stop(Struct, tag=True, array_like=True):
    serial: int


class Capacity(Struct, tag=True, array_like=True):
    """How many jobs a shared runner may run at once."""

    slots: int


class Ask(StrEnum):
    RECORDS = "records"
    """To be given the job's records."""
    LEASE = "lease"
    """To be told that the job is still this worker's."""


Request = Operation | Ask


class Answer(Struct, array_like=True, gc=False):
    """What a job has asked for. If it has lost its claim, it is told to stop instead."""

    serial: int
    ending: str | None = None
    """As in `RecordReply`."""
    records: Sequence[Record] = ()
    refusal: str | None = None
    """Why the store will not take the record."""
    must_leave: bool = False
    """The worker is stopping, and might cut a new step short."""


class Answers(Struct, tag=True, array_like=True):
    answers: list[Answer]


class Leave(Struct, tag=True, array_like=True):
    """The order to exit. Closing the pipe would not do: a forked child may hold it open."""


Order = Batch | Answers | Stop | Capacity | Leave


class Report(Struct, array_like=True, gc=False):
    """One line from a runner, about a job or about itself."""

    serial: int
    kind: int
    text: str
    micros: int
    """How long the job ran."""


decode_reports = json.Decoder(Report).decode_lines
_encode_into = msgpack.Encoder().encode_into
_decode_order = msgpack.Decoder(Order).decode


def append_frame(buffer: bytearray, order: Order) -> None:
    body = len(buffer) + _HEADER
    _encode_into(order, buffer, body)
    buffer[body - _HEADER : body] = (len(buffer) - body).to_bytes(_HEADER)


def send_report(fd: int, serial: int, kind: int, text: str = "", micros: int = 0) -> None:
    line = json.encode((serial, kind, text, micros)) + b"\n"
    sent = os.write(fd, line)
    while sent < len(line):  # A signal can cut a long write short.
        sent += os.write(fd, line[sent:])


class Inbox:
    """A runner's side of the orders pipe."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._buffer = bytearray()
        self._jobs: deque[tuple[int, ClaimedJob]] = deque()
        self.commands: deque[Answers | Stop | Capacity] = deque()
        self.closed = False

    def read(self) -> None:
        """Take in whatever has arrived."""
        try:
            data = os.read(self._fd, _READ_SIZE)
        except BlockingIOError:
            return
        self.closed |= not data
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER:
            end = _HEADER + int.from_bytes(buffer[:_HEADER])
            if len(buffer) < end:
                break
            order = _decode_order(memoryview(buffer)[_HEADER:end])
            del buffer[:end]
            if isinstance(order, Batch):
                self._jobs.extend(enumerate(order.jobs, order.first_serial))
            elif isinstance(order, Leave):
                self.closed = True
            else:
                self.commands.append(order)

    def take(self, ticket: int) -> ClaimedJob:
        """The job for a ticket. It was sent first, and any before it were taken back."""
        while True:
            while self._jobs:
                serial, job = self._jobs.popleft()
                if serial == ticket:
                    return job
            self.read()
            if self.closed:
                raise EOFError("the supervisor has gone")


def wait_readable(*fds: int, timeout: float | None = None) -> None:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    poll.poll(timeout and 1000 * timeout)
