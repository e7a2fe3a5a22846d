"""Reads a program's log while it grows."""

from collections.abc import Callable

from farm.board.messages import LOG_BYTES_KEPT
from farm.cann.compiler.log import ClippedLog


class GrowingLog(ClippedLog):
    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__()
        self._reword = reword
        self._position = self._last_size = 0

    def read_new(self) -> tuple[int, str]:
        """The number of new bytes that are skipped for being too many, and the text after them."""
        if self.size == self._position:
            return 0, ""
        size, latest = self.latest(LOG_BYTES_KEPT)
        start = max(self._position, size - len(latest))
        data = latest[len(latest) - (size - start) :]
        # Half a line may end in half a path or character. It waits for the rest, but only once.
        whole = data[: data.rfind(b"\n") + 1]
        if size != self._last_size and self._last_size <= start + len(whole):
            data = whole
        skipped, self._position, self._last_size = start - self._position, start + len(data), size
        return skipped, self._reword(data.decode(errors="replace"))
