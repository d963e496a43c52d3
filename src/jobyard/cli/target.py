"""The flags that say which store a command acts on."""

import os
from dataclasses import dataclass
from typing import Annotated, cast

from cyclopts import Parameter

from jobyard.app import App
from jobyard.cli.output import print_note
from jobyard.client.environment import variable
from jobyard.model.errors import ConfigurationError
from jobyard.stores.contract import Store
from jobyard.stores.migrations import SCHEMA_VERSION
from jobyard.worker.loading import load_app

FLAG_ONLY = Parameter(allow_config=False, show_env_var=False)
"""This keeps a flag from being read from its $JOBYARD_ variable."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class StoreFlags:
    # The app reads $JOBYARD_STORE itself, since its own URL comes before that variable.
    store: Annotated[str | None, FLAG_ONLY] = None
    """The store's URL. Else the app's own, else $JOBYARD_STORE, else sqlite:///jobyard.db."""
    namespace: str | None = None
    """The namespace within the store."""
    broker: Annotated[str | None, FLAG_ONLY] = None
    """RabbitMQ's amqp:// URL. Else the app's own, else $JOBYARD_BROKER, else none."""

    def open(self, target: str | None) -> App:
        if self.store:
            os.environ["JOBYARD_STORE"] = self.store  # An app may connect as it is imported.
        app = App() if target is None else cast(App, load_app(target))
        broker = self.broker or (None if app.settings.broker else self._broker_of_environment(app))
        given = {"store": self.store, "namespace": self.namespace, "broker": broker}
        if overrides := {name: value for name, value in given.items() if value is not None}:
            app.backend.override(overrides)
        return app

    def _broker_of_environment(self, app: App) -> str | None:
        """Return $JOBYARD_BROKER, unless it serves another store, whose jobs must not come here."""
        broker, own = variable("JOBYARD_BROKER"), self.store or app.settings.store
        is_foreign = broker and own and variable("JOBYARD_STORE") not in (None, own)
        return None if is_foreign else broker


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Target(StoreFlags):
    """The flags of a command that needs a store, and can do without an app."""

    app: str | None = None
    """module:attribute or file.py, to use that app's store and tasks."""

    def connect(self) -> App:
        return self.open(self.app or None)

    def for_changing(self) -> App:
        """Connect to change jobs. A store is never created, or a typo would look like no jobs."""
        app = self.connect()
        check_exists(app.backend.store)
        return app

    def for_reading(self) -> Store:
        """Connect to read. Nothing is created or migrated, and the app's limits are not stored."""
        check_current(store := self.connect().backend.store)
        return store

    def app_for_reading(self) -> App:
        """As `for_reading`, for what is read through the app's handles."""
        app = self.connect()
        app.close()
        app.configure(limits={})  # A handle would store them.
        check_current(app.backend.store)
        return app

    def for_setting(self) -> App:
        """Connect to set up a queue. That may create a store, but only one that was named."""
        app = self.connect()
        store = app.backend.store
        if not (self.app or self.store or variable("JOBYARD_STORE")):
            check_exists(store)
        elif not store.admin.version():
            print_note(f"creating a store at {store.location} (namespace {store.namespace})")
        return app


def check_exists(store: Store) -> int:
    """Refuse a store that has no schema, and otherwise return the schema's version."""
    if not (version := store.admin.version()):
        raise ConfigurationError(
            f"there is no store at {store.location} (namespace {store.namespace}). "
            "Check --store, --namespace and --app, or create it with jobyard migrate"
        )
    return version


def check_current(store: Store) -> None:
    if (version := check_exists(store)) < SCHEMA_VERSION:
        raise ConfigurationError(
            f"{store.location} has schema version {version}, and this release reads version "
            f"{SCHEMA_VERSION}. Stop the older processes, and run jobyard migrate --namespace "
            f"{store.namespace}"
        )


DEFAULT_STORE = StoreFlags()
DEFAULT_TARGET = Target()
