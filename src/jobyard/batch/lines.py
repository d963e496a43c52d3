"""The format `lines`: each line is the function's first argument."""

import contextlib
from typing import Any

from msgspec import json

from jobyard.batch.arguments import ITEM, Reader
from jobyard.batch.cells import parser_for, takes_any_text
from jobyard.batch.fields import Field, schemas_of
from jobyard.batch.json_lines import ARRAY_ADVICE, is_document
from jobyard.batch.layout import Layout, find_layout, is_directive
from jobyard.batch.reading import ReadOptions
from jobyard.batch.text import InputText, check_text
from jobyard.model.errors import ConfigurationError
from jobyard.model.signature import Signature
from jobyard.model.values.text import CODEC_ERRORS, encode


class LineReader(Reader):
    advice = "If its lines are records, use --format jsonl, csv or tsv"

    def __init__(self, signature: Signature, parameter: Field) -> None:
        super().__init__(signature)
        self._name, self._parse = parameter.name, parser_for(parameter)

    def arguments(self, cells: list[str]) -> str:
        check_text(cells[0])
        return encode({self._name: self._parse(cells[0])}, ITEM)

    def refuse_other_formats(self, text: InputText) -> None:
        """Refuse an input that looks like a table or JSON. This is for one of no named format."""
        head = text.head(self._is_enough)
        lines = [line.strip() for line in head if line.strip()]
        if not lines:
            return
        if is_directive(head[0]) or self._is_table(head):
            layout = self._layout(head)
            format = "tsv" if layout and layout.data.delimiter == "\t" else "csv"
            fix = f"it looks like a table; use --format {format} to pass its columns"
        elif is_document(lines[0]):
            fix = f"it is one JSON document; {ARRAY_ADVICE}"
        elif not takes_any_text(self._parse):
            return
        elif 2 * sum(isinstance(_json_of(line), dict) for line in lines) >= len(lines):
            fix = "it looks like JSON Lines; use --format jsonl to pass its fields"
        elif len(lines) == 1 and isinstance(_json_of(lines[0]), list):
            fix = f"it is a JSON array; {ARRAY_ADVICE}"
        else:
            return
        raise ConfigurationError(f"{fix}, or use --format lines to pass each line as it is")

    def _is_enough(self, head: list[str]) -> bool:
        """Whether the lines show the format. A possible header needs a line below it to tell."""
        layout = self._layout(head)
        return layout is None or bool(layout.data.rows)

    def _is_table(self, head: list[str]) -> bool:
        """Whether a line names the function's parameters, and the lines below have its shape."""
        if not (layout := self._layout(head)):
            return False
        if len(layout.header) == 1:
            return not layout.titles
        return layout.data.usual_width in (0, len(layout.header))

    def _layout(self, head: list[str]) -> Layout | None:
        # A schema that takes any columns would take any line for a header.
        schemas = [schema._replace(others=None) for schema in schemas_of(self._signature)]
        with contextlib.suppress(ConfigurationError):
            layout = find_layout(head, ReadOptions(format="csv", header=True), schemas)
            return layout if layout.header else None
        return None


def _json_of(line: str) -> Any:
    with contextlib.suppress(*CODEC_ERRORS):
        return json.decode(line)
    return None
