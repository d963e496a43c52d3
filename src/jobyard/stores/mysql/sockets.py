"""Giving PyMySQL a socket whose reads can wait for as long as the server is working.

PyMySQL's own timeout ends the connection, so it cannot be used to ask the server and wait on.
"""

import io
import select
import socket
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

AwaitServer = Callable[[Callable[[float], object]], None]
"""It returns once the function that it is given, which waits so many seconds, is true."""


def connect_watched(db: Any, await_server: AwaitServer) -> None:
    """Connect a PyMySQL connection that was made with `defer_connect`."""
    if db.unix_socket:
        # PyMySQL sends a password in the way that a local socket needs only if it has opened one.
        db.connect()
        db.close()
        raw = socket.socket(socket.AF_UNIX)
        raw.settimeout(db.connect_timeout)
        raw.connect(db.unix_socket)
    else:
        raw = socket.create_connection((db.host, db.port), db.connect_timeout)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if context := getattr(db, "ctx", None):
        db.ctx = SimpleNamespace(
            wrap_socket=lambda _, **options: _Watched(
                context.wrap_socket(raw, **options), await_server
            )
        )
    db.connect(_Watched(raw, await_server))


class _Watched:
    """A socket whose reader first calls `await_server`."""

    def __init__(self, raw: Any, await_server: AwaitServer) -> None:
        self._raw, self._await_server = raw, await_server
        self.settimeout, self.sendall, self.close = raw.settimeout, raw.sendall, raw.close

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self._raw, self._await_server), 2**16)


class _Reader(io.RawIOBase):
    def __init__(self, raw: Any, await_server: AwaitServer) -> None:
        self._raw, self._await_server = raw, await_server
        self._has_decrypted = getattr(raw, "pending", bool)
        self._poll = select.poll()
        self._poll.register(raw, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._has_decrypted():
            self._await_server(lambda seconds: self._poll.poll(seconds * 1000))
        return int(self._raw.recv_into(buffer))
