"""The output, which is also the record of what has been done.

Results are only ever appended to a plain local file, the journal. To carry on, a run drops a
torn last line and skips the indexes that it finds there, so each ends up in it exactly once.

A plain path is its own journal. A .gz or s3:// output has one on the side, which replaces it in
one step at the end. A small state file says which run the journal belongs to, and is locked.
"""

import contextlib
import fcntl
import gzip
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from msgspec import DecodeError, Struct, json, structs

from jobyard.batch.locations import FileError, Location
from jobyard.batch.reading import DecimalMark, Format
from jobyard.batch.records import id_prefix
from jobyard.batch.source import Fingerprint, Shard, Source
from jobyard.model.errors import ConfigurationError

_STATE_SIZE = 2048
"""The state file is rewritten in place, by one write within one page, which a kill cannot tear."""
_RECORD_START = b'{"index":'
_OWNER_ONLY = 0o700


class Run(Struct, frozen=True):
    """The content of the state file, by which a later run tells whether it may carry on."""

    id: str
    function: str
    code: str
    shard: Shard
    format: Format = "lines"
    columns: str = ""
    """A digest of the `--column` options."""
    decimal: DecimalMark | None = None
    seen: Fingerprint = Fingerprint()


def digest_of(columns: tuple[str, ...]) -> str:
    return hashlib.sha256(repr(columns).encode()).hexdigest()[:16] if columns else ""


class _JournalLine(Struct, gc=False):
    index: int
    id: str
    error: str


_decode_line = json.Decoder(_JournalLine).decode


class Output:
    """An output that is only written to, such as a pipe or a device."""

    can_resume = False

    def __init__(self, location: Location, run: Run, stdout: int) -> None:
        self.location = location
        self.run = run
        self.succeeded = self.failed = 0
        self.is_resumed = False
        self._stdout = stdout
        self._done = bytearray()
        self._stack = contextlib.ExitStack()

    def inspect(self, restart: bool, retry_failed: bool) -> Format | None:
        """Return the input format of the run that will be carried on, if any. Change nothing."""
        if retry_failed:
            raise ConfigurationError("--retry-failed needs the file of an earlier run, as -o FILE")
        return None

    def open(self, source: Source) -> None:
        target = os.dup(self._stdout) if self.location.is_standard else self.location.path
        self._file: IO[bytes] = self._stack.enter_context(open(target, "wb"))  # noqa: SIM115

    @property
    def is_terminal(self) -> bool:
        return self._file.isatty()

    def is_needed(self, index: int) -> bool:
        place, shard = divmod(index, self.run.shard.of)
        return shard == self.run.shard.number and not (
            place < len(self._done) and self._done[place]
        )

    def write(self, lines: list[str], failed: int, seen: Fingerprint) -> None:
        data = "\n".join([*lines, ""]).encode()
        # A journal stays plain until `finish`.
        is_gzip = self.location.is_gzip and not self.can_resume
        self._file.write(gzip.compress(data) if is_gzip else data)
        self._file.flush()
        self.failed += failed
        self.succeeded += len(lines) - failed

    def finish(self, seen: Fingerprint) -> None:
        """Complete the output, now that every item has been written."""

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Closing repeats a failed write's error.
            self._stack.close()


