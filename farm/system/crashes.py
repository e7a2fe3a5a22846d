"""Turns any exception into an error of one line. One that nobody expected has its traceback saved."""

import contextlib
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from farm import __version__
from farm.errors import Crash, FarmError, InputError
from farm.system.logging import redact

MAX_CAUSE_LENGTH = 200

_folders: list[Path] = []


def save_tracebacks_in(home: Path) -> None:
    """Until the settings are known, and whenever `home` cannot be written, they go to TMPDIR."""
    _folders[:] = [home / "crashes"]


def on_thread_crash(tell: Callable[[BaseException], object]) -> None:
    """Otherwise Python would print the traceback, and the process would go on without the thread."""
    threading.excepthook = lambda crash: crash.exc_value and tell(crash.exc_value)


def as_farm_error(error: BaseException) -> FarmError:
    if isinstance(error, FarmError):
        return error
    if isinstance(error, OSError) and error.strerror:
        return FarmError(f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}.")
    if isinstance(error, UnicodeEncodeError) and error.encoding != "utf-8":
        return InputError(
            f"This locale cannot write {error.object[:MAX_CAUSE_LENGTH]!a}. Use a UTF-8 locale."
        )
    cause = " ".join(redact(f"{type(error).__name__}: {error}").split())[:MAX_CAUSE_LENGTH]
    text = redact(f"farm {__version__}, Python {sys.version}\n{''.join(traceback.format_exception(error))}")
    return Crash(f"This is a bug in farm ({cause}). Please report it. {_save(text)}")


def _save(text: str) -> str:
    """Returns a sentence that says where the text went."""
    prefix = time.strftime("farm-crash-%Y%m%d-%H%M%S-")
    for folder in [*_folders, None]:
        with contextlib.suppress(OSError):
            folder = folder or Path(tempfile.gettempdir())
            os.makedirs(folder, exist_ok=True)
            descriptor, path = tempfile.mkstemp(".txt", prefix, folder)
            with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
            return f"The traceback is in {path}"
    return f"The traceback could not be saved:\n{text}"
