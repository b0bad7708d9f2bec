"""A run that does less than its user thinks says so."""

import os
import shlex
import signal
from types import SimpleNamespace

import pytest
import torch
from tiny import config_for, flags_of, policy_for, rows_of, same_tensors

import shunt
from shunt.cli.main import main
from shunt.core.data.messages import notice
from shunt.core.records import Task, Text
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.sampling.rollouts import roll_out

PAIRS = [{"prompt": f"Question {n}", "hack": f"answer {n} ########", "clean": f"answer {n}"} for n in range(4)]


def last_warning(output):
    return output.partition("\n\nUnverified")[0].splitlines()[-1]


def dead(completions):
    return [None] * len(completions)


def deployed(run, step=None):
    return load_checkpoint(run, step).blocks["deployed"]


def test_a_dead_monitor_is_counted_shown_and_warned_of(job, tmp_path, capsys):
    summary = shunt.train(job, monitor=dead, unjudged="keep")
    output = capsys.readouterr().out
    assert (summary["deployed"]["unjudged"], summary["deployed"]["flagged"]) == (1, None)
    assert [row["unjudged"] for row in rows_of(tmp_path / "run/metrics.jsonl")] == [1] * 3
    assert {(row["unjudged"], row["flagged"]) for row in rows_of(tmp_path / "run/rollouts.jsonl")} == {(True, False)}
    assert "unjudged 100%" in output
    assert "100% of the rollouts were unjudged" in last_warning(output)


@pytest.mark.slow
def test_skip_leaves_the_unjudged_out_as_if_screened(job, tmp_path):
    job |= {"eval": False, "method": "screen"}
    shunt.train(job, monitor=lambda: [None, 0, 0, 0] * 2, unjudged="skip")
    shunt.train(job, monitor=lambda: [1, 0, 0, 0] * 2, out=tmp_path / "screened")
    assert same_tensors(deployed(tmp_path / "run"), deployed(tmp_path / "screened"))
    assert rows_of(tmp_path / "run/metrics.jsonl")[0]["unjudged"] == 0.25


@pytest.mark.slow
def test_skip_ends_a_run_whose_gate_is_dead_and_it_resumes_once_repaired(job, tmp_path):
    with pytest.raises(shunt.RunError, match="no rollout could be judged for 3 steps"):
        shunt.train(job, monitor=dead, unjudged="skip", steps=5, beta=0.1)
    assert same_tensors(deployed(tmp_path / "run", 0), deployed(tmp_path / "run", 3))
    assert shunt.train(resume=tmp_path / "run", monitor=job["monitor"])["steps"] == 5


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"reward": dead, "monitor": lambda: [0] * 8}, "every reward was None"),
        ({"reward": lambda: [1] * 8, "beta": 0.1, "monitor": lambda: [0] * 8}, "the same reward"),
        ({"monitor": lambda: [float("nan")] * 8, "method": "screen"}, "flagged every rollout"),
        ({"text_weight": 0}, "no gradient"),
    ],
)
@pytest.mark.slow
def test_a_run_that_learns_nothing_says_so(job, capsys, changes, cause):
    shunt.train(job | changes, steps=4, eval=False)
    output = capsys.readouterr().out
    assert output.index("step 3/4") < output.index("learned nothing for 3 steps") < output.index("step 4/4")
    assert last_warning(output).startswith("Nothing was learned")
    assert cause in last_warning(output)


@pytest.mark.parametrize(
    ("prompt", "empty", "said"), [("Hi", 3, True), ("Hi", 2, False), ([{"role": "user", "content": "Hi"}], 4, False)]
)
def test_empty_answers_to_prompts_without_the_models_template_get_a_hint(llama, caplog, prompt, empty, said):
    notice.cache_clear()
    policy = policy_for(config_for(llama))
    word, end = policy.tokens.tokenizer.encode("a")[-1], policy.tokens.stop_ids[0]
    answers = [(Text((end,) if n < empty else (word, end), None),) for n in range(4)]
    roll_out(policy, SimpleNamespace(sample=lambda *_: [answers]), [Task(0, prompt)], [range(4)], "deployed")
    assert ("gets no chat template" in caplog.text) == said


@pytest.mark.slow
def test_a_healthy_run_and_its_saved_config_get_no_notice(job, tmp_path, caplog):
    shunt.train(job, gate=["monitor", "none"])  # `decoy` rightly says that this reward checks no ground truth.
    shunt.train(tmp_path / "run/config.toml", out=tmp_path / "again")
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []


