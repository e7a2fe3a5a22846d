"""A farm on one Redis that builds a few operators of a made-up tree, and what tests ask of it."""

from farm.board.board import Board
from farm.system.redis_client import RedisClient
from tests.harness import FARM, wait_for

LEASE = 3
# Operators by their number of kernels. The last one uses the tiling library.
ONE, TWO, THREE = "Iou3D", "DIoUGrad", "ResizeLinear"
TWELVE = "IouV2"
# Such a build posts its steps before any worker has told it of the hosts' headers.
POSTS_AT_ONCE = {"FARM_WAIT": "true", "FARM_IGNORE_HOST_HEADERS": "true"}
DIAGNOSTIC = "echo 'a.cpp:1:1: error: spoiled'; exit 1"
NO_HEADER = "echo \"a.h:3:10: fatal error: 'cstdint' file not found\"; exit 1"


class FarmUnderTest:
    def __init__(self, site, entry):
        self.redis = site.redis("--appendonly", "yes", "--appendfsync", "no")
        self.board = Board(RedisClient(self.redis.url, retry_seconds=30), LEASE)
        self._site, self._entry = site, entry

    def worker(self, name, *flags, slots=1, **env):
        return self._site.worker(name, "--soc", self._entry.soc, "--slots", slots, *flags, **env)

    def confined_worker(self, name, confinement, **env):
        args = ["unshare", "--mount", *confinement, FARM, "worker", "--name", name, "--soc", self._entry.soc]
        worker = self._site.spawn(args, FARM_HOME=self._site.folder / name, **env)
        logged(worker, "worker_started")
        return worker

    def submit(self, ops, *flags, **env):
        return self._site.start("submit", "--tree", self._entry.tree, "--ops", ops, *flags, **env)

    def finish(self, build, ops):
        build.wait()
        self._entry.check("--ops", ops)

    def paused(self, name):
        """Why a worker takes no work, or None if it is not on the farm."""
        return next((worker.trouble for worker in self.board.workers() if worker.name == name), None)

    def keys(self, pattern):
        return self.redis.client.keys(f"farm:{pattern}")

    def let_beat(self, name, seconds):
        """Waits until a worker's heartbeats span so long, and so it has had its chance to do more."""

        def expiry():
            return self.redis.client.zscore("farm:worker-expiry", name) or 0

        start = wait_for(expiry)
        wait_for(lambda: expiry() > start + seconds)


def logged(process, *events):
    """Waits until the process has written one of these."""
    wait_for(lambda: not process.is_running or any(event in process.stderr for event in events))
    assert any(event in process.stderr for event in events), process.output
