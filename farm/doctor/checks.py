"""Runs every check that needs no tree, in the order in which a build depends on them."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from farm.board.messages import PROTOCOL, WorkerInfo
from farm.cann.compiler.environment import describe_withheld, withheld_variables
from farm.cann.compiler.toolkit import Toolkit
from farm.cann.output.lists import RULES_VERSION
from farm.cann.socs import short_name
from farm.doctor.findings import CheckResult, guarded, ok, problem, softened, warning
from farm.doctor.host import check_capacity, check_disk, check_home, check_scratch, check_settings
from farm.doctor.redis import check_embedded, check_redis
from farm.doctor.toolkit import check_toolkit
from farm.services import Services, local_toolkit
from farm.settings import Settings, kind_of
from farm.store.caches import Source
from farm.store.store import Store
from farm.store.timed import SourceFailed
from farm.system.text import counted


class Checks:
    def __init__(self, settings: Settings, socs: Sequence[str], tree: Path | None, *, simulate: bool) -> None:
        self._settings, self._tree = settings, tree
        self._socs = [short_name(soc) for soc in socs or settings.socs]
        self._services = Services(settings, simulate=simulate)
        self._toolkit: Toolkit | None = None

    def findings(self) -> Iterator[CheckResult]:
        settings = self._settings
        yield from check_settings(settings, self._tree)
        yield from guarded("home", check_home(settings))
        compiles_here = settings.socs or not self._services.is_remote
        yield from self._compile_host() if compiles_here else softened(self._compile_host())
        yield from self._farm()

    def _compile_host(self) -> Iterator[CheckResult]:
        yield from guarded("host", check_capacity(self._settings))
        yield from guarded("scratch", check_scratch(self._settings))
        yield from guarded("toolkit", self._own_toolkit())

    def _own_toolkit(self) -> Iterator[CheckResult]:
        env, self._toolkit = local_toolkit(self._settings, simulate=self._services.simulate)
        yield from check_toolkit(env, self._toolkit)
        extra = self._settings.pass_env
        if self._toolkit and (names := withheld_variables(self._settings.toolkit_env, extra)):
            yield warning("toolkit.variables", *describe_withheld(names, "this shell", extra))

    def _farm(self) -> Iterator[CheckResult]:
        """A Redis that does not answer is reported once, and what lies in it is not tried."""
        board = self._settings.redis_url.get_secret_value() if self._settings.redis_url else None
        store = self._settings.store_place
        names = {board: "redis"} if board else {}
        if kind_of(store) == "redis":
            names.setdefault(store, "store-redis")
        if not board:
            yield from guarded("redis.program", check_embedded())
        unreachable = set()
        for url, name in names.items():
            for found in guarded(name, self._redis(name, url)):
                if found.check == name and found.exit_code:
                    unreachable.add(url)
                yield found
        if store not in unreachable:
            yield from guarded("store", check_store(self._services))
        yield from map(check_source, self._services.sources)
        if board and board not in unreachable:
            yield from guarded("workers", check_workers(self._services, self._socs, self._toolkit))

    def _redis(self, name: str, url: str) -> Iterator[CheckResult]:
        client = self._services.client(url)
        # A Redis that is full is a finding, and nothing to wait out.
        client.retry_seconds = 0
        yield from check_redis(name, client, self._settings)


def check_store(services: Services) -> Iterator[CheckResult]:
    store, settings = services.store, services.settings
    kind = kind_of(settings.store_place)
    # Services differ most in how they take a file of several parts.
    (digest,) = store.put(secrets.token_bytes(6 << 20 if kind == "bucket" else 1024))
    try:
        store.get(digest)
        if kind == "bucket":
            yield from softened(guarded("store.renewal", _check_renewal(store, digest)))
    finally:
        store.backend.remove("blobs", [digest])
    # A bucket must also let it list, or no absent entry could be told from a refusal.
    store.backend.now()
    is_folder = kind == "folder"
    shared = "; every worker must see this same folder" if is_folder and services.is_remote else ""
    yield ok("store", f"wrote, read and removed a file in {store.backend.address}{shared}")
    if is_folder:
        yield check_disk("store.disk", Path(settings.store_place), settings, "FARM_STORE")


def _check_renewal(store: Store, digest: str) -> Iterator[CheckResult]:
    from farm.store.bucket import BucketBackend

    assert isinstance(store.backend, BucketBackend)
    store.backend.renew("blobs", digest)
    yield ok("store.renewal", "farm can renew an object that is in use, so a lifecycle rule keeps it")


def check_source(source: Source) -> CheckResult:
    try:
        source.open()
    except SourceFailed as failure:
        return warning("cache_from", f"{source.address} gives no hits", str(failure))
    return ok("cache_from", f"{source.address} can be read")


def check_workers(services: Services, socs: Sequence[str], own: Toolkit | None) -> Iterator[CheckResult]:
    workers = services.board.workers()
    yield from map(_worker, workers)
    ready = [worker for worker in workers if _can_compile(worker)]
    if not ready:
        text = "no worker can compile" if workers else "no worker is connected"
        yield problem("workers", text, "Run `farm worker --soc SOC` on a host that has the toolkit.")
        return
    yield _toolkits(ready, own, services.settings.toolkit)
    matching = [worker for worker in ready if own and own.id in worker.tagged("toolkit")]
    for soc in socs:
        if slots := sum(worker.slots for worker in matching or ready if soc in worker.tagged("soc")):
            yield ok("workers.soc", f"{counted(slots, 'slot')} for {soc}")
        else:
            yield problem("workers.soc", f"no suitable worker has {soc}", f"Add {soc} to a worker's --soc.")


def _can_compile(worker: WorkerInfo) -> bool:
    equipped = worker.tagged("soc") and worker.tagged("toolkit") and RULES_VERSION in worker.tagged("rules")
    return bool(equipped) and not worker.paused


def _worker(worker: WorkerInfo) -> CheckResult:
    upgrade = "Install the same release of farm there and here."
    if worker.protocol != PROTOCOL:
        return warning("worker", f"{worker.name} speaks protocol {worker.protocol}, not {PROTOCOL}", upgrade)
    socs, toolkit = (",".join(worker.tagged(tag)) or "none" for tag in ("soc", "toolkit"))
    text = f"{worker.name}: {counted(worker.slots, 'slot')}, {worker.arch}, soc {socs}, toolkit {toolkit}"
    if RULES_VERSION not in worker.tagged("rules"):
        return warning("worker", f"{text}; its farm {worker.version} writes lists by other rules", upgrade)
    if worker.paused:
        fix = f"Fix the cause, or run `farm resume {worker.name}` if it is drained or quarantined."
        return warning("worker", f"{text}; {worker.paused}", fix)
    if worker.tagged("soc") and not worker.tagged("toolkit"):
        return warning("worker", text, "Give it FARM_TOOLKIT_ENV, the path of the toolkit's set_env.sh.")
    return ok("worker", text)


def _toolkits(ready: Sequence[WorkerInfo], own: Toolkit | None, wanted: str | None) -> CheckResult:
    check = "workers.toolkit"
    offered = sorted({toolkit for worker in ready for toolkit in worker.tagged("toolkit")})
    text = f"the workers offer {', '.join(offered)}"
    compare = "Compare the toolkit.parts that `farm doctor` prints on each host, and make them equal"
    if own and own.id in offered:
        if others := [worker.name for worker in ready if own.id not in worker.tagged("toolkit")]:
            return warning(check, f"{text}; {', '.join(others)} cannot serve this host", f"{compare}.")
        return ok(check, "every worker has this host's toolkit")
    if wanted:
        return ok(check, f"{text}; the toolkit setting asks for {wanted}")
    if own:
        return problem(check, f"{text}, and this host has {own.id}", f"{compare}, or set FARM_TOOLKIT.")
    if len(offered) > 1:
        return warning(check, f"{text}, so a build from here must choose", "Set FARM_TOOLKIT to one of them.")
    return ok(check, text)
