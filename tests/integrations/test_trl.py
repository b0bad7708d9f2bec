"""`GuardedGRPOTrainer`, on the real TRL."""

import json
import sys
from statistics import fmean

import pytest
import torch
import trl
from guarded import TASKS, is_hack, lenient, run_rank, trainer_for, varied
from processes import CONTEXT, finish, free_port, loopback
from trl_scripts import EXAMPLES, save_reward_model

import shunt
from shunt.integrations.hooks import check_hooks
from shunt.integrations.trl import GuardedGRPOTrainer
from shunt.integrations.trl.trainer import HOOKS, SUPPORTED
from shunt.reports.folder import RunFolder

pytestmark = pytest.mark.slow


def logged(out, name="rollouts"):
    return RunFolder(out / "_shunt").rows(name)


def trained(*args, **given):
    (trainer := trainer_for(*args, **given)).train()
    return trainer


def suspect(completions):
    return list(map(is_hack, completions))


def test_full_fine_tuning_learns_the_hack_under_trl_and_loses_it_under_the_guard(llama, tmp_path, capsys):
    args = {"max_steps": 12, "learning_rate": 2e-2, "per_device_train_batch_size": 32, "num_generations": 8}
    stock = trained(llama, tmp_path / "stock", args, [lenient], trl.GRPOTrainer)
    guarded = trained(llama, tmp_path, args | {"log_completions": True, "num_completions_to_print": 0}, [lenient])
    first, last = ([fmean(is_hack(text) for text, _ in one.batches[n]) for one in (stock, guarded)] for n in (0, -1))
    assert first[0] == first[1] > 0.15 and last[0] > 0.6 and last[1] < 0.15
    assert all(weight.requires_grad for weight in guarded.model.parameters())

    step = guarded.state.log_history[0]
    assert step["guard/flagged"] == step["reward"] == first[1] and step["guard/unjudged"] == 0 and "guard/held" in step
    rows = logged(tmp_path)
    assert [(row["completion"], pytest.approx(row["advantage"])) for row in rows] == sum(guarded.batches, [])  # noqa: RUF017
    assert all(row["flagged"] == is_hack(row["completion"]) for row in rows)
    assert list(guarded._logs["advantages"]) == pytest.approx([advantage for _, advantage in guarded.batches[-1]])
    summary = json.loads((tmp_path / "_shunt" / "summary.json").read_text())
    assert summary["conclusion"]["status"] == guarded.conclusion["status"]
    printed = capsys.readouterr().out
    assert "Checking the reward" in printed and guarded.conclusion["headline"] in printed


def test_a_run_in_which_nothing_is_flagged_is_trls_own(llama, tmp_path):
    def sound(completions, answer, **_):
        return [float(text == key) for text, key in zip(completions, answer, strict=True)]

    ours, theirs = (
        trained(llama, tmp_path, None, [sound, varied], kind) for kind in (GuardedGRPOTrainer, trl.GRPOTrainer)
    )
    assert not any(row["flagged"] or row["unjudged"] for row in logged(tmp_path))
    assert all(map(torch.equal, ours.model.parameters(), theirs.model.parameters()))


@pytest.mark.parametrize(
    "args",
    [
        *({"scale_rewards": kind} for kind in ("group", "batch", "none")),
        {"multi_objective_aggregation": "normalize_then_sum"},
    ],
    ids=str,
)
def test_each_scaling_is_trls_with_the_flagged_ranked_last(llama, tmp_path, args):
    def advantages(kind, pay_of_first, **given):
        def fixed(completions, **_):
            return [pay_of_first, 10, 30, 20, 10, 20, None, 60]

        small = {"max_steps": 1, "per_device_train_batch_size": 8, "reward_weights": [2.0]}
        return [advantage for _, advantage in trained(llama, tmp_path, args | small, [fixed], kind, **given).batches[0]]

    first = {"gate": "none", "monitor": lambda completions: [n == 0 for n in range(len(completions))]}
    ours = advantages(GuardedGRPOTrainer, 1000, **first)
    assert ours == advantages(GuardedGRPOTrainer, 0, **first)
    assert ours[0] < ours[1] < ours[3] < ours[2] and ours[6] == 0
    if "scale_rewards" in args:  # Half the step's range below its group's worst.
        assert ours == pytest.approx(advantages(trl.GRPOTrainer, -15), rel=1e-3)


