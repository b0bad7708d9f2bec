"""The README and the docs: every link leads somewhere, every command parses, and tables agree with the code."""

import re
import runpy
import shlex
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import shunt
from shunt.cli.main import build_parser

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
@pytest.mark.slow
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_the_readme_links_every_page():
    assert {ROOT / urlsplit(link).path for link in links_of(PAGES[0])} >= set(PAGES[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_only_flags_that_exist(page):
    fenced = "".join(token.content for token in tokens_of(page) if token.info in ("sh", "bash"))
    parser = build_parser()
    for line in re.findall(r"^(?:\.venv/bin/)?shunt (.*)", fenced.replace("\\\n", ""), re.M):
        assert parser.parse_known_args(shlex.split(line, comments=True))[1] == [], line


def test_the_methods_example_is_what_the_guard_returns():
    table = re.findall(r"^\| (?:correct|wrong|hack).*", (ROOT / "docs/explanation/method.md").read_text("utf-8"), re.M)
    answers, *numbers = zip(*(row.replace("−", "-").strip("| ").split(" | ") for row in table), strict=True)
    rewards, _, safe, advantages = ([float(cell) for cell in column] for column in numbers)
    guard = shunt.Guard(monitor=lambda completions: ["flagged" in text for text in completions])
    found = guard(["a task"] * 4, answers, rewards)
    assert (found.rewards, found.advantages) == (safe, advantages)


def test_the_reference_of_settings_is_what_the_code_gives():
    script = runpy.run_path(str(ROOT / "docs/reference/settings.py"))
    assert (page := script["PAGE"].read_text("utf-8")) == script["page"]()
    assert sorted(re.findall(r"^\| `(\w+)` \|", page, re.M)) == sorted(shunt.Config.model_fields)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_uses_the_fields_words(page):
    prose = " ".join(one.content for token in tokens_of(page) for one in token.children or () if one.type == "text")
    assert re.findall(r"\b(?:graders?(?![.\w])|pays?|paid|unpaid|false alarms?|answer keys?)\b", prose) == []


def test_the_results_show_the_committed_runs():
    script = runpy.run_path(str(ROOT / "benchmarks/results.py"))
    rows = script["read"]()
    for page in script["PAGES"]:
        assert script["page_with"](page, rows) == page.read_text("utf-8") != script["page_with"](page, rows[::2])


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `a.b`, and c\n\n```\n# comment\n```\n\n[fine](page.md#ab-and-c) [no heading](#comment)\n"
        "![no file](gone.svg)\n\n| table |\n| --- |\n| [no page](gone.md) |\n"
    )
    assert broken_links(page) == ["#comment", "gone.svg", "gone.md"]
