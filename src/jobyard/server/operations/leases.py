"""A remote worker's leases. Each holds all that any replica needs to settle its job."""

import base64
import threading
import time
import zlib
from collections import OrderedDict

from msgspec import UNSET, Struct, field, json, structs

from jobyard.model.errors import InvalidJob
from jobyard.model.policy import stored_options
from jobyard.model.records import ClaimedJob
from jobyard.model.times import MINUTE, micros

_REMEMBERED = 5 * MINUTE


class Lease(Struct, array_like=True):
    job: ClaimedJob
    claimed_at: int
    """This instant is on the store's clock."""
    given_at: float = field(default_factory=time.time)
    """This one is on the service's, so that timing a run takes no call to the store."""

    def note_run_time(self) -> None:
        # Another replica may have given the lease, by a clock that is ahead of this one.
        self.job.run_time = micros(max(0, time.time() - self.given_at))


class CancelNotices:
    """When this service first told each run that it is cancelled, which a store does not keep.

    Another replica counts from its own first notice, so it can only take a job away later.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._told_at: OrderedDict[tuple[int, str], int] = OrderedDict()

    def age(self, job: ClaimedJob, now: int) -> int:
        with self._lock:
            while self._told_at and next(iter(self._told_at.values())) < now - _REMEMBERED:
                self._told_at.popitem(last=False)
            return now - self._told_at.setdefault((job.seq, job.token), now)


def trace_of(job: ClaimedJob) -> dict[str, str]:
    meta = stored_options(job.options).meta or {}
    return {name: meta[name] for name in ("traceparent", "tracestate") if name in meta}


def encode_lease(job: ClaimedJob, now: int) -> str:
    options = structs.replace(stored_options(job.options), meta=trace_of(job) or UNSET)
    slim = structs.replace(job, args="", options=job.options and json.encode(options).decode())
    data = json.encode(Lease(slim, now))
    return base64.urlsafe_b64encode(_checksum(data) + data).decode()


def decode_lease(text: str, name: str) -> Lease:
    try:
        data = base64.urlsafe_b64decode(text)
        if data[:4] == _checksum(data[4:]):
            return json.decode(data[4:], type=Lease)
    except ValueError:
        pass
    raise InvalidJob(f"{name} is not a lease that a claim gave out")


def _checksum(data: bytes) -> bytes:
    """Detect damage. No signature is needed, since a caller that may claim may do anything."""
    return zlib.crc32(data).to_bytes(4)
