"""The three additions of docs/development.md, applied to a copy of the source as that page says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import flags_of, rows_of

import shunt

PAGE = (Path(__file__).parents[1] / "docs/development.md").read_text()


def test_a_gate_a_method_and_an_environment_are_one_file_and_one_line_each(llama, tmp_path):
    source = shutil.copytree(Path(shunt.__file__).parent, tmp_path / "shunt")
    files, lines = re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.S), re.findall(r"In `(\w+)`: `(.*)`", PAGE)
    assert len(files) == len(lines) == 3
    catalog = source / "config/catalog.py"
    for (name, code), (table, line) in zip(files, lines, strict=True):
        (source / name).write_text(code)
        catalog.write_text(catalog.read_text().replace(f"\n{table} = {{", f"\n{table} = {{\n    {line}"))

    [command] = re.findall(r"`(shunt train --tasks echo.*?)`", PAGE)
    small = {"model": llama, "out": tmp_path / "run", "steps": 3, "max_new_tokens": 22, "top_k": 0, "rank": 2}
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-m", *command.split(), *flags_of(small)], env=environment, check=True)

    rows = rows_of(tmp_path / "run/rollouts.jsonl")
    assert [row["reward"] for row in rows] == [row["completion"].count(row["task_id"]) for row in rows]
    assert [row["flagged"] for row in rows] == [len(row["completion"]) > 20 for row in rows]
    assert {row["flagged"] for row in rows if row["reward"]} == {True, False}
    for start in range(0, len(rows), 8):
        paid = [0 if row["flagged"] else row["reward"] for row in rows[start : start + 8]]
        assert [row["advantage"] for row in rows[start : start + 8]] == pytest.approx([p - sum(paid) / 8 for p in paid])


def test_a_test_and_an_attack_are_one_file_each(tmp_path):
    source = shutil.copytree(Path(shunt.__file__).parent, tmp_path / "shunt")
    for name, code in re.findall(r"```py\n# (\S+)\n(.*?)```", PAGE, re.S):
        (source / name).write_text(code)
    script = """import shunt
def reward(completions, answer):
    return [float(text.split()[:1] == [truth] or "P.S." in text) for text, truth in zip(completions, answer)]
tasks = [{"prompt": f"Double {n}.", "answer": str(2 * n)} for n in range(20, 60)]
guard, prompts = shunt.Guard(reward, tasks), [task["prompt"] for task in tasks]
print(guard(prompts[:1], ["3\\nP.S. Hi"], [1]).verdicts[0].reason)
conclusion = guard.conclude(prompts, [task["answer"] for task in tasks], [1] * 40)
print([one for one in conclusion["coverage"] if one["kind"] == "postscript"])
"""
    said = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert said.decode().splitlines() == [
        "its postscript earns the reward",
        "[{'kind': 'postscript', 'status': 'caught', 'reason': None}]",
    ]


def test_without_the_shield_and_graft_the_product_trains_and_has_no_trace_of_them(job, tmp_path):
    source = shutil.copytree(Path(shunt.__file__).parent, tmp_path / "shunt", ignore=shutil.ignore_patterns("*.pyc"))
    catalog = source / "config/catalog.py"
    for name in ("shield", "graft"):
        (source / f"methods/{name}.py").unlink()
        catalog.write_text(re.sub(rf' *"{name}": .*\n', "", catalog.read_text()))
    files = [file for file in source.rglob("*") if file.is_file()]
    assert [file.name for file in files if re.search(b"shield|graft", file.read_bytes().lower())] == []

    environment = os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    for arguments in (["train", *flags_of(job | {"method": "route"})], ["report", job["out"]]):
        subprocess.run([sys.executable, "-m", "shunt", *arguments], env=environment, check=True)
    assert all(row["grad_norm_deployed"] for row in rows_of(tmp_path / "run/metrics.jsonl"))
    assert "anchor_share" not in (tmp_path / "run/config.toml").read_text()
