"""Turns the selection and debugging flags into plans and compile options."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from farm.cann.compiler.debug_flags import debug_flags
from farm.cann.plan.plan import Plan, plan_builds
from farm.cann.tree import Tree, find_tree
from farm.cli.common.options import Flags
from farm.settings import Settings

# A plain `farm plan` needs none of these, and they take a while to import.
if TYPE_CHECKING:
    from farm.kernels.cache_preview import KernelPreview
    from farm.kernels.steps import CompileOptions
    from farm.services import Services


def selected_tree(flags: Flags, settings: Settings) -> Tree:
    return find_tree(flags["tree"] or Path(), settings.profile)


def selected_plans(flags: Flags, settings: Settings) -> list[Plan]:
    return plan_builds(selected_tree(flags, settings), flags["soc"], flags["ops"])


def compile_options(flags: Flags) -> "CompileOptions":
    from farm.kernels.steps import CompileOptions

    names = ("sanitizer", "oom", "debug", "dump_cce", "op_debug_config", "kernel_template_input")
    return CompileOptions(
        flags=debug_flags(**{name: flags[name] for name in names}),
        cache="refresh" if flags.get("no_cache") else "use",
        allow_stale=flags.get("allow_stale", False),
    )


def services_for(plans: list[Plan], flags: Flags, settings: Settings) -> "Services":
    from farm.services import Services

    return Services(settings, [plan.soc for plan in plans], simulate=flags["simulate"])


def preview_cache(services: "Services", plans: list[Plan], flags: Flags) -> list["KernelPreview"]:
    from farm.kernels.cache_preview import preview_kernels
    from farm.kernels.toolkit_choice import choose_toolkit
    from farm.store.snapshot import Snapshot

    toolkit = choose_toolkit(services, services.socs, lambda text: click.echo(text, err=True))
    return preview_kernels(services, Snapshot(services.settings.home), plans, toolkit, compile_options(flags))


def title(plans: list[Plan], flags: Flags) -> str:
    socs = ",".join(plan.soc for plan in plans)
    return " ".join(filter(None, [plans[0].tree.root.name, socs, ",".join(flags["ops"])]))
