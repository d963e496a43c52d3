"""Addresses that have no page."""

from jobyard.model.names import suggestion
from jobyard.server.dashboard.context import Reply, RequestContext
from jobyard.server.dashboard.rendering import SECTIONS
from jobyard.server.errors import NotFound


def go_back(context: RequestContext) -> Reply:
    """For the address of a form, which a browser may open again from its history."""
    return context.redirect(context.back)


def not_found(context: RequestContext) -> Reply:
    if context.page in ("", "overview"):
        return context.redirect(context.url())
    if context.page in SECTIONS:
        return context.redirect(context.url(context.page, **context.query))
    raise NotFound(f"there is no page {context.page!r:.100}{suggestion(context.page, SECTIONS)}")
