"""Store URLs."""

import re

from jobyard.model.errors import ConfigurationError

DEFAULT_URL = "sqlite:///jobyard.db"

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9]*)(\+[A-Za-z0-9_]+)?://")
_SECRET_PARAMETER = re.compile(r"([?&][^=&]*(?:pass|pwd|secret|token|key)[^=&]*=)[^&]*", re.I)


def scheme_of(url: str) -> str:
    """The scheme without its `+driver` suffix."""
    match = _SCHEME.match(url)
    if not match:
        # The text is not repeated: a connection string of another form may hold a password.
        raise ConfigurationError(
            f"the store must be a URL, such as {DEFAULT_URL} or postgresql://user@host/database"
        )
    return match[1].lower()


def redacted(url: str) -> str:
    """The URL without its secrets, even if the password holds an unescaped `@`, `/` or `#`."""
    scheme, separator, rest = url.partition("://")
    rest = _SECRET_PARAMETER.sub(r"\1***", rest)
    credentials, at, address = rest.rpartition("@")
    user, colon, _ = credentials.partition(":")
    if colon:
        rest = f"{user}:***{at}{address}"
    return scheme + separator + rest
