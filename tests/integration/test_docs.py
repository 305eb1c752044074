"""The docs' worked example prints what the page shows, and their links lead somewhere."""

import re
import runpy
import sys

import pytest

from tests.support.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_worked_example_prints_what_the_page_shows(tmp_path, monkeypatch, capsys):
    (_, problem), *steps = re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", (ROOT / "docs/architecture.md").read_text())
    (tmp_path / "small.py").write_text(problem)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "small", raising=False)
    (tmp_path / "steps.py").write_text("\n".join(text for language, text in steps if language == "python"))
    runpy.run_path(str(tmp_path / "steps.py"))
    shown = "".join(text for language, text in steps if language == "text")
    assert capsys.readouterr().out.split() == shown.split()


def anchors(page):
    text = re.sub(r"(?ms)^ *(`{3,}).*?^ *\1$", "", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in re.findall(r"(?m)^#+ (.*)", text)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        file, _, anchor = target.partition("#")
        linked = page.parent / file if file else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), target
