"""How much longer upstream's command list takes under `farm wrap`, four at a time, than `farm submit`."""

import time

from farm.system.files import remove_tree
from tests.trees import contents

SLOTS = 32


def run_listed(site, entry, callers, *flags, **env):
    """Runs each line of the entry's opc_cmd.sh under `farm wrap`."""
    xargs = ["xargs", "-a", entry.root / "opc_cmd/opc_cmd.sh", "-d", "\n", "-n", 1, "-P", callers, "sh", "-c"]
    return site.start("wrap", *flags, "--", *xargs, **env).wait(patience=3000)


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
