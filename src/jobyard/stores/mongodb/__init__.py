"""The store on a MongoDB replica set."""

from jobyard.stores.mongodb.store import MongoStore

__all__ = ["MongoStore"]
