"""Inserting beside callers' transactions, which may hold a unique key for as long as they like."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from itertools import groupby

from jobyard.stores.sql.server.connection import Locked
from jobyard.stores.sql.tables import SqlTables
from jobyard.stores.transactional.rows import Row


class KeyInDoubt(Exception):
    """An open transaction has added a job with the same unique key, and may yet roll back."""

    def __init__(self, follow_up_key: str | None) -> None:
        self.follow_up_key = follow_up_key


class ServerTables(SqlTables):
    waived_keys: Collection[str] = ()
    """Follow-ups that ask for one of these are added without it."""

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Send the statements that `execute` has held back."""

    @abstractmethod
    def _insert(self, rows: Sequence[Row], keys: Sequence[str]) -> None:
        """The rows hold these unique keys, for which it must not wait long."""

    def insert(self, rows: Sequence[Row]) -> None:
        for row in rows if self.waived_keys else ():
            if row.cause and row.unique_key in self.waived_keys:
                row.unique_key = None
        for follow_up_key, together in groupby(rows, lambda row: row.cause and row.unique_key):
            run = list(together)
            if keys := [row.unique_key for row in run if row.unique_key is not None]:
                self.flush()
                try:
                    self._insert(run, keys)
                    self.flush()
                except Locked:
                    raise KeyInDoubt(follow_up_key) from None
            else:
                self._insert(run, keys)
