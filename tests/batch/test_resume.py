import gzip
import signal
from pathlib import Path

import pytest

from tests.support.release import unpack_release
from tests.support.waiting import DEADLINE, wait_until

JOURNALS = {"out.jsonl": "out.jsonl", "out.jsonl.gz": "out.jsonl.gz.partial"}
either_output = pytest.mark.parametrize("output", JOURNALS)


def stalled(mapper, *flags, lines=9, journal="out"):
    """A run of ten items that has done all but item 4."""
    mapper.numbers(10)
    Path("gate-4").touch()
    process = mapper.start("logged", "-i", "in.txt", "-n", 2, *flags)
    wait_until(lambda: mapper.lines_in(journal) == lines and mapper.lines_in("calls") == 10)
    return process


@either_output
def test_kills_at_any_moment_leave_each_index_once(mapper, output):
    mapper.numbers(30_000)
    command = ("square", "-i", "in.txt", "-o", output, "-n", 1)
    for lines in (0, 1, 8_000, 16_000, 30_000):
        process = mapper.start(*command)
        wait_until(
            lambda: mapper.lines_in(JOURNALS[output]) >= lines or process.poll() is not None  # noqa: B023
        )
        process.kill()
        process.wait()
    mapper.run(*command)
    mapper.check_squares(mapper.records(output), 30_000)
    assert {path.name for path in Path().iterdir()} == {"in.txt", output, f".{output}.jobyard"}


@either_output
def test_a_torn_line_is_dropped_and_only_the_rest_is_run(mapper, output):
    journal = Path(JOURNALS[output])
    process = stalled(mapper, "-o", output, journal=journal)
    process.kill()
    process.wait()
    whole = journal.read_bytes()
    torn = mapper.parse(whole.splitlines(keepends=True)[-1])[0]["index"]
    journal.write_bytes(whole[:-1])
    Path("gate-4").unlink()
    mapper.calls()
    mapper.run("logged", "-i", "in.txt", "-o", output)
    mapper.check_squares(mapper.records(output), 10)
    assert mapper.calls() == sorted([4, torn])
    assert "8 were done earlier" in mapper.stderr
    mapper.run("logged", "-i", "in.txt", "-o", output)
    mapper.check_squares(mapper.records(output), 10)
    assert mapper.calls() == []


@either_output
def test_a_run_that_the_last_release_began_carries_on(mapper, output, tmp_path_factory):
    env, old_source = mapper.env, unpack_release(tmp_path_factory.mktemp("release"))
    mapper.env = env | {"PYTHONPATH": f"{old_source}:{env['PYTHONPATH']}"}
    process = stalled(mapper, "-o", output, journal=JOURNALS[output])
    process.kill()
    process.wait()
    assert '"jsonl":false' in Path(f".{output}.jobyard").read_text()  # Only 0.1 writes this.
    Path("gate-4").unlink()
    mapper.calls()
    mapper.env = env
    mapper.run("logged", "-i", "in.txt", "-o", output)
    mapper.check_squares(mapper.records(output), 10)
    assert mapper.calls() == [4]


def test_ctrl_c_stops_and_a_second_run_is_kept_out_meanwhile(mapper):
    process = stalled(mapper, "-o", "out")
    assert "another run is writing" in mapper.refused(
        "logged", "-i", "in.txt", "-o", "out", "--restart"
    )
    process.send_signal(signal.SIGINT)
    assert process.wait(DEADLINE) == 130
    assert b"run the same command to carry on" in process.stderr.read()
    Path("gate-4").unlink()
    mapper.run("logged", "-i", "in.txt", "-o", "out")
    records = mapper.records("out")
    mapper.check_squares(records, 10)
    assert records[4]["num_tries"] == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_run_from_stdin_carries_on(mapper, number):
    data = mapper.numbers(10)
    Path("gate-1").touch()
    process = mapper.start("logged", "-o", "out", "-n", 2)
    process.stdin.write(data[:9])  # Four lines and a part of the fifth.
    process.stdin.flush()
    wait_until(lambda: mapper.lines_in("out") == 3 and mapper.lines_in("calls") == 4)
    process.send_signal(number)
    if number == signal.SIGKILL:
        process.wait()
    Path("gate-1").unlink()
    assert process.wait(DEADLINE) in (130, -signal.SIGKILL)
    done = [record["index"] for record in mapper.records("out")]
    mapper.calls()
    for other in (data.replace(b"2", b"7"), data[:4]):
        assert "different input" in mapper.refused("logged", "-o", "out", stdin=other)
    mapper.run("logged", "-o", "out", stdin=data)
    mapper.check_squares(mapper.records("out"), 10)
    assert mapper.calls() == [n for n in range(10) if n not in done]
    assert "different input" in mapper.refused("logged", "-o", "out", stdin=data + b"10\n")


def test_half_a_line_that_ctrl_c_leaves_in_a_pipe_is_no_item(mapper):
    process = mapper.start("square", "-o", "out", "-n", 1)
    process.stdin.write(b"0\n1\n9")
    process.stdin.flush()
    wait_until(lambda: mapper.lines_in("out") == 2)
    process.send_signal(signal.SIGINT)
    process.stdin.close()
    assert process.wait(DEADLINE) == 130
    mapper.run("square", "-o", "out", stdin=b"0\n1\n2\n")
    mapper.check_squares(mapper.records("out"), 3)


def test_a_module_may_change_the_folder_as_it_is_imported(mapper):
    Path("mine.py").write_text("import os\nos.chdir('/')\ndef f(n: int): return n * n\n")
    mapper.numbers(2)
    mapper.run("mine.py:f", "-i", "in.txt", "-o", "out", "-n", 1)
    mapper.check_squares(mapper.records("out"), 2)


