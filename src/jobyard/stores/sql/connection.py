"""One connection to a server, and the ways in which a statement on it fails."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from time import monotonic

from jobyard.stores.contract import CALL_DEADLINE
from jobyard.stores.rules.database import Collision

CONNECT_TIME = 2
"""The least time, in seconds, that an attempt to connect is given."""

FROZEN_AFTER = 4
"""Seconds after which a server ends the transaction of a silent client, and so frees its locks."""

GRANT_FIX = (
    "Run jobyard migrate as a user who may create and alter tables, and GRANT SELECT, INSERT, "
    "UPDATE, DELETE on its four tables to this one"
)


class Lost(Exception):
    """The connection is of no more use. Another one may be."""


class StandbyAway(Lost):
    """The server has the commit, and goes on waiting for a standby to confirm it."""

    def __str__(self) -> str:
        return "commits are waiting for a synchronous standby that does not answer"


class Activity(Enum):
    """What a server is doing with a statement that it has not answered."""

    WORKING = auto()
    AWAITING_STANDBY = auto()
    UNKNOWN = auto()


class AccessDenied(Exception):
    """The server will not let this user into this database."""


class Locked(Collision):
    """A statement gave up waiting for a lock."""


class Connection(ABC):
    """It is used by one thread at a time, and raises no error of its driver."""

    may_have_committed = False
    """Set as a commit is sent."""
    is_broken = False
    """It was lost after it had given the answer that mattered."""

    @abstractmethod
    def roll_back(self) -> None:
        """End any transaction, or raise `Lost`."""

    @abstractmethod
    def close(self) -> None:
        """Never waits, and never raises."""

    @abstractmethod
    def activity(self, deadline: float) -> Activity:
        """Ask over another connection."""

    @abstractmethod
    def others_await_standby(self) -> bool:
        """Whether any commit of this user has waited over a second for a synchronous standby."""

    def await_server(self, is_ready: Callable[[float], object], deadline: float | None) -> None:
        """Wait until `is_ready(seconds)`: to the deadline, or for as long as the server works.

        Silence alone does not tell a long statement from a frozen server or a stalled network.
        """
        activity = Activity.UNKNOWN
        while deadline is None:
            give_up = monotonic() + CALL_DEADLINE
            if is_ready(CALL_DEADLINE - CONNECT_TIME - 0.5):
                return
            if (activity := self.activity(give_up)) is not Activity.WORKING:
                deadline = give_up
        if not is_ready(max(0, deadline - monotonic())):
            if activity is Activity.AWAITING_STANDBY:
                raise StandbyAway
            raise Lost("the server does not answer")
