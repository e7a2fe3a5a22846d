"""Operator trees for tests: the demo tree with the simulator, and corpus entries with their stand-in."""

import json
import os
import subprocess
import sys
from pathlib import Path

from farm.simulator.demo_tree import write_demo_tree


def corpus_location():
    return Path(os.environ.get("FARM_CORPUS", Path(__file__).parents[2] / "shared/corpus")).resolve()


def contents(root):
    """An output root's kernels, lists and index, by path."""
    files = (path for path in root.rglob("*") if path.is_file())
    named = {str(path.relative_to(root)): path for path in files}
    return {
        name: path.read_bytes()
        for name, path in named.items()
        if not name.startswith((".farm", "build_logs"))
    }


class Demo:
    """Thirty kernels in all; `flags` selects the fifteen of one SOC."""

    def __init__(self, folder):
        write_demo_tree(folder)
        self.tree = folder
        self.sources = folder / "build/tbe/ascendc"
        self.root = folder / "build/simulated/ascend910b/bin"
        self.flags = ["--simulate", "--tree", folder, "--soc", "ascend910b"]

    def edit(self, name, line):
        """Appends a line to a source, such as "add/add.cpp", and to its original."""
        folder, _, file = name.partition("/")
        for path in (self.sources / name, *self.tree.glob(f"*/{folder}/op_kernel/{file}")):
            path.write_text(f"{path.read_text()}{line}\n")


def unpack_entry(corpus_folder, name, folder, *flags):
    """With the Python on PATH, since Debian 12's lacks the filters of tarfile that this needs."""
    subprocess.run(
        [corpus_folder / "corpus", "unpack", name, folder, *flags], check=True, capture_output=True
    )


class Entry:
    """An unpacked corpus entry. `env` puts its stand-in compiler on PATH."""

    def __init__(self, corpus_folder, name, folder, base_env, *unpack_flags):
        self._tool = [sys.executable, corpus_folder / "corpus"]
        self.folder = folder
        self.tree = folder / "tree"
        self.soc = name.partition("-")[2]
        self.root = self.tree / "build/binary" / self.soc / "bin"
        self.env = {
            "ASCEND_HOME_PATH": f"{folder}/toolkit",
            "PATH": f"{folder}/toolkit/bin:{base_env['PATH']}",
        }
        unpack_entry(corpus_folder, name, folder, *unpack_flags)

    def control(self, *faults, seconds=0):
        """Each fault is like {"match": "^Add", "do": "kill", "times": 1}."""
        draft = self.folder / "control.new"
        draft.write_text(json.dumps({"seconds": seconds, "faults": faults}))
        draft.replace(self.folder / "control.json")

    def check(self, *flags):
        checked = subprocess.run([*self._tool, "check", self.folder, *flags], capture_output=True, text=True)
        assert checked.returncode == 0, checked.stdout + checked.stderr

    def calls(self, *flags):
        """Counts of "started", "finished", "repeated" and "still_running" compiles."""
        return json.loads(subprocess.check_output([*self._tool, "calls", self.folder, *map(str, flags)]))

    def events(self, kind):
        """What the stand-in has noted: "start" and "end" of a kernel, "key" and "done" of a bisheng call."""
        lines = (self.folder / "calls.jsonl").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def started(self):
        """The kernel of each compile so far, in order."""
        return [event["kernel"] for event in self.events("start")]

    def key_events(self):
        """The start of each tiling key's compile so far, without the trial compiles."""
        return [event for event in self.events("key") if not event["batch"][2]]

    def keys(self):
        return [int(event["key"]) for event in self.key_events()]

    def forget_calls(self):
        (self.folder / "calls.jsonl").write_text("")

    def relink(self, text="relinked"):
        """Changes the tiling library. Only "struct OP ..." changes what an operator takes from it."""
        for library in {path.resolve() for path in (self.tree / "build").rglob("liboptiling.so")}:
            library.write_bytes(library.read_bytes() + f"\n{text}\n".encode())
