"""The wrapped command: it shares the terminal, hears the signals, and leaves nothing when interrupted."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

from farm.cann.compiler.environment import WRAP_MARK
from farm.errors import InputError

GRACE_SECONDS = 10
POLL_SECONDS = 0.05


class Child:
    """The wrapped command's process. It is no `ProcessGroup`, since that would lose the terminal."""

    def __init__(self, words: Sequence[str], env: Mapping[str, str]) -> None:
        self.signals: list[int] = []
        self._mark = env[WRAP_MARK]
        self._is_interrupted = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self.signals.append(number))
        try:
            # Inherited descriptors stay open, for those of an outer make's job server.
            self._process = subprocess.Popen(words, env=env, close_fds=False)
        except OSError as error:
            raise InputError(f"Cannot run {words[0]}: {error.strerror}. Check the words after --.") from error

    def wait(self, or_until: Callable[[], bool] = lambda: False) -> None:
        """Returns when the command has ended or a signal has come."""
        while self._process.poll() is None and not self.signals and not or_until():
            time.sleep(POLL_SECONDS)

    @property
    def status(self) -> int:
        code = self._process.wait()
        return 128 - code if code < 0 else code

    def interrupt(self) -> None:
        """Passes the signal on, once, unless the terminal has sent it to the command too."""
        number = self.signals[0] if self.signals else signal.SIGTERM
        if not self._is_interrupted and (number != signal.SIGINT or not _is_in_the_foreground()):
            self._send(number)
        self._is_interrupted = True

    def finish_off(self) -> None:
        """The command may tidy up for a while, or until a second signal. Then all of it is ended."""
        deadline = time.monotonic() + GRACE_SECONDS
        self._linger(lambda: self._process.poll() is None, deadline)
        # A shell's background jobs ignore Ctrl-C.
        self._send(signal.SIGTERM)
        self._linger(lambda: bool(self._family()), deadline)
        while self._family():
            self._send(signal.SIGKILL)

    def _linger(self, while_true: Callable[[], bool], deadline: float) -> None:
        while while_true() and len(self.signals) < 2 and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _send(self, number: int) -> None:
        for process in self._family():
            with suppress(psutil.Error):
                process.send_signal(number)

    def _family(self) -> set[psutil.Process]:
        """The command's descendants, even orphans, but not daemons, which take a session of their own."""
        found = set()
        if self._process.poll() is None:
            command = psutil.Process(self._process.pid)
            found = {command, *command.children(recursive=True)}
        return {
            process for process in psutil.process_iter() if self._is_ours(process, known=process in found)
        }

    def _is_ours(self, process: psutil.Process, *, known: bool) -> bool:
        try:
            if process.status() == psutil.STATUS_ZOMBIE or process.uids().real != os.getuid():
                return False
            return known or (
                os.getsid(process.pid) == os.getsid(0) and process.environ().get(WRAP_MARK) == self._mark
            )
        except (psutil.Error, OSError):
            return False


def _is_in_the_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
