"""The start of a runner process."""

import atexit
import contextlib
import fcntl
import gc
import io
import os
import pkgutil
import signal
import sys
from typing import Any

from msgspec import Struct, json

from jobyard.client.parts import AppParts
from jobyard.model.errors import JobyardError
from jobyard.model.names import storable
from jobyard.worker import isolation, wire
from jobyard.worker.execution import RunnerSettings
from jobyard.worker.logs import Logging
from jobyard.worker.recycling import Recycling

LAUNCH_VARIABLE = "JOBYARD_RUNNER"
"""The environment carries the launch, since a command line would show a URL's password."""


class Launch(Struct, frozen=True):
    """How a runner process gets the same app as its supervisor."""

    target: str
    logging: Logging = Logging()
    stdout_to_stderr: bool = False
    is_batch: bool = False
    """Its failures go into its output, and there is no other worker to leave a job for."""
    factory: str = "jobyard.worker.loading:load_app"
    """The runner gets its app by calling this function as `factory(target, **arguments)`."""
    arguments: dict[str, Any] = {}
    recycling: Recycling = Recycling()


class Start(Struct):
    launch: Launch
    settings: dict[str, str | None]
    path: list[str]
    shared: bool
    ends: wire.Ends
    lifeline: int
    supervisor_started_at: int


def main() -> None:
    start = json.decode(os.environ.pop(LAUNCH_VARIABLE), type=Start)
    attach(start.ends, start.lifeline)
    sys.path[:] = start.path
    isolation.install()
    try:
        with start.launch.logging.around_import():
            factory = pkgutil.resolve_name(start.launch.factory)
            app = factory(start.launch.target, **start.launch.arguments)
        app.backend.override(start.settings)
        _ = app.backend.store  # A task may change the folder that a relative path starts from.
    except JobyardError as error:
        wire.send_report(start.ends.reports, 0, wire.BROKEN, storable(str(error), 2000))
        sys.exit(1)
    freeze_objects()
    serve(app, start.launch, start.ends, start.shared, start.supervisor_started_at)


def freeze_objects() -> None:
    """Spare collections all that is loaded, until the exit, when a module's files must flush."""
    gc.freeze()
    atexit.register(_flush_files)


def _flush_files() -> None:
    """Python does not close a module's file while a daemon thread can still reach it."""
    gc.unfreeze()
    for one in gc.get_objects():
        if type(one) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):  # It is closed already.
                one.flush()


def attach(ends: wire.Ends, lifeline: int) -> None:
    """Tie this process, the leader of its own group, to the supervisor."""
    for fd in (*ends, lifeline):
        os.set_inheritable(fd, False)
    _die_with_supervisor(lifeline)
    _leave_shutdown_to_supervisor()


def serve(app: AppParts, launch: Launch, ends: wire.Ends, shared: bool, loaded_at: int) -> None:
    settings = RunnerSettings(True, code_loaded_at=loaded_at, recycling=launch.recycling or None)
    app.registry.worker_hooks.on_runner_start()
    if launch.is_batch:
        settings = RunnerSettings(owns_process=True, logs_failures=False)
    if shared:
        from jobyard.worker.shared_runner import SharedRunner, run_loop

        run_loop(SharedRunner(app, ends, settings).serve())
    else:
        from jobyard.worker.serial_runner import SerialRunner

        SerialRunner(app, ends, settings).serve()


def _die_with_supervisor(lifeline: int) -> None:
    """When the supervisor's end closes, the kernel signals this process and its subprocesses.

    On Linux that needs no Python code to run, so it also ends a job that holds the GIL.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(lifeline, 1)
    except BlockingIOError:
        return
    sys.exit(1)  # It had closed already.


def _leave_shutdown_to_supervisor() -> None:
    """A service manager may send SIGTERM to every process at once."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
