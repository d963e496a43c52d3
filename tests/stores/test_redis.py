"""What is particular to one Redis server: its settings, users, TLS, memory and URLs."""

import contextlib
import re
import threading
from pathlib import Path

import pytest
import redis

import jobyard.stores.redis
from jobyard import Spec, StoreUnavailable, parallel, pipeline
from jobyard.model import outcomes
from jobyard.model.errors import ConfigurationError
from jobyard.model.records import Retention
from jobyard.model.states import Pool
from jobyard.stores import open_store
from jobyard.stores.contract import ARGS_BLOCK, MAX_BATCH
from jobyard.stores.redis.address import parse_address
from jobyard.stores.redis.diagnosis import check_server, examine
from jobyard.stores.redis.scripts import COMMANDS
from tests.support.backends import running
from tests.support.backends.redis import certified
from tests.support.driver import HOUR, Driver, specs
from tests.support.fleet import Fleet
from tests.support.processes import free_port
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("redis")


@pytest.fixture
def drive(namespace, store_name):
    """`drive(url)` gives a driver of the store there."""
    with contextlib.ExitStack() as stack:

        def open_driver(url, retention=None):
            store = open_store(url, namespace, retention)
            return Driver(stack.enter_context(contextlib.closing(store)))

        yield open_driver


@pytest.fixture
def own_fleet(own_backend, namespace, tmp_path):
    with Fleet(own_backend.url_for(namespace), namespace, tmp_path) as fleet:
        yield fleet


def problems(store):
    return {finding.subject: finding.fix for finding in store.admin.diagnose() if finding.fix}


def run_a_flow(yard):
    yard.add(pipeline(Spec("first", group="g"), parallel(Spec("last", label="l"))))
    assert yard.drain() == [["first"], ["last"]]


def assert_wakes(yard):
    woken = threading.Event()
    stop = yard.store.notifier.watch(woken.set)
    try:
        wait_until(woken.is_set, "the subscription")
        woken.clear()
        yard.add(Spec("waker", queue="unserved"))
        wait_until(woken.is_set, "a wake-up")
    finally:
        stop()


@pytest.mark.parametrize(
    ("settings", "query", "fix"),
    [
        ({"appendonly": "no"}, "", "appendonly yes"),
        ({"maxmemory_policy": "allkeys-lru"}, "", "maxmemory-policy noeviction"),
        ({"maxmemory_policy": "allkeys-random"}, "?volatile=true", "maxmemory-policy noeviction"),
    ],
)
def test_a_server_that_would_lose_jobs_is_refused_even_without_config(drive, settings, query, fix):
    with running("redis", rename_command="CONFIG hidden", **settings) as server:
        with pytest.raises(ConfigurationError, match=fix):
            drive(server.url_for("") + query).add(Spec("a"))
        assert server.admin.dbsize() == 0


HEALTHY = {"redis_version": "7.2.4", "maxmemory_policy": "noeviction", "aof_enabled": "1"}
HEALTHY |= {"connected_slaves": "0", "used_memory": "1000", "maxmemory": "0"}


@pytest.mark.parametrize("field", HEALTHY)
def test_what_info_lacks_is_unknown(field):
    info = {name: value for name, value in HEALTHY.items() if name != field}
    check_server(info, "the server", volatile=False)
    findings = examine(info, volatile=False)
    assert sum("unknown" in finding.detail for finding in findings) == 1


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("maxmemory_policy", "optimistic-volatile", "noeviction"),
        ("dragonfly_version", "df-v1.27.0", "Dragonfly"),
    ],
)
def test_a_server_of_another_kind_is_refused(field, value, named):
    with pytest.raises(ConfigurationError, match=named):
        check_server(HEALTHY | {field: value}, "the server", volatile=True)


@pytest.mark.parametrize("disabled", ["SPUBLISH", "SPUBLISH SSUBSCRIBE INFO CLUSTER"])
def test_a_host_may_disable_commands(drive, tmp_path, disabled):
    lines = tmp_path / "disabled.conf"
    lines.write_text("".join(f'rename-command {name} ""\n' for name in disabled.split()))
    with running("redis", include=lines) as server:
        yard = drive(server.url_for(""))
        run_a_flow(yard)
        assert_wakes(yard)
        assert problems(yard.store) == {}


def test_volatile_accepts_a_server_with_no_file(drive):
    with running("redis", appendonly="no") as server:
        yard = drive(server.url_for("") + "?volatile=true")
        run_a_flow(yard)
        assert problems(yard.store) == {}
        assert list(problems(drive(server.url_for("")).store)) == ["durability"]


