"""Runs every check that needs no tree, in the order in which a build depends on them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from farm.cann.compiler.toolkit import Toolkit
from farm.cann.socs import short_name
from farm.doctor.checks import check_store, check_workers
from farm.doctor.findings import Finding, guarded, softened
from farm.doctor.host import check_capacity, check_home, check_scratch, check_settings
from farm.doctor.redis import check_embedded, check_redis
from farm.doctor.toolkit import check_toolkit
from farm.kernels.toolkit_choice import local_toolkit
from farm.services import Services
from farm.settings import REDIS_SCHEMES, Settings


class Checkup:
    def __init__(self, settings: Settings, socs: Sequence[str], tree: Path | None, *, simulate: bool) -> None:
        self._settings, self._tree = settings, tree
        self._socs = [short_name(soc) for soc in socs or settings.socs]
        self._services = Services(settings, simulate=simulate)
        self._toolkit: Toolkit | None = None

    def findings(self) -> Iterator[Finding]:
        settings = self._settings
        yield from check_settings(settings, self._tree)
        yield from guarded("home", check_home(settings))
        compiles_here = settings.socs or not self._services.is_remote
        yield from self._compile_host() if compiles_here else softened(self._compile_host())
        yield from self._farm()

    def _compile_host(self) -> Iterator[Finding]:
        yield from guarded("host", check_capacity(self._settings))
        yield from guarded("scratch", check_scratch(self._settings))
        yield from guarded("toolkit", self._own_toolkit())

    def _own_toolkit(self) -> Iterator[Finding]:
        env, self._toolkit = local_toolkit(self._settings, simulate=self._services.simulate)
        yield from check_toolkit(env, self._toolkit)

    def _farm(self) -> Iterator[Finding]:
        """A Redis that does not answer is reported once, and what lies in it is not tried."""
        board = self._settings.redis_url.get_secret_value() if self._settings.redis_url else None
        store = self._settings.store_place
        names = {board: "redis"} if board else {}
        if store.startswith(REDIS_SCHEMES):
            names.setdefault(store, "store-redis")
        if not board:
            yield from guarded("redis.program", check_embedded())
        away = set()
        for url, name in names.items():
            for found in guarded(name, self._redis(name, url)):
                if found.check == name and found.exit_code:
                    away.add(url)
                yield found
        if store not in away:
            yield from guarded("store", check_store(self._services))
        if board and board not in away:
            yield from guarded("workers", check_workers(self._services, self._socs, self._toolkit))

    def _redis(self, name: str, url: str) -> Iterator[Finding]:
        link = self._services.link(url)
        # A Redis that is full is a finding, and nothing to wait out.
        link.patience = 0
        yield from check_redis(name, link, self._settings)
