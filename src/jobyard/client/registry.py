"""What an app's code declares: tasks, resources, wrappers and schedules."""

from __future__ import annotations

import atexit
import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import CodeType
from typing import TYPE_CHECKING, Any, cast

from jobyard.client.context import JobContext, running
from jobyard.client.hooks import WorkerHooks
from jobyard.client.resources import Manager, Resource, Scope
from jobyard.client.task import Task
from jobyard.fork import PerProcess
from jobyard.model import callables
from jobyard.model.definition import Definition
from jobyard.model.errors import ConfigurationError
from jobyard.model.pending import PendingJob
from jobyard.model.policy import DEFAULT_POLICY, Policy
from jobyard.model.records import ClaimedJob
from jobyard.model.specs import Spec
from jobyard.model.tasks import Tasks

if TYPE_CHECKING:
    from jobyard.model.schedules import Schedule


class TaskRegistry:
    """An app's declarations. It does no I/O."""

    def __init__(self) -> None:
        self.tasks = Tasks()
        self.resources: list[Resource[Any]] = []
        self.wrappers: list[Manager] = []
        self.step_wrapper: Callable[[JobContext, str], AbstractContextManager[Any]] | None = None
        """It is entered around the function of each step that is run, given the step's name."""
        self.schedules: dict[str, Schedule] = {}
        self._schedule_callers: dict[str, CodeType | None] = {}
        self.extra_queues: set[str] = set()
        """Names or globs that a worker serves by default, though no task names them."""
        self.loaders: list[Callable[[], None]] = []
        """Each declares more tasks, when the modules in `include` are imported."""
        self.worker_hooks = WorkerHooks()
        self._scope_outside_jobs = PerProcess(_scope_until_exit)

    def add_task(self, function: Any, options: Mapping[str, Any], **how: Any) -> Definition:
        definition = Definition(_plain_callable(function), self.tasks.codecs, options, **how)
        self.tasks.add(definition)
        return definition

    def policy_of(self, job: ClaimedJob) -> Policy:
        known = self.tasks.get(job.task)
        return (known.policy if known else DEFAULT_POLICY).for_job(job.options)

    def add_resource(self, function: Callable[[], Any]) -> Resource[Any]:
        resource: Resource[Any] = Resource(function, self._scope_outside_jobs.get)
        self.resources.append(resource)
        return resource

    def add_wrapper(self, function: Callable[..., Any]) -> None:
        others = [
            one for one in self.wrappers if not callables.is_redefinition(one.function, function)
        ]
        self.wrappers = [*others, Manager(function)]

    def add_enqueue_hook(self, function: Callable[[PendingJob], object]) -> None:
        if not callable(function) or callables.is_async(function):
            raise ConfigurationError("on_enqueue takes a plain def, which aenqueue calls too")
        hooks = self.tasks.enqueue_hooks
        hooks[:] = [one for one in hooks if not callables.is_redefinition(one, function)]
        hooks.append(function)

    def add_codec(self, type: type, encode: Callable[..., Any], decode: Callable[..., Any]) -> None:
        self.tasks.codecs.register(type, encode, decode)
        for task in self.tasks.values():
            task.forget_signature()

    def add_schedule(self, name: str, spec: Spec[Any], **timing: Any) -> None:
        from jobyard.model.schedules import Schedule

        if running.get():
            raise ConfigurationError(
                f"schedule {name!r} is declared inside a job, where no worker would see it; "
                "declare it as the app is imported, or use app.add_schedule"
            )
        schedule = Schedule(name, spec, tasks=self.tasks, **timing)
        earlier, caller = self.schedules.get(name), _calling_module()
        is_rerun = _is_rerun(self._schedule_callers.get(name), caller)
        if earlier and earlier.identity != schedule.identity and not is_rerun:
            raise ConfigurationError(f"two schedules are named {name!r}; rename one")
        self.schedules[name], self._schedule_callers[name] = schedule, caller


def _scope_until_exit() -> Scope:
    atexit.register((scope := Scope()).close)
    return scope


def _plain_callable(given: Any) -> Callable[..., Any]:
    if isinstance(given, Task):
        return given.__wrapped__
    if isinstance(given, staticmethod):
        return given.__func__
    if isinstance(given, classmethod | property):
        raise ConfigurationError(
            f"a {type(given).__name__} cannot be declared a task in its class; "
            "use a static method, or app.task(Class.method) after the class"
        )
    if not callable(given):
        raise ConfigurationError("@app.task takes its options by keyword, such as name=")
    return cast("Callable[..., Any]", given)


def _calling_module() -> CodeType | None:
    """The code of the module, or of the notebook's cell, that is being run."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame and frame.f_code


def _is_rerun(earlier: CodeType | None, later: CodeType | None) -> bool:
    """Whether the two are a module and its reload, or cells of a notebook."""
    if earlier is None or later is None or earlier is later:
        return False
    files = {earlier.co_filename, later.co_filename}
    return len(files) == 1 or not any(map(os.path.isfile, files))
