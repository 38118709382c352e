"""The README and the pages under docs/ hang together."""

import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCED.sub("", page.read_text())


def links(page):
    """The file and the anchor of each relative link or image."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if not re.match(r"\w+:", target):
            name, _, anchor = target.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    """Those that GitHub gives the headings; it numbers a repeated one from 1."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    names = Counter(re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings)
    return {*names, *(f"{name}-{i}" for name, count in names.items() for i in range(1, count))}


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_every_link_resolves(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in set(links(page))
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    assert PAGES
    assert set(PAGES) - {file for file, _ in links(README)} == set()


def c_blocks(page):
    return [text for language, text in FENCED.findall(page.read_text()) if language == "c"]


def test_the_readme_shows_the_summing_example():
    assert c_blocks(README) == [(ROOT / "examples/summing.c").read_text()]


def test_the_page_on_collectives_shows_their_example():
    assert c_blocks(ROOT / "docs/collectives.md") == [(ROOT / "examples/collectives.c").read_text()]


def test_the_tutorial_shows_the_whole_first_example():
    shown = "\n".join(c_blocks(ROOT / "docs/first-job.md"))
    assert shown == (ROOT / "examples/first.c").read_text()
