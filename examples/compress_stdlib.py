"""Hash and compress every source file of this Python's standard library, one job a file.

python examples/compress_stdlib.py
"""

import hashlib
import subprocess
import sys
import sysconfig
import tempfile
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

from jobyard import App

app = App()


@dataclass
class Digest:
    sha256: str
    size: int
    compressed: int


@app.task
def digest(path: Path) -> Digest:
    data = path.read_bytes()
    return Digest(hashlib.sha256(data).hexdigest(), len(data), len(zlib.compress(data, 9)))


def source_files() -> list[Path]:
    library = Path(sysconfig.get_path("stdlib"))
    return [path for path in library.rglob("*.py") if "site-packages" not in path.parts]


def main(store: str) -> None:
    app.configure(store)
    began = time.monotonic()
    jobs = app.enqueue_many(digest.spec(path) for path in source_files())

    # A worker with one process per core. --burst draws a progress bar and exits when all is done.
    worker = ["jobyard", "worker", __file__, "--store", store, "--burst"]
    subprocess.run([sys.executable, "-m", *worker], check=True)

    digests = [job.result() for job in jobs]
    size, compressed = sum(d.size for d in digests), sum(d.compressed for d in digests)
    print(f"{len(digests):,} files, {len({d.sha256 for d in digests}):,} of them distinct")
    print(f"{size:,} bytes compress to {compressed:,} ({compressed / size:.0%})")
    print(f"{time.monotonic() - began:.1f} seconds")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"sqlite:///{folder}/demo.db")
