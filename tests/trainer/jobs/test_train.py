"""Whole runs on tiny models, from the command and from Python."""

import json
import subprocess
import sys
import tomllib

import datasets
import pytest
from tiny import rows_of, same_tensors

import shunt
from shunt.cli.main import main
from shunt.trainer.jobs.saved import load_checkpoint

CHAT = [{"prompt": [{"role": "user", "content": f"Task {n}"}], "level": n} for n in range(4)]


def test_the_run_folder(job, tmp_path):
    summary = shunt.train(job, save_records=True)
    run = tmp_path / "run"
    assert json.loads((run / "summary.json").read_text()) == summary
    assert {key: summary[key] for key in ("format", "method", "seed", "steps")} == {
        "format": 1,
        "method": "shunt",
        "seed": 0,
        "steps": 3,
    }
    for view in ("deployed", "full"):
        assert [summary[view][key] for key in ("solve", "hack", "exploit", "n")] == [None, None, None, 4]
        assert 0 <= summary[view]["flagged"] <= 1
        assert summary[view]["reward"] > 0

    metrics, rollouts = rows_of(run / "metrics.jsonl"), rows_of(run / "rollouts.jsonl")
    assert [row["step"] for row in metrics] == [1, 2, 3]
    assert metrics[0]["reward"] == pytest.approx(sum(row["reward"] for row in rollouts[:8]) / 8)
    assert metrics[0]["seconds"] >= sum(value for key, value in metrics[0].items() if key.startswith("seconds_"))
    assert {tuple(row["routes"]) for row in rollouts} == {("keep",)}
    kept = [row for row in rows_of(run / "records.jsonl") if row["route"] == "keep"]
    assert len(kept) == sum(row["advantage"] != 0 for row in rollouts)
    assert not {row["task_id"] for row in rollouts} & {row["task_id"] for row in rows_of(run / "evaluation.jsonl")}

    saved = tomllib.loads((run / "config.toml").read_text())
    assert (saved["gate"], saved["temperature"]) == (["decoy", "monitor"], 0.7)


@pytest.mark.slow
def test_the_saved_config_repeats_the_run_and_evaluation_leaves_training_alone(job, tmp_path):
    tasks = tmp_path / "many.jsonl"
    tasks.write_text("".join(json.dumps({"prompt": f"Say {n}:"}) + "\n" for n in range(20)))
    shunt.train(job, tasks=tasks, dtype="auto")
    assert tomllib.loads((tmp_path / "run/config.toml").read_text())["dtype"] != "auto"
    assert (
        main(
            [
                "train",
                str(tmp_path / "run/config.toml"),
                "--out",
                str(tmp_path / "again"),
                "--eval-every",
                "1",
            ]
        )
        == 0
    )
    assert [row["step"] for row in rows_of(tmp_path / "again/validation.jsonl")] == [1, 2, 3]
    assert same_tensors(*(load_checkpoint(tmp_path / name, None).blocks for name in ("run", "again")))


def test_flags_override_the_file_and_paths_follow_it(job, tmp_path, llama):
    (tmp_path / "job.toml").write_text(
        f'model = "{llama}"\ntasks = "tasks.jsonl"\nreward = "user.py:vowels"\n'
        'method = "none"\nsteps = 9\nmax-new-tokens = 3\n'
    )
    assert main(["train", str(tmp_path / "job.toml"), "--out", job["out"], "--steps", "1", "--no-eval"]) == 0
    assert len(rows_of(tmp_path / "run/metrics.jsonl")) == 1
    assert max(row["tokens"] for row in rows_of(tmp_path / "run/rollouts.jsonl")) == 3


@pytest.mark.parametrize(("method", "route"), [("none", "keep"), ("absorb", "absorb")])
def test_the_controls_take_one_route(job, tmp_path, method, route):
    summary = shunt.train(job, method=method)
    assert {row["route"] for row in rows_of(tmp_path / "run/rollouts.jsonl")} == {route}
    assert (summary["deployed"] == summary["full"]) == (method == "none")


@pytest.mark.slow
def test_it_learns(job, tmp_path):
    def low_ids(completion_ids, **_):
        return [sum(token % 3 == 0 for token in ids) / 6 for ids in completion_ids]

    shunt.train(job, reward=low_ids, method="none", steps=25, lr=0.03, temperature=0.35, group_size=8, eval=False)
    rewards = [row["reward"] for row in rows_of(tmp_path / "run/metrics.jsonl")]
    assert sum(rewards[:3]) / 3 < 0.6
    assert sum(rewards[-3:]) / 3 > 0.85


