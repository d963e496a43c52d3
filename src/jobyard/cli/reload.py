"""`jobyard worker --reload`: the same command as a child, restarted when the code changes."""

import contextlib
import os
import signal
import subprocess
import sys
import time

from jobyard.worker.logs import log

_EVERY = 0.5


def run_and_reload() -> None:
    words = [word for word in sys.orig_argv[1:] if word.partition("=")[0] != "--reload"]
    environment = {name: value for name, value in os.environ.items() if name != "JOBYARD_RELOAD"}
    stopping = False

    def start() -> subprocess.Popen[bytes]:
        # The child has its own session, so that Ctrl-C reaches it only once, through `stop`.
        return subprocess.Popen([sys.executable, *words], env=environment, start_new_session=True)

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True
        child.terminate()

    seen, child = _sources(), start()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, stop)
    # A child that cannot import the app has said why, and is started again at the next edit.
    while not stopping:
        time.sleep(_EVERY)
        if (sources := _sources()) != seen:
            log.info("the code has changed; restarting")
            seen = sources
            child.terminate()
            child.wait()
            child = child if stopping else start()
    child.wait()


def _sources() -> dict[str, float]:
    found = {}
    for folder, inner, files in os.walk("."):
        skip = "pyvenv.cfg" in files
        inner[:] = [] if skip else [n for n in inner if n[0] != "." and n != "node_modules"]
        for path in (os.path.join(folder, name) for name in files if name.endswith(".py")):
            with contextlib.suppress(FileNotFoundError):
                found[path] = os.stat(path).st_mtime
    return found
