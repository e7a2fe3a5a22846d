"""Reads a nightly file: the trees, their SOCs and commands, the job files and the archive."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictStr

from farm.cann.socs import short_name
from farm.cann.tree import choose_profile
from farm.errors import InputError
from farm.settings import LIKE_SOC, Argument, Command, Commas, Name, PerSocCommand, Seconds
from farm.system.files import is_same_file
from farm.system.text_files import Location, read_toml, validate

# `${toolkit}` is a shell's variable.
TOOLKIT = re.compile(r"(?<!\$)\{toolkit\}")


def _once(command: list[str]) -> list[str]:
    if _has_soc(command):
        raise ValueError("it runs once, and not for each SOC, so it cannot have {soc}. Name the SOCs")
    return command


def _fit_for_a_file(name: str) -> str:
    if not re.fullmatch(r"[^/\x00-\x1f]{1,50}", name):
        raise ValueError("it names the tree's logs, so give it 1 to 50 characters and no slash")
    return name


def _fit_for_a_cell(toolkit: str) -> str:
    if not re.fullmatch(r"[\w.+-]{1,60}", toolkit):
        raise ValueError('it must be a version or an id, as in "9.1". `farm workers` lists them')
    return toolkit


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


PathText = Annotated[Argument, Field(min_length=1)]
Soc = Annotated[Name, AfterValidator(short_name)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class TreeConfig(_Table):
    path: PathText
    name: Annotated[str, AfterValidator(_fit_for_a_file)] | None = None
    socs: Annotated[list[Soc], Commas, Field(min_length=1)]
    profile: str | None = None
    toolkit: Annotated[StrictStr, Field(min_length=1)] | None = None
    toolkits: Annotated[list[Annotated[StrictStr, AfterValidator(_fit_for_a_cell)]], Commas] = []
    ops: Annotated[list[PathText], Commas] = []
    exclude: Annotated[list[PathText], Commas] = []
    prepare: PerSocCommand | None = None
    package: PerSocCommand | None = None
    command: PerSocCommand | None = None

    @property
    def folder(self) -> Path:
        return Path(self.path)

    @property
    def label(self) -> str:
        return self.name or self.folder.name

    @property
    def is_packaged_by_soc(self) -> bool:
        return bool(self.command) or _has_soc(self.package)


def _has_soc(command: list[str] | None) -> bool:
    return bool(LIKE_SOC.search(" ".join(command or [])))


class Nightly(_Table):
    """`docs/reference/nightly.md` says what each key does. Once loaded, every path is absolute."""

    version: Literal[1] = 1
    archive: PathText
    keep: Annotated[int, Field(ge=1)] = 14
    command_timeout: Seconds = 4 * 3600
    slower_ratio: Annotated[float, Field(gt=1, allow_inf_nan=False)] = 1.5
    slower_seconds: Seconds = 30
    on_failure: Annotated[Command, AfterValidator(_once)] | None = None
    jobs: Annotated[list[PathText], BeforeValidator(_listed)] = []
    tree: list[TreeConfig] = []


def load_nightly(file: Path) -> Nightly:
    def place(location: Location) -> str:
        return f"{file}: " + " ".join(str(key + 1) if isinstance(key, int) else key for key in location)

    def anchored(path: str) -> str:
        return os.path.abspath(file.parent / os.path.expanduser(path))

    nightly = validate(Nightly, read_toml(file), place)
    nightly.archive, nightly.jobs = anchored(nightly.archive), [anchored(path) for path in nightly.jobs]
    for tree in nightly.tree:
        tree.path = anchored(tree.path)
    try:
        _check(nightly)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    return nightly


def _check(nightly: Nightly) -> None:
    if not nightly.tree and not nightly.jobs:
        raise InputError("there is nothing to build. Add a [[tree]] table, or list job files in jobs.")
    for one, other in itertools.combinations((tree.path for tree in nightly.tree), 2):
        if one == other or is_same_file(one, other):
            raise InputError(f"{os.path.realpath(one)} has two [[tree]] tables. List all of its SOCs in one.")
    labels = (t.label + end for t in nightly.tree for end in {"", *(f"@{one}" for one in t.toolkits)})
    if label := _repeated(labels):
        raise InputError(f"two trees are called {label}. Give one of them another name.")
    if stem := _repeated(Path(path).stem for path in nightly.jobs):
        raise InputError(f"two job files are called {stem}. Rename one, since results go by that name.")
    for tree in nightly.tree:
        _check_tree(tree)
        if Path(nightly.archive).resolve().is_relative_to(tree.folder.resolve() / "build"):
            raise InputError(
                f"the archive is in the build folder of {tree.label}, which gets deleted. Move it."
            )


def _check_tree(tree: TreeConfig) -> None:
    choose_profile("", tree.profile)
    if twice := _repeated(tree.socs) or _repeated(tree.toolkits):
        raise InputError(f"{tree.label} lists {twice} twice. Remove one.")
    if tree.toolkit and tree.toolkits:
        raise InputError(f"{tree.label} has both toolkit and toolkits. Remove one.")
    words = " ".join([*(tree.prepare or []), *(tree.package or []), *(tree.command or [])])
    if TOOLKIT.search(words) and not (tree.toolkit or tree.toolkits):
        raise InputError(f"a command of {tree.label} has {{toolkit}}, but the tree names none. Add toolkits.")
    if not tree.command:
        return
    if others := [key for key in ("prepare", "package", "ops", "exclude") if getattr(tree, key)]:
        raise InputError(
            f"{tree.label} has both command and {others[0]}. The command is the tree's whole build, "
            "so let it do that too. It may be a script of several lines."
        )
    if tree.socs[1:] and not _has_soc(tree.command):
        raise InputError(f"the command of {tree.label} would be the same for each SOC. Write {{soc}} in it.")


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)
