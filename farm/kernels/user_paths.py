"""Words the paths of a compile's sandbox as the user knows them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from farm.action import SANDBOX
from farm.cann.inputs.mounts import NUMBERED, Mounts
from farm.cann.names import ENTRY_FILE, OUTPUT_FOLDER, WORK_FOLDER
from farm.cann.prepare.originals import Originals

_SANDBOX_PATH = re.compile(re.escape(SANDBOX) + r"""(?:/([^\s:'"`,;()<>\[\]]*))?""")
_USUAL_START = re.compile(rf"^(?:{NUMBERED}/\d+/|[^/]+/tbe/)?(?:ascendc/)?")
_LIBRARY = re.compile(r"lib(?:optiling|opmaster_ct)\.so")


@dataclass(frozen=True)
class UserPaths:
    mounts: Mounts
    # Only a tree's copies have known originals.
    originals: Originals | None

    def localise(self, text: str) -> str:
        """A compiler's log, with each sandbox path changed to the file that the user edits."""
        return _SANDBOX_PATH.sub(self._local_path, text)

    def _local_path(self, match: re.Match[str]) -> str:
        path = os.path.normpath(match[1] or ".")
        if path.partition("/")[0] in (ENTRY_FILE, OUTPUT_FOLDER, WORK_FOLDER):
            # These exist only in the sandbox, so a path into the tree would mislead.
            return path
        original = self.originals.original(path, "") if self.originals else None
        return str(original or self.mounts.host_path(path) or path)

    def name_input(self, path: str) -> str:
        """For a reason: the file that the user edits, from the top of the tree."""
        if path == ENTRY_FILE:
            return "its entry in the binary JSON"
        if _LIBRARY.fullmatch(name := Path(path).name) and "stub" not in Path(path).parts:
            return "the tiling library"
        if self.originals and (
            file := self.originals.original(path, "") or self.originals.former_original(path)
        ):
            return os.path.relpath(file, self.originals.root)
        return name if ".so" in Path(path).suffixes else _USUAL_START.sub("", path)
