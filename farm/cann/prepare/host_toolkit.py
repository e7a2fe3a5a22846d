"""The part of a toolkit that host code is built with: headers, libraries and `op_build`."""

import json
from pathlib import Path
from typing import NamedTuple

from farm.action import digest_of
from farm.cann.compiler.file_digests import FileDigests
from farm.cann.compiler.toolkit import VERSION_FILES
from farm.system.files import FileStamp, stamp

_VERSIONS = (*VERSION_FILES, "version.info", "share/info/*/version.info")
_HEADERS = ("include", "pkg_inc")
# Gigabytes in all, so their sizes and times stand for them.
_PROGRAMS = ("lib64/*.so", "tools/opbuild/op_build", "bin/op_build")


class HostToolkit(NamedTuple):
    # Empty if this host has none.
    mark: str
    # Its latest version file, which tells when it was installed.
    installed: FileStamp | None


def find_host_toolkit(home: str, memo: Path) -> HostToolkit:
    if not (home and stamp(home)):
        return HostToolkit("", None)
    digests = FileDigests(memo)
    versions = [path for pattern in _VERSIONS for path in digests.glob(home, pattern)]
    programs = (stamp(path) for pattern in _PROGRAMS for path in digests.glob(home, pattern))
    parts = [
        list(map(digests.digest, versions)),
        digests.digest_folders({name: f"{home}/{name}" for name in _HEADERS}),
        [(mark.size, mark.mtime) for mark in programs if mark],
    ]
    installed = max(filter(None, map(stamp, versions)), key=lambda mark: mark.ctime, default=None)
    return HostToolkit(digest_of(json.dumps(parts).encode()), installed)
