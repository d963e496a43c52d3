"""Add "jobyard.contrib.django" to INSTALLED_APPS, and declare tasks with this `app`."""

from importlib.util import find_spec

from jobyard.model.errors import missing_extra

if find_spec("django") is None:
    raise missing_extra("django", "jobyard.contrib.django")

from jobyard.contrib.django.project import app

__all__ = ["app"]
