"""Parsing the text of a line or a cell into a value's JSON form, as its annotation directs."""

import contextlib
import math
import re
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from typing import Any

from msgspec import json

from jobyard.batch.fields import Field, members_of
from jobyard.batch.reading import DecimalMark
from jobyard.model.errors import InvalidJob
from jobyard.model.values.converters import Converter, Refusal, Scalar
from jobyard.model.values.text import CODEC_ERRORS
from jobyard.stores.urls import redacted

Parser = Callable[[str], Any]
"""A parser raises `InvalidJob` for text that is not a value of its type."""

_BOOLS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_BOOLS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_WRONG_TYPE = re.compile(r"Expected `[^`]*`(, got `\w+`)?")
_SECRET = re.compile(r"passw|pwd|secret|token|key", re.IGNORECASE)


def parser_for(field: Field) -> Parser:
    """Make a parser that tries a value's plain spelling, such as `yes`, and then JSON."""
    converter, kind = field.converter, _kind_of(field.converter)
    plain = next((parse for one, parse in _PLAIN_PARSERS if one is kind), str)
    if converter.annotation is Any or (type(converter) is Scalar and kind is str):
        return str
    needs_no_check = type(converter) is Scalar and plain is not str

    def parse(text: str) -> Any:
        reason = ""
        for read in (plain, json.decode):
            try:
                value = read(text)
                if not (needs_no_check and read is plain):
                    converter.load(json.encode(value))
                return value
            except Refusal as refusal:
                reason = refusal.reason + (refusal.path and f" - at `${refusal.path}`")
            except (*CODEC_ERRORS, KeyError):
                pass
        raise _mismatch(field, text, reason)

    return parse


def number_parser(field: Field, decimal: DecimalMark | None, *, is_ambiguous: bool) -> Parser:
    """Make a parser for a table's column, whose numbers may have either decimal mark."""
    parse = parser_for(field)
    is_number = all(one.annotation in (int, float, Decimal) for one in members_of(field.converter))
    if not is_number or not (decimal or is_ambiguous):
        return parse
    thousands = "." if decimal == "," else ","
    grouped = re.compile(rf"[-+]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([^{thousands}\d]\d*)?")

    def parse_marked(text: str) -> Any:
        if thousands in text and not grouped.fullmatch(text):
            raise InvalidJob(f"{shown(text, field)} does not fit --decimal {decimal}")
        return parse(text.replace(thousands, "").replace(",", "."))

    def parse_unmarked(text: str) -> Any:
        if "," in text or _MAY_BE_THOUSANDS.fullmatch(text):
            raise InvalidJob(
                f"{shown(text, field)} has a mark that may stand for decimals or for thousands; "
                "name the decimal mark with --decimal . or --decimal ,"
            )
        return parse(text)

    return parse_marked if decimal else parse_unmarked


def accepts(parse: Parser, text: str) -> bool:
    with contextlib.suppress(InvalidJob):
        parse(text)
        return True
    return False


def takes_any_text(parse: Parser) -> bool:
    return accepts(parse, "any text")


def shown(text: str, field: Field | None = None) -> str:
    """Quote the user's text for a message, shortened and without secrets."""
    if field and _SECRET.search(field.name):
        return "the value"
    text = redacted(text[:1000])
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def _mismatch(field: Field, text: str, reason: str) -> InvalidJob:
    kind = _kind_of(field.converter)
    expected = kind.__name__ if isinstance(kind, type) else str(kind)
    if kind in (date, datetime, time):
        reason = "write it as in ISO 8601" + ", with the year first" * (kind is not time)
    elif _WRONG_TYPE.fullmatch(reason):  # This reason would only repeat the message.
        reason = ""
    return InvalidJob(f"{shown(text, field)} is not a valid {expected}{reason and f': {reason}'}")


def _kind_of(converter: Converter) -> Any:
    members = members_of(converter)
    return members[0].annotation if len(members) == 1 else converter.annotation


def _iso_8601(kind: type[date | time], text: str) -> str:
    """Rewrite a time as msgspec reads it. Databases have other spellings, such as `+00`."""
    return kind.fromisoformat(text.strip()).isoformat()


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


_PLAIN_PARSERS: list[tuple[Any, Callable[[str], Any]]] = [
    (int, lambda text: int(text.removesuffix(".0"))),
    (float, _finite),
    (bytes, str.encode),
    (bool, lambda text: _BOOLS[text.strip().lower()]),
    *((kind, partial(_iso_8601, kind)) for kind in (date, datetime, time)),
]
