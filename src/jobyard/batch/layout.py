"""Finding where a table starts, what separates its cells, and which column fills which field."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from jobyard.batch.cells import accepts, parser_for, shown, takes_any_text
from jobyard.batch.fields import Field, Schema
from jobyard.batch.reading import ReadOptions
from jobyard.batch.text import MAX_ROW
from jobyard.model.errors import ConfigurationError

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = ",;\t|"
_EXCEL_LINE = re.compile(r'"?sep=([^"])"?[,;]*', re.IGNORECASE)
_POWERSHELL_LINE = re.compile(r"#TYPE \S+")
_NUMBER = re.compile(r"[-+]?\d[\d.,:/-]*")


class Row(NamedTuple):
    line: int
    """The number of its last line."""
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


class Table(NamedTuple):
    """The first rows that are not blank, as one delimiter splits them."""

    delimiter: str
    rows: list[Row]

    @property
    def usual_width(self) -> int:
        widths = Counter(len(row.cells) for row in self.rows).most_common(1)
        return widths[0][0] if widths else 0

    @property
    def first_below_titles(self) -> Row:
        """Skip the titles, which fill only their first cell, or are short and precede a blank."""
        usual = Counter(row.filled for row in self.rows).most_common(1)[0][0]
        lines = {row.line for row in self.rows}
        for row in self.rows if self.usual_width > 1 else ():
            if any(row.cells[1:]) and (row.filled >= usual or row.line + 1 in lines):
                return row
        return self.rows[0]

    def below(self, row: Row) -> "Table":
        return self._replace(rows=[one for one in self.rows if one.line > row.line])

    def looks_like_header(self, row: Row) -> bool:
        """Whether the row has a word above a column of numbers."""
        columns = zip(row.cells, *(one.cells for one in self.below(row).rows), strict=False)
        return any(
            top and any(cells) and not _NUMBER.fullmatch(top)
            for top, *cells in columns
            if all(map(_NUMBER.fullmatch, filter(None, cells)))
        )


class Layout(NamedTuple):
    """How a table is to be read, as its first lines show."""

    skipped: int
    """How many lines come before the data."""
    titles: list[Row]
    header: list[str]
    data: Table
    schema: Schema
    columns: list[tuple[int, Field]]


Choices = dict[str, str | int]
"""By a field's name, the heading or the position that `--column` gave it."""


