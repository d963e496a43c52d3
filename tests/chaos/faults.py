"""What is done to the processes and the store. Each fault undoes itself.

A fault returns whom it may have cost their jobs. An outage of the store costs nobody any, and nor
does a stalled log, or a connection that can be opened again at once.
"""

import contextlib
import os
import signal
import subprocess
import zlib
from pathlib import Path
from time import monotonic, sleep

from jobyard import Spec
from jobyard.client.hooks import DEFAULT_GRACE
from tests.chaos import freezing, ledger, rules
from tests.chaos.producer import patiently
from tests.chaos.workers import exit_of, send
from tests.support.processes import family, has_running_thread
from tests.support.waiting import DEADLINE, wait_until

# By weight.
ON_A_WORKER = {
    "kill_worker": 18,
    "kill_runner": 20,
    "freeze_worker": 12,
    "freeze_runner": 10,
    "stall_log": 4,
}
ON_A_LOCK = {"freeze_lock_holder": 6}
ON_A_CONNECTION = {"cut": 8, "drop_reply": 7, "isolate": 5}
ON_THE_STORE = {"restart_store": 3, "fill_store": 3}
ON_THE_FLEET = {"deploy": 2, "send_large_arguments": 3}

_TIME_TO_RENEW = 1
"""Seconds. A worker gets them after each absence, or two short ones could add up to a lease."""


def kinds_for(store_name):
    kinds = ON_A_WORKER | ON_THE_FLEET | (ON_A_LOCK if store_name in freezing.TRANSACTIONS else {})
    if store_name == "sqlite":
        return kinds | {"fill_store": ON_THE_STORE["fill_store"]}
    return kinds | ON_A_CONNECTION | ON_THE_STORE


def deal(kinds, count, chance):
    """Every kind once, as far as `count` goes, and the rest by weight."""
    dealt = [*kinds, *chance.choices(list(kinds), list(kinds.values()), k=count)][:count]
    chance.shuffle(dealt)
    return dealt


