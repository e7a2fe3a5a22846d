"""A private Redis and one local worker, for a build with no farm. Neither outlives the build."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from farm.errors import FarmError
from farm.settings import Settings
from farm.system import credentials
from farm.system.environment import users_environment
from farm.system.guardian import Guardian
from farm.system.logging import STDERR
from farm.system.process import Launch, ProcessGroup, Stream
from farm.system.redis_program import find_redis_program, redis_environment
from farm.system.temporary import new_folder
from farm.toolkits import toolkit_script, with_toolkit

START_SECONDS = 30
WORKER_START_SECONDS = 300
STOP_SECONDS = 10
# Redis refuses to start where forking may corrupt its data. This one saves nothing, and so never forks.
_FORK_WARNING = "ARM64-COW-BUG"


class Embedded:
    def __init__(
        self, settings: Settings, socs: Sequence[str], toolkits: Iterable[str], *, simulate: bool
    ) -> None:
        self._program = find_redis_program().path
        self._folder = new_folder("farm-", for_socket=True)
        self.socket = self._folder / "redis.sock"
        self.url = f"unix://{self.socket}"
        self._guardian = Guardian(self._folder)
        self._started = time.monotonic()
        self._processes: list[ProcessGroup] = []
        try:
            self._start_redis()
            self._start_worker(settings, socs, toolkits, simulate=simulate)
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        for name, process in zip(("Redis", "worker"), self._processes, strict=False):
            if (status := process.status()) is not None:
                said = self._redis_log() if name == "Redis" else ""
                raise FarmError(f"The embedded {name} ended with status {status}. {said}".strip())

    def check_start(self) -> None:
        """For while the worker has yet to announce itself."""
        if time.monotonic() > self._started + WORKER_START_SECONDS:
            raise FarmError("The embedded worker does not answer. Run again with FARM_LOG_LEVEL=info.")

    def close(self) -> None:
        # The worker goes first, while Redis can still hear it leave. Redis has nothing to save.
        for process, grace in reversed(list(zip(self._processes, (0, STOP_SECONDS), strict=False))):
            process.end(grace)
        self._guardian.close()

    def _start_redis(self) -> None:
        try:
            self._try_redis()
        except FarmError:
            if _FORK_WARNING not in self._redis_log():
                raise
            self._processes.pop().end()
            # Not from the start, since a Redis that lacks the check also refuses this option.
            self._try_redis("--ignore-warnings", _FORK_WARNING)

    def _try_redis(self, *more: str) -> None:
        options = ["--port", "0", "--unixsocket", str(self.socket), "--unixsocketperm", "700", "--save", ""]
        with open(self._folder / "redis.log", "wb") as log:
            self._spawn([self._program, *options, *more], redis_environment(), log, subprocess.DEVNULL)
        deadline = time.monotonic() + START_SECONDS
        while not _answers(self.socket):
            self.check()
            if time.monotonic() > deadline:
                raise FarmError(f"{self._program} did not start in {START_SECONDS} s. {self._redis_log()}")
            time.sleep(0.002)

    def _redis_log(self) -> str:
        return (self._folder / "redis.log").read_text(errors="replace")[-500:]

    def _start_worker(
        self, settings: Settings, socs: Sequence[str], toolkits: Iterable[str], *, simulate: bool
    ) -> None:
        scripts = {toolkit_script(with_toolkit(settings, wanted)) for wanted in (None, *toolkits)}
        own = {
            # It does not spend time on the toolkits that this build has no use for.
            "toolkits": sorted(map(str, scripts - {settings.toolkit_env})),
            "sandbox_hide": list(map(str, (*settings.sandbox_hide, *settings.files, self._folder))),
            "redis_url": self.url,
            "store": settings.store_place,
            "cache_from": settings.cache_from_places,
            "socs": list(socs),
            "interactive_slots": 0,
            "celery_events": False,
            **dict.fromkeys(["health_port", "exit_when_idle", "stop_within"]),
        }
        given = {"settings": settings.model_dump(mode="json") | own, "simulate": simulate}
        # It needs the rest for the toolkit's script, for pass_env and for a bucket.
        env = {n: value for n, value in users_environment().items() if n not in credentials.URL_VARIABLES}
        env |= credentials.for_own_worker()
        worker = self._spawn([sys.executable, "-m", "workers"], env, STDERR, subprocess.PIPE)
        assert worker.stdin
        with worker.stdin:
            worker.stdin.write(json.dumps(given).encode())

    def _spawn(self, command: list[str], env: dict[str, str], output: Stream, stdin: Stream) -> ProcessGroup:
        # Its own session keeps Ctrl-C away, so that the coordinator decides the order in which things stop.
        launch = Launch(command, env | {"TMPDIR": f"{self._folder}/"}, str(self._folder))
        self._processes.append(ProcessGroup(launch, self._guardian, output, stdin))
        return self._processes[-1]


def _answers(path: Path) -> bool:
    """Some releases listen before they have made the checks that end them."""
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.settimeout(1)
        probe.connect(str(path))
        probe.sendall(b"PING\r\n")
        return bool(probe.recv(1))
    return False
