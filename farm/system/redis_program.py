"""Finds a Redis server among this host's programs that is new enough for farm."""

import os
import re
import shutil
import subprocess
from typing import NamedTuple

from farm.errors import FarmError

OLDEST_REDIS = (6, 0)
VERSION_SECONDS = 30
_INSTALL = (
    "Install Redis 6.0 or later, or Valkey: `sudo apt-get install redis-server`, `sudo dnf install redis` "
    "(`redis6` on openEuler 22.03), or `conda install -c conda-forge redis-server`."
)


class RedisProgram(NamedTuple):
    path: str
    version: str


def is_at_least(version: str, oldest: tuple[int, int]) -> bool:
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= oldest


def redis_environment() -> dict[str, str]:
    """Only what finds the program and its libraries. It does not start in a locale that is not installed."""
    return {name: os.environ[name] for name in ("PATH", "HOME", "LD_LIBRARY_PATH") if name in os.environ}


def find_redis_program() -> RedisProgram:
    """The distribution's old one may come before a newer one on PATH."""
    folders, causes = os.get_exec_path(), []
    paths = (shutil.which(name, path=one) for name in ("redis-server", "valkey-server") for one in folders)
    for path in dict.fromkeys(map(os.path.abspath, filter(None, paths))):
        said = _version_text(path)
        if (found := re.search(r" v=(\S+)", said)) and is_at_least(found[1], OLDEST_REDIS):
            return RedisProgram(path, found[1])
        causes.append(f"{path} has version {found[1]}" if found else f"{path} does not run ({said[-200:]})")
    cause = ", ".join(causes) or "redis-server is not on PATH"
    raise FarmError(f"{cause}, and a build with no farm starts a Redis of its own. {_INSTALL}")


def _version_text(path: str) -> str:
    try:
        done = subprocess.run(
            [path, "--version"],
            env=redis_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=VERSION_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return done.stdout.decode(errors="replace").strip()
