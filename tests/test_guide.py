"""The commands of docs/guide.md, as they are written, with a tiny model in the example's config."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import tomli_w

from shunt.cli.main import main

ROOT = Path(__file__).parent.parent


def test_every_command_runs(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/sums", tmp_path / "sums"))
    small = {"model": llama, "steps": 1, "max_new_tokens": 4, "prompts_per_step": 2, "eval_samples": 1}
    Path("job.toml").write_text(tomli_w.dumps(tomllib.loads(Path("job.toml").read_text()) | small))
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)
    commands = [shlex.split(line) for block in blocks for line in block.splitlines()]
    assert {words[1] for words in commands} == {"check-gate", "train", "report", "compare", "export", "eval"}
    for words in commands:
        assert main(words[1:]) == 0, words
    assert "It misses 67% of the exploits" in capsys.readouterr().out
    for file in ("runs/route/report.html", "runs/all/table.md", "adapter/adapter_model.safetensors"):
        assert Path(file).stat().st_size
