"""How much a store holds, as its own server counts it."""

from pathlib import Path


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
    raise SystemExit(f"the size of {name} is not measured; use sqlite, postgres or redis")
