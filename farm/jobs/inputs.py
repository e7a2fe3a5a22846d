"""Finds the files that a job file's patterns name, within limits."""

import os
from collections.abc import Sequence
from pathlib import Path

from farm.errors import suggestion
from farm.publish.job_output import is_written_for_jobs
from farm.system.globs import Finder

MAX_FILES_PER_JOB = 100_000
MAX_FILES_IN_ALL = 1_000_000
Patterns = tuple[str, ...]


class BadPattern(Exception):
    pass


class UnmatchedPattern(BadPattern):
    pass


class InputFinder:
    def __init__(self, folder: Path, leave_out: Sequence[Path]) -> None:
        self._folder = folder
        self._left_out = {os.path.realpath(path) for path in leave_out}
        self._finder = Finder(folder, self._is_left_out)
        self._matches: dict[tuple[str, Patterns], list[str]] = {}
        self._sets: dict[tuple[Patterns, Patterns], tuple[str, ...]] = {}
        self._total = 0

    def each(self, pattern: str, exclude: Sequence[str]) -> list[str]:
        return self._find(pattern, exclude, whole_folders=False)

    def inputs(self, patterns: Patterns, exclude: Patterns) -> tuple[str, ...]:
        """Jobs with the same patterns share one tuple, which counts once towards the limit."""
        if (patterns, exclude) not in self._sets:
            for pattern in patterns:
                if (pattern, exclude) not in self._matches:
                    self._matches[pattern, exclude] = self._find(pattern, exclude, whole_folders=True)
            found = {file for pattern in patterns for file in self._matches[pattern, exclude]}
            self._sets[patterns, exclude] = tuple(sorted(found))
            self._total += len(found)
            if len(found) > MAX_FILES_PER_JOB or self._total > MAX_FILES_IN_ALL:
                raise BadPattern(
                    f"too many files. The limits are {MAX_FILES_PER_JOB:,} for a job and "
                    f"{MAX_FILES_IN_ALL:,} for a job file. Narrow the patterns."
                )
        return self._sets[patterns, exclude]

    def _find(self, pattern: str, exclude: Sequence[str], *, whole_folders: bool) -> list[str]:
        try:
            files = self._finder.files(
                pattern, whole_folders=whole_folders, exclude=exclude, limit=MAX_FILES_PER_JOB
            )
        except OSError as error:
            raise BadPattern(f"cannot list {error.filename}: {error.strerror}. Fix its mode.") from error
        if not files:
            advice = " Check `exclude` too." * bool(exclude)
            raise UnmatchedPattern(
                f"{pattern!r} matches no file in {self._folder}.{self._advice(pattern)}{advice}"
            )
        if len(files) > MAX_FILES_PER_JOB:
            raise BadPattern(f"{pattern!r} matches more than {MAX_FILES_PER_JOB:,} files. Narrow it.")
        if odd := next((file for file in files if not file.isprintable()), None):
            raise BadPattern(f"the name {odd!a} is not printable UTF-8. Rename the file, or leave it out.")
        return files

    def _advice(self, pattern: str) -> str:
        parent, name = os.path.split(pattern)
        near = os.listdir(self._folder / parent) if os.path.isdir(self._folder / parent) else []
        return suggestion(name, set(near) - {name}) or (
            " Paths start at the job file's folder, and never reach into .git or the outputs of jobs."
        )

    def _is_left_out(self, entry: os.DirEntry[str]) -> bool:
        if entry.name == ".git":
            return True
        return entry.is_dir() and (
            is_written_for_jobs(entry.path) or os.path.realpath(entry) in self._left_out
        )
