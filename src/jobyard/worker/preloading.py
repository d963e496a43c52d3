"""What an import has left behind that forked runners could not use, or could not safely share."""

import contextlib
import ctypes
import fcntl
import gc
import io
import os
import socket
import sqlite3
import stat
import sys
import threading
import weakref
from multiprocessing.connection import Connection


class Imported:
    """Make it just before the fork."""

    def __init__(self) -> None:
        if django_db := sys.modules.get("django.db"):  # Each runner connects again.
            django_db.connections.close_all()
        self._threads = _thread_names()
        everything = gc.get_objects()
        self._finalizers = [one for one in everything if type(one) is weakref.finalize]
        self._databases = [one for one in everything if issubclass(type(one), sqlite3.Connection)]
        self._channels = [one for one in everything if type(one) is Connection]
        kinds = {id(type(one)): type(one) for one in everything}  # A class may have no hash.
        cleaning = {key for key, kind in kinds.items() if _cleans_up(kind)}
        self._cleaners = [one for one in everything if id(type(one)) in cleaning]

    def hazards(self) -> list[str]:
        """Call it in the child, where a library that expects forks has put things right."""
        has_pipe = any(not one.closed for one in self._channels) or any(map(_is_own_pipe, _fds()))
        return [
            *(f"the thread {name}" for name in sorted(self._threads - _thread_names())),
            *(f"a connection to {peer}" for peer in _peers()),
            *("an SQLite connection" for one in self._databases if _is_open(one)),
            *["a pipe, such as that of a process pool or a subprocess"] * has_pipe,
        ]

    def leave_cleaning_to_parent(self) -> None:
        """Or a runner's exit would delete a temporary file or folder that the others are using."""
        for finalizer in self._finalizers:
            finalizer.detach()
        # A reference that is never given up keeps them from being finalised.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._cleaners))


def _cleans_up(kind: type) -> bool:
    has_finaliser = any("__del__" in vars(base) for base in kind.__mro__)
    return has_finaliser and not issubclass(kind, io.IOBase)


def _fds() -> list[int]:
    return sorted({*map(int, os.listdir("/dev/fd"))} - {0, 1, 2})


def _is_own_pipe(fd: int) -> bool:
    """Whether this process has made it and reads it. One that it was given is inheritable."""
    with contextlib.suppress(OSError):  # The listing's own descriptor has gone.
        is_read = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
        return is_read and stat.S_ISFIFO(os.fstat(fd).st_mode) and not os.get_inheritable(fd)
    return False


def _thread_names() -> set[str]:
    threads = (one for one in threading.enumerate() if one is not threading.current_thread())
    return {one.name for one in threads if not one.name.startswith("jobyard-")}


def _peers() -> list[str]:
    """Of the connected streams. Two processes on one would read each other's answers."""
    peers = []
    for fd in _fds():
        with contextlib.suppress(OSError):  # It is no socket, or it is not connected.
            one = socket.socket(fileno=fd)
            try:
                if one.type == socket.SOCK_STREAM and (peer := one.getpeername()):
                    peers.append(f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else str(peer))
            finally:
                one.detach()
    return peers


def _is_open(connection: sqlite3.Connection) -> bool:
    try:
        return connection.total_changes >= 0
    except sqlite3.ProgrammingError:
        return False
