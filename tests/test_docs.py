"""Every link, picture and anchor in the README and the docs leads somewhere."""

import re
import runpy
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def links_of(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    return [link for token in inline if (link := token.attrGet("href") or token.attrGet("src"))]


def anchors_of(page):
    """As GitHub makes them from headings. A repeated one gets -1, -2 and so on."""
    tokens, counts = tokens_of(page), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            counts[re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")] += 1
    return {f"{anchor}-{n}" if n else anchor for anchor, count in counts.items() for n in range(count)}


def resolves(link, page):
    url = urlsplit(link)
    if url.scheme:  # The tests use no network.
        return True
    target = page.parent / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or unquote(url.fragment) in anchors_of(target))


def broken_links(page):
    return [link for link in links_of(page) if not resolves(link, page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_the_readme_links_every_page():
    assert {ROOT / urlsplit(link).path for link in links_of(PAGES[0])} >= set(PAGES[1:])


def test_the_results_page_shows_the_committed_runs():
    script = runpy.run_path(str(ROOT / "benchmarks/results.py"))
    rows = script["read"]()
    assert script["page_with"](rows) == script["PAGE"].read_text("utf-8")
    assert script["page_with"](rows[1:]) != script["page_with"](rows)


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `a.b`, and c\n\n```\n# comment\n```\n\n[fine](page.md#ab-and-c) [no heading](#comment)\n"
        "![no file](gone.svg)\n\n| table |\n| --- |\n| [no page](gone.md) |\n"
    )
    assert broken_links(page) == ["#comment", "gone.svg", "gone.md"]
