import re
import runpy

import pytest
from markdown_it import MarkdownIt

from tests.helpers import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


@pytest.mark.parametrize("page", ["configuration.md", "python-reference.md"])
def test_the_generated_pages_are_up_to_date(page):
    write = runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"][page]
    assert (ROOT / "docs" / page).read_text(encoding="utf-8") == write(), "Run `make docs`."


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in PAGES:
        html = MarkdownIt().enable("table").render(page.read_text(encoding="utf-8"))
        for link in re.findall(r'(?:href|src)="(?!https?:)([^"]*)"', html):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert not broken


def test_the_code_names_only_pages_that_exist():
    files = [path for folder in ("satlab", "benchmarks") for path in ROOT.glob(f"{folder}/**/*.py")]
    text = "".join(path.read_text(encoding="utf-8") for path in (*files, *ROOT.glob("conf/**/*.*")))
    assert [
        page for page in re.findall(r"docs/[\w-]+\.md", text) if not (ROOT / page).exists()
    ] == []
