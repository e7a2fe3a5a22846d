"""Job files for tests: the shipped examples beside small programs, and files written on the spot."""

import json
import shutil
from pathlib import Path

from farm.system.host import usable_cores
from tests.harness import unavailable

TESTS = Path(__file__).parent


def example(site, name):
    folder = shutil.copytree(TESTS / "programs" / name, site.folder / name)
    return Path(shutil.copy(TESTS.parent / "configs/jobs" / f"{name}.toml", folder))


def write_jobs(path, *jobs):
    path.parent.mkdir(parents=True, exist_ok=True)
    tables = (["[[job]]", *(f"{key} = {_toml(value)}" for key, value in job.items())] for job in jobs)
    path.write_text("".join(f"{line}\n" for table in tables for line in table), "utf-8")
    return path


def shell(name, script, *args, **keys):
    return {"name": name, "command": ["sh", "-ec", script, "sh", *map(str, args)], **keys}


def program(folder, name, script):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def path_with(site, name, script):
    """A PATH on which the script comes first."""
    folder = site.folder / f"bin-{len(list(site.folder.glob('bin-*')))}"
    program(folder, name, script)
    return f"{folder}:{site.env['PATH']}"


def output_of(file):
    return file.parent / "job-output" / file.stem


def contents(folder, pattern="*"):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()
    }


def counts(run):
    return {state: number for state, number in run.json["counts"].items() if number and state != "total"}


def need_two_cores():
    if usable_cores() < 2:
        unavailable("pinning needs two cores")


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)