def test_a_changed_input_function_or_shard_is_refused(mapper):
    code = "def f(n: int):\n    return n * n\n"
    Path("mine.py").write_text(code)
    data = mapper.numbers(4)
    files = ("-i", "in.txt", "-o", "out")
    mapper.run("mine:f", *files)
    before = Path("out").read_bytes()
    assert "different function, mine.f" in mapper.refused("square", *files)
    assert "different shard, 0/1" in mapper.refused("mine:f", *files, "--shard", "1/2")
    Path("in.txt").write_bytes(data.replace(b"3", b"4"))
    assert "different input" in mapper.refused("mine:f", *files)
    Path("in.txt").write_bytes(data.replace(b"\n", b"\r\n"))
    Path("mine.py").write_text(code.replace("n * n", "n + n + 0"))
    assert "before mine.f was changed" in mapper.refused("mine:f", *files)
    Path("mine.py").write_text(code + "    # Only a comment.\n")
    mapper.run("mine.py:f", *files, "-n", 1, "--timeout", 9)
    assert Path("out").read_bytes() == before


def test_two_partials_of_one_function_are_told_apart(mapper):
    mapper.run("partial_square", "-o", "out", stdin=b"2")
    assert "different function" in mapper.refused("partial_cube", "-o", "out", stdin=b"2")


@either_output
def test_an_output_from_elsewhere_is_kept_until_restart(mapper, output):
    mapper.numbers(3)
    command = ("square", "-i", "in.txt", "-o", output)
    foreign = gzip.compress(b"precious") if output.endswith(".gz") else b"precious"
    for why in ("no run is on record", "this run did not write"):
        Path(output).write_bytes(foreign)
        before = set(Path().iterdir())
        assert why in mapper.refused(*command)
        assert (Path(output).read_bytes(), set(Path().iterdir())) == (foreign, before)
        mapper.run(*command, "--restart")
        mapper.check_squares(mapper.records(output), 3)


def test_an_empty_or_deleted_output_starts_a_new_run(mapper):
    Path("out").touch()
    mapper.run("echo", "-o", "out", stdin=b"a")
    Path("out").unlink()
    mapper.run("square", "-o", "out", stdin=b"0\n1")
    mapper.check_squares(mapper.records("out"), 2)


@either_output
def test_retry_failed_reruns_only_the_failures(mapper, output):
    mapper.numbers(8)
    command = ("logged", "-i", "in.txt", "-o", output, "--max-attempts", 1, "-n", 1)
    Path("broken").touch()
    mapper.run(*command, code=1)
    Path("broken").unlink()
    Path(output).chmod(0o600)
    mapper.calls()
    mapper.run(*command, code=1)
    assert mapper.calls() == []
    mapper.run(*command, "--retry-failed")
    assert mapper.calls() == [0, 3, 6]
    mapper.check_squares(mapper.records(output), 8)
    assert Path(output).stat().st_mode & 0o777 == 0o600


def test_retry_failed_takes_a_fixed_function(mapper):
    Path("mine.py").write_text("def f(n: int):\n    return n ** 3 // n\n")
    mapper.run("mine:f", "-o", "out", "--max-attempts", 1, stdin=b"0\n1\n2", code=1)
    Path("mine.py").write_text("def f(n: int):\n    return n * n\n")
    mapper.run("mine:f", "-o", "out", "--retry-failed", stdin=b"0\n1\n2")
    mapper.check_squares(mapper.records("out"), 3)


def test_an_output_that_is_deleted_during_the_run_is_no_success(mapper):
    process = stalled(mapper, "-o", "out")
    Path("out").unlink()
    Path("gate-4").unlink()
    assert process.wait(DEADLINE) == 1
    assert b"out was moved or deleted during the run" in process.stderr.read()


@pytest.mark.parametrize(
    ("name", "data", "state", "results"),
    [
        (
            "in.csv",
            b'text,n\r\n"a\r\nb",1\r\n\r\ncaf\xe9,2\r\n',
            '"jsonl":false,"seen":[4,2708189114,true]',
            ["text,n", "earlier", 'b",1', None],
        ),
        (
            "in.txt",
            b'{"text": "a"}\n{"text": "b"}\n',
            '"jsonl":true,"seen":[2,283557181,true]',
            ["a", "earlier"],
        ),
    ],
    ids=["lines", "jsonl"],
)
def test_a_state_of_version_1_carries_on_in_its_own_format(mapper, name, data, state, results):
    """Release 0.1 wrote these states."""
    Path("mine.py").write_text("def f(text):\n    return text\n")
    Path(name).write_bytes(data)
    Path(".out.jobyard").write_text(
        '{"id":"926461d3-b848-4c49-bd3d-aeb3071c3c92","function":"mine.f",'
        f'"code":"e3daa45f245cc91f","shard":[0,1],{state}}}'.ljust(2048)
    )
    Path("out").write_text(
        '{"index":1,"id":"926461d3-b848-4c49-bd3d-000000000001","started_at":1,"finished_at":2,'
        '"num_tries":1,"task":{"text":""},"error":"","result":"earlier"}\n{"index":0,"id'
    )
    command = ("mine:f", "-i", name, "-o", "out", "-n", 1)
    if name == "in.csv":
        refusal = mapper.refused(*command, "--format", "csv")
        assert "different input format, lines; use --restart" in refusal
    mapper.run(*command, code=None in results)
    assert "as this run was begun" in mapper.stderr
    assert [record["result"] for record in mapper.records("out")] == results
