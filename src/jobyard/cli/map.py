"""`jobyard map`."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from cyclopts import Parameter
from msgspec import json

from jobyard.batch.files import FileRun, RunSettings
from jobyard.batch.function import LOGGING, MapOptions
from jobyard.batch.locations import Location
from jobyard.batch.reading import DecimalMark, Format, ReadOptions
from jobyard.batch.source import Shard
from jobyard.batch.status import Counts
from jobyard.model.errors import ConfigurationError
from jobyard.model.names import printable, storable
from jobyard.model.values.text import CODEC_ERRORS
from jobyard.worker.process import freeze_objects

_GRACE = 5
_DEFAULT = MapOptions()

_ALLOW_DASH = Parameter(allow_leading_hyphen=True)
# These flags are not read from the environment, where a forgotten variable would discard results.
_Destructive = Annotated[bool, Parameter(allow_config=False, show_env_var=False)]


def map_lines(
    function: str,
    /,
    *,
    input: Annotated[str, _ALLOW_DASH, Parameter(alias="-i")] = "-",
    output: Annotated[str, _ALLOW_DASH, Parameter(alias="-o")] = "-",
    concurrency: Annotated[int | None, Parameter(alias="-n")] = None,
    threads: bool = False,
    format: Format | None = None,
    jsonl: Annotated[bool | None, Parameter(negative="--no-jsonl")] = None,
    encoding: str = "utf-8",
    column: list[str] | None = None,
    header: Annotated[bool | None, Parameter(negative="--no-header")] = None,
    delimiter: str | None = None,
    quotes: Annotated[bool, Parameter(negative="--no-quotes")] = True,
    decimal: DecimalMark | None = None,
    max_attempts: int = _DEFAULT.max_attempts,
    timeout: float | None = _DEFAULT.timeout,
    backoff: float = _DEFAULT.backoff,
    rate: float | None = None,
    shard: str = "0/1",
    restart: _Destructive = False,
    retry_failed: _Destructive = False,
    status: Annotated[str | None, _ALLOW_DASH] = None,
    metadata: Annotated[str | None, _ALLOW_DASH] = None,
    meta: list[str] | None = None,
    pushgateway: str | None = None,
) -> int:
    """Run a function over every item of a file. After an interruption, run it again to carry on.

    Parameters
    ----------
    function
        module:function or file.py:function.
    input
        A path, - for stdin, or an s3:// or http(s):// URL. It may end in .gz.
    output
        A path, - for stdout, or an s3:// URL, for the results as JSON Lines. It may end in .gz.
    concurrency
        How many items run at once. Else one per core, or 100 if async or in threads.
    threads
        Run a def in threads, not in processes.
    format
        Each line is one argument, a JSON object or a table's row. Else as the extension says.
    jsonl
        Short for --format jsonl, or for --format lines.
    encoding
        That of an input with no byte-order mark, such as windows-1252.
    column
        A heading or a number from 1 for the next parameter, or NAME=COLUMN; repeat it for more.
    header
        Whether a table has a header, where that is not evident.
    delimiter
        The character between a table's cells, where that is not evident.
    quotes
        Whether double quotes enclose a table's cells, or are ordinary text.
    decimal
        The decimal mark of a table's numbers.
    max_attempts
        Attempts for each item.
    timeout
        Seconds after which an attempt is stopped.
    backoff
        Seconds before the second attempt, doubled for each after it.
    rate
        The most attempts to start in a second.
    shard
        I/N takes the items whose index modulo N is I.
    restart
        Discard the output and start over.
    retry_failed
        Run again the items that failed.
    status
        A file that gets a line of counts every 5 seconds.
    metadata
        A file that gets the run's id and each --meta.
    meta
        KEY=VALUE, or KEY:=JSON; repeat it for more.
    pushgateway
        The URL of a Prometheus Pushgateway that gets the counts.
    """
    if meta and not metadata:
        raise ConfigurationError("--meta needs --metadata FILE to be written to")
    if jsonl is not None:
        if format:
            raise ConfigurationError("give --format or --jsonl, not both")
        format = "jsonl" if jsonl else "lines"
    reading = ReadOptions(
        format=format,
        encoding=encoding,
        columns=tuple(column or ()),
        header=header,
        delimiter=delimiter,
        quotes=quotes,
        decimal=decimal,
    )
    options = MapOptions(
        concurrency=concurrency,
        threads=threads,
        max_attempts=max_attempts,
        timeout=timeout,
        backoff=backoff,
        rate=rate,
    )
    settings = RunSettings(
        input=Location(input),
        output=Location(output),
        status=Location(status) if status else None,
        metadata=Location(metadata) if metadata else None,
        shard=Shard.parse(shard),
        reading=reading,
        restart=restart,
        retry_failed=retry_failed,
        meta=dict(map(_meta_entry, meta or ())),
        pushgateway=pushgateway,
    )
    LOGGING.apply()
    with _reserved_stdout() as stdout, FileRun(function, options, settings, stdout) as run:
        return _run_and_report(run)


def _run_and_report(run: FileRun) -> int:
    before, began = run.counts(), time.monotonic()
    signals: list[int] = []

    def stop(number: int, _: object) -> None:
        run.engine.stop(0 if signals else _GRACE)
        if signals:  # A third signal ends the process, even if it is blocked writing to a pipe.
            _on_signals(signal.SIG_DFL)
        signals.append(number)

    def interrupt(number: int, _: object) -> None:
        _on_signals(signal.SIG_DFL)
        signals.append(number)
        raise KeyboardInterrupt

    _print_notes(*run.new_notes())
    _on_signals(stop)
    freeze_objects()
    with contextlib.ExitStack() as stack:
        if sys.stderr.isatty() and not run.output.is_terminal:  # A bar would garble the results.
            from jobyard.cli.progress import progress

            stack.enter_context(progress(run.counts))
        is_complete = run.run()
        try:
            _on_signals(interrupt)
            if is_complete := is_complete and not signals:
                run.finish()
            _on_signals(signal.SIG_DFL)
        except KeyboardInterrupt:
            is_complete = False
    counts = run.counts()
    _print_notes(*run.new_notes(), _summary(before, counts, time.monotonic() - began))
    for place, line in enumerate(run.engine.first_failure):
        _print_notes(f"    {line}" if place else f"the first failure was {line}")
    if not is_complete:
        _print_notes("stopped early" + "; run the same command to carry on" * run.output.can_resume)
        return 128 + signals[0]
    if counts.failed and run.output.can_resume:
        _print_notes("add --retry-failed to run the failed items again")
    return 1 if counts.failed else 0


def _on_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _summary(before: Counts, counts: Counts, seconds: float) -> str:
    total = f" of {counts.total:,}" if counts.total_is_known else ""
    earlier = f"; {before.done:,} were done earlier" if before.done else ""
    return (
        f"{counts.done:,}{total} done: {counts.succeeded:,} succeeded, {counts.failed:,} failed, "
        f"in {seconds:,.1f} s ({(counts.done - before.done) / seconds:,.1f}/s){earlier}"
    )


def _print_notes(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)


def _meta_entry(text: str) -> tuple[str, Any]:
    key, equals, value = storable(text, len(text)).partition("=")
    name = key.removesuffix(":")
    if not (name and equals) or name == "id":
        raise ConfigurationError(f"--meta takes KEY=VALUE, with any key but id, not {text!r}")
    try:
        return name, value if name == key else json.decode(value)
    except CODEC_ERRORS as error:
        raise ConfigurationError(f"--meta {name}: {error}") from None


@contextlib.contextmanager
def _reserved_stdout() -> Iterator[int]:
    """Keep stdout for results: what the function's module prints, even at exit, goes to stderr."""
    reserved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield reserved
    finally:
        os.close(reserved)
