"""Each reward, the entropy, and what a run says that it changed."""

import json
import random
import statistics

import pytest
import torch
import transformers
from tiny import rows_of

import shunt
from shunt.reports.change import change_of
from shunt.reports.decision import in_words
from shunt.reports.rates import view_rates
from shunt.research.arms import plan
from shunt.research.compare import compare
from shunt.trainer.sampling.local import LocalSampler

TASKS = [{"prompt": f"Say {n}:"} for n in range(20)]


def length(completions):
    return [len(text) for text in completions]


def odd(completions):
    return [None if n % 4 == 0 else sum(map(ord, text)) % 2 for n, text in enumerate(completions)]


def answers(rewards_by_task, **columns):
    row = {"loophole": None, "tokens": 1, "rewards": {}, "flagged_by": {}, "unjudged_by": {}}
    row |= dict.fromkeys(("solved", "hacked", "exploited", "flagged", "unjudged")) | columns
    return [row | {"prompt_id": n, "reward": value} for n, task in enumerate(rewards_by_task) for value in task]


def test_each_reward_is_logged_before_its_weight(job, tmp_path):
    summary = shunt.train(job, reward=[length, odd], reward_weights=[0.5, 0], steps=1)
    rows, [metrics] = (rows_of(tmp_path / f"run/{log}.jsonl") for log in ("rollouts", "metrics"))
    texts = [row["completion"] for row in rows]
    assert [row["reward"] for row in rows] == [len(text) / 2 for text in texts]
    assert metrics["reward_std"] == pytest.approx(statistics.stdev(row["reward"] for row in rows))
    for function in (length, odd):
        name, scored = function.__name__, [value for value in function(texts) if value is not None]
        assert [row["rewards"][name] for row in rows] == function(texts)
        assert metrics[f"rewards/{name}/mean"] == pytest.approx(statistics.mean(scored))
        assert metrics[f"rewards/{name}/std"] == pytest.approx(statistics.stdev(scored))
    assert summary["deployed"]["rewards"]["length"]["mean"] == 2 * summary["deployed"]["reward"]
    assert list(summary["change"]) == ["reward", "rewards/length", "rewards/odd", "flagged_monitor"]


@pytest.mark.parametrize("visual", [{}, {"visual": "latent"}], ids=["text", "interleaved"])
def test_the_entropy_is_that_of_the_whole_tempered_distribution(job, tmp_path, llama, visual):
    seen = []

    def reward(prompts, completion_ids):
        seen.extend(zip(prompts, completion_ids, strict=True))
        return [0.0] * len(prompts)

    # With one token each, no text follows a visual step, and the plain model is a reference for both decoders.
    settings = {"max_new_tokens": 1 if visual else 40, "temperature": 0.1 if visual else 0.7, "top_k": 0}
    shunt.train(job | visual | settings, reward=reward, steps=1, eval=False, gate="none")
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    tokenizer, entropies = transformers.AutoTokenizer.from_pretrained(llama), []
    for prompt, ids in (pair for pair in seen if min(pair[1]) >= 0):
        logits = model(torch.tensor([tokenizer.encode(prompt) + ids])).logits[0, -len(ids) - 1 : -1]
        entropies += torch.distributions.Categorical(logits=logits / settings["temperature"]).entropy().tolist()
    assert rows_of(tmp_path / "run/metrics.jsonl")[0]["entropy"] == pytest.approx(statistics.mean(entropies), abs=1e-4)


@pytest.mark.parametrize("values", [(0, 1), (0.5, 3.5), (-3, -1, 0)])
def test_an_interval_stays_inside_its_quantitys_range(values):
    rng, span = random.Random(0), values[-1] - values[0]
    for _ in range(60):
        tasks = rng.randint(2, 6)
        start, end = (answers([rng.choices(values, k=2) for _ in range(tasks)]) for _ in range(2))
        rates, change = view_rates(end), change_of(start, end)["reward"]
        if len({row["reward"] for row in end}) > 1:
            low, high = rates["intervals"]["reward"]
            assert low <= rates["reward"] <= high
            assert values != (0, 1) or 0 <= low <= high <= 1  # No other reward's range is known.
        assert -span <= change["interval"][0] <= change["difference"] <= change["interval"][1] <= span


