"""What the service does, whichever way a request came in. `catalog` lists the operations."""

from jobyard.server.operations.service import Service

__all__ = ["Service"]
