"""The report files that a user names. Each is written in place, since it may be a device or a mount."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from farm.errors import FarmError, InputError
from farm.system.crashes import as_farm_error


def clear_reports(paths: Mapping[str, Path]) -> None:
    """Empties them at the start, so that not even a kill leaves an earlier report. The keys are flags."""
    if len(set(map(os.path.realpath, paths.values()))) < len(paths):
        raise InputError(
            f"Two of {', '.join(f'--{name}' for name in paths)} name one file. Give each its own."
        )
    for name, path in paths.items():
        try:
            is_new = not os.path.lexists(path)
            os.makedirs(path.parent, exist_ok=True)
            path.open("w" if path.is_file() else "a").close()
            if is_new:
                path.unlink()
        except OSError as error:
            raise InputError(
                f"Cannot write --{name} {path}: {error.strerror}. Name a file in a folder that you can write."
            ) from error


def fill_reports(paths: Mapping[str, Path], render: Callable[[str], str]) -> None:
    problems = []
    for name, path in paths.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(render(name), "utf-8")
        except OSError as error:
            problems.append(f"Cannot write --{name} {path}: {error.strerror}.")
        except Exception as error:
            problems.append(f"Cannot write --{name} {path}. {as_farm_error(error)}")
    if problems:
        raise FarmError(" ".join(problems))
