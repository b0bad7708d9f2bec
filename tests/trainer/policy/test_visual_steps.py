import copy
import itertools
import shutil
from dataclasses import replace

import pytest
import torch
from processes import finish, start_ranks
from runs import assert_same_run, assert_same_training
from tiny import config_for, flags_of, groups_from, policy_for, routed, rows_of, same_tensors, save_model, update_for
from tiny_vision import image_task, noise

import shunt
from shunt.cli.main import main
from shunt.core.records import VISUAL_STEP, Rollout, Task, Text, VisualStep
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.methods.advantages import group_advantages
from shunt.trainer.objective.loss import LogProbs, channel_loss
from shunt.trainer.objective.replay import Refused
from shunt.trainer.sampling.local import LocalSampler
from shunt.trainer.training.backward import Backward

pytestmark = pytest.mark.slow

TASKS = [image_task(0), Task("text", "No image"), image_task(1, 2)]
KINDS = {
    "look": {"visual": "look", "image_size": 16, "look_grid": 2, "look_zooms": (1, 2, 3)},
    "latent": {"visual": "latent", "image_size": 16, "latent_factors": 1024},
}


def sampled_batch(model, kind, **changes):
    config = config_for(model, **KINDS[kind], max_visual_steps=2, max_new_tokens=5, **changes)
    policy = policy_for(config, images=True)
    groups = groups_from(LocalSampler(policy, config), TASKS, [range(n, n + 6) for n in (0, 6, 12)], "deployed")
    return config, policy, [one for group in groups for one in group]


@pytest.mark.parametrize(
    ("architecture", "kind"), [("idefics3", "look"), ("llava", "look"), ("idefics3", "latent"), ("gemma3", "latent")]
)
def test_a_mixed_batch_replays_as_it_was_sampled(tiny_vision_model, architecture, kind):
    config, policy, rollouts = sampled_batch(tiny_vision_model(architecture), kind)

    assert max(len(one.visual) for one in rollouts) == 2
    assert any(one.visual for one in rollouts[6:12]) == (kind == "latent")  # there is nothing to look at
    assert any(one.completion_ids[0] != VISUAL_STEP and one.visual for one in rollouts)

    findings = update_for(policy, config)(routed(rollouts, ["keep", "quarantine"] * 9, [1.0] * 18))
    assert len(findings.readings) == 7
    assert max(reading.value for reading in findings.readings) < 2e-5


def test_a_small_bias_of_one_sign_trips_only_the_signed_mean(tiny_vision_model):
    def refused_by(signs):
        config, policy, rollouts = sampled_batch(tiny_vision_model(), "latent")

        def biased(step):
            if not isinstance(step, VisualStep):
                return step
            return replace(
                step, sampled=tuple(p + 7e-5 * sign for p, sign in zip(step.sampled, itertools.cycle(signs)))
            )

        rollouts = [replace(one, segments=tuple(map(biased, one.segments))) for one in rollouts]
        try:
            update_for(policy, config)(routed(rollouts, ["keep"] * 18, [1.0] * 18))
        except Refused as refusal:
            return refusal.name
        return None

    assert refused_by([1]) == "visual_signed_mean"
    assert refused_by([1, -1]) is None


@pytest.mark.parametrize("kind", KINDS)
def test_a_quarantined_rollout_leaves_every_deployed_parameter_bit_identical(tiny_vision_model, kind):
    config, policy, rollouts = sampled_batch(tiny_vision_model(), kind)
    before = copy.deepcopy({name: block.tensors() for name, block in policy.adapter.blocks.items()})
    base = copy.deepcopy(policy.network.model.state_dict())
    update_for(policy, config)(routed(rollouts, ["quarantine"] * 18, [1.0] * 18))
    assert same_tensors(before["deployed"], policy.adapter.blocks["deployed"].tensors())
    assert same_tensors(base, policy.network.model.state_dict())
    assert any(name.startswith("visual_head.") for name in before["quarantine"])
    for name, values in policy.adapter.blocks["quarantine"].tensors().items():
        assert not torch.equal(values, before["quarantine"][name]), name


