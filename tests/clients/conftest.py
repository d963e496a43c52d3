import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.support.fleet import Fleet
from tests.support.processes import Server, free_port, missing

HERE = Path(__file__).parent
TOKEN = "a-token-for-the-clients-tests"
LEASE = 4


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """`jobyard serve` on `sample_app`. Its `fleet` reaches the same store from Python."""
    folder, port = tmp_path_factory.mktemp("service"), free_port()
    url = f"http://127.0.0.1:{port}"
    flags = ["--port", str(port), "--token", TOKEN, "--processes", "1"]
    command = [sys.executable, "-m", "jobyard", "serve", "tests.support.sample_app:app", *flags]
    with Fleet(f"sqlite:///{folder}/jobs.db", "clients", folder) as fleet:
        env = {name: value for name, value in fleet.env.items() if not name.startswith("JOBYARD_")}
        env |= {"JOBYARD_STORE": fleet.env["JOBYARD_STORE"], "SAMPLE_LEASE": str(LEASE)}
        with Server(command, folder, lambda: urlopen(f"{url}/readyz").read(), env=env) as server:
            server.fleet, server.lease = fleet, LEASE
            server.variables = {"JOBYARD_URL": url, "JOBYARD_TOKEN": TOKEN}
            yield server


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    binary = tmp_path_factory.mktemp("go") / "sample"
    go, node = (shutil.which(name) or missing(name) for name in ("go", "node"))
    env = os.environ | {"GOPROXY": "off", "CGO_ENABLED": "0"}
    for words in (["vet", ".", "jobyard"], ["build", "-buildvcs=false", "-o", binary]):
        subprocess.run([go, *words], cwd=HERE / "go", env=env, check=True)
    return {"go": [binary], "node": [node, HERE / "sample.mjs"]}


@pytest.fixture
def start(service, commands, tmp_path):
    """`start(language, *words)` runs the sample program. `.said()` is all that it has printed."""
    processes = []

    def start(language, *words, token=TOKEN):
        log = tmp_path / f"{len(processes)}-{language}.log"
        env = service.variables | {"JOBYARD_TOKEN": token}
        with log.open("w") as file:
            command = [*commands[language], *map(str, words)]
            process = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=file, stderr=file)
        process.said = log.read_text
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()
        print(process.said()[-3000:])  # Shown on failure.
