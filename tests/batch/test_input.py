import contextlib
import gzip
from pathlib import Path

import pytest

from jobyard.batch.locations import FileError, Location
from jobyard.batch.source import Source


def items_of(path, data):
    path.write_bytes(data)
    with contextlib.closing(Source(Location(str(path)))) as source:
        return [(index, text) for index, _, text in source], source.seen


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeffa b\né\n",
        "a b\r\né\r\n",
        "a b\ré\r",
        "a b\né",
        "\n \n\t a b \u00a0\n\n é\n\n",
        "\ufeffa b\n\ufeffé\n",
    ],
)
def test_how_a_file_was_saved_changes_nothing(tmp_path, typed):
    clean = items_of(tmp_path / "clean.txt", "a b\né\n".encode())
    assert clean[0] == [(0, "a b"), (1, "é")]
    assert items_of(tmp_path / "typed.txt", typed.encode()) == clean
    assert items_of(tmp_path / "typed.txt.gz", gzip.compress(typed.encode())) == clean


@pytest.mark.parametrize("data", ["a\nb\n".encode("utf-16"), gzip.compress(b"a\nb\n", mtime=0)])
def test_a_file_that_is_not_text_is_refused_whole(tmp_path, data):
    with pytest.raises(FileError, match="not UTF-8 text"):
        items_of(tmp_path / "in.txt", data)


def test_a_file_that_changes_under_the_run_is_an_error(tmp_path):
    path = tmp_path / "in.txt"
    path.write_text("a\n")
    with contextlib.closing(Source(Location(str(path)))) as source:
        path.write_text("b\n")
        with pytest.raises(FileError, match="changed while"):
            list(source)


def test_no_line_of_a_changed_file_is_taken(tmp_path):
    path = tmp_path / "in.txt"
    path.write_text("old\n" * 100_000)
    taken = set()
    with contextlib.closing(Source(Location(str(path)))) as source:
        next(iter(source))
        path.write_text("new\n" * 100_001)
        with pytest.raises(FileError, match="changed while"):
            taken.update(text for _, _, text in source)
    assert taken == {"old"}


@pytest.mark.parametrize("function", ["partial_square", "object_square"])
def test_a_partial_or_a_callable_object_keeps_its_annotations(mapper, function):
    mapper.check_squares(mapper.run(function, "-n", 1, stdin=b"0\n1\n2"), 3)


@pytest.mark.parametrize(
    ("function", "lines", "results"),
    [
        ("echo", '007\n"a"\nnull', ["007", '"a"', "null"]),
        ("square", "007\n+3.0\n1.5\n1.000", [49, 9, None, None]),
        ("halve", "3\n1e3\nnan", [1.5, 500, None]),
        ("weekday", "2024-02-29\n01/02/2024", [{"day": "2024-02-29", "weekday": 3}, None]),
        ("total", "[1, 2]\n[true]", [3, None]),
    ],
)
def test_a_line_is_converted_by_the_annotation(mapper, function, lines, results):
    records = mapper.run(function, "-n", 1, stdin=lines.encode(), code=None in results)
    assert [record["result"] for record in records] == results
    for number, record in enumerate(records, 1):
        assert record["error"].startswith(f"line {number}: ") == (record["result"] is None)


def test_a_bad_line_fails_only_its_item(mapper):
    lines = [b"first", b"", b"caf\xe9", b"a\0b", b"x" * 9_000_000, b"last"]
    records = mapper.run("echo", "-n", 1, stdin=b"\n".join(lines), code=1)
    assert [(record["result"], record["error"]) for record in records] == [
        ("first", ""),
        (None, "line 3: it is not UTF-8 text"),
        (None, "line 4: it holds a NUL character"),
        (None, "line 5: it is over the limit of 4 MiB"),
        ("last", ""),
    ]


def test_json_lines_give_named_arguments(mapper):
    lines = [
        '{"times": 2.0, "word": "ab"}',
        "",
        '{"word": "ab"}',
        '{"word": "ab", "times": "2"}',
        '["ab", 2]',
        '{"word": "ab", "times": 2',
        '{"word": ' + "[" * 100_000,
        '{"word": "\\ud800", "times": 1}',
    ]
    data = "\n".join(lines).encode()
    Path("in.jsonl.gz").write_bytes(gzip.compress(data))
    for flags in (["-i", "in.jsonl.gz"], ["--jsonl"]):
        good, *bad = mapper.run("repeat", "-n", 1, *flags, stdin=data, code=1)
        assert (good["task"], good["result"]) == ({"times": 2, "word": "ab"}, "abab")
        assert [record["error"][:7] for record in bad] == [f"line {n}:" for n in range(3, 9)]
        assert "`times`" in bad[0]["error"]
        assert "Expected `int`" in bad[1]["error"]
