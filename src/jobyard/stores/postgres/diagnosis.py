"""What `jobyard doctor` says of a PostgreSQL server."""

from collections.abc import Iterator

from jobyard.model.records import Finding
from jobyard.stores.postgres.connection import PostgresConnection
from jobyard.stores.sql.connection import StandbyAway

OLD_SECONDS = 60
OLD_TRANSACTIONS = 100

_SETTINGS = """SELECT name, setting FROM pg_settings WHERE name IN
    ('server_version', 'fsync', 'full_page_writes', 'autovacuum', 'synchronous_standby_names')"""
_COPIES = """SELECT current_setting('neon.timeline_id', true) <> '',
    EXISTS (SELECT FROM pg_stat_replication)"""
# Whatever keeps vacuum from removing dead jobs: (what, seconds, transactions since, its fix).
_HOLDING_BACK_VACUUM = """
    SELECT format('process %s of user %s', pid, usename), date_part('epoch', now() - xact_start),
        greatest(age(backend_xmin), age(backend_xid)),
        format('SELECT pg_terminate_backend(%s)', pid)
    FROM pg_stat_activity
    WHERE (datname = current_database() OR datname IS NULL) AND pid <> pg_backend_pid()
        AND usename IS NOT NULL AND COALESCE(backend_xmin, backend_xid) IS NOT NULL
    UNION ALL SELECT format('the prepared transaction %L', gid),
        date_part('epoch', now() - prepared), age(transaction), format('ROLLBACK PREPARED %L', gid)
    FROM pg_prepared_xacts WHERE database = current_database()
    UNION ALL SELECT format('the replication slot %L', slot_name), NULL, age(xmin),
        format('SELECT pg_drop_replication_slot(%L)', slot_name)
    FROM pg_replication_slots WHERE xmin IS NOT NULL AND NOT active
    ORDER BY 3 DESC"""
_DEAD_ROWS = "SELECT pg_stat_get_dead_tuples($1::regclass)"
_MANY_DEAD_ROWS = 50_000


def findings(connection: PostgresConnection, jobs: str) -> Iterator[Finding]:
    settings = dict(connection.query(_SETTINGS))
    pooler = "" if connection.is_direct else ", behind a pooler, so workers poll for new jobs"
    yield Finding("server", f"PostgreSQL {settings['server_version']}{pooler}")
    yield from _durability(connection, settings)
    if settings["autovacuum"] == "off":
        yield Finding("vacuum", "autovacuum is off, so claims slow down", _turn_on("autovacuum"))
    yield from _old_transactions(connection, jobs)


def _durability(connection: PostgresConnection, settings: dict[str, str]) -> list[Finding]:
    standbys = settings["synchronous_standby_names"]
    ((is_neon, connected),) = connection.query(_COPIES)
    if is_neon or standbys == "walproposer":  # Neon's server keeps nothing on its own disk.
        return [Finding("durability", "each commit waits for a quorum of Neon's safekeepers")]
    found = [
        Finding("durability", f"{name} is off, so a power cut can lose jobs", _turn_on(name))
        for name in ("fsync", "full_page_writes")
        if settings[name] == "off"
    ]
    if standbys and (not connected or connection.others_await_standby()):
        fix = "bring the standby back, or take it out of synchronous_standby_names"
        found.append(Finding("durability", str(StandbyAway()), fix))
    detail = f"each commit is flushed to disk, and waits for {'a' if standbys else 'no'} standby"
    return found or [Finding("durability", detail)]


def _old_transactions(connection: PostgresConnection, jobs: str) -> list[Finding]:
    is_bloated = connection.query(_DEAD_ROWS, jobs)[0][0] > _MANY_DEAD_ROWS
    found = []
    for what, seconds, behind, ending in connection.query(_HOLDING_BACK_VACUUM):
        # Another user's times are hidden, but not how many transactions have passed.
        if (seconds or 0) > OLD_SECONDS or behind > OLD_TRANSACTIONS * (1 if is_bloated else 1000):
            age = f"{behind:,} transactions" + (f" and {seconds:,.0f} s" if seconds else "")
            detail = f"{what} is {age} old, and keeps vacuum from clearing finished work"
            found.append(Finding("old transactions", detail, f"end it, if need be with {ending}"))
    return found or [Finding("old transactions", "none")]


def _turn_on(name: str) -> str:
    return f"ALTER SYSTEM SET {name} = on; SELECT pg_reload_conf()"
