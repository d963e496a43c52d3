"""How a worker and its runners find the app."""

import subprocess
import sys

import pytest

from jobyard.worker.standalone import usable_cores
from tests.support.waiting import DEADLINE

MOVING = """
import os
from jobyard import App

os.chdir(os.path.dirname(os.path.abspath(__file__)))
app = App("sqlite:///jobs.db")

@app.task
def where():
    print("ran in", os.getcwd())

where.using(id="only").enqueue()
"""


def burst(target, folder):
    command = [sys.executable, "-m", "jobyard", "worker", target, "--burst"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=DEADLINE)


@pytest.mark.parametrize("target", ["code/moving.py", "code_alias:app"])
def test_an_app_may_change_the_folder_as_it_is_imported(tmp_path, target):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/moving.py").write_text(MOVING)
    (tmp_path / "code_alias.py").write_text(
        "import sys; sys.path.insert(0, 'code')\nfrom moving import app"
    )
    ran = burst(target, tmp_path)
    assert (ran.returncode, ran.stdout) == (0, f"ran in {tmp_path / 'code'}\n"), ran.stderr


@pytest.mark.parametrize("target", ["", "./tasks"])
def test_a_target_that_names_no_module_is_refused(tmp_path, target):
    ran = burst(target, tmp_path)
    assert ran.returncode == 1
    assert ran.stderr == f"jobyard: expected module:attribute or file.py, not {target!r}\n"


def test_the_default_number_of_processes_heeds_a_containers_quota(tmp_path):
    file = tmp_path / "cpu.max"
    unlimited = usable_cores(file)
    for text, cores in (("max 100000", unlimited), ("50000 100000", 1), ("9999999 1", unlimited)):
        file.write_text(f"{text}\n")
        assert usable_cores(file) == cores
