import itertools
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from datetime import date

import pytest

from jobyard import ConfigurationError, InvalidJob, JobFailed, batch
from tests.batch import functions
from tests.support.processes import children
from tests.support.waiting import DEADLINE


def test_results_are_typed_and_in_order():
    days = [date(2024, 2, day) for day in range(1, 29)]
    results = list(batch.map(functions.weekday, days, concurrency=2))
    assert [result.value for result in results] == [functions.weekday(day) for day in days]
    assert [(result.index, result.item) for result in results] == list(enumerate(days))


def test_a_failure_is_a_result(caplog):
    items = ["flaky", "fail", 7]
    flaky, fail, mistyped = batch.map(functions.misbehave, items, backoff=0, threads=True)
    assert (flaky.value, flaky.num_tries, flaky.error) == ("flaky", 3, "")
    assert "Expected `str`" in mistyped.error
    with pytest.raises(JobFailed, match="item 1 failed: Fail: for good"):
        _ = fail.value
    assert not caplog.records


def test_an_endless_iterable_is_read_a_bounded_way_ahead_and_closing_stops_the_work():
    # Only children count, since other tests' servers start processes of their own at any time.
    before, numbers = set(children(os.getpid())), itertools.count()
    with closing(batch.map(functions.async_square, numbers)) as results:
        values = [result.value for result in itertools.islice(results, 12_000)]
        assert set(children(os.getpid())) - before
    assert values == [n * n for n in range(12_000)]
    assert next(numbers) < 12_000 + 25_000
    assert set(children(os.getpid())) <= before


def test_unordered_results_do_not_wait_for_a_slow_one():
    release = threading.Event()
    results = batch.map(lambda n: n or release.wait(DEADLINE), [0, 1], threads=True, ordered=False)
    assert next(results).item == 1
    release.set()
    assert [result.item for result in results] == [0]


def test_the_iterable_is_read_on_the_callers_thread():
    with closing(sqlite3.connect(":memory:")) as database:
        rows = (n for (n,) in database.execute("VALUES (2), (3)"))
        assert [result.value for result in batch.map(functions.square, rows)] == [4, 9]


def test_an_error_in_the_iterable_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(batch.map(functions.square, (1 // n for n in (1, 0))))


def test_no_items_give_no_results():
    assert list(batch.map(functions.square, [])) == []


def test_a_function_that_processes_cannot_import_is_refused():
    with pytest.raises(ConfigurationError, match="top level of a module, or pass threads=True"):
        batch.map(lambda n: n, [1])


def test_a_generator_is_refused():
    with pytest.raises(InvalidJob, match="is a generator, so calling it would run nothing"):
        batch.map(lambda n: (yield n), [1], threads=True)


def test_an_annotation_that_would_fail_every_item_is_refused_once():
    def takes(lock: threading.Event): ...
    def gives(n: int) -> threading.Event: ...

    for function, what in [(takes, "item"), (gives, "result")]:
        with pytest.raises(ConfigurationError, match=f"the {what} of .* Event, cannot be stored"):
            batch.map(function, [1], threads=True)


@pytest.mark.parametrize(
    ("guard", "stdout", "stderr"),
    [('__name__ == "__main__"', "[2, 4]\n", ""), ("True", "", "put that under `if __name__")],
)
def test_a_script_maps_its_own_function(tmp_path, guard, stdout, stderr):
    script = tmp_path / "script.py"
    script.write_text(
        "from jobyard import batch\n"
        "def double(n):\n    return 2 * n\n"
        f"if {guard}:\n    print([result.value for result in batch.map(double, [1, 2])])\n"
    )
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=DEADLINE)
    assert (ran.stdout, ran.returncode) == (stdout, bool(stderr))
    assert stderr in ran.stderr


def test_a_script_that_abandons_the_results_still_exits():
    code = "from jobyard import batch; r = batch.map(abs, range(10**9)); print(next(r).value)"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=DEADLINE)
    assert (ran.stdout, ran.stderr, ran.returncode) == (b"0\n", b"", 0)
