"""Gives a job's command the cores and devices that it asked to have to itself."""

import contextlib
import threading
from collections.abc import Iterator

from farm.action import DEVICE
from farm.board.messages import Needs
from farm.settings import Settings
from workers import host
from workers.capacity import Capacity
from workers.exclusive import Wish, holding
from workers.process import Command


@contextlib.contextmanager
def exclusive_command(
    command: Command, needs: Needs, capacity: Capacity, settings: Settings, abort: threading.Event
) -> Iterator[Command | None]:
    """None if aborted while another worker of this host still had them."""
    wishes = [
        Wish("core", [str(core) for core in host.allowed_cores()], needs.cores),
        Wish("device", capacity.devices, needs.devices),
    ]
    with holding(wishes, abort) as held:
        if held is None:
            yield None
            return
        cores, devices = [int(core) for core in held.ids[0]], ",".join(held.ids[1])
        env = {name: value.replace(DEVICE, devices) for name, value in command.env.items()}
        if devices:
            env[settings.device_variable] = devices
        args = [arg.replace(DEVICE, devices) for arg in command.args]
        yield Command(args, env, command.cwd, cores, held.locks)
