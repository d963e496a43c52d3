import pytest

from jobyard import App, ConfigurationError, Spec
from jobyard.cli.target import StoreFlags
from jobyard.delivery.rabbitmq.topology import Topology


@pytest.mark.parametrize(
    "content", [b"memory://", b"memory://\n", b"\xef\xbb\xbfmemory://\r\n", b" memory:// \n\n"]
)
def test_a_url_may_come_from_a_file(tmp_path, monkeypatch, content):
    (tmp_path / "secret").write_bytes(content)
    monkeypatch.setenv("JOBYARD_STORE_FILE", str(tmp_path / "secret"))
    assert App().settings.url == "memory://"
    monkeypatch.setenv("JOBYARD_STORE", "sqlite:///given.db")
    assert App().settings.url == "sqlite:///given.db"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"\n", "one line"), (b"a\nb", "one line"), (b"\xff\xfea", "UTF-8")],
)
def test_a_bad_secret_file_never_means_the_default_store(tmp_path, monkeypatch, content, cause):
    if content is not None:
        (tmp_path / "secret").write_bytes(content)
    monkeypatch.setenv("JOBYARD_STORE_FILE", str(tmp_path / "secret"))
    with pytest.raises(ConfigurationError, match=f"JOBYARD_STORE_FILE.*{cause}"):
        App().enqueue(Spec("task"))


def test_the_environments_broker_goes_with_its_store_and_with_commands(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("amqp://from-file\n")
    monkeypatch.setenv("JOBYARD_BROKER_FILE", str(tmp_path / "secret"))
    assert App().settings.broker_url == "amqp://from-file"
    assert App("memory://").settings.broker_url is None
    assert App(broker="amqp://own").settings.broker_url == "amqp://own"
    assert StoreFlags().open(None).settings.broker == "amqp://from-file"
    assert StoreFlags(broker="amqp://flag").open(None).settings.broker == "amqp://flag"


def test_an_app_on_another_store_leaves_the_environments_broker_alone(tmp_path, python):
    (tmp_path / "dev.py").write_text("from jobyard import App\napp = App('sqlite:///dev.db')")
    script = (
        "from jobyard.cli import target; print(target.StoreFlags().open('dev.py').settings.broker)"
    )
    broker = {"JOBYARD_BROKER": "amqp://fleet"}
    assert python("-c", script, **broker).stdout == "amqp://fleet\n"
    assert python("-c", script, **broker, JOBYARD_STORE="sqlite:///fleet.db").stdout == "None\n"


@pytest.mark.parametrize(
    ("broker", "cause"),
    [
        ("redis://u:hunter2@127.0.0.1:1", "must be a URL"),
        ("amqp://u:hunter2/x@127.0.0.1:1", "must be a URL"),
        ("amqp://u:1?hunter2@127.0.0.1:1", "must be a URL"),
        ("amqp://u:hunter2@127.0.0.1\u2100:1", "invalid characters"),
        ("amqp://u:hunter2@127.0.0.1:1/?queues=0", "queues must be from 1 to 64"),
        ("amqp://u:hunter2@127.0.0.1:1/?lazy_queues=many", "lazy_queues must be"),
        ("amqp://u:hunter2@127.0.0.1:1/?queue=jobyard.dead", "cannot be named"),
        ("amqp://u:hunter2@127.0.0.1:1/?qeueus=2", "qeueus"),
    ],
)
def test_a_bad_broker_url_is_named_without_its_password(broker, cause):
    with pytest.raises(ConfigurationError, match=cause) as error:
        App("memory://", broker=broker).enqueue(Spec("task"))
    assert "hunter2" not in str(error.value)


def test_a_brokers_options_are_form_encoded_as_pika_reads_them():
    topology = Topology("amqp://u:p%40ss@127.0.0.1:1/a%2Fb?queue=c+d%2Be&heartbeat=3", "ours")
    login = topology.parameters.credentials
    assert (login.username, login.password) == ("u", "p@ss")
    assert topology.parameters.virtual_host == "a/b"
    assert (topology.ordinary, topology.parameters.heartbeat) == (["c d+e"], 3)


def test_a_missing_driver_is_named_and_a_spool_needs_none(python):
    script = """
import sys
sys.modules["pika"] = None
from jobyard import App, Spec
App("memory://", spool="spool.db").enqueue(Spec("task"))
print("spooled")
App("amqp://127.0.0.1:1").enqueue(Spec("task"))
"""
    done = python("-c", script)
    assert done.stdout == "spooled\n"
    assert "pip install '.[rabbitmq]'" in done.stderr
