"""How statements are written out for MySQL, whose drivers send values inside the text.

Text goes as a hexadecimal literal, which no character set or SQL mode can read in another way.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from msgspec import structs

from jobyard.model.errors import InvalidJob
from jobyard.stores.sql.statements import INDEXES, usual_words
from jobyard.stores.transactional.rows import COLUMNS, Row

NOW = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"

LARGEST_PACKET = "@@max_allowed_packet - 1024"

_LONG_LITERAL = re.compile(r"x'([0-9a-f]{4096,})'")
_STATEMENT_SIZE = 2**20
_AS_TABLE = "?table"


def literal(value: Any) -> str:
    if isinstance(value, str):
        return f"x'{value.encode().hex()}'"
    if isinstance(value, list):
        return ",".join(map(literal, value)) or "NULL"
    return "NULL" if value is None else str(int(value))


def _deleting_by_key(table: str) -> str:
    """MariaDB takes a hint only in a multi-table DELETE, in which MySQL scans a small table all the
    same. So MySQL reads the first comment, and MariaDB the other two.
    """
    hint = f"/*+ INDEX({table} PRIMARY) */"
    return f"{hint} /*M! {table} */ FROM {table} /*M! FORCE INDEX (PRIMARY) */"


@lru_cache(maxsize=1024)
def _pieces(sql: str, namespace: str) -> list[str]:
    jobs, tallies, entries = (f"`{namespace}_{name}`" for name in ("jobs", "tallies", "entries"))
    words = usual_words(jobs, tallies, entries)
    # A locking statement waits for every row that it scans, so none may choose its own way.
    words.update({index: f"{jobs} FORCE INDEX ({index})" for index in INDEXES})
    words.update({name: name for name in ("expiry", "held_key", "turn_queue", "wide_queue")})
    words.update(
        by_seq=f"{jobs} FORCE INDEX (PRIMARY)",
        from_by_seq=_deleting_by_key(jobs),
        from_tallies_by_key=_deleting_by_key(tallies),
        turn_at="turn_at",
        in_ints="IN (?)",
        in_texts="IN (?)",
        texts=f"({_AS_TABLE}) AS v",
        replacing_entry="""ON DUPLICATE KEY
            UPDATE value = VALUES(value), prune_at = VALUES(prune_at)""",
    )
    return sql.format_map(words).split("?")


def render(sql: str, namespace: str, parameters: Sequence[Any] = ()) -> str:
    first, *pieces = _pieces(sql, namespace)
    text = [first]
    for value, piece in zip(parameters, pieces, strict=True):
        if piece.startswith(_AS_TABLE[1:]):
            rows = " UNION ALL ".join(f"SELECT {literal(one)} AS value" for one in value)
            text += (rows, piece.removeprefix(_AS_TABLE[1:]))
        else:
            text += (literal(value), piece)
    return "".join(text)


def batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """As many at a time as make a statement of modest size."""
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and size + len(text) > _STATEMENT_SIZE:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    if batch:
        yield batch


def check_fits(size: int, packet: int, location: str) -> None:
    if size > packet:
        raise InvalidJob(
            f"a job or its result is too large for {location}: raise the server's "
            f"max_allowed_packet above {size + 1024}"
        )


def in_pieces(statement: str, packet: int, location: str) -> tuple[list[str], str]:
    """For a statement longer than a packet: statements that gather its long values in variables
    and end with it, and one that clears the variables.
    """
    steps: list[str] = []
    names: list[str] = []
    digits = packet // 4 * 2

    def gather(match: re.Match[str]) -> str:
        value, name = match[1], f"@jobyard_{len(names)}"
        check_fits(len(value) // 2, packet, location)  # Past that, CONCAT gives NULL.
        names.append(name)
        steps.append(f"SET {name} = x'{value[:digits]}'")
        for start in range(digits, len(value), digits):
            steps.append(f"SET {name} = CONCAT({name}, x'{value[start : start + digits]}')")
        return name

    statement = _LONG_LITERAL.sub(gather, statement)
    check_fits(len(statement), packet, location)
    return [*steps, statement], "SET " + ", ".join(f"{name} = NULL" for name in names)


def inserts(verb: str, namespace: str, rows: Sequence[Row]) -> list[str]:
    head = render(f"{verb} INTO {{jobs}} ({', '.join(COLUMNS[1:])}) VALUES ", namespace)
    values = (f"({literal(list(structs.astuple(row)[1:]))})" for row in rows)
    return [head + ",".join(batch) for batch in batches(values)]
