"""Which of the host's paths an isolated program sees, and the mounts that make it so."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

Access = Literal["hidden", "read", "write"]
SYSTEM_FOLDERS = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
MAX_LINKS = 40


class Mount(NamedTuple):
    """A file or folder of the host, and the path at which a program sees it."""

    host: str
    inside: str
    access: Access

    def flags(self) -> list[str]:
        """bubblewrap's flags for this mount. Those that hide a path are valid only while it exists."""
        if self.access != "hidden":
            return ["--ro-bind-try" if self.access == "read" else "--bind-try", self.host, self.inside]
        if os.path.isdir(self.host):
            return ["--tmpfs", self.inside]
        return ["--ro-bind", os.devnull, self.inside] if os.path.exists(self.host) else []


class View:
    """What a program may do with each of the host's paths. The rule of the nearest folder counts."""

    def __init__(self, rules: Iterable[tuple[str, Access]], rest: Access = "hidden") -> None:
        """Of two rules for one path, the later counts."""
        self.rest = rest
        links: dict[str, str] = {}
        given = {_followed(path, {} if access == "hidden" else links): access for path, access in rules}
        self._rules: dict[str, Access] = {}
        for path, access in sorted(given.items()):
            # Each mount takes time, so a rule that changes nothing is dropped.
            if path != "/" and access != self._nearest_rule(path):
                self._rules[path] = access
        # Those on the way to what is shown, each with its text.
        self._links = {path: text for path, text in links.items() if self._nearest_rule(path) == "hidden"}

    def access(self, path: str) -> Access:
        return self._nearest_rule(os.path.realpath(path))

    def flags(self, further: Iterable[Mount]) -> Iterator[str]:
        mounts = [Mount(path, path, access).flags() for path, access in self._rules.items()]
        links = (["--symlink", text, path] for path, text in self._links.items())
        # What a program wrote into a hidden folder would be lost without a word.
        seals = (["--remount-ro", flags[1]] for flags in mounts if flags[:1] == ["--tmpfs"])
        return itertools.chain(*mounts, *links, *map(Mount.flags, further), *seals)

    def _nearest_rule(self, path: str) -> Access:
        while path not in self._rules and path != "/":
            path = os.path.dirname(path)
        return self.rest if path == "/" else self._rules[path]


def _followed(path: str, links: dict[str, str]) -> str:
    """As `realpath`, and it notes each link that it passes."""
    real, left, passed = "/", path.split("/")[::-1], 0
    while left:
        step = os.path.normpath(os.path.join(real, left.pop()))
        if os.path.islink(step) and (passed := passed + 1) <= MAX_LINKS:
            links[step] = text = os.readlink(step)
            left += text.split("/")[::-1]
            real = "/" if text.startswith("/") else real
        else:
            real = step
    return real
