"""Away from the store, on every store and with real workers."""

from jobyard import Spec, pipeline
from tests.support.waiting import wait_until


def test_a_worker_stores_and_runs_what_came_by_the_broker(fleet, make_app, rabbit, namespace):
    producer = make_app(rabbit.url)
    specs = [Spec("awork", {"key": n}, id=f"job-{n}") for n in range(20)]
    specs.append(pipeline(Spec("awork", {"key": 20}), Spec("awork", {"key": 21})).using(id="flow"))
    producer.enqueue_many(specs * 2)
    worker = fleet.start("--broker", rabbit.url, "--concurrency", "1")
    wait_until(lambda: len(fleet.keys("end")) >= 22)
    wait_until(lambda: not rabbit.look(f"{namespace}.jobs.0").message_count)
    fleet.wait_until_drained()
    assert fleet.keys() == list(range(22))
    assert fleet.app.job("flow").result(0) == 21
    assert "pika" not in worker.log.read_text()
