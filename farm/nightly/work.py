"""What a night is to do: all of its file, or the part that `--only` names."""

import contextlib
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from farm.errors import InputError, suggestion
from farm.jobs.job import Job
from farm.jobs.listing import describe_jobs, jobs_json
from farm.jobs.load import NoMatch, load_jobs, matching, with_awaited
from farm.nightly.config import Nightly, TreeConfig
from farm.publish.locks import OUTPUT_FOLDERS
from farm.system.text import counted


@dataclass(frozen=True)
class NightWork:
    # Each has only the SOCs that are to be built, and a `package` only if that is to run.
    trees: list[TreeConfig]
    # As the job files were before any tree was prepared.
    jobs: dict[Path, list[Job]]
    load: Callable[[Path], list[Job]]
    only: Sequence[str] = ()

    @property
    def all_jobs(self) -> list[Job]:
        return [job for jobs in self.jobs.values() for job in jobs]

    @property
    def toolkits(self) -> set[str]:
        return set(
            filter(None, [*(tree.toolkit for tree in self.trees), *(job.toolkit for job in self.all_jobs)])
        )

    def jobs_now(self, file: Path) -> list[Job]:
        jobs = self.load(file)
        if self.only:
            names = [job.name for job in jobs]
            jobs = with_awaited(jobs, {name for pattern in self.only for name in matching(pattern, names)})
            have = {*names, *(name for tree in self.trees for name in _steps_of(tree))}
            if lacking := sorted({name for job in jobs for name in job.after} - have):
                raise InputError(
                    f"{file} now waits for {lacking[0]}, which --only has left out. Run it again."
                )
        return jobs

    def stale_input_warnings(self, jobs: Sequence[Job]) -> Iterator[str]:
        """Warns of inputs that lie in an output root, and so hold the kernels of an earlier build."""
        roots = {os.path.realpath(t.folder / name): t for t in self.trees for name in OUTPUT_FOLDERS}
        # Jobs with the same patterns share their inputs.
        for job in {id(job.inputs): job for job in reversed(jobs)}.values():
            folders = {
                os.path.realpath(job.file.parent / one) for one in set(map(os.path.dirname, job.inputs))
            }
            above = {str(parent) for folder in folders for parent in (Path(folder), *Path(folder).parents)}
            if found := sorted(above & roots.keys()):
                tree = roots[found[0]]
                yield (
                    f"{job.file}: job {job.name!r} has inputs in {found[0]}, which holds an earlier build's "
                    f'kernels. To get tonight\'s, write after = ["kernels {tree.label}:{tree.socs[0]}"].'
                )

    def as_json(self) -> dict[str, Any]:
        return {
            "trees": [tree.model_dump() | {"name": tree.label} for tree in self.trees],
            "jobs": jobs_json(self.all_jobs),
        }

    def as_text(self) -> str:
        lines = []
        for tree in self.trees:
            limits = [f"only {', '.join(tree.ops)}"] * bool(tree.ops)
            limits += [f"without {', '.join(tree.exclude)}"] * bool(tree.exclude)
            limits += [f"toolkit {tree.toolkit}"] * bool(tree.toolkit)
            for soc in tree.socs:
                lines += [f"prepare {tree.label}:{soc}: {shlex.join(tree.prepare_for(soc))}"] * bool(
                    tree.prepare
                )
                lines.append(f"kernels {tree.label}:{soc}: {'; '.join([tree.path, *limits])}")
            lines += [f"package {tree.label}: {shlex.join(tree.package or [])}"] * bool(tree.package)
        lines += map(describe_jobs, self.jobs.values())
        cells = counted(sum(len(tree.socs) for tree in self.trees), "cell")
        return "\n".join([*lines, f"{cells} and {counted(len(self.all_jobs), 'job')}. Nothing was run."])


def load_work(
    nightly: Nightly, only: Sequence[str], leave_out: Sequence[Path], *, is_dry_run: bool
) -> NightWork:
    steps = [name for tree in nightly.tree for name in _steps_of(tree)]
    load = partial(load_jobs, leave_out=leave_out, night_steps=steps)
    jobs: dict[Path, list[Job]] = {path: [] for path in map(Path, nightly.jobs)}
    # A prepare command may yet make the files. But a list of the jobs cannot wait for that.
    may_wait = any(tree.prepare for tree in nightly.tree) and not (only or is_dry_run)
    for path in jobs:
        with contextlib.suppress(*([NoMatch] if may_wait else [])):
            jobs[path] = load(path)
    whole = NightWork(nightly.tree, jobs, load)
    return _part(whole, only) if only else whole


def _steps_of(tree: TreeConfig) -> list[str]:
    return [f"kernels {tree.label}:{soc}" for soc in tree.socs] + [f"package {tree.label}"] * bool(
        tree.package
    )


def _part(whole: NightWork, only: Sequence[str]) -> NightWork:
    """What is named, and all that it waits for."""
    meanings = {name: [name] for tree in whole.trees for name in _steps_of(tree)}
    meanings |= {f"{t.label}:{soc}": [f"kernels {t.label}:{soc}"] for t in whole.trees for soc in t.socs}
    meanings |= {tree.label: _steps_of(tree) for tree in whole.trees}
    for job in whole.all_jobs:
        meanings.setdefault(job.name, []).append(job.name)
    wanted: set[str] = set()
    for pattern in only:
        if not (found := matching(pattern, meanings)):
            fix = suggestion(pattern, meanings) or " List them with --dry-run."
            raise InputError(f"The night has no tree, cell or job that matches {pattern!r}.{fix}")
        wanted.update(name for one in found for name in meanings[one])
    jobs = {file: chosen for file, jobs in whole.jobs.items() if (chosen := with_awaited(jobs, wanted))}
    wanted |= {name for chosen in jobs.values() for job in chosen for name in job.after}
    trees = []
    for tree in whole.trees:
        packages = f"package {tree.label}" in wanted
        if socs := [soc for soc in tree.socs if packages or f"kernels {tree.label}:{soc}" in wanted]:
            trees.append(
                tree.model_copy(update={"socs": socs, "package": tree.package if packages else None})
            )
    return NightWork(trees, jobs, whole.load, only)
