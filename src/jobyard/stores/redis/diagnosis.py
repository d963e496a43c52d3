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
            "Fix: ACL SETUSER NAME +info"
        ) from None
    except exceptions.ResponseError as error:
        if "unknown command" not in str(error):
            raise
        return {}
    return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)


def check_server(info: Info, location: str, volatile: bool) -> None:
    """Refuse to make a namespace on a server that would lose jobs."""
    for finding in (_version(info), _eviction(info), _durability(info, volatile)):
        if finding.fix:
            raise ConfigurationError(f"{location}: {finding.detail}. Fix: {finding.fix}")


def examine(info: Info, volatile: bool) -> list[Finding]:
    return [_version(info), _eviction(info), _durability(info, volatile), _memory(info)]


def _unknown(subject: str, field: str) -> Finding:
    return Finding(subject, f"unknown, since the server's INFO has no {field}")


def _version(info: Info) -> Finding:
    if "dragonfly_version" in info:
        detail = "Dragonfly cannot be a store: it keeps only snapshots, and its scripts differ"
        return Finding("server", detail, f"use Redis {_OLDEST} or later, or Valkey")
    if not (major := (version := info.get("redis_version", "")).partition(".")[0]).isdecimal():
        return _unknown("server", "redis_version")
    name = f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"Redis {version}"
    if int(major) < _OLDEST:
        return Finding("server", f"{name} is too old", f"upgrade to Redis {_OLDEST} or later")
    return Finding(
        "server", f"{name}, in a cluster" if info.get("cluster_enabled") == "1" else name
    )


def _eviction(info: Info) -> Finding:
    if not (policy := info.get("maxmemory_policy")):
        return _unknown("eviction", "maxmemory_policy")
    if policy == "noeviction" or policy.startswith("volatile-"):
        return Finding("eviction", f"no job is ever evicted (maxmemory-policy {policy})")
    detail = f"the server evicts jobs when it is full (maxmemory-policy {policy})"
    return Finding("eviction", detail, "set `maxmemory-policy noeviction` in redis.conf")


def _durability(info: Info, volatile: bool) -> Finding:
    has_file, replicas = info.get("aof_enabled"), _number(info, "connected_slaves")
    file = {"1": "an", "0": "no"}.get(has_file or "", "an unknown state of the")
    count = "an unknown number of" if replicas is None else replicas
    if has_file != "0" or replicas != 0:
        return Finding("durability", f"{file} append-only file, and {count} connected replicas")
    detail = "the server has no append-only file and no replica, so a restart loses jobs"
    if volatile:
        return Finding("durability", f"{detail}; volatile=true accepts that")
    fix = "set `appendonly yes` in redis.conf, or accept the loss with ?volatile=true in the URL"
    return Finding("durability", detail, fix)


def _memory(info: Info) -> Finding:
    limit, used = _number(info, "maxmemory"), _number(info, "used_memory")
    if used is None:
        return _unknown("memory", "used_memory")
    used -= _number(info, "mem_not_counted_for_evict") or 0
    if not limit:
        bound = "an unknown" if limit is None else "no"
        return Finding("memory", f"{used / 1e6:,.0f} MB used, with {bound} limit")
    detail = f"{used / 1e6:,.0f} MB used of {limit / 1e6:,.0f} MB"
    fix = "raise maxmemory, or shorten keep_completed: a full server refuses new jobs"
    return Finding("memory", detail, fix if used > _NEARLY_FULL * limit else None)


def _number(info: Info, field: str) -> int | None:
    return int(info[field]) if info.get(field, "").isdecimal() else None
