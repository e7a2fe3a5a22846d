"""A sandbox that holds only what a batch's keys are known to read."""

from farm.cann.compiler.environment import CALL_ENV
from farm.cann.key_actions import HostPaths, KeyBatch
from farm.store.tiling_keys import CompiledKey
from farm.system.process import Watch
from workers.execute.compile import KeyLauncher, NewLog, compile_key
from workers.execute.execution import Abandoned, Workplace
from workers.execute.installation import Installation
from workers.execute.run_folders import RunFolder
from workers.execute.sandbox import Sandbox, as_compiles_see_it


class KeySandbox:
    def __init__(
        self, workplace: Workplace, folder: RunFolder, batch: KeyBatch, installation: Installation
    ) -> None:
        toolkit = installation.toolkit
        if not (toolkit and installation.has_toolkit_of(batch.shared, until=0)):
            raise Abandoned
        self.key_batch, self.toolkit = batch, toolkit
        self._paths = HostPaths(as_compiles_see_it(folder, installation), toolkit)
        sandbox = Sandbox(self._paths.restore_action(batch.shared), folder, installation)
        sandbox.fill(batch.sources, workplace.cache, writable=False)
        self._launcher, self._launch = KeyLauncher(sandbox, workplace), sandbox.command()
        self._launch.env.update(CALL_ENV | self._launch.env)

    def compile(self, index: int, watch: Watch, new_log: NewLog) -> CompiledKey:
        recipe = self._paths.restore_recipe(self.key_batch.recipes[index][1])
        return compile_key(recipe, self._launch, self._launcher, watch, new_log)

    def close(self) -> None:
        self._launcher.close()
