"""Tells a folder of job outputs that farm wrote from one of the same name that a user has made."""

import contextlib
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from farm.action import File, InnerPath, digest_of
from farm.store.checkout import has_contents
from farm.system.files import modified_at

LOG_FOLDER = "job_logs"
NOTES = ".farm/jobs"
SAMPLES = 20


class Note(BaseModel):
    version: Literal[1] = 1
    # The job file, relative to the output folder, so that it still holds when both are moved.
    file: str
    # The folder's time when farm had written it, and some of its files. The first release noted neither.
    modified: int | None = None
    samples: list[tuple[InnerPath, File]] = []


def samples_of(files: Mapping[str, File]) -> list[tuple[str, File]]:
    """Anybody may have an empty file of the same name."""
    return list(
        itertools.islice((pair for pair in files.items() if pair[1].digest != digest_of(b"")), SAMPLES)
    )


def note_path(place: Path) -> Path:
    return place.parent / NOTES / f"{place.name}.json"


def note_of_own_folder(place: Path) -> Note | None:
    """It is farm's if no name in it has changed since, if it has a file of farm's, or if it has none."""
    with contextlib.suppress(OSError, ValidationError):
        note, modified = Note.model_validate_json(note_path(place).read_bytes()), modified_at(place)
        if place.is_symlink() or not place.is_dir():
            return None
        is_untouched = note.modified in (None, modified)
        is_known = is_untouched or any(has_contents(place / path, file) for path, file in note.samples)
        return note if is_known or not has_files(place) else None
    return None


def is_written_by_farm(folder: str) -> bool:
    parent, name = os.path.split(folder)
    is_in_an_output = os.path.isdir(f"{parent}/{NOTES}")
    return is_in_an_output and (name in (".farm", LOG_FOLDER) or note_of_own_folder(Path(folder)) is not None)


def has_files(folder: Path) -> bool:
    return any(files for _, _, files in os.walk(folder))
