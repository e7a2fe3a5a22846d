"""Leaves a call's files where the compiler would have, and no old file that could pass for them."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from farm.cann.names import DETERMINISTIC, WORK_FOLDER
from farm.cann.plan.invocation import Invocation
from farm.coordinator.graph import Step
from farm.errors import FarmError
from farm.kernels.steps import kernel_files
from farm.store.snapshot import Snapshot
from farm.store.store import Store
from farm.system.content import pieces_of
from farm.system.files import write_atomically


class OutputWriter:
    """Works for one call at a time, as two calls can name the same kernel."""

    def __init__(self, store: Store, snapshot: Snapshot | None) -> None:
        """The `snapshot` gets a copy of each kernel's files, before the caller can change them."""
        self._store, self._snapshot = store, snapshot
        self._lock = threading.Lock()

    def remove_old(self, call: Invocation, spared: Sequence[Step] = ()) -> None:
        """Removes the call's old files, except those of `spared` steps that already have their result."""
        with self._writing():
            ready = {step.name for step in spared if step.result}
            for name in {kernel.name for kernel in call.kernels} - ready:
                _remove(_places(call, name))

    def deliver(self, call: Invocation, step: Step) -> str:
        """Writes the kernel's files if it was built, and returns its log."""
        outputs = {call.output / name: file for name, file in kernel_files([step]).items()}
        dumps = {call.debug_dir / name: file for name, file in kernel_files([step], WORK_FOLDER).items()}
        # A JSON vouches for its object, so it comes after it.
        files = sorted((dumps | outputs).items(), key=lambda pair: pair[0].suffix == ".json")
        with self._writing():
            _remove(path for path in _places(call, step.name) if path not in outputs)
            contents = self._store.blobs([file.digest for _, file in files])
            for (path, _), content in zip(files, contents, strict=True):
                write_atomically(path, pieces_of(content))
                if self._snapshot and path in outputs:
                    self._snapshot.add_file(path)
            log = self._store.get(step.record.log) if step.record.log else b""
        return step.target.localise(log.decode(errors="surrogateescape"))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            place = Path(error.filename).parent if error.filename else "the output folder"
            raise FarmError(
                f"Cannot write to {place}: {error.strerror}. Check its disk space and permissions."
            ) from error


def _places(call: Invocation, kernel: str) -> list[Path]:
    stems = (kernel, kernel + DETERMINISTIC)
    return [call.output / f"{stem}{suffix}" for suffix in (".json", ".o") for stem in stems]


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
