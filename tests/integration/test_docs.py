"""The manual's commands work as they stand in its pages, and its links lead somewhere.

In the pages that are run, an `sh` block holds commands and a `text` block holds lines that the block before
it prints, with `...` for any text. A command that must fail ends with `# exits N`. A `bash` block is not run.
"""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

from tests.harness import FARM, free_port

PROJECT = Path(__file__).parents[2]
QUICKSTART = PROJECT / "docs/quickstart.md"
PAGES = sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/**/*.md")])
FENCE = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")
NEXT_BLOCK = "--- the next block ---"
PORT_IN_THE_PAGES = "6399"


def examples(page):
    """Each `sh` block, with the lines that it should print."""
    found = []
    for language, body in FENCE.findall(page.read_text()):
        if language == "sh":
            found.append((body, []))
        elif language == "text":
            found[-1][1].extend(body.splitlines())
    return found


def checking_exit_codes(commands):
    """Under `bash -e`, the script ends at the first command that exits otherwise than the page says."""
    return re.sub(r"(?m)^(.*?) +# exits (\d+)$", r"code=0; \1 || code=$?; test $code = \2", commands)


def without_ids_and_times(text):
    return re.sub(r"\d{8}-\d{6}-[0-9a-f]{6}|\d{4}-\d\d-\d\d|(\d+ min )?[\d.]+ s\b", "*", text)


def is_printed(line, output):
    pattern = ".*".join(map(re.escape, without_ids_and_times(line).strip().split("...")))
    return any(re.fullmatch(pattern, found.strip()) for found in without_ids_and_times(output).splitlines())


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "name", ["quickstart.md", "how-to/nightly.md", "how-to/pull-request.md", "how-to/set-up-a-farm.md"]
)
def test_the_commands_of_a_page_do_what_it_says(site, name):
    blocks = examples(PROJECT / "docs" / name)
    assert any(lines for _, lines in blocks)
    script = f"echo '{NEXT_BLOCK}'\n".join(checking_exit_codes(commands) for commands, _ in blocks)
    script = script.replace(PORT_IN_THE_PAGES, str(free_port()))
    (folder := site.folder / "empty").mkdir()
    path = f"{Path(FARM).parent}:{site.env['PATH']}"
    shell = site.spawn(
        ["bash", "-ec", f"exec 2>&1\n{script}"], cwd=folder, PATH=path, GIT_CONFIG_GLOBAL=os.devnull
    )
    try:
        shell.wait()
    finally:
        # A script that ends early leaves its Redis and its workers running.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    for (_, lines), output in zip(blocks, shell.stdout.split(NEXT_BLOCK), strict=True):
        assert [line for line in lines if not is_printed(line, output)] == [], output


def test_the_chinese_readme_has_the_quickstarts_commands_and_output():
    assert examples(PROJECT / "README.zh-CN.md") == examples(QUICKSTART)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_every_relative_link_and_anchor_resolves(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    assert [link for link in links if "://" not in link and not resolves(link)] == []
