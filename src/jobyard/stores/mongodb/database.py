"""Transactions, wake-ups and health on a MongoDB replica set."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from jobyard.model.errors import JobyardError
from jobyard.model.records import Finding
from jobyard.model.states import State
from jobyard.model.times import SECOND
from jobyard.stores import migrations
from jobyard.stores.contract import Notifier
from jobyard.stores.migrations import ProgressCallback
from jobyard.stores.mongodb.commands import Commands
from jobyard.stores.mongodb.connection import MongoConnection
from jobyard.stores.mongodb.layout import Collections, Document
from jobyard.stores.mongodb.migrator import MongoMigrator
from jobyard.stores.mongodb.retrier import TransactionRetrier, open_transactions
from jobyard.stores.mongodb.transaction import MongoTransaction
from jobyard.stores.rules.database import Database

T = TypeVar("T")

_WATCH_PAUSE = 0.5
_OLD_TRANSACTION = 10 * SECOND

_CLAIMABLE = {"$in": [State.READY, State.SCHEDULED]}
_WORTH_WAKING: list[Document] = [
    {
        "$match": {
            "$or": [
                {"operationType": "insert", "fullDocument.state": _CLAIMABLE},
                {"operationType": "update", "updateDescription.updatedFields.state": _CLAIMABLE},
            ]
        }
    },
    {"$project": {"_id": 1}},
]


class MongoDatabase(Database[MongoTransaction]):
    def __init__(self, url: str, namespace: str) -> None:
        self.connection = MongoConnection(url, namespace)
        self.location, self.namespace = self.connection.location, namespace
        self._retrier = TransactionRetrier(self.connection.app_name, self.location)

    def read(self, work: Callable[[MongoTransaction], T]) -> T:
        return self.connection.run(lambda db: work(MongoTransaction(Commands(db))))

    def write(self, work: Callable[[MongoTransaction], T], *, repeatable: bool = True) -> T:
        """No transaction is run again once it may have been committed, repeatable or not."""
        return self.connection.run(lambda db: self._retrier.run(db, work))

    def version(self) -> int:
        return self.connection.run(
            lambda db: migrations.version_of(MongoMigrator(db, self.location)), migrates=False
        )

    def migrate(self, on_progress: ProgressCallback | None = None) -> int:
        return self.connection.run(
            lambda db: self.connection.migrate(db, on_progress), migrates=False
        )

    def diagnose(self) -> list[Finding]:
        return self.connection.run(_findings)

    def close(self) -> None:
        self.connection.close()


class MongoNotifier(Notifier):
    def __init__(self, connection: MongoConnection) -> None:
        self._connection = connection

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        stopped = threading.Event()

        def follow(db: Collections) -> None:
            with db.jobs.watch(_WORTH_WAKING, max_await_time_ms=1000) as changes:
                changed = True  # A job may have come while nobody was watching.
                while changes.alive and not stopped.is_set():
                    if changed:
                        wake()
                    changed = changes.try_next() is not None

        def keep_following() -> None:
            while not stopped.is_set():
                with contextlib.suppress(JobyardError):
                    self._connection.run(follow)
                stopped.wait(_WATCH_PAUSE)

        threading.Thread(target=keep_following, name="jobyard-watch", daemon=True).start()
        return stopped.set


def _findings(db: Collections) -> list[Finding]:
    hello = db.client.admin.command("hello")
    members = len(hello.get("hosts", ())) + len(hello.get("passives", ()))
    findings = [Finding("server", f"MongoDB {db.client.server_info()['version']}")]
    if hello.get("arbiters"):
        detail = "with an arbiter, writes stop when a member that holds data is lost"
        findings.append(Finding("durability", detail, "replace the arbiter with a full member"))
    elif members == 1:
        findings.append(Finding("durability", "journalled at every commit, on the only member"))
    else:
        findings.append(Finding("durability", "journalled at every commit, on a majority"))
    old = {"transaction.timeOpenMicros": {"$gt": _OLD_TRANSACTION}}
    for one in open_transactions(db.client, old):
        age = one["transaction"]["timeOpenMicros"] // SECOND
        detail = f"{one.get('appName') or one.get('client')} has had one open for {age} s"
        fix = "end that program, or its session with killSessions"
        findings.append(Finding("old transactions", detail, fix))
    return findings
