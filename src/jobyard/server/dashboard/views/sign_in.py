"""Trading the service's token for a cookie, and ending the session."""

from jobyard.model.errors import JobyardError
from jobyard.server.access import Permission
from jobyard.server.dashboard import session
from jobyard.server.dashboard.context import Reply, RequestContext
from jobyard.server.operations import sessions

_NOT_ENDED = (
    "This browser is signed out. The store could not be told, so a copy of its cookie would "
    "still work. Changing the token ends every session."
)


def form(context: RequestContext, problem: str = "") -> Reply:
    return context.render("sign_in", 401, problem=problem, is_in=False)


def sign_in(context: RequestContext) -> Reply:
    """No form key is needed: the token is secret too, and another tab may have a newer cookie."""
    permission = context.access.permission(context.form.get("token"))
    if permission is Permission.NONE:
        return form(context, "That is not this service's token.")
    # A session that another tab has begun is kept, or the forms in that tab would expire.
    if context.access.auth and permission is not context.session_permission:
        _end(context)
        context.cookie = session.signed_in(context.access.tokens[permission])
    return context.redirect(context.back)


def sign_out(context: RequestContext) -> Reply:
    if context.session_permission is not Permission.NONE:
        context.check_form_key()
    has_ended = _end(context)
    context.cookie = session.anonymous()
    return context.redirect(context.url(), "" if has_ended else _NOT_ENDED)


def _end(context: RequestContext) -> bool:
    try:
        if context.session_permission is not Permission.NONE:
            sessions.end(context.service, context.cookie, session.LIFETIME)
    except JobyardError:
        return False
    return True
