"""The app: tasks, their store, and workers for them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from jobyard.client.client import Client
from jobyard.model.times import Duration

if TYPE_CHECKING:
    from jobyard.worker.embedded import Worker
    from jobyard.worker.testing import Testing


class App(Client):
    """`App(store)` connects at its first use. Without a URL it uses $JOBYARD_STORE, or else
    sqlite:///jobyard.db. It is safe across threads and `fork`.
    """

    def worker(
        self, queues: Iterable[str] | None = None, concurrency: int = 100, grace: Duration = 25
    ) -> Worker:
        """A worker inside this process, for `with` or `async with`."""
        from jobyard.worker.embedded import Worker

        return Worker(self, queues, concurrency, grace)

    def testing(self) -> Testing:
        """Within `with`, jobs go to a fresh store and run only when the test says so."""
        from jobyard.worker.testing import Testing

        return Testing(self)