def test_a_replica_stands_in_for_the_file_but_takes_no_jobs(drive):
    with (
        running("redis", appendonly="no", repl_diskless_sync_delay=0) as primary,
        running("redis", appendonly="no", replicaof=f"127.0.0.1 {primary.port}") as replica,
    ):
        wait_until(lambda: replica.admin.info()["master_link_status"] == "up")
        with pytest.raises(StoreUnavailable, match=r"(?i)read.?only"):
            drive(replica.url_for("")).add(Spec("a"))
        run_a_flow(drive(primary.url_for("")))


def test_no_key_has_a_time_to_live_for_a_volatile_policy_to_evict(drive):
    with running("redis", maxmemory_policy="volatile-lru") as server:
        yard = drive(server.url_for(""))
        run_a_flow(yard)
        yard.store.metadata.init_counter("pages", 2)
        yard.store.metadata.announce("worker", "{}", 10**9)
        assert server.admin.info("keyspace")["db0"]["expires"] == 0
        assert problems(yard.store) == {}

        server.admin.config_set("maxmemory-policy", "allkeys-lfu")
        assert "noeviction" in problems(yard.store)["eviction"]


def test_a_full_server_refuses_jobs_while_workers_drain_and_prune(own_backend, own_fleet):
    fleet = own_fleet
    jobs = fleet.app.enqueue_many([Spec("work", {"key": "x" * 100_000})] * 100)
    own_backend.admin.config_set("maxmemory", 8_000_000)

    for spec in (Spec("work"), Spec("work", group="g")):
        with pytest.raises(StoreUnavailable, match="is full"):
            fleet.app.enqueue(spec)
    assert fleet.app.queue("default").stats().unfinished == len(jobs)
    assert "maxmemory" in problems(fleet.app.store)["memory"]

    with pytest.raises(StoreUnavailable, match="is full"):
        fleet.app.store.check_writable()
    fleet.start(SAMPLE_KEEP="0")
    wait_until(lambda: not fleet.app.store.queries.stats(), "every job to be run and pruned")
    assert len(fleet.events("end")) == len(jobs)
    wait_until(lambda: not problems(fleet.app.store), "the memory to be freed")
    fleet.wait_for_start(fleet.enqueue("work"))


@pytest.mark.parametrize("pool", [Pool.UNKNOWN, Pool.SERIAL])
def test_jobs_that_are_gone_leave_nothing_behind(drive, backend, url, namespace, pool):
    yard = drive(url, Retention(0, 0))
    yard.store.admin.migrate()
    at_first = set(backend.names(namespace))
    yard.add(*specs("abc"), pool=pool)
    yard.add(*specs("de", group="g", group_limit=2, priority=3, label="l"), pool=pool)
    yard.add(Spec("f", unique="u", expires=HOUR, on_finish=Spec("after")), Spec("g", delay=HOUR))
    yard.add(pipeline(Spec("h"), parallel(specs("ij"))))
    yard.claim()
    yard.fail("a")
    yard.complete(*"bcdefh")
    yard.remove("b", "g")
    yard.drain()
    yard.sweep()

    names = {name.decode().split(":")[2] for name in set(backend.names(namespace)) - at_first}
    assert names == {"history", "stale"}


def test_plain_jobs_cost_commands_by_the_batch(drive, own_backend):
    def commands_for(count):
        own_backend.admin.config_resetstat()
        yard.add(*[Spec("plain")] * count)
        yard.settle(*(outcomes.completed(job, "1") for job in yard.ask(count).jobs))
        return own_backend.admin.info("stats")["total_commands_processed"]

    yard = drive(own_backend.url_for(""))
    commands_for(2)
    assert commands_for(1500) == commands_for(2)


@pytest.fixture
def counted(drive, own_backend):
    """A driver whose `commands(function, ...)` says how many commands a call makes Redis run."""

    def commands(function, *args, **kwargs):
        own_backend.admin.config_resetstat()
        function(*args, **kwargs)
        return own_backend.admin.info("stats")["total_commands_processed"]

    yard = drive(own_backend.url_for(""))
    yard.ask()  # The first use of a script costs one more.
    yard.commands = commands
    return yard


def test_a_claim_for_one_pool_reads_no_job_of_the_other(counted):
    def commands_behind(count):
        counted.add(*[Spec("slow")] * count, Spec("slow", group=str(count)), pool=Pool.SERIAL)
        return counted.commands(counted.ask, skip=["slow"])

    assert commands_behind(1) == commands_behind(2 * MAX_BATCH)


def test_a_claim_reads_only_the_queues_that_it_takes_from(counted):
    queues = [f"q{n}" for n in range(2000)]
    counted.add(*(Spec("t", queue=queue) for queue in queues[1000:]))
    counted.ask(1, queues)

    few = counted.commands(counted.ask, 5, queues[1001:1006])
    assert counted.commands(counted.ask, 5, queues) == few