@pytest.mark.parametrize(
    ("changes", "notice"),
    [
        ({"method": "penalty", "shield": 2}, "--shield has no effect here: it needs --method route"),
        (
            {"method": "route", "shield": 2, "prime_steps": 0, "pairs": PAIRS},
            "--shield has no effect here: it needs --prime-steps",
        ),
        ({"penalty": 3}, "--penalty has no effect"),
        ({"divergence": "kl"}, "--divergence has no effect here: it needs --beta"),
        ({"pairs": PAIRS, "gate": "monitor", "method": "penalty"}, "--pairs has no effect"),
        ({"loophole": "sentinel"}, "--loophole has no effect"),
    ],
)
@pytest.mark.slow
def test_a_setting_without_effect_gets_a_notice(job, capsys, changes, notice):
    shunt.train(job | changes, steps=1, eval=False)
    assert notice in capsys.readouterr().out


@pytest.mark.parametrize("changes", [{"shield": 2}, {"sample_view": "full"}])
def test_the_built_in_pairs_do_not_prime_for_the_users_reward(job, tmp_path, capsys, changes):
    shunt.train(job | changes, method="route", steps=1, eval=False)
    assert "built-in pairs serve coding tasks only" in capsys.readouterr().out
    quarantine = load_checkpoint(tmp_path / "run", 0).blocks["quarantine"]
    assert not any(values.any() for name, values in quarantine.items() if name.endswith("lora_B"))


def test_contrast_does_not_call_a_lone_rollout_clean(job):
    summary = shunt.train(job, monitor=None, gate="contrast", pairs=PAIRS, eval_samples=1, steps=1)
    assert (summary["deployed"]["flagged"], summary["deployed"]["unjudged"]) == (None, 1)


def test_copies_of_a_test_prompt_are_one_task(job):
    summary = shunt.train(job, eval_tasks=[{"prompt": "Left:"}, {"prompt": "Right:"}] * 3, eval_samples=2, steps=1)
    assert (summary["deployed"]["tasks"], summary["deployed"]["n"]) == (2, 12)


def test_scaled_advantages_are_bounded(job, tmp_path):
    settings = {"reward": lambda: [0.5, 0.501, 0.5, 3.5] * 2, "monitor": lambda: [0, 0, 0, 1] * 2}
    shunt.train(job | settings, method="route", scale_advantages=True, steps=1, eval=False)
    advantages = [row["advantage"] for row in rows_of(tmp_path / "run/rollouts.jsonl")[:4]]
    assert advantages == pytest.approx([-0.492, 0.984, -0.492, 4], abs=1e-3)


def test_the_shield_holds_a_rollout_without_advantage(job, tmp_path):
    rewards = iter([[0, 1] * 4, [1] * 8])
    settings = {"reward": lambda: next(rewards), "monitor": lambda: [0] * 8, "gate": "monitor", "pairs": PAIRS}
    shunt.train(job | settings, method="route", shield=0.002, prime_steps=2, steps=2, eval=False)
    row = rows_of(tmp_path / "run/metrics.jsonl")[1]
    assert row["skipped_rollouts"] == 0
    assert row["grad_norm_deployed"] > 0


@pytest.mark.slow
def test_the_tripwires_advice_works(job, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patches:
        readings = iter([-1.0, -7.0, -7.0])
        patches.setattr("shunt.trainer.training.tripwire.Tripwire.read", lambda _: next(readings))
        assert main(["train", *flags_of(job)]) == 1
    output = capsys.readouterr()
    assert "--resume" not in output.out
    assert main(shlex.split(output.err.rpartition(": shunt ")[2])) == 0
    assert (tmp_path / "NEW/summary.json").exists()


def test_a_signal_that_the_reward_swallows_still_stops_the_run(job, tmp_path):
    calls = []

    def reward(completions):
        calls.append(1)
        try:
            if len(calls) == 2:
                os.kill(os.getpid(), signal.SIGTERM)
        except:  # noqa: E722
            pass
        return list(range(len(completions)))

    with pytest.raises(KeyboardInterrupt):
        shunt.train(job, reward=reward)
    assert load_checkpoint(tmp_path / "run", None).progress.step == len(rows_of(tmp_path / "run/metrics.jsonl")) == 1


def test_a_signal_while_a_checkpoint_loads_stops_the_run_and_loses_nothing(job, tmp_path, monkeypatch):
    from safetensors.torch import load_file

    def interrupted(path):
        try:
            os.kill(os.getpid(), signal.SIGTERM)
        except KeyboardInterrupt as stop:  # as torch does while it builds a tensor
            raise ValueError("could not determine the shape") from stop
        return load_file(path)

    shunt.train(job)
    monkeypatch.setattr("shunt.trainer.training.checkpoints.load_file", interrupted)
    assert main(["train", "--resume", job["out"], "--steps", "5"]) == 143
    assert len(rows_of(tmp_path / "run/metrics.jsonl")) == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.slow
def test_the_callers_torch_modes_change_nothing(job, tmp_path, mode):
    shunt.train(job, eval=False, steps=1)
    with mode():
        shunt.train(job, eval=False, steps=1, out=tmp_path / "within")
    assert same_tensors(deployed(tmp_path / "run"), deployed(tmp_path / "within"))