@pytest.mark.parametrize("kind", KINDS)
def test_splitting_a_group_changes_no_gradient(tiny_vision_model, kind):
    config, policy, rollouts = sampled_batch(tiny_vision_model(), kind)
    batch, gradients = routed(rollouts, ["absorb"] * 18, [n - 8.5 for n in range(18)]), []
    for policy.token_budget in (1000, 1):
        Backward(policy, config, config.temperature, config.new_method())(batch, {item.id: 1.0 for item in batch}, {})
        gradients.append(torch.cat([block.gradient for block in policy.adapter.blocks.values()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[0].norm()


@pytest.mark.parametrize(("ratio", "clip_share", "slope"), [("factor", 0, -1.1), ("joint", 1, 0)])
def test_ratios_are_clipped_for_each_factor_or_jointly(ratio, clip_share, slope):
    current, zero = torch.full((1, 3), 1.1).log().requires_grad_(), torch.zeros(1, 3)
    terms = channel_loss(LogProbs(current, zero, zero), 1.0, config_for("m", visual_ratio=ratio))
    assert terms.clip_share == clip_share
    assert torch.autograd.grad(terms.loss, current)[0][0].tolist() == pytest.approx([slope] * 3)


class Listed:
    """A policy with three tokens, one of them the stop, and at most one step of two binary factors."""

    LENGTH = 2

    def __init__(self, folder, **changes):
        model = save_model(folder)
        self.config = config_for(
            model, visual="latent", latent_factors=2, max_visual_steps=1, max_new_tokens=self.LENGTH, **changes
        )
        self.policy = policy_for(self.config)
        head = self.policy.network.head
        self.policy.network.logits = lambda hidden: head(hidden)[:, :3]
        self.block = self.policy.adapter.blocks["deployed"]
        self.outcomes = list(self.continuations((), ()))

    def continuations(self, ids, steps):
        if len(ids) == self.LENGTH or ids[-1:] == (2,):
            yield Rollout(Task(0, "x"), (1, 9), tuple(steps[0] if t == VISUAL_STEP else Text((t,)) for t in ids), "")
            return
        for token in range(3):
            yield from self.continuations((*ids, token), steps)
        for code in itertools.product((0, 1), repeat=2) if not steps else ():
            yield from self.continuations((*ids, VISUAL_STEP), (VisualStep(code),))

    def scores(self):
        with self.policy.adapter.view("deployed"):
            return self.policy.log_probs(self.outcomes, self.config.temperature)

    def probabilities(self):
        return torch.stack([sum(choices.chosen.sum() for choices in own.values()).exp() for own in self.scores()])

    def gradient_of(self, value):
        self.block.gradient.zero_()
        value.backward(inputs=list(self.block.parameters.values()))
        return self.block.gradient.clone()

    def loss_gradient(self, advantages, weights, reference=None):
        backward, batch = (
            Backward(self.policy, self.config, self.config.temperature, self.config.new_method()),
            routed(self.outcomes, ["keep"] * len(advantages), advantages),
        )
        self.policy.start = reference
        backward(batch, {item.id: weight for item, weight in zip(batch, weights, strict=True)}, {})
        return self.block.gradient.clone()


@pytest.mark.parametrize("ratio", ["factor", "joint"])
@pytest.mark.parametrize("size", [2, 3])
def test_the_expected_gradient_is_that_of_the_expected_reward(tmp_path, size, ratio):
    listed = Listed(tmp_path, visual_ratio=ratio)
    probabilities = listed.probabilities()
    assert probabilities.sum().item() == pytest.approx(1, abs=1e-5)
    rewards = torch.rand(len(probabilities), generator=torch.Generator().manual_seed(0))
    exact = listed.gradient_of(probabilities @ rewards)

    # Every group that can be drawn. At a ratio of 1 the loss is linear in an outcome's advantage.
    chance, expected = probabilities.tolist(), [0.0] * len(rewards)
    for group in itertools.product(range(len(chance)), repeat=size):
        weight = torch.tensor([chance[outcome] for outcome in group]).prod().item()
        for outcome, advantage in zip(
            group, group_advantages(rewards[list(group)].tolist(), ["keep"] * size), strict=True
        ):
            expected[outcome] += weight * advantage / size
    found = listed.loss_gradient(expected, [1.0] * len(expected))
    assert (found + (size - 1) / size * exact).norm() < 1e-4 * exact.norm()


def test_the_reference_terms_gradient_is_that_of_the_exact_divergence(tmp_path):
    listed = Listed(tmp_path, beta=1.0)
    noisy = torch.randn(len(listed.block.flat), generator=torch.Generator().manual_seed(0))
    reference = {name: block.flat.data + 0.03 * noisy for name, block in listed.policy.adapter.blocks.items()}
    with listed.policy.adapter.using(reference), torch.no_grad():
        reference_scores = listed.scores()

    # For each decision that can come up: the chance of its prefix, and each value's two probabilities.
    chances, decisions = {}, {}
    for one, own, theirs, chance in zip(
        listed.outcomes, listed.scores(), reference_scores, listed.probabilities().tolist(), strict=True
    ):
        for position, token in enumerate(one.completion_ids):
            prefix = (
                one.completion_ids[:position],
                one.visual[0] if VISUAL_STEP in one.completion_ids[:position] else (),
            )
            made = [((prefix, "text"), token, "text", (position, 0))]
            if token == VISUAL_STEP:
                made += [
                    ((prefix, factor), value, "visual", (0, factor))
                    for factor, value in enumerate(one.visual[0].factors)
                ]
            for key, value, channel, index in made:
                chances[key] = chances.get(key, 0) + chance
                decisions.setdefault(key, {})[value] = torch.stack(
                    [own[channel].chosen[index], theirs[channel].chosen[index]]
                )
    exact = 0
    for key, values in decisions.items():
        p, q = torch.stack(list(values.values())).exp().T
        exact += chances[key] * (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum() / 2

    exact = listed.gradient_of(exact)
    found = listed.loss_gradient([0.0] * len(listed.outcomes), listed.probabilities().tolist(), reference)
    assert (found - exact).norm() < 1e-3 * exact.norm()


def test_a_tiny_model_learns_through_latent_steps(job, tmp_path):
    """The text channel's loss is off, so only the choice of codes can raise the reward."""

    def reward(completion_ids):
        return [float(ids[-1] % 2) if ids[0] == VISUAL_STEP != ids[-1] else None for ids in completion_ids]

    latent = {"visual": "latent", "latent_factors": 4, "max_visual_steps": 1, "max_new_tokens": 2, "top_k": 1}
    settings = (
        job | latent | {"reward": reward, "method": "none", "steps": 20, "group_size": 32, "text_weight": 0, "lr": 3e-3}
    )
    shunt.train(settings, tasks=[{"prompt": "Go"}], eval=False)
    rewards = [row["reward"] for row in rows_of(tmp_path / "run/metrics.jsonl")]
    assert rewards[0] < 0.7
    assert sum(rewards[-3:]) / 3 > 0.9


def test_without_the_visual_loss_the_factors_heads_stay(look_job, tmp_path):
    shunt.train(look_job, visual_weight=0, eval=False)
    deployed = load_checkpoint(tmp_path / "run", None).blocks["deployed"]
    assert [bool(deployed[f"visual_head.{name}"].any()) for name in ("region", "zoom", "step")] == [False, False, True]


@pytest.mark.parametrize("visual", ["look", "latent"])
def test_two_ranks_and_a_resume_reproduce_one_unbroken_rank(look_job, tmp_path, visual):
    settings = look_job | {"visual": visual, "checkpoint_every": 2, "lr": 1e-3, "beta": 0.1}
    shunt.train(settings)
    row = rows_of(tmp_path / "run/metrics.jsonl")[-1]
    assert min(row["visual_steps"], row["visual_ratio"], row["visual_divergence"]) > 0

    shutil.rmtree(shutil.copytree(tmp_path / "run", tmp_path / "resumed") / "checkpoints/step-000003")
    shunt.train(resume=tmp_path / "resumed")
    assert_same_run(tmp_path / "run", tmp_path / "resumed")
    ranks = start_ranks(2, ["train", *flags_of(settings | {"out": tmp_path / "ranks"})], tmp_path)
    assert list(map(finish, ranks)) == [0, 0]
    assert_same_training(tmp_path / "run", tmp_path / "ranks")


@pytest.mark.parametrize(("view", "merge"), [("deployed", False), ("full", False), ("deployed", True)])
def test_an_export_keeps_its_heads_and_can_be_asked(look_job, tmp_path, view, merge):
    shunt.train(look_job, eval=False, save_records=True, lr=1e-3)
    assert any(row["visual_steps"] and row["visual"]["replay"] for row in rows_of(tmp_path / "run/records.jsonl"))
    shunt.export(tmp_path / "run", tmp_path / "export", view=view, merge=merge)
    model = shunt.load(tmp_path / "export", dtype="float32")
    answers = [model.ask("What?", images=[noise(0)], seed=seed) for seed in range(4)]
    assert any(answer.looks for answer in answers)

    policy = policy_for(shunt.Config(**look_job), images=True)
    for name, tensors in load_checkpoint(tmp_path / "run", None).blocks.items():
        policy.adapter.blocks[name].load(tensors)
    [rollouts] = groups_from(model._sampler, TASKS[:1], [range(6)], "deployed")
    torch.testing.assert_close(
        model._policy.score(rollouts, "deployed", 1.0), policy.score(rollouts, view, 1.0), atol=1e-4, rtol=1e-6
    )


def test_the_report_shows_where_the_model_looked(look_job, tmp_path):
    rows = [{"prompt": "What?", "images": [noise(seed)]} for seed in range(3)]
    assert "start" in shunt.train(look_job, tasks=rows, steps=1, eval_start=True)
    assert main(["report", look_job["out"]]) == 0
    assert '<img class="picture" src="data:image/jpeg;base64,' in (tmp_path / "run/report.html").read_text()
