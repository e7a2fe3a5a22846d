"""Some repositories read compile options with GNU awk. Under another awk, they go on without them."""

import re
import shutil
import subprocess
from collections.abc import Mapping

from farm.cann.prepare.repository import Role
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.units import SHARED
from farm.errors import InputError

_MATCH_INTO_ARRAY = re.compile(rb"\bmatch\(.*/\s*,\s*\w+\s*\)")


def script_that_awk_fails(state: TreeState) -> str | None:
    scripts = sorted(path for path in state.units.files(SHARED, Role.RULE) if path.endswith(".sh"))
    script = next((path for path in scripts if _MATCH_INTO_ARRAY.search(state.files.text(path))), None)
    return script if script and not _is_able(state.env) else None


def link_gnu_awk(state: TreeState) -> dict[str, str]:
    """The variables that make `awk` mean GNU awk, if that is needed."""
    if not (script := script_that_awk_fails(state)):
        return {}
    if not (gawk := shutil.which("gawk", path=state.env.get("PATH"))):
        raise InputError(
            f"{state.tree.root / script} needs GNU awk, and would lose the compile options with this host's "
            "awk. Install it: sudo apt install gawk"
        )
    link = state.tree.build / ".farm-programs/awk"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(gawk)
    return {"PATH": f"{link.parent}:{state.env.get('PATH', '')}"}


def _is_able(env: Mapping[str, str]) -> bool:
    command = ["sh", "-c", """awk 'BEGIN { match("a", /a/, found) }'"""]
    return not subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True).returncode
