"""A private Redis and one local worker, for a build with no farm. Neither outlives the build."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from farm.errors import FarmError
from farm.settings import Settings
from farm.system.files import short_temporary_folder
from farm.system.guardian import Guardian

START_SECONDS = 30
WORKER_START_SECONDS = 300
STOP_SECONDS = 10


def redis_program() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


class Embedded:
    def __init__(self, settings: Settings, socs: Sequence[str], *, simulate: bool) -> None:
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
        self._processes: list[subprocess.Popen[bytes]] = []
        try:
            self._start_redis(program)
            self._start_worker(settings, socs, simulate=simulate)
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        for name, process in zip(("Redis", "worker"), self._processes, strict=False):
            if process.poll() is not None:
                said = (
                    (self._folder / "redis.log").read_text(errors="replace")[-500:] if name == "Redis" else ""
                )
                raise FarmError(f"The embedded {name} ended with status {process.returncode}. {said}".strip())

    def check_start(self) -> None:
        """For while the worker has yet to announce itself."""
        if time.monotonic() > self._started + WORKER_START_SECONDS:
            raise FarmError("The embedded worker does not answer. Run again with FARM_LOG_LEVEL=info.")

    def close(self) -> None:
        # The worker goes first, while Redis can still hear it leave.
        for process in reversed(self._processes):
            if process is self._processes[0]:
                # Redis has nothing to save.
                process.kill()
            else:
                process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            self._guardian.forget(process.pid)
        self._guardian.close()

    def _start_redis(self, program: str) -> None:
        options = ["--port", "0", "--unixsocket", str(self.socket), "--unixsocketperm", "700", "--save", ""]
        with open(self._folder / "redis.log", "wb") as log:
            self._spawn([program, *options], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        deadline = time.monotonic() + START_SECONDS
        while not _accepts(self.socket):
            self.check()
            if time.monotonic() > deadline:
                raise FarmError(f"{program} did not start within {START_SECONDS} s. Run `farm doctor`.")
            time.sleep(0.002)

    def _start_worker(self, settings: Settings, socs: Sequence[str], *, simulate: bool) -> None:
        own = {
            "redis_url": self.url,
            "store": settings.store_place,
            "socs": list(socs),
            "interactive_slots": 0,
        }
        given = {"settings": settings.model_dump(mode="json") | own, "simulate": simulate}
        worker = self._spawn(
            [sys.executable, "-m", "workers"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
        )
        assert worker.stdin
        with worker.stdin:
            worker.stdin.write(json.dumps(given).encode())

    def _spawn(self, command: list[str], **streams: Any) -> subprocess.Popen[bytes]:
        # Its own session keeps Ctrl-C away, so that the coordinator decides the order in which things stop.
        env = {**os.environ, "TMPDIR": f"{self._folder}/"}
        process = subprocess.Popen(command, cwd=self._folder, env=env, start_new_session=True, **streams)
        self._guardian.watch(process.pid)
        self._processes.append(process)
        return process


def _accepts(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
