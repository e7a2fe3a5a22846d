"""Checks this host: its settings, cores, memory, disks and scratch folder."""

import contextlib
import errno
import os
import platform
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import ByteSize, SecretStr

from farm import __version__
from farm.board.messages import PROTOCOL
from farm.doctor.findings import CheckResult, ok, problem, warning
from farm.settings import NPU_LABEL, Settings
from farm.system import host
from farm.system.logging import redact, short_url
from farm.system.removal import remove_tree
from farm.system.temporary import check_writable, new_folder
from farm.system.text import counted, size
from workers.capacity import Capacity
from workers.devices import Devices
from workers.execute.isolation import SETTINGS_FOLDER, Isolation
from workers.execute.open_watcher import OpenWatcher
from workers.probes import failed_probes
from workers.scratch import scratch_root, take_scratch


def check_settings(settings: Settings) -> Iterator[CheckResult]:
    python = f"Python {platform.python_version()} in {sys.prefix}"
    yield ok("farm", f"{__version__}, protocol {PROTOCOL}; {python}; {platform.platform()}")
    given = [f"{name} = {_shown(value)}" for name, value in settings if name in settings.model_fields_set]
    files = ", ".join(map(str, settings.files)) or "no farm.toml"
    source = f"from flags, FARM_* and {files}; the rest are defaults"
    yield ok("settings", "\n".join([source, *given]))
    if settings.redis_url:
        yield ok("user", f"builds from here use the share of {settings.share_holder}; FARM_USER changes that")


def _shown(value: object) -> str:
    if isinstance(value, SecretStr):
        place = value.get_secret_value()
        return short_url(place) if "://" in place else place
    if isinstance(value, list):
        return ",".join(map(_shown, value))
    return size(value) if isinstance(value, ByteSize) else str(value)


def check_capacity(settings: Settings) -> Iterator[CheckResult]:
    capacity = Capacity(settings)
    cores = f"{counted(capacity.slots, 'slot')} on {counted(capacity.cores, 'usable core')}"
    if capacity.slots > capacity.cores:
        yield warning("host.cores", cores, "Lower FARM_SLOTS: a compile keeps at least one core busy.")
    else:
        yield ok("host.cores", cores)
    memory = f"{size(capacity.memory)} for compiles, {size(capacity.memory / capacity.slots)} a slot"
    if capacity.memory > (usable := host.usable_memory()):
        yield warning("host.memory", f"{memory}, but only {size(usable)} is usable", "Lower FARM_MEMORY.")
    elif capacity.memory < capacity.slots * settings.default_memory:
        yield warning("host.memory", f"{memory}, so some slots will idle", "Add memory, or lower FARM_SLOTS.")
    else:
        yield ok("host.memory", memory)


def check_home(settings: Settings) -> Iterator[CheckResult]:
    try:
        settings.home.mkdir(parents=True, exist_ok=True)
        check_writable(settings.home)
    except OSError as error:
        text = f"{settings.home} is not writable: {error.strerror}"
        yield problem("home", text, "Set FARM_HOME to a folder of your own.")
    else:
        yield check_disk("home.disk", settings.home, settings, "FARM_HOME")


def check_temporary_folder() -> Iterator[CheckResult]:
    """For all that `wrap` needs. Other commands need less, and the checks of those try it."""
    remove_tree(folder := new_folder("farm-", for_socket=True, for_programs=True))
    yield ok("temporary", f"{folder.parent} can hold farm's sockets and scripts")


def check_scratch(settings: Settings) -> Iterator[CheckResult]:
    root = scratch_root(settings)
    scratch = take_scratch(root, "doctor")
    try:
        sees_opens = OpenWatcher(scratch.folder).works
    finally:
        scratch.release()
    yield ok("scratch", f"{root} is writable, and plain enough for the compiler")
    yield check_disk("scratch.disk", root, settings, "FARM_SCRATCH", wanted=settings.input_cache_limit)
    if sees_opens:
        yield ok("scratch.inotify", "sees which compiles open the tiling library")
    else:
        yield warning(
            "scratch.inotify",
            "cannot see which compiles open the tiling library, so a change to it rebuilds every kernel",
            "Put FARM_SCRATCH on a local disk, and raise fs.inotify.max_user_instances and max_user_watches.",
        )


def check_isolation(settings: Settings) -> Iterator[CheckResult]:
    isolation = Isolation(settings)
    if isolation.commands:
        yield ok("isolation", f"steps run under {isolation.commands.create[0]}")
    elif lack := isolation.unavailable:
        yield warning("isolation", f"steps run in plain folders, since {lack.cause}", lack.fix)
    else:
        yield ok("isolation", 'steps run in plain folders, as isolation is "off"')
    for path in (*settings.sandbox_read, *settings.sandbox_write):
        if not path.exists():
            yield warning(
                "isolation.folders", f"{path} does not exist", "Correct sandbox_read or sandbox_write."
            )
    has_plain_jobs = not isolation.commands or host.has_ascend_driver()
    keys = Path(os.path.expanduser("~/.aws/credentials"))
    files = (*settings.files, *Path(SETTINGS_FOLDER).glob("*.env"), keys)
    if has_plain_jobs and (readable := [str(file) for file in files if _shows_a_secret(file)]):
        fix = (
            "Give the worker its secrets in variables, from a file that only root can read, as setup.sh does."
        )
        yield warning("isolation.secrets", f"a step that is not isolated can read {', '.join(readable)}", fix)


def _shows_a_secret(file: Path) -> bool:
    with contextlib.suppress(OSError):
        text = file.read_text(errors="replace")
        return redact(text) != text or "aws_secret_access_key" in text
    return False


def check_devices(settings: Settings, env: Mapping[str, str]) -> Iterator[CheckResult]:
    if not (devices := Devices(settings).ids):
        return
    present = [Path(f"/dev/davinci{one}") for one in devices if one in host.ascend_devices()]
    for node in filter(Path.exists, (host.ASCEND_MANAGER, *present)):
        try:
            os.close(os.open(node, os.O_RDWR))
        except OSError as error:
            fix = "Check the driver with `npu-smi info`, and that no container holds the card."
            if error.errno == errno.EACCES:
                fix = "Add this user to its group, as `setup.sh worker` does, and restart the worker."
            yield problem("devices", f"this user cannot open {node}: {error.strerror}", fix)
            return
    yield ok("devices", f"jobs can hold {', '.join(devices)}")
    if cause := failed_probes(settings, env).get(NPU_LABEL):
        text = (
            f"the probe for the label {NPU_LABEL} fails, so jobs that require it leave this host out: {cause}"
        )
        yield warning(
            "devices.probe", text, f"Make `{shlex.join(settings.probes[NPU_LABEL])}` work for this user."
        )


def check_disk(check: str, folder: Path, settings: Settings, variable: str, wanted: int = 0) -> CheckResult:
    free = host.free_disk(folder)
    text, fix = f"{size(free)} free in {folder}", f"Free some space, or set {variable} to a larger disk."
    if free < settings.min_free_disk:
        return problem(check, f"{text}, below min_free_disk ({size(settings.min_free_disk)})", fix)
    if free < wanted:
        return warning(check, f"{text}, where the farm may keep up to {size(wanted)}", fix)
    return ok(check, text)
