"""The service: HTTP, gRPC and the dashboard over one set of operations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from jobyard.model.errors import missing_extra

if TYPE_CHECKING:
    from jobyard.app import App
    from jobyard.server.http.application import Application


def create_app(
    app: App,
    *,
    token: str | None = None,
    read_token: str | None = None,
    auth: bool = True,
    origins: Iterable[str] = (),
    hosts: Iterable[str] = (),
) -> Application:
    """The HTTP API and the dashboard as an ASGI app, to run or to mount. It runs no jobs.

    `origins` may call it from a browser. With `auth=False`, `hosts` are the names besides
    localhost by which it may be reached on loopback.
    """
    try:
        from jobyard.server.http.application import Application
    except ImportError as error:
        raise missing_extra("server", "the service") from error
    from jobyard.server.access import Access
    from jobyard.server.operations import Service

    access = Access(token, read_token, auth=auth, origins=origins, hosts=hosts)
    return Application(Service(app), access)
