"""What the steps of this worker may see of its host. docs/reference/isolation.md gives the rules."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from urllib.parse import parse_qs, urlsplit

from farm.cann.compiler.needed_folders import needed_folders
from farm.cann.compiler.toolkit import Toolkit
from farm.cann.inputs.toolkit_includes import ToolkitIncludes, toolkit_includes
from farm.errors import FarmError
from farm.settings import Settings, kind_of
from farm.store.backend import FORMAT
from farm.system import credentials
from farm.system.namespaces import NamespaceCommands, Namespaces, NoNamespaces, find_commands
from farm.system.view import Access, View
from workers.execute.installation import Installation
from workers.scratch import host_folders

# Where deploy/setup.sh keeps the password and Redis's data.
SETTINGS_FOLDER, REDIS_FOLDER = "/etc/farm", "/var/lib/farm-redis"
_FILE_ERROR = re.compile(
    r"No such file|not found|not exist|[Cc]an(?:no|')t (?:open|find|create)|Read-only file"
)
_PATH = re.compile(r"""(?<![\w@./-])/[^\s:'"`,;()<>\[\]‘’]+""")  # noqa: RUF001 - as gcc quotes


class Isolation:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.commands: NamespaceCommands | None = None
        # Why "auto" has had no effect.
        self.unavailable: NoNamespaces | None = None
        try:
            self.commands = None if settings.isolation == "off" else find_commands()
        except NoNamespaces as lack:
            if settings.isolation == "required":
                raise FarmError(f'isolation is "required", but {lack}') from None
            self.unavailable = lack

    def installation(self, env: Mapping[str, str], toolkit: Toolkit | None) -> Installation:
        includes = toolkit_includes(toolkit) if toolkit else ToolkitIncludes()
        if not self.commands:
            return Installation(env, toolkit, includes, not_isolated=str(self.unavailable or ""))
        settings = self._settings
        needed = [*needed_folders(env, toolkit), *_own_python()] if toolkit else []
        shown: dict[str, Access] = dict.fromkeys([*needed, *map(str, settings.sandbox_read)], "read")
        shown |= dict.fromkeys(map(str, settings.sandbox_write), "write")
        hidden: list[tuple[str, Access]] = [(path, "hidden") for path in private_paths(settings)]
        compiles = View([*shown.items(), *hidden])
        all_else = View(hidden, rest="write")
        within_hidden = (rule for rule in shown.items() if all_else.access(rule[0]) == "hidden")
        jobs = View([*within_hidden, *hidden], rest="write")
        return Installation(
            env, toolkit, includes, Namespaces(self.commands, compiles), Namespaces(self.commands, jobs)
        )


def private_paths(settings: Settings) -> Iterator[str]:
    """The worker's settings, secrets and cache. Of a folder that others may use too, only farm's part."""
    own = (settings.home, *settings.files, *host_folders(settings), *settings.sandbox_hide)
    yield from (SETTINGS_FOLDER, REDIS_FOLDER, *credentials.files(), *map(str, own))
    redis = [settings.redis_url.get_secret_value()] if settings.redis_url else []
    for place in (*redis, settings.store_place, *settings.cache_from_places):
        if kind_of(place) == "folder":
            yield f"{place}/{FORMAT}"
        else:
            yield from map(os.path.abspath, parse_qs(urlsplit(place).query).get("ssl_keyfile", ()))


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
    """The paths of the Python that runs the stand-in for make, and the simulator."""
    # A virtualenv's copy of it finds the rest by the last file.
    is_copy = sys.prefix != sys.base_prefix and not os.path.islink(sys.executable)
    return [sys.base_prefix, sys.executable, *[f"{sys.prefix}/pyvenv.cfg"] * is_copy]
