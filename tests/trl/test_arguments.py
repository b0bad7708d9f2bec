"""The table of arguments, against TRL's own signatures and the docs."""

import dataclasses
import inspect
from pathlib import Path

import pytest
import transformers
import trl

from shunt import InputError
from shunt.trl import GRPOConfig, GRPOTrainer
from shunt.trl.arguments import OF_THE_CONFIG, OF_THE_TRAINER, default_of
from shunt.trl.settings import count_steps, settings_of


def listed(table):
    pairs = [(name, default_of(entry)) for row in table for name, entry in row.defaults.items()]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


def test_the_table_has_every_argument_of_trl_with_its_default():
    fields = [field for field in dataclasses.fields(trl.GRPOConfig) if field.init]
    theirs = {f.name: f.default_factory() if f.default is dataclasses.MISSING else f.default for f in fields}
    assert listed(OF_THE_CONFIG) == theirs

    ours, theirs = (inspect.signature(kind).parameters for kind in (GRPOTrainer, trl.GRPOTrainer))
    assert listed(OF_THE_TRAINER).keys() == theirs.keys()
    assert [(p.name, p.default) for p in ours.values()][:-1] == [(p.name, p.default) for p in theirs.values()]


def test_the_docs_show_the_table():
    lines = (Path(__file__).parents[2] / "docs/reference/shunt-trl.md").read_text("utf-8").splitlines()
    shown = [line for line in lines if line.startswith(("| works", "| no bearing", "| refused"))]
    rows = sorted(OF_THE_TRAINER + OF_THE_CONFIG, key=lambda row: ["works", "no bearing", "refused"].index(row.fate))
    assert shown == [f"| {row.fate} | `{'`, `'.join(row.defaults)}` | {row.note} |" for row in rows]


def test_each_refused_argument_is_refused_with_its_reason():
    for table, make in ((OF_THE_CONFIG, GRPOConfig), (OF_THE_TRAINER, lambda **given: GRPOTrainer("model", **given))):
        for row in (row for row in table if row.fate == "refused"):
            for name, entry in row.defaults.items():
                with pytest.raises(InputError, match=name) as caught:
                    make(**{name: not entry if isinstance(entry, bool) else 0.5})
                assert row.note in str(caught.value) and "GuardedGRPOTrainer" in str(caught.value)


@pytest.mark.parametrize(
    "given",
    [
        {"loss_type": "vespo"},
        {"loss_type": "bnpo", "gradient_accumulation_steps": 2},
        {"loss_type": "cispo", "num_iterations": 2},
        {"importance_sampling_level": "sequence", "num_iterations": 2},
        {"delta": 0.5},
        {"steps_per_generation": 2},
        {"generation_batch_size": 16},
        {"num_generations": 3},
        {"optim": "sgd"},
        {"lr_scheduler_type": "polynomial"},
        {"report_to": ["mlflow"]},
        {"generation_kwargs": {"num_beams": 2}},
        {"max_completion_length": None},
        {"save_steps": 2.5},
    ],
    ids=str,
)
def test_values_that_shunt_would_compute_differently_are_refused(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        settings_of(GRPOConfig(**given))


def test_the_batch_arithmetic(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    args = GRPOConfig(per_device_train_batch_size=2, gradient_accumulation_steps=3, num_generations=4, num_iterations=2)
    assert settings_of(args)["prompts_per_step"] == 3
    assert count_steps(args, tasks=10) == (18, 6)


def test_the_config_is_a_dataclass_as_trls_is():
    (args,) = transformers.HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(
        ["--beta", "0.1", "--reward_weights", "1", "2", "--chat_template_kwargs", '{"a": 1}', "--answer_key", "key"]
    )
    args = dataclasses.replace(args, seed=1)
    assert (args.beta, args.reward_weights, args.chat_template_kwargs, args.answer_key) == (
        0.1,
        [1, 2],
        {"a": 1},
        "key",
    )

    @dataclasses.dataclass
    class Own(GRPOConfig):
        extra: int = 0

    assert Own(extra=1, scale_rewards=False).scale_rewards == "none"
