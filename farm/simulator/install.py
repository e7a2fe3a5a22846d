"""Installs the simulated compiler, which lets the farm be tried without a CANN toolkit."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

from farm.action import digest_of
from farm.cann.compiler.toolkit import SIMULATOR_FILE
from farm.errors import FarmError
from farm.system.temporary import is_noexec, lasting_folder


def simulated_environment(home: Path) -> dict[str, str]:
    """A compiler environment whose asc_opc and bisheng are the simulator, in a tiny toolkit under `home`."""
    source = Path(__file__).with_name("compiler.py").read_bytes()
    # Installations of the farm that share a home must not rewrite a toolkit that another is using.
    name = f"simulator-{digest_of(source + os.fsencode(sys.executable))[:12]}"
    # PATH cannot name a folder that has a colon.
    toolkit = (lasting_folder() if ":" in str(home) or is_noexec(home) else home.absolute()) / name
    command = shlex.join([sys.executable, "-IS", str(toolkit / SIMULATOR_FILE)])
    try:
        _install(toolkit / SIMULATOR_FILE, source)
        for program in ("asc_opc", "bisheng"):
            _install(toolkit / "bin" / program, os.fsencode(f'#!/bin/sh\nexec {command} {program} "$@"\n'))
    except OSError as error:
        raise FarmError(
            f"Cannot install the simulator in {toolkit}: {error.strerror}. Choose another FARM_HOME."
        ) from error
    return {"PATH": f"{toolkit}/bin:{os.defpath}", "ASCEND_HOME_PATH": str(toolkit)}


def _install(path: Path, data: bytes) -> None:
    if path.is_file() and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        draft.chmod(0o755)
        try:
            # A link never replaces the file of a concurrent installer, whose workers would see a change.
            os.link(draft, path)
        except OSError:
            if not path.is_file() or path.read_bytes() != data:
                draft.replace(path)
