"""The corpus of real operator trees, with its own stand-in compiler and checker."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.toolkit import WatchedCompiler


def corpus_location():
    return Path(os.environ.get("FARM_CORPUS", Path(__file__).parents[2] / "shared/corpus")).resolve()


def unpack_entry(corpus_folder, name, folder, *flags):
    """With the Python on PATH, since Debian 12's lacks the filters of tarfile that this needs."""
    subprocess.run(
        [corpus_folder / "corpus", "unpack", name, folder, *flags], check=True, capture_output=True
    )


class Entry(WatchedCompiler):
    """An unpacked corpus entry. `env` puts its stand-in compiler on PATH."""

    def __init__(self, corpus_folder, name, folder, base_env, *unpack_flags):
        super().__init__(folder)
        self._tool = [sys.executable, corpus_folder / "corpus"]
        self.tree = folder / "tree"
        self.soc = name.partition("-")[2]
        self.root = self.tree / "build/binary" / self.soc / "bin"
        self.env = {
            "ASCEND_HOME_PATH": f"{folder}/toolkit",
            "PATH": f"{folder}/toolkit/bin:{base_env['PATH']}",
        }
        unpack_entry(corpus_folder, name, folder, *unpack_flags)

    def check(self, *flags):
        checked = subprocess.run([*self._tool, "check", self.folder, *flags], capture_output=True, text=True)
        assert checked.returncode == 0, checked.stdout + checked.stderr

    def calls(self, *flags):
        """Counts of "started", "finished", "repeated" and "still_running" compiles."""
        return json.loads(subprocess.check_output([*self._tool, "calls", self.folder, *map(str, flags)]))

    def relink(self, text="relinked"):
        """Changes the tiling library. Only "struct OP ..." changes what an operator takes from it."""
        for library in {path.resolve() for path in (self.tree / "build").rglob("liboptiling.so")}:
            library.write_bytes(library.read_bytes() + f"\n{text}\n".encode())
