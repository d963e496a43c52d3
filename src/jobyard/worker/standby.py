"""Renewing leases while the supervisor is held up in one long call to its store."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from time import monotonic

from jobyard.worker.logs import log

_SHORTEST_PATIENCE = 2.0


@contextlib.contextmanager
def standing_by(
    last_turn: Callable[[], float], renew: Callable[[], object], lease: float
) -> Iterator[None]:
    """A claim or settle can wait long for a busy namespace's lock, which renewing never needs."""
    patience, done = max(_SHORTEST_PATIENCE, lease / 4), threading.Event()

    def watch() -> None:
        while not done.wait(patience / 2):
            if monotonic() > last_turn() + patience:
                try:
                    renew()
                except Exception as error:  # The supervisor meets the same trouble, and acts on it.
                    log.debug("the standby could not renew: %s", error)

    threading.Thread(target=watch, name="jobyard-standby", daemon=True).start()
    try:
        yield
    finally:
        done.set()
