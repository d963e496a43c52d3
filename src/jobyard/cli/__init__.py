"""The `jobyard` command. Each command's module is imported only when it is run."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import cyclopts

from jobyard import __version__
from jobyard.model.errors import JobyardError

# Each command has the place of its code, and a summary that --help shows without importing that.
_COMMANDS = {
    "worker": ("worker:worker", "Run jobs."),
    "serve": ("serve:serve", "Run the HTTP and gRPC service, the dashboard and a worker."),
    "map": ("map:map_lines", "Run a function over every item of a file."),
    "enqueue": ("enqueue:enqueue", "Add a job."),
    "jobs": ("jobs:jobs", "List, show, signal, retry, cancel or remove jobs, or run them now."),
    "queues": ("queues:queues", "List, pause, resume or limit queues."),
    "groups": ("groups:groups", "List, show, pause, resume or limit the groups of a queue."),
    "tasks": ("tasks:tasks", "Show each task's throughput, failures, run time and waiting time."),
    "workers": ("workers:workers", "List the workers that are running."),
    "schedules": ("schedules:schedules", "List, add, pause, resume or remove schedules."),
    "spool": ("spool:spool", "Send on the jobs that wait in a spool file."),
    "copy": ("copy:copy", "Copy a namespace to another store."),
    "migrate": ("doctor:migrate", "Create the store's schema, or bring it up to date."),
    "doctor": (
        "doctor:doctor",
        "Check the store, workers, broker and spool, and say what to fix.",
    ),
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    cli = cyclopts.App(
        name="jobyard",
        help="Background jobs for Python.",
        version=__version__,
        config=cyclopts.config.Env("JOBYARD_", command=False),
        default_parameter=cyclopts.Parameter(negative=()),
    )
    for name, (place, summary) in _COMMANDS.items():
        cli.command(f"{__name__}.{place}", name=name, help=summary)
    try:
        code = cli(arguments, print_error=False, exit_on_error=False, result_action="return_value")
        sys.stdout.flush()
    except cyclopts.CycloptsError as error:
        _fail(" ".join(str(error).split()), 2)
    except JobyardError as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # A reader such as `head` has left. The flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    sys.exit(code or 0)


def _fail(message: str, code: int) -> NoReturn:
    from jobyard.cli.output import print_note

    print_note(message)
    sys.exit(code)
