"""All that Jobyard knows of a task."""

import inspect
from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import cached_property
from typing import Any

from jobyard.model import names
from jobyard.model.errors import InvalidJob
from jobyard.model.options import Options, TaskOptions
from jobyard.model.policy import Policy
from jobyard.model.signature import Signature
from jobyard.model.specs import Spec


class Mode(StrEnum):
    PROCESS = "process"
    THREAD = "thread"
    ASYNC = "async"


class Definition:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        threaded: bool,
        options: Mapping[str, Any],
    ) -> None:
        self.function = function
        self.name = names.key("a task name", function.__name__ if name is None else name)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidJob(f"{self.name} is a generator, so calling it would run nothing")
        if not inspect.iscoroutinefunction(function):
            self.mode = Mode.THREAD if threaded else Mode.PROCESS
        elif threaded:
            raise InvalidJob(f"{self.name} is async, and threaded=True is for def tasks")
        else:
            self.mode = Mode.ASYNC
        given = Options({}).updated(options, allowed=TaskOptions.__optional_keys__).given
        self.policy = Policy(
            **{key: given[key] for key in Policy.__struct_fields__ if key in given}
        )
        if callable(given.get("backoff")):
            del given["backoff"]  # Workers have the function itself.
        self.options = Options(given)
        self.queue: str = given.get("queue", "default")

    @cached_property
    def signature(self) -> Signature:
        """Made at first use, when the names in its annotations have been defined."""
        return Signature(self.name, self.function, Spec)
