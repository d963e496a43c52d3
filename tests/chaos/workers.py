"""The campaign's processes."""

import contextlib
import os
import signal
import subprocess
import sys

from tests.chaos import rules
from tests.support.processes import family
from tests.support.proxy import Proxy


class Client:
    """A process that uses the store, through a proxy of its own if that is a server."""

    def __init__(self, role, arguments, backend, env):
        self.role, self._arguments, self._env = role, arguments, dict(env)
        self.proxy = Proxy(backend.port) if hasattr(backend, "port") else None
        if self.proxy:
            self._env["JOBYARD_STORE"] = self.proxy.url(env["JOBYARD_STORE"])
        self._lives = 0
        self.start()

    def start(self):
        self._lives += 1
        self.name = f"{self.role}.{self._lives}"
        folder, env = self._env["CHAOS_FOLDER"], self._env | {"CHAOS_WORKER": self.name}
        with open(os.path.join(folder, f"{self.role}.log"), "a") as log:
            command = [sys.executable, "-m", *self._arguments]
            self.process = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)

    def family(self):
        return family(self.process.pid) if self.process.poll() is None else []

    def close(self):
        send(self.family(), signal.SIGKILL)
        self.process.wait()
        if self.proxy:
            self.proxy.close()


def worker(number, app, backend, env):
    queues = [word for queue in rules.QUEUES for word in ("-q", queue)]
    arguments = ["jobyard", "worker", app, "--processes", "1", *queues]
    return Client(f"worker-{number}", arguments, backend, env)


def producer(number, seed, share, backend, env):
    name = f"producer-{number}"
    return Client(name, ["tests.chaos.producer", name, str(seed), str(share)], backend, env)


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
