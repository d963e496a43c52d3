"""What `jobyard doctor` says of a MySQL or MariaDB server."""

from collections.abc import Iterator

from jobyard.model.errors import StoreUnavailable
from jobyard.model.records import Finding
from jobyard.stores.mysql.connection import MysqlConnection
from jobyard.stores.sql.connection import StandbyAway

OLD_SECONDS = 60

_SMALLEST_PACKET = 16 * 2**20
_SETTINGS = """SELECT VERSION(), @@innodb_flush_log_at_trx_commit, @@log_bin, @@sync_binlog,
    @@max_allowed_packet"""
_SEMI_SYNC = """SHOW GLOBAL {0} WHERE variable_name
    IN ('rpl_semi_sync_master_{1}', 'rpl_semi_sync_source_{1}')"""
# Its start is in the server's own time zone.
_OLD_TRANSACTIONS = """SELECT trx_mysql_thread_id, age FROM (
        SELECT trx_mysql_thread_id,
            TIMESTAMPDIFF(SECOND, trx_started, CONVERT_TZ(NOW(), '+00:00', 'SYSTEM')) AS age
        FROM information_schema.innodb_trx
    ) AS open WHERE age >= {} ORDER BY age DESC"""


def findings(connection: MysqlConnection) -> Iterator[Finding]:
    ((version, flush, binlog, sync_binlog, packet),) = connection.query(_SETTINGS)
    yield Finding("server", version if "MariaDB" in version else f"MySQL {version}")
    if flush in (0, 2):
        danger = "a power cut" if flush else "a crash"
        detail = f"innodb_flush_log_at_trx_commit is {flush}, so {danger} can lose jobs"
        yield Finding("durability", detail, _set("innodb_flush_log_at_trx_commit", 1))
    elif binlog and sync_binlog != 1:
        detail = f"sync_binlog is {sync_binlog}, so a power cut can lose jobs"
        yield Finding("durability", detail, _set("sync_binlog", 1))
    else:
        yield Finding("durability", "each commit is flushed to disk")
    yield from _replica(connection)
    if packet < _SMALLEST_PACKET:
        detail = f"max_allowed_packet is {packet:,}, too small for large arguments and results"
        yield Finding("packets", detail, _set("max_allowed_packet", 4 * _SMALLEST_PACKET))
    yield from _old_transactions(connection)


def _replica(connection: MysqlConnection) -> Iterator[Finding]:
    if "ON" not in dict(connection.query(_SEMI_SYNC.format("VARIABLES", "enabled"))).values():
        return
    fix = "bring a semi-synchronous replica back"
    if connection.others_await_standby():
        yield Finding("replica", str(StandbyAway()), fix)
    elif "ON" in dict(connection.query(_SEMI_SYNC.format("STATUS", "status"))).values():
        yield Finding("replica", "each commit waits for a semi-synchronous replica")
    else:
        detail = "the server has given up waiting for a replica, so a failover can lose jobs"
        yield Finding("replica", detail, fix)


def _old_transactions(connection: MysqlConnection) -> list[Finding]:
    try:
        old = connection.query(_OLD_TRANSACTIONS.format(OLD_SECONDS))
    except StoreUnavailable as error:
        if "PROCESS" not in str(error):
            raise
        return [Finding("old transactions", "not visible without the PROCESS privilege")]
    return [
        Finding(
            "old transactions",
            f"connection {id} has had one open for {age:,} s, which keeps old rows from the purge",
            f"end it, if need be with KILL {id}",
        )
        for id, age in old
    ] or [Finding("old transactions", "none")]


def _set(name: str, value: int) -> str:
    return f"SET GLOBAL {name} = {value}, and put the same in the server's option file"
