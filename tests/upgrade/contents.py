"""A namespace's schema and rows, read behind Jobyard's back. Its name is taken out of both."""

import contextlib
import re
import sqlite3

from msgspec import msgpack

_TABLES = ("jobs", "records", "job_counts", "tallies", "entries", "jobs_before")

_POSTGRES_SCHEMA = """
WITH own AS (SELECT * FROM pg_class WHERE relname = ANY(%s))
SELECT relname || ' ' || reloptions::text FROM own
UNION ALL SELECT concat_ws(' ', table_name, column_name, data_type, domain_name, collation_name,
        is_nullable, column_default, identity_generation)
    FROM information_schema.columns WHERE table_name IN (SELECT relname FROM own)
UNION ALL SELECT indexdef FROM pg_indexes WHERE tablename IN (SELECT relname FROM own)
UNION ALL SELECT conname || ' ' || pg_get_constraintdef(oid) FROM pg_constraint
    WHERE conrelid IN (SELECT oid FROM own)
        OR contypid IN (
            SELECT atttypid FROM pg_attribute
            WHERE attrelid IN (SELECT oid FROM own) AND NOT attisdropped
        )
"""


def contents(store_name, backend, url, namespace):
    """`schema` is a sorted list of lines, and `jobs` has a dict for each row, oldest first."""
    schema, jobs = _READERS[store_name](backend, url, namespace)
    lines = (" ".join(str(line).replace(namespace, "jobyard").split()) for line in schema)
    return {"schema": sorted(lines), "jobs": jobs}


def _tables(namespace):
    return [f"{namespace}_{name}" for name in _TABLES]


def _rows(cursor):
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def _sqlite(backend, url, namespace):
    path = url.removeprefix("sqlite:///")
    with contextlib.closing(sqlite3.connect(f"file:{path}?mode=rw", uri=True)) as db:
        found = db.execute("SELECT tbl_name, sql FROM sqlite_master WHERE sql IS NOT NULL")
        schema = [sql for table, sql in found.fetchall() if table in _tables(namespace)]
        jobs = schema and _rows(db.execute(f"SELECT * FROM {namespace}_jobs ORDER BY seq"))
    # SQLite keeps each statement as it was written.
    return [re.sub(r'--.*|"', "", sql) for sql in schema], jobs


def _postgres(backend, url, namespace):
    schema = [line for (line,) in backend.execute(_POSTGRES_SCHEMA, _tables(namespace))]
    jobs = schema and backend.execute(f"SELECT to_json(j) FROM {namespace}_jobs j ORDER BY seq")
    return schema, [row for (row,) in jobs]


def _mysql(backend, url, namespace):
    stored = {name for (name,) in backend.execute("SHOW TABLES")}
    tables = stored.intersection(_tables(namespace))
    schema = [
        f"{table} {re.sub(r'AUTO_INCREMENT=[0-9]+', '', line).rstrip(',')}"
        for table in tables
        for line in backend.execute(f"SHOW CREATE TABLE {table}")[0][1].splitlines()
    ]
    if not schema:
        return [], []
    with backend.connect() as connection, connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {namespace}_jobs ORDER BY seq")
        return schema, _rows(cursor)


def _redis(backend, url, namespace):
    prefix, admin = f"jobyard:{{{namespace}}}:", backend.admin
    names = [name.decode() for name in backend.names(namespace)]
    # The last part of these names is an id, an instant or a pool.
    varying = "(members|history):.*|:(?:serial|shared)$"
    schema = {(re.sub(varying, r"\1", name), admin.type(name)) for name in names}
    schema |= {f"meta {field}" for field in admin.hkeys(f"{prefix}meta")}
    is_old = admin.type(f"{prefix}rows") == b"hash"
    packed = admin.hgetall(prefix + ("rows" if is_old else "jobs"))
    return schema, [_redis_row(packed[seq]) for seq in sorted(packed, key=int)]


def _redis_row(stored):
    """A group stands before its row. Lua packs a table that has no gaps as a list."""
    _, group, packed = stored.split(b"\0", 2) if stored[0] == 0 else (None, None, stored)
    row = msgpack.decode(packed)
    row = dict(enumerate(row, 1)) if isinstance(row, list) else row
    return row | ({"group": group} if group else {})


def _mongodb(backend, url, namespace):
    with backend.client() as client:
        db, schema = client.jobs, []
        for one in db.list_collections(filter={"name": {"$regex": rf"^{namespace}\."}}):
            schema.append((one["name"], one["type"], one["options"]))
            if one["type"] == "collection":
                indexes = db[one["name"]].index_information()
                schema += [
                    (one["name"], name, sorted(index.items())) for name, index in indexes.items()
                ]
        schema += [entry["name"] for entry in db[f"{namespace}.entries"].find({"kind": "schema"})]
        return schema, db[f"{namespace}.jobs"].find(sort=[("_id", 1)]).to_list()


_READERS = {
    "sqlite": _sqlite,
    "postgres": _postgres,
    "mysql": _mysql,
    "redis": _redis,
    "mongodb": _mongodb,
}