class ResumableOutput(Output):
    """A file or an S3 object, which has a journal and a state file."""

    can_resume = True

    def inspect(self, restart: bool, retry_failed: bool) -> Format | None:
        location = self.location
        self._restart, self._retry_failed = restart, retry_failed
        location.check_writable()
        self._is_own_journal = not (location.is_remote or location.is_gzip)
        path = _local_path_for(location) if location.is_remote else location.path.resolve()
        self.journal = path if self._is_own_journal else path.with_name(f"{path.name}.partial")
        self._scratch = path.with_name(f".{path.name}.tmp")
        earlier = self._lock_state(path.with_name(f".{path.name}.jobyard"))
        self._results = self._stack.enter_context(contextlib.ExitStack())
        self._found = [] if restart else self._open_results(self._results)
        if self._found and earlier is None:
            raise self._refusal("already exists, and no run is on record for it")
        self._earlier = earlier if self._found else None
        if self._earlier:
            self._check_same(self._earlier)
        return self._earlier.format if self._earlier else None

    def open(self, source: Source) -> None:
        self.run = structs.replace(self.run, format=source.format)
        if self._restart:
            if self.location.exists():
                self.location.delete()
            self.journal.unlink(missing_ok=True)
        with self._results:
            if self._earlier:
                self._resume(self._earlier, source)
        self._save(source.seen)
        os.fsync(self._state)
        self._file = self._stack.enter_context(self.journal.open("ab"))

    def _lock_state(self, path: Path) -> Run | None:
        self._state = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._stack.callback(os.close, self._state)
        try:
            fcntl.flock(self._state, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigurationError(f"another run is writing {self.location}") from None
        self._stack.callback(self._drop_unused_state, path)
        # Release 0.1 had two formats, and a flag to tell them apart.
        data = os.read(self._state, _STATE_SIZE).replace(b'"jsonl":true', b'"format":"jsonl"')
        with contextlib.suppress(DecodeError):
            return json.decode(data, type=Run)
        return None

    def _drop_unused_state(self, path: Path) -> None:
        if not os.fstat(self._state).st_size:
            path.unlink()

    def _resume(self, earlier: Run, source: Source) -> None:
        """Learn what is done. Nothing is changed until all of it is known to be this run's."""
        found, prefix, retry_failed = self._found, id_prefix(earlier.id), self._retry_failed
        if earlier.format != self.run.format:
            raise self._refusal(f"was made from a different input format, {earlier.format}")
        for other in found[1:]:  # This run will replace the output, so it must be this run's.
            next(self._records(other, prefix), None)
        whole = self._count_done(found[0], prefix, retry_failed)
        if not source.matches(earlier.seen, self.is_needed):
            raise self._refusal("was made from a different input, or read it with other options")
        self.run, self.is_resumed = structs.replace(self.run, id=earlier.id), True
        if retry_failed or not (self.journal.exists() and self.journal.stat().st_size):
            self._copy_to_journal(found[0], prefix, retry_failed)
        else:
            os.truncate(self.journal, whole)

    def _open_results(self, stack: contextlib.ExitStack) -> list[IO[bytes]]:
        """Open the journal and then the output, leaving out any that is missing or empty."""
        files: list[IO[bytes]] = []
        if self.journal.exists():
            files.append(stack.enter_context(self.journal.open("rb")))
        if not self._is_own_journal and self.location.exists():
            files.append(self.location.decompressed(stack.enter_context(self.location.open())))
        return [file for file in files if file.read(1)]

    def _check_same(self, earlier: Run) -> None:
        if earlier.function != self.run.function:
            raise self._refusal(f"was made by a different function, {earlier.function}")
        fix = "--retry-failed to keep its successes, or --restart to start over"
        if earlier.code != self.run.code and not self._retry_failed:
            raise self._refusal(f"was made before {earlier.function} was changed", fix)
        if earlier.decimal != self.run.decimal and not self._retry_failed:
            raise self._refusal("was made with a different --decimal", fix)
        if earlier.shard != self.run.shard:
            raise self._refusal(f"holds a different shard, {earlier.shard}")
        if earlier.columns != self.run.columns:
            raise self._refusal("was made with a different --column")

    def _records(self, file: IO[bytes], prefix: str) -> Iterator[tuple[bytes, _JournalLine]]:
        file.seek(0)
        for number, line in enumerate(file, 1):
            is_torn = not line.endswith(b"\n")
            # A power cut can leave zeros where the last write was to go.
            if is_torn and _RECORD_START.startswith(line[: len(_RECORD_START)].rstrip(b"\0")):
                return
            try:
                record = _decode_line(line)
            except ValueError:
                record = None
            if record is None or not record.id.startswith(prefix):
                raise self._refusal(f"holds something that this run did not write, line {number}")
            yield line, record

    def _count_done(self, file: IO[bytes], prefix: str, retry_failed: bool) -> int:
        """Note which items are done, and return the length of the file without a torn line."""
        done, length = self._done, 0
        for line, record in self._records(file, prefix):
            length += len(line)
            if record.error and retry_failed:
                continue
            place = record.index // self.run.shard.of
            if place >= len(done):
                done += bytes(place + 4096 - len(done))
            if done[place]:
                raise self._refusal(f"holds index {record.index} twice")
            done[place] = True
            self.failed += bool(record.error)
            self.succeeded += not record.error
        return length

    def _copy_to_journal(self, file: IO[bytes], prefix: str, retry_failed: bool) -> None:
        with self._writing_scratch() as copy:
            for line, record in self._records(file, prefix):
                if not (record.error and retry_failed):
                    copy.write(line)
        self._scratch.replace(self.journal)

    @contextlib.contextmanager
    def _writing_scratch(self) -> Iterator[IO[bytes]]:
        with self._scratch.open("wb") as file:
            for replaced in (self.journal, self.location.path):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(replaced, self._scratch)
            yield file
            file.flush()
            os.fsync(file.fileno())

    def _refusal(self, why: str, fix: str = "--restart to replace it") -> ConfigurationError:
        return ConfigurationError(f"{self.location} {why}; use {fix}")

    def _save(self, seen: Fingerprint) -> None:
        self.run = structs.replace(self.run, seen=seen)
        os.pwrite(self._state, json.encode(self.run).ljust(_STATE_SIZE), 0)

    def write(self, lines: list[str], failed: int, seen: Fingerprint) -> None:
        if seen != self.run.seen:  # The state goes first, so that it covers all of the journal.
            self._save(seen)
        super().write(lines, failed, seen)

    def finish(self, seen: Fingerprint) -> None:
        self._save(seen)
        os.fsync(self._file.fileno())
        written = os.fstat(self._file.fileno())
        if not (self.journal.exists() and os.path.samestat(written, self.journal.stat())):
            raise FileError(f"{self.journal} was moved or deleted during the run, with its results")
        if self._is_own_journal:
            return
        if self.location.is_gzip:
            with (
                self.journal.open("rb") as journal,
                self._writing_scratch() as scratch,
                gzip.GzipFile("", "wb", compresslevel=6, fileobj=scratch) as packed,
            ):
                shutil.copyfileobj(journal, packed)
        self._check_not_taken()
        self.location.replace_with(self._scratch if self.location.is_gzip else self.journal)
        self._scratch.unlink(missing_ok=True)
        self.journal.unlink()

    def _check_not_taken(self) -> None:
        """The lock is local, so another machine may have written the output meanwhile."""
        with contextlib.ExitStack() as stack:
            try:
                if self.location.exists():
                    file = self.location.decompressed(stack.enter_context(self.location.open()))
                    next(self._records(file, id_prefix(self.run.id)), None)
            except (ConfigurationError, gzip.BadGzipFile):
                raise ConfigurationError(
                    f"{self.location} was written by something else during the run; "
                    "move it away, and run the same command to finish"
                ) from None


def _local_path_for(location: Location) -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "jobyard/map")
    folder.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
    return folder / hashlib.sha256(location.identity.encode()).hexdigest()[:32]
