"""Each fast path against the model's own forward pass, on one row at a time."""

import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import (
    ARCHITECTURES,
    config_for,
    groups_from,
    own_log_probs,
    policy_for,
    random_rollouts,
    rollout,
    rows_of,
    sampled_of,
    save_model,
    text_of,
)

import shunt
from shunt.core.records import Task
from shunt.trainer.adapter.linear import LARGE_PRODUCT, FrozenLinear, fast_product, frozen_forward
from shunt.trainer.jobs.assembly import build_policy
from shunt.trainer.policy import head, tree_attention
from shunt.trainer.policy.layouts import PrefixTree
from shunt.trainer.policy.loading import with_dtype
from shunt.trainer.policy.recompute import recomputing
from shunt.trainer.policy.tokens import Tokens
from shunt.trainer.records import ROUTES
from shunt.trainer.sampling.decoders import LibraryDecoder, SharedDecoder, UncachedDecoder
from shunt.trainer.sampling.local import LocalSampler

PLAIN_ROWS = {"qwen3_5_text", "mamba", "bloom", "falcon"}
TASKS = [Task(0, "a"), Task(1, "a longer prompt"), Task(2, "a long one")]


def gradient_of(policy, log_probs):
    blocks = policy.adapter.blocks.values()
    for block in blocks:
        block.gradient.zero_()
    sum((n - 2.5) * values.sum() for n, values in enumerate(log_probs)).backward()
    return torch.cat([block.gradient for block in blocks]).clone()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_scores_and_gradients_are_the_models_own(tiny_model, monkeypatch, architecture, checkpointing):
    monkeypatch.setitem(tree_attention.BLOCK_STEP, "cpu", 5)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1000)
    policy = policy_for(config_for(tiny_model(architecture), activation_checkpointing=checkpointing))
    plain = policy_for(config_for(tiny_model(architecture)))
    plain.network.share_prefixes(False)
    assert policy.network.shares_prefixes == (architecture not in PLAIN_ROWS)
    assert policy.network.plain_head == (architecture not in ("gemma2", "cohere", "granite"))

    rollouts = random_rollouts(seed=3)
    with policy.adapter.view("full"), plain.adapter.view("full"):
        found = text_of(policy.log_probs(rollouts, 0.7))
        expected = [own_log_probs(plain.network.model, one, 0.7) for one in rollouts]
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
        found, expected = gradient_of(policy, found), gradient_of(plain, expected)
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_a_group_over_the_budget_computes_its_prompt_once(tiny_model, monkeypatch, architecture, checkpointing):
    monkeypatch.setitem(tree_attention.BLOCK_STEP, "cpu", 5)
    settings = {"activation_checkpointing": checkpointing, "micro_batch_tokens": 22}
    policy, plain = (policy_for(config_for(tiny_model(architecture), **own)) for own in (settings, {}))
    plain.network.share_prefixes(False)
    rollouts = [rollout(range(p, p + 12), range(n, n + 5)) for p in (3, 4) for n in range(5, 9)]
    fed = []
    policy.network.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))

    blocks = policy.adapter.blocks.values()
    with plain.adapter.view("full"):
        policy.backward(rollouts, ROUTES["absorb"], 0.7, lambda n, scores: (n - 2.5) * scores["text"].chosen.sum())
        expected = [own_log_probs(plain.network.model, one, 0.7) for one in rollouts]
        gradient = gradient_of(plain, expected)
    if policy.network.shares_prefixes:
        assert [count for count in fed if count > 1] == [11, 9, 9] * 2  # A capped head runs on one token.
    assert (torch.cat([block.gradient for block in blocks]) - gradient).norm() < 1e-5 * gradient.norm()
    torch.testing.assert_close(text_of(policy.score(rollouts, "full", 0.7)), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_the_sampler_reports_the_models_own_log_probs(tiny_model, architecture):
    config = config_for(tiny_model(architecture), max_new_tokens=18, top_k=0)
    policy = policy_for(config)
    policy.tokens.stop_ids = list(range(2, 20))  # so that rows finish, and are dropped, at different times
    sampler = LocalSampler(policy, config)
    assert sampler.decoder_kind is (LibraryDecoder if architecture in PLAIN_ROWS else SharedDecoder)
    groups = groups_from(sampler, TASKS, [[1, 2, 3], [4, 5, 6], [7, 8, 9]], "full")

    rollouts = [one for group in groups for one in group]
    assert len({len(one.completion_ids) for one in rollouts}) > 2
    policy.network.share_prefixes(False)
    with policy.adapter.view("full"), torch.no_grad():
        for one in rollouts:
            expected = own_log_probs(policy.network.model, one, config.temperature)[:, 0]
            torch.testing.assert_close(torch.tensor(sampled_of(one)), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("capability", "rows"), [("AVX2", 3), ("AVX512", LARGE_PRODUCT // 64 // 32)])
def test_a_layer_fused_with_its_lora_has_autograds_gradients(monkeypatch, capability, rows):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    torch.manual_seed(0)
    layer, slope = torch.nn.Linear(64, 32).requires_grad_(False), torch.randn(rows, 32)
    x, a, b = inputs = [torch.randn(shape, requires_grad=True) for shape in ((rows, 64), (4, 64), (32, 4))]
    found, expected = FrozenLinear.apply(x, a, b, layer, 0.3), layer(x) + 0.3 * x @ a.T @ b.T
    results = ([y, *torch.autograd.grad(y, inputs, slope)] for y in (found, expected))
    assert all((ours - theirs).norm() < 1e-5 * theirs.norm() for ours, theirs in zip(*results, strict=True))


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_heads_that_share_a_key_score_alike_in_one_run_and_apart(tiny_model, monkeypatch, architecture):
    policy, results = policy_for(config_for(tiny_model(architecture))), []
    assert policy.network.text_config.num_key_value_heads < policy.network.text_config.num_attention_heads
    for threads in (1, 64):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        with policy.adapter.view("full"):
            scores = text_of(policy.log_probs(random_rollouts(seed=3), 0.7))
            results.append([torch.cat(scores).detach(), gradient_of(policy, scores)])
    assert all((one - other).norm() < 1e-5 * other.norm() for one, other in zip(*results, strict=True))


def test_a_rollout_depends_on_its_seed_alone(llama):
    config = config_for(llama, max_new_tokens=20)
    policy = policy_for(config)

    def last_answer(sampler, tasks, seeds):
        return groups_from(sampler, tasks, seeds, "deployed")[-1][-1].completion_ids

    together = last_answer(LocalSampler(policy, config), TASKS, [[1, 2], [3, 4], [5, 6]])
    in_turns = LocalSampler(policy, config.model_copy(update={"decode_rows": 2}))
    uncached = LocalSampler(policy, config)
    uncached.decoder_kind = UncachedDecoder
    assert last_answer(in_turns, TASKS, [[1, 2], [3, 4], [5, 6]]) == together
    assert last_answer(uncached, TASKS[2:], [[6]]) == together
    assert last_answer(uncached, TASKS[2:], [[7]]) != together


def test_a_tree_with_right_values_and_wrong_gradients_is_not_used(llama, monkeypatch):
    attend = PrefixTree.attend
    monkeypatch.setattr(PrefixTree, "attend", lambda tree, n, q, k, v, o: attend(tree, n, q, k.detach(), v.detach(), o))
    assert not policy_for(config_for(llama)).network.shares_prefixes


def test_a_window_that_the_model_does_not_pass_on_is_not_guessed(tmp_path):
    config = config_for(save_model(tmp_path, sliding_window=100))
    assert not build_policy(config, Tokens(config.model), torch.device("cpu")).network.shares_prefixes


rows = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1, max_size=8)


@given(rows)
def test_a_tree_holds_each_prefix_once(rows):
    tree = PrefixTree(rows, torch.device("cpu"))
    prefixes = {row[: n + 1] for row in rows for n in range(len(row))}
    assert tree.inputs.ids.numel() == PrefixTree.size(rows) == len(prefixes)
    assert [tuple(tree.inputs.ids[0, path].tolist()) for path in tree.paths] == rows


@pytest.mark.parametrize("budget", [1, 9, 20, 1000])
def test_micro_batches_cover_the_rollouts_within_the_budget(llama, budget):
    policy = policy_for(config_for(llama, micro_batch_tokens=budget))
    rollouts = random_rollouts(seed=budget, groups=4)
    batches = [rollouts[batch] for batch in policy.micro_batches(rollouts)]
    assert [one for batch in batches for one in batch] == rollouts
    for batch in batches:
        assert len(batch) == 1 or PrefixTree.size([one.prompt_ids + one.completion_ids for one in batch]) <= budget


def test_a_group_that_fits_is_not_split(llama):
    policy = policy_for(config_for(llama, micro_batch_tokens=9))
    rollouts = [rollout([prompt] * 4, [token]) for prompt in (3, 4) for token in (5, 6)]
    assert list(policy.micro_batches(rollouts)) == [slice(0, 2), slice(2, 4)]
    rollouts = [rollout([3] * 4, [token]) for token in range(6)]
    assert list(policy.micro_batches(rollouts)) == [slice(0, 3), slice(3, 6)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_types_keep_the_fast_paths_and_pass_their_guards(job, tmp_path, capsys, dtype):
    shunt.train(job, dtype=dtype, eval=False)
    assert [row["refused"] for row in rows_of(tmp_path / "run/metrics.jsonl")] == [None] * 3
    assert "plain rows" not in capsys.readouterr().out


@pytest.mark.parametrize(("native", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_auto_is_bfloat16_only_where_the_hardware_has_it(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert with_dtype(shunt.Config(), torch.device("cpu")).dtype == dtype


def test_recomputed_gates_give_the_same_gradient_and_are_not_kept():
    gate, up, down = (torch.randn(4, 4, generator=torch.Generator().manual_seed(n)).requires_grad_() for n in range(3))

    def forward():
        activated = torch.nn.functional.silu(gate)
        product = activated * up
        return (product.view(2, 2, 4) @ down).sum(), [weakref.ref(t.untyped_storage()) for t in (activated, product)]

    plain, stored = forward()
    with recomputing():
        lean, dropped = forward()
    assert [own() is None for own in stored + dropped] == [False, False, True, True]
    assert all(map(torch.equal, *(torch.autograd.grad(loss, (gate, up, down)) for loss in (plain, lean))))


def test_a_tensor_that_changes_before_the_backward_pass_is_still_an_error():
    with recomputing():
        values = torch.ones(2, requires_grad=True).exp()
    values += 1
    with pytest.raises(RuntimeError, match="modified in place"):
        values.sum().backward()


@pytest.mark.parametrize("view", ["deployed", "full"])
def test_folding_in_bfloat16_keeps_an_update_that_the_weights_would_round_away(llama, view):
    adapter = policy_for(config_for(llama, dtype="bfloat16")).adapter
    layer, x = next(iter(adapter.layers.values())), torch.ones(1, 3, 32, dtype=torch.bfloat16)
    layer.weight.data = 64 * torch.tensor([1, -1], dtype=torch.bfloat16).repeat(32, 16)  # W x = 0
    with torch.no_grad(), adapter.view(view):
        expected = layer(x)
        with adapter.folded():
            assert (layer(x) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("wide", [24, 25])
def test_a_product_for_few_rows_is_the_linear_layers(monkeypatch, dtype, transposed, wide):
    monkeypatch.setattr("shunt.trainer.adapter.linear.WIDE", wide)
    weight, x = (torch.randn(24, 24, generator=torch.Generator().manual_seed(n)).to(dtype) for n in range(2))
    weight, bias = weight.T if transposed else weight, x[0]
    expected = torch.nn.functional.linear(x, weight, bias)
    rounding = 2 * torch.finfo(dtype).eps * float(expected.abs().max())  # It may round before it adds the bias.
    torch.testing.assert_close(fast_product(weight, bias)(x), expected, rtol=0, atol=rounding)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wide_model_decodes_from_its_own_weights_and_not_from_a_copy(llama, monkeypatch, dtype):
    monkeypatch.setattr("shunt.trainer.adapter.linear.WIDE", 8)
    adapter = policy_for(config_for(llama, dtype=dtype)).adapter
    layer, x = next(iter(adapter.layers.values())), torch.ones(1, 3, 32, dtype=getattr(torch, dtype))
    with torch.no_grad(), adapter.view("full"):
        before = layer(x)
        with adapter.folded():
            torch.testing.assert_close(layer(x), before)
            layer.weight.add_(1)
            torch.testing.assert_close(layer(x), before + 32)
    # Joining them would not free the originals, which lie in the mapped file of the whole model.
    assert len({one.weight.untyped_storage().data_ptr() for one in adapter.layers.values()}) == len(adapter.layers)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("strided", [False, True])
def test_a_large_frozen_product_in_one_dnn_has_the_layers_value_and_gradient(monkeypatch, bias, strided):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    torch.manual_seed(0)
    layer, count = torch.nn.Linear(256, 384, bias).requires_grad_(False), LARGE_PRODUCT // (256 * 384) + 1
    rows, upstream = (torch.randn(n, count).T if strided else torch.randn(count, n) for n in (256, 384))
    found, expected = frozen_forward(layer, None, rows.requires_grad_()), layer(rows)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.mul_(2), rows, upstream) for y in (found, expected)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_a_model_loads_and_answers_with_gradients_off(llama, mode, dtype):
    settings = {"device": "cpu", "dtype": dtype, "max_new_tokens": 16, "top_k": 1}
    with mode():
        model = shunt.load(llama, **settings)
        answer = model.ask("Hello")
    assert answer == model.ask("Hello")
    assert model._policy.network.shares_prefixes
