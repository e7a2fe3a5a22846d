"""The host's own C and C++ headers that an empty kernel reads, as the toolkit's compiler reports them."""

import glob
import json
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.action import digest_of
from farm.cann.compiler.environment import INCLUDE_VARIABLES
from farm.cann.compiler.file_digests import FileDigests
from farm.errors import FarmError
from farm.system.temporary import temporary_folder

SECONDS = 60
EMPTY_KERNEL = "".join(
    f"#if __has_include(<{name}>)\n#include <{name}>\n#endif\n"
    for name in ("kernel_operator.h", "cstdint", "type_traits")
)
# For the Ascend 910B and 950. They are the same on every host, whatever SOCs it serves.
_AS_A_KERNEL = [
    ["-x", "cce", f"--cce-aicore-arch={core}", "--cce-aicore-only"]
    for core in ("dav-c220-vec", "dav-c310-vec")
]
_AS_HOST_CODE = ["-x", "c++"]
# Under a toolkit's home, or a folder in that.
_SEARCHED = (
    *("asc", "asc/include", "asc/include/*_api", "asc/include/utils", "asc/impl/*_api", "asc/impl/utils"),
    *("tikcpp/tikcfw", "tikcpp/tikcfw/impl", "tikcpp/tikcfw/interface", "include", "include/ascendc"),
)
# Something new in one of these can take the place of a header that was read before.
_HOST_FOLDERS = ("/usr/include", "/usr/local/include", "/usr/lib*/gcc", "/usr/lib*/gcc/*", "/opt/rh")
_WORD = re.compile(r"(?:\\.|[^\s\\])+")


def host_headers(
    digests: FileDigests, compiler: str, env: Mapping[str, str], homes: Sequence[str], fingerprint: str
) -> list[str]:
    """`homes` are the toolkit's folders, with links resolved. A compiler that cannot tell reports none."""
    folders = [folder for pattern in _HOST_FOLDERS for folder in glob.glob(pattern)]
    folders += (folder for name in INCLUDE_VARIABLES for folder in env.get(name, "").split(":") if folder)
    own = (*(f"{home}/" for home in homes), f"{Path(compiler).resolve().parent.parent}/lib/clang/")

    def find() -> list[str]:
        read = {os.path.realpath(path) for path in _read_by_empty_kernel(compiler, env, homes)}
        return sorted(path for path in read if not path.startswith(own) and os.path.isfile(path))

    mark = digest_of(json.dumps([fingerprint, [env.get(name) for name in INCLUDE_VARIABLES]]).encode())
    return digests.found_files(f"host headers of {compiler}", mark, folders, find)


def _read_by_empty_kernel(compiler: str, env: Mapping[str, str], homes: Sequence[str]) -> list[str]:
    patterns = (
        f"{glob.escape(home)}/{way}{name}" for home in homes for way in ("", "*/") for name in _SEARCHED
    )
    search = [f"-I{folder}" for pattern in patterns for folder in sorted(glob.glob(pattern))]
    with temporary_folder() as folder:
        Path(folder, "empty_kernel.cpp").write_text(EMPTY_KERNEL)

        def read(language: Sequence[str]) -> list[str]:
            # With -MG, a header that only asc_opc would generate is no error.
            command = [compiler, *language, "-std=c++17", "-M", "-MG", *search, "empty_kernel.cpp"]
            return _dependencies(command, env, str(folder))

        return [path for language in _AS_A_KERNEL for path in read(language)] or read(_AS_HOST_CODE)


def _dependencies(command: Sequence[str], env: Mapping[str, str], folder: str) -> list[str]:
    failure = f"{command[0]} did not list the headers of an empty kernel"
    try:
        done = subprocess.run(
            command, env=env, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS
        )
    except OSError:
        # It is for another kind of host, and this one only submits.
        return []
    except subprocess.TimeoutExpired:
        raise FarmError(f"{failure} within {SECONDS} s. Check that it runs on this host.") from None
    # An `#error` gives status 1 and a whole list. But the answer of a killed compiler must not be remembered.
    if done.returncode < 0:
        raise FarmError(
            f"{failure}, since it died of signal {-done.returncode}. Check that it runs on this host."
        )
    words = (re.sub(r"\\(.)", r"\1", word) for word in _WORD.findall(os.fsdecode(done.stdout)))
    return [word for word in words if word.startswith("/")]
