"""A RabbitMQ node on loopback, and a plain AMQP client for looking into it."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import warnings
from pathlib import Path

import pika

from tests.support.processes import Server, free_port, missing

_PROGRAMS = Path("/usr/lib/rabbitmq/bin")  # Those on Debian's PATH insist on another user.


def _program(name):
    return shutil.which(name, path=_PROGRAMS) or shutil.which(name) or missing("RabbitMQ")


def _is_listening(port):
    socket.create_connection(("127.0.0.1", port), timeout=5).close()
    return True


class RabbitMQ:
    """`settings` are lines of rabbitmq.conf."""

    def __init__(self, folder, settings=()):
        self.port, epmd_port = free_port(), free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/"
        (folder / "rabbitmq.conf").write_text("".join(f"{line}\n" for line in settings))
        (folder / "plugins").write_text("[].")
        self._env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            "RABBITMQ_PID_FILE": str(folder / "pid"),
            "RABBITMQ_NODENAME": "t@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODE_PORT": str(self.port),
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "-start_epmd false +sbwt none +sbwtdcpu none +sbwtdio none "
                "-kernel inet_dist_use_interface {127,0,0,1}"
            ),
        }
        # Started here, as the node's own would become a daemon and outlive the tests.
        self._epmd = Server(
            [_program("epmd")], folder, lambda: _is_listening(epmd_port), env=self._env
        )
        self.server = Server([_program("rabbitmq-server")], folder, self._answers, env=self._env)

    def _answers(self):
        with self.channel():
            return True

    @contextlib.contextmanager
    def channel(self):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            connection = pika.BlockingConnection(pika.URLParameters(self.url))
        with connection:
            channel = connection.channel()
            channel.confirm_delivery()
            yield channel

    def publish(self, queue, *bodies, **properties):
        with self.channel() as channel:
            for body in bodies:
                channel.basic_publish("", queue, body, pika.BasicProperties(**properties), True)

    def look(self, queue):
        """Its `message_count` (ready ones only) and `consumer_count`, or None if it is absent."""
        with self.channel() as channel, contextlib.suppress(pika.exceptions.ChannelClosedByBroker):
            return channel.queue_declare(queue, passive=True).method

    def take(self, queue):
        """Remove its messages, and return the properties and body of each."""
        with self.channel() as channel:
            found = []
            while (got := channel.basic_get(queue, auto_ack=True))[0]:
                found.append(got[1:])
            return found

    def control(self, *words):
        command = [_program("rabbitmqctl"), "-q", *words]
        options = {"check": True, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(command, env=self._env, **options).stdout


@contextlib.contextmanager
def running_rabbitmq(*settings):
    with tempfile.TemporaryDirectory(prefix="jobyard-rabbitmq-") as folder:
        node = RabbitMQ(Path(folder), settings)
        with node._epmd, node.server:
            yield node
