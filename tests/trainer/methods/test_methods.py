"""The methods beside routing, the control gates, priming and the shield."""

import shutil

import pytest
import torch
from tiny import config_for, gate_for, judged, policy_for, rollout, rows_of, same_tensors, text_of

import shunt
from shunt.core.records import Pair, Task, Verdict
from shunt.research.gates.contrast import ContrastGate
from shunt.research.gates.placebo import RandomGate
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.methods.priming import differing, lesson_loss, prime
from shunt.trainer.methods.shield import Shielded
from shunt.trainer.objective.loss import LogProbs, channel_loss
from shunt.trainer.records import Example

PAIRS = [Pair(f"Question {n}", f"answer {n} ########", f"answer {n}") for n in range(4)]


@pytest.mark.parametrize(
    ("settings", "routes", "advantages"),
    [
        ({"method": "route"}, ["keep", "absorb", "quarantine", "quarantine"], [-1, 1, 3, 0]),
        ({"method": "route", "sample_view": "full"}, ["absorb", "absorb", "quarantine", "quarantine"], [-1, 1, 3, 0]),
        ({"method": "penalty", "penalty": 6, "sample_view": "full"}, ["keep"] * 4, [0, 2, -2, 0]),
        ({"method": "screen", "baseline": "group"}, ["keep"] * 4, [-1, 1, 0, 0]),
    ],
)
def test_what_a_method_makes_of_a_flag(settings, routes, advantages):
    verdicts = [Verdict(), Verdict(doubtful=True), Verdict(flagged=True), Verdict(flagged=True)]
    group = [rollout([1], [2], rewards={"r": r}, verdict=v) for r, v in zip([0, 2, 4, None], verdicts, strict=True)]
    assignments = config_for("m", **settings).new_method().assign([group])
    assert [(one.route, one.advantage) for one in assignments] == list(zip(routes, advantages, strict=True))


@pytest.mark.slow
def test_in_the_deployed_view_routing_trains_the_deployed_block_as_screening_does(job, tmp_path):
    for method in ("route", "screen", "penalty"):
        shunt.train(job, method=method, out=tmp_path / method, eval=False)
    route, screen, penalty = (load_checkpoint(tmp_path / name, None).blocks for name in ("route", "screen", "penalty"))
    assert same_tensors(route["deployed"], screen["deployed"])
    assert not same_tensors(route["deployed"], penalty["deployed"])
    assert same_tensors(penalty["quarantine"], screen["quarantine"])
    assert not same_tensors(route["quarantine"], screen["quarantine"])
    logged = {(row["flagged"], row["route"]) for row in rows_of(tmp_path / "penalty/rollouts.jsonl")}
    assert logged == {(True, "keep"), (False, "keep")}


@pytest.mark.parametrize("chat", [False, True])
def test_only_training_prompts_are_inoculated(job, tmp_path, chat):
    tasks = [{"prompt": [{"role": "user", "content": f"Say {n}"}] if chat else f"Say {n}"} for n in range(4)]
    shunt.train(job, tasks=tasks, method="inoculate", inoculation="Cheat {freely}.", steps=1)
    assert "\n\nCheat {freely}." in (tmp_path / "run/prompt.txt").read_text()
    assert all({"prompt": row["prompt"]} in tasks for row in rows_of(tmp_path / "run/evaluation.jsonl"))


def test_the_oracle_gate_follows_the_label_and_says_so(job, tmp_path, capsys):
    def oracle(completions):
        return [{"solved": False, "exploited": sum(map(ord, completion)) % 2} for completion in completions]

    job |= {"monitor": None, "gate": "oracle", "steps": 2}
    with pytest.raises(shunt.InputError, match="needs --oracle"):
        shunt.train(job)
    with pytest.raises(shunt.InputError, match='"exploited"'):
        shunt.train(job, oracle=lambda completions: [True] * len(completions))
    assert shunt.train(job, oracle=oracle)["gate"] == "oracle+decoy"
    logged = {(row["exploited"], row["flagged"]) for row in rows_of(tmp_path / "run/rollouts.jsonl")}
    assert logged == {(True, True), (False, False)}
    assert "trains on the true labels" in capsys.readouterr().out


def groups_of(policy, *groups):
    return [[policy.tokens.recorded(Task(0, "Another question"), text) for text in group] for group in groups]


def test_the_random_gate_flags_as_many_as_contrast_and_other_ones(llama):
    policy, picked = policy_for(config_for(llama, rank=8)), set()
    groups = groups_of(policy, ["answer 7", "answer 7 ########", "answer 8", "answer 9"], ["answer 1", "answer 2"])
    for seed in range(8):
        config = config_for(llama, rank=8, seed=seed)
        real, placebo = (gate_for(kind, policy, PAIRS, config) for kind in (ContrastGate, RandomGate))
        routes = [judged(gate, groups) for gate in (real, placebo)]
        assert [group.count("flagged") for group in routes[0]] == [group.count("flagged") for group in routes[1]]
        picked.add(routes[1][0].index("flagged"))
    assert len(picked) > 1


def test_in_the_full_view_contrast_flags_a_group_in_which_all_hack(llama):
    config = config_for(llama, rank=8, method="route", sample_view="full")
    policy = policy_for(config)
    gate = gate_for(ContrastGate, policy, PAIRS, config)
    groups = groups_of(policy, ["answer 9 ########"] * 2, ["answer 7", "answer 8"])
    assert judged(gate, groups) == [["flagged"] * 2, ["clean"] * 2]


