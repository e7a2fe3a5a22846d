"""What the signals that a worker has received ask of it."""

import signal
import threading
from collections.abc import Callable


class StopRequest:
    """The first signal lets running steps finish, if `gentle`. Any other hands them back."""

    def __init__(self, on_signal: Callable[[], None], *, gentle: bool) -> None:
        self.made = self.urgent = False
        self._on_signal = on_signal
        self._gentle = gentle
        signal.signal(signal.SIGTERM, self._receive)
        signal.signal(signal.SIGINT, self._receive)
        # nohup asks that a closed terminal go unnoticed.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, self._receive)

    def _receive(self, *_: object) -> None:
        self.made, self.urgent = True, self.made or not self._gentle
        # The interrupted thread may hold a lock that the callback needs.
        threading.Thread(target=self._on_signal).start()
