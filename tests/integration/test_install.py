"""These tests download packages. pip's cache shares each download among them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import git, unavailable

PROJECT = Path(__file__).parents[2]
# Each runs pip several times, which a busy machine or a slow index stretches.
pytestmark = pytest.mark.timeout(1800)


@pytest.fixture
def python310():
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    uv = Path.home() / ".local/share/uv/python"
    installed = [*pyenv.glob("versions/3.10*/bin/python"), *uv.glob("cpython-3.10*/bin/python3.10")]
    for program in filter(None, [shutil.which("python3.10"), *installed]):
        # A pyenv shim exists even where it does not run.
        if subprocess.run([program, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return program
    return unavailable("there is no Python 3.10 on PATH, or from pyenv or uv")


def wheelhouse(site, *flags):
    folder = site.folder / "wheel house"
    site.spawn([sys.executable, PROJECT / "deploy/wheelhouse.py", "--python", "3.10", *flags, folder]).wait()
    return folder


def assert_works(site, venv):
    site.env.pop("PYTHONPATH", None)
    place = site.spawn([venv / "bin/python", "-c", "import farm; print(farm.__file__)"]).wait().stdout
    assert place.startswith(str(venv))
    assert {path.parent.name for path in venv.glob("lib/*/site-packages/*/py.typed")} >= {"farm", "workers"}
    site.spawn([venv / "bin/farm", "demo"]).wait()
    assert (
        len(list(site.folder.glob("farm-demo/build/simulated/*/bin/config/*/binary_info_config.json"))) == 2
    )
    # The first imports every command, and the second needs a file that is not Python.
    site.spawn([venv / "bin/farm", "--help"]).wait()
    site.spawn([venv / "bin/farm", "doctor", "--simulate", "--tree", "farm-demo"]).wait()


def test_works_from_a_wheelhouse_on_python_310_without_an_index(site, python310):
    folder, root = wheelhouse(site), site.folder / "host"
    flags = ["--wheelhouse", folder, "--python", python310, "--root", root]
    only_that_folder = {"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": folder.as_uri()}
    site.spawn([folder / "deploy/setup.sh", "install", *flags], PIP_COMPILE="no", **only_that_folder).wait()
    assert (root / "opt/farm/lib/python3.10").is_dir()
    assert_works(site, root / "opt/farm")


@pytest.mark.slow
def test_a_wheelhouse_for_an_old_aarch64_host_is_complete(site, python310):
    folder = wheelhouse(site, "--arch", "aarch64")
    assert not list(folder.glob("*x86_64*"))
    # pip judges markers by the Python that runs it, so only a real 3.10 can tell what 3.10 needs.
    site.spawn([python310, "-m", "venv", "old"]).wait()
    target = ["--only-binary=:all:", "--platform=manylinux2014_aarch64", "--platform=manylinux_2_17_aarch64"]
    offline = ["--no-index", "--find-links", folder, *folder.glob("cann_farm-*.whl")]
    site.spawn(["old/bin/pip", "--isolated", "download", "--dest", "resolved", *target, *offline]).wait()
    assert list(site.folder.glob("resolved/pydantic_core-*-cp310-*aarch64.whl"))


@pytest.mark.slow
def test_works_from_a_git_url(site):
    # A repository of the files as they are now, whatever is committed.
    repository = site.folder / "repository"
    for name in ("farm", "workers"):
        shutil.copytree(PROJECT / name, repository / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(PROJECT / name, repository)
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        git(repository, *command)
    venv = site.folder / "venv"
    site.spawn([sys.executable, "-m", "venv", venv]).wait()
    site.spawn([venv / "bin/pip", "install", "--no-compile", f"git+{repository.as_uri()}"]).wait()
    assert_works(site, venv)
