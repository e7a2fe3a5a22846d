"""The flags that several commands share, the settings that they make, and how commands print."""

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from farm.errors import Cancelled
from farm.settings import Priority, Settings, load_settings
from farm.system.crashes import save_tracebacks_in
from farm.system.logging import configure_logs
from farm.system.temporary import use_as_last_resort
from farm.system.text import printable

Function = TypeVar("Function", bound=Callable[..., Any])
Flags = dict[str, Any]
# What --changed is when it has no value. No git name has a space.
MAIN_BRANCH = "the main branch"
# Chinese input methods type these for a comma.
WIDE_COMMAS = "\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}"


class _Path(click.Path):
    """No shell expands the tilde of --tree=~/ops."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)


PATH = _Path(path_type=Path)


def group(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def words(*names: str, commas: str = f",{WIDE_COMMAS}", **details: Any) -> Callable[[Any], Any]:
    """A flag that takes a list joined by commas and may be repeated, or an argument of that kind.

    A job's name can hold a wide comma, so a list of those has `commas=","`.
    """

    def split(_: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
        found = re.findall(rf"[^\s{commas}]+", " ".join(values))
        # A script's empty variable must not turn into "everything".
        if values and not found:
            raise click.BadParameter("it is empty. Name something, or leave it out.", param=parameter)
        return found

    if names[0].startswith("-"):
        return click.option(*names, multiple=True, callback=split, **{"metavar": "A,B", **details})
    return click.argument(*names, nargs=-1, callback=split, **details)


def switch(*names: str, help: str) -> Callable[[Any], Any]:
    """A flag for a setting, which is left to the settings when absent."""
    return click.option(*names, is_flag=True, default=None, help=help)


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON on stdout.")
yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")

profile = click.option(
    "--profile", metavar="NAME", help="The rules to follow: math, nn or cv. [the project's]"
)
tree = click.option(
    "--tree", type=PATH, metavar="DIR", help="The operator tree. [the tree that contains this folder]"
)
operators = group(
    words("operators", metavar="[OP]..."),
    tree,
    words("--soc", help="The SOCs. [the SOCs that the tree is configured for]"),
    words("--ops", help="Operator types, folder names or globs, in any letter case; the same as OP. [all]"),
    words("--exclude", help="Operators to leave out."),
    profile,
)
changed = click.option(
    "--changed",
    is_flag=False,
    flag_value=MAIN_BRANCH,
    metavar="[REF]",
    help="Only the operators that your changes since REF can affect. [the main branch]",
)
selection = group(
    operators,
    words("--kernels", metavar="GLOB", help="Only these kernels. Only --output publishes such a part."),
    words("--dtype", help="Only the kernels that have a tensor of one of these dtypes."),
    changed,
)
output = click.option("--output", metavar="DIR", help="The output root; with several SOCs it contains {soc}.")
threads = click.option(
    "--threads", type=int, metavar="N", help="Split each mode into N shards. [one kernel per shard]"
)
real_toolkit = click.option("--toolkit", metavar="ID", help="The toolkit's version or id. [this host's]")
toolkit = group(
    real_toolkit,
    click.option("--simulate", is_flag=True, help="Use the simulated compiler, whose kernels do not run."),
)
debugging = group(
    click.option("--sanitizer", is_flag=True, help="Compile with the sanitizer."),
    click.option("--oom", is_flag=True, help="Compile with out-of-bounds checks."),
    click.option("--debug", is_flag=True, help="Compile with -O0 -g."),
    click.option("--dump-cce", is_flag=True, help="Keep the compiler's scratch files in kernel_metas/."),
    words("--op-debug-config", help="Any of the compiler's debug options."),
    click.option("--kernel-template-input", metavar="TEXT", help="Build only these template tiling keys."),
    words("--tiling-key", help="Build only these tiling keys. Only --output publishes such a part."),
)
allow_stale = click.option(
    "--allow-stale", is_flag=True, help="Build a tree whose sources have changed since it was prepared."
)
keep_going = switch("--keep-going", "-k", help="Go on after a failure, and publish all that succeeds.")
no_cache = click.option("--no-cache", is_flag=True, help="Run everything again, and refresh the cache.")
slots = click.option("-j", "--jobs", "slots", type=int, metavar="N", help="Local slots. [the usable cores]")
local = switch("--local", help="Use this host, although a farm is set.")
scheduling = group(
    local,
    slots,
    click.option("--priority", type=click.Choice(get_args(Priority)), help="Interactive builds go first."),
    click.option(
        "--timeout", type=float, metavar="SECONDS", help="The limit for one job or compiler call. [7200]"
    ),
    switch("--wait", help="Wait for a suitable worker instead of failing."),
)


def settings_from(flags: Flags | None = None, *, log_level: str = "warning") -> Settings:
    """The settings under a command's flags, of which those that share a setting's name count."""
    flags = flags or {}
    given = {name: value for name, value in flags.items() if name in Settings.model_fields}
    settings = load_settings(flags.get("tree"), **given)
    configure_logs(settings.log_level or log_level, settings.log_format)
    save_tracebacks_in(settings.home)
    use_as_last_resort(settings.home)
    return settings


def will_ask(*, yes: bool) -> bool:
    """Only a person at a terminal is asked, so scripts go on as they are."""
    return not yes and os.isatty(0) and sys.stderr.isatty()


def confirm(question: str, *, yes: bool) -> None:
    if will_ask(yes=yes) and not click.confirm(printable(question), err=True):
        raise Cancelled("Nothing was changed.")


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def say(text: str) -> None:
    click.echo(printable(text), err=True)
