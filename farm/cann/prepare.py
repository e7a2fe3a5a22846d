"""Leaves a tree as preparing a fresh checkout would, with as little of cmake's work as that takes.

Most of upstream's rules depend on a stamp file and not on their inputs, so building the targets again only
copies sources and rebuilds the tiling library. The rest is deleted and made anew when its sources change.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from farm.cann.checkout import Role, list_sources, role_of
from farm.cann.originals import Originals
from farm.cann.prepare_record import (
    RECORD_NAME,
    Change,
    Digests,
    PrepareRecord,
    digest_sources,
    library_mark,
    read_record,
)
from farm.cann.staleness import Effects, StaleKind
from farm.cann.tree import CMAKE_CACHE, CMAKE_LISTS, Tree, open_tree
from farm.errors import InputError
from farm.files import remove_tree, write_atomically

DEFAULT_TARGETS = ("gen_bin_scripts", "ophost_{project}", "prepare_binary_compile_{soc}")
# Without the first, the targets do not exist. Without the second, ops-nn generates no ops-info.
REQUIRED_OPTIONS = ("-DENABLE_BINARY=TRUE", "-DENABLE_GEN_ACLNN=ON")
# In these, the cache remembers the operators and their types for ever.
REMEMBERED_ENTRIES = ("OP_CACHE_*", "*_ALL_COMPUTE_PAIRS")
_DEFINE = re.compile(r"-D\s*([^:=]+)(?::\w+)?=(.*)", re.DOTALL)


class CmakePreparer:
    def __init__(
        self,
        tree: Tree,
        cmake_args: Sequence[str],
        targets: Sequence[str],
        toolkit_home: str | None,
        run: Callable[[Sequence[str]], None],
        say: Callable[[str], None],
    ) -> None:
        """`run` runs a command in the tree, and raises if it fails."""
        self._tree, self._targets, self._run, self._say = tree, list(targets), run, say
        self._cmake_args = list(cmake_args)
        # ops-math loses an argument without the first, and ops-cv fails a check without the second.
        self._defaults = {
            "CMAKE_BUILD_TYPE": "Release",
            "ASCEND_INSTALL_PATH": toolkit_home,
            "CANN_3RD_LIB_PATH": f"{tree.root}/third_party",
        }
        self._record = read_record(tree)

    def prepare(self, socs: Sequence[str]) -> set[StaleKind]:
        """Returns the kinds of stale file that it may have left, and that are then only worth a warning."""
        tree, record = self._tree, self._record
        if not (tree.root / CMAKE_LISTS).is_file():
            raise InputError(
                f"{tree.root} has no {CMAKE_LISTS}, so cmake cannot prepare it. Name the repository "
                "with --tree, or a command in the setting `prepare`."
            )
        configured = tree.configured_socs()
        units = configured if set(socs) <= set(configured) else list(socs)
        if self._builds_only_its_targets(units):
            self._build(socs or configured or tree.socs())
            builds_library = any("ophost" in target for target in self._targets)
            return {"copy", "rules", "library"} if builds_library else {"copy", "rules"}
        # Before cmake reads them, so that an edit made while it runs still counts as one.
        sources = digest_sources(tree, list_sources(tree), record.sources if record else {})
        changes = record.changes(sources) if record else {}
        self._touch_backdated(changes)
        if reason := self._why_generate(units, sources, changes):
            self._say(f"Configuring {tree.root}: {reason}.")
            record = self._generate(units, sources)
        else:
            assert record
            self._remove_leftovers(record)
        self._build(socs or self._tree.configured_socs())
        self._finish(record, sources)
        return {"copy"}

    def _builds_only_its_targets(self, units: Sequence[str]) -> bool:
        """A user's own targets may not make all that is generated, so none of that may be deleted."""
        tree = self._tree
        if tuple(self._targets) == DEFAULT_TARGETS or (
            self._record and self._record.targets == self._targets
        ):
            return False
        is_for_these = not tree.configured_socs() or units == tree.configured_socs()
        has_options = all(tree.cache.get(name) == value for name, value in _defines(self._cmake_args).items())
        return bool(tree.project and tree.socs()) and is_for_these and has_options and not self._former_root()

    def _why_generate(self, units: Sequence[str], sources: Digests, changes: Mapping[str, Change]) -> str:
        tree, record = self._tree, self._record
        if not tree.project:
            return "it is not configured"
        if units != tree.configured_socs():
            return f"it is not configured for {', '.join(units)}"
        if self._former_root():
            return "it was moved or copied"
        if record is None or not record.sources or record.targets != self._targets:
            return "farm has no record of how it was prepared"
        if record.cmake_args != self._all_args():
            return "the toolkit or the setting cmake_args has changed"
        if options := record.changed_options(tree):
            return f"the cmake option {min(options)} has changed"
        if record.finished and not all(tree.ops_info(soc).is_file() for soc in units):
            return "its ops-info is missing"
        effects = Effects(tree, sources)
        for path, how in sorted(changes.items()):
            # cmake lists the library's sources only when it configures, and a fork may copy other folders.
            is_listed = role_of(path) is Role.LIBRARY and (
                how == "deleted" or (how == "added" and not _is_header(path))
            )
            if is_listed or effects.on_generated(path, how) is not None:
                return f"{path} was {how}"
        return ""

    def _generate(self, units: Sequence[str], sources: Digests) -> PrepareRecord:
        saved = self._tree.build / "farm-scripts"
        remove_tree(saved)
        for soc in units if len(units) > 1 else ():
            self._configure([soc])
            self._build([soc], library=False)
            shutil.copytree(self._tree.tbe / "dynamic", saved / soc)
        self._configure(units)
        tree = self._tree
        for soc in units if len(units) > 1 else ():
            (saved / soc).rename(tree.own_scripts(soc))
        remove_tree(saved)
        # Configuring downloads opbase, or checks out another commit of it.
        outside = {path: mark for path, mark in list_sources(tree).items() if "op_common/" in path}
        sources |= digest_sources(tree, outside, sources)
        for path in [path for path in sources if "op_common/" in path and path not in outside]:
            del sources[path]
        record = PrepareRecord(
            sources=sources, targets=self._targets, cmake_args=self._all_args(), cache=dict(tree.cache)
        )
        record.save(tree)
        return record

    def _configure(self, units: Sequence[str]) -> None:
        self._follow_move()
        tree = self._tree
        # First, so that at no moment does a half-made tree pass for a prepared one.
        PrepareRecord(cmake_args=self._record.cmake_args if self._record else []).save(tree)
        for path in [*tree.tbe.iterdir(), tree.build / "autogen", *tree.build.glob("binary/*/gen")]:
            if path.name != RECORD_NAME:
                _remove(path)
        unset = [f"-U{name}" for name in (*REMEMBERED_ENTRIES, *self._withdrawn_options())]
        defaults = [
            f"-D{name}={value}"
            for name, value in self._defaults.items()
            if value and (not tree.cache.get(name) or f"-U{name}" in unset)
        ]
        soc = [f"-DASCEND_COMPUTE_UNIT={';'.join(units)}"] if units else []
        command = ["cmake", "-S", str(tree.root), "-B", str(tree.build), "--no-warn-unused-cli"]
        self._run([*command, *unset, *defaults, *REQUIRED_OPTIONS, *self._cmake_args, *soc])
        self._tree, self._record = open_tree(tree.root), None

    def _withdrawn_options(self) -> list[str]:
        """The cache entries that farm set earlier and would not set now. The user's own stay."""
        cache, wanted = self._tree.cache, _defines(self._all_args())
        earlier = _defines(self._record.cmake_args) if self._record else {}
        names = [name for name, value in earlier.items() if cache.get(name) == value != wanted.get(name)]
        if "ASCEND_INSTALL_PATH" in names:
            names += [
                name for name, value in cache.items() if value.startswith(f"{cache['ASCEND_INSTALL_PATH']}/")
            ]
        return names

    def _all_args(self) -> list[str]:
        return [*(f"-D{name}={value}" for name, value in self._defaults.items() if value), *self._cmake_args]

    def _former_root(self) -> str | None:
        former = self._tree.cache.get("CMAKE_HOME_DIRECTORY")
        return former if former and os.path.realpath(former) != str(self._tree.root) else None

    def _follow_move(self) -> None:
        """cmake refuses a cache that names another folder, and its makefiles would build in that one."""
        if former := self._former_root():
            root = self._tree.root
            whole_path = re.compile(re.escape(os.fsencode(former)) + rb"(?=[/;\s]|$)")
            for cache in (root / CMAKE_CACHE, *root.glob("build/_deps/*/CMakeCache.txt")):
                write_atomically(cache, whole_path.sub(lambda _: os.fsencode(root), cache.read_bytes()))
            self._tree = open_tree(root)

    def _touch_backdated(self, changes: Mapping[str, Change]) -> None:
        """make would not see a change that came with an old time, as from `cp -p`, `mv` or `tar`."""
        built = (library_mark(self._tree) or [0, 0])[1]
        for path in (self._tree.root / path for path, how in changes.items() if how != "deleted"):
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime_ns <= built:
                    os.utime(path)

    def _remove_leftovers(self, record: PrepareRecord) -> None:
        for path in list(Originals(self._tree).leftovers()):
            if str(path.relative_to(self._tree.root)) not in record.unmatched:
                _remove(path)

    def _build(self, socs: Sequence[str], *, library: bool = True) -> None:
        tree = self._tree
        for target in self._targets:
            if not library and target == DEFAULT_TARGETS[1]:
                continue
            for soc in socs if "{soc}" in target else [""]:
                name = target.replace("{project}", tree.project).replace("{soc}", soc)
                writes_commands = name.startswith("prepare_binary_compile_")
                if writes_commands:
                    # Upstream adds to its command lists, and never takes a line out.
                    remove_tree(tree.output_root(name.removeprefix("prepare_binary_compile_")) / "opc_cmd")
                one_job = (
                    ["--parallel", "1"] if writes_commands and tree.profile.writes_commands_serially else []
                )
                self._run(["cmake", "--build", str(tree.build), "--target", name, *one_job])

    def _finish(self, record: PrepareRecord, sources: Digests) -> None:
        tree = open_tree(self._tree.root)
        if not record.finished:
            originals, tops = Originals(tree), [path.name for path in tree.tbe.glob("ascendc/*")]
            unmatched = [found for top in tops for found in originals.added_or_deleted(top)]
            # Not what was added or deleted while cmake ran.
            names = ((one, os.path.relpath(one.original, tree.root)) for one in unmatched)
            record.unmatched = [
                str(one.copy.relative_to(tree.root))
                for one, name in names
                if (one.how == "added") == (name in sources)
            ]
        record.finished, record.sources = True, sources
        record.cache, record.library = dict(tree.cache), library_mark(tree)
        record.save(tree)


def _defines(args: Sequence[str]) -> dict[str, str]:
    joined = [f"-D{arg}" if before == "-D" else arg for before, arg in zip(["", *args], args, strict=False)]
    return {found[1]: found[2] for found in map(_DEFINE.fullmatch, joined) if found}


def _is_header(path: str) -> bool:
    return path.endswith((".h", ".hpp", ".inc"))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        remove_tree(path)
        if path.exists():
            raise InputError(f"Cannot delete {path}, which is out of date. Delete it, or change its owner.")
    else:
        path.unlink(missing_ok=True)
