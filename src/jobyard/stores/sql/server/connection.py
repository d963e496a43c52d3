"""One connection to a server, and the ways in which a statement on it fails."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic

from jobyard.stores.contract import CALL_DEADLINE
from jobyard.stores.transactional.tables import Collision

CONNECT_TIME = 2
"""The least time, in seconds, that an attempt to connect is given."""

FROZEN_AFTER = 4
"""Seconds after which a server ends the transaction of a silent client, and so frees its locks."""


class Lost(Exception):
    """The connection is of no more use. Another one may be."""


class Refused(Exception):
    """The server will not let this user into this database."""


class Locked(Collision):
    """A statement gave up waiting for a lock."""


class SchemaGone(Exception):
    """The tables have been dropped."""


class Connection(ABC):
    """It is used by one thread at a time, and raises no error of its driver."""

    may_have_committed = False
    """Set as a commit is sent."""

    @abstractmethod
    def roll_back(self) -> None:
        """End any transaction, or raise `Lost`."""

    @abstractmethod
    def close(self) -> None:
        """Never waits, and never raises."""

    @abstractmethod
    def is_being_served(self, deadline: float) -> bool:
        """Ask, over another connection, whether the server is at work on this one's statement."""

    def await_server(self, is_ready: Callable[[float], object], deadline: float | None) -> None:
        """Wait until `is_ready(seconds)`: to the deadline, or for as long as the server works.

        Silence alone does not tell a long statement from a frozen server or a stalled network.
        """
        while deadline is None:
            give_up = monotonic() + CALL_DEADLINE
            if is_ready(CALL_DEADLINE - CONNECT_TIME - 0.5):
                return
            if not self.is_being_served(give_up):
                deadline = give_up
        if not is_ready(max(0, deadline - monotonic())):
            raise Lost("the server does not answer")
