"""The formats `csv` and `tsv`: each row's cells are named arguments."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from jobyard.batch.arguments import ITEM, BadCell, Reader
from jobyard.batch.cells import Parser, number_parser, shown
from jobyard.batch.fields import Field, schemas_of
from jobyard.batch.layout import Layout, csv_reader, find_layout
from jobyard.batch.locations import FileError
from jobyard.batch.reading import ReadOptions
from jobyard.batch.text import TOO_LONG, InputText, check_text
from jobyard.model.errors import ConfigurationError, InvalidJob
from jobyard.model.signature import Signature
from jobyard.model.values.converters import Refusal
from jobyard.model.values.text import encode

_NUMBER_WITH_COMMA = re.compile(r"[-+]?[\d.]*\d,\d+")
_STILL_AN_ITEM = "is an item like any other"
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class TableReader(Reader):
    advice = "If that is the wrong column, use --column"

    def __init__(self, signature: Signature, text: InputText, reading: ReadOptions) -> None:
        super().__init__(signature)
        schemas = schemas_of(signature)

        def has_data(head: list[str]) -> bool:
            with contextlib.suppress(ConfigurationError):
                return bool(find_layout(head, reading, schemas).data.rows)
            return False

        self._layout = layout = find_layout(text.head(has_data), reading, schemas)
        self._location, self._reading = text.location, reading
        self._columns = [
            (place, field, _parser(layout, place, field, reading))
            for place, field in layout.columns
        ]
        self.heading = "\0".join(layout.header)
        self._width = len(layout.header) or layout.data.usual_width
        named = [place + 1 for place, heading in enumerate(layout.header) if heading]
        needed = [place + 1 for place, _ in layout.columns]
        self._shortest = max(named + needed) if named else self._width
        self._longest = max(self._width, layout.data.usual_width)
        """A row may be longer than the header, as some programs end only rows with a delimiter."""
        self._folded_header = _folded(layout.header)
        self._headings = set(self._folded_header)
        self._note_layout()

    def _note_layout(self) -> None:
        layout, taken = self._layout, {place for place, _ in self._layout.columns}
        if layout.titles:
            self.notes["titles"] = f"skipping the lines above the header on line {layout.skipped}"
        ignored = [one for place, one in enumerate(layout.header) if one and place not in taken]
        if ignored:
            self.notes["ignored"] = f"ignoring the columns {', '.join(map(shown, ignored[:12]))}"
        if len(rows := layout.data.rows) > 2 and layout.data.looks_like_header(rows[0]):
            self.notes["units"] = (
                f"line {rows[0].line} has words above numbers, and {_STILL_AN_ITEM}"
            )
        if rows and not layout.header and self._reading.header is None:
            self.notes["header"] = "reading the first row as data; use --header to skip it"

    def rows(self, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        skipped, delimiter = self._layout.skipped, self._layout.data.delimiter
        written: list[str] = []
        lines = _recorded(itertools.islice(lines, skipped, None), written)
        reader = csv_reader(lines, delimiter, self._reading, strict=True)
        number, last = skipped + 1, (0, [""])
        try:
            for row in reader:
                if skipped + reader.line_num > number and self._reading.format == "tsv":
                    _check_quoted_lines(row)
                if any(cells := list(map(str.strip, row))):
                    if cells[0].casefold() in self._headings:
                        self._check_order(cells)
                    if cells != row and self._reading.quotes:
                        cells = _with_quoted_spaces(row, "\n".join(written))
                    yield (last := (number, cells))
                written.clear()
                number = skipped + reader.line_num + 1
        except csv.Error as error:
            # Nothing tells where the next row starts, so no later one can be trusted.
            raise FileError(f"{self._location}, line {number}: {_explained(error)}") from None
        if _TOTAL.fullmatch(label := next(filter(None, last[1]), "")):
            self.notes["total"] = f"line {last[0]} starts with {label!r}, and {_STILL_AN_ITEM}"

    def arguments(self, cells: list[str]) -> str:
        check_text("".join(cells))
        if len(cells) != self._width:
            self._check_width(cells)
        if cells[0].casefold() in self._headings and _folded(cells) == self._folded_header:
            raise InvalidJob("it repeats the header")
        given = {}
        for place, field, parse in self._columns:
            try:
                if text := cells[place]:
                    given[field.key] = parse(text)
                elif field.is_required:
                    given[field.key] = _empty(field, parse)
            except InvalidJob as error:
                name = self._layout.header[place : place + 1] or [""]
                raise BadCell(f"column {name[0][:60] or place + 1}: {error}") from None
        schema = self._layout.schema
        return self._checked(schema.arguments(given)) if schema.parameter else encode(given, ITEM)

    def _check_order(self, cells: list[str]) -> None:
        folded = _folded(cells)
        if folded != self._folded_header and sorted(folded) == sorted(self._folded_header):
            raise _BrokenTable("it repeats the header in another order; give each table by itself")

    def _check_width(self, cells: list[str]) -> None:
        """Refuse a row of another width, since its cells may be in the wrong columns."""
        if not self._shortest <= len(cells) <= self._longest or any(cells[self._width :]):
            others = "the header has" if self._layout.header else "the first rows have"
            fix = f"; quote a cell that holds {self._layout.data.delimiter!r}"
            raise InvalidJob(
                f"it has {len(cells)} cell{'s' * (len(cells) > 1)}, and {others} {self._width}"
                + fix * (len(cells) > self._width)
            )


class _BrokenTable(csv.Error):
    """A fault after which no row can be trusted."""


def _folded(cells: list[str]) -> list[str]:
    return [cell.casefold() for cell in cells]


def _check_quoted_lines(row: list[str]) -> None:
    if any("\n" in cell and "\t" in cell for cell in row):
        raise _BrokenTable(
            "two quotes join several rows into one cell; use --no-quotes if quotes are ordinary "
            "text, or --format csv if the cell is meant so"
        )


def _parser(layout: Layout, place: int, field: Field, reading: ReadOptions) -> Parser:
    cells = [cell for row in layout.data.rows for cell in row.cells[place : place + 1]]
    # Spreadsheets separate cells with semicolons where a comma marks decimals.
    is_ambiguous = layout.data.delimiter == ";" or any(map(_NUMBER_WITH_COMMA.fullmatch, cells))
    return number_parser(field, reading.decimal, is_ambiguous=is_ambiguous)


def _empty(field: Field, parse: Parser) -> Any:
    """Return the value that an empty cell gives a field with no default."""
    if field.converter.annotation is not Any:
        with contextlib.suppress(Refusal):
            return field.converter.load(b"null")
    if field.converter.annotation in (Any, str, bytes):
        return parse("")
    raise InvalidJob(f"it is empty, and {field.name} needs a value")


def _recorded(lines: Iterator[str], written: list[str]) -> Iterator[str]:
    for line in lines:
        if line is TOO_LONG:
            raise csv.Error("line too long")
        written.append(line)
        yield line


def _with_quoted_spaces(row: list[str], written: str) -> list[str]:
    """Strip only unquoted cells. `written` shows which, as the csv module does not say."""
    return [
        cell if '"' + cell.replace('"', '""') + '"' in written else cell.strip() for cell in row
    ]


def _explained(error: csv.Error) -> str:
    if isinstance(error, _BrokenTable):
        return str(error)
    if "too long" in str(error):
        return "the row is over the limit of 16 MiB"
    fix = "close it, double a quote inside a cell, or use --no-quotes if quotes are ordinary text"
    if "expected after" in str(error):
        return f"a quote opens a cell, and the next quote does not end one; {fix}"
    return f"a quote opens a cell that never ends, or that is over 16 MiB; {fix}"
