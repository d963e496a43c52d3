"""Leases as remote workers hold them. One carries all that any service needs to settle its job."""

import base64
import zlib

from msgspec import UNSET, Struct, json, structs

from jobyard.model.errors import InvalidJob
from jobyard.model.policy import stored_options
from jobyard.model.records import Claimed


class Lease(Struct, array_like=True):
    job: Claimed
    claimed_at: int
    """On the store's clock."""


def seal(job: Claimed, now: int) -> str:
    policy = structs.replace(stored_options(job.options), meta=UNSET)
    slim = structs.replace(job, args="", options=job.options and json.encode(policy).decode())
    data = json.encode(Lease(slim, now))
    return base64.urlsafe_b64encode(_checksum(data) + data).decode()


def unseal(text: str, field: str) -> Lease:
    try:
        sealed = base64.urlsafe_b64decode(text)
        if sealed[:4] == _checksum(sealed[4:]):
            return json.decode(sealed[4:], type=Lease)
    except ValueError:
        pass
    raise InvalidJob(f"{field} is not a lease that a claim gave out")


def _checksum(data: bytes) -> bytes:
    """Against damage only: whoever may claim jobs may already do anything to them."""
    return zlib.crc32(data).to_bytes(4)
