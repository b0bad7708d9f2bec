"""Opens a report as a file in Chromium, and edits the logs that it is made from."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from tiny import rows_of

from shunt.cli.main import main

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PHONE = 390


@contextmanager
def chromium():
    if not BROWSER:
        pytest.skip("there is no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@contextmanager
def reports(browser, tmp_path):
    """Yields a function from run folders to their open report. Each must fit a phone, and run without an error."""
    page, trouble = browser.new_page(viewport={"width": PHONE, "height": 800}), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or trouble.append(request.url))

    def report(*folders):
        out = Path(tempfile.mkdtemp(dir=tmp_path)) / "report.html"
        assert main(["report", *map(str, folders), f"--out={out}"]) == 0
        page.goto(out.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE
        return page

    yield report
    assert page.title().endswith(" · Shunt report") and trouble == []
    page.close()


def listed(page, **filters):
    """The text of each rollout that the filters leave, in the list's order."""
    for name, choice in filters.items():
        page.fill("#search", choice) if name == "search" else page.select_option(f"#{name}", choice)
    page.evaluate("() => { const more = document.getElementById('more'); while (!more.hidden) more.click(); }")
    return page.locator(".rollout .words pre").all_text_contents()


def counts(page):
    """By each row's first words, its cells."""
    rows = "rows => rows.map(row => [...row.cells].map(cell => cell.firstChild.textContent.trim()))"
    return {tag: cells for tag, *cells in page.eval_on_selector_all("#tags tr:has(td)", rows)}


def said(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def rewrite(log, change):
    log.write_text("".join(json.dumps(change(row)) + "\n" for row in rows_of(log)))
