"""The app of a Django project."""

import os
import sys
from collections.abc import Sequence

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections

from jobyard.app import App
from jobyard.contrib.django.databases import store_url
from jobyard.model.errors import ConfigurationError
from jobyard.model.records import NewJob
from jobyard.stores import open_store
from jobyard.stores.contract import Store


class DjangoApp(App):
    """Set up by the JOBYARD setting. Its enqueues join the open transaction of its database."""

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
            self.configure(**given)
            self._choose_store(is_named=named is not None)
        except ConfigurationError as error:
            raise ImproperlyConfigured(f"JOBYARD: {error}") from error
        self._configured_url = self.settings.url

    def _choose_store(self, is_named: bool) -> None:
        connection = connections[self.database]
        stated = self.settings.store or os.environ.get("JOBYARD_STORE")
        try:
            own = self.settings.store if is_named and self.settings.store else store_url(connection)
            self._database_location = open_store(own).location
        except ConfigurationError:
            if stated:
                return  # The database need not be one that could be a store.
            raise
        self.configure(stated or own)
        if connection.vendor == "sqlite" and (
            open_store(self.settings.url).location == self._database_location
        ):
            # A transaction that reads and then writes fails at once if a worker wrote in between.
            connection.settings_dict["OPTIONS"].setdefault("transaction_mode", "IMMEDIATE")

    def unconnected_store(self) -> Store:
        if self._store is None:
            self.read_settings()
            # Tests must not leave jobs for the project's real workers.
            if _is_test_run() and self.settings.url == self._configured_url:
                self.configure("memory://", broker=None, spool=None)
        return super().unconnected_store()

    def shares_database(self) -> bool:
        store = self.unconnected_store()
        return store.location == self._database_location and not store.private

    def _open_transaction(self) -> object:
        if not self.shares_database():
            return None
        connection = connections[self.database]
        is_manual = connection.connection is not None and not connection.autocommit
        return connection if connection.in_atomic_block or is_manual else None

    def _add(self, jobs: Sequence[NewJob], connection: object) -> list[str]:
        return super()._add(jobs, self._open_transaction() if connection is None else connection)

    async def _aadd(self, jobs: Sequence[NewJob], connection: object) -> list[str]:
        # A transaction belongs to the thread on which Django runs this caller's queries.
        if connection is None and self.shares_database():
            joined = await sync_to_async(self._open_transaction)()
            if joined is not None:
                return await sync_to_async(self._add)(jobs, joined)
        return await super()._aadd(jobs, connection)


def _is_test_run() -> bool:
    """Whether `setup_test_environment` was called, as Django's runner and pytest-django do."""
    utils = sys.modules.get("django.test.utils")
    return utils is not None and hasattr(utils._TestState, "saved_data")


app = DjangoApp()
