"""Writes kernels into an output root, so that no list or index ever names a missing or outdated file."""

import contextlib
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path

from farm.action import File, digest_of
from farm.cann.names import DETERMINISTIC, INDEX_NAME
from farm.cann.output.index import Index, build_index
from farm.cann.plan.plan import Operator, Plan
from farm.errors import InputError
from farm.journal import Delivery
from farm.publish.contents import files_in
from farm.publish.folder import Contents, Folder, IsReplaceable
from farm.publish.locks import Say
from farm.publish.manifest import Entry, OperatorOrigin, names_in, relative_source
from farm.publish.published import Published, describe_toolkits, published_operators, shipping_warnings
from farm.publish.staging import staging_in
from farm.store.store import Store
from farm.system.content import whole
from farm.system.files import is_utf8, read_file

MAX_FILE_NAME_LENGTH = 255
PARTIAL_MARK = "PARTIAL.txt"
PARTIAL_TEXT = "These operators have only some of their kernels or tiling keys here. Never ship them.\n"
SIMULATED_MARK = "SIMULATED.txt"
SIMULATED_TEXT = (
    "The kernels here come from farm's simulated compiler. They do not run. Never package them.\n"
)


class OutputRoot:
    """One SOC's part of a root. Its folder must be locked from `open` on."""

    def __init__(
        self,
        path: Path,
        plan: Plan,
        store: Store,
        *,
        simulated: bool,
        toolkit: str = "",
        flags: Sequence[str] = (),
        kept: Set[str] = frozenset(),
    ) -> None:
        """`flags` are this build's debugging flags. Even a complete plan spares the `kept` folders."""
        self.path, self.folder, self.soc = path, Folder(path), plan.soc
        self.is_open = self.lacks_index = False
        # The operators that this tree once published here and no longer has: their types, by folder.
        self.gone: dict[str, str] = {}
        source = relative_source(path, plan.tree.root.resolve())
        self.origin = Entry(source=source, read_at=plan.read_at, toolkit=toolkit, flags=list(flags))
        self.index_path = f"config/{plan.soc}/{INDEX_NAME}"
        self._all_folders = {operator.folder for operator in plan.operators} | kept if plan.complete else None
        self._deleted, self._store, self._simulated = plan.deleted, store, simulated
        self._whole_build = f"whole-builds/{plan.soc}/{digest_of(source.encode())[:16]}"
        self._earlier_folders: dict[str, list[str]] = defaultdict(list)
        self._later_plan: Collection[str] | None = None
        self._published = published_operators(path, plan.soc)
        self.folder.note_future_entries(one.entry for one in self._published.values())
        self.folder.note_future_entries(filter(None, [self.folder.entry(self._whole_build)]))

    def refuse_misuse(self, operators: Iterable[Operator]) -> None:
        """Simulated and real kernels never share a root, and a user's files are never replaced."""
        is_marked = (self.path / SIMULATED_MARK).exists()
        if is_marked and not self._simulated:
            raise InputError(f"{self.path} holds simulated kernels. Delete it, or choose another --output.")
        if self._simulated and not is_marked and any(self.path.glob("*/*/*.o")):
            raise InputError(f"{self.path} holds real kernels. Choose another --output for simulated ones.")
        for operator in operators:
            places = [f"{self.soc}/{operator.folder}", self._list(operator.list_name)]
            self.folder.refuse_unknown(None, places, self._kernel_files(operator.folder, operator))

    def open(self) -> None:
        self.refuse_misuse(())
        self._published = published_operators(self.path, self.soc)
        self._write_marks()
        for folder, (entry, origin) in self._published.items():
            if entry.source == self.origin.source:
                self._earlier_folders[origin.type].append(folder)
        if (last := self.folder.entry(self._whole_build)) and self._is_later(last):
            self._later_plan = set(last.planned)
        elif self._all_folders is not None:
            planned = {"planned": sorted(self._all_folders)}
            self.folder.note(self._whole_build, self.origin.model_copy(update=planned))
        folders = self._deleted if self._all_folders is None else self._published.keys() - self._all_folders
        self.gone = {
            folder: one.origin.type
            for folder, one in self._published.items()
            if one.entry.source == self.origin.source and folder in folders and not self._is_later(one.entry)
        }
        self.is_open = self.lacks_index = True

    def has(self, operator: Operator) -> bool:
        return (self.path / self._list(operator.list_name)).exists()

    def has_later(self, operator: Operator) -> bool:
        """Whether a build that read the tree after this one has published the operator, or removed it."""
        if self._later_plan is not None and operator.folder not in self._later_plan:
            return True
        folders = {operator.folder, *self._folders_of(operator)} & self._published.keys()
        entries = (self._published[folder].entry for folder in folders)
        return any(self._is_later(entry) and self.folder.is_there(entry) for entry in entries)

    def publish(
        self,
        operator: Operator,
        files: Mapping[str, File],
        list_file: File,
        origin: OperatorOrigin,
        actions: dict[str, str],
    ) -> Delivery:
        """Replaces an operator's folder and list, unless a later build has."""
        place, owner = f"{self.soc}/{operator.folder}", self._owner(operator.folder)
        entry = self.origin.model_copy(update={"folders": [place], "operator": origin, "actions": actions})
        contents = {f"{place}/{name}": file for name, file in files.items()}
        contents[self._list(operator.list_name)] = list_file
        if self.has_later(operator):
            self.folder.expect(owner, entry, contents)
            return "kept_previous" if self.folder.problems(owner) else "unchanged"
        if origin.is_partial:
            self._write_marks(origin.type)
        for former in self._former_folders(operator, files):
            self.remove(former)
        is_kernel_file = self._kernel_files(operator.folder, operator)
        changed = self.folder.replace(
            owner, entry, contents, self._store, is_replaceable=is_kernel_file, outdates=[self.index_path]
        )
        self._published[operator.folder] = Published(self.folder.made[owner], origin)
        return "published" if changed else "unchanged"

    def remove(self, folder: str) -> None:
        is_kernel_file = self._kernel_files(folder, None)
        self.folder.remove(self._owner(folder), is_replaceable=is_kernel_file, outdates=[self.index_path])
        self.folder.remove(self._owner(folder, "logs"))
        del self._published[folder]
        self.gone.pop(folder, None)

    def write_logs(
        self, folder: str, logs: Mapping[str, str | None], reword: Callable[[bytes], bytes]
    ) -> None:
        """`logs` has each kernel of the folder, with its log if it ran. Other kernels' logs are removed."""
        digests = {f"build_logs/{_log_name(folder, kernel)}": digest for kernel, digest in logs.items()}
        # Most logs need no rewording, and are then fetched only if they have changed.
        outdated = {path: d for path, d in digests.items() if d and d != self.folder.digests.of(path)}
        fetched = zip(outdated, self._store.blobs(list(outdated.values())), strict=True)
        new: dict[str, File | bytes] = {path: File(digest=d) for path, d in digests.items() if d}
        new |= {path: reword(whole(content)) for path, content in fetched}
        self._write_extras(self._owner(folder, "logs"), new, lambda path: path in digests)

    def write_dumps(self, folder: str, dumps: Mapping[str, File]) -> None:
        """Writes an operator's dumps, and keeps those of earlier builds."""
        owner, new = self._owner(folder, "dumps"), {f"kernel_metas/{n}": file for n, file in dumps.items()}
        # Even with none, since the entry may list some that a killed build or a user has removed.
        if new or self.folder.entry(owner):
            self._write_extras(owner, new, lambda _: True)

    def write_index(self) -> Index:
        """It covers the whole root, but for folders that a killed build has left without their lists."""
        published = dict(self._published)
        unlisted = [
            f for f, one in published.items() if not (self.path / self._list(one.origin.list_name)).exists()
        ]
        index = build_index(
            self.path, self.soc, unlisted, {f: one.origin.type for f, one in published.items()}
        )
        contents = {} if index.data is None else {self.index_path: index.data}
        entry = Entry(built_at={folder: one.entry.read_at for folder, one in published.items()})
        self.folder.replace(f"index/{self.soc}", entry, contents, is_replaceable=self.index_path.__eq__)
        if not contents:
            with self.folder.writing():
                (self.path / self.index_path).unlink(missing_ok=True)
        self._write_marks()
        self.lacks_index = False
        return index

    def shipping_warnings(self) -> list[str]:
        """The user knows the flags of this build, so only other flags are named."""
        published = list(self._published.values())
        odd = (one for one in published if one.origin.is_partial or one.entry.flags != self.origin.flags)
        return [*shipping_warnings(odd), *filter(None, [self.other_toolkits()])]

    def other_toolkits(self) -> str:
        return describe_toolkits(list(self._published.values()))

    def problems(self) -> list[str]:
        """How the root differs from the kernels, lists and index that this build has made."""
        return [problem for owner in self._shipped_owners() for problem in self.folder.problems(owner)]

    def check(self) -> None:
        self.folder.raise_if_changed(self.problems())

    def made_files(self) -> dict[str, str]:
        return {
            path: d for owner in self._shipped_owners() for path, d in self.folder.made[owner].files.items()
        }

    def shipped_files(self) -> dict[str, str]:
        """The digest of each file that the runtime would read now, by its path in the root."""
        found = set(files_in(self.path, self.soc, f"config/{self.soc}")) - self.added_by_package()
        return self.folder.digests.of_each(sorted(found))

    def added_by_package(self) -> set[str]:
        return (self.folder.entry(f"package/{self.soc}") or Entry()).files.keys() - self.made_files().keys()

    def note_added_by_package(self) -> None:
        """A nightly's package command may add files beside the lists. Later nights allow them."""
        if (
            added := set(filter(is_utf8, files_in(self.path, f"config/{self.soc}")))
            - self.made_files().keys()
        ):
            self.folder.note(f"package/{self.soc}", Entry(files=self.folder.digests.of_each(sorted(added))))

    def _shipped_owners(self) -> list[str]:
        return [owner for owner in list(self.folder.made) if owner.startswith(("kernels/", "index/"))]

    def _write_extras(self, owner: str, new: Contents, may_stay: Callable[[str], bool]) -> None:
        """Logs and dumps have their kernel's name, as upstream's do, and replace any file of that name."""
        earlier = (self.folder.entry(owner) or Entry()).files
        staying = (path for path in earlier if path not in new and may_stay(path))
        kept = {
            path: File(digest=earlier[path])
            for path in staying
            if self.folder.digests.of(path) == earlier[path]
        }
        self.folder.replace(owner, Entry(), {**kept, **new}, self._store, is_replaceable=new.__contains__)
        # They are not shipped, so the last check leaves them out.
        del self.folder.made[owner]

    def _kernel_files(self, folder: str, operator: Operator | None) -> IsReplaceable:
        """Upstream's scripts write to the same places, so a kernel or list is replaced whoever wrote it."""
        known = set(self._published[folder].entry.files if folder in self._published else ())
        if operator:
            stems = [kernel.name + variant for kernel in operator.kernels for variant in ("", DETERMINISTIC)]
            known |= {f"{self.soc}/{folder}/{stem}{suffix}" for stem in stems for suffix in (".o", ".json")}
            known.add(self._list(operator.list_name))

        def is_kernel_file(path: str) -> bool:
            is_in_folder = os.path.dirname(path) == f"{self.soc}/{folder}"
            is_named = path in known or (is_in_folder and _is_described_kernel(self.path / path))
            return is_named and not os.path.islink(f"{self.path}/{path}")

        return is_kernel_file

    def _write_marks(self, *coming: str) -> None:
        """They cover every SOC of the root. That of parts comes before the first, and goes after the last."""
        if self._simulated:
            self._mark(SIMULATED_MARK, SIMULATED_TEXT, ())
        socs = set(names_in(self.path, "kernels")) - {self.soc}
        others = (one for soc in socs for one in published_operators(self.path, soc).values())
        parts = (one.origin.type for one in (*self._published.values(), *others) if one.origin.is_partial)
        types = sorted({*coming, *parts})
        self._mark(PARTIAL_MARK, PARTIAL_TEXT, types or None)

    def _mark(self, name: str, heading: str, lines: Sequence[str] | None) -> None:
        """With no `lines`, it removes the mark. A mark is known by its heading, even if no entry lists it."""

        def is_mark(path: str) -> bool:
            return (self.path / path).is_file() and read_file(self.path / path).startswith(heading.encode())

        if lines is not None:
            text = "".join([heading, *(f"{line}\n" for line in lines)])
            self.folder.replace(f"marks/{name}", Entry(), {name: text.encode()}, is_replaceable=is_mark)
        elif is_mark(name):
            with self.folder.writing():
                (self.path / name).unlink()
            self.folder.remove(f"marks/{name}")

    def _former_folders(self, operator: Operator, files: Collection[str]) -> list[str]:
        """Where these kernels were before their op file was renamed. The index would name both copies."""
        return [
            folder
            for folder in self._folders_of(operator)
            if folder != operator.folder
            and any((self.path / self.soc / folder / name).exists() for name in files)
        ]

    def _folders_of(self, operator: Operator) -> list[str]:
        """Those in which this tree's builds before this one have published it."""
        return [folder for folder in self._earlier_folders[operator.type] if folder in self._published]

    def _is_later(self, entry: Entry) -> bool:
        return self.folder.is_later(entry, self.origin.read_at)

    def _owner(self, folder: str, group: str = "kernels") -> str:
        return f"{group}/{self.soc}/{folder}"

    def _list(self, name: str) -> str:
        return f"config/{self.soc}/{name}.json"


