"""The errors that end a command, and the exit codes."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum

EVICTION_FIX = "If Redis evicts keys, set its `maxmemory-policy noeviction`, or raise its maxmemory."
LOCAL_ADVICE = "To build on this host instead, pass --local."


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    FARM = 3
    INTERRUPTED = 130


class FarmError(Exception):
    """The farm could not do the work. The message gives the cause and the fix."""

    exit_code = Exit.FARM


class InputError(FarmError):
    """A file, flag or setting is wrong. The message names it, the cause and the fix."""

    exit_code = Exit.BAD_INPUT


class Crash(FarmError):
    """An exception that nobody expected. The message says where its traceback was saved."""


class Cancelled(FarmError):
    exit_code = Exit.INTERRUPTED


@contextlib.contextmanager
def explaining(what_failed: str, fix: str) -> Iterator[None]:
    """Turns an error of the system into one that says what failed, why, and the fix."""
    try:
        yield
    except OSError as error:
        raise FarmError(f"{what_failed}: {error.strerror or error}. {fix}") from error


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append that offers the known words most like `word`, or nothing."""
    spellings = {name.lower(): name for name in sorted(known, reverse=True)}
    containing = sorted((name for name in spellings if word.lower() in name), key=len)
    similar = difflib.get_close_matches(word.lower(), spellings)
    best = list(dict.fromkeys(containing[:3] + similar))[:4]
    return f" Did you mean {', '.join(spellings[name] for name in best)}?" if best else ""


def first_few(lines: Sequence[str], most: int = 10) -> list[str]:
    return [*lines[:most], *([f"There are {len(lines) - most} more."] if len(lines) > most else [])]
