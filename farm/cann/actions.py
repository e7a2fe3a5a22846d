"""The actions that compile a kernel and write an operator's list, and the layout of their sandboxes."""

from collections.abc import Mapping
from dataclasses import dataclass

from farm.action import SANDBOX, Action, File, Inputs
from farm.cann.compiler.debug_flags import keeps_dumps, with_flags
from farm.cann.compiler.toolkit import COMPILERS
from farm.cann.inputs.sources import Sources
from farm.cann.inputs.tiling_library import TilingLibrary
from farm.cann.names import ENTRY_FILE, OUTPUT_FOLDER, WORK_FOLDER
from farm.cann.output.lists import RULES_VERSION, operator_list
from farm.cann.plan.plan import Kernel, Operator
from farm.store.snapshot import Snapshot


@dataclass(frozen=True)
class Recipe:
    """What the kernels of one script have in common."""

    compiler: str
    script: str
    inputs: str
    texts: Mapping[str, str]
    watched: Mapping[str, str]
    env: Mapping[str, str]
    toolkit: str

    @classmethod
    def of(
        cls, compiler: str, sources: Sources, library: TilingLibrary, toolkit: str, snapshot: Snapshot
    ) -> "Recipe":
        inputs = sources.inputs.model_copy(update={"files": sources.inputs.files | library.files})
        watched, env = sources.watched | library.watched, sources.env | library.env
        return cls(
            compiler, sources.script, snapshot.add(inputs.encode()), sources.texts, watched, env, toolkit
        )

    def action(self, kernel: Kernel, extra_flags: Mapping[str, str]) -> Action:
        # Sorted, so that the key is the same however a caller ordered them.
        flags = sorted(with_flags(kernel.flags, extra_flags).items())
        return Action(
            kind="compile",
            name=kernel.name,
            args=(
                self.compiler,
                f"{SANDBOX}/{self.script}",
                f"--input_param={SANDBOX}/{ENTRY_FILE}",
                f"--output={SANDBOX}/{OUTPUT_FOLDER}/",
                *(f"--{flag}={value}" for flag, value in flags),
            ),
            inputs=self.inputs,
            texts={**self.texts, ENTRY_FILE: kernel.document},
            watched=dict(self.watched),
            env=dict(self.env),
            cwd=WORK_FOLDER,
            outputs=(f"{WORK_FOLDER}/kernel_meta*",) if keeps_dumps(dict(flags)) else (),
            toolkit=self.toolkit,
        )


def compiler_of(action: Action) -> str:
    """doctor puts a command of its own in front."""
    return next((arg for arg in action.args if arg in COMPILERS), action.args[0])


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
