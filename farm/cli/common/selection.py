"""Turns the selection and debugging flags into plans and compile options."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from farm.cann.compiler.debug_flags import debug_flags
from farm.cann.plan.plan import Plan
from farm.cann.tree import find_root
from farm.cli.common.options import MAIN_BRANCH, Flags, say
from farm.kernels.planning import SelectedPlans, plan_for_building, plan_selection, preview_selection
from farm.kernels.request import Preparing, Request
from farm.kernels.selection import Selection
from farm.settings import Settings
from farm.system.text import listed

# A plain `farm plan` needs none of these, and they take a while to import.
if TYPE_CHECKING:
    from farm.kernels.cache_preview import KernelPreview
    from farm.kernels.steps import CompileOptions
    from farm.services import Services


def request_from(flags: Flags) -> Request:
    ref = flags.get("changed")
    return Request(
        root=find_root(flags["tree"] or Path()),
        socs=flags["soc"],
        patterns=[*flags.get("operators", ()), *flags["ops"]],
        exclude=flags.get("exclude", ()),
        kernels=flags.get("kernels", ()),
        dtypes=flags.get("dtype", ()),
        is_for_changes=ref is not None,
        since=None if ref == MAIN_BRANCH else ref,
        output=flags.get("output"),
        simulate=flags.get("simulate", False),
        flags=_compiler_flags(flags) if "sanitizer" in flags else {},
    )


def build_request_from(flags: Flags) -> Request:
    unless_told: Preparing = "if unprepared" if flags["allow_stale"] else "unless others did"
    told: dict[bool | None, Preparing] = {True: "always", False: "never", None: unless_told}
    return replace(request_from(flags), preparing=told[flags.get("prepare")])


def selection_as_it_is(flags: Flags, settings: Settings) -> tuple[Selection, str]:
    """For a command that never prepares. With it comes a warning if the tree lacks some operators."""
    selection = Selection(request_from(flags), settings)
    if selection.request.patterns:
        selection.refuse_unconfigured()
    lacking = selection.describe_unconfigured()
    return selection, lacking and f"{lacking} `farm prepare` does that."


def select(flags: Flags, settings: Settings) -> tuple[Selection, SelectedPlans]:
    selection, warning = selection_as_it_is(flags, settings)
    selected = plan_selection(selection)
    selected.warnings += filter(None, [warning])
    return selection, shown(selected)


def select_as_a_build_would(flags: Flags, settings: Settings) -> tuple[Selection, SelectedPlans]:
    """It changes nothing. It says what a build would prepare, and has that under `prepare` in the JSON."""
    from farm.kernels.prepare import needed_preparation

    selection = Selection(build_request_from(flags), settings)
    preparation = needed_preparation(selection)
    selected = shown(preview_selection(selection) if preparation else plan_for_building(selection))
    selection.state.files.save_memo()
    selected.extra_json["prepare"] = None
    if preparation:
        what, why = preparation.what, preparation.why
        say(f"A build will first prepare {selection.request.root}: farm will {what}. {why}")
        selected.extra_json["prepare"] = {"what": what, "why": why, "unplanned": selected.unplanned}
    if selected.unplanned:
        say(f"The kernels of {listed(selected.unplanned)} are not known until then.")
    return selection, selected


def shown(selected: SelectedPlans) -> SelectedPlans:
    """With --changed, it says why each operator is selected."""
    for line in (*selected.lines, *(f"warning: {text}" for text in selected.warnings)):
        say(line)
    return selected


def _compiler_flags(flags: Flags) -> dict[str, str]:
    names = (
        "sanitizer",
        "oom",
        "debug",
        "dump_cce",
        "op_debug_config",
        "kernel_template_input",
        "tiling_key",
    )
    return debug_flags(**{name: flags[name] for name in names})


def compile_options(flags: Flags) -> "CompileOptions":
    from farm.kernels.steps import CompileOptions

    return CompileOptions(
        flags=_compiler_flags(flags),
        cache="refresh" if flags.get("no_cache") else "use",
        allow_stale=flags.get("allow_stale", False),
        publishes_parts=bool(flags.get("output")),
    )


def services_for(plans: list[Plan], flags: Flags, settings: Settings) -> "Services":
    from farm.services import Services

    return Services(settings, [plan.soc for plan in plans], simulate=flags["simulate"])


def preview_cache(
    services: "Services", selection: Selection, selected: SelectedPlans, flags: Flags
) -> list["KernelPreview"]:
    from farm.kernels.cache_preview import preview_kernels
    from farm.kernels.toolkit_choice import choose_toolkit
    from farm.store.snapshot import Snapshot

    if not any(plan.operators for plan in selected.plans):
        return []
    toolkit = choose_toolkit(services, services.socs, lambda text: click.echo(text, err=True))
    snapshot, options = Snapshot(services.settings.home), compile_options(flags)
    will_prepare = bool(selected.extra_json.get("prepare"))
    return preview_kernels(
        services, snapshot, selected.plans, toolkit, options, selection.state, will_prepare=will_prepare
    )


def title(root: Path, socs: Sequence[str], flags: Flags) -> str:
    words = [root.name, ",".join(socs), ",".join([*flags.get("operators", ()), *flags["ops"]])]
    words += (
        f"--{name} {','.join(flags[name])}" for name in ("exclude", "kernels", "dtype") if flags.get(name)
    )
    return " ".join(filter(None, [*words, "--changed" * (flags.get("changed") is not None)]))
