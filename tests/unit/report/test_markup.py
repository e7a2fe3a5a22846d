import pytest

from farm.report.markup import Links, with_code
from tests.journals import journal_of

SCOPE = "ops-math@9.1:ascend910b"


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("Run `a <b>`, or <i>`c`.", "Run <code>a &lt;b&gt;</code>, or &lt;i&gt;<code>c</code>."),
        ("in `main': no `f'", "in `main&#39;: no `f&#39;"),
    ],
)
def test_backticks_become_code_and_all_else_is_escaped(text, html):
    assert with_code(text) == html


@pytest.mark.parametrize(
    ("line", "html"),
    [
        (f"K<1> ({SCOPE}): 1 s before", f'<a href="/b/steps/0">K&lt;1&gt; ({SCOPE})</a>: 1 s before'),
        (
            f"prepare {SCOPE}, since 2026-08-15_0042",
            f'<a href="/b/steps/1">prepare {SCOPE}</a>, since '
            '<a href="/r/2026-08-15_0042">2026-08-15_0042</a>',
        ),
        (
            f"Op ({SCOPE})",
            f'<a href="/b/steps?target=Op&amp;scope=ops-math%409.1%3Aascend910b">Op ({SCOPE})</a>',
        ),
        (f"<Removed> ({SCOPE})", f"&lt;Removed&gt; ({SCOPE})"),
    ],
)
def test_a_line_of_a_nights_notes_links_to_what_it_names(line, html):
    journal = journal_of({"name": "K<1>", "scope": SCOPE}, {"name": f"prepare {SCOPE}", "scope": SCOPE})
    assert Links(journal, pages="/b", run="/r/{}").line(line) == html
