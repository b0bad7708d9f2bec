"""The GPU's ways of working, on a CPU. A trace stands in for a CUDA graph, and plain sums for FlashAttention."""

import logging
import runpy
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import (
    config_for,
    groups_from,
    own_log_probs,
    policy_for,
    random_rollouts,
    same_tensors,
    sampled_of,
    save_model,
    text_of,
)
from torch.fx.experimental.proxy_tensor import make_fx

from shunt.core.errors import InputError
from shunt.core.records import Task
from shunt.trainer.adapter import folding, linear
from shunt.trainer.policy import norms, self_check, tree_attention
from shunt.trainer.policy.attention import AttentionOptions, masked_attention
from shunt.trainer.policy.layouts import PrefixTree
from shunt.trainer.policy.loading import choose_device
from shunt.trainer.records import ROUTES
from shunt.trainer.sampling import graphs, local
from shunt.trainer.sampling.decoders import SharedDecoder, UncachedDecoder
from shunt.trainer.sampling.local import LocalSampler

TASKS = [Task(0, "a"), Task(1, "a longer prompt"), Task(2, "a long one")]
SEEDS = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(graphs, "SPAN", 16)
    monkeypatch.setattr(graphs, "FEWEST_ROWS", 4)
    monkeypatch.setattr(local, "is_eager", lambda device: False)
    monkeypatch.setattr(linear, "has_one_dnn", lambda *_: False)


@pytest.fixture
def captures(as_on_a_gpu, monkeypatch):
    """As a graph does, a trace goes on reading the tensors that it was recorded with, and runs no Python."""
    traces = []
    monkeypatch.setattr(graphs.Graphs, "_capture", lambda _, forward: traces.append(make_fx(forward)()) or traces[-1])
    return traces


def assert_replays(policy, groups, view):
    rollouts = [one for group in groups for one in group]
    for one, scores in zip(rollouts, text_of(policy.score(rollouts, view, 0.7)), strict=True):
        assert sampled_of(one) == pytest.approx(scores[:, 0].tolist(), abs=2e-5)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text", "gemma2"])
@pytest.mark.slow
def test_graphs_serve_later_batches_with_other_prompts_weights_and_views(tiny_model, captures, architecture):
    config = config_for(tiny_model(architecture), max_new_tokens=32, top_k=0)
    policy = policy_for(config)
    policy.tokens.stop_ids = list(range(2, 30))  # so that rows are dropped
    sampler = LocalSampler(policy, config)
    assert sampler.decoder_kind.func is graphs.GraphDecoder
    for view, tasks in [("deployed", TASKS), ("full", TASKS[:2]), ("deployed", TASKS[::-1]), ("full", TASKS[1:])]:
        groups = groups_from(sampler, tasks, SEEDS[: len(tasks)], view)
        assert len({len(one.completion_ids) for group in groups for one in group}) > 2
        assert_replays(policy, groups, view)
        policy.adapter.blocks["deployed"].flat.data *= 1.3


@pytest.mark.slow
def test_a_shape_is_captured_once_a_run_and_a_wider_prompt_starts_afresh(llama, captures):
    config = config_for(llama, max_new_tokens=20, min_new_tokens=20)
    sampler = LocalSampler(policy := policy_for(config), config)
    captures.clear()
    for tasks, total in [(TASKS, 2), (TASKS[::-1], 2), (TASKS[:1] * 3, 2), ([Task(3, "wide " * 5)] * 3, 4), (TASKS, 4)]:
        assert_replays(policy, groups_from(sampler, tasks, SEEDS), "deployed")
        assert len(captures) == total


def test_a_graph_that_repeats_its_output_is_announced_and_not_used(llama, captures, monkeypatch, caplog):
    monkeypatch.setattr(graphs.Graphs, "_capture", lambda _, forward: forward().clone)
    config = config_for(llama)
    assert LocalSampler(policy_for(config), config).decoder_kind is SharedDecoder
    assert "Sampling goes without CUDA graphs" in caplog.text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.slow
