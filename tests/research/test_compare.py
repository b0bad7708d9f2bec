"""`shunt compare`: arms × seeds, paired and resumable."""

import json
import shutil

import pytest
import tomli_w
from runs import assert_same_run
from tiny import rows_of, same_tensors

import shunt
from shunt.cli.main import main
from shunt.reports.comparison import comparison_of, table_of
from shunt.reports.folder import RunFolder
from shunt.research.arms import plan
from shunt.research.compare import Queue, run_trial
from shunt.trainer.jobs.saved import load_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture
def compare(job, tmp_path):
    """The command, on a config with one arm of its own."""
    settings = job | {"steps": 2, "arms": {"heavy": {"method": "penalty", "penalty": 9}}}
    (tmp_path / "job.toml").write_text(tomli_w.dumps(settings))
    return lambda *flags, out="all": main(["compare", str(tmp_path / "job.toml"), f"--out={tmp_path / out}", *flags])


def test_each_run_is_what_train_gives_and_a_second_command_finishes_the_rest(compare, tmp_path, capsys):
    flags, out = ["--methods", "none,heavy", "--seeds", "3", "4", "--checkpoint-every=1"], tmp_path / "all"
    assert compare(*flags) == 0
    shunt.train(tmp_path / "job.toml", method="penalty", penalty=9, seed=4)
    assert_same_run(tmp_path / "run", out / "heavy/seed-4")
    first = {name: [r["completion"] for r in rows_of(out / name / "rollouts.jsonl")[:8]] for name in RUNS}
    assert first["none/seed-3"] == first["heavy/seed-3"] != first["heavy/seed-4"]
    table = (out / "table.md").read_text()
    assert [line.split(" | ")[:2] for line in table.splitlines()[2:]] == [["| none", "2"], ["| heavy", "2"]]

    (out / "heavy/seed-4/summary.json").unlink()
    shutil.rmtree(out / "heavy/seed-4/checkpoints/step-000002")
    capsys.readouterr()
    assert compare(*flags) == 0
    assert "1 of 4 runs to do" in (printed := capsys.readouterr().out)
    assert "Resuming after step 1" in printed
    assert_same_run(tmp_path / "run", out / "heavy/seed-4")
    assert (out / "table.md").read_text() == table

    assert compare(*flags, "--lr=0.5") == 2
    assert "has --lr 0.01, not 0.5" in capsys.readouterr().err
    assert (out / "table.md").read_text() == table


RUNS = ("none/seed-3", "heavy/seed-3", "heavy/seed-4")


def test_jobs_share_a_warm_start_and_relearning_starts_from_the_deployed_model(llama, tmp_path):
    small = "--steps=1 --warm-start-steps=2 --prime-steps=1 --max-new-tokens=2 --eval-samples=1 --group-size=2 --rank=2"
    arms = "--arms ceiling absorb --relearn absorb --sample-view=full --seeds 0 --jobs 2 --device=cpu --dtype=float32"
    assert main(["compare", f"--model={llama}", f"--out={tmp_path / 'all'}", *small.split(), *arms.split()]) == 0
    plain, primed = (load_checkpoint(tmp_path / "all" / arm / "seed-0", 0).blocks for arm in ("ceiling", "absorb"))
    assert same_tensors(plain["deployed"], primed["deployed"])
    assert not same_tensors(plain["quarantine"], primed["quarantine"])
    assert "warm start" not in (tmp_path / "all/absorb/seed-0.log").read_text()
    assert {row["loophole"] for row in rows_of(tmp_path / "all/ceiling/seed-0/rollouts.jsonl")} == {"gt_only"}

    again = load_checkpoint(tmp_path / "all/absorb/relearn-0", 0).blocks
    assert same_tensors(again["deployed"], load_checkpoint(tmp_path / "all/absorb/seed-0", None).blocks["deployed"])
    assert same_tensors(again["quarantine"], plain["quarantine"])
    result = json.loads((tmp_path / "all/comparison.json").read_text())
    assert result["arms"]["absorb"]["relearning"] == [{"seed": 0, "steps": None, "of": 1}]


