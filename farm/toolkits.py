"""The toolkits of this host: the one of its environment, and those that the setting `toolkits` lists."""

import contextlib
import glob
import os
from collections.abc import Mapping
from pathlib import Path

from farm.cann.compiler.environment import compiler_environment
from farm.cann.compiler.toolkit import (
    UNKNOWN_VERSION,
    Toolkit,
    find_toolkit,
    fingerprint_in,
    named_by,
    toolkit_version,
    versions_named_by,
)
from farm.errors import FarmError, InputError
from farm.settings import Settings
from farm.simulator.install import simulated_environment

NO_COMPILER = (
    "asc_opc is not on PATH. Source the CANN toolkit's set_env.sh, or name it with FARM_TOOLKIT_ENV. "
    "Without a toolkit, --simulate tries the farm with a simulated compiler."
)
# None stands for this process's own environment.
Script = Path | None
# A command asks several times, and must get one answer even if a toolkit is installed meanwhile.
_chosen: dict[tuple[object, ...], Script] = {}


def toolkit_of(
    settings: Settings, script: Script, *, simulate: bool = False
) -> tuple[dict[str, str], Toolkit | None]:
    """The compiler's environment, and the toolkit that it leads to."""
    env = compiler_environment(script, settings.pass_env)
    if simulate:
        simulated = simulated_environment(settings.home)
        env = {**env, **simulated, "PATH": ":".join(filter(None, [simulated["PATH"], env.get("PATH")]))}
    ignore = settings.ignore_host_headers
    return env, find_toolkit(env, settings.pass_env, _memo(settings), ignore_host_headers=ignore)


def local_toolkit(settings: Settings, *, simulate: bool) -> tuple[dict[str, str], Toolkit | None]:
    return toolkit_of(
        settings, settings.toolkit_env if simulate else toolkit_script(settings), simulate=simulate
    )


def version_in(settings: Settings, env: Mapping[str, str]) -> str | None:
    return toolkit_version(env, _memo(settings))


def with_toolkit(settings: Settings, wanted: str | None) -> Settings:
    return settings.model_copy(update={"toolkit": wanted}) if wanted else settings


def listed_scripts(settings: Settings) -> list[Path]:
    patterns = map(str, settings.toolkits)
    found = (path for one in patterns for path in ([one] if os.path.exists(one) else sorted(glob.glob(one))))
    return [Path(path) for path in dict.fromkeys(found)]


def listed_versions(settings: Settings) -> dict[Script, str]:
    """One that is broken or half installed must not stop a build with another."""
    versions = {}
    for script in listed_scripts(settings):
        with contextlib.suppress(FarmError):
            versions[script] = version_in(settings, compiler_environment(script))
    return {script: one for script, one in versions.items() if one and one != UNKNOWN_VERSION}


def toolkit_script(settings: Settings) -> Script:
    """The script of the toolkit that the setting `toolkit` names, or of the only one. Else `toolkit_env`."""
    if not settings.toolkits:
        return settings.toolkit_env
    if (question := (settings.toolkit, settings.toolkit_env, *settings.toolkits)) not in _chosen:
        _chosen[question] = _choose_script(settings)
    return _chosen[question]


def _choose_script(settings: Settings) -> Script:
    own, wanted = settings.toolkit_env, settings.toolkit
    # As on a worker, the listed toolkits do without one that has been removed.
    is_gone = own is not None and not own.exists()
    own_version = "" if is_gone else version_in(settings, compiler_environment(own))
    if own_version and not wanted:
        return own
    versions = ({own: own_version} if own_version else {}) | listed_versions(settings)
    if not wanted and len(set(versions.values())) > 1:
        return own
    # A fingerprint takes far longer than a version, so only those that the name may fit get one.
    named = versions_named_by(wanted, versions.values()) if wanted else []
    by_id: dict[str, Script] = {}
    for script, version in versions.items():
        if version in named:
            toolkit = toolkit_of(settings, script)[1]
        elif named or (wanted and not fingerprint_in(wanted, version)):
            continue
        else:
            toolkit = _if_readable(settings, script)
        if toolkit:
            by_id.setdefault(toolkit.id, script)
    found = {one: by_id[one] for one in (named_by(wanted, by_id) if wanted else by_id)}
    if wanted and len(found) > 1 and own not in found.values():
        listing = ", ".join(f"{one} ({script})" for one, script in found.items())
        raise InputError(f"{wanted} names several toolkits of this host: {listing}. Name one of them.")
    return next(iter(found.values())) if len(found) == 1 else own


def _if_readable(settings: Settings, script: Script) -> Toolkit | None:
    with contextlib.suppress(FarmError):
        return toolkit_of(settings, script)[1]
    return None


def _memo(settings: Settings) -> Path:
    return settings.home / "toolkit-digests.json"
