"""The `farm` command: finds a subcommand, and turns its errors into a message and an exit code."""

import gc
import importlib
import json
import signal
import sys

import click

from farm import __version__
from farm.errors import Cancelled, FarmError, suggestion
from farm.logs import configure_logs, redact

# Each is the `command` of the module of its name, imported only when it is needed.
COMMANDS = (
    *("submit", "plan", "explain", "wrap", "nightly", "run", "demo"),
    *("status", "logs", "cancel", "repro", "web"),
    *("worker", "workers", "drain", "resume", "doctor"),
    *("check", "compare", "verify", "cache"),
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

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
      farm submit --tree ops-math --ops Add,Abs
    """


def main() -> None:
    # A build makes many small records and almost no cycles, so frequent collections only cost time.
    gc.set_threshold(20_000)
    configure_logs("warning")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(cli.main(standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _fail(Cancelled("Interrupted."))
    except FarmError as error:
        _fail(error)
    except OSError as error:
        _fail(FarmError(f"{error.strerror}: {error.filename}" if error.filename else str(error)))


def _fail(error: FarmError) -> None:
    message = redact(str(error))
    click.echo(f"error: {message}", err=True)
    own_arguments = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in own_arguments:
        click.echo(json.dumps({"exit_code": error.exit_code, "error": message}))
    sys.exit(error.exit_code)