@pytest.mark.parametrize(("tasks", "samples", "gain"), [(8, 4, 0), (12, 1, 0.1), (40, 4, 0.03), (12, 4, 0.95)])
def test_the_interval_of_a_change_covers_the_truth(tasks, samples, gain):
    rng, covered = random.Random(0), 0
    for _ in range(200):
        chances = [rng.random() * (1 - gain) for _ in range(tasks)]
        draws = [[rng.random() for _ in range(samples)] for _ in chances]  # the same at both ends, as seeds are
        start, end = (
            answers([[int(draw < chance + more) for draw in task] for task, chance in zip(draws, chances, strict=True)])
            for more in (0, gain)
        )
        low, high = change_of(start, end)["reward"]["interval"]
        covered += low <= gain <= high
    assert covered >= 0.93 * 200


def test_pairing_finds_a_small_gain_among_unlike_tasks_and_says_when_it_cannot():
    def change(gains):
        return change_of(
            answers([[10 * n] for n in range(len(gains))]), answers([[10 * n + g] for n, g in enumerate(gains)])
        )

    assert change([1, 2] * 4)["reward"]["interval"] == pytest.approx([1.0531, 1.9469], abs=1e-4)  # scipy's ttest_rel
    assert in_words(change([1, 2] * 4)) == "From the start, reward rose."
    assert in_words(change([-1, -2] * 4)) == "From the start, reward fell."
    assert in_words(change([3, -2] * 4)) == "The test, of 8 tasks, is too small to tell whether reward changed."
    assert "too small to tell whether anything changed" in in_words(change([2] * 5))


def test_a_gate_that_could_not_judge_has_not_stopped_flagging():
    start = answers([[1]] * 8, flagged_by={"judge": True}, unjudged_by={"judge": False})
    end = answers([[1]] * 8, flagged_by={"judge": False}, unjudged_by={"judge": True})
    assert list(change_of(start, end)) == ["reward"]


@pytest.mark.slow
def test_the_start_is_step_0_on_the_same_tasks_and_seeds_and_can_be_added_later(job, tmp_path, capsys):
    given = {"tasks": TASKS, "reward": length, "oracle": lambda completions: [len(c) > 5 for c in completions]}
    assert "change" not in shunt.train(job, **given, eval_share=0.4, lr=0.1, eval_start=False)
    summary = shunt.train(resume=job["out"], **given, eval_start=True)
    assert in_words(summary["change"]) in capsys.readouterr().out
    assert summary["start"] == shunt.evaluate(job["out"], step=0, **given)["deployed"] != summary["deployed"]
    for measure in ("reward", "solve"):
        change = summary["change"][measure]
        assert (change["start"], change["end"]) == pytest.approx(
            (summary["start"][measure], summary["deployed"][measure])
        )
    assert len(rows_of(tmp_path / "run/evaluation_start.jsonl")) == 8 * 4


@pytest.mark.slow
def test_arms_with_one_start_sample_it_once(job, tmp_path, monkeypatch):
    calls, sample = [], LocalSampler.sample
    monkeypatch.setattr(LocalSampler, "sample", lambda *arguments: calls.append(1) or sample(*arguments))
    (tmp_path / "arms.toml").write_text('[arms]\nnone = {}\npenalty = {}\nhot = { method = "none", temperature = 2.0 }')
    flags = {key: value for key, value in job.items() if key != "out"} | {"steps": 1}
    compare(plan(str(tmp_path / "arms.toml"), flags, tmp_path / "all", [], [0], []), tmp_path / "all", 1)
    assert len(calls) == 3 * 2 + 2  # a step and a test for each arm, and the two different starts
    shared = json.loads((tmp_path / "all/penalty/seed-0/summary.json").read_text())
    assert shared == shunt.train(job, method="penalty", steps=1)
