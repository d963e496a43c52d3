"""Running one function over many items: `jobyard.batch.map`, and the `jobyard map` command."""

from jobyard.batch.library import Result, map

__all__ = ["Result", "map"]
