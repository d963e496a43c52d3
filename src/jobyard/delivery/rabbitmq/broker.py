"""One namespace of RabbitMQ, as `FallbackEnqueuer` uses it: a publisher, and workers' listeners."""

import itertools
import random
import time
import zlib
from collections.abc import Callable, Sequence

from jobyard.delivery.rabbitmq import messages
from jobyard.delivery.rabbitmq.connection import BrokerConnection
from jobyard.delivery.rabbitmq.listener import Listener
from jobyard.delivery.rabbitmq.publisher import Publisher
from jobyard.delivery.rabbitmq.topology import Topology
from jobyard.fork import PerProcess
from jobyard.model.records import Finding, Tree
from jobyard.model.states import Kind
from jobyard.model.tasks import Tasks
from jobyard.stores.contract import Store

_STORED_TIMEOUT = 2


class Broker:
    def __init__(self, url: str, namespace: str) -> None:
        self.topology = Topology(url, namespace)
        self._publisher = PerProcess(lambda: Publisher(self.topology))
        self._listeners = PerProcess(list[Listener])
        self._round_robin = PerProcess(lambda: itertools.count(random.randrange(2**16)))
        self._last_sent = PerProcess(dict[str, str])
        """By broker queue: the id of the latest job that this process has sent there."""

    def publisher(self) -> Publisher:
        """This process's publisher, which starts to connect at the first call."""
        return self._publisher.get().start_once()

    def send(self, trees: Sequence[Tree], timeout: float, *, in_order: bool) -> None:
        queues = [self._queue_for(tree, in_order) for tree in trees]
        self.publisher().send(list(map(messages.write, queues, trees)), timeout)
        self._last_sent.get().update(zip(queues, [tree[0].id for tree in trees], strict=True))

    def _queue_for(self, tree: Tree, in_order: bool) -> str:
        first = next((job.template for job in tree if job.template.kind is Kind.TASK), None)
        queues = self.topology.ordinary
        if first and first.group is not None:  # A group uses one queue, which keeps its order.
            return queues[zlib.crc32(first.group.encode()) % len(queues)]
        if first and first.priority < 0:
            queues = self.topology.lazy
        return queues[0 if in_order else next(self._round_robin.get()) % len(queues)]

    @property
    def has_jobs_in_transit(self) -> bool:
        """Whether a job that went straight to the store might overtake one that was sent here."""
        return bool(self._last_sent.peek())

    def wait_until_stored(self, store: Store) -> None:
        """Give workers a moment to store the latest job that was sent to each queue."""
        sent, deadline = self._last_sent.get().copy(), time.monotonic() + _STORED_TIMEOUT
        while len(store.queries.get([*sent.values()])) < len(sent) and time.monotonic() < deadline:
            time.sleep(0.02)
        if sent == self._last_sent.peek():
            self._last_sent.pop()

    def listen(
        self,
        store: Callable[[], Store],
        tasks: Tasks,
        wake: Callable[[], None],
        patterns: Callable[[], list[str]],
    ) -> Callable[[], None]:
        listeners = self._listeners.get()
        listener = Listener(self.topology, self.publisher, store, tasks, wake, patterns)
        listeners.append(listener)

        def stop() -> None:
            listeners.remove(listener)
            listener.stop()

        return stop

    def may_hold_jobs(self) -> bool:
        return any(listener.may_hold_jobs() for listener in self._listeners.get()[:1])

    def diagnose(self) -> list[Finding]:
        try:
            with BrokerConnection(self.topology.parameters):
                return [Finding("broker", f"{self.topology.location} answers")]
        except Exception as error:
            fix = "check that it is running, and the URL's host, port, vhost and credentials"
            return [Finding("broker", self.topology.describe(error), fix)]

    def close(self) -> None:
        if publisher := self._publisher.pop():
            publisher.close()
