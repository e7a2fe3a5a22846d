"""Turns the selection and debugging flags into plans and compile options."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from farm.cann.compiler.debug_flags import debug_flags
from farm.cann.plan.plan import Plan, Planner, planners, plans_of, with_kernels
from farm.cann.tree import find_tree
from farm.cli.common.options import MAIN_BRANCH, Flags, say
from farm.settings import Settings

# A plain `farm plan` needs none of these, and they take a while to import.
if TYPE_CHECKING:
    from farm.kernels.cache_preview import KernelPreview
    from farm.kernels.steps import CompileOptions
    from farm.services import Services


class Selection(NamedTuple):
    plans: list[Plan]
    # What --changed adds to a command's JSON.
    extra_json: dict[str, Any]


def named_operators(flags: Flags) -> list[str]:
    return [*flags.get("operators", ()), *flags["ops"]]


def selected_planners(flags: Flags, settings: Settings) -> list[Planner]:
    tree = find_tree(flags["tree"] or Path(), settings.profile)
    return planners(tree, flags["soc"], named_operators(flags), flags.get("exclude", ()))


def select(flags: Flags, settings: Settings) -> Selection:
    """With --changed, it says why each operator is selected."""
    plans = plans_of(selected_planners(flags, settings))
    if (ref := flags.get("changed")) is None:
        return Selection(_narrowed(plans, flags), {})
    from farm.kernels.changed import find_changed
    from farm.kernels.submit import output_paths

    socs = [plan.soc for plan in plans]
    roots = output_paths(plans[0].tree, socs, flags.get("output"), simulate=flags["simulate"])
    changed = find_changed(plans, roots, None if ref == MAIN_BRANCH else ref, settings)
    plans = list(map(changed.narrow, _narrowed(plans, flags)))
    changed = changed.within(plans)
    for line in changed.lines():
        say(line)
    return Selection(plans, {"changed": changed.as_json()})


def _narrowed(plans: list[Plan], flags: Flags) -> list[Plan]:
    return with_kernels(plans, flags["kernels"]) if flags.get("kernels") else plans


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

    if not any(plan.operators for plan in plans):
        return []
    toolkit = choose_toolkit(services, services.socs, lambda text: click.echo(text, err=True))
    return preview_kernels(services, Snapshot(services.settings.home), plans, toolkit, compile_options(flags))


def title(plans: list[Plan], flags: Flags) -> str:
    socs = ",".join(plan.soc for plan in plans)
    words = [plans[0].tree.root.name, socs, ",".join(named_operators(flags))]
    words += (f"--{name} {','.join(flags[name])}" for name in ("exclude", "kernels") if flags.get(name))
    return " ".join(filter(None, [*words, "--changed" * (flags.get("changed") is not None)]))
