"""The same Celery on RabbitMQ, with publisher confirms and late acknowledgements."""

from contextlib import asynccontextmanager

from benchmarks.probe import OPT
from benchmarks.systems import celery
from benchmarks.systems.celery import app, worker
from benchmarks.systems.warm import warm_up

__all__ = ["producer", "worker"]

app.conf.update(broker_transport_options={"confirm_publish": True}, task_default_queue=OPT["name"])


@asynccontextmanager
async def producer():
    async with celery.producer() as (one, many):
        warm_up(one)
        yield one, many
