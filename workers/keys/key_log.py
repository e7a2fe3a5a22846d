"""Adds what a kernel's tiling keys print to its log, as they print it."""

from collections.abc import Callable, Hashable

MAX_LENGTH = 1 << 20
MAX_TEXTS = 1000


class KeyLog:
    """Each key repeats the warnings of the code that they share. The log has those once."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        # What has been written of each attempt's output.
        self._texts: dict[Hashable, str] = {}
        self._length = 0

    def add(self, attempt: Hashable, text: str, *, is_failure: bool = False) -> None:
        """`text` is all that the attempt has printed so far. That of a failure is written in any case."""
        is_full = self._length > MAX_LENGTH or len(self._texts) > MAX_TEXTS
        if not text or (is_full and not is_failure):
            return
        if not any(known.startswith(text) for known in self._texts.values()):
            news = text.removeprefix(self._texts.get(attempt, ""))
            self._texts[attempt], self._length = text, self._length + len(news)
            self._write(news if news.endswith("\n") else f"{news}\n")
