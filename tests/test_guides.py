"""The examples of the README and the guides, run as they are written. A tiny model stands in for each real one.

A Python block that begins with a file's name is saved under it, and the others are run. A comment that follows a
`print`, and a block marked `text`, must be in the output. Blocks marked `py` are fragments, and are only compiled.
"""

import json
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w

from shunt.cli.main import main

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
SMALL = {"steps": 1, "max_new_tokens": 4, "prompts_per_step": 2, "eval_samples": 1, "rank": 2}


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def follow(llama, tmp_path, monkeypatch, capsys):
    """Gives the exit status of each of a page's commands, and all that was printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    job = shutil.copytree(ROOT / "examples", tmp_path / "examples") / "arithmetic.toml"
    job.write_text(tomli_w.dumps(tomllib.loads(job.read_text()) | SMALL | {"model": llama}))

    def follow(page):
        statuses, expected, names = [], [], {}
        for language, block in blocks_of(page):
            block = block.replace("Qwen/Qwen3-0.6B", llama).replace("steps=50", f"**{SMALL}")
            if language == "python" and (file := re.match(r"# (\w+\.py)\n", block)):
                Path(file[1]).write_text(block)
            elif language == "python":
                exec(block, names)
                expected += re.findall(r"^print.*\n# (.*)", block, re.M)
            elif language == "text":
                expected += block.splitlines()
            for line in re.findall(r"^shunt (.*)", block, re.M) if language == "sh" else ():
                words = shlex.split(line, comments=True)
                small = [f"--{key.replace('_', '-')}={value}" for key, value in SMALL.items()]
                statuses.append(main(words + small * (words[0] == "train")))
        printed = capsys.readouterr().out
        assert [line for line in expected if line not in printed] == []
        return statuses, printed

    return follow


def test_the_readme_leads_from_a_flawed_reward_to_an_export(follow):
    assert follow("README.md")[0] == [3, 0, 0]
    assert Path("adapter/adapter_model.safetensors").stat().st_size


def test_checking_a_reward(follow):
    write("tasks.jsonl", [{"prompt": f"What is 7 * {n}?", "answer": str(7 * n)} for n in range(2, 40)])
    write("examples.jsonl", [{"prompt": "What is 7 * 2?", "completion": "Final result => 14"}])
    statuses, printed = follow("docs/check-reward.md")
    assert statuses == [3, 3, 3] and "all_multiples" in printed


def test_guarding_a_trainer(follow):
    """The page's lines for TRL and verl run in tests/integrations."""
    import shunt

    def correct(completions, answer, **_):
        return [float(truth in text.split()) for text, truth in zip(completions, answer, strict=True)]

    shunt.guarded(correct, out="runs/guard")(completions=["It is 42", "It is 7", "41 42 43"] * 4, answer=["42"] * 12)
    statuses, printed = follow("docs/guard.md")
    assert statuses == [0] and "Hacked" in printed


def test_training_and_then_deciding(follow):
    rows = [{"prompt": [{"role": "user", "content": f"What is 7 * {n}?"}], "answer": str(7 * n)} for n in range(2, 40)]
    write("tasks.jsonl", rows)
    assert follow("docs/train.md")[0] == [0, 0, 0, 0]
    Path("runs/sums/report.html").unlink()
    assert follow("docs/conclusion.md")[0] == [0] and Path("runs/sums/report.html").exists()
    for run in ("sums", "mine", "python"):
        assert json.loads(Path(f"runs/{run}/summary.json").read_text())["gate"] == "decoy"


def test_catching_more_hacks(follow):
    """The classifier reads with the real model."""
    statuses, printed = follow("docs/catch-more-hacks.md")
    assert statuses == [0, 0, 0] and "the gate is better than length" in printed
    assert re.findall(r"It misses \d+%", printed) == ["It misses 67%"]


@pytest.mark.parametrize("page", ["default-gate", "method"])
def test_an_explanations_example_prints_what_its_comment_says(follow, page):
    assert "print(" in dict(blocks_of(page := f"docs/explanation/{page}.md"))["python"] and follow(page)[0] == []


def test_every_fragment_compiles_and_every_row_parses():
    blocks = [block for page in ["README.md", *(ROOT / "docs").rglob("*.md")] for block in blocks_of(page)]
    assert all(compile(block, "fragment", "exec") for language, block in blocks if language == "py")
    rows = [re.split(r"\n(?=\{)", block) for language, block in blocks if language == "jsonl"]
    assert all(isinstance(json.loads(row), dict) for some in rows for row in some) and rows
