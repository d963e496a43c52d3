"""Log lines, as text or JSON, that name the job they came from."""

import json
import logging
import textwrap
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from jobyard.client.context import running
from jobyard.model.names import printable

log = logging.getLogger("jobyard")

LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]


class Logging(Struct, frozen=True):
    format: LogFormat = "text"
    level: LogLevel = "info"

    def apply(self, handler: logging.Handler | None = None) -> None:
        """Call before importing the app, which may then set up its own logging with force=True."""
        handler = handler or logging.StreamHandler()
        handler.setFormatter(_JsonFormatter() if self.format == "json" else _TextFormatter())
        logging.basicConfig(level=self.level.upper(), handlers=[handler], force=True)


def _running_job() -> tuple[str, str] | None:
    context = running.get()
    return (context.id, context.task) if context else None


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        job = _running_job()
        source = f"{record.name} [{job[1]} {job[0]}]" if job else record.name
        line = printable(
            f"{self.formatTime(record)} {record.levelname} {source} {record.getMessage()}"
        )
        if not record.exc_info:
            return line
        trace = "\n".join(map(printable, self.formatException(record.exc_info).split("\n")))
        return f"{line}\n{textwrap.indent(trace, '    ')}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if job := _running_job() or getattr(record, "jobyard_job", None):
            fields["job_id"], fields["task"] = job
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)  # As ASCII, so it holds no code that a terminal would obey.
