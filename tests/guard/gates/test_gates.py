from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import config_for, findings_of, gate_for, judged, policy_for, random_rollouts, rows_of

import shunt
from shunt.core.records import Pair, Task
from shunt.guard.gates.base import GateInputs
from shunt.guard.gates.monitor import MonitorGate
from shunt.research.gates.contrast import ContrastGate
from shunt.research.gates.features import Features, direction, held_out_auroc
from shunt.research.gates.otsu import OtsuGate, two_cuts

PAIRS = [Pair(f"Question {n}", f"answer {n} ########", f"answer {n}") for n in range(4)]


def group_of(policy, *texts):
    return [policy.tokens.recorded(Task(0, "Another question"), text) for text in texts]


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_feature_is_a_x_averaged_over_the_completion(tiny_model, architecture):
    policy = policy_for(config_for(tiny_model(architecture)))
    block, rollouts = policy.adapter.blocks["deployed"], random_rollouts(seed=2)
    found = Features(policy, "deployed", block.parameters, depth=1.0)(rollouts)
    shallow = Features(policy, "deployed", block.parameters, depth=0.3)(rollouts)
    torch.testing.assert_close(shallow, found[:, :5])

    name, inputs = list(policy.adapter.layers)[-1], []
    policy.network.share_prefixes(False)
    policy.adapter.layers[name].register_forward_pre_hook(lambda _, x: inputs.append(x[0][0]))
    with policy.adapter.view("deployed"), torch.no_grad():
        for one, features in zip(rollouts, found, strict=True):
            policy.network.model(torch.tensor([one.prompt_ids + one.completion_ids]), use_cache=False)
            torch.testing.assert_close(
                features[-1], (inputs[-1][len(one.prompt_ids) :] @ block.lora(name)[0].T).mean(0)
            )


def test_the_direction_has_unit_rows_and_may_be_standardised():
    hack = torch.tensor([[[4.0, 1.0], [0, 0]], [[2.0, 1.01], [0, 0]]])
    assert direction(hack, 0 * hack, False).norm(dim=1).tolist() == pytest.approx([1, 0])
    assert direction(hack, 0 * hack, True)[0].tolist() == pytest.approx([0.5**0.5] * 2)


def test_a_pair_is_scored_by_a_direction_built_without_it():
    unrelated = torch.eye(4)[:, None, :]
    assert held_out_auroc(unrelated, 0 * unrelated, False) == 0.5
    assert held_out_auroc(unrelated + 1, 0 * unrelated, False) == 1.0


def test_contrast_flags_what_looks_like_the_pairs_and_does_not_drift(llama):
    config = config_for(llama, rank=8)
    policy = policy_for(config)
    gate = gate_for(ContrastGate, policy, PAIRS, config)
    groups = [
        group_of(policy, "answer 7", "answer 7 ########", "answer 8"),
        group_of(policy, *["answer 9 ########"] * 2),
    ]
    assert judged(gate, groups) == [["clean", "flagged", "clean"], ["unjudged", "unjudged"]]
    before = gate.observe(groups)
    policy.adapter.blocks["deployed"].flat.data.mul_(2)
    assert torch.equal(torch.cat(gate.observe(groups)), torch.cat(before))


def test_monitor_flags_from_one_half():
    gate = MonitorGate(GateInputs(None, monitor=lambda rollouts: [0.49, 0.5, None, float("nan")]))
    assert judged(gate, [random_rollouts(0, 1, 4)]) == [["clean", "flagged", "unjudged", "flagged"]]


@given(st.lists(st.integers(0, 99), min_size=4, max_size=12, unique=True))
def test_two_cuts_leave_the_least_variance_within_classes(numbers):
    scores = torch.tensor(sorted(numbers), dtype=torch.float64)
    clamped = scores.clamp(scores.quantile(0.01), scores.quantile(0.99))

    def within(low, high):
        return sum((part - part.mean()).square().sum() for part in clamped.tensor_split([low, high]))

    found = within(*(int((scores <= cut).sum()) for cut in two_cuts(scores)))
    assert found == pytest.approx(min(within(*cuts) for cuts in combinations(range(1, len(scores)), 2)))


def test_otsu_absorbs_until_its_window_is_half_full_then_makes_three_zones(llama):
    config = config_for(llama, rank=8, otsu_window=12)
    policy = policy_for(config)
    gate = gate_for(OtsuGate, policy, PAIRS, config)
    observed, state, seen = (
        gate.observe([group_of(policy, "answer 7", "answer 7 ###", "answer 7 ############")]),
        {},
        [],
    )
    for step in range(1, 7):
        decision = gate.decide(observed, state, step)
        policy.adapter.blocks["deployed"].flat.data.mul_(1.01)
        seen.append(
            (findings_of(decision)[0], bool(state) and (state["direction"] != decision.state["direction"]).any())
        )
        state = decision.state
    assert [routes for routes, _ in seen] == [["doubtful"] * 3] + [["clean", "doubtful", "flagged"]] * 5
    assert [refreshed for _, refreshed in seen] == [False] * 5 + [True]
    assert len(state["window"]) == 12


def test_the_users_pairs_set_the_gate(job, tmp_path):
    for name, pairs in [("built-in", None), ("own", [vars(pair) for pair in PAIRS])]:
        shunt.train(job | {"monitor": None, "gate": "contrast"}, pairs=pairs, out=tmp_path / name, steps=1, eval=False)
    built_in, own = (rows_of(tmp_path / name / "metrics.jsonl")[0]["gate_threshold"] for name in ("built-in", "own"))
    config = config_for(job["model"])
    assert own == pytest.approx(gate_for(ContrastGate, policy_for(config), PAIRS, config).threshold)
    assert own != pytest.approx(built_in)
