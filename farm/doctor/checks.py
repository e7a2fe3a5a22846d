"""Runs every check that needs no tree, in the order in which a build depends on them."""

import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from farm.cann.compiler.environment import describe_withheld, withheld_variables
from farm.cann.compiler.toolkit import Toolkit
from farm.cann.socs import short_name
from farm.doctor.findings import CheckResult, guarded, ok, softened, warning
from farm.doctor.host import (
    check_capacity,
    check_devices,
    check_disk,
    check_home,
    check_isolation,
    check_scratch,
    check_settings,
    check_temporary_folder,
)
from farm.doctor.redis import check_board, check_embedded, check_redis
from farm.doctor.toolkit import check_listed_toolkits, check_toolkit
from farm.doctor.workers import check_workers
from farm.services import Services
from farm.settings import Settings, kind_of
from farm.store.sources import Source
from farm.store.store import Store
from farm.store.timed import SourceFailed
from farm.toolkits import listed_scripts, local_toolkit, toolkit_script


class Checks:
    def __init__(self, settings: Settings, socs: Sequence[str], *, simulate: bool) -> None:
        self._settings = settings
        self._socs = [short_name(soc) for soc in socs or settings.socs]
        self._services = Services(settings, simulate=simulate)
        self._toolkit: Toolkit | None = None
        self._env = dict(os.environ)

    def findings(self) -> Iterator[CheckResult]:
        settings = self._settings
        yield from check_settings(settings)
        yield from guarded("home", check_home(settings))
        yield from softened(guarded("temporary", check_temporary_folder()))
        compiles_here = settings.socs or settings.local_fallback or not self._services.is_remote
        yield from self._compile_host() if compiles_here else softened(self._compile_host())
        yield from self._farm()

    def _compile_host(self) -> Iterator[CheckResult]:
        yield from guarded("host", check_capacity(self._settings))
        yield from guarded("scratch", check_scratch(self._settings))
        yield from guarded("isolation", check_isolation(self._settings))
        yield from guarded("toolkit", self._own_toolkit())
        if self._settings.toolkits:
            yield from guarded("toolkits", check_listed_toolkits(self._settings))
        yield from guarded("devices", check_devices(self._settings, self._env))

    def _own_toolkit(self) -> Iterator[CheckResult]:
        self._env, self._toolkit = local_toolkit(self._settings, simulate=self._services.simulate)
        if self._toolkit or not listed_scripts(self._settings):
            yield from check_toolkit(self._env, self._toolkit)
        extra = self._settings.pass_env
        if self._toolkit and (names := withheld_variables(toolkit_script(self._settings), extra)):
            yield warning("toolkit.variables", *describe_withheld(names, "this shell", extra))

    def _farm(self) -> Iterator[CheckResult]:
        """A Redis that does not answer is reported once, and what lies in it is not tried."""
        board = self._settings.board_url
        store = self._settings.store_place
        names = {board: "redis"} if board else {}
        if kind_of(store) == "redis":
            names.setdefault(store, "store-redis")
        if not board or self._settings.local_fallback:
            yield from guarded(
                "redis.program",
                check_embedded(self._settings.without_farm(), simulate=self._services.simulate),
            )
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
            yield from guarded("redis.board", check_board(self._services))
            yield from guarded("workers", check_workers(self._services, self._socs, self._toolkit))

    def _redis(self, name: str, url: str) -> Iterator[CheckResult]:
        client = self._services.client(url)
        # A Redis that is full is a finding, and nothing to wait out.
        client.retry_seconds = 0
        yield from check_redis(name, client, self._settings)


def check_store(services: Services) -> Iterator[CheckResult]:
    store, settings = services.configured_store, services.settings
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
        source.evictions()
    except SourceFailed as failure:
        return warning("cache_from", f"{source.address} gives no hits", str(failure))
    return ok("cache_from", f"{source.address} can be read")