def test_a_wide_group_is_claimed_by_pages_of_its_line(counted):
    counted.add(*[Spec("t", group="g", group_limit=1000)] * 1001)
    assert counted.commands(counted.ask, 1000) < 100
    assert counted.groups() == {"g": (1000, 1000, 1)}


def test_a_claim_moves_a_bounded_number_of_jobs_however_many_queues(drive, url):
    yard, queues = drive(url), [f"q{n}" for n in range(100)]
    yard.add(*(Spec("slow", queue=queue) for queue in queues for _ in range(50)))
    yard.add(Spec("quick", queue=queues[-1]), pool=Pool.SHARED)

    claim = yard.ask(50, queues, skip=["slow"])
    assert ([job.task for job in claim.jobs], claim.more) == (["quick"], True)
    moved = sum(job.pool is Pool.SERIAL for job in yard.find(5000, states=["ready"]))
    assert MAX_BATCH <= moved <= MAX_BATCH + len(queues)


def test_reading_without_arguments_never_touches_them(drive, backend, url, namespace):
    yard = drive(url)
    (id,) = yard.add(parallel(Spec("a", {"text": "x" * ARGS_BLOCK})))
    backend.admin.set(f"jobyard:{{{namespace}}}:args", "Any read of this as a hash fails.")

    queries = yard.store.queries
    assert queries.states([id, "missing", id]) == {id: "blocked"}
    assert [job.args for job in queries.get([id], with_args=False)] == [""]
    (member,) = queries.children(id, 0, 5, with_args=False)
    assert (member.args, member.args_size) == ("", ARGS_BLOCK)


def test_abandon_goes_through_more_jobs_than_one_step_reads(drive, url):
    yard, sizes = drive(url), {"a": 1, "b": 2 * MAX_BATCH, "c": 1}
    yard.add(*(Spec("t", queue=queue) for queue, size in sizes.items() for _ in range(size)))
    yard.ask(1, ["b"])

    yard.store.transitions.abandon(yard.ask(3 * MAX_BATCH, sizes).jobs[0].token)
    assert [queue.running for queue in yard.store.queries.stats()] == [0, 1, 0]


def test_batches_larger_than_lua_can_unpack(drive, url):
    yard = drive(url, Retention(0, 0))
    ids = yard.add(*[Spec("plain")] * 9000)
    jobs = yard.ask(9000).jobs
    assert [job.id for job in jobs] == ids
    yard.settle(*(outcomes.completed(job, "1") for job in jobs))
    assert yard.counts() == {"completed": 9000}
    yard.sweep()
    assert yard.counts() == {}


def test_scripts_are_sent_again_when_the_server_forgets_them(drive, backend, url):
    yard = drive(url)
    yard.add(Spec("a"))
    backend.admin.script_flush()
    yard.add(Spec("b"))
    assert yard.claim() == ["a", "b"]


def test_a_claim_whose_reply_is_lost_is_not_repeated(drive, backend, url):
    with Proxy(backend.port) as proxy:
        yard = drive(proxy.url(url))
        yard.add(*specs("abc"))
        assert yard.claim(1) == ["a"]
        proxy.drop_reply()
        with pytest.raises(StoreUnavailable):
            yard.claim(1)
        assert yard.states(*"abc") == "running running ready"


def test_a_claim_takes_no_arguments_from_a_primary_that_never_had_its_job(
    drive, backend, url, namespace
):
    def fail_over(request):
        if is_for_args := f"{{{namespace}}}:args".encode() in request:
            backend.drop(namespace)
            drive(url).add(Spec("newer", {"of": "newer"}))  # Under the key that was lost.
        return is_for_args

    with Proxy(backend.port) as proxy:
        yard = drive(proxy.url(url))
        yard.add(Spec("lost", {"of": "lost" * 2000}))  # Too large to come with the claim.
        proxy.drop_reply(fail_over)
        with pytest.raises(StoreUnavailable):
            yard.claim()
    assert [(job.task, job.args) for job in drive(url).ask().jobs] == [("newer", '{"of":"newer"}')]


def test_wake_ups_outlive_their_connection(drive, own_backend):
    yard, woken = drive(own_backend.url_for("")), threading.Semaphore(0)
    stop = yard.store.notifier.watch(woken.release)
    try:
        assert woken.acquire(timeout=60)
        assert own_backend.admin.client_kill_filter(_type="pubsub") == 1
        assert woken.acquire(timeout=60)
        yard.add(Spec("a"))
        assert woken.acquire(timeout=60)
    finally:
        stop()
    wait_until(lambda: not own_backend.admin.client_list("pubsub"), "the subscription to end")


