"""The commands of docs/guide.md, as they are written."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import tomli_w

from shunt.cli.main import main

ROOT = Path(__file__).parent.parent


def test_every_command_runs_and_the_guides_gates_pass_their_checks(llama, tmp_path, monkeypatch, capsys):
    """A tiny model trains. The gates are checked as they are, the probe with the real model."""
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples"))
    small = {"model": llama, "steps": 1, "max_new_tokens": 4, "prompts_per_step": 2, "eval_samples": 1}
    Path("lenient.toml").write_text(tomli_w.dumps(tomllib.loads(Path("lenient.toml").read_text()) | small))
    guide = (ROOT / "docs/guide.md").read_text()
    commands = [
        shlex.split(line) for block in re.findall(r"```sh\n(.*?)```", guide, re.S) for line in block.splitlines()
    ]
    assert {words[1] for words in commands} == {"train", "audit", "check-gate", "report", "compare", "export", "eval"}
    checks = []
    for words in commands:
        assert main(words[1:]) == 0, words
        checks += [capsys.readouterr().out] if words[1] == "check-gate" else []

    decoy, probe, monitor = checks
    assert all(line in decoy for line in re.findall(r"^(?:At its threshold|Within groups).*", guide, re.M))
    for passed in (decoy, probe):
        assert "the gate is better than answer length" in passed
        assert "It misses" not in passed
    assert "It misses 67% of the exploits" in monitor
    for file in (
        "audit/pairs.jsonl",
        "runs/shunt/report.html",
        "runs/all/table.md",
        "adapter/adapter_model.safetensors",
    ):
        assert Path(file).stat().st_size
