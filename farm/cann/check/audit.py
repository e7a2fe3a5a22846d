"""Finds the missing and stale kernels of an output root, whoever built it."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from farm.cann.check.compare import field_differences
from farm.cann.check.findings import Findings
from farm.cann.compiler.outputs import built_files, kernel_problem
from farm.cann.inputs.sources import SourceScanner
from farm.cann.names import INDEX_NAME
from farm.cann.output.index import build_index
from farm.cann.output.lists import operator_list
from farm.cann.plan.plan import Kernel, Operator, Plan
from farm.cann.prepare.originals import Originals
from farm.errors import InputError


def audit(
    plan: Plan,
    output_root: Path,
    scanner: SourceScanner | None = None,
    built_from: Mapping[str, str] = {},
    ignored: Collection[str] = (),
) -> Findings:
    """With a scanner, it also looks for sources that are newer than their kernels.

    `built_from` has the digest of each folder's sources, where its builder noted one.
    `ignored` are paths in the root that need not belong to an operator.
    """
    return _Audit(plan, output_root, scanner, built_from).run(ignored)


class _Audit:
    def __init__(
        self, plan: Plan, root: Path, scanner: SourceScanner | None, built_from: Mapping[str, str]
    ) -> None:
        self._built_from = built_from
        self._plan = plan
        self._root = root
        self._lists = root / "config" / plan.soc
        self._scanner = scanner
        self._originals = Originals(plan.tree)
        self._findings = Findings(plan.soc)

    def run(self, ignored: Collection[str]) -> Findings:
        if not (self._root / self._plan.soc).is_dir():
            self._findings.error(
                "missing", None, f"{self._root} has no {self._plan.soc}/, so nothing is built."
            )
            return self._findings
        for operator in self._plan.operators:
            self._check_operator(operator, self._root / operator.soc / operator.folder)
        if self._plan.complete:
            self._check_for_leftovers(ignored)
        self._check_index()
        return self._findings

    def _check_operator(self, operator: Operator, folder: Path) -> None:
        if not folder.is_dir():
            message = f"{folder} is missing, and with it every kernel of {operator.type}."
            self._findings.error("missing", operator.type, message)
            return
        sound = [kernel for kernel in operator.kernels if self._check_kernel(operator, kernel, folder)]
        files = [path for kernel in operator.kernels for path in built_files(folder, kernel.name)]
        strays = {*folder.glob("*.json"), *folder.glob("*.o")}.difference(files)
        for stem in sorted({path.stem for path in strays}):
            message = f"{folder / stem} is a kernel that no entry of {operator.binary_json.name} names."
            self._findings.error("stale", operator.type, message)
        self._check_age(operator, [folder / f"{kernel.name}.o" for kernel in sound])
        if len(sound) == len(operator.kernels):
            self._check_list(
                operator, {path.name: path.read_bytes() for path in files if path.suffix == ".json"}
            )

    def _check_kernel(self, operator: Operator, kernel: Kernel, folder: Path) -> bool:
        """Whether the kernel's files are whole."""
        if problem := kernel_problem(folder, kernel.name):
            self._findings.error("missing", operator.type, f"{folder}: {problem}")
            return False
        path = folder / f"{kernel.name}.json"
        built, wanted = (
            json.loads(path.read_bytes())["supportInfo"],
            json.loads(kernel.document)["op_list"][0],
        )
        if difference := _entry_difference(built, wanted):
            message = f"{path} was built from another entry: {difference} in {operator.binary_json}."
            self._findings.error("stale", operator.type, message)
        return True

    def _check_age(self, operator: Operator, objects: list[Path]) -> None:
        times = {source: source.stat().st_mtime_ns for source in self._sources(operator)}
        newest = max(times, key=times.__getitem__, default=None)
        if newest and (older := [path for path in objects if path.stat().st_mtime_ns < times[newest]]):
            which = f"{older[0]} and {len(older) - 1} more are" if len(older) > 1 else f"{older[0]} is"
            self._findings.error("stale", operator.type, f"{which} older than {newest}.")

    def _sources(self, operator: Operator) -> list[Path]:
        """The files that users edit. The script and the copies are written anew by every preparation."""
        if self._scanner is None:
            return []
        # Sources that cannot be scanned are for the lint to report.
        with suppress(InputError):
            sources, root = self._scanner.sources(operator.script), self._plan.tree.root
            copies = sources.inputs.files.keys() - {sources.script}
            # The farm leaves unchanged kernels untouched, so their age says nothing.
            if self._built_from.get(operator.folder) == sources.digest and not self._originals.changed(
                copies
            ):
                return []
            paths = (self._originals.original(copy, operator.soc) or root / copy for copy in sorted(copies))
            return [path for path in paths if path.is_file()]
        return []

    def _check_list(self, operator: Operator, files: Mapping[str, bytes]) -> None:
        names = [kernel.name for kernel in operator.kernels]
        try:
            wanted = operator_list(operator.type, operator.soc, operator.folder, names, files)
        except ValueError as error:
            self._findings.error("missing", operator.type, str(error))
        else:
            self._check_derived(self._lists / f"{operator.list_name}.json", wanted, operator.type)

    def _check_index(self) -> None:
        self._check_derived(self._lists / INDEX_NAME, build_index(self._root, self._plan.soc).data, None)

    def _check_derived(self, path: Path, wanted: bytes | None, op_type: str | None) -> None:
        found = path.read_bytes() if path.is_file() else None
        if found is None and wanted is not None:
            self._findings.error("missing", op_type, f"{path} is missing.")
        elif found != wanted:
            self._findings.error("stale", op_type, f"{path} does not match the kernels that are there.")

    def _check_for_leftovers(self, ignored: Collection[str]) -> None:
        kernels, operators = self._root / self._plan.soc, self._plan.operators
        owned = {kernels / operator.folder for operator in operators}
        owned |= {self._lists / f"{operator.list_name}.json" for operator in operators}
        owned |= {self._root / path for path in ignored}
        found = {path.parent for path in kernels.glob("*/*.json")} | set(self._lists.glob("*.json"))
        for path in sorted(found - owned - {self._lists / INDEX_NAME}):
            self._findings.error("stale", None, f"{path} belongs to no operator of this tree.")


def _entry_difference(support: Mapping[str, Any], entry: Mapping[str, Any]) -> str | None:
    """The compiler echoes an entry into `supportInfo`, so a change to the entry shows there."""
    parts = ("inputs", "outputs", "attrs")
    built, wanted = ({part: _echoed(side.get(part)) for part in parts} for side in (support, entry))
    if built != wanted:
        return "{} is {} there, and {}".format(*next(field_differences(built, wanted)))
    own_key, keys = entry.get("simplified_key"), support.get("simplifiedKey")
    if own_key and isinstance(keys, list) and not all(str(key).endswith(f"/{own_key}") for key in keys):
        return f"its simplifiedKey does not end in {own_key}, the simplified_key"
    return None


def _echoed(value: Any) -> Any:
    """A tensor or attr, or a list of them, less what the compiler alters in its echo."""
    if isinstance(value, list):
        return [_echoed(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _open_ended(item) if key in ("range", "ori_range") else item
        for key, item in value.items()
        if key != "mode" and (key, item) != ("ori_format", "ALL")
    }


def _open_ended(bounds: Any) -> Any:
    if isinstance(bounds, list):
        return [_open_ended(bound) for bound in bounds]
    return -1 if bounds is None else bounds