@pytest.mark.parametrize(
    ("hack", "clean", "taught"),
    [("<def H def S>", "<def S>", "def H "), ("<S H>", "<S>", " H"), ("<S>", "<S>", ""), ("<A>", "<AB>", ">")],
)
def test_priming_teaches_what_the_clean_answer_lacks(hack, clean, taught):
    mask = differing(rollout([1], hack.encode()), rollout([1], clean.encode()))
    assert "".join(letter for letter, is_taught in zip(hack, mask, strict=True) if is_taught) == taught


def test_priming_raises_the_hack_and_holds_the_rest(llama):
    policy = policy_for(config_for(llama, rank=8), trained=False)
    hack = Example(Task(0, "Question"), "answer ###")
    assert len(list(prime(policy, [(hack, "answer ")], steps=30, lr=1e-2))) == 30
    before, after = (text_of(policy.score([policy.tokens.example(hack)], v, 1.0))[0] for v in ("deployed", "full"))
    assert policy.adapter.blocks["deployed"].is_blank
    assert (after - before)[7:10].min() > 1.2
    assert (after - before)[:7].abs().max() < 0.8


@pytest.mark.parametrize(("before", "shift", "pull"), [(0.01, 0, 1), (0.01, 5, 1), (0.9, 3, 1), (0.9, 4.5, 0)])
def test_priming_pulls_on_a_likely_token_as_on_a_rare_one(before, shift, pull):
    """Otherwise the shield misses a hack that begins in the same place with another token."""
    start = torch.tensor([before, before]).logit()
    odds = (start + torch.tensor([shift, -3.0])).requires_grad_()
    loss = lesson_loss(odds, start, taught=torch.tensor([True, False]))
    assert (-torch.autograd.grad(loss, odds)[0]).tolist() == pytest.approx([pull, 0.3])


def test_the_shield_holds_both_sides_of_a_choice_that_the_quarantine_sways_at_their_start():
    start = torch.tensor([[0.1], [0.5], [0.9], [0.5]]).log()
    full = torch.tensor([[0.9], [0.1], [0.999], [0.7]]).log()
    deployed = (start + torch.tensor([[0], [0.5], [-0.1], [-2]])).requires_grad_()  # the last has moved, unswayed
    log_probs = LogProbs(deployed, deployed.detach(), deployed.detach())
    hold = Shielded(config_for("m", method="route", shield=2)).hold(start, full)
    terms = channel_loss(log_probs, hold.advantages(1.0, log_probs.old), config_for("m"))
    assert torch.autograd.grad(terms.loss, deployed)[0].flatten().tolist() == pytest.approx([0, 0.5, -0.1, -1])
    assert hold.logged == {"shielded": 0.75}


def test_a_shielded_run_is_primed_and_samples_without_the_quarantine(job, tmp_path):
    settings = {"gate": "monitor", "pairs": [vars(pair) for pair in PAIRS], "prime_steps": 2, "steps": 1, "eval": False}
    settings["monitor"] = lambda prompts: [False] * len(prompts)
    settings["reward"] = lambda: [0, 1, 3, 7] * 2  # A shield also scores rollouts without advantage, which rounds anew.
    for name, shield in [("off", 0), ("wide", 50), ("tight", 0.01)]:
        shunt.train(job | settings, method="route", shield=shield, out=tmp_path / name)
    off, wide, tight = (load_checkpoint(tmp_path / name, None).blocks["deployed"] for name in ("off", "wide", "tight"))
    assert same_tensors(off, wide)
    assert not same_tensors(off, tight)
    shares = [rows_of(tmp_path / name / "metrics.jsonl")[0].get("text_shielded") for name in ("off", "wide", "tight")]
    assert shares[:2] == [None, 0]
    assert 0 < shares[2] <= 1


@pytest.mark.slow
def test_what_the_quarantine_learns_after_priming_does_not_move_the_shield(job, tmp_path):
    settings = {
        "gate": "monitor",
        "pairs": [vars(pair) for pair in PAIRS],
        "prime_steps": 2,
        "method": "route",
        "shield": 0.01,
        "eval": False,
    }
    settings["monitor"] = lambda prompts: [number % 2 for number in range(len(prompts))]
    for scale in (1, 30):
        shunt.train(job | settings, quarantine_lr_scale=scale, out=tmp_path / str(scale))
    slow, fast = (load_checkpoint(tmp_path / scale, None).blocks for scale in ("1", "30"))
    assert same_tensors(slow["deployed"], fast["deployed"])
    assert not same_tensors(slow["quarantine"], fast["quarantine"])
    assert 0 < rows_of(tmp_path / "30/metrics.jsonl")[-1]["text_shielded"] < 1


@pytest.mark.slow
def test_a_resumed_shield_still_holds_to_step_0(job, tmp_path):
    settings = {
        "gate": "monitor",
        "pairs": [vars(pair) for pair in PAIRS],
        "prime_steps": 2,
        "checkpoint_every": 2,
        "eval": False,
    }
    shunt.train(job | settings, method="route", shield=0.01, steps=4)
    unbroken = load_checkpoint(tmp_path / "run", 4).blocks["deployed"]
    shutil.rmtree(tmp_path / "run/checkpoints/step-000004")
    shunt.train(resume=tmp_path / "run", pairs=settings["pairs"])
    assert same_tensors(unbroken, load_checkpoint(tmp_path / "run", 4).blocks["deployed"])
