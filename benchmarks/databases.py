"""Empty databases on one SQL server, which takes longer to start than a trial takes to run."""

import contextlib
import uuid

from tests.support.backends import running


@contextlib.contextmanager
def databases(name):
    """Yields a `System.store`."""
    with running(name) as backend:

        @contextlib.contextmanager
        def empty(_folder):
            database = f"b{uuid.uuid4().hex[:12]}"
            backend.execute(f"CREATE DATABASE {database}")
            yield f"{backend.url.rpartition('/')[0]}/{database}"
            # Or its vacuum or purge would run beside the next trial.
            force = " WITH (FORCE)" if name == "postgres" else ""
            backend.execute(f"DROP DATABASE {database}{force}")

        yield empty
