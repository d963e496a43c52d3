"""Where an app's jobs go: its settings, its store, and its fallback for an outage."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from jobyard.client.published import fill_in_limits
from jobyard.client.settings import Settings
from jobyard.model.errors import ConfigurationError
from jobyard.model.tasks import Tasks
from jobyard.stores import open_store
from jobyard.stores.contract import Store

if TYPE_CHECKING:
    from jobyard.delivery.fallback import FallbackEnqueuer


class Backend:
    """It opens the store and the fallback at their first use, and is safe across threads."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = Settings().updated(settings)
        self.on_change: list[Callable[[], None]] = []
        """Each is called when another store takes the place of the present one."""
        self.run_for_test: Callable[[str], None] | None = None
        """Under `testing()`: it runs jobs until the one with this id has ended."""
        self._opening = threading.RLock()
        self._store: Store | None = None
        self._test_store: Store | None = None
        self._fallback: FallbackEnqueuer | None = None
        self._has_no_fallback = False
        self._limits_stored_in: Store | None = None

    @property
    def is_open(self) -> bool:
        return bool(self._test_store or self._store or self._fallback)

    def configure(self, settings: Mapping[str, Any]) -> None:
        updated = self.settings.updated(settings)
        if self.is_open and updated != self.settings:
            raise ConfigurationError("the app is already connected; configure it before any use")
        self.settings, self._has_no_fallback = updated, False

    def override(self, settings: Mapping[str, str | None]) -> None:
        """Put what a command line says over what the code says, even after a first use."""
        self.close()
        self.settings = self.settings.updated(settings)

    @property
    def has_store(self) -> bool:
        return self._test_store is not None or self.settings.has_store

    @property
    def store(self) -> Store:
        """Getting it does no I/O."""
        return self._test_store or self._store or self._open_store()

    def _open_store(self) -> Store:
        settings = self.settings
        if not settings.has_store:
            raise ConfigurationError(
                "this app has only a broker, so it can only enqueue; for anything else give it "
                'the store as well: App("STORE URL", broker="amqp://...")'
            )
        with self._opening:
            self._store = self._store or open_store(
                settings.url, settings.namespace, settings.retention
            )
            return self._store

    def connect(self) -> Store:
        """The store, once it has this app's limits for the queues that had none."""
        store = self.store
        return store if store is self._limits_stored_in else self.with_limits(store)

    def with_limits(self, store: Store) -> Store:
        if store is not self._limits_stored_in and store is (self._test_store or self._store):
            fill_in_limits(store, self.settings.limits)
            self._limits_stored_in = store
        return store

    @property
    def fallback(self) -> FallbackEnqueuer | None:
        """None if the app has neither a broker nor a spool, or is in a test."""
        if self._has_no_fallback or self._test_store:
            return None
        with self._opening:
            self._fallback = self._fallback or self._open_fallback()
            self._has_no_fallback = self._fallback is None
            return self._fallback

    def _open_fallback(self) -> FallbackEnqueuer | None:
        settings = self.settings
        if not (settings.broker_url or settings.spool):
            return None
        from jobyard.delivery.fallback import FallbackEnqueuer

        routes = (settings.namespace, settings.broker_url, settings.spool)
        if not settings.has_store:
            return FallbackEnqueuer(None, *routes, None)
        return FallbackEnqueuer(partial(self.with_limits, self.store), *routes, self.store.location)

    def watch(
        self, wake: Callable[[], None], queues: Callable[[], list[str]], tasks: Tasks
    ) -> Callable[[], None]:
        """As `Notifier.watch`. It also stores what the broker holds for these queues or globs."""
        with ExitStack() as stack:
            stack.callback(self.store.notifier.watch(wake))
            if fallback := self.fallback:
                stack.callback(fallback.watch(wake, queues, tasks))
            return stack.pop_all().close

    def has_jobs_on_the_way(self) -> bool:
        """Whether the broker or the spool holds jobs for a worker to expect. It never waits."""
        return (fallback := self.fallback) is not None and fallback.has_jobs_on_the_way()

    def swap_store(self, store: Store | None) -> Store | None:
        """Put a test's store in the place of the app's own. Returns the test's store so far."""
        earlier, self._test_store = self._test_store, store
        self._report_change()
        if self._fallback and store:
            self._fallback.close()
        elif self._fallback:
            self._fallback.start()
        return earlier

    def close(self) -> None:
        """Drop the connections. The backend can be configured and used again.

        A test's store stays in place, or the rest of the test's jobs would reach the real one.
        """
        self._report_change()
        if self._fallback:
            self._fallback.close()
        store, self._store, self._fallback = self._store, None, None
        self._has_no_fallback = False
        if store:
            store.close()

    def _report_change(self) -> None:
        for changed in self.on_change:
            changed()
