"""What a runner process imports.

A runner finds its app by `module:attribute`, so the attribute's name spells out the function and
its options.
"""

import os
from functools import cache

from msgspec import json

from jobyard.app import App
from jobyard.batch.function import Options, build_app, load_function
from jobyard.model.errors import ConfigurationError, Fail
from jobyard.worker.loading import import_source

SETUP_VARIABLE = "JOBYARD_MAP_SETUP"
"""Names a module to import before the function's. `manage.py jobyard` sets Django up by it."""
_PREFIX = "app_"
_loading = False


class CannotLoad(Fail):
    """Ends the whole run, where a runner that only exited would be started again for ever."""


def app_target(target: str, task: str, options: Options) -> str:
    return f"{__name__}:{_PREFIX}{json.encode((target, task, options)).hex()}"


def refuse_while_loading() -> None:
    if _loading:
        raise ConfigurationError(
            'it starts a map as it is imported; put that under `if __name__ == "__main__":`'
        )


@cache
def __getattr__(name: str) -> App:
    global _loading
    if not name.startswith(_PREFIX):
        raise AttributeError(name)
    spelled = bytes.fromhex(name.removeprefix(_PREFIX))
    target, task, options = json.decode(spelled, type=tuple[str, str, Options])
    _loading = True
    try:
        if setup := os.environ.get(SETUP_VARIABLE):
            import_source(setup)
        return build_app(load_function(target), options)
    except (ConfigurationError, SystemExit) as error:
        reason = "it exits as it is imported" if isinstance(error, SystemExit) else error
        return _failing_app(task, f"another process cannot load {target}: {reason}")
    finally:
        _loading = False


def _failing_app(task: str, message: str) -> App:
    app = App("memory://")

    @app.task(name=task)
    def fail(**_: object) -> None:
        raise CannotLoad(message)

    return app
