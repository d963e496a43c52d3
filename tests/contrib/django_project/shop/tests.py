from django.test import TestCase

from jobyard.contrib.django import app

from .models import Order
from .tasks import ship


class Shipping(TestCase):
    def test_a_job_runs_within_the_test(self):
        order = Order.objects.create()
        with app.testing() as t:
            ship.enqueue(order.id)
            t.run()
        order.refresh_from_db()
        assert order.status == "shipped"

    def test_a_stray_job_stays_in_the_test(self):
        assert ship.enqueue(1).info().state == "ready"
