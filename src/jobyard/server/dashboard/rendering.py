"""Templates, static files, and the headers that keep a page to its own scripts and styles."""

import zlib
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from jobyard.model.limits import limit_words
from jobyard.model.names import printable
from jobyard.model.run_stats import duration_words
from jobyard.model.states import State
from jobyard.server.dashboard import formats

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

SECTIONS = ("overview", "jobs", "failures", "tasks", "groups", "schedules", "workers", "enqueue")

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
}


ASSETS = {
    path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
    for path in (_FOLDER / "static").iterdir()
    if path.suffix in _MEDIA_TYPES
}
"""The content and the media type of each static file."""

TEMPLATES = Environment(
    loader=FileSystemLoader(_FOLDER / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals |= {
    "SECTIONS": SECTIONS,
    "STATES": list(State),
    "COUNTED_STATES": ("ready", "running", "scheduled", "blocked", "failed", "completed"),
    "asset_version": f"{zlib.crc32(b''.join(ASSETS[name][0] for name in sorted(ASSETS))):x}",
}
TEMPLATES.filters |= {
    "number": formats.number,
    "line": printable,
    "quoted": quote,
    "counted": formats.counted,
    "duration": formats.duration,
    "time_taken": duration_words,
    "period": formats.period,
    "relative": formats.relative,
    "is_ahead": formats.is_ahead,
    "utc": formats.utc,
    "limits": limit_words,
    "group_rate": formats.group_rate,
    "sentence": formats.sentence,
    "json_text": formats.json_text,
    "json_tokens": formats.json_tokens,
}
