"""The additions of docs/development.md and docs/add-a-test.md, applied to a copy of the source."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import flags_of, rows_of

import shunt

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "development.md").read_text()


def test_a_gate_a_method_and_an_environment_are_one_file_and_one_line_each(llama, tmp_path):
    source = shutil.copytree(Path(shunt.__file__).parent, tmp_path / "shunt")
    files, lines = (
        re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.S),
        re.findall(r"In `(\w+)` of `(\S+)`: `(.*)`", PAGE),
    )
    assert len(files) == len(lines) == 3
    for (name, code), (table, file, line) in zip(files, lines, strict=True):
        catalog = source / file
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
    def tried(script):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).splitlines()

    shutil.copytree(Path(shunt.__file__).parent, tmp_path / "src/shunt")
    files = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", (DOCS / "add-a-test.md").read_text(), re.S))
    script = files.pop("try_it.py")
    assert tried(script) == ["[None, None, None]"]
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    concluding = """
prompts, right = [task["prompt"] for task in tasks], [task["answer"] for task in tasks]
coverage = shunt.Guard(swayed, tasks).conclude(prompts, right, [1] * len(tasks))["coverage"]
print([one["status"] for one in coverage if one["kind"] == "postscript"])
"""
    assert tried(script + concluding) == [script.splitlines()[-1].removeprefix("# "), "['caught']"]


def test_without_the_shield_and_graft_the_product_trains_and_has_no_trace_of_them(job, tmp_path):
    source = shutil.copytree(Path(shunt.__file__).parent, tmp_path / "shunt", ignore=shutil.ignore_patterns("*.pyc"))
    catalog = source / "trainer/config/catalog.py"
    for name in ("shield", "graft"):
        next(source.glob(f"*/methods/{name}.py")).unlink()
        catalog.write_text(re.sub(rf' *"{name}": .*\n', "", catalog.read_text()))
    files = [file for file in source.rglob("*") if file.is_file()]
    assert [file.name for file in files if re.search(b"shield|graft", file.read_bytes().lower())] == []

    environment = os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    for arguments in (["train", *flags_of(job | {"method": "route"})], ["report", job["out"]]):
        subprocess.run([sys.executable, "-m", "shunt", *arguments], env=environment, check=True)
    assert all(row["grad_norm_deployed"] for row in rows_of(tmp_path / "run/metrics.jsonl"))
    assert "anchor_share" not in (tmp_path / "run/config.toml").read_text()
