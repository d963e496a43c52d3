import os
import platform
import shutil
from pathlib import Path

from pymongo import MongoClient

from tests.support.processes import Server, free_port, missing
from tests.support.waiting import wait_until

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def mongod():
    if native := shutil.which("mongod"):
        return [native]
    installed = CACHE / "jobyard/mongodb/bin/mongod"
    if not installed.exists():
        missing("MongoDB")
    if platform.machine() == "x86_64":
        return [str(installed)]
    cpu = "Nehalem,+avx,+xsave,+pclmulqdq"  # The least that it runs on is the quickest to emulate.
    return ["qemu-x86_64", "-L", "/usr/x86_64-linux-gnu", "-cpu", cpu, str(installed)]


class Backend:
    """A replica set of one member. Without `initiate` it waits to be made part of a larger one."""

    def __init__(self, folder, replica_set=True, initiate=True):
        self.port = free_port()
        self._must_lead = replica_set and initiate
        self._is_new = True
        command = [*mongod(), "--dbpath", str(folder), "--bind_ip", "127.0.0.1"]
        command += ["--port", str(self.port), "--nounixsocket", "--quiet"]
        command += ["--wiredTigerCacheSizeGB", "1", "--slowms", "10000"]
        command += ["--setParameter", "diagnosticDataCollectionEnabled=false"]
        if replica_set:
            command += ["--replSet", "rs", "--oplogSize", "200"]
        self.server = Server(command, folder, self._hello)

    def client(self, **options):
        return MongoClient("127.0.0.1", self.port, directConnection=True, **options)

    def _hello(self):
        with self.client(timeoutMS=2000) as client:
            return client.admin.command("hello")

    def start(self):
        self.server.start()
        if not self._must_lead:
            return
        if self._is_new:
            self.initiate()
        with self.client() as client:
            wait_until(lambda: client.admin.command("hello")["isWritablePrimary"], deadline=120)

    def initiate(self, *others):
        self._is_new = False
        ports = [member.port for member in (self, *others)]
        members = [{"_id": n, "host": f"127.0.0.1:{port}"} for n, port in enumerate(ports)]
        with self.client() as client:
            client.admin.command("replSetInitiate", {"_id": "rs", "members": members})

    def stop(self):
        self.server.kill()

    def url_for(self, namespace):
        # Without the option the driver would find the member's own address, and go round a proxy.
        return f"mongodb://127.0.0.1:{self.port}/jobs?directConnection=true"

    def drop(self, namespace):
        with self.client(w=1) as client:
            # A killed worker may have left a transaction open, for which a drop would wait.
            client.admin.command("killAllSessions", [])
            for name in client.jobs.list_collection_names():
                if name.startswith(f"{namespace}."):
                    client.jobs.drop_collection(name)

    def empty(self, namespace):
        """Leave only the schema. The store reads what a majority has, so the deletes wait for one.

        A killed worker's last write may land after a pass, so it ends with one that finds nothing.
        """
        with self.client(w="majority") as client:
            client.admin.command("killAllSessions", [])
            names = client.jobs.list_collection_names(filter={"type": "collection"})
            unwanted = {
                name: {"kind": {"$ne": "schema"}} if name.endswith(".entries") else {}
                for name in names
                if name.startswith(f"{namespace}.")
            }
            while sum(client.jobs[n].delete_many(q).deleted_count for n, q in unwanted.items()):
                pass

    def _set(self, namespace, name, value):
        with self.client() as client:
            key = {"kind": "schema", "name": name}
            client.jobs[f"{namespace}.entries"].update_one(key, {"$set": {"value": value}})

    def set_schema_version(self, namespace, n):
        self._set(namespace, "version", str(n))

    def set_next_key(self, namespace, n):
        self._set(namespace, "last_seq", n - 1)
