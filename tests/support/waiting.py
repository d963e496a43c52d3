import time

DEADLINE = 60
"""Generous, since tests share their machine. Only a failure ever waits this long."""


def wait_until(condition, what=None, deadline=DEADLINE):
    """Return the first true value of `condition()`."""
    end = time.monotonic() + deadline
    pause = 0.01
    while not (value := condition()):
        assert time.monotonic() < end, f"gave up waiting for {what or condition.__qualname__}"
        time.sleep(pause)
        pause = min(0.1, pause * 1.3)
    return value
