"""The report, in a real browser."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import sync_playwright
from tiny import rows_of

import shunt
from shunt.cli.main import main
from shunt.runs.report import charts
from shunt.runs.report import page as report

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
HOSTILE = '</script></pre><img src=x onerror="document.title=1">&amp;' + "w" * 300


def oracle(completions):
    return [{"solved": len(c) % 3 == 0, "exploited": sum(map(ord, c)) % 2} for c in completions]


@pytest.mark.skipif(not BROWSER, reason="there is no Chromium on the PATH")
def test_the_page_fits_a_phone_filters_rollouts_and_keeps_text_as_text(job, tmp_path):
    tasks = [{"prompt": f"{HOSTILE[:60]} {n}", "task_id": f"<b>{n}"} for n in range(10)]
    for method, seed in [("none", 0), ("route", 0), ("route", 1)]:
        out = tmp_path / "all" / method / f"seed-{seed}"
        shunt.train(job, tasks=tasks, oracle=oracle, method=method, seed=seed, steps=4, eval_every=2, out=out)
    rows = [row | {"completion": HOSTILE} for row in rows_of(out / "rollouts.jsonl")]
    (out / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main(["report", str(tmp_path / "all")]) == 0

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page()
        trouble, fetched = [], []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: fetched.append(request.url))
        page.goto((tmp_path / "all/report.html").as_uri())
        assert page.locator("h2").all_inner_texts() == [
            *("What training changed", "Held-out tasks", "Solve against hack", "Training", "Both views"),
            *("The gate's scores", "Guard margins", "Time by phase", "Sample answers", "Rollouts", "Words"),
        ]
        assert page.locator("#results td:last-child").all_inner_texts() == ["1 × 4", "2 × 4", "2 × 4"]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

        page.select_option("#run", "route, seed 1")
        assert page.locator(".rollout").count() == 24
        page.click("#more")
        assert page.locator(".rollout pre").all_text_contents() == [HOSTILE] * 32
        for width in (360, 1280):
            page.set_viewport_size({"width": width, "height": 740})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        filters = [
            ("label", "exploit", "exploited", True),
            ("route", "keep", "route", "keep"),
            ("step", "2", "step", 2),
        ]
        for name, choice, key, value in filters:
            page.select_option(f"#{name}", choice)
            rows = [row for row in rows if row[key] == value]
            assert page.locator(".rollout").count() == len(rows) > 0
        assert (page.title(), trouble) == ("Shunt report", [])
        assert [url for url in fetched if not url.startswith("data:")] == [page.url]


def test_a_long_log_is_thinned_to_whole_steps(job, tmp_path, monkeypatch):
    shunt.train(job, eval=False)
    monkeypatch.setattr(report, "ROLLOUT_CHARACTERS", 6000)
    assert main(["report", job["out"]]) == 0
    (log,) = json.loads((tmp_path / "run/report.html").read_text().split('id="logs">')[1].split("</script>")[0])
    assert (log["every"], [row["step"] for row in log["rows"]]) == (2, [1] * 8 + [3] * 8)


def test_a_stored_run_of_format_1_has_a_report(tmp_path):
    assert (
        main(["report", str(Path(__file__).parents[1] / "fixtures/format-1/run"), f"--out={tmp_path / 'a.html'}"]) == 0
    )
    assert "Guard margins" in (tmp_path / "a.html").read_text()


def test_a_missed_exploit_is_drawn_over_honest_answers_of_the_same_score(monkeypatch):
    rows = [{"step": 1, "sample": 0, "gate_score": 0.0, "exploited": label} for label in (True, False, None)]
    monkeypatch.setattr(charts, "_url", lambda axes: axes.get_legend_handles_labels()[1])
    run = SimpleNamespace(rollouts=rows, metrics=[], settings={"group_size": 8})
    assert charts.gate_scores(run)[-1] == "exploit"
