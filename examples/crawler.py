"""Record the status, headers and timing of each URL in a file.

    jobyard map examples.crawler:fetch -i urls.txt -o results.jsonl -n 32

Any answer is a result, a 404 or a redirect too. No answer is a failure, and is tried again.
"""

import time
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import quote, urlsplit, urlunsplit

from jobyard import Fail

CONNECTIONS = {"http": HTTPConnection, "https": HTTPSConnection}
SILENCE = 10
"""Seconds to wait for the next byte. `--timeout` bounds the whole attempt."""


@dataclass
class Page:
    status: int
    reason: str
    headers: dict[str, list[str]]
    connect_ms: float
    total_ms: float


def fetch(url: str) -> Page:
    parts = urlsplit(url)
    if parts.scheme not in CONNECTIONS or not parts.hostname:
        raise Fail("not an http:// or https:// URL")  # Another attempt would do no better.
    path = urlunsplit(("", "", parts.path or "/", parts.query, ""))
    connection = CONNECTIONS[parts.scheme](parts.netloc.rpartition("@")[2], timeout=SILENCE)
    began = time.monotonic()
    try:
        connection.connect()
        connected = time.monotonic()
        connection.request("GET", quote(path, safe="%/?=&:@!$'()*+,;"))
        response = connection.getresponse()  # The body is never read.
    finally:
        connection.close()
    headers: dict[str, list[str]] = {}
    for name, value in response.getheaders():
        headers.setdefault(name.lower(), []).append(value)
    return Page(
        response.status,
        response.reason,
        headers,
        connect_ms=round((connected - began) * 1000, 1),
        total_ms=round((time.monotonic() - began) * 1000, 1),
    )
