"""A worker freezes itself when asked, just as it has locked some groups or limited queues."""

import importlib
import os
import signal
from pathlib import Path

TRANSACTIONS = {
    "sqlite": "SqliteTransaction",
    "postgres": "PostgresTransaction",
    "mysql": "MysqlTransaction",
    "mongodb": "MongoTransaction",
}
"""Redis has no locks: a script is whole before any other begins."""


def request_for(folder, worker):
    return Path(folder, f"freeze-{worker}")


def take(request):
    """Of the worker, and the campaign that withdraws its request, only one gets true."""
    try:
        request.unlink()
    except FileNotFoundError:
        return False
    return True


def install(store_name, folder, worker):
    def freezing(lock):
        def lock_and_freeze(transaction, scopes):
            locked = lock(transaction, scopes)
            if take(request_for(folder, worker)):
                os.kill(os.getpid(), signal.SIGSTOP)
            return locked

        return lock_and_freeze

    if store_name in TRANSACTIONS:
        module = importlib.import_module(f"jobyard.stores.{store_name}.transaction")
        transaction = getattr(module, TRANSACTIONS[store_name])
        transaction.lock_groups = freezing(transaction.lock_groups)
        transaction.lock_queues = freezing(transaction.lock_queues)
