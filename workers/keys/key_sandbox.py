"""A sandbox that holds only what a batch's keys are known to read."""

from typing import IO

from farm.cann.compiler.environment import CALL_ENV
from farm.cann.key_actions import HostPaths, KeyBatch
from farm.store.tiling_keys import CompiledKey
from farm.system.process import Watch
from workers.capabilities import Capabilities
from workers.execute.compile import compile_key
from workers.execute.execution import Abandoned, Workplace
from workers.execute.sandbox import RunFolder, Sandbox


class KeySandbox:
    def __init__(
        self, workplace: Workplace, folder: RunFolder, batch: KeyBatch, capabilities: Capabilities
    ) -> None:
        toolkit = capabilities.toolkit
        if not (toolkit and capabilities.has(batch.shared.toolkit, until=0)):
            raise Abandoned
        self.key_batch, self.toolkit, self._workplace = batch, toolkit, workplace
        self.root = folder.sandbox
        self._paths = HostPaths(folder.sandbox, toolkit)
        self._sandbox = Sandbox(self._paths.restore_action(batch.shared), folder)
        self._sandbox.fill(batch.sources, workplace.cache, writable=False)
        self._launch = workplace.command(self._sandbox, capabilities.env)
        self._launch.env.update(CALL_ENV | self._launch.env)

    def compile(self, index: int, watch: Watch, output: IO[bytes]) -> CompiledKey:
        recipe = self._paths.restore_recipe(self.key_batch.recipes[index][1])
        return compile_key(recipe, self._launch, self._sandbox, watch, output, self._workplace)
