"""Real processes for tests: `farm` commands, Redis servers and workers, all within one folder."""

import contextlib
import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import redis

FARM = str(Path(sys.executable).with_name("farm"))
PATIENCE = 120
# Below the ports that the system hands out, and a range of its own for each process of xdist.
FIRST_PORT = 10_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 22)
PORTS = itertools.cycle(random.sample(range(FIRST_PORT, FIRST_PORT + 1000), 1000))


def unavailable(reason):
    """Skips a test that this machine cannot run, except in CI, where that would hide it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def wait_for(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {condition}"
        time.sleep(0.05)
    return value


def free_port():
    """Nothing takes it while its server starts or restarts, unless two test runs share the machine."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := next(PORTS)))
            return port


def kill_all(processes):
    """Any of them may have ended since it was listed."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def find_process(identity):
    """The live process that a step has named by its PID namespace, its id there and its start, or None."""
    namespace, pid, start = identity.split("/")
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2].split()
            if (
                fields[19] != start
                or fields[0] == "Z"
                or os.readlink(f"/proc/{process.pid}/ns/pid") != namespace
            ):
                continue
            if re.search(rf"NSpid:.*\t{pid}$", Path(f"/proc/{process.pid}/status").read_text(), re.M):
                return process
    return None


def identity_of(pid):
    """Shell words that name a process for `find_process`."""
    return f"$(readlink /proc/{pid}/ns/pid)/{pid}/$(cut -d ' ' -f 22 /proc/{pid}/stat)"


def git(folder, *words):
    settings = ["user.name=t", "user.email=t@example.com", "init.defaultBranch=main", "commit.gpgsign=false"]
    flags = [word for setting in settings for word in ("-c", setting)]
    subprocess.run(["git", "-C", folder, *flags, *words], check=True, stdout=subprocess.DEVNULL)


def commit_all(folder, subject):
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "-m", subject)


def heed_signals():
    """A shell's background jobs and nohup ignore these, and that would be inherited."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Process:
    """A command in the background, whose output can be read at any time."""

    def __init__(self, args, stem, env, cwd):
        self._files = [stem.with_suffix(".out"), stem.with_suffix(".err")]
        with open(self._files[0], "wb") as out, open(self._files[1], "wb") as err:
            self.popen = subprocess.Popen(
                [str(arg) for arg in args],
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                preexec_fn=heed_signals,
            )
        self.pid = self.popen.pid

    @property
    def stdout(self):
        return self._files[0].read_text(errors="replace")

    @property
    def stderr(self):
        return self._files[1].read_text(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def is_running(self):
        return self.popen.poll() is None

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def signal(self, number):
        self.popen.send_signal(number)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def wait(self, code=0, patience=540):
        """Waits for the end, and checks the exit code unless `code` is None."""
        status = self.popen.wait(patience)
        assert code is None or status == code, f"exit {status}, not {code}:\n{self.output[-6000:]}"
        assert "Traceback" not in self.stderr or code is None, self.stderr[-6000:]
        return self


class RedisServer:
    def __init__(self, site, *options, port=None):
        self.port = port or free_port()
        self.folder = site.folder / f"redis-{self.port}"
        self.folder.mkdir()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, protocol=2)
        self._site = site
        self._args = ["redis-server", "--bind", "127.0.0.1", "--port", self.port, "--save", "", *options]
        self.start()

    def start(self):
        self.process = self._site.spawn(self._args, cwd=self.folder)
        wait_for(lambda: "eady to accept" in self.process.stdout or not self.process.is_running)
        assert self.process.is_running, self.process.output

    def stop(self):
        self.process.kill()


class Site:
    """A user's world. `env` is the environment of every command, and tests may change it."""

    def __init__(self, folder):
        self.folder = folder
        # An installed farm has its bytecode, without which each command takes twice as long to start.
        unwanted = ("FARM_", "ASCEND_", "AWS_", "PYTHONDONTWRITEBYTECODE")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
        self.env = inherited | {"FARM_HOME": str(folder / "home"), "XDG_CONFIG_HOME": str(folder / "config")}
        # A version manager's python3 is a script that takes longer than most tests' own scripts.
        self.env["PATH"] = f"{Path(sys.executable).resolve().parent}:{self.env['PATH']}"
        # The tests' compilers are scripts of this checkout, and keep their plans and logs in the site.
        self.env |= {"FARM_SANDBOX_READ": str(Path(__file__).parents[1]), "FARM_SANDBOX_WRITE": str(folder)}
        # No test reads this user's credentials, or asks a cloud's metadata service for any.
        self.env |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
        self.env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
        self._processes = []
        (folder / "output").mkdir()

    def spawn(self, args, cwd=None, **env):
        stem = self.folder / "output" / str(len(self._processes))
        full = self.env | {name: str(value) for name, value in env.items()}
        self._processes.append(Process(args, stem, full, cwd or self.folder))
        return self._processes[-1]

    def start(self, *args, cwd=None, **env):
        return self.spawn([FARM, *args], cwd, **env)

    def farm(self, *args, code=0, cwd=None, **env):
        return self.start(*args, cwd=cwd, **env).wait(code)

    def redis(self, *options):
        """Starts a Redis on TCP. The first one becomes the site's farm."""
        server = RedisServer(self, *options)
        self.env.setdefault("FARM_REDIS_URL", server.url)
        return server

    def worker(self, name, *args, **env):
        """Starts a worker with a home of its own, and waits until it has joined."""
        worker = self.start("worker", "--name", name, *args, **{"FARM_HOME": self.folder / name, **env})
        wait_for(lambda: "worker_started" in worker.stderr or not worker.is_running)
        assert worker.is_running, worker.output
        return worker

    def leftovers(self):
        """The live processes that descend from this site's commands, however they were orphaned."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                words = [*process.cmdline(), *process.environ().values()]
                if process.pid != os.getpid() and any(f"{self.folder}/" in word for word in words):
                    found.append(process)
        return found

    def close(self):
        for process in reversed(self._processes):
            process.kill()
