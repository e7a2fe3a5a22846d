"""Compiles one tiling key in a thread of its own, for the slot loop."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

from farm.board.messages import LOG_BYTES_KEPT, Ticket
from farm.cann.compiler.log import read_clipped
from farm.store.tiling_keys import CompiledKey, KeyFacts
from farm.system.process import Watch
from workers.execute.sandbox import anonymised
from workers.keys.attempt import KeyEnd
from workers.keys.context import KeyServices


class RunningKey:
    def __init__(self, services: KeyServices, ticket: Ticket, abort: threading.Event, sandbox: Path) -> None:
        self._services, self._ticket, self._sandbox = services, ticket, sandbox
        self._watch = Watch(ticket.timeout, abort)
        self._output: IO[bytes] | None = None
        self._closing = threading.Lock()

    def start(
        self,
        compile_key: Callable[[Watch, IO[bytes]], CompiledKey],
        save: Callable[[CompiledKey], None],
        then: Callable[[KeyEnd], None],
    ) -> "RunningKey":
        """The slot loop calls `save` and `then`."""

        def run() -> None:
            key, end = self._compile(compile_key)
            if key:
                # The slot stays taken while too many keys wait in memory.
                self._services.saver.wait_for_room()
            at = self._services.loop.host.now()

            def finish() -> None:
                if key:
                    save(key)
                then(end._replace(at=at))

            self._services.loop.send(finish)

        threading.Thread(target=run, name="key", daemon=True).start()
        return self

    @property
    def peak(self) -> int:
        return self._watch.peak

    def output(self) -> str:
        with self._closing, contextlib.suppress(OSError):
            data = os.pread(self._output.fileno(), LOG_BYTES_KEPT, 0) if self._output else b""
            return anonymised(data[: data.rfind(b"\n") + 1].decode(errors="replace"), self._sandbox)
        return ""

    def stop(self) -> None:
        self._watch.stopped = True
        self._services.workplace.supervisor.enforce()

    def _compile(
        self, compile_key: Callable[[Watch, IO[bytes]], CompiledKey]
    ) -> tuple[CompiledKey | None, KeyEnd]:
        workplace, log = self._services.workplace, ""
        try:
            with tempfile.TemporaryFile(dir=workplace.scratch, buffering=0) as output:
                self._output = output
                try:
                    key = compile_key(self._watch, output)
                except Exception:
                    log = anonymised(read_clipped(output), self._sandbox)
                    raise
                finally:
                    with self._closing:
                        self._output = None
        except Exception as error:
            return None, KeyEnd(KeyFacts(log=log, seconds=0, memory=self._watch.peak), error)
        key.facts.worker, key.facts.build = workplace.worker, self._ticket.build
        return key, KeyEnd(key.facts)
