import math
import time

DEADLINE = 60
"""Generous, since tests share their machine. Only a failure ever waits this long."""


def wait_until(condition, what=None, deadline=DEADLINE):
    """Return the first true value of `condition()`.

    A costly condition is tried less often, so that it leaves the cores to what it waits for.
    """
    end = time.monotonic() + deadline
    pause, cost = 0.01, math.inf
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < end, f"gave up waiting for {what or condition.__qualname__}"
        cost = min(cost, time.monotonic() - began)
        time.sleep(max(pause, min(5 * pause, 8 * cost)))
        pause = min(0.1, pause * 1.3)
