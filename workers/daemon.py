"""The worker's life: it takes a name, beats, wakes its slots, and stops when told to."""

import contextlib
import itertools
import os
import re
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

import structlog

from farm import __version__
from farm.board.messages import PROTOCOL, Offer, Orders, WorkerInfo
from farm.board.queues import shared_queue
from farm.errors import Exit, FarmError, InputError
from farm.link import RedisAway
from farm.services import Services
from farm.settings import Settings
from workers import host
from workers.capacity import Capacity
from workers.consumer import CeleryWorker
from workers.guardian import Guardian
from workers.process import Supervisor
from workers.runner import Runner
from workers.scratch import Scratch, scratch_root, take_scratch
from workers.slots import LIGHT_THREADS, Slots
from workers.upkeep import Upkeep

log = structlog.get_logger()

HAND_BACK_SECONDS = 3


def serve(settings: Settings, *, simulate: bool = False, embedded: bool = False) -> NoReturn:
    services = Services(settings)
    capacity = Capacity(settings)
    upkeep = Upkeep(settings, simulate=simulate)
    scratch = _take_name(services, embedded=embedded)
    code = Daemon(services, scratch, capacity, upkeep).run(embedded=embedded)
    sys.stderr.flush()
    # Celery's threads would hold up an ordinary exit, and they have nothing left to do.
    os._exit(code)


def _take_name(services: Services, *, embedded: bool) -> Scratch:
    """The given name, or else the host's, with a number if a live worker has that."""
    settings, root = services.settings, scratch_root(services.settings)
    if embedded:
        return take_scratch(root, "local", numbered=True)
    name = settings.worker_name or re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0])
    origins = {worker.name: worker.origin for worker in _first_roster(services)}
    for skip in itertools.count():
        scratch = take_scratch(root, name, numbered=not settings.worker_name, skip=skip)
        if origins.get(scratch.name, scratch.origin) == scratch.origin:
            return scratch
        scratch.release()
        if settings.worker_name:
            break
    raise InputError(f"A worker named {name} is already on this farm. Give this one another --name.")


def _first_roster(services: Services) -> list[WorkerInfo]:
    for attempt in itertools.count():
        try:
            return services.board.workers()
        except RedisAway as error:
            if attempt % 60 == 0:
                log.warning("waiting_for_redis", cause=str(error))
            time.sleep(services.settings.tick)
    raise AssertionError


