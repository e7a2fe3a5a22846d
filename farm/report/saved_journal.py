"""A run's own copy of its journal and of its failures' logs, which outlasts the store's."""

import contextlib
import os
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import ValidationError

from farm.action import digest_of
from farm.errors import FarmError, InputError
from farm.journal import BuildRecord, Journal, StepRecord, Text
from farm.publish.run_manifest import read_manifest
from farm.report.step_logs import log_text
from farm.store.journals import RUN_NAME, Segment
from farm.store.store import Store
from farm.system.files import write_atomically

JOURNAL_FILE = "journal.json"
# In `home`: a link to each archive that a nightly of this user has written to.
KNOWN_ARCHIVES = "archives"
MAX_NAME_BYTES = 200


class SavedJournal(Segment):
    build: BuildRecord
    # By the step's number: its log, relative to the run.
    logs: dict[int, Text]


def failure_log(run: Path, step: StepRecord) -> Path:
    name = step.name.replace("/", "-").encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return run / f"logs/failures/{step.number}-{name}.log"


def save_journal(run: Path, journal: Journal, store: Store) -> None:
    logs = {step.number: Path(step.log_file) for step in journal.steps.values() if step.log_file}
    # The summary has the diagnostics even if the store is unreachable.
    with contextlib.suppress(FarmError):
        for step in journal.failures:
            if text := log_text(store, step):
                logs[step.number] = failure_log(run, step)
                write_atomically(logs[step.number], text.encode())
    kept = {number: str(path.relative_to(run)) for number, path in logs.items() if path.exists()}
    saved = SavedJournal(**dict(Segment.of(journal)), build=journal.build, logs=kept)
    write_atomically(run / JOURNAL_FILE, saved.encode())


def read_journal(run: Path) -> Journal | None:
    """None for a run that has not ended, or that the first release wrote."""
    try:
        saved = SavedJournal.model_validate_json((run / JOURNAL_FILE).read_bytes())
    except (OSError, ValidationError):
        return None
    journal, run = saved.add_to(Journal(saved.build)), run.resolve()
    # The archive may have moved, or be mounted elsewhere on this host.
    journal.build.run = str(run)
    for number in saved.logs.keys() & journal.steps.keys():
        journal.steps[number].log_file = str(run / saved.logs[number])
    return journal


def remember_archive(home: Path, archive: Path) -> None:
    """So that a run can be found by its name alone. Its path works without this."""
    with contextlib.suppress(OSError):
        (home / KNOWN_ARCHIVES).mkdir(parents=True, exist_ok=True)
        (home / KNOWN_ARCHIVES / digest_of(os.fsencode(archive))[:16]).symlink_to(archive)


def known_archives(home: Path) -> list[Path]:
    return list(home.glob(f"{KNOWN_ARCHIVES}/*"))


def find_run(home: Path, name: str) -> Path | None:
    """The folder of a run that has ended, by its path or by its name."""
    if read_manifest(folder := Path(os.path.expanduser(name))):
        return folder
    return run_named(known_archives(home), name)


def run_named(archives: Iterable[Path], name: str) -> Path | None:
    if not (name == "latest" or RUN_NAME.fullmatch(name)):
        return None
    folders = sorted(filter(read_manifest, {(archive / name).resolve() for archive in archives}))
    if len(folders) > 1:
        raise InputError(
            f"Several archives have a run {name}. Name its folder: {' or '.join(map(str, folders))}."
        )
    return folders[0] if folders else None


def run_of_build(archives: Iterable[Path], build: str) -> Path | None:
    """Manifests are large, so it reads only those of about the day in the id. A run has the local date."""
    try:
        day = datetime.strptime(build.partition("-")[0], "%Y%m%d")
        dates = [f"{day + timedelta(days=days):%Y-%m-%d}" for days in (0, 1, -1)]
    except (ValueError, OverflowError):
        return None
    runs = (run for archive in archives for date in dates for run in archive.glob(f"{date}_*"))
    return next((run for run in runs if (manifest := read_manifest(run)) and manifest.build == build), None)
