"""`--preload`: a copy of the supervisor, made just after the import, from which runners are forked.

The supervisor cannot fork them itself, since it soon has threads and connections. `multiprocessing`
has a fork server too, but that one would import the app a second time.

The server first says whether the import is safe to fork. A request is one byte, with the runner's
descriptors and a pipe for its status. The runner's process id comes back on that pipe, and in the
end its exit code.
"""

import contextlib
import io
import os
import select
import signal
import socket
import subprocess
import sys
from array import array
from time import monotonic, sleep
from typing import NoReturn

from jobyard.client.parts import AppParts
from jobyard.model.names import printable
from jobyard.worker import process, serial_runner, shared_runner, sources, wire  # noqa: F401
from jobyard.worker.hosts import Process, StartProcess
from jobyard.worker.logs import log
from jobyard.worker.preloading import Imported

_SHARED, _SERIAL = b"s", b"-"
_IS_SAFE, _LONGEST_GREETING = b".", 1000
_DESCRIPTORS = len(wire.Ends._fields) + 2


class ForkServer:
    def __init__(self, app: AppParts, launch: process.Launch, otherwise: StartProcess) -> None:
        """Make it before any thread or connection. If it is lost, runners start `otherwise`."""
        self._otherwise = otherwise
        self._is_lost = False
        # Opening the store now fixes a relative path, whose folder a task may change.
        app.backend.store.close()
        imported = Imported()
        self._socket, theirs = socket.socketpair()
        sys.stdout.flush()
        process.freeze_objects()  # A collection would write to every object, and so copy its page.
        if (pid := os.fork()) == 0:
            self._socket.close()
            hazards = ", ".join(imported.hazards())
            theirs.sendall(hazards.encode(errors="replace")[:_LONGEST_GREETING] or _IS_SAFE)
            if hazards:
                os._exit(0)
            imported.leave_cleaning_to_parent()
            _run_runner(app, launch, *_fork_on_request(theirs))
        theirs.close()
        self._pid = pid
        if (greeting := self._socket.recv(_LONGEST_GREETING)) != _IS_SAFE:
            left = printable(greeting.decode(errors="replace")) or "what ends a forked process"
            self._give_up(
                f"--preload is off, since runners cannot share what the import has left: {left}. "
                "Open connections and start threads and processes in an @app.resource"
            )
        self._socket.setblocking(False)

    def _give_up(self, why: str) -> None:
        self._is_lost = True
        os.waitpid(self._pid, 0)
        log.warning("%s", why)

    def start(self, ends: wire.Ends, lifeline: int, shared: bool) -> Process:
        if not self._is_lost:
            status, theirs = os.pipe()
            forked = _Forked(status)
            try:
                request = _SHARED if shared else _SERIAL
                socket.send_fds(self._socket, [request], [*ends, lifeline, theirs])
                return forked
            except ConnectionError:
                self._give_up("the process that preloaded the app has gone; runners now import it")
            finally:
                os.close(theirs)
        return self._otherwise(ends, lifeline, shared)


class _Forked:
    """A runner that is the fork server's child."""

    def __init__(self, status: int) -> None:
        os.set_blocking(status, False)
        self._status = io.FileIO(status)
        self._numbers = array("i")

    def _read(self) -> None:
        if self._status.closed:
            return
        data = self._status.read(8)
        self._numbers.frombytes(data or b"")
        if data == b"" or len(self._numbers) == 2:
            self._status.close()

    @property
    def pid(self) -> int:
        """0 until it has been forked."""
        self._read()
        return self._numbers[0] if self._numbers else 0

    def poll(self) -> int | None:
        self._read()
        if len(self._numbers) == 2:
            return self._numbers[1]
        # With the server gone there is no exit code to be had.
        return 1 if self._status.closed and not _exists(self.pid) else None

    def wait(self, timeout: float) -> int:
        give_up = monotonic() + timeout
        while (code := self.poll()) is None:
            if monotonic() > give_up:
                raise subprocess.TimeoutExpired("runner", timeout)
            sleep(0.001)
        return code

    def send_signal(self, number: int, /) -> None:
        if self.pid and self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _exists(pid: int) -> bool:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        return pid > 0 and os.getpgid(pid) == pid
    return False


def _fork_on_request(requests: socket.socket) -> tuple[list[int], bool]:
    """The server. Only its children return, with their descriptors and whether they are shared."""
    os.setsid()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    exits, on_exit = socket.socketpair()
    on_exit.setblocking(False)
    handlers = {
        number: signal.signal(number, _ignore) for number in (signal.SIGCHLD, signal.SIGTERM)
    }
    signal.set_wakeup_fd(on_exit.fileno(), warn_on_full_buffer=False)
    statuses: dict[int, int] = {}
    while True:
        readable, _, _ = select.select([requests, exits], [], [])
        if exits in readable:
            exits.recv(4096)
            _report_exits(statuses)
        if requests not in readable:
            continue
        kind, fds, _, _ = socket.recv_fds(requests, 1, _DESCRIPTORS)
        if not kind:  # The supervisor has gone.
            os._exit(0)
        with contextlib.suppress(OSError):  # The runner then counts as one that did not start.
            if (pid := os.fork()) == 0:
                break
            statuses[pid] = fds.pop()
            _report(statuses[pid], pid)
        for fd in fds:
            os.close(fd)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, handlers[signal.SIGCHLD])
    for one in (requests, exits, on_exit):
        one.close()
    for status in statuses.values():
        os.close(status)
    return fds, kind == _SHARED


def _ignore(*_: object) -> None:
    """Unlike `SIG_IGN`, it wakes the server, and leaves children to be waited for."""


def _report_exits(statuses: dict[int, int]) -> None:
    for pid in list(statuses):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            _report(statuses[pid], os.waitstatus_to_exitcode(status))
            os.close(statuses.pop(pid))


def _report(status: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(status, array("i", [number]))


def _run_runner(app: AppParts, launch: process.Launch, fds: list[int], shared: bool) -> NoReturn:
    *pipes, lifeline, status = fds
    os.setsid()
    os.close(status)
    process.attach(ends := wire.Ends(*pipes), lifeline)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A runner that is killed would lose its buffer.
        sys.stdout.reconfigure(line_buffering=True)
    # Python's own generator is seeded again at a fork. NumPy's would repeat in every runner.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    process.serve(app, launch, ends, shared, sources.STARTED_AT)
    sys.exit()
