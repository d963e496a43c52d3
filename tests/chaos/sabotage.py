"""The campaign's app with one safeguard of the transactional stores broken."""

import os

from msgspec import structs

from jobyard.stores.transactional import store
from tests.chaos.tasks import app

__all__ = ["app"]

_settle, _sweep = store.TransactionalStore.settle, store.TransactionalStore.sweep


def _settle_whatever_the_token(self, outcomes):
    # A linked job takes the path on which `_is_held` is the only check.
    linked = [structs.replace(one, job=structs.replace(one.job, linked=1)) for one in outcomes]
    _settle(self, linked)
    return []


if os.environ["CHAOS_BROKEN"] == "token":
    store._is_held = lambda row, job: True
    store.TransactionalStore.settle = _settle_whatever_the_token
else:
    store.TransactionalStore.sweep = lambda self, rescue_before=None: _sweep(self, None)
