"""How code that knows no build says that it is waiting, so that a build can show that while it lasts."""

import contextlib
from collections.abc import Callable, Iterator

from farm.journal import Wait


class WaitMessage(str):
    """A command with no build prints it like any other message. A build keeps its wait until that is over."""

    wait: Wait
    is_over = False


@contextlib.contextmanager
def waiting(say: Callable[[str], None]) -> Iterator[Callable[[Wait], None]]:
    """Yields a call that says what is waited for. That holds until it says another thing, or the end."""
    last: WaitMessage | None = None

    def announce(wait: Wait) -> None:
        nonlocal last
        if last and last.wait == wait:
            return
        if last:
            last.is_over = True
        last = WaitMessage(wait.text)
        last.wait = wait
        say(last)

    try:
        yield announce
    finally:
        if last:
            last.is_over = True
