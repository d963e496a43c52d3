"""What a server's settings mean for its jobs. All comes from INFO, as CONFIG is often disabled."""

from redis import exceptions
from redis.connection import Connection

from jobyard.model.errors import ConfigurationError
from jobyard.model.records import Finding
from jobyard.stores.redis.locator import ask

Info = dict[str, str]

_OLDEST = 7
_NEARLY_FULL = 0.9


def read_info(connection: Connection) -> Info:
    try:
        text = ask(connection, "INFO").decode(errors="replace")
    except exceptions.NoPermissionError:
        raise ConfigurationError(
            "this Redis user may not run INFO, which tells whether the server would lose jobs. "
            "Cure: ACL SETUSER NAME +info"
        ) from None
    return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)


def check_server(info: Info, location: str, volatile: bool) -> None:
    """Refuse to make a namespace on a server that would lose jobs."""
    for finding in (_version(info), _eviction(info), _durability(info, volatile)):
        if finding.cure:
            raise ConfigurationError(f"{location}: {finding.detail}. Cure: {finding.cure}")


def examine(info: Info, volatile: bool) -> list[Finding]:
    return [_version(info), _eviction(info), _durability(info, volatile), _memory(info)]


def _version(info: Info) -> Finding:
    version = info["redis_version"]
    name = f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"Redis {version}"
    if int(version.partition(".")[0]) < _OLDEST:
        return Finding("server", f"{name} is too old", f"upgrade to Redis {_OLDEST} or later")
    return Finding(
        "server", f"{name}, in a cluster" if info.get("cluster_enabled") == "1" else name
    )


def _eviction(info: Info) -> Finding:
    policy = info.get("maxmemory_policy", "noeviction")
    if policy.startswith("allkeys"):
        detail = f"the server evicts jobs when it is full (maxmemory-policy {policy})"
        return Finding("eviction", detail, "set `maxmemory-policy noeviction` in redis.conf")
    return Finding("eviction", f"no job is ever evicted (maxmemory-policy {policy})")


def _durability(info: Info, volatile: bool) -> Finding:
    has_file, replicas = info.get("aof_enabled") == "1", int(info.get("connected_slaves", 0))
    if has_file or replicas:
        file = "an append-only file" if has_file else "no append-only file"
        return Finding("durability", f"{file}, and {replicas} connected replicas")
    detail = "the server has no append-only file and no replica, so a restart loses jobs"
    if volatile:
        return Finding("durability", f"{detail}; volatile=true accepts that")
    cure = "set `appendonly yes` in redis.conf, or accept the loss with ?volatile=true in the URL"
    return Finding("durability", detail, cure)


def _memory(info: Info) -> Finding:
    limit = int(info.get("maxmemory", 0))
    used = int(info["used_memory"]) - int(info.get("mem_not_counted_for_evict", 0))
    if not limit:
        return Finding("memory", f"{used / 1e6:,.0f} MB used, with no limit")
    detail = f"{used / 1e6:,.0f} MB used of {limit / 1e6:,.0f} MB"
    cure = "raise maxmemory, or shorten keep_completed: a full server refuses new jobs"
    return Finding("memory", detail, cure if used > _NEARLY_FULL * limit else None)
