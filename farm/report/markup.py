"""Turns the plain text of messages and notes into HTML, with code and links. All else is escaped."""

import re
from collections.abc import Callable
from functools import cached_property
from urllib.parse import urlencode

from markupsafe import Markup, escape

from farm.journal import UNSUCCESSFUL, Journal
from farm.store.journals import BUILD_ID, RUN_NAME
from farm.system.text import printable

# A linker quotes a name as `name', so two of those must not count as one piece of code.
_CODE = re.compile(r"(?<![\w`])`([^`\s](?:[^`\n]*[^`\s])?)`(?![\w`])")
_BUILD = re.compile(rf"(?<![\w/-])({BUILD_ID.pattern})(?![\w/-])")
_RUN = re.compile(rf"(?<![\w/-])({RUN_NAME.pattern})(?![\w/-])")
# Where the name of a step or an operator can end, in a line that starts with one.
_END_OF_NAME = re.compile(r"(?<=\))|(?=[:,;] )|$")


def with_code(text: str, plain: Callable[[str], Markup] = escape) -> Markup:
    return _marked(printable(text), _CODE, Markup("<code>{}</code>").format, plain)


def with_build_links(text: str) -> Markup:
    def plain(part: str) -> Markup:
        return _marked(part, _BUILD, lambda build: _link(f"/builds/{build}", build))

    return with_code(text, plain)


class Links:
    """Finds the runs, steps and operators in a night's notes by their names, which every release has kept."""

    def __init__(self, journal: Journal, *, pages: str = "", run: str = "") -> None:
        """`pages` is the address of the build's pages. `run` is that of a run, with {} for its name."""
        self._journal, self._pages, self._run = journal, pages, run

    def title(self, text: str) -> Markup:
        return with_code(text, self._with_runs)

    def line(self, text: str) -> Markup:
        for end in reversed([found.start() for found in _END_OF_NAME.finditer(text)]):
            if address := self._addresses.get(text[:end]):
                return _link(address, printable(text[:end])) + self.title(text[end:])
        return self.title(text)

    def _with_runs(self, text: str) -> Markup:
        return (
            _marked(text, _RUN, lambda name: _link(self._run.format(name), name))
            if self._run
            else escape(text)
        )

    @cached_property
    def _addresses(self) -> dict[str, str]:
        """A file has no page for a step, but it has a place for each one that has failed."""
        steps, found = self._journal.steps.values(), {}
        for target, scope in {(step.target, step.scope) for step in steps if self._pages}:
            query = urlencode({"target": target, "scope": scope}, errors="replace")
            found[f"{target} ({scope})"] = f"{self._pages}/steps?{query}"
        for step in (step for step in steps if self._pages or step.state in UNSUCCESSFUL):
            name = step.name if step.name.endswith(f" {step.scope}") else f"{step.name} ({step.scope})"
            found[name] = f"{self._pages}/steps/{step.number}" if self._pages else f"#failed-{step.number}"
        return found


def _link(address: str, text: str) -> Markup:
    return Markup('<a href="{}">{}</a>').format(address, text)


def _marked(
    text: str,
    pattern: re.Pattern[str],
    mark: Callable[[str], Markup],
    plain: Callable[[str], Markup] = escape,
) -> Markup:
    """Each match is replaced by `mark` of its first group."""
    parts, position = [], 0
    for found in pattern.finditer(text):
        parts += [plain(text[position : found.start()]), mark(found[1])]
        position = found.end()
    return Markup().join([*parts, plain(text[position:])])
