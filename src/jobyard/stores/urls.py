"""Store URLs."""

import re
from itertools import groupby

from jobyard.model.errors import ConfigurationError

DEFAULT_URL = "sqlite:///jobyard.db"

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9]*)(\+[A-Za-z0-9_]+)?://")
_PASSWORD = re.compile(r"://[^:]*:(.*)@", re.S)
_SECRET_PARAMETER = re.compile(r"[?&][^=&]*(?:pass|pwd|secret|token|key)[^=&]*=([^&]*)", re.I)
_SWITCHES = dict.fromkeys(("true", "on", "yes", "1"), True)
_SWITCHES |= dict.fromkeys(("false", "off", "no", "0"), False)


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
    # Each kind of secret is found in the whole URL, since one may hold what looks like the other.
    secret = [False] * len(url)
    for match in (*_PASSWORD.finditer(url), *_SECRET_PARAMETER.finditer(url)):
        secret[match.start(1) : match.end(1)] = [True] * len(match[1])
    runs = groupby(zip(secret, url, strict=True), key=lambda pair: pair[0])
    return "".join("***" if hidden else "".join(c for _, c in run) for hidden, run in runs)


def switch(name: str, value: str) -> bool:
    if value.lower() not in _SWITCHES:
        raise ConfigurationError(f"{name} in the URL must be true or false")
    return _SWITCHES[value.lower()]
