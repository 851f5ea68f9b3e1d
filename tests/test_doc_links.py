"""Every relative link in the README and the docs leads to a file, and to a heading if it names one."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """The ids that GitHub gives the headings. A repeated one gets a number."""
    found = set()
    for heading in re.findall(r"(?m)^#+ +(.+)$", prose(page)):
        anchor = slug = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{slug}-{repeats}"
        found.add(anchor)
    return found


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "b.md").write_text("# It's `pull`\n\n## Keys\n\n## Keys\n\n```sh\n# comment\n```\n")
    page = tmp_path / "a.md"
    page.write_text(
        "# Top\n\n[a](#top) [`b`](b.md#its-pull) [c](b.md#keys-1) [d](https://example.org/x) `e[0](f)`\n"
        "[g](gone.md) [h](#gone) [i](b.md#comment) ![j](gone.png)\n"
    )
    assert broken_links(page) == ["gone.md", "#gone", "b.md#comment", "gone.png"]
