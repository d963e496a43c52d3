"""The AppConfig, which sets Jobyard up as Django starts."""

from collections.abc import Iterator
from typing import Any

import django
from django.apps import AppConfig
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules

from jobyard.contrib.django.connections import fresh_connections
from jobyard.contrib.django.pending import send_test_writes
from jobyard.contrib.django.project import app


class JobyardConfig(AppConfig):
    name = "jobyard.contrib.django"
    label = "jobyard"

    def ready(self) -> None:
        app.backend.read_settings()
        app.around(_send_test_writes_after_job)
        app.around(fresh_connections)
        post_migrate.connect(_create_schema)
        if django.VERSION >= (6,):
            from django.tasks import task_backends

            task_backends.all()  # Making a backend tells workers of its queues.
        autodiscover_modules("tasks")


def _send_test_writes_after_job() -> Iterator[None]:
    """`testing().run()` must find what a job enqueued inside its own `atomic()` block."""
    try:
        yield
    finally:
        send_test_writes()


def _create_schema(using: str, **_: Any) -> None:
    if using == app.backend.database and app.backend.shares_database():
        app.backend.store.admin.migrate()
