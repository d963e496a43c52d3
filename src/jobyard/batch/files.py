"""One run of `jobyard map`, from an input to an output."""

import contextlib
import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from msgspec import Struct, json

from jobyard.batch.arguments import error_at
from jobyard.batch.engine import Engine
from jobyard.batch.formats import open_source
from jobyard.batch.function import MapOptions, code_digest, full_name, load_function
from jobyard.batch.locations import FileError, Location
from jobyard.batch.output import Output, ResumableOutput, Run, digest_of
from jobyard.batch.reading import ReadOptions
from jobyard.batch.records import new_run_id
from jobyard.batch.source import Shard
from jobyard.batch.status import REPORT_EVERY, Counts, Pushgateway, append_status, repeating
from jobyard.model.errors import ConfigurationError, InvalidJob
from jobyard.model.names import storable


class RunSettings(Struct, frozen=True, kw_only=True):
    """What the command line says of a run's files."""

    input: Location
    output: Location
    status: Location | None
    metadata: Location | None
    shard: Shard
    reading: ReadOptions
    restart: bool
    retry_failed: bool
    meta: dict[str, Any]
    pushgateway: str | None

    def __post_init__(self) -> None:
        if self.restart and self.retry_failed:
            raise ConfigurationError("give --restart or --retry-failed, not both")
        names = ("input", "output", "status", "metadata")
        given = {name: location for name in names if (location := getattr(self, name))}
        for one, other in itertools.combinations(given, 2):
            if given[one].is_same_file(given[other]):
                raise ConfigurationError(f"--{one} and --{other} are the same file, {given[one]}")
        for name in given.keys() - {"input"} if self.input.is_standard else ():
            if given[name].is_stdin():
                raise ConfigurationError(f"stdin and --{name} are the same file, {given[name]}")
        for name in given.keys() & {"status", "metadata"}:
            if given[name].is_standard:
                raise ConfigurationError(f"stdout is for results; use --{name} /dev/stderr")


class FileRun:
    """A run over a file. Entering it makes every check that can be made before an item runs."""

    def __init__(self, target: str, options: MapOptions, given: RunSettings, stdout: int) -> None:
        """`stdout` is the descriptor that an output of `-` stands for."""
        if ".py:" in target:  # Importing the file may change the current folder.
            target = os.path.abspath(target)
        self._settings, self._function = given, load_function(target)
        self.engine = Engine(self._function, target, options)
        name, reading = full_name(target), given.reading
        self._reporters: list[Callable[[Counts], None]] = []
        if given.pushgateway:
            self._reporters.append(Pushgateway(given.pushgateway, name, given.shard))
        if given.status:
            self._reporters.append(partial(append_status, given.status))
        code, columns = code_digest(self._function), digest_of(reading.columns)
        run = Run(new_run_id(), name, code, given.shard, columns=columns, decimal=reading.decimal)
        kind = Output if given.output.is_stream else ResumableOutput
        self.output = kind(given.output, run, stdout)
        self._writing = partial(given.output.explaining, "write")
        self._shown_notes: set[str] = set()
        self._input_error: FileError | None = None

    def __enter__(self) -> Self:
        given, signature = self._settings, self.engine.signature
        with contextlib.ExitStack() as stack:
            for location in filter(None, (given.status, given.metadata)):
                with location.explaining("write"):
                    location.check_writable()
            stack.callback(self.output.close)
            with self._writing():
                begun_as = self.output.inspect(given.restart, given.retry_failed)
            self._source = open_source(
                given.input, given.reading, self._function, signature, begun_as
            )
            stack.callback(self._source.close)
            with self._writing():
                self.output.open(self._source)
            self._write_metadata_and_status()
            for report in self._reporters:
                stack.enter_context(repeating(partial(self._report_counts, report), REPORT_EVERY))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _write_metadata_and_status(self) -> None:
        if metadata := self._settings.metadata:
            line = json.encode({**self._settings.meta, "id": self.output.run.id}, order="sorted")
            with metadata.explaining("write"):
                metadata.write(line + b"\n")
        if status := self._settings.status:
            with status.explaining("write"):
                status.write(b"", append=self.output.is_resumed)

    def _report_counts(self, report: Callable[[Counts], None]) -> None:
        report(self.counts())

    def new_notes(self) -> list[str]:
        """Return the notes on how the input is read that the user has not yet been shown."""
        notes = [*self._source.reader.notes.values()]  # Another thread may add to them.
        notes = [note for note in notes if note not in self._shown_notes]
        self._shown_notes.update(notes)
        return notes

    def counts(self) -> Counts:
        output, seen = self.output, self._source.seen
        total = output.run.shard.share_of(seen.items)
        return Counts(output.succeeded, output.failed, total, seen.is_all)

    def run(self) -> bool:
        """Run the items, and return whether all have ended. If so, the caller calls `finish`."""
        engine, output = self.engine, self.output
        with contextlib.closing(engine.start(output.run.id)):
            engine.spawn(self._feed)
            for lines, failed in iter(engine.take, None):
                if lines:
                    with self._writing():
                        output.write(lines, failed, self._source.taken)
            if self._input_error and not engine.is_stopping:
                raise self._input_error
            # Ctrl-C also ends the program that feeds a pipe, which looks like the end of input.
            return engine.is_complete and not engine.is_stopping

    def finish(self) -> None:
        """Compress and upload the output. If this is interrupted, the next run does it again."""
        with self._writing():
            self.output.finish(self._source.seen)

    def _feed(self) -> None:
        try:
            self._submit_items()
        except FileError as error:  # The items before the fault are sound, so they get to finish.
            self._input_error = error
            self.engine.wait_for_signals()
        self.engine.end_input()

    def _submit_items(self) -> None:
        engine, read, is_needed = self.engine, self._source.reader.arguments, self.output.is_needed
        # Ctrl-C may cut a pipe in the middle of a line, and that half must not become an item.
        self._source.text.before_unended_line = engine.wait_for_signals
        for index, number, cells in self._source:
            if not is_needed(index):
                continue
            if not engine.has_room():
                engine.wait_for_room()
            if engine.is_stopping:
                return
            self._source.mark_taken()
            try:
                engine.submit(index, read(cells))
            except InvalidJob as error:
                engine.reject(index, storable(error_at(number, error), 2000))
