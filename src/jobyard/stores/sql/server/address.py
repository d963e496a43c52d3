"""A server's URL, taken apart so that no piece of its password can pass for anything else."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from jobyard.model.errors import ConfigurationError

_QUERY = re.compile(r"\?(?=[\w-]+=|$)")
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]]*))(?::(\d{1,5})?)?")


class Address(NamedTuple):
    """What the URL leaves out is empty."""

    user: str
    password: str
    hosts: list[tuple[str, str]]
    database: str
    options: dict[str, str]


def address_of(url: str) -> Address:
    scheme, _, rest = url.strip().partition("://")
    rest, *query = _QUERY.split(rest, maxsplit=1)
    credentials, _, rest = rest.rpartition("@")
    user, _, password = credentials.partition(":")
    hosts, _, database = rest.partition("/")
    matches = [_HOST.fullmatch(host) for host in hosts.split(",")]
    if not all(match and int(match[3] or 0) < 2**16 for match in matches):
        raise ConfigurationError(
            f"the URL must be like {scheme}://user:password@host:port/database, "
            "with any ? in the password written as %3F"
        )
    pairs = [pair.partition("=") for pair in "".join(query).split("&") if pair]
    return Address(
        unquote(user),
        unquote(password),
        [(unquote(match[1] or match[2]), match[3] or "") for match in matches if match],
        unquote(database),
        {name: unquote(value) for name, _, value in pairs},
    )
