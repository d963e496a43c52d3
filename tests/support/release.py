"""The code of release 0.1, taken from git."""

import compileall
import subprocess
from pathlib import Path

from tests.support.processes import ROOT, missing

RELEASE, COMMIT = "0.1", "2a8b7b0"


def has_release():
    """A shallow clone or a source archive lacks it."""
    return not subprocess.run(
        ["git", "cat-file", "-e", COMMIT], cwd=ROOT, capture_output=True
    ).returncode


def require_release():
    if not has_release():
        missing(f"Release {RELEASE}", "it is in the history of a full clone")


def unpack_release(folder, *paths):
    """Put its source, and any other `paths`, in the folder. Returns the source's own folder."""
    require_release()
    archive = subprocess.check_output(["git", "archive", COMMIT, "src", *paths], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    # Where Python is told to write no bytecode, each process would compile it again.
    compileall.compile_dir(Path(folder, "src"), quiet=1)
    return Path(folder, "src")
