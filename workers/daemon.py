"""The worker's life: it beats, wakes its slots, and stops when told to."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from farm import __version__
from farm.board.celery_app import shared_queue
from farm.board.messages import DRAINED, PROTOCOL, STOPPING, HeartbeatReply, WorkerInfo
from farm.errors import Exit, FarmError
from farm.services import Services
from farm.settings import Settings
from farm.system import host, own_process
from farm.system.crashes import as_farm_error, on_thread_crash
from farm.system.guardian import Guardian
from farm.system.logging import BackgroundStderr, log
from farm.system.process import Supervisor
from farm.system.redis_client import RedisUnavailable
from farm.system.threads import in_background
from workers.capacity import Capacity
from workers.execute.runner import Runner
from workers.health import Health
from workers.identity import take_name
from workers.log_sender import start_sending_logs
from workers.maintenance import Maintenance
from workers.presence import CHANNELS_FIX, NO_CHANNELS, Presence
from workers.probation import Probation
from workers.scratch import scratch_root, take_scratch
from workers.slots import Slots
from workers.stopping import LEAST_HAND_BACK_SECONDS, StopRequest
from workers.store_check import StoreCheck
from workers.tasks import CeleryWorker

# A slot's logs, connections, locks and pipes, and what a spawn or a removal opens.
FILES_PER_SLOT = 16
FILES_BESIDES = 64


def serve(settings: Settings, *, simulate: bool = False, embedded: bool = False) -> NoReturn:
    with contextlib.ExitStack() as if_it_cannot_start:
        stderr = if_it_cannot_start.enter_context(contextlib.redirect_stderr(BackgroundStderr()))
        if_it_cannot_start.callback(stderr.finish)
        try:
            daemon, code = _prepared(settings, simulate=simulate, embedded=embedded), Exit.FARM.value
        except KeyboardInterrupt:
            # Being told to stop is no failure, even while it waits for Redis or for its name.
            sys.exit(0)
        try:
            code = daemon.run()
        finally:
            stderr.finish()
            # Celery's threads would hold up an ordinary exit, and they have nothing left to do.
            os._exit(code)


def _prepared(settings: Settings, *, simulate: bool, embedded: bool) -> "Daemon":
    services = Services(settings, is_embedded=embedded)
    capacity = Capacity(settings)
    files = FILES_BESIDES + FILES_PER_SLOT * capacity.slots
    if (allowed := host.allow_open_files(files)) < files:
        log.warning("few_open_files", allowed=allowed, wanted=files, fix="raise ulimit -Hn, or lower --slots")
    own_process.adopt_orphans()
    health = Health()
    if settings.health_port:
        health.serve(settings.health_port)
    maintenance = Maintenance(services, simulate=simulate, embedded=embedded)
    return Daemon(services, capacity, maintenance, health, embedded=embedded)


class Daemon:
    def __init__(
        self,
        services: Services,
        capacity: Capacity,
        maintenance: Maintenance,
        health: Health,
        *,
        embedded: bool,
    ) -> None:
        self._settings, self._board = services.settings, services.board
        self._capacity, self._maintenance, self._health = capacity, maintenance, health
        self._presence, root = Presence(self._board.client), scratch_root(self._settings)
        name = "local" if embedded else take_name(services, self._presence)
        self._scratch = scratch = take_scratch(root, name)
        # The embedded workers of a host are on different boards, so only their folders tell them apart.
        self._name = name = scratch.name if embedded else name
        self._news = threading.Event()
        self._crash: BaseException | None = None
        on_thread_crash(self._note_crash)
        self._guardian = Guardian(scratch.folder)
        self._supervisor = Supervisor(self._guardian)
        own_process.keep_memory_private()
        # An embedded worker's build has no other worker to wait for.
        self._store_check = None if embedded else StoreCheck(self._settings)
        store_fails = self._store_check.fails if self._store_check else lambda: False
        self._runner = Runner(services, name, scratch.folder, self._supervisor, capacity, store_fails)
        self._slots = Slots(
            self._settings, self._board, self._runner, capacity, maintenance.capabilities, self._note_crash
        )
        self._celery = CeleryWorker(
            name, self._board.client, self._slots, events=self._settings.celery_events
        )
        self._slots.start_task = self._celery.start_task
        self._probation = Probation(self._settings, self._board, self._slots, name)
        self._reply = HeartbeatReply()
        self._joined = False
        self._paused = ""
        self._last_turn = self._last_busy = time.monotonic()
        # An embedded worker's build is over, so nothing that it runs is worth finishing.
        within = LEAST_HAND_BACK_SECONDS if embedded else self._settings.stop_within or math.inf
        self._stop_request = StopRequest(self._news.set, within, is_strict=bool(self._settings.stop_within))

    def run(self) -> int:
        try:
            self._adopt_capabilities()
            self._slots.start()
            self._celery.start()
            self._maintenance.start(self._scratch)
            in_background(self._runner.workplace.caches.sources.open)
            if self._store_check:
                self._store_check.start()
            self._runner.workplace.disk.start()
            self._probation.start(lambda: self._reply.suspicions)
            start_sending_logs(self._board, self._slots, self._settings.tick)
            self._health.last_turn = lambda: min(self._last_turn, self._slots.loop.last_turn)
            self._beat_until_stopped()
        except Exception as error:
            log.error("worker_failed", cause=str(as_farm_error(error)))
            return Exit.FARM
        finally:
            self._stop()
        return 0

    def _beat_until_stopped(self) -> None:
        next_beat = 0.0
        while not self._may_stop():
            if self._crash:
                raise as_farm_error(self._crash)
            must_announce = self._stop_request.made and self._paused != STOPPING
            try:
                if must_announce or time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + self._settings.tick
                    self._beat()
                self._wake_slots()
            except RedisUnavailable:
                self._health.state = "waiting for Redis"
            self._last_turn = time.monotonic()
            self._news.wait(min(next_beat, self._stop_request.hand_back_at) - self._last_turn)
            self._news.clear()

    def _note_crash(self, error: BaseException) -> None:
        """A worker with a dead thread would look healthy. It ends instead, and systemd starts it again."""
        self._crash = self._crash or error
        self._news.set()

    def _may_stop(self) -> bool:
        now, request = time.monotonic(), self._stop_request
        self._last_busy = now if self._slots.is_busy else self._last_busy
        idle = now - max(self._last_busy, self._slots.loop.last_claim)
        if not request.made and idle >= (self._settings.exit_when_idle or math.inf):
            log.info("worker_idle", seconds=self._settings.exit_when_idle)
            request.make(math.inf)
        if not request.made:
            return False
        self._slots.wind_down()
        return now >= request.hand_back_at or not self._slots.is_busy

    def _beat(self) -> None:
        self._celery.check()
        own_process.reap_orphans()
        self._adopt_capabilities()
        observe = partial(self._capacity.observe, self._supervisor.memory_in_use, host.available_memory())
        self._slots.loop.send(observe, wake=False)
        paused = self._reason_to_pause()
        self._slots.loop.accepting = not paused
        self._slots.quarantines = self._probation.quarantines(self._reply.suspicions)
        executions, info = self._slots.executions, self._info(paused)
        self._note_trouble(info.trouble)
        reply = self._board.heartbeat(info, list(executions))
        if reply.holder:
            raise FarmError(f"Another worker has taken the name {self._name}. Start this one again.")
        for (ticket, token), execution in executions.items():
            if f"{token} {ticket}" in reply.revoked:
                execution.abort.set()
        self._supervisor.enforce()
        self._slots.drop_unstarted(self._settings.lease)
        self._describe_toolkits(reply.undescribed)
        self._note(reply, info)
        self._slots.worker_counts.append(reply.workers)
        if reply.unsubscribed:
            self._presence.subscribe()

    def _note(self, reply: HeartbeatReply, info: WorkerInfo) -> None:
        if others := set(reply.other_protocols) - set(self._reply.other_protocols):
            log.error(
                "build_refused", speaks=sorted(others), worker_speaks=PROTOCOL, fix="install one release"
            )
        if not self._joined:
            log.info("worker_started", name=info.name, slots=info.slots, tags=info.tags)
            if not info.channel:
                log.warning("no_channels", effect=NO_CHANNELS, fix=CHANNELS_FIX)
            if info.not_isolated:
                log.warning("not_isolated", why=info.not_isolated)
        self._reply, self._joined = reply, True
        self._health.state = "paused" if info.paused else "ready"

    def _adopt_capabilities(self) -> None:
        """Discards the compiles whose toolkit has changed, and listens on the present toolkits' queues."""
        self._slots.capabilities = capabilities = self._maintenance.capabilities
        for execution in self._slots.executions.values():
            toolkit = execution.installation.toolkit
            if execution.needs.kind == "compile" and toolkit and toolkit.changed(until=0):
                execution.abort.set()
        own = {
            shared_queue(soc, toolkit) for soc in self._settings.socs for toolkit in capabilities.by_toolkit
        }
        self._celery.listen_to({shared_queue(), *own})

    def _describe_toolkits(self, ids: Sequence[str]) -> None:
        for toolkit in ids:
            with contextlib.suppress(FarmError):
                self._board.describe_toolkit(
                    toolkit, self._slots.capabilities.installation(toolkit).includes.model_dump_json()
                )

    def _reason_to_pause(self) -> str:
        if self._stop_request.made:
            return STOPPING
        if self._reply.drained:
            return DRAINED
        if host.free_disk(self._scratch.folder) < self._settings.min_free_disk:
            return f"low on disk in {self._scratch.root} (min_free_disk)"
        return self._store_check.problem if self._store_check else ""

    def _note_trouble(self, reason: str) -> None:
        if reason and reason != self._paused:
            log.info("worker_paused", why=reason)
        elif self._paused and not reason:
            log.info("worker_resumed")
        self._paused = reason

    def _wake_slots(self) -> None:
        """This repairs any lost message, and takes up work that did not fit when its message came."""
        if not self._slots.loop.accepting:
            return
        for offer in self._slots.loop.view.offers:
            if self._board.has_work_for(offer):
                self._celery.wake_self("output_json" if offer.beside_slots else "compile")

    def _info(self, paused: str) -> WorkerInfo:
        capacity, name, capabilities = self._capacity, self._name, self._slots.capabilities
        view = self._slots.loop.view
        return WorkerInfo(
            name=name,
            protocol=PROTOCOL,
            origin=self._presence.origin,
            channel=self._presence.channel,
            version=__version__,
            arch=os.uname().machine,
            tags=[*capabilities.tags(self._settings), f"worker:{name}"],
            slots=capacity.slots,
            interactive_slots=capacity.interactive_slots,
            busy=view.busy,
            cores=capacity.cores,
            devices=len(capacity.devices.ids),
            memory=capacity.memory,
            free_disk=host.free_disk(self._scratch.folder),
            sees_opens=self._runner.open_watcher.works,
            holders=list(view.holders),
            free_memory=view.free_memory,
            paused=paused,
            is_temporary=bool(self._settings.exit_when_idle),
            drained_by=self._reply.drained_by if self._reply.drained else "",
            quarantines=self._slots.quarantines,
            retired=list(capabilities.retired),
            unserved=dict(capabilities.unserved),
            failed_probes=dict(capabilities.failed_probes),
            not_isolated=capabilities.default.not_isolated,
        )

    def _stop(self) -> None:
        self._board.client.retry_seconds, has_failed = 0, not self._stop_request.made
        if self._stop_request.made and self._paused != STOPPING and self._slots.is_busy:
            # It may be killed before it has handed everything back.
            with contextlib.suppress(FarmError):
                self._board.heartbeat(self._info(STOPPING), list(self._slots.executions))
        self._slots.wind_down()
        self._slots.abort_all()
        self._supervisor.enforce()
        if time.monotonic() < self._stop_request.hand_back_at:
            self._stop_request.make(LEAST_HAND_BACK_SECONDS)
        while self._slots.is_busy and time.monotonic() < self._stop_request.deadline:
            time.sleep(0.01)
        with contextlib.suppress(FarmError):
            self._board.leave(self._name, self._presence.origin, has_failed=has_failed)
        self._guardian.close()
        log.info("worker_stopped", name=self._name)
