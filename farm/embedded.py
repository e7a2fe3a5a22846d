"""A private Redis and one local worker, for a build with no farm. Neither outlives the build."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from farm.errors import FarmError
from farm.settings import Settings
from farm.system import credentials
from farm.system.files import short_temporary_folder
from farm.system.guardian import Guardian
from farm.system.logging import STDERR
from farm.system.process import Launch, ProcessGroup, Stream
from farm.toolkits import toolkit_script, with_toolkit

START_SECONDS = 30
WORKER_START_SECONDS = 300
STOP_SECONDS = 10


def redis_program() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


class Embedded:
    def __init__(
        self, settings: Settings, socs: Sequence[str], toolkits: Iterable[str], *, simulate: bool
    ) -> None:
        program = redis_program()
        if program is None:
            raise FarmError(
                "redis-server is not on PATH, and a build without FARM_REDIS_URL starts its own. Install it "
                "with `sudo apt-get install redis-server` or `sudo dnf install redis`."
            )
        self._folder = short_temporary_folder("farm-")
        self.socket = self._folder / "redis.sock"
        self.url = f"unix://{self.socket}"
        self._guardian = Guardian(self._folder)
        self._started = time.monotonic()
        self._processes: list[ProcessGroup] = []
        try:
            self._start_redis(program)
            self._start_worker(settings, socs, toolkits, simulate=simulate)
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        for name, process in zip(("Redis", "worker"), self._processes, strict=False):
            if (status := process.status()) is not None:
                said = (
                    (self._folder / "redis.log").read_text(errors="replace")[-500:] if name == "Redis" else ""
                )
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

    def _start_redis(self, program: str) -> None:
        options = ["--port", "0", "--unixsocket", str(self.socket), "--unixsocketperm", "700", "--save", ""]
        with open(self._folder / "redis.log", "wb") as log:
            self._spawn([program, *options], log, subprocess.DEVNULL)
        deadline = time.monotonic() + START_SECONDS
        while not _accepts(self.socket):
            self.check()
            if time.monotonic() > deadline:
                raise FarmError(f"{program} did not start within {START_SECONDS} s. Run `farm doctor`.")
            time.sleep(0.002)

    def _start_worker(
        self, settings: Settings, socs: Sequence[str], toolkits: Iterable[str], *, simulate: bool
    ) -> None:
        scripts = {toolkit_script(with_toolkit(settings, wanted)) for wanted in (None, *toolkits)}
        own = {
            # It does not spend time on the toolkits that this build has no use for.
            "toolkits": sorted(map(str, scripts - {settings.toolkit_env})),
            "sandbox_hide": [
                str(path) for path in (*settings.sandbox_hide, settings.file, self._folder) if path
            ],
            "redis_url": self.url,
            "store": settings.store_place,
            "cache_from": settings.cache_from_places,
            "socs": list(socs),
            "interactive_slots": 0,
            "celery_events": False,
        }
        given = {"settings": settings.model_dump(mode="json") | own, "simulate": simulate}
        worker = self._spawn(
            [sys.executable, "-m", "workers"], STDERR, subprocess.PIPE, **credentials.for_own_worker()
        )
        assert worker.stdin
        with worker.stdin:
            worker.stdin.write(json.dumps(given).encode())

    def _spawn(self, command: list[str], output: Stream, stdin: Stream, **variables: str) -> ProcessGroup:
        # Its own session keeps Ctrl-C away, so that the coordinator decides the order in which things stop.
        env = {name: value for name, value in os.environ.items() if name not in credentials.URL_VARIABLES}
        env |= {**variables, "TMPDIR": f"{self._folder}/"}
        self._processes.append(
            ProcessGroup(Launch(command, env, str(self._folder)), self._guardian, output, stdin)
        )
        return self._processes[-1]


def _accepts(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
