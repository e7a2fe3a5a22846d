"""Compiles one tiling key in a thread of its own, for the slot loop."""

import threading
from collections.abc import Callable

from farm.board.messages import LOG_BYTES_KEPT, Ticket
from farm.cann.compiler.log import ClippedLog
from farm.store.tiling_keys import CompiledKey, KeyFacts
from farm.system.process import Watch
from workers.execute.compile import NewLog
from workers.execute.sandbox import Sandbox
from workers.keys.attempt import KeyEnd
from workers.keys.context import KeyServices


class RunningKey:
    def __init__(self, services: KeyServices, ticket: Ticket, abort: threading.Event) -> None:
        self._services, self._ticket = services, ticket
        self._watch = Watch(ticket.timeout, abort)
        # Of the command that is running.
        self._log: tuple[Sandbox, ClippedLog] | None = None

    def start(
        self,
        compile_key: Callable[[Watch, NewLog], CompiledKey],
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
        if not (running := self._log):
            return ""
        sandbox, log = running
        data = log.first(LOG_BYTES_KEPT)
        return sandbox.anonymise(data[: data.rfind(b"\n") + 1].decode(errors="replace"))

    def stop(self) -> None:
        self._watch.stopped = True
        self._services.workplace.supervisor.enforce()

    def _new_log(self, sandbox: Sandbox) -> ClippedLog:
        self._log = sandbox, ClippedLog()
        return self._log[1]

    def _compile(
        self, compile_key: Callable[[Watch, NewLog], CompiledKey]
    ) -> tuple[CompiledKey | None, KeyEnd]:
        try:
            key = compile_key(self._watch, self._new_log)
        except Exception as error:
            log = self._log[0].anonymise(self._log[1].text) if self._log else ""
            return None, KeyEnd(KeyFacts(log=log, seconds=0, memory=self._watch.peak), error)
        finally:
            self._log = None
        key.facts.worker, key.facts.build = self._services.workplace.worker, self._ticket.build
        key.facts.made_at = self._ticket.made_at
        return key, KeyEnd(key.facts)
