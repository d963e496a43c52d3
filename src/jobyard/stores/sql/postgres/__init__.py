"""The PostgreSQL dialect, for `postgresql://` and `postgres://`."""

from jobyard.stores.sql.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
