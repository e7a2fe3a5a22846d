"""Chooses the toolkit of a wrapped command, and tells whether a caller would compile with another."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from farm.action import without_host_headers
from farm.cann.compiler.environment import ALLOWED, FINGERPRINTED
from farm.cann.compiler.toolkit import COMPILERS, Toolkit
from farm.cann.inputs.caller import Caller, is_on_every_host
from farm.cann.inputs.tiling_library import is_projects_opp
from farm.cann.plan.invocation import NotUnderstood
from farm.cann.tree import Tree
from farm.coordinator.build import Build
from farm.errors import FarmError, InputError
from farm.kernels.toolkit_choice import ToolkitChoice, choose_toolkit
from farm.settings import Settings
from farm.toolkits import NO_COMPILER, local_toolkit, version_in
from farm.wrap.server import Call

# These make the compiler read or do what no sandbox provides for.
_UNSUPPORTED_VARIABLES = ("SKT_ENABLE", "TILE_FWK_OP_IMPL_PATH")
_OPTION = re.compile(r"(?m)^(?!\s*set\s).*(?<![\w.{:-])-[\w-]")
_NAMED_COMPILER = re.compile(r"/[^\s\"']*/(?:bisheng|ccec)\b")
MAX_WRAPPER_BYTES = 1 << 16
NO_TOOLKIT = (
    "No CANN toolkit is on the PATH of farm wrap or of this call. Source the toolkit's set_env.sh, or name "
    "it with FARM_TOOLKIT_ENV."
)


def _with_callers_toolkit(settings: Settings, call: Call, script: Path) -> Settings:
    """If farm has no toolkit, it takes the one that the command has sourced, through this new script."""
    has_one = settings.toolkit or settings.toolkit_env or any(map(shutil.which, COMPILERS))
    if has_one or not call.real_compiler:
        return settings
    script.write_bytes(os.fsencode("".join(_exports(call, settings.pass_env))))
    return settings.model_copy(update={"toolkit_env": script})


class WrapToolkit:
    def __init__(self, settings: Settings, choice: ToolkitChoice) -> None:
        self.settings, self.choice = settings, choice
        self._env, self._own = local_toolkit(settings, simulate=False)

    def admit(self, call: Call, tree: Tree | None) -> Caller:
        """Raises NotUnderstood if the farm would not build what the caller's own compiler does."""
        caller = Caller(call.cwd, call.variables, self._env)
        for name in filter(call.variables.get, _UNSUPPORTED_VARIABLES):
            raise NotUnderstood(f"The caller sets {name}, which workers do not support. Unset it.")
        for name in (*FINGERPRINTED, *self.settings.pass_env):
            # A toolkit's script may set it for the compiler alone.
            if call.variables.get(name) not in (self._env.get(name), os.environ.get(name)):
                raise NotUnderstood(f"The caller's {name} is not that of farm wrap. Set it before farm wrap.")
        if self._own and call.real_compiler and self._expects_own_toolkit:
            _check_toolkit(call, caller, self._own, tree)
        return caller

    @property
    def _expects_own_toolkit(self) -> bool:
        # --toolkit asks for a release that this host need not have.
        return not self.settings.toolkit


class ReleaseToolkit(WrapToolkit):
    """For a package that is known by its toolkit. The command's host code must come from that release too."""

    def __init__(self, settings: Settings, choice: ToolkitChoice) -> None:
        super().__init__(settings, choice)
        # By the path of the caller's compiler.
        self._versions: dict[str, str | None] = {}

    def check(self, call: Call) -> None:
        if call.real_compiler not in self._versions:
            self._versions[call.real_compiler] = version_in(self.settings, call.variables)
        theirs, ours = self._versions[call.real_compiler], self.choice.id.rpartition("-")[0]
        if theirs not in (None, ours):
            raise InputError(
                f"The command uses {call.real_compiler} of toolkit {theirs}, but the cell's is {ours}. "
                "Install that on this host, and let the command source $FARM_TOOLKIT_ENV or no toolkit."
            )

    @property
    def _expects_own_toolkit(self) -> bool:
        return bool(self._own and without_host_headers(self._own.id) == without_host_headers(self.choice.id))


