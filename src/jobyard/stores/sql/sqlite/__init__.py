"""The SQLite dialect, for `sqlite://` and `memory://`."""

from jobyard.stores.sql.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
