"""Nothing makes a worker import this module."""

from django.dispatch import receiver
from django.tasks import task
from django.tasks.signals import task_finished

from .models import Order


@task(queue_name="mail")
def welcome(name):
    return {"Ada": "sent"}[name]


@receiver(task_finished)
def note_ending(task_result, **_):
    if task_result.task.name == "welcome":
        Order.objects.create(status=f"welcome {task_result.status}")
