"""What a night is to do: all of its file, or the part that `--only` names."""

import contextlib
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from farm.errors import InputError, suggestion
from farm.jobs.job import Job
from farm.jobs.listing import describe_jobs, jobs_json
from farm.jobs.load import NoMatch, load_jobs, matching, with_awaited
from farm.nightly.config import Nightly, TreeConfig
from farm.nightly.rounds import Round, rounds_of
from farm.publish.locks import OUTPUT_FOLDERS
from farm.system.text import counted


@dataclass(frozen=True)
class NightWork:
    # Each has only the SOCs that are to be built, and a package only if that is to be made.
    rounds: list[Round]
    # As the job files were before any tree was prepared.
    jobs: dict[Path, list[Job]]
    load: Callable[[Path], list[Job]]
    only: Sequence[str] = ()

    @property
    def trees(self) -> list[TreeConfig]:
        """Each with only the SOCs and toolkits that are to be built."""
        trees = []
        for _, grouped in groupby(self.rounds, lambda one: one.tree.label):
            rounds = list(grouped)
            tree = rounds[0].tree
            part = {
                "socs": list(dict.fromkeys(soc for one in rounds for soc in one.socs)),
                "toolkits": [name for name in tree.toolkits if any(one.toolkit == name for one in rounds)],
                "package": tree.package if any(one.has_package for one in rounds) else None,
            }
            trees.append(tree.model_copy(update=part))
        return trees

    @property
    def all_jobs(self) -> list[Job]:
        return [job for jobs in self.jobs.values() for job in jobs]

    @property
    def toolkits(self) -> set[str]:
        return set(
            filter(None, [*(one.toolkit for one in self.rounds), *(job.toolkit for job in self.all_jobs)])
        )

    def jobs_now(self, file: Path) -> list[Job]:
        jobs = self.load(file)
        if self.only:
            names = [job.name for job in jobs]
            jobs = with_awaited(jobs, {name for pattern in self.only for name in matching(pattern, names)})
            have = {*names, *(name for one in self.rounds for name in one.steps)}
            if lacking := sorted({name for job in jobs for name in job.after} - have):
                raise InputError(
                    f"{file} now waits for {lacking[0]}, which --only has left out. Run it again."
                )
        return jobs

    def may_have_tests_in(self, tree: TreeConfig) -> bool:
        """Whether a job file, or an input of its jobs, lies in the tree. A file with no jobs yet may."""
        top = tree.folder.resolve()
        folders = {job.file.parent / os.path.dirname(path) for job in self.all_jobs for path in job.inputs}
        folders |= {file.parent for file in self.jobs}
        return not all(self.jobs.values()) or any(folder.resolve().is_relative_to(top) for folder in folders)

    def stale_input_warnings(self, jobs: Sequence[Job]) -> Iterator[str]:
        """Warns of inputs that lie in an output root, and so hold the kernels of an earlier build."""
        roots = {
            os.path.realpath(one.tree.folder / name): one.steps[0]
            for one in reversed(self.rounds)
            for name in OUTPUT_FOLDERS
        }
        # Jobs with the same patterns share their inputs.
        for job in {id(job.inputs): job for job in reversed(jobs)}.values():
            folders = {
                os.path.realpath(job.file.parent / one) for one in set(map(os.path.dirname, job.inputs))
            }
            above = {str(parent) for folder in folders for parent in (Path(folder), *Path(folder).parents)}
            if found := sorted(above & roots.keys()):
                yield (
                    f"{job.file}: job {job.name!r} has inputs in {found[0]}, which holds an earlier build's "
                    f'kernels. To get tonight\'s, write after = ["{roots[found[0]]}"].'
                )

    def as_json(self) -> dict[str, Any]:
        return {
            "trees": [tree.model_dump() | {"name": tree.label} for tree in self.trees],
            "jobs": jobs_json(self.all_jobs),
        }

    def as_text(self) -> str:
        lines = [line for one in self.rounds for line in _describe(one)]
        lines += map(describe_jobs, self.jobs.values())
        cells = counted(sum(len(one.socs) for one in self.rounds), "cell")
        return "\n".join([*lines, f"{cells} and {counted(len(self.all_jobs), 'job')}. Nothing was run."])


def load_work(
    nightly: Nightly, only: Sequence[str], leave_out: Sequence[Path], *, is_dry_run: bool
) -> NightWork:
    rounds = [one for tree in nightly.tree for one in rounds_of(tree)]
    steps = [name for one in rounds for name in one.steps]
    load = partial(load_jobs, leave_out=leave_out, night_steps=steps)
    jobs: dict[Path, list[Job]] = {path: [] for path in map(Path, nightly.jobs)}
    # A tree's command may yet make the files. But a list of the jobs cannot wait for that.
    may_wait = any(tree.prepare or tree.command for tree in nightly.tree) and not (only or is_dry_run)
    for path in jobs:
        with contextlib.suppress(*([NoMatch] if may_wait else [])):
            jobs[path] = load(path)
    whole = NightWork(rounds, jobs, load)
    return _part(whole, only) if only else whole


def _describe(one: Round) -> Iterator[str]:
    tree = one.tree
    limits = [f"only {', '.join(tree.ops)}"] * bool(tree.ops)
    limits += [f"without {', '.join(tree.exclude)}"] * bool(tree.exclude)
    limits += [f"toolkit {one.toolkit}"] * bool(one.toolkit)
    for soc in one.socs:
        if words := one.expand_command(tree.command or tree.prepare, soc):
            yield f"{'command' if tree.command else 'prepare'} {one.scope(soc)}: {shlex.join(words)}"
        yield f"{one.kernels_step(soc)}: {'; '.join([tree.path, *limits])}"
    if one.has_package and tree.package:
        yield f"{one.package_step}: {shlex.join(one.expand_command(tree.package, one.socs[0]))}"


def _part(whole: NightWork, only: Sequence[str]) -> NightWork:
    """What is named, and all that it waits for."""
    meanings: dict[str, list[str]] = defaultdict(list)
    for one in whole.rounds:
        for name in one.steps:
            meanings[name].append(name)
        for label in (one.tree.label, one.label):
            meanings[label] += one.steps
            for soc in one.socs:
                meanings[f"{label}:{soc}"] += (
                    one.steps if one.tree.is_packaged_by_soc else [one.kernels_step(soc)]
                )
    for job in whole.all_jobs:
        meanings[job.name].append(job.name)
    wanted: set[str] = set()
    for pattern in only:
        if not (found := matching(pattern, meanings)):
            fix = suggestion(pattern, meanings) or " List them with --dry-run."
            raise InputError(f"The night has no tree, cell or job that matches {pattern!r}.{fix}")
        wanted.update(name for one in found for name in meanings[one])
    jobs = {file: chosen for file, jobs in whole.jobs.items() if (chosen := with_awaited(jobs, wanted))}
    wanted |= {name for chosen in jobs.values() for job in chosen for name in job.after}
    rounds = []
    for one in whole.rounds:
        is_wanted = one.package_step in wanted
        if socs := [soc for soc in one.socs if is_wanted or one.kernels_step(soc) in wanted]:
            # A command makes its package whether or not anybody wants it.
            rounds.append(replace(one, socs=socs, has_package=is_wanted or bool(one.tree.command)))
    return NightWork(rounds, jobs, whole.load, only)
