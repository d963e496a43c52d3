"""The store URL of one of Django's DATABASES."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from jobyard.model.errors import ConfigurationError

# Django's own, or the driver's. All other PostgreSQL options are libpq's, and go in the URL.
_NOT_LIBPQ = {"assume_role", "isolation_level", "pool", "server_side_binding"}
_NOT_LIBPQ |= {"context", "cursor_factory", "prepare_threshold"}
_TLS = ("ca", "cert", "key", "check_hostname")


def store_url(connection: Any) -> str:
    database = connection.settings_dict
    match connection.vendor:
        case "sqlite":
            return "memory://" if connection.is_in_memory_db() else _sqlite(str(database["NAME"]))
        case "postgresql":
            return _postgresql(database)
        case "mysql":
            return _mysql(database)
    raise ConfigurationError(
        f"the database {connection.alias!r} is not SQLite, PostgreSQL or MySQL; set STORE to a URL"
    )


def _sqlite(name: str) -> str:
    if name.startswith("file:") or "?" in name:
        raise ConfigurationError(f"set DATABASE, and STORE to the sqlite:/// URL of {name}")
    return f"sqlite:///{name}"


def _postgresql(database: Mapping[str, Any]) -> str:
    options = {k: v for k, v in database["OPTIONS"].items() if k not in _NOT_LIBPQ}
    if role := database["OPTIONS"].get("assume_role"):
        options["options"] = f"{options.get('options', '')} -c role={role}".strip()
    host, port = database["HOST"] or "", database["PORT"]
    if host.startswith(("/", "@")) or "," in host:  # A socket, or several hosts.
        options, host, port = options | {"host": host, "port": port}, "", ""
    return _url("postgresql", database, host, port, options)


def _mysql(database: Mapping[str, Any]) -> str:
    given = database["OPTIONS"]
    if "read_default_file" in given:
        raise ConfigurationError(
            "a MySQL option file is not read; set DATABASE, and STORE to a URL"
        )
    options = {f"ssl_{name}": (given.get("ssl") or {}).get(name) for name in _TLS}
    options |= {name: value for name, value in given.items() if name.startswith("ssl_")}
    options["unix_socket"] = given.get("unix_socket")
    host = database["HOST"]
    if host.startswith("/"):
        options["unix_socket"], host = host, ""
    return _url("mysql", database, host or "localhost", database["PORT"], options)


def _url(
    scheme: str, database: Mapping[str, Any], host: str, port: object, options: Mapping[str, Any]
) -> str:
    user, password, name = (
        quote(str(database[key] or ""), safe="") for key in ("USER", "PASSWORD", "NAME")
    )
    login = f"{user}:{password}@" if password else user and f"{user}@"
    address = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    query = urlencode({k: v for k, v in options.items() if v not in (None, "")}, quote_via=quote)
    return f"{scheme}://{login}{address}/{name}" + (query and f"?{query}")
