"""Jobs that do something. Their workers have several processes, so they count in a file."""

import os
import time

from benchmarks.probe import OPT

LOAD = OPT["load"]
TEXT = "x" * 100_000 if LOAD == "arguments" else ""

_ledger = os.open("ended.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def work(i, text):
    assert len(text) == len(TEXT)
    if LOAD == "cpu":
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            sum(range(200))
    elif LOAD == "io":
        time.sleep(0.020)
    os.write(_ledger, f"{i} {time.monotonic()}\n".encode())
