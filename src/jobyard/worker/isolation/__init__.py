"""Keeping what one job does from reaching another.

The few functions that start something, or change a setting of the process, are wrapped, so a job
that calls none of them pays nothing. Outside a job a wrapper only passes the call on.

wrapping       whose call it is
starts         threads, asyncio tasks, processes and work in executors
changes        the folder, the environment, signal handlers and the like
leftovers      one job's list of both, and what becomes of it
processes      finding and killing what a job has started
thread_pools   which job a pool's thread works for
"""

from functools import cache


@cache
def install() -> None:
    """Call before importing the app, which may bind these functions to names of its own."""
    from jobyard.worker.isolation import changes, starts

    changes.install()
    starts.install()
