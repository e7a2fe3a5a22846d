"""Leaves a tree as preparing a fresh checkout would, with as little of cmake's work as that takes.

Most of upstream's rules depend on a stamp file and not on their inputs, so building the targets again only
copies sources and rebuilds the tiling library. The rest is deleted and made anew when its sources change.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from farm.cann.prepare.cmake_options import CmakeOptions
from farm.cann.prepare.effects import Effects
from farm.cann.prepare.originals import Originals
from farm.cann.prepare.record import (
    RECORD_NAME,
    UNKNOWN,
    Digests,
    PrepareRecord,
    digest_sources,
    library_mark,
    ops_info_time,
    read_record,
)
from farm.cann.prepare.repository import Role, is_header, is_in_opbase, list_sources, role_of
from farm.cann.prepare.staleness import StaleKind
from farm.cann.tree import CMAKE_CACHE, CMAKE_LISTS, Tree, open_tree
from farm.errors import InputError
from farm.system.files import Stamp, stamp, write_atomically
from farm.system.git import Change
from farm.system.removal import remove_tree

DEFAULT_TARGETS = ("gen_bin_scripts", "ophost_{project}", "prepare_binary_compile_{soc}")


class CmakePreparer:
    def __init__(
        self,
        tree: Tree,
        options: CmakeOptions,
        targets: Sequence[str],
        run: Callable[[Sequence[str]], None],
        say: Callable[[str], None],
    ) -> None:
        """`run` runs a command in the tree, and raises if it fails."""
        self._tree, self._options, self._targets, self._run, self._say = (
            tree,
            options,
            list(targets),
            run,
            say,
        )
        self._record = read_record(tree) or PrepareRecord()

    def prepare(self, socs: Sequence[str]) -> set[StaleKind]:
        """Returns the kinds of stale file that it may have left, and that are then only worth a warning."""
        tree = self._tree
        if not (tree.root / CMAKE_LISTS).is_file():
            raise InputError(
                f"{tree.root} has no {CMAKE_LISTS}, so cmake cannot prepare it. Name the repository "
                "with --tree, or a command in the setting `prepare`."
            )
        socs = list(socs) or tree.configured_socs()
        if self._builds_only_its_targets(socs):
            self._build(socs or tree.socs())
            builds_library = any("ophost" in target for target in self._targets)
            return {"copy", "rules", "library"} if builds_library else {"copy", "rules"}
        if len(socs) > 1:
            raise InputError(
                f"{tree.root} cannot be prepared for {' and '.join(socs)} at once: its scripts and its "
                "tiling library serve one SOC. Run this once for each, with --soc. The others' kernels stay."
            )
        self._bring_up_to_date(socs)
        return {"copy"}

    def _builds_only_its_targets(self, socs: Sequence[str]) -> bool:
        """What farm could not make again, it must not delete: a user's own targets may make only a part."""
        tree, record, configured = self._tree, self._record, self._tree.configured_socs()
        if not tree.project or tree.former_root or not self._options.are_in(tree.cache):
            return False
        if configured and not set(socs) <= set(configured):
            return False
        is_farms = record.targets == self._targets or (record.targets and record.stage != "finished")
        return len(socs) > 1 or bool(tuple(self._targets) != DEFAULT_TARGETS and not is_farms and tree.socs())

    def _bring_up_to_date(self, socs: Sequence[str]) -> None:
        tree, record = self._tree, self._record
        withdrawn = self._options.withdrawn(tree.cache, record.cmake_args, record.cache)
        # Before cmake reads them, so that an edit made while it runs still counts as one.
        stamps = list_sources(replace(tree, cache=self._options.expected_cache(tree.cache, withdrawn)))
        sources = digest_sources(tree, stamps, record.sources)
        changes = record.changes(sources) if record.sources else {}
        self._touch_backdated(stamps, changes)
        # If cmake fails, it may have built from these. Changing them back is then a change too.
        record.sources |= {path: UNKNOWN for path, how in changes.items() if how != "deleted"}
        if reason := self._why_configure(socs, sources, changes):
            self._say(f"Configuring {tree.root}: {reason}.")
            self._configure(socs, withdrawn)
            # Configuring downloads opbase, or checks out another commit of it.
            opbase = {path: mark for path, mark in list_sources(self._tree).items() if is_in_opbase(path)}
            stamps = {path: mark for path, mark in stamps.items() if not is_in_opbase(path)} | opbase
            sources = {path: sources[path] for path in stamps.keys() - opbase.keys()}
            record.sources = sources = sources | digest_sources(tree, opbase, record.sources)
        else:
            self._remove_leftovers()
        record.save(tree)
        self._build(socs or self._tree.configured_socs())
        self._finish(stamps, sources)

    def _why_configure(self, socs: Sequence[str], sources: Digests, changes: Mapping[str, Change]) -> str:
        tree, record = self._tree, self._record
        if not tree.project:
            return "it is not configured"
        if socs != tree.configured_socs():
            return (
                f"it is not configured for {socs[0]}{' alone' if socs[0] in tree.configured_socs() else ''}"
            )
        if tree.former_root:
            return "it was moved or copied"
        if record.targets != self._targets:
            return "farm has no record of how it was prepared"
        if record.stage == "configuring":
            return "configuring it did not finish"
        if record.cmake_args != self._options.wanted:
            return "the toolkit or the setting cmake_args has changed"
        if options := record.changed_options(tree):
            return f"the cmake option {min(options)} has changed"
        if not record.describes(tree):
            return "its ops-info was deleted or made again by others"
        effects = Effects(tree, sources)
        for path, how in sorted(changes.items()):
            # cmake lists the library's sources only when it configures.
            is_listed = role_of(path) is Role.LIBRARY and (
                how == "deleted" or (how == "added" and not is_header(path))
            )
            if is_listed or effects.outdates_generated(path, how):
                return f"{path} was {how}"
        return ""

    def _configure(self, socs: Sequence[str], withdrawn: Sequence[str]) -> None:
        self._follow_move()
        tree, record, wanted = self._tree, self._record, self._options.wanted
        # First, so that at no moment does a half-made tree pass for a prepared one. If cmake fails, its
        # cache may hold the earlier options or these.
        record.stage, record.targets = "configuring", self._targets
        record.cmake_args = [*record.cmake_args, *wanted]
        record.save(tree)
        for path in [*tree.tbe.iterdir(), tree.build / "autogen", *tree.build.glob("binary/*/gen")]:
            if path.name != RECORD_NAME:
                _remove(path)
        command = ["cmake", "-S", str(tree.root), "-B", str(tree.build), "--no-warn-unused-cli"]
        soc = [f"-DASCEND_COMPUTE_UNIT={soc}" for soc in socs]
        self._run([*command, *self._options.arguments(tree.cache, withdrawn), *soc])
        self._tree = open_tree(tree.root)
        record.stage, record.cmake_args, record.cache = "building", wanted, dict(self._tree.cache)

    def _follow_move(self) -> None:
        """cmake refuses a cache that names another folder, and its makefiles would build in that one."""
        if former := self._tree.former_root:
            root = self._tree.root
            whole_path = re.compile(re.escape(os.fsencode(former)) + rb"(?=[/;\s]|$)")
            for cache in (root / CMAKE_CACHE, *root.glob("build/_deps/*/CMakeCache.txt")):
                write_atomically(cache, whole_path.sub(lambda _: os.fsencode(root), cache.read_bytes()))
            self._tree = open_tree(root)

    def _touch_backdated(self, stamps: dict[str, Stamp], changes: Mapping[str, Change]) -> None:
        """make would not see a file that came with an old time, as from `cp -p`, `mv` or `tar`.

        One that has its recorded contents again counts too, as make may have been run in between.
        """
        since = self._record.latest_change
        for path, mark in stamps.items() if since and not self._tree.former_root else ():
            if mark and (mark.mtime < mark.ctime if mark.ctime > since else path in changes):
                with contextlib.suppress(FileNotFoundError):
                    os.utime(self._tree.root / path)
                stamps[path] = stamp(self._tree.root / path)
        self._record.latest_change = max((mark.ctime for mark in stamps.values() if mark), default=0)

    def _remove_leftovers(self) -> None:
        for path in list(Originals(self._tree).leftovers()):
            if str(path.relative_to(self._tree.root)) not in self._record.unmatched:
                _remove(path)

    def _build(self, socs: Sequence[str]) -> None:
        tree = self._tree
        for target in self._targets:
            for soc in socs if "{soc}" in target else [""]:
                name = target.replace("{project}", tree.project).replace("{soc}", soc)
                command = ["cmake", "--build", str(tree.build), "--target", name]
                if name.startswith("prepare_binary_compile_"):
                    # Upstream adds to its command lists, and never takes a line out.
                    remove_tree(tree.output_root(name.removeprefix("prepare_binary_compile_")) / "opc_cmd")
                    command += ["--parallel", "1"] if tree.profile.writes_commands_serially else []
                self._run(command)

    def _finish(self, stamps: Mapping[str, Stamp], sources: Digests) -> None:
        tree, record = open_tree(self._tree.root), self._record
        # Of a file that was touched meanwhile, nobody knows which contents cmake read.
        touched = [path for path in sources if stamp(tree.root / path) != stamps[path]]
        if record.stage != "finished":
            record.unmatched = list(_unmatched(tree, sources))
        record.stage, record.sources = "finished", sources | dict.fromkeys(touched, UNKNOWN)
        record.cache, record.library, record.ops_info = (
            dict(tree.cache),
            library_mark(tree),
            ops_info_time(tree),
        )
        record.save(tree)


def _unmatched(tree: Tree, sources: Digests) -> Iterator[str]:
    """The copies that lack an original, or are lacking, unless it was added or deleted while cmake ran."""
    originals = Originals(tree)
    for top in tree.tbe.glob("ascendc/*"):
        for mismatch in originals.added_or_deleted(top.name):
            existed_before = os.path.relpath(mismatch.original, tree.root) in sources
            exists_now = mismatch.how == "added"
            if existed_before == exists_now:
                yield str(mismatch.copy.relative_to(tree.root))


def _remove(path: Path) -> None:
    remove_tree(path)
    if path.exists():
        raise InputError(f"Cannot delete {path}, which is out of date. Delete it, or change its owner.")
