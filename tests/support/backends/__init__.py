"""The stores that tests run on. Each module here is one, and defines `Backend(folder)` with:

start(), stop()             Start on an empty or earlier folder; end at once, as a crash would.
url_for(namespace)          Where that namespace should live.
drop(namespace)             Free what it stored.
set_schema_version(namespace, n), set_next_key(namespace, n)
                            Reach behind Jobyard's back, in a namespace that exists.

and, if it is a server, `port` (which its URL holds as `127.0.0.1:PORT`) and `server`, a
`processes.Server`.
"""

import contextlib
import importlib
import pkgutil
import tempfile
from pathlib import Path

BACKENDS = sorted(module.name for module in pkgutil.iter_modules(__path__))
SERVERS = [name for name in BACKENDS if name != "sqlite"]


@contextlib.contextmanager
def running(name, **options):
    # Not under pytest's own folder, which a server that drops root could not enter.
    with tempfile.TemporaryDirectory(prefix=f"jobyard-{name}-") as folder:
        backend = importlib.import_module(f"{__name__}.{name}").Backend(Path(folder), **options)
        backend.start()
        try:
            yield backend
        finally:
            backend.stop()
