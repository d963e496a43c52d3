"""RabbitMQ: it carries notices that wake workers, and jobs that have no other way to the store."""

import logging

import pika  # noqa: F401  Its loggers must exist by now.


def _is_not_ours(record: logging.LogRecord) -> bool:
    return not (record.threadName or "").startswith("jobyard-rabbitmq")


# pika writes several tracebacks at each attempt to reconnect. Jobyard says once what went wrong.
for _name in [name for name in logging.root.manager.loggerDict if name.startswith("pika.")]:
    logging.getLogger(_name).addFilter(_is_not_ours)
