"""The actions that compile a kernel and write an operator's list, and the layout of their sandboxes."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path

from farm.action import SANDBOX, Action, File, Inputs
from farm.cann.compiler.debug_flags import keeps_dumps, with_flags
from farm.cann.inputs.sources import Sources
from farm.cann.inputs.tiling_library import TilingLibrary
from farm.cann.names import ENTRY_FILE, OUTPUT_FOLDER, WORK_FOLDER
from farm.cann.output.lists import RULES_VERSION, operator_list
from farm.cann.plan.plan import Kernel, Operator
from farm.store.snapshot import Snapshot


@dataclass(frozen=True)
class Recipe:
    """What the kernels of one script have in common."""

    script: str
    inputs: str
    texts: Mapping[str, str]
    library: TilingLibrary
    toolkit: str

    @classmethod
    def of(cls, sources: Sources, library: TilingLibrary, toolkit: str, snapshot: Snapshot) -> "Recipe":
        inputs = sources.inputs.model_copy(update={"files": sources.inputs.files | library.files})
        return cls(sources.script, snapshot.add(inputs.encode()), sources.texts, library, toolkit)

    def action(self, kernel: Kernel, extra_flags: Mapping[str, str]) -> Action:
        # Sorted, so that the key is the same however a caller ordered them.
        flags = sorted(with_flags(kernel.flags, extra_flags).items())
        return Action(
            kind="compile",
            name=kernel.name,
            args=(
                "asc_opc",
                f"{SANDBOX}/{self.script}",
                f"--input_param={SANDBOX}/{ENTRY_FILE}",
                f"--output={SANDBOX}/{OUTPUT_FOLDER}/",
                *(f"--{flag}={value}" for flag, value in flags),
            ),
            inputs=self.inputs,
            texts={**self.texts, ENTRY_FILE: kernel.document},
            watched=self.library.watched,
            env=self.library.env,
            cwd=WORK_FOLDER,
            outputs=(f"{WORK_FOLDER}/kernel_meta*",) if keeps_dumps(dict(flags)) else (),
            toolkit=self.toolkit,
        )


def files_in(folder: str, outputs: Mapping[str, File]) -> dict[str, File]:
    """A result's files within one folder of its sandbox, by their paths there."""
    prefix = f"{folder}/"
    return {path.removeprefix(prefix): file for path, file in outputs.items() if path.startswith(prefix)}


def list_action(operator: Operator, kernel_files: Mapping[str, File], snapshot: Snapshot) -> Action:
    described = {name: file for name, file in kernel_files.items() if name.endswith(".json")}
    return Action(
        kind="output_json",
        name=f"{operator.list_name}.json",
        args=(operator.type, operator.soc, operator.folder, *(kernel.name for kernel in operator.kernels)),
        inputs=snapshot.add(Inputs(files=described).encode()),
        notes={"list rules": RULES_VERSION},
    )


def make_list(action: Action, files: Mapping[str, bytes]) -> bytes:
    op_type, soc, folder, *kernels = action.args
    return operator_list(op_type, soc, folder, kernels, files)


def input_name(path: str, libraries: Container[str]) -> str:
    """What the user calls a file of a compile's sandbox."""
    if path == ENTRY_FILE:
        return "its entry in the binary JSON"
    if path in libraries:
        return "the tiling library" if "stub" not in Path(path).parts else Path(path).name
    return path.removeprefix("build/tbe/").removeprefix("ascendc/")
