"""What `farm wrap` gains for a command that makes few calls at a time."""

import time

from farm.system.removal import remove_tree
from tests.bench.rig import Row, fresh_site, unpacked
from tests.projects.project import Project, project_toolkit
from tests.trees import contents

SLOTS = 32


def run_listed(site, entry, callers, *flags, **env):
    """Runs each line of the entry's opc_cmd.sh under `farm wrap`."""
    xargs = ["xargs", "-a", entry.root / "opc_cmd/opc_cmd.sh", "-d", "\n", "-n", 1, "-P", callers, "sh", "-c"]
    return site.start("wrap", *flags, "--", *xargs, **env).wait(patience=3000)


def rows():
    with unpacked("cv-ascend950", "--with-commands") as (site, entry):
        wrapped, submitted = measure(site, entry)
    result = f"{wrapped / submitted:.2f} ({wrapped:.1f} s over {submitted:.1f} s)"
    yield Row(
        "ops-cv by `xargs -P 4` under `wrap`, over `submit`", result, "at most 2", wrapped <= 2 * submitted
    )

    with fresh_site() as site:
        toolkit = project_toolkit(site).source(site)
        project = Project(
            site, toolkit, "staged", operators=dict.fromkeys(("add", "mul", "sub"), 4), seconds=6
        )
        project.settings["jobs"] = 1
        alone, expected = _timed(project.own_kernels), project.kernels
        wrapped = _timed(project.wrap, "-j", 12)
        assert project.kernels == expected
    title = "12 calls of `opc` of 6 s, one at a time: under `wrap -j 12`, over the project's own time"
    yield Row(
        title,
        f"{wrapped / alone:.2f} ({wrapped:.1f} s over {alone:.1f} s)",
        "at most 0.33",
        wrapped <= alone / 3,
    )


def measure(site, entry):
    """The seconds of `wrap` and of `submit`, each with a cold cache. Unpack the entry --with-commands."""
    entry.control(seconds=2)
    kernels = entry.root / entry.soc
    wrap_seconds = _timed(run_listed, site, entry, 4, "-j", SLOTS, FARM_HOME=site.folder / "wrap-home")
    wrapped = contents(kernels)
    remove_tree(kernels)
    submit = ["submit", "--tree", entry.tree, "-j", SLOTS]
    submit_seconds = _timed(site.farm, *submit, FARM_HOME=site.folder / "submit-home")
    entry.check()
    assert contents(kernels) == wrapped
    return wrap_seconds, submit_seconds


def _timed(function, *args, **env):
    start = time.monotonic()
    function(*args, **env)
    return time.monotonic() - start
