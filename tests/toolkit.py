"""A made-up toolkit that farm takes for a real one. Tests plan its faults and read the log of its calls."""

import json
import os
import shlex
import sys
from pathlib import Path

from tests.harness import find_process
from tests.unit.cann_trees import write


def struct_line(op_type, fields="Data"):
    """A line of a made-up tiling library, which gives an operator its struct."""
    return f"REGISTER_TILING_DATA_CLASS({op_type}, {fields})"


class WatchedCompiler:
    """The plan of faults and the log of calls that a compiler has in `folder`."""

    def __init__(self, folder):
        self.folder, self.log = folder, folder / "calls.jsonl"

    def control(self, *faults, seconds=0):
        """Replaces the plan. Each kernel then takes `seconds`, or each tiling key if it has any.

        A fault is like {"match": "^Add", "do": "kill", "times": 1}; docs/testing.md lists them.
        """
        write(self.folder / "control.new", {"seconds": seconds, "faults": faults}).replace(
            self.folder / "control.json"
        )

    def events(self, kind):
        """What the compiler has noted: the "start" of a kernel, a "key", or the "child" of one that hangs."""
        lines = self.log.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def started(self):
        """The kernel of each compile so far, in order."""
        return [event["kernel"] for event in self.events("start")]

    def key_events(self):
        return self.events("key")

    def keys(self):
        return [int(event["key"]) for event in self.key_events()]

    def forget_calls(self):
        write(self.log, "")

    def calls(self):
        """Counts of "started" and "repeated" compiles, and of their processes that are "still_running"."""
        started, events = (
            self.started(),
            (one for kind in ("start", "key", "child") for one in self.events(kind)),
        )
        running = sum(bool(find_process(process)) for process in {event["process"] for event in events})
        return {
            "started": len(started),
            "repeated": len(started) - len(set(started)),
            "still_running": running,
        }


class Toolkit(WatchedCompiler):
    """A kernel takes only its operator's `struct_line`s from a tiling library, unless `whole_library` is set.

    With `preprocessor`, that command takes the place of the simulated bisheng. With `reports_headers`, that
    command lists the headers of an empty kernel. Every compile includes `forced_header`, and has `options`.
    """

    def __init__(self, home, compilers=("asc_opc",), **settings):
        super().__init__(home.parent)
        # Copies of the toolkit then share the plan and the log.
        self.home, settings["folder"] = home, str(self.folder)
        python = shlex.join([sys.executable, "-IS", str(Path(__file__).with_name("watched_compiler.py"))])
        for program in (*compilers, "bisheng"):
            text = f'#!/bin/sh\nexec {python} {program} "$0" {shlex.quote(json.dumps(settings))} "$@"\n'
            write(home / "bin" / program, text).chmod(0o755)
        self.set_env = write(home / "set_env.sh", f"export ASCEND_HOME_PATH={home} PATH={home}/bin:$PATH\n")
        self.install("9.1.0")
        self.control()
        self.forget_calls()

    def install(self, version, dtype=None):
        """As an installer does, it gives the files the old times of its archive."""
        files = {"compiler/version.info": f"Version={version}\n"}
        files |= {"include/toolkit.h": f"#define USUAL {dtype}\n"} if dtype else {}
        for name, text in files.items():
            os.utime(write(self.home / name, text), (1e9, 1e9))

    def source(self, site):
        """Does for the site's commands what set_env.sh does. `env` then has what that changed."""
        self.env = {"ASCEND_HOME_PATH": str(self.home), "PATH": f"{self.home}/bin:{site.env['PATH']}"}
        site.env |= self.env
        return self

    def run_first(self, *lines, program="asc_opc"):
        """From now on the program first runs these shell lines."""
        launcher = self.home / "bin" / program
        launcher.write_text(launcher.read_text().replace("\n", "\n".join(["", *lines, ""]), 1))
