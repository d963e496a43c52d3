"""The app, for a process in which nothing else sets Django up: a runner, or `jobyard` itself."""

import django
from django.apps import apps

from jobyard.contrib.django.project import app

if not apps.ready:
    django.setup()

__all__ = ["app"]