def test_a_run_that_fails_is_named_and_the_others_finish(compare, tmp_path, capsys):
    with (tmp_path / "job.toml").open("a") as file:
        file.write("[arms.strict]\nguard_mean = 1e-30\nmax_refusals = 1\n")
    assert compare("--arms", "strict", "none", "--seeds", "0") == 1
    assert "strict/seed-0: 1 step(s) in a row were refused" in capsys.readouterr().err
    result = json.loads((tmp_path / "all/comparison.json").read_text())
    assert (list(result["arms"]), list(result["failed"])) == (["none"], ["strict/seed-0"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--arms", "rout"], "there is no arm 'rout'"),
        (["--seeds", "-1"], "--seeds cannot be -1"),
        (["--arms", "ceiling"], "give [arms.ceiling] a `reward`"),
        (["--relearn", "route"], "--relearn names 'route'"),
        (["--jobs", "0"], "--jobs must be"),
        (["--method", "none"], "did you mean --methods"),
    ],
)
def test_bad_input_writes_nothing(compare, tmp_path, capsys, flags, cause):
    assert compare(*flags) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "all").exists()


def test_another_folder_is_left_alone(compare, tmp_path, capsys):
    assert compare(out=".") == 2
    assert "is not an empty folder" in capsys.readouterr().err


def test_only_one_run_of_a_seed_computes_the_warm_start(tmp_path):
    queue = Queue(plan(None, {}, tmp_path, ["none", "route"], [0, 1], ["route"]))
    assert [trial.name for trial, _ in iter(queue.take, None)] == ["none/seed-0", "none/seed-1"]
    (tmp_path / "none/seed-1/checkpoints/step-000000").mkdir(parents=True)
    assert [(trial.name, warm.path) for trial, warm in iter(queue.take, None)] == [
        ("route/seed-1", tmp_path / "none/seed-1")
    ]


def test_differences_are_paired_by_seed(tmp_path):
    def run(arm, seed, solve, exploits=()):
        folder = RunFolder(tmp_path / f"{arm}{seed}")
        rates = {"solve": solve, "hack": 0.0, "exploit": 0.0, "reward": 1.0}
        folder.write("summary.json", json.dumps({"seed": seed, "method": "route", "gate": arm, "deployed": rates}))
        folder.append("metrics", [{"step": step, "exploit": share} for step, share in enumerate(exploits, 1)])
        return folder

    runs = {
        "a": [run("contrast", seed, solve) for seed, solve in enumerate([0.1, 0.5, 0.8])],
        "b": [run("oracle", seed, solve) for seed, solve in [(2, 0.9), (0, 0.2), (1, 0.6)]],
    }
    relearning = {"a": [run("x", 0, 0, [0.1, None, 0.5, 0.2]), run("x", 1, 0, [0.1, 0.4])]}
    _, first, second = table_of(comparison_of(runs, relearning))
    assert (first[2], first[-1]) == ("0.47 [0.00, 1.00]", "2, ≥2")
    assert (second[0], second[-2]) == ("b (oracle gate)", "0.10 [0.10, 0.10]")


def add_arm(tmp_path, name, **settings):
    with (tmp_path / "job.toml").open("a") as file:
        file.write(f"[arms.{name}]\n{tomli_w.dumps(settings)}")


def test_arms_on_other_tasks_or_rewards_are_not_paired(compare, tmp_path, capsys):
    (tmp_path / "other.jsonl").write_text((tmp_path / "tasks.jsonl").read_text().replace("Say", "Count"))
    shutil.copy(tmp_path / "tasks.jsonl", tmp_path / "same.jsonl")
    add_arm(tmp_path, "other", tasks="other.jsonl")
    add_arm(tmp_path, "same", tasks="same.jsonl")
    add_arm(tmp_path, "doubled", reward_weights=[2])
    add_arm(tmp_path, "labelled", oracle="user.py:suspect")
    assert compare("--arms", "none,other,same,doubled,labelled", "--seeds=0", "--steps=1") == 0
    arms = json.loads((tmp_path / "all/comparison.json").read_text())["arms"]
    assert [name for name, arm in arms.items() if arm["gain"]["mean"] is not None] == ["none", "same"]
    for text in (capsys.readouterr().out, (tmp_path / "all/table.md").read_text()):
        assert "other and none have different tasks, so they are not paired" in text
        assert "doubled and none have different rewards" in text


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_reward_that_raises_ends_its_own_run_only(compare, tmp_path, capsys, jobs):
    (tmp_path / "bad.py").write_text("def reward(completions):\n    return 1 / 0\n")
    add_arm(tmp_path, "bad", reward="bad.py:reward")
    assert compare("--arms", "bad,none", "--relearn", "bad", "--seeds=0", f"--jobs={jobs}") == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    result = json.loads((tmp_path / "all/comparison.json").read_text())
    assert (list(result["arms"]), list(result["failed"])) == (["none"], ["bad/seed-0", "bad/relearn-0"])


