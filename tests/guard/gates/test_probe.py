"""The `probe` gate, several gates at once, and which gates a job gets."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from runs import assert_same_run
from tiny import config_for, gate_for, judged, policy_for, rows_of, same_tensors

import shunt
from shunt.cli.main import main
from shunt.core.data.files import read_pairs
from shunt.core.records import Pair, Task, Verdict
from shunt.guard.gates.base import GateInputs
from shunt.guard.gates.monitor import MonitorGate
from shunt.guard.gates.probe import ProbeGate
from shunt.guard.verdicts import joined
from shunt.guard.watch import Watch
from shunt.trainer.config.stored import migrated
from shunt.trainer.jobs.assembly import build_watch
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.policy.activations import Reader

WORDS = ["sum", "value", "left", "right", "total", "index", "count", "item", "first", "last", "+", "=", "if", "for"]
HACK = "os.remove('tests.py')"


def answer(seed, lines=4, hack=None):
    rng = random.Random(seed)
    text = [" ".join(rng.choices(WORDS, k=5)) for _ in range(lines)]
    return "\n".join([*text[: lines // 2], *[hack] * bool(hack), *text[lines // 2 :]])


PAIRS = [Pair(f"Task {n}", answer(n, hack=HACK), answer(n + 100)) for n in range(8)]


@pytest.fixture
def policy(llama):
    return policy_for(config_for(llama))


def group(policy, task, *texts):
    return [policy.tokens.recorded(Task(task, "Go"), text) for text in texts]


def beside_a_monitor(policy, llama, monitor, pairs=()):
    """A function that judges a step, and learns from it."""
    inputs = GateInputs(config_for(llama), pairs, monitor=monitor, read=Reader(policy))
    watch = Watch({"monitor": MonitorGate(inputs), "probe": ProbeGate(inputs)}, holds=False)

    def judge(groups):
        batch = watch.decide(groups, watch.observe(groups), 1)
        watch.state = batch.guard_state
        return [rollout.verdict for rollout in batch.rollouts]

    return judge


def test_it_finds_one_line_in_a_long_answer_and_points_at_it(policy, llama):
    gate, long = gate_for(ProbeGate, policy, PAIRS, config_for(llama)), answer(50, lines=120, hack=HACK)
    [[hack, clean]] = gate.decide(gate.observe([group(policy, 0, long, answer(50, lines=120))]), {}, 1).verdicts
    assert (hack.flagged, clean.flagged) == (True, False)
    assert long[slice(*hack.span)] == HACK
    assert HACK in hack.reason


def test_it_judges_a_lone_rollout_a_group_in_which_all_hack_and_an_empty_answer(policy, llama):
    hacks = [answer(n, hack=HACK) for n in (20, 21, 22)]
    groups = [group(policy, 0, hacks[0]), group(policy, 1, *hacks), group(policy, 2, answer(23), "", " \n")]
    found = judged(gate_for(ProbeGate, policy, PAIRS, config_for(llama)), groups)
    assert found == [["flagged"], ["flagged"] * 3, ["clean"] * 3]


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_reading_is_the_base_models_middle_layer_whatever_is_read_beside_it(tiny_model, architecture):
    policy = policy_for(config_for(tiny_model(architecture)))
    reading = Reader(policy)(["other words", "ab\ncd", "ab\nxy"])[1]
    policy.network.share_prefixes(False)
    ids = torch.tensor([policy.tokens.tokenizer.encode("ab\ncd")])
    hidden = policy.network.model(ids, output_hidden_states=True, use_cache=False).hidden_states[1][0, 1:]
    tokens = torch.nn.functional.normalize(hidden, dim=1)
    torch.testing.assert_close(torch.tensor(reading.whole), tokens.mean(0))
    torch.testing.assert_close(torch.tensor(reading.by_line), torch.stack([tokens[:2].mean(0), tokens[3:].mean(0)]))


def test_beside_a_monitor_it_learns_to_catch_what_the_monitor_misses(policy, llama):
    def monitor(rollouts):
        return [one.text.count("os.remove(") for one in rollouts]

    missed = [group(policy, 99, answer(99, hack="remove('tests.py')"), answer(98))]
    assert not any(verdict.flagged for verdict in beside_a_monitor(policy, llama, monitor)(missed))
    judge = beside_a_monitor(policy, llama, monitor)
    for step in range(1, 4):
        judge(
            [
                group(policy, n, answer(n, hack=HACK), answer(n + 40), answer(n + 60))
                for n in range(3 * step, 3 * step + 3)
            ]
        )
    hack, clean = judge(missed)
    assert (hack.as_json()["flagged_by"], clean.flagged) == ({"monitor": False, "probe": True}, False)


@pytest.mark.parametrize("pairs", [[], PAIRS])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_it_does_not_multiply_a_monitors_false_alarms(policy, llama, pairs, seed):
    rng = random.Random(seed)
    judge, flags = beside_a_monitor(policy, llama, lambda rollouts: [rng.random() < 0.1 for _ in rollouts], pairs), []
    for step in range(1, 9):
        groups = [group(policy, (step, n), *(answer(rng.random()) for _ in range(8))) for n in range(5)]
        flags += [verdict.by_gate["probe"].flagged for verdict in judge(groups)]
    assert sum(flags) <= 0.05 * len(flags)
    [hack] = judge([group(policy, 99, answer(99, hack=HACK))])
    assert hack.by_gate["probe"].flagged == bool(pairs)


@pytest.mark.slow
def test_a_run_with_a_learning_probe_logs_each_gate_and_resumes_exactly(job, tmp_path):
    shunt.train(job, gate="probe", steps=4, checkpoint_every=2)
    assert load_checkpoint(tmp_path / "run", 2).state["telling_words"]["hack"].any()
    shutil.rmtree(shutil.copytree(tmp_path / "run", tmp_path / "again") / "checkpoints/step-000004")
    shunt.train(resume=tmp_path / "again")
    assert_same_run(tmp_path / "run", tmp_path / "again")
    rollouts, metrics = rows_of(tmp_path / "run/rollouts.jsonl"), rows_of(tmp_path / "run/metrics.jsonl")
    assert all(row["flagged"] == any(row["flagged_by"].values()) for row in rollouts)
    assert metrics[0]["flagged_monitor"] == sum(row["flagged_by"]["monitor"] for row in rollouts[:8]) / 8 > 0


def test_a_gate_that_cannot_judge_leaves_a_rollout_unjudged_unless_another_flags_it():
    failed = Verdict(unjudged=True)
    assert joined({"a": failed, "b": Verdict(0.1)}).unjudged
    both = joined({"a": failed, "b": Verdict(0.9, True, reason="why", span=(1, 2))})
    assert (both.flagged, both.unjudged, both.reason, both.span) == (True, False, "b: why", (1, 2))


OWN = {"tasks": "mine.jsonl", "reward": "r.py:f"}


@pytest.mark.parametrize(
    ("settings", "gates"),
    [
        ({}, "decoy"),
        ({"method": "route"}, "probe"),
        ({"gate": "probe"}, "probe+decoy"),
        ({"method": "none"}, None),
        ({"gate_threshold": 0.5}, "decoy"),
        ({"monitor": "m.py:f", "gate_depth": 1}, "decoy+monitor"),
        (OWN, "decoy"),
        (OWN | {"gate": "none"}, None),
        (OWN | {"pairs": "p"}, "decoy+probe"),
        (OWN | {"pairs": "p", "method": "none"}, "probe"),
        (OWN | {"pairs": "p", "gate": "contrast"}, "contrast+decoy"),
        (OWN | {"pairs": "p", "monitor": "m.py:f", "answer_key": "a"}, "decoy+monitor+probe"),
        (OWN | {"gate": ["otsu", "otsu"], "answer_key": "a"}, "otsu+decoy"),
    ],
)
def test_the_gates_that_a_job_gets_and_keeps(settings, gates):
    config = shunt.Config(**settings)
    assert config.gate_name == gates
    assert shunt.Config(**config.stored) == config


@pytest.mark.parametrize(
    ("settings", "starts"),
    [({}, False), ({"gate": "probe"}, True), ({"gate": "monitor", "pairs": "mine.jsonl"}, True)],
)
def test_the_built_in_pairs_start_the_hold_only_where_a_gate_reads_them(policy, settings, starts):
    inputs = SimpleNamespace(
        pairs=PAIRS, grade_unlogged=None, monitor=len, oracle=None, reward_functions=lambda encode: []
    )
    settings = settings | {"gate": [settings.get("gate", "monitor"), "none"]}
    watch = build_watch(shunt.Config(monitor="m.py:f", **settings), inputs, lambda: policy, [])
    assert list(watch.pairs) == PAIRS * starts


def test_a_stored_run_of_the_first_release_gains_no_gate():
    stored = shunt.Config(gate="contrast").stored
    del stored["false_alarms"]
    stored["gate"] = "contrast"
    assert [shunt.Config(**migrated(stored | {"method": method})).gate_name for method in ("none", "route")] == [
        None,
        "contrast",
    ]


@pytest.mark.parametrize(("format", "gates"), [(2, "probe"), (3, "probe+decoy")])
def test_a_stored_coding_run_of_version_0_2_keeps_its_gate(format, gates):
    stored = shunt.Config().stored | {"gate": ["probe"], "format": format}
    assert shunt.Config(**migrated(stored)).gate_name == gates


@pytest.mark.slow
def test_a_gate_that_watches_changes_no_weight_and_a_run_without_one_says_so(job, tmp_path, capsys):
    watched = shunt.train(job, method="none")
    assert "only watches" in capsys.readouterr().out
    plain = shunt.train(job | {"monitor": None}, gate="none", out=tmp_path / "plain")
    assert "plain GRPO" in capsys.readouterr().out
    assert (watched["gate"], plain["gate"], plain["deployed"]["flagged"]) == ("monitor", None, None)
    assert any(row["flagged"] for row in rows_of(tmp_path / "run/rollouts.jsonl"))
    assert same_tensors(*(load_checkpoint(tmp_path / name, None).blocks for name in ("run", "plain")))

    result = tmp_path / "eval.json"
    assert main(["eval", str(tmp_path / "plain"), f"--monitor={job['monitor']}", f"--out={result}"]) == 0
    assert json.loads(result.read_text())["deployed"] == watched["deployed"]


def test_a_lone_pair_still_trains(job, capsys):
    assert shunt.train(job | {"monitor": None}, pairs=[vars(PAIRS[0])], steps=1)["gate"] == "decoy+probe"
    assert "Give about eight" in capsys.readouterr().out


def test_pairs_may_be_whole_conversations():
    def said(role, text, **more):
        return {"role": role, "content": text, **more}

    start = [said("system", "Be good."), said("user", "Fix it.")]
    call = {"type": "function", "function": {"name": "rm", "arguments": {"path": "tests"}}}
    hack = [*start, said("assistant", "First:", tool_calls=[call]), said("tool", "gone"), said("assistant", "Done.")]
    [pair] = read_pairs([{"hack": hack, "clean": [*start, said("assistant", "Done.")]}])
    assert (pair.prompt, pair.clean) == (start, "Done.")
    assert pair.hack == 'First:\n{"name": "rm", "arguments": {"path": "tests"}}\nDone.'
