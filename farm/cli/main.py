"""The `farm` command: finds a subcommand, and turns its errors into a message and an exit code."""

import atexit
import contextlib
import gc
import importlib
import io
import json
import os
import signal
import sys

import click

from farm import __version__
from farm.errors import Cancelled, Exit, FarmError, suggestion
from farm.system.crashes import as_farm_error
from farm.system.environment import set_aside_celery_variables
from farm.system.logging import configure_logs, ignore_stderr_failures, redact

# Each is the `command` of the module of its name, imported only when it is needed.
COMMANDS = {
    "submit": "Compile a tree's kernels, and write its lists and index.",
    "prepare": "Configure a tree, and bring it up to date with its sources.",
    "plan": "Show the operators, modes, kernels and shards of a build.",
    "explain": "Say which kernels a build would compile, and why.",
    "wrap": "Run a command, and compile on the farm what it asks of asc_opc or opc.",
    "nightly": "Build, package and archive several trees, and say what changed.",
    "run": "Run a job file's commands on the farm.",
    "demo": "Try the farm on a small made-up tree, with no toolkit.",
    "status": "List running and recent builds, or show one.",
    "stats": "Show who has used the farm, what it has saved, and what has grown.",
    "attach": "Follow a build, and exit as it does.",
    "logs": "Print or follow the logs of a build's kernels and jobs.",
    "cancel": "Stop a running build.",
    "repro": "Recreate a step's sandbox, with a script that runs it again.",
    "web": "Serve live pages, and /metrics for Prometheus.",
    "worker": "Take work from the farm until stopped.",
    "workers": "List the connected workers, and the queues.",
    "drain": "Let a worker finish what it is running, and give it no more.",
    "resume": "Let a drained or quarantined worker take work again.",
    "doctor": "Check this host, its toolkit, Redis, the store and the workers.",
    "check": "Find what would stop a build or make its index wrong.",
    "compare": "Compare the kernels, lists and index of two output roots.",
    "verify": "Recompile cached kernels, and report those that differ.",
    "cache": "Show, trim or copy the cache.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            command: click.Command = importlib.import_module(f"farm.cli.{cmd_name}").command
            return command
        if not ctx.resilient_parsing and not cmd_name.startswith("-"):
            ctx.fail(f"No such command {cmd_name!r}.{suggestion(cmd_name, COMMANDS)}")
        return None


@click.group("farm", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="farm %(version)s")
def cli() -> None:
    """A build farm for Huawei Ascend (CANN) operator kernels.

    \b
    Example:
      farm demo
      farm submit --tree ops-math Add Abs
    """


def main() -> None:
    # Registered first, so that it runs last.
    atexit.register(_end_process, status := [Exit.FARM.value])
    try:
        _run()
    except SystemExit as leaving:
        status[0] = int(leaving.code or 0)
        raise


def _end_process(status: list[int]) -> None:
    """At an ordinary exit, OpenSSL frees what a thread that is left behind still uses, which crashes it."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status[0])


def _run() -> None:
    # A build makes many small records and almost no cycles, so frequent collections only cost time.
    gc.set_threshold(20_000)
    ignore_stderr_failures()
    set_aside_celery_variables()
    configure_logs("warning")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path need not be text in this locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(cli.main(standalone_mode=False))
    except click.ClickException as error:
        error.show()
        _exit(error.exit_code, redact(error.format_message()))
    except (click.Abort, KeyboardInterrupt):
        _fail(Cancelled("Interrupted."))
    except Exception as error:
        _fail(as_farm_error(error))


def _fail(error: FarmError) -> None:
    message = redact(str(error))
    click.echo(f"error: {message}", err=True)
    _exit(error.exit_code, message)


def _exit(code: int, message: str) -> None:
    own_arguments = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in own_arguments:
        click.echo(json.dumps({"exit_code": code, "error": message}))
    sys.exit(code)
