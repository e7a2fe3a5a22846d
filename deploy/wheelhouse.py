#!/usr/bin/env python3
"""Gathers all that an offline host needs to install farm: its wheel, its dependencies' wheels, and deploy/.

Example: deploy/wheelhouse.py --arch aarch64 --python 3.10 wheelhouse
"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from email import message_from_bytes
from pathlib import Path

# pip is all that this script may count on.
from pip._vendor.packaging.requirements import Requirement
from pip._vendor.packaging.utils import canonicalize_name

DEPLOY = Path(__file__).resolve().parent
OLDEST_GLIBC = 17


def main() -> None:
    target = _arguments()
    with tempfile.TemporaryDirectory() as draft:
        _pip("wheel", "--no-deps", "--wheel-dir", draft, str(DEPLOY.parent))
        (own,) = Path(draft).glob("*.whl")
        wanted = {str(own)}
        while True:
            _pip("download", "--dest", draft, *_target_flags(target), *sorted(wanted))
            missing = set(_unmet(own.parent, target)) - wanted
            if not missing:
                break
            wanted |= missing
        for old in target.folder.glob("*.whl"):
            old.unlink()
        shutil.copytree(DEPLOY, target.folder / "deploy", dirs_exist_ok=True)
        wheels = [shutil.copy(wheel, target.folder) for wheel in own.parent.glob("*.whl")]
    print(f"{len(wheels)} wheels for {target.arch} and Python {target.python} are in {target.folder}.")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder, or an earlier wheelhouse to replace")
    parser.add_argument("--arch", default=platform.machine(), help="the target's `uname -m` [this host's]")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="its Python [this one]")
    parser.add_argument(
        "--glibc", default=f"2.{OLDEST_GLIBC}", help="its glibc, or an older one [%(default)s]"
    )
    target = parser.parse_args()
    if not re.fullmatch(r"3\.[1-9]\d", target.python):
        parser.error("--python must be 3.10 or later, with no third number")
    if not re.fullmatch(r"2\.\d\d", target.glibc) or int(target.glibc[2:]) < OLDEST_GLIBC:
        parser.error(f"--glibc must be 2.{OLDEST_GLIBC} or later")
    is_new = not target.folder.exists() or (target.folder.is_dir() and not any(target.folder.iterdir()))
    if not is_new and not any(target.folder.glob("cann_farm-*.whl")):
        parser.error(f"{target.folder} is neither empty nor a wheelhouse. Name a new folder.")
    return target


def _target_flags(target: argparse.Namespace) -> list[str]:
    minors = range(int(target.glibc[2:]), OLDEST_GLIBC - 1, -1)
    tags = [*(f"manylinux_2_{minor}" for minor in minors), "manylinux2014"]
    platforms = [f"--platform={tag}_{target.arch}" for tag in tags]
    return ["--only-binary=:all:", f"--python-version={target.python}", *platforms]


def _unmet(folder: Path, target: argparse.Namespace) -> Iterator[str]:
    """What the target needs and this host does not: pip judges markers by the Python that it runs on."""
    markers = {
        "python_version": target.python,
        "python_full_version": f"{target.python}.0",
        "platform_machine": target.arch,
        "platform_system": "Linux",
        "sys_platform": "linux",
        "extra": "",
    }
    wheels = {canonicalize_name(wheel.name.partition("-")[0]): wheel for wheel in folder.glob("*.whl")}
    for wheel in wheels.values():
        for needed in _requirements(wheel):
            applies = needed.marker and needed.marker.evaluate(markers)
            if applies and canonicalize_name(needed.name) not in wheels:
                needed.marker = None
                yield str(needed)


def _requirements(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        name = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        lines = message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
    return [Requirement(line) for line in lines]


def _pip(*arguments: str) -> None:
    if subprocess.call([sys.executable, "-m", "pip", "--quiet", *arguments]):
        sys.exit(f"error: pip {arguments[0]} failed. If a wheel is missing, check --arch or raise --glibc.")


if __name__ == "__main__":
    main()
