"""Writes results into an output root, so that no list or index ever names a missing or outdated file.

Under `.farm/`, a root has its lock, a staging folder, a note of which tree published each operator, and
the order of the builds that did.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from pathlib import Path

from farm.action import File, digest_of
from farm.cann.names import INDEX_NAME
from farm.cann.output.index import build_index
from farm.cann.plan.plan import Operator, Plan
from farm.errors import FarmError, InputError
from farm.kernels.kept_lists import put_lists_back
from farm.kernels.output_paths import LOCK
from farm.kernels.provenance import (
    Origin,
    Provenance,
    noted_flags,
    notes_folder,
    read_provenance,
    shipping_warnings,
    tree_from,
)
from farm.store.checkout import Checkout, has_contents, remove_at_once, swap_in
from farm.store.store import Store
from farm.store.write_order import WriteOrder
from farm.system.content import Content, pieces_of, whole
from farm.system.files import is_held_for_this_process, lock_file, write_atomically
from farm.system.interruption import uninterrupted
from farm.system.removal import remove_tree

MAX_FILE_NAME_LENGTH = 255
PARTIAL_MARK = "PARTIAL.txt"
PARTIAL_TEXT = "These operators have only some of their kernels or tiling keys here. Never ship them.\n"
SIMULATED_MARK = "SIMULATED.txt"
SIMULATED_TEXT = (
    "The kernels here come from farm's simulated compiler. They do not run. Never package them.\n"
)


class OutputRoot:
    def __init__(
        self,
        path: Path,
        plan: Plan,
        store: Store,
        *,
        simulated: bool,
        flags: Mapping[str, str] = {},
        kept: Set[str] = frozenset(),
    ) -> None:
        """`flags` are this build's debugging flags. Even a complete plan spares the `kept` folders."""
        self.path = path
        self.soc = soc = plan.soc
        self.is_open = False
        # The operators that this tree once published here and no longer has: their types, by folder.
        self.gone: dict[str, str] = {}
        self._all_folders = {operator.folder for operator in plan.operators} | kept if plan.complete else None
        self._tree, self._deleted = tree_from(path, plan.tree.root), plan.deleted
        self._order = WriteOrder(path / f".farm/order/{soc}.json", self._tree, plan.read_at)
        self._store = store
        self._simulated = simulated
        self._kernels, self._config = path / soc, path / "config" / soc
        self._staging, self._notes = path / ".farm/staging", notes_folder(path, soc)
        self._published: dict[str, Provenance] = {}
        self._logs = path / "build_logs"
        self._old_logs: dict[str, set[str]] = {}
        self.flags = noted_flags(flags)
        self._lock: int | None = None
        self._closing = threading.Lock()

    def check_kind(self) -> None:
        """Simulated and real kernels never share a root."""
        is_marked = (self.path / SIMULATED_MARK).exists()
        if is_marked and not self._simulated:
            raise InputError(f"{self.path} holds simulated kernels. Delete it, or choose another --output.")
        if self._simulated and not is_marked and any(self.path.glob("*/*/*.o")):
            raise InputError(f"{self.path} holds real kernels. Choose another --output for simulated ones.")

    def open(self, holder: str, waiting_for: Callable[[str], None]) -> None:
        with self._writing():
            if not is_held_for_this_process(self.path):
                self._lock = lock_file(self.path / LOCK, holder, waiting_for)
            self.path.joinpath(".farm").mkdir(parents=True, exist_ok=True)
            self.check_kind()
            remove_tree(self._staging)
            self._staging.mkdir()
            put_lists_back(self.path, self.soc)
            if self._simulated:
                self.keep_current(self.path / SIMULATED_MARK, SIMULATED_TEXT.encode())
            self._published = read_provenance(self.path, self.soc)
            self._order.load()
            for log in self._logs.glob("*.*.log"):
                self._old_logs.setdefault(log.name.partition(".")[0], set()).add(log.name)
        if self._all_folders is not None:
            self._order.note_complete(self._all_folders)
        folders = self._deleted if self._all_folders is None else self._published.keys() - self._all_folders
        self.gone = {
            folder: note.type
            for folder, note in self._published.items()
            if note.tree == self._tree and folder in folders and not self._order.has_later(folder)
        }
        self.is_open = True

    def write_index(self) -> list[str]:
        """Ends the publishing. The index covers the whole root. Returns warnings."""
        with self._closing, self._writing():
            if not self.is_open:
                return []
            self.is_open = False
            try:
                # A folder without its list was being published when a build was killed.
                unlisted = [
                    f for f, note in self._published.items() if not self._list(note.list_name).exists()
                ]
                types = {folder: note.type for folder, note in self._published.items()}
                index = build_index(self.path, self.soc, unlisted, types)
                if index.data is None:
                    (self._config / INDEX_NAME).unlink(missing_ok=True)
                else:
                    self.keep_current(self._config / INDEX_NAME, index.data)
                self._mark_partial()
                # All that was replaced is noted already, so a full disk need not fail this build.
                with contextlib.suppress(OSError):
                    self._order.save()
            finally:
                remove_tree(self._staging)
        others = (note for note in self._published.values() if note.flags != self.flags or note.is_partial)
        return [*index.warnings, *(f"{self.path}: {text}" for text in shipping_warnings(others))]

    def write_index_and_close(self) -> list[str]:
        try:
            return self.write_index()
        finally:
            if self._lock is not None:
                os.close(self._lock)
                self._lock = None

    def has(self, operator: Operator) -> bool:
        return self._list(operator.list_name).exists()

    def has_later(self, operator: Operator) -> bool:
        """Whether a build that read the tree after this one has published the operator, or removed it."""
        folders = {operator.folder, *self._folders_of(operator)} & self._published.keys()
        # Without its list, that build was killed before it had published.
        return self._order.was_dropped_later(operator.folder) or any(
            self._order.has_later(folder) and self._list(self._published[folder].list_name).exists()
            for folder in folders
        )

    def publish(self, operator: Operator, files: Mapping[str, File], list_file: File, origin: Origin) -> bool:
        """Replaces an operator's folder and list. False if they were already just so."""
        folder, list_path = self._kernels / operator.folder, self._list(operator.list_name)
        note = Provenance(
            type=operator.type,
            list_name=operator.list_name,
            tree=self._tree,
            flags=self.flags,
            **origin._asdict(),
        )
        earlier, checkout = self._published.get(operator.folder, note), Checkout(files, with_modes=False)
        with self._writing(), contextlib.ExitStack() as swapping:
            former = self._former_folders(operator, files)
            current = (
                not former
                and earlier.list_name == note.list_name
                and checkout.is_at(folder)
                and has_contents(list_path, list_file)
            )
            self._order.note(operator.folder)
            if note.is_partial:
                self._mark_partial(note.type)
            if not current:
                staged, staged_list = checkout.stage(self._store, self._staging), self._staging / "list"
                staged_list.write_bytes(self._store.get(list_file.digest))
                swapping.enter_context(uninterrupted())
                for other in former:
                    self.remove(other)
                self._unpublish(operator.folder, {earlier.list_name, note.list_name})
                self._order.save()
            if self._published.get(operator.folder) != note:
                self.keep_current(self._notes / f"{operator.folder}.json", note.model_dump_json().encode())
                self._published[operator.folder] = note
            if not current:
                swap_in(staged, folder, self._staging)
                list_path.parent.mkdir(parents=True, exist_ok=True)
                staged_list.rename(list_path)
        return not current

    def remove(self, folder: str) -> None:
        with self._writing():
            self._unpublish(folder, {self._published[folder].list_name})
            (self._notes / f"{folder}.json").unlink()
        self.write_logs(folder, {}, bytes)
        del self._published[folder]
        self.gone.pop(folder, None)

    def keep_current(self, path: Path, content: Content) -> None:
        with self._writing():
            if not (isinstance(content, bytes) and has_contents(path, File(digest=digest_of(content)))):
                write_atomically(path, pieces_of(content), staging=self._staging)

    def restore(self, files: Mapping[Path, str], reword: Callable[[bytes], bytes] | None = None) -> None:
        """Keeps single files equal to blobs, which are fetched only if the files are not."""
        outdated = {path: d for path, d in files.items() if not has_contents(path, File(digest=d))}
        for path, content in zip(outdated, self._store.blobs(list(outdated.values())), strict=True):
            self.keep_current(path, reword(whole(content)) if reword else content)

    def write_logs(
        self, folder: str, logs: Mapping[str, str | None], reword: Callable[[bytes], bytes]
    ) -> None:
        """`logs` has each kernel of the folder, with its log if it ran. Other kernels' logs are removed."""
        names = {_log_name(folder, kernel): digest for kernel, digest in logs.items()}
        self.restore({self._logs / name: digest for name, digest in names.items() if digest}, reword)
        with self._writing():
            for name in self._old_logs.pop(folder, set()) - names.keys():
                (self._logs / name).unlink(missing_ok=True)

    def _mark_partial(self, *coming: str) -> None:
        """The mark covers every SOC of the root. It comes before the first part, and goes after the last."""
        socs = [path.name for path in self._notes.parent.glob("*") if path.name != self.soc]
        notes = [
            *self._published.values(),
            *(one for soc in socs for one in read_provenance(self.path, soc).values()),
        ]
        if types := sorted({*coming, *(note.type for note in notes if note.is_partial)}):
            self.keep_current(
                self.path / PARTIAL_MARK, "".join([PARTIAL_TEXT, *(f"{one}\n" for one in types)]).encode()
            )
        else:
            (self.path / PARTIAL_MARK).unlink(missing_ok=True)

    def _former_folders(self, operator: Operator, files: Collection[str]) -> list[str]:
        """Where these kernels were before their op file was renamed. The index would name both copies."""
        return [
            folder
            for folder in self._folders_of(operator)
            if folder != operator.folder and any((self._kernels / folder / name).exists() for name in files)
        ]

    def _folders_of(self, operator: Operator) -> list[str]:
        own = operator.type, self._tree
        return [folder for folder, note in self._published.items() if (note.type, note.tree) == own]

    def _unpublish(self, folder: str, lists: Collection[str]) -> None:
        """What names a file goes before the file does."""
        for path in (self._config / INDEX_NAME, *map(self._list, lists)):
            path.unlink(missing_ok=True)
        remove_at_once(self._kernels / folder, self._staging)

    def _list(self, name: str) -> Path:
        return self._config / f"{name}.json"

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FarmError(
                f"Cannot write to {self.path}: {error.strerror}. Check its disk space and permissions, and "
                "run again: what was compiled is in the cache."
            ) from error


def _log_name(folder: str, kernel: str) -> str:
    name = f"{folder}.{kernel}.log"
    return name if len(name) <= MAX_FILE_NAME_LENGTH else f"{folder}.{digest_of(kernel.encode())[:16]}.log"
