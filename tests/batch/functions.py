"""What the tests map over their inputs. Files that they use are in the current folder."""

import asyncio
import functools
import os
import signal
import sys
import time
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from jobyard import App, Fail, current


@dataclass
class Day:
    day: date
    weekday: int


def echo(text):
    return text


def square(n: int) -> int:
    return n * n


async def async_square(n: int) -> int:
    await asyncio.sleep(0)
    return n * n


@App("memory://").task
async def task_square(n: int) -> int:
    return n * n


def power(n: "int", exponent: int) -> int:
    return n**exponent


partial_square = functools.partial(power, exponent=2)
partial_cube = functools.partial(power, exponent=3)


class Squarer:
    async def __call__(self, n: int) -> int:
        return n * n


object_square = Squarer()


def halve(x: float) -> float:
    return x / 2


def weekday(day: date) -> Day:
    return Day(day, day.weekday())


def total(numbers: list[int]) -> int:
    return sum(numbers)


def repeat(word: str, times: int) -> str:
    return word * times


def chatty(n: int) -> int:
    print("to stdout")
    os.write(1, b"to descriptor 1\n")
    return n


def logged(n: int) -> int:
    """Notes each call. Fails for multiples of 3 while `broken` exists, and waits for a gate."""
    with open("calls", "a") as calls:
        calls.write(f"{n}\n")
    while Path(f"gate-{n}").exists():
        time.sleep(0.01)
    if n % 3 == 0 and Path("broken").exists():
        raise ValueError(f"{n} is broken")
    return n * n


def misbehave(how: str) -> object:
    match how:
        case "flaky" if current().attempt < 3:
            raise ConnectionError("not yet")
        case "fail":
            raise Fail("for good \x1b[2J")
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exit":
            sys.exit(3)
        case "nan":
            return float("nan")
        case "object":
            return object()
    return how


def hang(name: str) -> None:
    with open(name, "a") as file:
        file.write(f"{os.getpid()}\n")
    time.sleep(600)


def meet(n: int) -> int:
    """Ends only once three are running at once."""
    Path(f"here-{n}").touch()
    while len(list(Path().glob("here-*"))) < 3:
        time.sleep(0.01)
    return os.getpid()


def large(n: int) -> str:
    return "x" * 1_000_000