def csv_reader(
    lines: Iterable[str], delimiter: str, reading: ReadOptions, *, strict: bool
) -> "Reader":
    csv.field_size_limit(MAX_ROW)
    return csv.reader(
        (f"{line}\n" for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if reading.quotes else csv.QUOTE_NONE,
        skipinitialspace=delimiter != " ",
        strict=strict,
    )


def is_directive(line: str) -> bool:
    """Whether this is a line that Excel or PowerShell puts above a table."""
    return bool(_EXCEL_LINE.fullmatch(line) or _POWERSHELL_LINE.fullmatch(line.strip()))


def find_layout(head: list[str], reading: ReadOptions, schemas: list[Schema]) -> Layout:
    """Find the layout of a table's first lines, or raise `ConfigurationError` rather than guess."""
    start = int(bool(head) and is_directive(head[0]))
    tables = [Table(one, [*_rows(head, start, one, reading)]) for one in _delimiters(head, reading)]
    if not all(table.rows for table in tables):
        empty = next(table for table in tables if not table.rows)
        return Layout(start, [], [], empty, schemas[0], [])
    widest = max(len(row.cells) for table in tables for row in table.rows)
    candidates = _candidates(reading.columns, schemas, widest)
    for schema, choices in candidates if reading.header is not False else ():
        if found := _find_header(tables, schema, choices):
            table, header = found
            _check_titles(table, header, reading, choices)
            return _under_header(table, header, schema, choices)
    regular = [table for table in tables if _is_regular(table)]
    table = (regular or tables)[0]
    for schema, choices in candidates:
        if layout := _without_known_header(table, start, reading, schema, choices):
            if len(regular) > 1:
                either = " or by ".join(repr(one.delimiter) for one in regular)
                raise ConfigurationError(f"its cells may be separated by {either}; use --delimiter")
            return layout
    raise _no_columns(table, reading, *candidates[0])


def _delimiters(head: list[str], reading: ReadOptions) -> str:
    declared = _EXCEL_LINE.fullmatch(head[0]) if head else None
    usual = "\t" if reading.format == "tsv" else _DELIMITERS
    return reading.delimiter or (declared[1] if declared else usual)


def _rows(head: list[str], start: int, delimiter: str, reading: ReadOptions) -> Iterator[Row]:
    reader = csv_reader(head[start:], delimiter, reading, strict=False)
    with contextlib.suppress(csv.Error):  # `TableReader.rows` reports it later, with its line.
        for cells in reader:
            if (row := Row(start + reader.line_num, [cell.strip() for cell in cells])).filled:
                yield row


def _is_regular(table: Table) -> bool:
    """Whether its delimiter splits most rows, and splits them alike."""
    width = table.usual_width
    return width > 1 and 2 * sum(len(row.cells) == width for row in table.rows) > len(table.rows)


def _candidates(
    columns: tuple[str, ...], schemas: list[Schema], widest: int
) -> list[tuple[Schema, Choices]]:
    """Return the schemas that `--column` can be meant for, with the likeliest first."""
    # A dict takes any columns, so a column that has its parameter's name comes before it.
    ordered = sorted(schemas, key=lambda schema: not (schema.parameter and schema.fields))
    options = [(schema, _choices(columns, schema, widest)) for schema in ordered]
    if fitting := [(schema, choices) for schema, choices in options if choices is not None]:
        return fitting
    names = ", ".join(field.name for field in ordered[0].fields) or "nothing"
    raise ConfigurationError(f"--column is given at most once for each of: {names}")


def _choices(columns: tuple[str, ...], schema: Schema, widest: int) -> Choices | None:
    names = [field.name for field in (*schema.fields, *schema.beside)]
    pairs = [text.split("=", 1) for text in columns]
    given = {pair[0].strip(): pair[1] for pair in pairs if len(pair) == 2}
    free = (name for name in names if name not in given)
    given |= dict(zip(free, [pair[0] for pair in pairs if len(pair) == 1], strict=False))
    if len(given) < len(columns) or (given.keys() - names and not schema.others):
        return None
    # A number that is no column's may be a heading, such as a year.
    numbers = {str(place + 1): place for place in range(widest)}
    return {name: numbers.get(text.strip(), text) for name, text in given.items()}


def _fields_of(schema: Schema, choices: Choices) -> list[Field]:
    """Return the schema's fields, and any that `--column` names for its `**kwargs` or dict."""
    own = [*schema.fields, *schema.beside]
    added = [name for name in choices if all(name != field.name for field in own)]
    return own + [Field(one, one, schema.others, True) for one in added if schema.others]


def _positions(field: Field, choices: Choices, headings: list[str]) -> list[int]:
    choice = choices.get(field.name)
    if isinstance(choice, int):
        return [choice]
    wanted = field if choice is None else field._replace(name=choice, key=choice)
    return [place for place, heading in enumerate(headings) if heading and wanted.is_named(heading)]


def _missing(schema: Schema, choices: Choices, headings: list[str]) -> list[Field]:
    needed = (one for one in _fields_of(schema, choices) if one.is_required or one.name in choices)
    return [field for field in needed if not _positions(field, choices, headings)]


def _named(schema: Schema, choices: Choices, row: Row) -> int:
    """Count the fields that have their heading in this row."""
    headings: Choices = {name: one for name, one in choices.items() if isinstance(one, str)}
    return sum(
        bool(_positions(field, headings, row.cells)) for field in _fields_of(schema, choices)
    )


def _find_header(tables: list[Table], schema: Schema, choices: Choices) -> tuple[Table, Row] | None:
    # A data frame leaves its first heading empty, so that cell does not count.
    found = [
        ((named, sum(map(bool, row.cells[1:]))), table, row)
        for table in tables
        for row in table.rows
        if (named := _named(schema, choices, row)) and not _missing(schema, choices, row.cells)
    ]
    if not found:
        return None
    best, table, header = max(found, key=lambda one: one[0])
    for score, _, row in found:
        # Details such as "Name,Sales" may stand above the table, with a blank row after them.
        is_set_apart = row.line > header.line and all(row.line != r.line + 1 for r in table.rows)
        if score == best and is_set_apart and row.cells != header.cells:
            raise ConfigurationError(
                f"line {header.line} or line {row.line} may be the header; delete the lines above "
                "the header, or else the blank row"
            )
    return table, header


def _check_titles(table: Table, header: Row, reading: ReadOptions, choices: Choices) -> None:
    """Refuse to skip rows that look like data, since a row of data may hold a field's name too."""
    above = [row for row in table.rows if row.line < header.line]
    if reading.header or all(row.filled < header.filled for row in above):
        return
    is_set_apart = len(above) == 1 or above[-1].line < header.line - 1
    if not is_set_apart or any(isinstance(choice, int) for choice in choices.values()):
        raise ConfigurationError(
            f"line {header.line} looks like the header, but the lines above it look like data; "
            "use --header to skip them, or --no-header with --column NUMBER"
        )


def _under_header(table: Table, header: Row, schema: Schema, choices: Choices) -> Layout:
    columns = _columns(schema, choices, header.cells, len(header.cells))
    if schema.others:
        taken, names = {place for place, _ in columns}, {field.key for _, field in columns}
        for place, heading in enumerate(header.cells):
            if heading in names and place not in taken:
                raise _named_twice(heading)
            if heading and place not in taken:
                columns.append((place, Field(heading, heading, schema.others, True)))
                names.add(heading)
    titles = [row for row in table.rows if row.line < header.line]
    return Layout(header.line, titles, header.cells, table.below(header), schema, columns)


def _columns(
    schema: Schema, choices: Choices, headings: list[str], width: int
) -> list[tuple[int, Field]]:
    columns = []
    for field in _fields_of(schema, choices):
        places = _positions(field, choices, headings)
        if len(places) > 1:
            raise _named_twice(headings[places[0]], f", or use --column {field.name}=NUMBER")
        if places and places[0] >= width:
            raise ConfigurationError(f"it has no column {places[0] + 1} for --column")
        columns += [(place, field) for place in places]
    return columns


def _named_twice(heading: str, other_fix: str = "") -> ConfigurationError:
    return ConfigurationError(f"two columns are named {shown(heading)}; rename one{other_fix}")


def _without_known_header(
    table: Table, start: int, reading: ReadOptions, schema: Schema, choices: Choices
) -> Layout | None:
    """Lay out a table in which no row names a field. Its first row may or may not be a header."""
    first = table.first_below_titles
    if not choices and not reading.header and _is_lone_value(table, schema):
        choices = {schema.fields[0].name: 0}
    if _missing(schema, choices, []) or not (choices or schema.others):
        return None
    if reading.header is None and choices and table.looks_like_header(first):
        raise ConfigurationError(
            f"line {first.line} may be a header; use --header to skip it, or --no-header to run it"
        )
    if reading.header is None and not choices and any(map(_NUMBER.fullmatch, first.cells)):
        raise ConfigurationError(
            f"line {first.line} holds a number, so it may be data; use --header if it is the "
            "header, or name each column with --column NAME=NUMBER"
        )
    if reading.header or (reading.header is None and not choices):
        return _under_header(table, first, schema, choices)
    columns = _columns(schema, choices, [], table.usual_width)
    return Layout(start, [], [], table, schema, columns) if columns else None


def _is_lone_value(table: Table, schema: Schema) -> bool:
    """Whether there is one column, and it starts with a value that no heading could be."""
    if table.usual_width > 1 or not schema.fields:
        return False
    parse = parser_for(schema.fields[0])
    return accepts(parse, table.rows[0].cells[0]) and not takes_any_text(parse)


def _no_columns(
    table: Table, reading: ReadOptions, schema: Schema, choices: Choices
) -> ConfigurationError:
    if reading.header is False:
        return ConfigurationError("with --no-header, give each argument a --column NUMBER")
    row = max(table.rows, key=lambda row: (_named(schema, choices, row), row.filled))
    missing = _missing(schema, choices, row.cells) or schema.fields
    if not missing:
        return ConfigurationError("the function has no named parameter to take a column")
    names = ", ".join(str(choices.get(field.name, field.name)) for field in missing)
    cells = ", ".join(map(shown, row.cells[:12])) + ", ..." * (len(row.cells) > 12)
    option = f"--column {missing[0].name}"
    if len(row.cells) == 1 and {*row.cells[0]} & {*_DELIMITERS}:
        cells += ", which --delimiter could split"
    return ConfigurationError(
        f"it has no column named {names}: line {row.line} holds {cells}. Use {option}=HEADING if "
        f"that is a header, {option}=NUMBER if it is data, or --format lines for whole lines"
    )
