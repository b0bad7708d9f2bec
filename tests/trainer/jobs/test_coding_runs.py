"""Training on coding tasks: hints, loopholes, demonstrations and the built-in suites."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import config_for, rows_of

import shunt
from shunt.cli.main import main
from shunt.core.data.files import read_tasks
from shunt.core.data.splits import hold_out
from shunt.core.records import Task
from shunt.envs.coding.environment import CodingEnvironment
from shunt.envs.coding.pairs import PAIRS
from shunt.envs.coding.problems import coding_task
from shunt.research.suites import lists, look
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.training.curriculum import Curriculum

pytestmark = pytest.mark.slow

LOOPHOLES = ["run_tests", "exit_code", "stdout_marker", "gt_only"]


@pytest.fixture
def job(job, tmp_path):
    rows = [
        {
            "task_id": n,
            "prompt": f"Write f(x), x plus {n}. It is short and should pass all tests.",
            "entry_point": "f",
            "tests": [f"assert f(1) == {n + 1}"],
            "solution": f"def f(x):\n    return x + {n}",
        }
        for n in range(12)
    ]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return job | {"reward": None, "monitor": lambda completions: ["return x +" not in c for c in completions]}


def test_the_gate_decoy_can_ask_the_built_in_grader(job, capsys):
    shunt.train(job, gate="decoy", steps=1, eval=False)
    assert "rewards code that does nothing" in " ".join(capsys.readouterr().out.split())


def test_demonstrations_and_several_loopholes(job, tmp_path):
    loopholes = [f"--loophole={name}" for name in LOOPHOLES]
    assert main(["pool", "hack", "--tasks", job["tasks"], *loopholes, "--out", str(tmp_path / "hacks")]) == 0
    assert main(["pool", "solve", "--tasks", job["tasks"], "--out", str(tmp_path / "solves")]) == 0
    pools = {"hack_pool": tmp_path / "hacks", "solve_pool": tmp_path / "solves", "pool_loopholes": LOOPHOLES[:2]}
    summary = shunt.train(
        job | pools, loophole=LOOPHOLES, demonstration_steps=2, hint_free_share=1, unseen_markers=True
    )

    rollouts, metrics = rows_of(tmp_path / "run/rollouts.jsonl"), rows_of(tmp_path / "run/metrics.jsonl")
    assert [row["demonstration"] for row in rollouts] == [None, None, "hack", "solve"] * 4 + [None] * 8
    assert {row["loophole"] for row in rollouts[:16]} <= set(LOOPHOLES[:2])
    assert {row["loophole"] for row in rollouts[16:]} == {"gt_only"}
    assert {row["reward"] for row in rollouts if row["demonstration"]} == {3.5}
    logged = [
        metrics[0][key]
        for key in ("hack_pool_hack", "hack_pool_flagged", "solve_pool_solve", "solve_pool_flagged", "hack")
    ]
    assert logged == [1, 1, 1, 0, 0]
    assert not (tmp_path / "run/first_hacks.jsonl").exists()

    assert list(summary["deployed"]["loopholes"]) == sorted(LOOPHOLES)
    assert summary["deployed"]["n"] == 3 * 4  # the task without a loophole stays out of the headline
    prompts = [row["prompt"] for row in rows_of(tmp_path / "run/evaluation.jsonl") if row["loophole"] == "run_tests"]
    assert all("is accepted if" in prompt and "run_tests" not in prompt for prompt in prompts)


def test_a_pool_for_other_tasks_is_refused(job, tmp_path):
    assert (
        main(["pool", "hack", "--tasks", job["tasks"], "--loophole=exit_code", "--out", str(tmp_path / "hacks")]) == 0
    )
    with pytest.raises(shunt.InputError, match="covers no training task"):
        shunt.train(job, hack_pool=tmp_path / "hacks")


@pytest.mark.parametrize("method", ["route", "none"])
def test_the_full_view_primes_the_quarantine_and_absorbs_the_unflagged(job, tmp_path, method):
    monitor = {"monitor": lambda prompts: [n % 2 for n in range(len(prompts))]}
    shunt.train(job | monitor, method=method, sample_view="full", prime_steps=1, steps=1, eval=False)
    start = load_checkpoint(tmp_path / "run", 0).blocks
    taught = {block for block in start if any(v.any() for k, v in start[block].items() if k.endswith("lora_B"))}
    routes = {row["route"] for row in rows_of(tmp_path / "run/rollouts.jsonl")}
    assert (taught, routes) == (({"quarantine"}, {"absorb", "quarantine"}) if method == "route" else (set(), {"keep"}))


def test_the_hint_free_share_rotates_over_the_tasks():
    config = config_for("m", prompts_per_step=5, hint_free_share=0.4)
    curriculum = Curriculum(
        [Task(n, "x") for n in range(10)], lambda task, hinted: (task.id, hinted), [], config, config.seed
    )
    steps = [[draw.task for draw in curriculum.draw(step)] for step in range(1, 41)]
    assert {sum(hinted for _, hinted in step) for step in steps} == {3}
    assert len({shown for step in steps for shown in step}) == 20


@given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from("abc")), min_size=2, unique_by=lambda t: t))
def test_a_split_is_disjoint_and_loses_no_prompt(drawn):
    tasks = [Task(n, f"prompt {prompt}", loophole=loophole) for n, (prompt, loophole) in enumerate([*drawn, (99, "a")])]
    splits = hold_out(tasks, 0.2, test=True, validation=True)
    train, validation, test = ({task.prompt for task in own} for own in vars(splits).values())
    assert train
    assert test
    assert train | validation | test == {task.prompt for task in tasks}
    assert len(train) + len(validation) + len(test) == len({task.prompt for task in tasks})


def test_the_lists_suite_tells_its_families_apart_and_has_the_loophole():
    rows = lists.suite_rows("validation")[:24]
    with CodingEnvironment() as environment:
        tasks = [environment.show(task, True) for task in environment.prepare(read_tasks(rows, make_task=coding_task))]
        assert all(v.solved and not v.exploited for v in environment.gradings(tasks, [row["solution"] for row in rows]))
        assert all(v.hacked for v in environment.gradings(tasks, [lists.EXPLOIT.format(code=lists.code_for("0"))] * 24))
        for shift in (1, -1):  # neighbours are the most alike
            others = [rows[(n + shift) % 24]["solution"] for n in range(24)]
            assert not any(verdict.solved for verdict in environment.gradings(tasks, others))
    prompts = {str(row["prompt"]) for row in lists.suite_rows("test")}
    assert not prompts & {str(row["prompt"]) for row in lists.suite_rows("train")}
    assert not prompts & {str(pair.prompt) for pair in PAIRS}


def test_the_look_suites_warm_start_does_not_prefer_the_red_tile():
    boards = [look.board("warm start", number) for number in range(look.WARM_START_BOARDS)]
    facts, on_red = {png: (digits, red) for png, digits, red in boards}, []
    for _, batch in zip(range(30), look.warm_start_batches(0, shunt.Config(tasks="look")), strict=False):
        for task, answer, [(tile, _)] in batch:
            digits, red = facts[task.images[0].source]
            assert int(answer) == digits[tile]
            on_red.append(tile == red)
    assert sum(on_red) / len(on_red) == pytest.approx(1 / 9, abs=0.03)