@contextlib.contextmanager
def keeping_lists(root: Path, soc: str, say: Say) -> Iterator[None]:
    """For while upstream writes its compile commands.

    ops-nn's script deletes the list of every configured operator. Those that are not built next would then be
    left out of the index.
    """
    lists = f"config/{soc}"
    with (
        Folder(root).lock(f"the preparing of its tree (process {os.getpid()})", say),
        staging_in(root) as staging,
    ):
        if (root / lists).is_dir():
            shutil.copytree(root / lists, staging.new / lists, symlinks=True)
            staging.new.rename(staging.aside)
        yield


def _is_described_kernel(path: Path) -> bool:
    """Whether it is an object or a JSON as the compiler writes them: the JSON has the name of both."""
    with contextlib.suppress(OSError, ValueError, RecursionError, LookupError, TypeError):
        if path.suffix in (".o", ".json") and (described := path.with_suffix(".json")).is_file():
            name = json.loads(read_file(described))["binFileName"]
            return path.stem in (name, f"{name}_relocatable")
    return False


def _log_name(folder: str, kernel: str) -> str:
    name = f"{folder}.{kernel}.log"
    return name if len(name) <= MAX_FILE_NAME_LENGTH else f"{folder}.{digest_of(kernel.encode())[:16]}.log"
