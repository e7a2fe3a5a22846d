"""Reads the records of releases 0.1 and 0.2 as entries of a manifest. No other module reads them."""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TypeVar
from xml.sax.saxutils import escape

from pydantic import BaseModel, ValidationError

from farm.action import File, InnerPath
from farm.publish.contents import Digests, files_in
from farm.publish.manifest import RECORDS, Entry, OperatorOrigin, RunName, entry_path
from farm.publish.run_manifest import MANIFEST_FILE, read_manifest
from farm.store.journals import RUN_NAME
from farm.system.files import is_newer, is_utf8, modified_at, stamp, write_atomically
from farm.system.removal import remove_tree

Record = TypeVar("Record", bound=BaseModel)
RUN_MARK = ".farm-run.json"
_OPERATORS, _JOBS, _PACKAGES = f"{RECORDS}/published", f"{RECORDS}/jobs", f"{RECORDS}/added-by-package"
KEPT = f"{RECORDS}/before-0.3"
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


def migrate(folder: Path, say: Callable[[str], None]) -> None:
    """Puts entries in the place of the old records. The folder must be locked."""
    if not _has_records(folder):
        return
    found = entries(folder)
    # Nothing tells a job's outputs from the files that a user has put among them.
    if unproven := [
        path for owner, entry in found.items() if owner.startswith("job") for path in entry.files
    ]:
        _keep_copies(folder, unproven)
        say(f"{folder / KEPT} keeps what an earlier release had in {folder}. Delete it when you like.")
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
    if not (end := stamp(run / MANIFEST_FILE)):
        return {}
    files = _files_in(run, "").items()
    return {path: digest for path, digest in files if not is_newer(stamp(run / path, follow=False), end)}


def migrate_run(run: Path, save_entry: Callable[[], None]) -> None:
    """On a full disk this waits for another night, since pruning must come first."""
    if (run / RUN_MARK).exists():
        with contextlib.suppress(OSError):
            save_entry()
            (run / RUN_MARK).unlink()


def job_entry(output: Path, name: str) -> Entry | None:
    """It lists all that is in the job's folder, unless the note shows that a user has made that anew."""
    if not (note := _read(_JobNote, output / _JOBS / f"{name}.json")):
        return None
    files = _files_in(output, name)
    has_sample = any(files.get(f"{name}/{inner}") == file.digest for inner, file in note.samples)
    is_farms = has_sample or note.modified in (None, modified_at(output / name))
    return Entry(source=note.file, files=files, folders=[name]) if is_farms else None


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
        files = _files_in(output, f"job_logs/{log.name}", failed)
        yield f"job-logs/{log.stem}", Entry(files=files, folders=[failed])


def _files_in(folder: Path, *tops: str) -> dict[str, str]:
    return Digests(folder).of_each(filter(is_utf8, files_in(folder, *tops)))


def _keep_copies(output: Path, paths: Iterable[str]) -> None:
    for path in paths:
        (copy := output / KEPT / path).parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        try:
            os.link(output / path, copy, follow_symlinks=False)
        except OSError:
            shutil.copy2(output / path, copy, follow_symlinks=False)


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