class FirstCallersToolkit:
    """The toolkit of `farm wrap`, which the first call chooses. If it finds none, no other searches."""

    def __init__(self, build: Build, folder: Path) -> None:
        """`folder` is private, and lasts as long as the build."""
        self._build, self._script = build, folder / "set_env.sh"
        self._toolkit: WrapToolkit | FarmError | None = None

    def choose(self, call: Call, soc: str) -> WrapToolkit:
        if self._toolkit is None:
            services = self._build.services
            services.settings = _with_callers_toolkit(services.settings, call, self._script)
            try:
                choice = choose_toolkit(services, [soc], self._build.say)
                self._toolkit = WrapToolkit(services.settings, choice)
                self._build.describe(toolkits=[choice.id])
            except FarmError as error:
                self._toolkit = FarmError(NO_TOOLKIT) if str(error) == NO_COMPILER else error
        if isinstance(self._toolkit, FarmError):
            raise FarmError(str(self._toolkit))
        return self._toolkit


def _check_toolkit(call: Call, caller: Caller, own: Toolkit, tree: Tree | None) -> None:
    if call.program not in own.compilers:
        raise NotUnderstood(
            f"The caller uses {call.real_compiler}, but the toolkit in {own.home} has no {call.program} on "
            "PATH beside its other programs. Source one toolkit, which has it, before farm wrap."
        )
    for theirs, ours in _toolkit_paths(call, caller, own, tree):
        if os.path.realpath(theirs) != os.path.realpath(ours):
            raise NotUnderstood(
                f"The caller uses {theirs}, which is not of the toolkit in {own.home}. "
                "Source the caller's toolkit before farm wrap, or take that off the caller's paths."
            )


def _toolkit_paths(
    call: Call, caller: Caller, own: Toolkit, tree: Tree | None
) -> Iterator[tuple[Path | str, Path | str]]:
    """Pairs of the caller's and of farm's."""
    yield call.real_compiler, own.compilers[call.program]
    for name in own.programs.keys() & {"bisheng", "ccec"}:
        declared = list(map(str, caller.folders("BISHENG_REAL_PATH"))) if name == "bisheng" else []
        for program in (*declared, *_compilers_run(_on_path(name, call), own.programs[name])):
            yield program, own.programs[name]
    for folder in caller.folders("ASCEND_HOME_PATH"):
        yield folder, own.home
    for folder in filter(os.path.isdir, caller.folders("ASCEND_OPP_PATH")):
        if not is_projects_opp(folder, tree, own.home):
            yield folder, caller.worker_variables.get("ASCEND_OPP_PATH") or own.home / "opp"


def _compilers_run(on_path: list[str], own: str) -> list[str]:
    """What the first of these programs comes to, behind wrappers that only forward."""
    for program in on_path:
        named = None if program == own else _forwarded_to(program)
        if named != []:
            return named or [program]
    return []


def _on_path(name: str, call: Call) -> list[str]:
    paths = (str(call.cwd / folder / name) for folder in call.variables["PATH"].split(":"))
    return [path for path in paths if os.access(path, os.X_OK)]


def _forwarded_to(program: str) -> list[str] | None:
    """The compilers that ccache or a wrapper script names. None if it may do more than forward its words."""
    real = Path(os.path.realpath(program))
    if real.name == "ccache":
        return []
    if real.stat().st_size > MAX_WRAPPER_BYTES or not (data := real.read_bytes()).startswith(b"#!"):
        return None
    text = re.sub(r"(?m)^\s*#.*", "", os.fsdecode(data))
    inherited = set(re.findall(r"\$\{?([A-Za-z_]\w*)", text)) - set(re.findall(r"(\w+)=", text))
    if _OPTION.search(text) or inherited - {"BISHENG_REAL_PATH"} or not re.search("(?i)bisheng|ccec", text):
        return None
    return _NAMED_COMPILER.findall(text)


def _exports(call: Call, pass_env: list[str]) -> Iterator[str]:
    """The toolkit's part of a caller's environment, without what its project has added."""
    env = {
        name: call.variables[name] for name in (*ALLOWED, *FINGERPRINTED, *pass_env) if name in call.variables
    }
    in_front = _on_path("bisheng", call)[:-1]
    wrappers = {os.path.dirname(path) for path in in_front if _forwarded_to(path) is not None}
    env["PATH"] = ":".join(folder for folder in env["PATH"].split(":") if folder.rstrip("/") not in wrappers)
    home, own = Path(env.get("ASCEND_HOME_PATH") or call.real_compiler), os.environ.get("LD_LIBRARY_PATH", "")
    env["LD_LIBRARY_PATH"] = ":".join(
        folder
        for folder in filter(None, env.get("LD_LIBRARY_PATH", "").split(":"))
        if folder in own.split(":") or is_on_every_host(folder, home)
    )
    if is_projects_opp(Path(env.get("ASCEND_OPP_PATH", os.devnull)), None, home):
        env["ASCEND_OPP_PATH"] = str(home / "opp")
    return (f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
