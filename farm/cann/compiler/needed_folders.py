"""The folders of its host that a compile needs: the system's, the toolkit's and those of its Python."""

import contextlib
import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from farm.cann.compiler.toolkit import PROGRAMS, Toolkit
from farm.system.user import home_folder
from farm.system.view import SYSTEM_FOLDERS

PYTHON_SECONDS = 30
# How deep in a toolkit its links to other folders are looked for. `latest` consists of such links.
LINK_DEPTH = 3
MAX_FIRST_LINE = 256
_ASK_PYTHON = "import sys; print('\\n'.join([sys.executable, sys.prefix, sys.base_prefix] + sys.path))"


def python_of(env: Mapping[str, str]) -> str:
    """The name of the program that the compiler's launcher starts."""
    return env.get("HI_PYTHON") or "python3"


def needed_folders(env: Mapping[str, str], toolkit: Toolkit) -> list[str]:
    """The paths that a compile must see. None is the user's home or above it, whatever a variable says."""
    named = (path for name, value in env.items() if name != "PYTHONUSERBASE" for path in value.split(":"))
    # Above these lies what the compiler has found them by, such as the rest of a GCC in /opt.
    headers = {re.sub(r"/(?:include|lib(?:64)?/gcc)/.*", "", path) for path in toolkit.host_headers}
    homes = (str(toolkit.home), *toolkit.real_homes)
    links = (link for home in toolkit.real_homes for link in _links(home, LINK_DEPTH))
    paths = (*homes, *links, *named, *headers, *_programs(env, toolkit), *_python(env), *_library_folders())
    user = (home_folder() or Path("/")).resolve()
    usable = (path for path in dict.fromkeys(paths) if path.startswith("/") and os.path.exists(path))
    return [*SYSTEM_FOLDERS, *(path for path in usable if not user.is_relative_to(os.path.realpath(path)))]


def _links(folder: str, depth: int) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_symlink():
                # Most only give a library a second name.
                yield from [entry.path] if "/" in os.readlink(entry) else ()
            elif depth > 1 and entry.is_dir():
                yield from _links(entry.path, depth - 1)


def _programs(env: Mapping[str, str], toolkit: Toolkit) -> Iterator[str]:
    names = (*toolkit.compilers, *PROGRAMS, python_of(env))
    programs = list(filter(None, (shutil.which(name, path=env.get("PATH")) for name in names)))
    for program in (*programs, *filter(None, map(_interpreter_of, programs))):
        folder = Path(program).resolve().parent
        # A program has its libraries beside `bin`, and a version manager has itself beside `shims`.
        beside = (
            [folder.parent] if folder.name == "shims" else [folder.parent / "lib", folder.parent / "lib64"]
        )
        yield from (program, *map(str, (folder, *beside)))


def _interpreter_of(program: str) -> str:
    with contextlib.suppress(OSError), open(program, "rb") as file:
        if found := re.match(rb"#!\s*(\S+)", file.readline(MAX_FIRST_LINE)):
            return os.fsdecode(found[1])
    return ""


def _python(env: Mapping[str, str]) -> list[str]:
    """One that does not run fails each compile with its own words."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        quiet, command = subprocess.DEVNULL, [python_of(env), "-c", _ASK_PYTHON]
        said = subprocess.check_output(command, env=env, stdin=quiet, stderr=quiet, timeout=PYTHON_SECONDS)
        return os.fsdecode(said).splitlines()
    return []


def _library_folders() -> Iterator[str]:
    for file in ("/etc/ld.so.conf", *glob.glob("/etc/ld.so.conf.d/*.conf")):
        with contextlib.suppress(OSError):
            yield from os.fsdecode(Path(file).read_bytes()).split()
