"""Reads the records of releases 0.1 and 0.2 as entries of a manifest. No other module reads them."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TypeVar
from xml.sax.saxutils import escape

from pydantic import BaseModel, ValidationError

from farm.action import File, InnerPath
from farm.publish.contents import Digests, files_in
from farm.publish.manifest import RECORDS, Entry, OperatorOrigin, RunName, entry_path
from farm.publish.run_manifest import MANIFEST_FILE, read_manifest
from farm.store.journals import RUN_NAME
from farm.system.files import is_newer, is_utf8, stamp, write_atomically
from farm.system.removal import remove_tree

Record = TypeVar("Record", bound=BaseModel)
RUN_MARK = ".farm-run.json"
_OPERATORS, _JOBS, _PACKAGES = f"{RECORDS}/published", f"{RECORDS}/jobs", f"{RECORDS}/added-by-package"
_LAST_RUN = ".farm-last-run"
_RECORDS = (_OPERATORS, _JOBS, _PACKAGES, _LAST_RUN, ".farm-lock")
# These matter only to a build that is running.
_SHORT_LIVED = (
    ".farm-latest",
    *(f"{RECORDS}/{name}" for name in ("order", "job-order", "job-staging", "job-lock")),
)


class _OperatorNote(OperatorOrigin):
    tree: str
    flags: tuple[str, ...] = ()


class _JobNote(BaseModel):
    file: str
    # Release 0.1 noted neither.
    modified: int | None = None
    samples: list[tuple[InnerPath, File]] = []


class _PackageNote(BaseModel):
    paths: list[InnerPath]


class _RunMark(RunName):
    # Release 0.1 did not note it.
    file: str | None = None


def entries(folder: Path) -> dict[str, Entry]:
    """What the folder's old records say, by owner."""
    return dict([*_operators(folder), *_jobs(folder), *_last_run(folder)]) if _has_records(folder) else {}


def migrate(folder: Path, found: Mapping[str, Entry]) -> None:
    """Puts what `entries` has found in the place of the old records. The folder must be locked."""
    if _has_records(folder):
        for owner, entry in found.items():
            write_atomically(entry_path(folder, owner), entry.encode())
        for name in (*_SHORT_LIVED, *_RECORDS):
            remove_tree(folder / name)


def run_entry(run: Path, nightly_file: str, trees: Collection[str]) -> Entry | None:
    """A run of release 0.1 names no nightly file, so it gets `nightly_file` if its reports fit that."""
    if not (mark := _read(_RunMark, run / RUN_MARK)):
        return None
    if mark.file is None and _may_be_run_of(run, os.path.basename(nightly_file), trees):
        mark.file, mark.trees = nightly_file, sorted(trees)
    return Entry(source=mark.file or "", run=RunName(name=mark.name, number=mark.number, trees=mark.trees))


def run_files(run: Path) -> dict[str, str]:
    """The files of a run that has no list: those from before its manifest, which was written last."""
    return _written_until(run / MANIFEST_FILE, run, "") if (run / MANIFEST_FILE).exists() else {}


def migrate_run(run: Path, save_entry: Callable[[], None]) -> None:
    """On a full disk this waits for another night, since pruning must come first."""
    if (run / RUN_MARK).exists():
        with contextlib.suppress(OSError):
            save_entry()
            (run / RUN_MARK).unlink()


def job_entry(output: Path, name: str) -> Entry | None:
    """A file counts as the job's if it is no newer than the last sign that farm has written there."""
    if not (note := _read(_JobNote, path := output / _JOBS / f"{name}.json")):
        return None
    # Release 0.1 wrote a job's note only once.
    files = _written_until(output / RECORDS if note.modified is None else path, output, name)
    samples = {f"{name}/{inner}": file.digest for inner, file in reversed(note.samples)}
    return Entry(source=note.file, files=samples | files, folders=[name])


def _operators(root: Path) -> Iterator[tuple[str, Entry]]:
    """They have no digests. Their files are replaced by the rule for upstream's output."""
    for path in (root / _OPERATORS).glob("*/[!.]*.json"):
        if note := _read(_OperatorNote, path):
            soc, origin = path.parent.name, OperatorOrigin(**note.model_dump())
            entry = Entry(
                source=note.tree, flags=list(note.flags), operator=origin, folders=[f"{soc}/{path.stem}"]
            )
            entry.files = {f"config/{soc}/{note.list_name}.json": ""}
            yield f"kernels/{soc}/{path.stem}", entry
    for path in (root / _PACKAGES).glob("[!.]*.json"):
        if added := _read(_PackageNote, path):
            yield f"package/{path.stem}", Entry(files=Digests(root).of_each(added.paths))


def _jobs(output: Path) -> Iterator[tuple[str, Entry]]:
    for path in (output / _JOBS).glob("[!.]*.json"):
        if entry := job_entry(output, path.stem):
            yield f"jobs/{path.stem}", entry
    for log in (output / "job_logs").glob("*.log") if (output / _JOBS).is_dir() else ():
        failed = f"job_logs/{log.stem}.failed"
        files = _written_until(output / RECORDS, output, f"job_logs/{log.name}", failed)
        yield f"job-logs/{log.stem}", Entry(files=files, folders=[failed])


def _written_until(last_write: Path, folder: Path, *tops: str) -> dict[str, str]:
    found, last = filter(is_utf8, files_in(folder, *tops)), stamp(last_write)
    return Digests(folder).of_each(path for path in found if not is_newer(stamp(folder / path), last))


def _last_run(archive: Path) -> Iterator[tuple[str, Entry]]:
    with contextlib.suppress(OSError, ValueError):
        if found := RUN_NAME.fullmatch((archive / _LAST_RUN).read_text()):
            yield "last-run", Entry(run=RunName(name=found[0], number=int(found[1])))


def _may_be_run_of(run: Path, file_name: str, trees: Collection[str]) -> bool:
    if not (manifest := read_manifest(run)):
        return True
    own = {cell.tree for cell in manifest.cells}
    with contextlib.suppress(OSError), open(run / "junit.xml", encoding="utf-8") as report:
        has_name = f' name="farm nightly {escape(file_name)}"' in report.read(1000)
        return has_name and (own == set(trees) or not own.isdisjoint(trees))
    return False


def _has_records(folder: Path) -> bool:
    return any(os.path.lexists(f"{folder}/{name}") for name in _RECORDS)


def _read(model: type[Record], path: Path) -> Record | None:
    with contextlib.suppress(OSError, ValidationError):
        return model.model_validate_json(path.read_bytes())
    return None
