"""How much a store holds, as its own server counts it."""

from pathlib import Path
from urllib.parse import urlsplit


def stored_bytes(name, url):
    if name == "sqlite":
        path = Path(url.removeprefix("sqlite:///"))
        return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
    if name == "redis":
        import redis

        with redis.Redis.from_url(url) as client:
            return client.info("memory")["used_memory"]
    if name == "postgres":
        import psycopg

        with psycopg.connect(url) as connection:
            return connection.execute("SELECT pg_database_size(current_database())").fetchone()[0]
    if name == "mysql":
        import pymysql

        # The files, since the sizes in `information_schema.tables` are estimates.
        with pymysql.connect(host="127.0.0.1", port=urlsplit(url).port, user="root") as connection:
            cursor = connection.cursor()
            cursor.execute("""SELECT SUM(file_size) FROM information_schema.innodb_sys_tablespaces
                WHERE name LIKE 'jobyard/%'""")
            return int(cursor.fetchone()[0])
    raise SystemExit(f"the size of {name} is not measured; use sqlite, postgres, redis or mysql")
