"""The `connection=` side of an SQL store."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jobyard.model.records import NewJob
from jobyard.stores.transactional.store import TransactionalStore

if TYPE_CHECKING:
    from jobyard.stores.sql.within.guests import Guest
    from jobyard.stores.sql.within.steps import Visit


class SqlStore(TransactionalStore):
    """Its imports wait for their first use, since every worker and producer loads this."""

    @abstractmethod
    def _visit(self, guest: Guest) -> Visit: ...

    def add_within(self, connection: object, jobs: Sequence[NewJob]) -> list[str]:
        from jobyard.stores.sql.within.guests import guest_of

        guest = guest_of(connection)
        return guest.run(self._visit(guest).add(jobs))

    async def aadd_within(self, connection: object, jobs: Sequence[NewJob]) -> list[str]:
        from jobyard.stores.sql.within.guests import aguest_of, is_django

        if is_django(connection):  # On the thread where Django's own async calls run.
            from asgiref.sync import sync_to_async

            return await sync_to_async(self.add_within)(connection, jobs)
        guest = await aguest_of(connection)
        return await guest.arun(self._visit(guest).add(jobs))
