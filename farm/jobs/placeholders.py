"""Fills in `{name}`. All other braces stay as they are, so that shell, awk and JSON need little care."""

import re
from collections.abc import Mapping

NAME = r"[A-Za-z_][A-Za-z0-9_-]*"
# What each needs in order to have a value.
BUILT_IN = {
    **dict.fromkeys(("file", "dir", "stem"), "the key `each`"),
    "cores": "the key `cores`",
    "device": "the key `devices`, and works only in `command` and `env`",
    "sandbox": "to be in `command`, `env` or `fingerprint`; other paths start at the sandbox anyway",
}
_BRACES = re.compile(rf"\{{(?P<literal>\{{{NAME}\}})\}}|(?<!\$)\{{(?P<name>{NAME})\}}")


def substitute(template: str, values: Mapping[str, str]) -> str:
    """One pass, so that a value is never searched for placeholders. An unknown one is a KeyError."""
    return _BRACES.sub(lambda found: found["literal"] or values[found["name"]], template)
