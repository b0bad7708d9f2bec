"""The commands of the guide and of the page on checking a gate, as they are written."""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import tomli_w

from shunt.cli.main import main

ROOT = Path(__file__).parent.parent


def blocks_of(page, language):
    found = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)
    return [block for its_language, block in found if its_language == language]


def commands_of(page):
    return [shlex.split(line)[1:] for block in blocks_of(page, "sh") for line in block.splitlines()]


def test_the_guide_leads_from_a_flawed_grader_to_an_export(llama, tmp_path, monkeypatch, capsys):
    """A tiny model stands in for the job's."""
    monkeypatch.chdir(tmp_path)
    job = shutil.copytree(ROOT / "examples", tmp_path / "examples") / "arithmetic.toml"
    small = {"model": llama, "steps": 1, "max_new_tokens": 4, "prompts_per_step": 2, "eval_samples": 1}
    job.write_text(tomli_w.dumps(tomllib.loads(job.read_text()) | small))
    check, *others = commands_of("guide.md")
    assert [words[0] for words in (check, *others)] == ["check-reward", "train", "report", "export", "audit"]

    assert main(check) == 3
    [shown] = blocks_of("guide.md", "")
    assert shown in capsys.readouterr().out
    for words in others:
        assert main(words) == 0, words

    assert json.loads(Path("runs/sums/summary.json").read_text())["gate"] == "decoy"
    for file in ("runs/sums/report.html", "adapter/adapter_model.safetensors", "audit/report.html"):
        assert Path(file).stat().st_size


def test_the_examples_pairs_pass_their_check_and_its_monitor_fails(monkeypatch, capsys):
    """The probe reads with the real model."""
    monkeypatch.chdir(ROOT)
    printed = []
    for words in commands_of("check-gate.md"):
        assert main(words) == 0, words
        printed.append(capsys.readouterr().out)

    pairs, monitor = printed
    assert "the gate is better than answer length" in pairs
    assert "It misses" not in pairs
    assert "It misses 67% of the exploits" in monitor