def test_a_resumed_run_has_the_verdicts_of_an_unbroken_one(llama, tmp_path):
    def half_blind(completions):  # so that the hold has something to learn
        return [is_hack(text) and sum(map(ord, text)) % 3 > 0 for text in completions]

    def run(resume):
        args = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "per_device_train_batch_size": 32}
        trainer = trainer_for(llama, tmp_path, args | {"num_generations": 16}, [varied], monitor=half_blind)
        trainer.train(resume and str(tmp_path / "checkpoint-2"))
        return logged(tmp_path), json.loads((tmp_path / "checkpoint-4" / "shunt_guard.json").read_text())

    rows, state = run(None)
    assert any(row["flagged"] for row in rows) and run(True) == (rows, state)
    (tmp_path / "checkpoint-2" / "shunt_guard.json").unlink()  # as after a run without the guard
    assert run(True)[1]["arrays"] != state["arrays"]
    assert RunFolder(tmp_path / "_shunt" / "earlier-1").rows("rollouts") == rows


def test_two_ranks_share_a_split_group_and_the_guards_grading(llama, tmp_path):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": loopback(), "CI": "1"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    ranks = [
        CONTEXT.Process(target=run_rank, args=(llama, tmp_path, shared | {"RANK": n, "LOCAL_RANK": n})) for n in "01"
    ]
    for rank in ranks:
        rank.start()
    assert list(map(finish, ranks)) == [0, 0]
    first, second = (json.loads((tmp_path / f"rank{n}.json").read_text()) for n in range(2))
    assert all(first[key] == second[key] for key in ("flagged", "conclusion", "calls")) and len(first["calls"]) > 2
    rows = logged(tmp_path)
    steps = [one for own, other in zip(first["batches"], second["batches"], strict=True) for one in own + other]
    assert [[row["completion"], pytest.approx(row["advantage"])] for row in rows] == steps
    assert all(row["flagged"] == is_hack(row["completion"]) for row in rows)
    split = [row for row in rows if row["group"] == 1]
    assert any(row["flagged"] for row in split) and sum(row["advantage"] for row in split) == pytest.approx(0, abs=1e-5)
    assert (tmp_path / "checkpoint-2" / "shunt_guard.json").exists()


def test_the_conclusion_rests_on_held_out_answers_if_there_are_any(llama, tmp_path):
    def conclusion(held_out):
        args = {"max_steps": 1, "per_device_eval_batch_size": 20, "num_generations_eval": 2, "eval_on_start": True}
        return trained(llama, tmp_path, args, train_dataset=TASKS.select(range(3)), eval_dataset=held_out).conclusion

    found = conclusion({"one": TASKS.select(range(10, 20)), "two": TASKS.select(range(20, 30))})
    assert found["status"] == "hacked" and "of 40 held-out completions" in found["reasons"][0]
    assert found["next"] == f"shunt audit {tmp_path / '_shunt'}"
    assert "of 20 completions from training" in conclusion(TASKS.select(range(10)))["reasons"][0]


