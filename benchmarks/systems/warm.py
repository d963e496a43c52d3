"""For trials in which the worker runs beside the producer."""

import os
from time import sleep

from benchmarks.probe import OPT


def warm_up(one):
    """Return once the worker has run a job, so that its start is not timed."""
    if not OPT.get("beside"):
        return
    one(-1)
    while not os.path.exists("warm.json"):
        sleep(0.01)