def test_a_graph_with_stale_weights_is_found_before_any_training(llama, captures, monkeypatch, caplog, stale, dtype):
    config = config_for(llama, dtype=dtype, max_new_tokens=20)
    policy = policy_for(config, trained=False)
    if stale:  # Each batch's B is in a new tensor, and the graph goes on reading the first.
        monkeypatch.setattr(folding.Fold, "_up", property(folding.Fold._up.func))
    before, sampler = policy.adapter.copy_of_weights(), LocalSampler(policy, config)
    assert (sampler.decoder_kind is SharedDecoder, "without CUDA graphs" in caplog.text) == (stale, stale)
    assert sampler.folds
    assert same_tensors(policy.adapter.copy_of_weights(), before)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("factor", [0, 2, None])
@pytest.mark.slow
def test_a_fold_that_is_wrong_or_fails_is_found_before_any_training(llama, monkeypatch, caplog, factor, dtype):
    products = folding.Fold.products
    monkeypatch.setattr(folding.Fold, "products", lambda fold, a, ups: products(fold, a, [factor * b for b in ups]))
    config = config_for(llama, dtype=dtype, max_new_tokens=20)
    sampler = LocalSampler(policy_for(config, trained=False), config)
    assert (sampler.decoder_kind, sampler.folds) == (SharedDecoder, False)
    assert "Sampling goes with LoRA apart from the weights" in caplog.text


@pytest.fixture
def cuda(as_on_a_gpu, monkeypatch):
    """Torch's own `cuda.graph` and `Graphs._capture` run, over streams and graphs that are stand-ins."""
    state = SimpleNamespace(stream=Mock(), errors={})
    state.usual = state.stream

    @contextmanager
    def on(stream):
        before, state.stream = state.stream, stream
        yield
        state.stream = before

    def fail_if_told(moment):
        if moment in state.errors:
            raise state.errors.pop(moment)

    class Graph(Mock):
        def capture_begin(self, *_, **__):
            fail_if_told("begin")

        def capture_end(self):
            fail_if_told("end")

    def capture(self, forward):
        real_capture(self, forward)
        return forward

    real_capture, set_stream = graphs.Graphs._capture, partial(setattr, state, "stream")
    stand_ins = {"Stream": Mock, "CUDAGraph": Graph, "stream": on, "set_stream": set_stream, "synchronize": Mock()}
    for name, stand_in in (stand_ins | {"current_stream": lambda: state.stream}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_host_emptyCache", Mock(), raising=False)
    monkeypatch.setattr(graphs.Graphs, "_capture", capture)
    return state


@pytest.mark.parametrize("moment", ["begin", "end"])
@pytest.mark.parametrize("at_the_start", [True, False])
@pytest.mark.slow
def test_after_a_failed_capture_sampling_goes_on_without_graphs(llama, cuda, caplog, at_the_start, moment):
    config, error = config_for(llama, max_new_tokens=20, min_new_tokens=20), RuntimeError("not permitted")
    policy = policy_for(config)
    expected = groups_from(LocalSampler(policy, config), TASKS, SEEDS)
    cuda.errors = {moment: error} if at_the_start else {}
    sampler = LocalSampler(policy, config)
    assert (sampler.decoder_kind is SharedDecoder) == at_the_start
    for _ in range(2):
        cuda.errors = {moment: error}
        groups = groups_from(sampler, TASKS, SEEDS)
        assert [[one.completion_ids for one in g] for g in groups] == [
            [one.completion_ids for one in g] for g in expected
        ]
        assert_replays(policy, groups, "deployed")
    assert cuda.stream is cuda.usual
    assert not sampler.graphs._memory
    assert caplog.text.count("Sampling goes without CUDA graphs: a capture failed (not permitted).") == 1


def test_a_capture_that_runs_out_of_memory_is_tried_with_fewer_rows(llama, cuda, caplog):
    config = config_for(llama, max_new_tokens=20)
    sampler = LocalSampler(policy := policy_for(config), config)
    cuda.errors = {"end": torch.OutOfMemoryError()}
    assert_replays(policy, groups_from(sampler, TASKS, SEEDS), "deployed")
    assert (sampler.decoder_kind.func, sampler.rows_at_once, cuda.stream) == (graphs.GraphDecoder, 4, cuda.usual)


@pytest.mark.parametrize(
    ("capability", "dtype", "uses_graphs"),
    [((8, 0), "bfloat16", False), ((9, 0), "bfloat16", True), ((9, 0), "float32", False), ((12, 0), "bfloat16", False)],
)
def test_no_graph_holds_copies_of_experts(tiny_model, cuda, monkeypatch, caplog, capability, dtype, uses_graphs):
    caplog.set_level(logging.INFO, "shunt")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    config = config_for(tiny_model("mixtral"), dtype=dtype)
    assert (LocalSampler(policy_for(config), config).decoder_kind is not SharedDecoder) == uses_graphs
    assert ("a copy of each rollout's experts" not in caplog.text) == uses_graphs


def with_float32_output(first, second, out_dtype=None, bmm=torch.bmm):
    """What a GPU's `bmm` computes."""
    return bmm(first.to(out_dtype or first.dtype), second.to(out_dtype or first.dtype))


def rounding(first, second, out_dtype=None, bmm=torch.bmm):
    return bmm(first, second).to(out_dtype or first.dtype)


@pytest.mark.parametrize("bmm", [with_float32_output, rounding, torch.bmm])
def test_large_scores_keep_the_cache_in_bfloat16(tmp_path, monkeypatch, caplog, bmm):
    caplog.set_level(logging.INFO, "shunt")
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "plain", "qwen2"))
    for layer in model.model.layers:  # in the dimension that turns most slowly, as Qwen2 has them
        layer.self_attn.q_proj.bias.data[3::8] = layer.self_attn.k_proj.bias.data[3::8] = 64
        layer.self_attn.q_proj.weight.data[3::8] = layer.self_attn.k_proj.weight.data[3::8] = 0
        layer.self_attn.q_proj.weight.data *= 3
    model.config.rope_parameters["rope_theta"] = 1e9
    model.save_pretrained(folder := save_model(tmp_path / "large", "qwen2"))
    monkeypatch.setattr(torch, "bmm", bmm)
    monkeypatch.setattr(tree_attention, "flash_attention", by_sums)
    monkeypatch.setattr(self_check, "has_16_bit_kernels", lambda network: True)
    config = config_for(folder, dtype="bfloat16")
    policy, works = policy_for(config), bmm is with_float32_output
    assert policy.network.cache_dtype == (torch.bfloat16 if works else torch.float32)
    assert ("keys and values in float32" not in caplog.text) == works
    assert LocalSampler(policy, config).decoder_kind is SharedDecoder
    if bmm is rounding:  # The model is one that shows the difference.
        policy.network.cache_dtype = torch.bfloat16
        assert LocalSampler(policy, config).decoder_kind is UncachedDecoder


