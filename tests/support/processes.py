"""Servers as child processes on loopback."""

import contextlib
import glob
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]

# Each of pytest's processes goes through a range of its own.
_FIRST_PORT = 10_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw20")[2:]) % 22)
_ports = itertools.cycle(random.sample(range(_FIRST_PORT, _FIRST_PORT + 1000), 1000))


def missing(what, fix="`make servers` installs it"):
    """Skip on a laptop, and fail in CI."""
    message = f"{what} is not installed; {fix}"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def chromium():
    """The headless build takes half the processor time of the whole browser."""
    found = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    return found or missing("Chromium")


def free_port():
    """It is below those that the system gives to connections, one of which could take it first."""
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def _read_for_threads(pid, name):
    """The text of that file in /proc for each thread that has not ended meanwhile."""
    texts = []
    for path in glob.glob(f"/proc/{pid}/task/*/{name}"):
        with contextlib.suppress(OSError):
            texts.append(Path(path).read_text())
    return texts


def children(pid):
    return [int(child) for text in _read_for_threads(pid, "children") for child in text.split()]


def family(pid):
    """A process and its descendants."""
    return [pid, *(one for child in children(pid) for one in family(child))]


def is_alive(pid):
    """A zombie is not: a container may have nobody to reap it."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def has_running_thread(pid):
    states = {text.rpartition(") ")[2][:1] for text in _read_for_threads(pid, "stat")}
    return bool(states - {"T", "t", "Z", "X"})


class Server:
    """`is_ready()` may raise while the server is starting. `options` go to `Popen`."""

    def __init__(self, command, folder, is_ready, **options):
        self.command, self.folder, self.is_ready, self.options = command, folder, is_ready, options
        self.log = Path(folder, "server.log")
        self.process = None

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, stdout=log, stderr=log, **self.options
            )
        try:
            wait_until(self._answers, f"{self.command[0]} to start", deadline=120)
        except BaseException:
            self.kill()
            raise
        return self

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()[-3000:]
        with contextlib.suppress(Exception):
            return self.is_ready()

    def signal_all(self, number):
        for pid in family(self.process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self):
        if self.process and self.process.poll() is None:
            self.signal_all(signal.SIGKILL)
            self.process.wait()

    def freeze(self):
        """A signal stops a process only once one of its threads has had a turn to see it."""

        def has_stopped():
            self.signal_all(signal.SIGSTOP)  # Again, for a child that was forked meanwhile.
            return not any(map(has_running_thread, family(self.process.pid)))

        wait_until(has_stopped, "the server to stop")

    def thaw(self):
        self.signal_all(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