@pytest.fixture
def user_with(backend, namespace):
    """`user_with(rules)` gives the URL of a user who may touch only the namespace."""

    def make(*rules):
        setup = ["reset", "on", ">p@ss/word", f"~jobyard:{{{namespace}}}:*", *rules]
        backend.admin.execute_command("ACL", "SETUSER", namespace, *setup)
        return backend.url_for(namespace).replace("//", f"//{namespace}:p%40ss%2Fword@")

    yield make
    backend.admin.acl_deluser(namespace)
    backend.drop(namespace)


def test_the_documented_user_can_do_everything(drive, user_with, namespace):
    page = Path(__file__).parents[2].joinpath("docs/stores/redis.md").read_text()
    rules = re.search(r"ACL SETUSER \S+ on \S+ (.*)", page)[1]
    yard = drive(user_with(*rules.replace("{jobyard}", f"{{{namespace}}}").split()))
    run_a_flow(yard)
    assert_wakes(yard)
    assert problems(yard.store) == {}


def test_a_user_with_no_channel_works_by_polling(drive, user_with):
    yard = drive(user_with("+@all"))
    run_a_flow(yard)
    assert list(problems(yard.store)) == ["wake-ups"]


@pytest.mark.parametrize("command", ["zrem", "info", "time"])
def test_a_user_who_lacks_a_command_is_refused_before_any_write(
    drive, user_with, backend, namespace, command
):
    with pytest.raises(ConfigurationError, match=rf"\+{command}"):
        drive(user_with("+@all", f"-{command}")).add(Spec("a"))
    assert backend.names(namespace) == []


def test_the_commands_that_are_checked_are_those_that_scripts_use():
    scripts = Path(jobyard.stores.redis.__file__).parent.rglob("*.lua")
    words = {word for path in scripts for word in re.findall(r"'([A-Z]{4,})'", path.read_text())}
    assert words - {"LIMIT", "COUNT", "MATCH", "WITHSCORES", "SPUBLISH", "PUBLISH"} == set(COMMANDS)


def test_a_wrong_password_is_named_but_not_shown(drive, user_with):
    with pytest.raises(StoreUnavailable, match="password") as raised:
        drive(user_with("+@all").replace("p%40ss", "mistyped")).add(Spec("a"))
    assert "mistyped" not in str(raised.value)


def test_tls_checks_the_server_and_shows_a_certificate(drive, tmp_path):
    tls, port = certified(tmp_path, "IP:127.0.0.1"), free_port()
    key, certificate = tls["tls_key_file"], tls["tls_cert_file"]

    with running("redis", tls_port=port, **tls):
        url = f"rediss://127.0.0.1:{port}?ssl_certfile={certificate}&ssl_keyfile={key}"
        with pytest.raises(StoreUnavailable, match="certificate verify failed"):
            drive(url).add(Spec("a"))
        trusting = f"{url}&ssl_ca_certs={certificate}"
        with pytest.raises(StoreUnavailable, match="certificate verify failed"):
            drive(trusting.replace("127.0.0.1", "localhost")).add(Spec("a"))

        yard = drive(trusting)
        run_a_flow(yard)
        assert_wakes(yard)


def test_a_database_number_is_honoured(drive, backend, url):
    drive(url.removesuffix("/0") + "/5").add(Spec("a"))
    assert drive(url).counts() == {}
    with redis.Redis("127.0.0.1", backend.port, db=5) as other:
        assert other.dbsize() > 0
        other.flushdb()


def test_urls_are_read_as_people_write_them():
    assert parse_address("redis://").nodes == [("localhost", 6379)]
    assert parse_address("redis://[::1]:7000,b/").nodes == [("::1", 7000), ("b", 6379)]
    assert parse_address("redis://:p@ss@host?db=2").options["password"] == "p@ss"
    assert parse_address("redis://u:a/b?c@host").options["password"] == "a/b?c"
    assert parse_address("redis://host?password=a+b%2B").options["password"] == "a b+"
    assert parse_address("rediss://h?ssl_cert_reqs=CERT_NONE").tls["ssl_cert_reqs"] == "none"
    sentinel = parse_address("rediss+sentinel://u:p@a,b:1/main/3?sentinel_password=s")
    assert (sentinel.nodes, sentinel.service) == ([("a", 26379), ("b", 1)], "main")
    assert (bool(sentinel.tls), sentinel.options["db"]) == (True, 3)
    assert sentinel.sentinel_options["password"] == "s"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("redis://user:hunter2?x=y@host", "%3F"),
        ("redis://host:99999", "HOST"),
        ("redis://host/one", "DB"),
        ("redis+sentinel://host", "SERVICE"),
        ("redis://host?volatil=true", "did you mean 'volatile'"),
        ("redis://host?volatile=perhaps", "true or false"),
        ("redis://host?ssl_ca_certs=ca.pem", "rediss://"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause(given, cause):
    with pytest.raises(ConfigurationError, match=cause) as raised:
        open_store(given)
    assert "hunter2" not in str(raised.value)