class Daemon:
    def __init__(self, services: Services, scratch: Scratch, capacity: Capacity, upkeep: Upkeep) -> None:
        self._settings, self._board = services.settings, services.board
        self._scratch, self._capacity, self._upkeep = scratch, capacity, upkeep
        self._guardian = Guardian(scratch.folder)
        self._supervisor = Supervisor(self._guardian)
        self._runner = Runner(
            self._settings, scratch.name, services.store, scratch.folder, self._supervisor, capacity
        )
        self._room = threading.Event()
        self._slots = Slots(scratch.name, self._board, self._runner, capacity, self._room.set)
        self._celery = CeleryWorker(
            scratch.name,
            self._board.link,
            # One thread stays free to take the next message.
            capacity.slots + LIGHT_THREADS + 1,
            lambda kind: self._slots.work(light=kind == "output_json"),
        )
        self._orders = Orders()
        self._joined = False
        self._paused = ""
        self._signals = 0

    def run(self, *, embedded: bool) -> int:
        def count_signal(*_: object) -> None:
            # An embedded worker's build is over, so nothing that it runs is worth finishing.
            self._signals += 2 if embedded else 1
            # The event's lock is not reentrant, and this thread may hold it.
            threading.Thread(target=self._room.set).start()

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, count_signal)
        self._adopt_equipment()
        self._celery.start()
        self._upkeep.start(self._scratch.name, self._board, self._runner, lambda: self._orders.quarantine)
        try:
            self._beat_until_stopped()
        except FarmError as error:
            log.error("worker_failed", cause=str(error))
            return error.exit_code
        except Exception:
            log.exception("worker_crashed")
            return Exit.FARM
        finally:
            self._stop()
        return 0

    def _beat_until_stopped(self) -> None:
        next_beat = 0.0
        while self._signals < 2 and (not self._signals or self._still_finishing()):
            self._room.clear()
            with contextlib.suppress(RedisAway):
                if time.monotonic() >= next_beat or (self._signals and self._paused != "stopping"):
                    next_beat = time.monotonic() + self._settings.tick
                    self._beat()
                self._wake_slots()
            self._room.wait(next_beat - time.monotonic())

    def _still_finishing(self) -> bool:
        self._slots.stop_claiming()
        return bool(self._slots.runs)

    def _beat(self) -> None:
        self._celery.check()
        self._adopt_equipment()
        self._capacity.observe(self._supervisor.memory_in_use)
        self._pause(self._reason_to_pause())
        runs, info = self._slots.runs, self._info()
        orders = self._board.heartbeat(info, list(runs))
        if orders.name_taken:
            raise FarmError(f"Another worker has taken the name {self._scratch.name}. Start this one again.")
        for (ticket, token), run in runs.items():
            if f"{token} {ticket}" in orders.revoked:
                run.abort.set()
        self._supervisor.enforce()
        if others := set(orders.other_protocols) - set(self._orders.other_protocols):
            log.error(
                "build_refused", speaks=sorted(others), worker_speaks=PROTOCOL, fix="install one release"
            )
        if not self._joined:
            log.info("worker_started", name=info.name, slots=info.slots, tags=info.tags)
        self._orders, self._joined = orders, True

    def _adopt_equipment(self) -> None:
        """Discards the runs that use an earlier toolkit, and listens on the present one's queues."""
        equipment = self._upkeep.equipment
        if equipment is self._slots.equipment:
            return
        for run in self._slots.runs.values():
            if run.needs.kind == "compile" and run.equipment.toolkit is not equipment.toolkit:
                run.abort.set()
        self._slots.equipment = equipment
        socs = [soc.lower() for soc in self._settings.socs]
        own = {shared_queue(soc, equipment.toolkit.id) for soc in socs} if equipment.toolkit else set()
        self._celery.listen_to({shared_queue(), *own})

    def _reason_to_pause(self) -> str:
        if self._signals:
            return "stopping"
        if self._orders.quarantine:
            return f"quarantined: {self._orders.quarantine.message}"
        if self._orders.drained:
            return "drained"
        if host.free_disk(self._scratch.folder) < self._settings.min_free_disk:
            self._upkeep.ask_for_space()
            return f"low on disk in {self._scratch.folder.parent.parent} (min_free_disk)"
        return ""

    def _pause(self, reason: str) -> None:
        if reason != self._paused:
            log.info("worker_paused", why=reason) if reason else log.info("worker_resumed")
        self._paused, self._slots.accepting = reason, not reason

    def _wake_slots(self) -> None:
        """This repairs any lost message, and takes up work that did not fit when its message came."""
        if self._paused:
            return
        if (offer := self._capacity.offer(self._scratch.name)).slots:
            self._celery.wake_self("compile", min(offer.slots, self._board.waiting_for(offer)))
        light = Offer(worker=self._scratch.name, light=True)
        self._celery.wake_self("output_json", min(1, self._board.waiting_for(light)))

    def _info(self) -> WorkerInfo:
        capacity, name = self._capacity, self._scratch.name
        return WorkerInfo(
            name=name,
            protocol=PROTOCOL,
            origin=self._scratch.origin,
            version=__version__,
            arch=os.uname().machine,
            tags=[*self._slots.equipment.tags, f"worker:{name}"],
            slots=capacity.slots,
            interactive_slots=capacity.interactive_slots,
            busy=capacity.busy,
            cores=capacity.cores,
            devices=len(capacity.devices),
            memory=capacity.memory,
            free_disk=host.free_disk(self._scratch.folder),
            sees_opens=self._runner.opens.works,
            running=[run.ticket.name for run in self._slots.runs.values()][: capacity.slots],
            paused=self._paused,
        )

    def _stop(self) -> None:
        self._board.link.patience = 0
        self._slots.stop_claiming()
        for run in self._slots.runs.values():
            run.abort.set()
        self._supervisor.enforce()
        deadline = time.monotonic() + HAND_BACK_SECONDS
        while self._slots.runs and time.monotonic() < deadline:
            time.sleep(0.01)
        with contextlib.suppress(FarmError):
            self._board.leave(self._scratch.name, self._scratch.origin)
        self._guardian.close()
        log.info("worker_stopped", name=self._scratch.name)
