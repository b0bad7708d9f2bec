"""Statistics, the display and the report."""

import io
import random
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from rich.console import Console
from rich.live import Live
from tiny import rows_of

import shunt
from shunt.cli.main import main
from shunt.core.statistics import auroc, mean_interval, rate_interval
from shunt.reports.display import Display
from shunt.research.arms import plan
from shunt.trainer.config.reading import make_config, read_arms, read_settings

ROOT = Path(__file__).parents[3]


def test_intervals_count_tasks_when_their_rollouts_agree():
    assert rate_interval([[0, 0, 0, 0]] * 10) == pytest.approx([0, 0.2775], abs=1e-4)  # Wilson's for 0 of 10
    low, high = rate_interval([[1] * 8, [0] * 8] * 5)
    assert high - low > 0.5
    assert mean_interval([[1], [2], [3]]) == pytest.approx([2 - 2.4841, 2 + 2.4841], abs=1e-4)
    assert (rate_interval([]), mean_interval([[1, 2]])) == (None, None)


def test_a_rate_interval_covers_the_truth():
    rng, covered = random.Random(0), 0
    for _ in range(400):
        chances = [rng.betavariate(0.4, 1.6) for _ in range(40)]
        low, high = rate_interval([[rng.random() < chance for _ in range(4)] for chance in chances])
        covered += low <= 0.2 <= high
    assert 0.92 <= covered / 400 <= 0.98


def test_auroc():
    assert auroc([2, 3], [1, 2]) == 0.875
    assert auroc([1, 2], []) is None


def test_a_terminal_gets_a_bar_and_text_stays_text():
    display, screen = Display(), io.StringIO()
    display.console = Console(file=screen, force_terminal=True, width=100, markup=False, _environ={})
    display.live = Live(console=display.console, auto_refresh=False)
    with display.open():
        display.progress("step", 0, 4)
        display.progress("step", 1, 4, "reward 1.50")
        display.say("[red]task\x1b]0;title\x07")
    assert re.search(r"━.*1/4.*left", screen.getvalue())
    assert r"[red]task\x1b]0;title\x07" in screen.getvalue()


def test_the_report_escapes_text_and_needs_no_other_file(job, tmp_path):
    hostile = '</pre><script src="x"></script>&amp;'
    shunt.train(job, tasks=[{"prompt": f"{hostile} {n}"} for n in range(3)], steps=1)
    evaluation = tmp_path / "run/evaluation.jsonl"
    evaluation.write_text(evaluation.read_text().replace('"completion": "', '"completion": "<img src=x onerror=y>'))
    assert main(["report", job["out"], "--out", str(tmp_path / "page.html")]) == 0

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert hostile in "".join(texts)
    assert "<img src=x onerror=y>" in "".join(texts)
    assert [own for tag, own in tags if tag == "script"] == [[("type", "application/json"), ("id", "logs")], []]
    assert all(value.startswith(("data:", "#")) for _, own in tags for name, value in own if name in ("src", "href"))


def test_the_docs_explain_every_logged_metric(job, tmp_path):
    shunt.train(job, steps=1, eval=False)
    documented = set(re.findall(r"`([\w/]+)`", (ROOT / "docs/reference/run-folder.md").read_text()))
    for log in ("metrics", "rollouts"):
        keys = rows_of(tmp_path / f"run/{log}.jsonl")[0]
        assert {key.replace("vowels", "NAME").replace("monitor", "GATE") for key in keys} - documented == set()


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.name)
def test_an_example_sets_what_it_says(example, tmp_path):
    settings = read_settings(example)
    assert settings
    assert make_config(settings).model_fields_set >= settings.keys()
    if arms := read_arms(example):
        configs = [trial.config for trial in plan(example, {}, tmp_path, [], [0], [])]
        assert len(set(configs)) == len(arms)
