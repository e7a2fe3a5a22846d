"""A farm whose Redis, submitter and workers each have a network and a mount namespace of their own."""

import contextlib
import secrets
import shlex
import subprocess

import redis

from tests.harness import FARM, wait_for

WORKERS = ("a", "b", "c")
HOSTS = ("redis", "submitter", *WORKERS)


def has_privilege():
    probe = [
        "unshare",
        "--mount",
        "--net",
        "sh",
        "-c",
        "mount -t tmpfs none /mnt && ip link add b0 type bridge",
    ]
    return subprocess.run(probe, capture_output=True).returncode == 0


def covering(folders, options="rw"):
    """What goes before a command, in a private mount namespace, to put a tmpfs over each folder."""
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    mounts = [shlex.join(["mount", "-t", "tmpfs", "-o", options, "none", str(folder)]) for folder in folders]
    return ["sh", "-c", " && ".join([*mounts, 'exec "$@"']), "sh"]


class Network:
    """Hosts on a bridge. The bridge has a namespace too, so nothing touches or can reach the real network."""

    def __init__(self):
        self._prefix = f"farm-{secrets.token_hex(4)}"
        self._hub = self._namespace("hub")

    def __enter__(self):
        try:
            _ip(f"netns add {self._hub}")
            _ip(f"-n {self._hub} link add dev switch up type bridge")
            for host in HOSTS:
                self._plug_in(host)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in ("hub", *HOSTS):
            subprocess.run(["ip", "netns", "del", self._namespace(name)], capture_output=True)

    def address(self, host):
        return f"192.0.2.{HOSTS.index(host) + 1}"

    def on(self, host):
        """What goes before a command to run it on a host. It gets a mount namespace as well."""
        return ["ip", "netns", "exec", self._namespace(host)]

    def cut(self, host):
        """Its packets vanish, and neither end is told."""
        _ip(f"-n {self._hub} link set dev to-{host} nomaster")

    def fix(self, host):
        _ip(f"-n {self._hub} link set dev to-{host} master switch")

    def limit(self, host, rate):
        """In both directions. With no rate, the link is fast again."""
        shape = f"tbf rate {rate} burst 32kb latency 300ms" if rate else "pfifo"
        for namespace, device in ((self._namespace(host), "eth0"), (self._hub, f"to-{host}")):
            subprocess.run(f"tc -n {namespace} qdisc replace dev {device} root {shape}".split(), check=True)

    def reboot(self, host):
        """The host forgets its connections without closing them."""
        _ip(f"-n {self._hub} link del dev to-{host}")
        _ip(f"netns del {self._namespace(host)}")
        self._plug_in(host)

    def _plug_in(self, host):
        namespace, mac = self._namespace(host), f"02:00:00:00:00:{HOSTS.index(host) + 1:02}"
        _ip(f"netns add {namespace}")
        peer = f"peer name eth0 address {mac} netns {namespace}"
        _ip(f"-n {self._hub} link add dev to-{host} up type veth {peer}")
        _ip(f"-n {namespace} address add {self.address(host)}/24 dev eth0")
        _ip(f"-n {namespace} link set dev eth0 up")
        _ip(f"-n {namespace} link set dev lo up")
        self.fix(host)

    def _namespace(self, name):
        return f"{self._prefix}-{name}"


class Cluster:
    """Files can travel only through Redis: workers see no tree, and the submitter no scratch."""

    def __init__(self, site, entry, network):
        self.network = network
        self.processes = {}
        self.dump = site.folder / "dump.rdb"
        self._site, self._entry = site, entry
        self.socket = site.folder / "redis.sock"
        self.redis = redis.Redis(unix_socket_path=str(self.socket), protocol=2)
        site.env["FARM_REDIS_URL"] = f"redis://{network.address('redis')}:6379/0"
        self.start_redis()

    def start_redis(self):
        options = ["--protected-mode", "no", "--save", "", "--unixsocket", self.socket]
        server = self._start("redis", [], ["redis-server", *options])
        wait_for(lambda: "eady to accept" in server.stdout)

    def stop_redis(self, data):
        """`data` is what the next start finds: "kept", "empty", or "older", which is the last save."""
        if data == "kept":
            with contextlib.suppress(redis.ConnectionError):
                self.redis.shutdown(save=True)
            self.processes["redis"].wait()
        self.processes["redis"].kill()
        if data == "empty":
            self.dump.unlink(missing_ok=True)

    def start_worker(self, name, slots):
        folder = self._site.folder
        args = [FARM, "worker", "--name", name, "--soc", self._entry.soc, "--slots", slots]
        return self._start(
            name, [self._entry.tree, folder / "home"], args, FARM_HOME=folder / "workers" / name
        )

    def submit(self, *flags):
        return self.start_command("submit", "--tree", self._entry.tree, *flags)

    def start_command(self, *args):
        return self._start("submitter", [self._site.folder / "workers"], [FARM, *args])

    def _start(self, host, hidden, args, **env):
        self.processes[host] = self._site.spawn([*self.network.on(host), *covering(hidden), *args], **env)
        return self.processes[host]


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True)