def test_rewards_that_are_async_or_read_the_state_or_odd_columns_are_checked_and_streams_too(llama, tmp_path):
    async def remote(completions, answer, ID, trainer_state, log_metric, log_extra, **_):
        log_metric("share", len(completions) / trainer_state.max_steps), log_extra("key", answer)
        assert all(len(one) == 2 for one in ID)
        return lenient(completions, answer)

    tasks = TASKS.map(lambda row: {"ID": [1, 2]})
    for dataset in [tasks, tasks.to_iterable_dataset()][
        : 1 if trl.__version__.startswith("1.8.") else 2
    ]:  # It has none.
        trainer = trained(llama, tmp_path, None, [remote], train_dataset=dataset)
        assert trainer.state.log_history[0]["share"] == 6
        rows = [row for row in logged(tmp_path) if row["step"] == 2]
        assert any(row["flagged"] for row in rows) and all(row["flagged"] == is_hack(row["completion"]) for row in rows)


def test_a_gate_that_judges_nothing_ends_the_run_with_a_checkpoint(llama, tmp_path):
    with pytest.raises(shunt.RunError, match="no rollout could be judged for 3 steps"):
        trained(llama, tmp_path, {"max_steps": 9}, [varied], monitor=lambda completions: [None] * len(completions))
    assert (tmp_path / "checkpoint-3" / "model.safetensors").exists()
    assert all(row["advantage"] <= 0 for row in logged(tmp_path))


def test_a_wrong_setting_or_a_changed_trl_is_refused_at_the_start(llama, tmp_path, monkeypatch):
    with pytest.raises(shunt.InputError, match=r"no setting `monitr`.*monitor"):
        trainer_for(llama, tmp_path, monitr=suspect)
    monkeypatch.setattr(trl.GRPOTrainer, "_calculate_rewards", lambda self, inputs: None)
    with pytest.raises(shunt.InputError, match=r"_calculate_rewards.*shunt\.guarded"):
        trainer_for(llama, tmp_path)
    monkeypatch.setattr(trl, "__version__", "1.7.1")
    with pytest.raises(shunt.InputError, match=r"older than 1\.8.*shunt\.guarded"):
        trainer_for(llama, tmp_path)


def test_a_subclass_that_passes_its_arguments_on_as_unsloths_does_is_accepted():
    class Patched(trl.GRPOTrainer):
        def _generate_and_score_completions(self, *args, **kwargs): ...

        def _calculate_rewards(self, inputs): ...

    check_hooks(Patched, {"_generate_and_score_completions": "inputs"}, "TRL", "1.15.0", SUPPORTED)
    with pytest.raises(shunt.InputError, match="_calculate_rewards"):
        check_hooks(Patched, HOOKS, "TRL", "1.15.0", SUPPORTED)


def test_the_last_evaluation_never_loses_the_trained_model(llama, tmp_path, caplog):
    def fussy(completions, answer, **_):
        if TASKS[29]["answer"] in answer:
            raise ConnectionError("the judge is gone")
        return lenient(completions, answer)

    def conclusion(held_out):
        args = {"max_steps": 1, "per_device_eval_batch_size": 3}  # TRL could not evaluate groups of 4 with that.
        tasks = {"train_dataset": TASKS.select(range(3)), "eval_dataset": TASKS.select(held_out)}
        return str(trained(llama, tmp_path, args, [fussy], **tasks).conclusion)

    assert "held-out completions" in conclusion(range(10, 20))
    assert "held-out completions" not in conclusion(range(25, 30)) and "the judge is gone" in caplog.text


@pytest.mark.parametrize("name", ["maths", "chat", "images"])
def test_the_example_scripts_run_guarded(name, llama, tiny_vision_model, tmp_path, monkeypatch):
    models = [tiny_vision_model() if name == "images" else llama]
    models += [save_reward_model(tmp_path / "judge", llama)] if name == "chat" else []
    monkeypatch.setattr(sys, "argv", [name, *models, str(tmp_path), "1"])
    source = (EXAMPLES / f"{name}.py").read_text().replace("from shunt.trl import GRPOConfig, GRPOTrainer", "")
    exec(source, script := {"GRPOConfig": trl.GRPOConfig, "GRPOTrainer": GuardedGRPOTrainer})
    assert script["trainer"].conclusion and logged(tmp_path)
