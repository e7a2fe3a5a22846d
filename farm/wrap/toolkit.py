"""Chooses the toolkit of a wrapped command, and tells whether a caller would compile with another."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from farm.cann.compiler.environment import ALLOWED, FINGERPRINTED
from farm.cann.compiler.toolkit import Toolkit
from farm.cann.inputs.caller import Caller, is_on_every_host
from farm.cann.inputs.tiling_library import is_projects_opp
from farm.cann.plan.invocation import NotUnderstood
from farm.cann.tree import Tree
from farm.kernels.toolkit_choice import choose_toolkit
from farm.services import Services, local_toolkit
from farm.wrap.server import Call

# These make the compiler read or do what no sandbox provides for.
_UNSUPPORTED_VARIABLES = ("SKT_ENABLE", "TILE_FWK_OP_IMPL_PATH")
_COMPILE_OPTION = re.compile(rb"(?<![\w$#{:-])-(?:[DUIOWfmg]\w|-\w|std|include|g\b)")
MAX_WRAPPER_BYTES = 1 << 16


class WrapToolkit:
    """farm's own, if it has one. Otherwise that of the first caller, which the command has sourced."""

    def __init__(
        self, services: Services, first: Call, soc: str, folder: Path, say: Callable[[str], None]
    ) -> None:
        settings = services.settings
        # A toolkit that the user has named is used whatever the caller has.
        self._is_named = bool(settings.toolkit or settings.toolkit_env)
        self._compared = () if settings.toolkit_env else (*FINGERPRINTED, *settings.pass_env)
        self._env, self._own = local_toolkit(settings, simulate=False)
        if not (self._own or self._is_named) and first.compiler:
            script = folder / "set_env.sh"
            script.write_bytes(os.fsencode("".join(_exports(first, settings.pass_env))))
            services.settings = settings.model_copy(update={"toolkit_env": script})
            self._env, self._own = local_toolkit(services.settings, simulate=False)
        self.choice = choose_toolkit(services, [soc], say)

    def admit(self, call: Call, tree: Tree | None) -> Caller:
        """Raises NotUnderstood if the farm would not build what the caller's own compiler does."""
        caller = Caller(call.cwd, call.variables, self._env)
        for name in filter(call.variables.get, _UNSUPPORTED_VARIABLES):
            raise NotUnderstood(f"The caller sets {name}, which workers do not support. Unset it.")
        for name in self._compared:
            if call.variables.get(name) != self._env.get(name):
                raise NotUnderstood(f"The caller's {name} is not that of farm wrap. Set it before farm wrap.")
        if self._own and call.compiler and not self._is_named:
            for theirs, ours in _toolkit_paths(call, caller, self._own, tree):
                if os.path.realpath(theirs) != os.path.realpath(ours):
                    raise NotUnderstood(
                        f"The caller uses {theirs}, which is not of the toolkit in {self._own.home}. "
                        "Source the caller's toolkit before farm wrap."
                    )
        return caller


def _toolkit_paths(
    call: Call, caller: Caller, own: Toolkit, tree: Tree | None
) -> Iterator[tuple[Path | str, Path | str]]:
    """Pairs of the caller's and of farm's."""
    yield call.compiler, own.compilers.get(call.program, "")
    for name in own.programs.keys() & {"bisheng", "ccec"}:
        on_path = _on_path(name, call)
        if on_path and own.programs[name] not in on_path[:1]:
            real = next((path for path in on_path if not _only_hands_on(path)), on_path[-1])
            yield real, own.programs[name]
    for folder in caller.folders("ASCEND_HOME_PATH"):
        yield folder, own.home
    for folder in filter(os.path.isdir, caller.folders("ASCEND_OPP_PATH")):
        if not is_projects_opp(folder, tree, own.home):
            yield folder, caller.worker_variables.get("ASCEND_OPP_PATH") or own.home / "opp"


def _on_path(name: str, call: Call) -> list[str]:
    paths = (str(call.cwd / folder / name) for folder in call.variables["PATH"].split(":"))
    return [path for path in paths if os.access(path, os.X_OK)]


def _only_hands_on(program: str) -> bool:
    """Whether it is ccache, or a script that runs the next compiler with no option of its own."""
    real = Path(os.path.realpath(program))
    if real.name == "ccache":
        return True
    if real.stat().st_size > MAX_WRAPPER_BYTES or not (text := real.read_bytes()).startswith(b"#!"):
        return False
    body = text.partition(b"\n")[2]
    return bool(re.search(rb"(?i)ccache|bisheng|ccec", body)) and not _COMPILE_OPTION.search(body)


def _exports(call: Call, pass_env: list[str]) -> Iterator[str]:
    """The toolkit's part of a caller's environment, without what its project has added."""
    env = {
        name: call.variables[name] for name in (*ALLOWED, *FINGERPRINTED, *pass_env) if name in call.variables
    }
    wrappers = {os.path.dirname(path) for path in _on_path("bisheng", call)[:-1] if _only_hands_on(path)}
    env["PATH"] = ":".join(folder for folder in env["PATH"].split(":") if folder.rstrip("/") not in wrappers)
    home, own = Path(env.get("ASCEND_HOME_PATH") or call.compiler), os.environ.get("LD_LIBRARY_PATH", "")
    env["LD_LIBRARY_PATH"] = ":".join(
        folder
        for folder in filter(None, env.get("LD_LIBRARY_PATH", "").split(":"))
        if folder in own.split(":") or is_on_every_host(folder, home)
    )
    if is_projects_opp(Path(env.get("ASCEND_OPP_PATH", os.devnull)), None, home):
        env["ASCEND_OPP_PATH"] = str(home / "opp")
    return (f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
