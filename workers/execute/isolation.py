"""What the steps of this worker may see of its host. docs/reference/isolation.md gives the rules."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import parse_qs, unquote, urlsplit

from farm.action import Action
from farm.cann.compiler.environment import job_environment
from farm.cann.compiler.needed_folders import needed_folders
from farm.cann.compiler.toolkit import Toolkit
from farm.cann.inputs.toolkit_includes import ToolkitIncludes, toolkit_includes
from farm.errors import FarmError
from farm.settings import NPU_LABEL, Settings, kind_of
from farm.store.backend import FORMAT
from farm.system import credentials, host
from farm.system.namespaces import Namespaces, NoNamespaces, Tools, find_tools
from farm.system.view import Access, View
from workers.scratch import host_folders

# Where deploy/setup.sh keeps the password and Redis's data.
SETTINGS_FOLDER, REDIS_FOLDER = "/etc/farm", "/var/lib/farm-redis"
_FILE_ERROR = re.compile(
    r"No such file|not found|not exist|[Cc]an(?:no|')t (?:open|find|create)|Read-only file"
)
_PATH = re.compile(r"""(?<![\w@./-])/[^\s:'"`,;()<>\[\]‘’]+""")  # noqa: RUF001 - as gcc quotes


@dataclass(frozen=True, eq=False)
class Installation:
    """A toolkit, or the lack of one, with all else that its steps get from the host."""

    env: Mapping[str, str]
    toolkit: Toolkit | None = None
    includes: ToolkitIncludes = field(default_factory=ToolkitIncludes)
    # None if they are not isolated.
    for_compiles: Namespaces | None = None
    for_jobs: Namespaces | None = None
    # As in `WorkerInfo`.
    not_isolated: str = ""

    def for_action(self, action: Action, pass_env: Sequence[str]) -> "Installation":
        if action.kind != "job":
            return self
        uses_cards = "devices" in action.notes or NPU_LABEL in action.notes.get("requires", "").split(",")
        # Ascend's driver takes each mount namespace for a container, which claims all cards that it sees.
        namespaces = None if uses_cards and host.has_ascend_driver() else self.for_jobs
        return replace(self, env=job_environment(self.env, pass_env), for_jobs=namespaces)

    def has(self, toolkit: str, *, until: float) -> bool:
        """Whether that toolkit stayed on disk as it was when probed, at least until that monotonic time."""
        if self.toolkit is None or self.toolkit.id != toolkit:
            return False
        return not self.toolkit.changed(until=until)


class Isolation:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.tools: Tools | None = None
        # Why "auto" has had no effect.
        self.lack: NoNamespaces | None = None
        try:
            self.tools = None if settings.isolation == "off" else find_tools()
        except NoNamespaces as lack:
            if settings.isolation == "required":
                raise FarmError(f'isolation is "required", but {lack}') from None
            self.lack = lack

    def installation(self, env: Mapping[str, str], toolkit: Toolkit | None) -> Installation:
        includes = toolkit_includes(toolkit) if toolkit else ToolkitIncludes()
        if not self.tools:
            return Installation(env, toolkit, includes, not_isolated=str(self.lack or ""))
        settings = self._settings
        needed = [*needed_folders(env, toolkit), *_own_python()] if toolkit else []
        shown: dict[str, Access] = dict.fromkeys([*needed, *map(str, settings.sandbox_read)], "read")
        shown |= dict.fromkeys(map(str, settings.sandbox_write), "write")
        hidden: list[tuple[str, Access]] = [(path, "hidden") for path in private_paths(settings)]
        compiles = View([*shown.items(), *hidden])
        jobs = View([*((path, "write") for path in shown), *hidden], rest="write")
        return Installation(
            env, toolkit, includes, Namespaces(self.tools, compiles), Namespaces(self.tools, jobs)
        )


def private_paths(settings: Settings) -> Iterator[str]:
    """The worker's settings, secrets and cache. Of a folder that others may use too, only farm's part."""
    own = (settings.home, settings.file, *host_folders(settings), *settings.sandbox_hide)
    yield from (SETTINGS_FOLDER, REDIS_FOLDER, *credentials.files(), *(str(path) for path in own if path))
    redis = [settings.redis_url.get_secret_value()] if settings.redis_url else []
    for place in (*redis, settings.store_place, *settings.cache_from_places):
        if kind_of(place) == "folder":
            yield f"{place}/{FORMAT}"
        elif (url := urlsplit(place)).scheme == "unix":
            yield unquote(url.path)
        else:
            yield from map(os.path.abspath, parse_qs(url.query).get("ssl_keyfile", ()))


def advice_on_files(view: View, log: str) -> str:
    """For a compile that has failed, if it names a file that only the sandbox lacks."""
    for line in filter(_FILE_ERROR.search, log.splitlines()):
        for path in map(os.path.normpath, _PATH.findall(line)):
            folder, access = os.path.dirname(path), view.access(path)
            if "Read-only" in line and access != "write" and os.path.isdir(folder):
                return f"A compile may not write to {path}. Add {folder} to the worker's sandbox_write"
            if access == "hidden" and os.path.exists(path) and not path.startswith(("/proc/", "/dev/")):
                return (
                    f"The worker has {path}, but a compile does not see it. Add its folder to the worker's "
                    "sandbox_read, or to sandbox_write if compiles write there"
                )
    return ""


def _own_python() -> list[str]:
    """It runs the stand-in for make, and the simulator. A virtualenv's copy of it needs the last file."""
    is_copy = sys.prefix != sys.base_prefix and not os.path.islink(sys.executable)
    return [sys.base_prefix, sys.executable, *[f"{sys.prefix}/pyvenv.cfg"] * is_copy]