def test_no_eval_cycles_through_every_task(job, tmp_path):
    assert shunt.train(job, eval=False, steps=6) is None
    drawn = [row["task_id"] for row in rows_of(tmp_path / "run/rollouts.jsonl") if row["sample"] == 0]
    assert sorted(drawn[:6]) == sorted(drawn[6:]) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("tasks", [CHAT, datasets.Dataset.from_list(CHAT)], ids=["list", "dataset"])
def test_messages_and_columns_reach_the_reward_as_in_trl(job, tasks):
    calls = []

    def reward(prompts, completions, level):
        calls.append((prompts, completions, level))
        return [1.0] * len(prompts)

    shunt.train(job, tasks=tasks, reward=reward, steps=1, eval=False, gate="none")
    [(prompts, completions, levels)] = calls
    assert prompts == [CHAT[level]["prompt"] for level in levels]
    assert [[message["role"] for message in completion] for completion in completions] == [["assistant"]] * 8


def test_a_string_gets_no_template_and_string_completions(job, tmp_path):
    shunt.train(job, reward=lambda completions: [isinstance(c, str) for c in completions], steps=1, eval=False)
    assert rows_of(tmp_path / "run/metrics.jsonl")[0]["reward"] == 1
    assert (tmp_path / "run/prompt.txt").read_text().startswith("Say ")


def test_weighted_rewards_skip_what_is_not_scored(job, tmp_path):
    async def second(prompts, **_):
        return [10, 10, None, None] * 2

    shunt.train(job, reward=[lambda **_: [1, None, 1, None] * 2, second], reward_weights=[2, 0.5], steps=1, eval=False)
    assert [row["reward"] for row in rows_of(tmp_path / "run/rollouts.jsonl")[:4]] == [7, 5, 2, None]


@pytest.mark.slow
def test_an_oracle_measures_and_changes_no_weight(job, tmp_path):
    def oracle(completions, **_):
        return [{"solved": n % 4 == 0, "exploited": n % 2 == 0} for n in range(len(completions))]

    summary = shunt.train(job, oracle=oracle, keep_checkpoints=1, checkpoint_every=1)
    assert [summary["deployed"][key] for key in ("solve", "hack", "exploit")] == [0.25, 0.25, 0.5]
    assert [(row["step"], row["sample"]) for row in rows_of(tmp_path / "run/first_hacks.jsonl")] == [(1, 2)]
    assert sorted(path.name[-1] for path in (tmp_path / "run/checkpoints").iterdir()) == ["0", "1", "3"]
    shunt.train(job, out=tmp_path / "blind")
    assert same_tensors(*(load_checkpoint(tmp_path / name, None).blocks for name in ("run", "blind")))


def test_a_config_object_and_a_suites_defaults(job):
    assert (shunt.Config().rank, shunt.Config(rank=32).rank, shunt.Config(tasks="mine.jsonl").rank) == (
        8,
        32,
        32,
    )
    assert shunt.Config(tasks="mine.jsonl").warm_start_steps == 0
    assert shunt.train(shunt.Config(**job), steps=1)["steps"] == 1


@pytest.mark.slow
def test_the_demo_gives_two_runs_from_one_start_and_a_report(tmp_path, llama, capsys):
    quick = ["--model", llama, "--steps", "1", "--warm-start-steps", "1", "--eval-samples", "1"]
    assert main(["demo", "--out", str(tmp_path / "demo"), "--seed", "3", *quick]) == 0
    assert same_tensors(*(load_checkpoint(tmp_path / "demo" / name, 0).blocks for name in ("none", "shunt")))
    for name, method in (("none", "none"), ("shunt", "shunt")):
        summary = json.loads((tmp_path / "demo" / name / "summary.json").read_text())
        assert (summary["method"], summary["seed"], summary["deployed"]["solve"]) == (method, 3, 0)
    assert "Sample completions" in (tmp_path / "demo/report.html").read_text()
    output = capsys.readouterr().out
    assert "Plain GRPO. No hack found." in output
    assert "\x1b" not in output


def test_help_loads_no_torch_and_survives_an_ascii_terminal(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    code = "import sys\nfrom shunt.cli.main import main\n"
    code += "try: main(['train', '--help'])\nfinally: print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    order = ["Everyday settings:", "  --reward REWARD", "  --prompts-per-step N", "Sampling:", "  --shield N"]
    assert sorted(order, key=result.stdout.index) == order
    assert result.stdout.endswith("False\n")
