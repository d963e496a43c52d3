"""What the planner knows of tasks: an app's own, and those that workers have published."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jobyard.model import callables
from jobyard.model.definition import Definition
from jobyard.model.errors import ConfigurationError
from jobyard.model.records import Route

if TYPE_CHECKING:
    from jobyard.model.pending import PendingJob
    from jobyard.model.values.codec import Codecs


class Tasks(dict[str, Definition]):
    """An app's tasks, by name and by alias."""

    def __init__(self) -> None:
        self.published: Mapping[str, Route] | None = None
        """None in a planner that takes a spec by name as it is."""
        self.enqueue_hooks: list[Callable[[PendingJob], object]] = []

    @cached_property
    def codecs(self) -> Codecs:
        from jobyard.model.values.codec import Codecs

        return Codecs()

    def names(self) -> list[str]:
        """Sorted, without aliases."""
        return sorted({task.name for task in self.values()})

    def add(self, task: Definition) -> None:
        taken = {self[name] for name in (task.name, *task.aliases) if name in self}
        for earlier in taken:
            is_renamed = earlier.name != task.name
            if is_renamed or not callables.is_redefinition(earlier.function, task.function):
                raise _clash(earlier, task)
        for earlier in taken:
            earlier.is_replaced = not callables.is_same(earlier.function, task.function)
            for name in earlier.aliases:
                self.pop(name, None)
        self.update(dict.fromkeys((task.name, *task.aliases), task))

    def route_of(self, name: str) -> Route | None:
        return self[name].route if name in self else (self.published or {}).get(name)

    def encode_named(self, name: str, params: Mapping[str, Any]) -> str:
        if name in self:
            return self[name].signature.encode_named(params)
        from jobyard.model.values.codec import dump

        return dump(self.codecs.untyped, dict(params), f"the arguments of {name}")

    def without_hooks(self) -> Tasks:
        copy = Tasks()
        copy.update(self)
        copy.codecs, copy.published = self.codecs, self.published
        return copy


def _clash(earlier: Definition, later: Definition) -> ConfigurationError:
    name = min({earlier.name, *earlier.aliases} & {later.name, *later.aliases})
    first, second = (callables.origin_of(one.function) for one in (earlier, later))
    both = f"two callables made from {first}" if first == second else f"{first} and {second}"
    message = f"{both} are both the task {name!r}; rename one with @app.task(name=...)"
    if first == second and ".<locals>." in first:
        message += ". If that is a decorator's wrapper, put functools.wraps on it"
    return ConfigurationError(message)
