"""A program that follows the manual of release 0.1 still works."""

import subprocess
import sys

import pytest

from tests.support.processes import ROOT
from tests.support.release import COMMIT, has_release, require_release
from tests.test_docs import python_of


def from_git(*words):
    return subprocess.check_output(["git", *words], cwd=ROOT, text=True)


def pages_with_examples():
    found = from_git("grep", "-l", "^```python", COMMIT, "--", "README.md", "docs")
    return [line.partition(":")[2] for line in found.splitlines()]


@pytest.mark.parametrize("page", pages_with_examples() if has_release() else ["README.md"])
def test_a_pages_examples_run_in_order(page, tmp_path):
    require_release()
    (tmp_path / "page.md").write_text(from_git("show", f"{COMMIT}:{page}"))
    (tmp_path / "page.py").write_text(python_of(tmp_path / "page.md"))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