def test_capped_scores_are_not_rounded_either():
    query, key = torch.tensor([[[[32.0, 1.0]]]]), torch.tensor([[[[32.0, 0.0], [32.0, 2.0]]]])
    given, options = (query, key, torch.eye(2)[None, None], torch.zeros(1, 2)), AttentionOptions(1.0, None, 1e4)
    found = masked_attention(*(x.bfloat16() for x in given), options)
    assert found.flatten().tolist() == pytest.approx([0.12, 0.88], abs=0.01)


def test_more_processes_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert choose_device("auto") == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(InputError, match="--nproc-per-node"):
        choose_device("auto")


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_stacked_layers_keep_their_biases_and_are_held_once(tiny_model, captures, architecture):
    policy = policy_for(config_for(tiny_model(architecture)))
    layers, generator = policy.adapter.layers, torch.Generator().manual_seed(0)
    for layer in [layer for layer in layers.values() if layer.bias is not None]:
        layer.bias.data.normal_(generator=generator)
    layout = policy.network.lay_out([(3, 4, 5)])
    with torch.no_grad(), policy.adapter.view("full"):
        expected = policy.network.run(layout)
        with policy.adapter.folded():
            torch.testing.assert_close(policy.network.run(layout), expected)
        torch.testing.assert_close(policy.network.run(layout), expected)
    assert len({layer.weight.untyped_storage().data_ptr() for layer in layers.values()}) == 2 * 4


