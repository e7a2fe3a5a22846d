"""Builds with very large inputs and outputs, and the memory that farm takes for them."""

import os
from pathlib import Path

from tests.harness import wait_for

MB = 1_000_000
# Runs after the compiler, and makes its objects large.
ENLARGE = """import hashlib, json, os, pathlib
for path in pathlib.Path("..").glob("out*/*.o"):
    path.write_bytes(data := path.read_bytes() + os.urandom({size}))
    described = json.loads(path.with_suffix(".json").read_text())
    described["sha256"] = hashlib.sha256(data).hexdigest()
    path.with_suffix(".json").write_text(json.dumps(described))
"""


def enlarge_library(entry, megabytes):
    for library in {path.resolve() for path in (entry.tree / "build").rglob("liboptiling.so")}:
        with open(library, "ab") as file:
            file.writelines(os.urandom(MB) for _ in range(megabytes))


def enlarge_objects(gate, worker, megabytes):
    (script := gate.folder / "enlarge.py").write_text(ENLARGE.format(size=megabytes * MB))
    gate.spoil(worker, f'$compiler "$@" && exec python3 {script}')


def peak_memory(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM")), 0)


def peaks_until_the_end(build, *others):
    """In MB. A worker resets its own peak before each program, so the peaks are read again and again."""
    peaks = dict.fromkeys([build.pid, *(process.pid for process in others)], 0)

    def has_ended():
        for pid in peaks:
            peaks[pid] = max(peaks[pid], peak_memory(pid))
        return not build.is_running

    wait_for(has_ended, patience=540)
    build.wait()
    return [peak / MB for peak in peaks.values()]
