"""A cell whose tree has a `command`: that runs as under `farm wrap`, and makes the cell's package."""

from contextlib import ExitStack

from farm.coordinator.graph import LocalOutcome
from farm.coordinator.local_step import LocalStep
from farm.errors import InputError
from farm.kernels.steps import kernel_files
from farm.nightly.cell import Cell, Night
from farm.nightly.package_files import PackageFiles, PackageStep
from farm.nightly.rounds import Round
from farm.system.environment import users_environment
from farm.system.text import listed
from farm.wrap.handler import CallHandler
from farm.wrap.server import LAST_REPLY_SECONDS, serve_forwarders
from farm.wrap.shim import Shim
from farm.wrap.toolkit import ReleaseToolkit
from farm.wrap.verdict import describe_losses

NO_KERNEL = (
    "The command compiled no kernel with asc_opc or opc, so its package may hold old ones. If the project "
    "keeps what it has built, let the command delete its build folder first. The cache makes that cheap."
)


class CommandCell(Cell):
    def __init__(self, night: Night, own_round: Round) -> None:
        super().__init__(night, own_round, own_round.socs[0], "command")
        # The command has made the package, so this step only hands it to jobs.
        step = LocalStep("package", self.scope, self._give_package, role="check")
        self.package = PackageStep(own_round, step, PackageFiles(night, own_round))

    def _add_kernels(self) -> None:
        build, choice = self._build, self.choice
        toolkit = ReleaseToolkit(self.settings, choice)
        build.say(f"Running the command of {self.scope}.")
        with ExitStack() as stack:
            shim = Shim(users_environment() | self.command_variables())
            stack.callback(shim.close)
            # A build that is cancelled does not wait for this thread.
            build.at_end(shim.close)
            handler = CallHandler(
                build,
                self._night.options,
                lambda *_: toolkit,
                scope=self.scope,
                check=toolkit.check,
                keeps_copies=self._night.has_jobs,
            )
            stack.callback(self._take_kernels, handler)
            stack.callback(serve_forwarders(shim.socket, handler.answer).close, LAST_REPLY_SECONDS)
            self.package.files.make(
                self.round.expand_command(self.tree.command, self.soc), self.log, shim.env
            )
        self._judge(handler)

    def _take_kernels(self, handler: CallHandler) -> None:
        if handler.crash:
            raise handler.crash
        handler.close()
        for (output, _), step in list(handler.last_steps.items()):
            if step.needs.tagged("soc") != self.soc:
                continue
            self._steps.append(step)
            if step.result:
                self.operators[output.name] = step.target.name
                files = kernel_files([step]).items()
                self.files |= {f"{self.soc}/{output.name}/{name}": file.digest for name, file in files}

    def _judge(self, handler: CallHandler) -> None:
        """For a command that has exited with 0."""
        if losses := handler.missing.now():
            raise InputError(describe_losses(losses))
        socs = {
            step.needs.tagged("soc") or "" for step in handler.last_steps.values()
        } | handler.socs_passed_on
        if not socs:
            raise InputError(NO_KERNEL)
        if self.soc not in socs:
            raise InputError(
                f"The command compiled for {listed(sorted(socs))}, not for {self.soc}. "
                "Check how it passes {soc}."
            )
        if handler.socs_passed_on:
            lines = "\n".join(handler.calls.lines())
            self._build.warn(f"{self.scope}: the manifest lacks what the real compiler has built. {lines}")

    def _check(self) -> LocalOutcome:
        if self.first_step.state != "built":
            return LocalOutcome("not_run", "the command did not succeed")
        return self._give_to_jobs(lambda: self.files)

    def _give_package(self) -> LocalOutcome:
        if self.first_step.state != "built":
            return LocalOutcome("skipped", "the command did not succeed")
        return self.package.files.give_to_jobs()
