"""The dashboard: server-rendered pages over the Store contract.

`routes` guards every request and hands a `Visit` to one of the `views`, which are plain blocking
functions. The script in `static/` only keeps pages fresh; everything works without it.
"""

from jobyard.server.dashboard.routes import dashboard_router

__all__ = ["dashboard_router"]
