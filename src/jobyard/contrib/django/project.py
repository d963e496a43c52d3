"""The app of a Django project: its settings, and enqueues that follow its transactions."""

import sys
from collections.abc import Callable, Sequence

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections

from jobyard.app import App
from jobyard.client.backend import Backend
from jobyard.client.enqueuer import Enqueuer
from jobyard.client.environment import variable
from jobyard.client.parts import AppParts
from jobyard.contrib.django import pending
from jobyard.contrib.django.databases import store_url
from jobyard.model.errors import ConfigurationError
from jobyard.model.records import NewJob
from jobyard.stores import open_store
from jobyard.stores.contract import Store
from jobyard.stores.urls import scheme_of


class DjangoBackend(Backend):
    """A backend that reads the JOBYARD setting at its first use."""

    database = DEFAULT_DB_ALIAS
    _database_location: str | None = None
    _configured_url: str | None = None

    def read_settings(self) -> None:
        if self._configured_url:
            return
        given = {name.lower(): value for name, value in getattr(settings, "JOBYARD", {}).items()}
        named = given.pop("database", None)
        self.database = named or DEFAULT_DB_ALIAS
        if self.database not in connections:
            raise ImproperlyConfigured(f"JOBYARD: DATABASES has no {self.database!r}")
        try:
            self.configure(given | {"store": given.get("store") or self.settings.store})
            self._choose_store(is_named=named is not None)
        except ConfigurationError as error:
            raise ImproperlyConfigured(f"JOBYARD: {error}") from error
        self._configured_url = self.settings.url

    def _choose_store(self, is_named: bool) -> None:
        connection = connections[self.database]
        explicit_url = self.settings.store or variable("JOBYARD_STORE")
        try:
            own = self.settings.store if is_named and self.settings.store else store_url(connection)
            self._database_location = open_store(own).location
        except ConfigurationError:
            if explicit_url:
                return  # The database need not be one that could be a store.
            raise
        if not explicit_url:
            self.configure({"store": own})
        if connection.vendor == "sqlite" and self._is_database_file(explicit_url or own):
            # A transaction that reads and then writes fails at once if a worker wrote in between.
            connection.settings_dict["OPTIONS"].setdefault("transaction_mode", "IMMEDIATE")

    def _is_database_file(self, url: str) -> bool:
        return scheme_of(url) == "sqlite" and open_store(url).location == self._database_location

    def _before_first_use(self) -> None:
        if not (self._store or self._test_store):
            self.read_settings()
            # Tests must not leave jobs for the project's real workers.
            if _is_test_run() and self.settings.url == self._configured_url:
                self.configure({"store": "memory://", "broker": None, "spool": None})

    @property
    def store(self) -> Store:
        self._before_first_use()
        return super().store

    def shares_database(self) -> bool:
        self._before_first_use()
        if not self.settings.has_store:
            return False
        return self.store.location == self._database_location and not self.store.private

    def connect(self) -> Store:
        pending.send_test_writes()
        return super().connect()


class DjangoEnqueuer(Enqueuer):
    """An enqueuer whose writes follow the transactions of the project's database."""

    _backend: DjangoBackend

    def write(self, jobs: Sequence[NewJob], connection: object) -> list[str]:
        if connection is None and (ids := self._follow_transaction(jobs)) is not None:
            return ids
        return super().write(jobs, connection)

    async def awrite(self, jobs: Sequence[NewJob], connection: object) -> list[str]:
        # A transaction belongs to the thread on which Django runs this caller's queries.
        follow = sync_to_async(self._follow_transaction)
        if connection is None and (ids := await follow(jobs)) is not None:
            return ids
        return await super().awrite(jobs, connection)

    def _follow_transaction(self, jobs: Sequence[NewJob]) -> list[str] | None:
        """Join the open transaction, or else wait for its commit. Gives None if none is open."""
        if shared := self._shared_transaction():
            return super().write(jobs, shared)
        connection = connections[self._backend.database]
        if not pending.is_in_atomic(connection):
            return None
        write = pending.PendingWrite(self._app, jobs, self._sender())
        pending.send_at_commit(connection, write)
        return [*write.ids]

    def _shared_transaction(self) -> object:
        """Django's connection, if it has a transaction open in the store's database."""
        connection = connections[self._backend.database]
        is_manual = connection.connection is not None and not connection.autocommit
        is_open = connection.in_atomic_block or is_manual
        return connection if self._backend.shares_database() and is_open else None

    def learn_routes(self, connection: object = None) -> None:
        super().learn_routes(self._shared_transaction() if connection is None else connection)

    async def alearn_routes(self, connection: object) -> None:
        if connection is None:
            connection = await sync_to_async(self._shared_transaction)()
        await super().alearn_routes(connection)

    def _sender(self) -> Callable[[Sequence[NewJob]], list[str]]:
        """A write to the present store, even if `testing()` swaps that before the commit."""
        if fallback := self._backend.fallback:
            return fallback.add
        store = self._backend.store
        return lambda jobs: self._backend.with_limits(store).transitions.add(jobs)


class DjangoApp(App):
    backend: DjangoBackend

    def __init__(self) -> None:
        AppParts.__init__(self, DjangoBackend({}), DjangoEnqueuer)


def _is_test_run() -> bool:
    """Whether `setup_test_environment` was called, as Django's runner and pytest-django do."""
    # Its one public sign is `mail.outbox`, which the locmem mail backend also sets outside tests.
    utils = sys.modules.get("django.test.utils")
    return utils is not None and hasattr(utils._TestState, "saved_data")


app = DjangoApp()