class Faults:
    def __init__(self, store_name, backend, app, folder, lease, workers, producers):
        self._app = app
        self._store_name, self._backend, self._folder = store_name, backend, folder
        self._workers, self._producers = workers, producers
        self._lease, self._past_rescue = lease, lease + 4
        self._deploys = 0

    def inflict(self, kind, worker, chance):
        with worker.turn if worker else contextlib.nullcontext():
            began = monotonic()
            harmed = getattr(self, kind)(worker, chance) or {}
            ledger.write(self._folder, ledger.Fault(kind, began, monotonic(), **harmed))
            sleep(_TIME_TO_RENEW if "away" in harmed else 0)

    def _a_while(self, chance):
        """Wait until well after a lease, or for less than one. Returns for how long."""
        began = monotonic()
        is_long = chance.random() < 0.4
        sleep(self._past_rescue if is_long else chance.uniform(0.1, 0.9 * self._lease))
        return monotonic() - began

    def _enqueue(self, specs):
        specs = [spec.using(id=os.urandom(8).hex()) for spec in specs]
        for job in patiently(self._app.enqueue_many, specs):
            ledger.write(self._folder, ledger.Accepted(job.id, 0, monotonic()))

    def _let_it_find_work(self, worker):
        """A runner starts with a worker's first job, which the others may keep taking."""
        give_up_at = monotonic() + 2
        wait_until(lambda: worker.family()[1:] or monotonic() > give_up_at)

    def _a_runner(self, worker, chance):
        """This worker's if it has one, so that no fault is counted that struck nothing."""

        def runners():
            return worker.family()[1:] or [pid for w in self._workers for pid in w.family()[1:]]

        self._let_it_find_work(worker)
        # None starts while the store is down, and an emulated server takes minutes to recover.
        return chance.choice(wait_until(runners, "a runner", deadline=5 * DEADLINE))

    def kill_worker(self, worker, chance):
        self._let_it_find_work(worker)
        assert worker.process.poll() is None, f"{worker.name} ended with {worker.process.poll()}"
        name = worker.name
        worker.process.kill()
        worker.process.wait()
        worker.start()
        return {"workers": [name]}

    def _runs(self, id):
        starts = (one for one in ledger.read(self._folder) if isinstance(one, ledger.Started))
        return [start for start in starts if start.job == id]

    def _start_a_slow_job(self):
        """Returns its id, and the worker that runs it."""
        id = self._app.enqueue(Spec("in_loop", {"seconds": 3})).id
        first, *_ = wait_until(lambda: self._runs(id), "the slow job to start")
        return id, next(worker for worker in self._workers if worker.name == first.worker)

    def kill_busy_worker(self, _, chance):
        """Unlike `kill_worker`, it always strikes a running job."""
        return self.kill_worker(self._start_a_slow_job()[1], chance)

    def freeze_busy_worker(self, _, chance):
        """Keep a worker frozen until another one has taken over its running job."""
        frozen = []
        while True:
            id, worker = self._start_a_slow_job()
            frozen.append(worker.name)
            with _frozen(worker.family()):
                if self._is_taken_over(id):
                    return {"workers": frozen}

    def _is_taken_over(self, id):
        """It is not if the frozen worker holds SQLite's write lock."""
        give_up_at = monotonic() + 2 * self._past_rescue
        wait_until(lambda: self._runs(id)[1:] or monotonic() > give_up_at)
        return bool(self._runs(id)[1:])

    def kill_runner(self, worker, chance):
        runner = self._a_runner(worker, chance)
        send([runner], signal.SIGKILL)
        return {"pid": runner}

    def freeze_worker(self, worker, chance):
        self._let_it_find_work(worker)
        with _frozen(worker.family()):
            return {"workers": [worker.name], "away": self._a_while(chance)}

    def freeze_lock_holder(self, worker, chance):
        """Only the supervisor stands still. Its runners go on with the jobs that they have."""

        request = freezing.request_for(self._folder, worker.name)

        def has_frozen():
            # Claiming these takes a lock. On SQLite none could be enqueued once it has frozen.
            self._enqueue(Spec("in_loop", queue=rules.METERED, delay=n / 5) for n in range(1, 5))
            request.touch()
            give_up_at = monotonic() + 1.5
            wait_until(lambda: not request.exists() or monotonic() > give_up_at)
            return not freezing.take(request)

        wait_until(has_frozen, "a lock to be taken", deadline=5 * DEADLINE)
        wait_until(lambda: not has_running_thread(worker.process.pid), "the worker to freeze")
        with _frozen([worker.process.pid]):
            return {"workers": [worker.name], "away": self._a_while(chance)}

    def stall_log(self, worker, chance):
        with _frozen([worker.log_reader.pid]):
            _fill_pipe(worker.log_reader.stdin)
            sleep(self._past_rescue)

    def deploy(self, _, chance):
        """Replace the workers one by one with new code, whose new task has jobs from the start.

        It costs a worker its jobs only if other faults keep it from the store for all of its grace.
        """
        self._deploys += 1
        self._enqueue([Spec(f"{rules.SINCE} {self._deploys}", {"seconds": 0.02})] * 20)
        for worker in self._workers:
            with worker.turn:
                name, old = worker.name, worker.process
                worker.env["CHAOS_DEPLOY"] = str(self._deploys)
                worker.start()
                sleep(chance.uniform(0, 2))
                old.send_signal(signal.SIGTERM)
                began = monotonic()
                assert not (how := exit_of(old)), f"{name} {how}"
                if monotonic() - began > DEFAULT_GRACE:
                    ran_out = ledger.Fault("grace_ran_out", began, monotonic(), [name])
                    ledger.write(self._folder, ran_out)

    def send_large_arguments(self, _, chance):
        for _ in range(6):
            text = chance.randbytes(chance.randrange(50_000, 2_000_000)).hex()
            task = chance.choice(["large in_process", "large in_thread"])
            self._enqueue([Spec(task, {"text": text, "checksum": zlib.crc32(text.encode())})])

    def freeze_runner(self, worker, chance):
        with _frozen([self._a_runner(worker, chance)]):
            sleep(chance.uniform(0.1, 2))

    def cut(self, worker, chance):
        for client in (worker, chance.choice(self._producers)):
            client.proxy.cut()

    def drop_reply(self, worker, chance):
        for client in (worker, chance.choice(self._producers)):
            client.proxy.drop_reply(lambda _: chance.random() < 0.2, times=2)
        sleep(1)
        worker.proxy.heal()

    def isolate(self, worker, chance):
        chance.choice([worker.proxy.stall, worker.proxy.refuse])()
        away = self._a_while(chance)
        worker.proxy.heal()
        return {"workers": [worker.name], "away": away}

    def restart_store(self, _, chance):
        self._backend.stop()
        sleep(chance.uniform(0, 2))
        self._backend.start()

    def fill_store(self, _, chance):
        seconds = chance.uniform(0.5, 2)
        if self._store_name == "redis":
            self._fill_memory(seconds)
        elif self._store_name == "sqlite":
            # Each process writes the file itself. One that starts meanwhile still can, and to it
            # these look dead.
            names, began = [worker.name for worker in self._workers], monotonic()
            writers = [client.process.pid for client in (*self._workers, *self._producers)]
            with _unable_to_write(writers):
                sleep(seconds)
            return {"workers": names, "away": monotonic() - began}
        else:
            with _unable_to_write([self._backend.server.process.pid]):
                sleep(seconds)
                self._backend.stop()  # Most servers end themselves when they cannot write a log.
            self._backend.start()

    def _fill_memory(self, seconds):
        import redis

        with redis.Redis("127.0.0.1", self._backend.port) as server:
            server.config_set("maxmemory", 1)
            sleep(seconds)
            server.config_set("maxmemory", 0)


@contextlib.contextmanager
def _frozen(pids):
    send(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        send(pids, signal.SIGCONT)


def _fill_pipe(pipe):
    """Opening it anew keeps the worker's own end blocking."""
    own = os.open(f"/proc/self/fd/{pipe.fileno()}", os.O_WRONLY | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(own, b" " * 4095 + b"\n")
    os.close(own)


@contextlib.contextmanager
def _unable_to_write(pids):
    """A full disk for these processes and their children alone: no file may have a byte more."""
    _limit_files(pids, "0")
    try:
        yield
    finally:
        for _ in range(2):  # A child may be born during the first pass.
            _limit_files(pids, "unlimited")


def _limit_files(pids, size):
    for pid in (one for parent in pids for one in family(parent)):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            lines = Path("/proc", str(pid), "status").read_text().splitlines()
            ids = {line[:3]: int(line.split()[1]) for line in lines if line[:4] in ("Uid:", "Gid:")}
            # As its own user, since a container's root may lack the right.
            command = ["prlimit", "--pid", str(pid), f"--fsize={size}:"]
            done = subprocess.run(command, user=ids["Uid"], group=ids["Gid"], capture_output=True)
            assert done.returncode == 0 or b"No such process" in done.stderr, done.stderr