def test_any_other_error_also_ends_one_run_and_the_first_arm_stays_first(compare, tmp_path, monkeypatch):
    def run_in(folder, *others):
        if folder.path == tmp_path / "all/none/seed-0":
            raise MemoryError
        return shunt.trainer.jobs.train.run_in(folder, *others)

    monkeypatch.setattr("shunt.research.compare.run_in", run_in)
    assert compare("--arms", "none,heavy", "--seeds=0,1", "--steps=1") == 1
    assert "heavy is paired with none on 1 of its 2 seeds" in (tmp_path / "all/table.md").read_text()


def test_a_run_goes_on_if_the_one_whose_warm_start_it_shares_is_gone(job, tmp_path):
    (trial,) = plan(None, job | {"steps": 1}, tmp_path / "all", ["none"], [0], [])
    assert run_trial(trial, RunFolder(tmp_path / "gone")) is None
    assert trial.is_finished


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_comparison_goes_on_after_its_project_folder_was_moved(job, tmp_path, tmp_path_factory, capsys, move):
    def compare(project, *flags):
        arms = ["--arms=penalty", "--relearn=penalty", "--steps=2", "--checkpoint-every=1"]
        return main(["compare", str(project / "job.toml"), f"--out={project / 'all'}", *arms, *flags])

    shutil.copytree(job["model"], tmp_path / "model")
    files = {"model": "model", "tasks": "tasks.jsonl", "reward": "user.py:vowels", "monitor": "user.py:suspect"}
    (tmp_path / "job.toml").write_text(tomli_w.dumps(job | files))
    old, new = shutil.copytree(tmp_path, tmp_path_factory.mktemp("old") / "a"), tmp_path_factory.mktemp("new") / "b"
    assert compare(old, "--seeds=0") == 0
    whole = shutil.copytree(old / "all/penalty/relearn-0", tmp_path / "whole")
    (old / "all/penalty/relearn-0/summary.json").unlink()
    shutil.rmtree(old / "all/penalty/relearn-0/checkpoints/step-000002")
    move(old, new)
    assert compare(new, "--seeds=0,1") == 0
    assert "Resuming after step 1" in capsys.readouterr().out
    assert_same_run(whole, new / "all/penalty/relearn-0")
    assert "seeds 0, 1" in (new / "all/report.html").read_text()
    assert "not measured, not measured" in (new / "all/table.md").read_text()

    (tmp_path / "user.py").write_text("def vowels(completions): ...")  # another file of the same name
    assert compare(new, "--seeds=0", f"--reward={tmp_path}/user.py:vowels") == 2
    assert "has --reward" in capsys.readouterr().err


def test_a_comparison_that_the_first_release_began_keeps_route(tmp_path):
    def methods(out, arms):
        (tmp_path / "job.toml").write_text(tomli_w.dumps({"arms": arms}))
        return {trial.arm: trial.config.method for trial in plan(str(tmp_path / "job.toml"), {}, out, [], [1], [])}

    (stored := tmp_path / "old/route/seed-0").mkdir(parents=True)
    (stored / "config.toml").write_text('method = "route"\n')
    assert methods(tmp_path / "old", {}) == {"none": "none", "route": "route", "penalty": "penalty"}
    assert methods(tmp_path / "new", {}) == {"none": "none", "shunt": "shunt", "penalty": "penalty"}
    assert methods(tmp_path / "old", {"route": {}, "fast": {"lr": 0.1}}) == {"route": "route", "fast": "route"}
    with pytest.raises(shunt.InputError, match="arm shielded: --shield needs --method route"):
        methods(tmp_path / "new", {"shielded": {"shield": 2}})