def by_sums(query, key, value, offsets, longest, options, at_the_end=True):
    """What FlashAttention computes."""
    outputs = []
    for queries, keys in zip(*(pairwise(each.tolist()) for each in offsets), strict=True):
        q, k, v = (x.transpose(0, 1) for x in (query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]))
        assert q.shape[1] <= longest[0]
        assert k.shape[1] <= longest[1]
        age = torch.arange(q.shape[1])[:, None] + at_the_end * (k.shape[1] - q.shape[1]) - torch.arange(k.shape[1])
        visible = (age >= 0) & (age < (options.window or k.shape[1]))
        attention = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attention(q, k, v, visible, scale=options.scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("budget", [12, 1000])
@pytest.mark.parametrize("architecture", ["qwen3", "mistral", "gemma2"])
@pytest.mark.slow
def test_chains_give_the_models_own_scores_and_gradients(tiny_model, monkeypatch, architecture, budget):
    config = config_for(tiny_model(architecture), micro_batch_tokens=budget)
    plain = policy_for(config)
    plain.network.share_prefixes(False)
    monkeypatch.setattr(tree_attention, "flash_attention", by_sums)
    monkeypatch.setattr(self_check, "has_16_bit_kernels", lambda network: True)
    policy, rollouts = policy_for(config), random_rollouts(seed=3, size=4)
    assert policy.network.flash == (architecture != "gemma2")  # which caps its scores
    policy.backward(rollouts, ROUTES["keep"], 0.7, lambda n, scores: (n - 2.5) * scores["text"].chosen.sum())
    with plain.adapter.view("deployed"):
        sum((n - 2.5) * own_log_probs(plain.network.model, one, 0.7).sum() for n, one in enumerate(rollouts)).backward()
    found, expected = (each.adapter.blocks["deployed"].gradient for each in (policy, plain))
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("kernel", [lambda *given: by_sums(*given, at_the_end=False), tree_attention.flash_attention])
def test_a_flash_kernel_that_is_wrong_or_missing_is_announced_and_not_used(llama, monkeypatch, caplog, kernel):
    caplog.set_level(logging.INFO, "shunt")
    monkeypatch.setattr(tree_attention, "flash_attention", kernel)
    monkeypatch.setattr(self_check, "has_16_bit_kernels", lambda network: True)
    network = policy_for(config_for(llama)).network
    assert (network.shares_prefixes, network.flash) == (True, False)
    assert "Scoring with masked attention" in caplog.text


def test_norms_are_fused_only_where_that_changes_nothing(tiny_model, monkeypatch, caplog):
    def fused(architecture):
        modules = policy_for(config_for(tiny_model(architecture))).network.model.modules()
        return sum(isinstance(norm.forward, partial) for norm in modules if type(norm).__name__.endswith("RMSNorm"))

    caplog.set_level(logging.INFO, "shunt")
    assert (fused("qwen3"), fused("gemma3_text"), caplog.text) == (9, 0, "")
    monkeypatch.setattr(norms, "recomputable", lambda norm, x, *others: norm(x.detach(), *others) + 0 * x)
    assert fused("qwen3") == 0
    assert "the model's own norms" in caplog.text


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9).map(tuple), min_size=1, max_size=8),
    st.sampled_from([None, 3]),
    st.booleans(),
)
def test_each_node_attends_to_its_ancestors_alone(rows, window, flash):
    tree = PrefixTree(rows, torch.device("cpu"), flash)
    nodes = tree.inputs.ids.numel()
    same, one_hot = torch.zeros(1, 1, nodes, nodes), torch.eye(nodes)[None, None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree_attention, "flash_attention", by_sums)
        patch.setitem(tree_attention.BLOCK_STEP, "cpu", 2)
        seen = tree.attend(0, same, same, one_hot, AttentionOptions(1.0, window, None))[0, :, 0]
    for path in (path.tolist() for path in tree.paths):
        for length, node in enumerate(path, 1):
            assert seen[node].nonzero()[:, 0].tolist() == path[:length][-(window or length) :]


def test_the_counted_work_stays_within_what_the_docs_say(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    counts = runpy.run_path(str(BENCHMARKS / "counts.py"))
    assert counts["operations"]("0.6B").total() <= 1300
    assert all(1 <= ratio <= 1.3 for ratio in counts["pairs"](384, 320).values())
