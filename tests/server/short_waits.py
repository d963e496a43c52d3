"""A hook for schemathesis, which would otherwise sit out long polls."""

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    for part in (case.query, case.body):
        wait = part.get("wait") if isinstance(part, dict) else None
        if str(wait).replace(".", "", 1).isdecimal() and float(wait) <= 60:
            part["wait"] = type(wait)(0)
