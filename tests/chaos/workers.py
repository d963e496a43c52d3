"""The campaign's processes."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

from tests.chaos import rules
from tests.support.processes import family
from tests.support.proxy import Proxy
from tests.support.waiting import DEADLINE

_DISTANCE = 0.002
"""Seconds by which a server's replies are late."""


class Client:
    """A process that uses the store, through a proxy of its own if that is a server."""

    def __init__(self, role, arguments, backend, env):
        self.role, self._arguments, self.env = role, arguments, dict(env)
        self.proxy = Proxy(backend.port, _DISTANCE) if hasattr(backend, "port") else None
        if self.proxy:
            self.env["JOBYARD_STORE"] = self.proxy.url(env["JOBYARD_STORE"])
        with open(os.path.join(env["CHAOS_FOLDER"], f"{role}.log"), "a") as log:
            self.log_reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
        self.turn = threading.Lock()
        """It suffers one fault at a time."""
        self._processes = []
        self.start()

    def start(self):
        """Start a process, which takes the place of any that there was."""
        self.name = f"{self.role}.{len(self._processes) + 1}"
        log = self.log_reader.stdin
        self.process = subprocess.Popen(
            [sys.executable, "-m", *self._arguments],
            env=self.env | {"CHAOS_WORKER": self.name},
            cwd=self.env["CHAOS_FOLDER"],
            stdout=log,
            stderr=log,
        )
        self._processes.append(self.process)

    def family(self):
        return family(self.process.pid) if self.process.poll() is None else []

    def close(self):
        for process in self._processes:
            send(family(process.pid) if process.poll() is None else [], signal.SIGKILL)
            process.wait()
        self.log_reader.stdin.close()
        self.log_reader.kill()
        self.log_reader.wait()
        if self.proxy:
            self.proxy.close()


def worker(name, app, backend, env):
    queues = [word for queue in rules.QUEUES for word in ("-q", queue)]
    arguments = ["jobyard", "worker", app, "--processes", "1", *queues]
    return Client(name, arguments, backend, env)


def producer(name, seed, share, backend, env):
    return Client(name, ["tests.chaos.producer", name, str(seed), str(share)], backend, env)


def exit_of(process):
    """Wait for it. Returns what was wrong with its ending, if anything was."""
    try:
        status = process.wait(DEADLINE)
    except subprocess.TimeoutExpired:
        return "did not end"
    # A worker that was only just restarted has yet to catch SIGTERM.
    return status not in (0, -signal.SIGTERM) and f"ended with status {status}"


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
