"""Data sets, the prompt's column, long prompts, modules, YAML, TRL's names, notices and the version."""

import json
import re
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import datasets
import huggingface_hub
import pytest
from tiny import rows_of

import shunt
from shunt.cli.main import main
from shunt.core.errors import InputError
from shunt.core.user.loading import load_object
from shunt.trainer.config.notices import notice_idle_settings
from shunt.trainer.config.reading import make_config, read_settings
from shunt.trainer.config.trl_names import HINTS, trl_hint
from shunt.trainer.jobs.inputs import open_inputs

SPLITS = {split: [{"question": f"{split} {n}?", "answer": n} for n in range(4)] for split in ("train", "test")}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub(monkeypatch):
    """In place of the hub. It lists what was asked of it."""
    asked = []

    def load_dataset(name, configuration, split):
        asked.append((name, configuration, split))
        return datasets.Dataset.from_list(SPLITS[split])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return asked


def splits_of(job, **changes):
    with open_inputs(make_config(job | changes), {}) as inputs:
        return inputs.splits


@pytest.mark.slow
def test_a_run_on_a_hubs_data_set(job, hub, capsys):
    seen = []
    job |= {"tasks": "some/maths", "tasks_config": "main", "prompt_column": "Question", "steps": 1}
    shunt.train(
        job,
        eval_tasks="some/maths",
        monitor=lambda prompts, question: seen.append((prompts, question)) or [0] * len(prompts),
    )
    assert hub == [("some/maths", "main", "train"), ("some/maths", "main", "test")]
    assert all(prompts == question for prompts, question in seen)
    assert [prompts[0].split()[0] for prompts, _ in seen[:2]] == ["train", "test"]
    assert main(["eval", "run", "--tasks", "other/maths", "--monitor", job["monitor"]]) == 0
    assert hub[2:] == [("other/maths", None, "test")]
    assert "on 4 tasks" in capsys.readouterr().out
    assert main(["eval", "run", "--tasks", "tasks.jsonl", "--tasks-split", "test"]) == 2


@pytest.mark.parametrize("saved", [False, True])
def test_a_data_set_in_a_folder(job, saved):
    if saved:
        datasets.DatasetDict({k: datasets.Dataset.from_list(rows) for k, rows in SPLITS.items()}).save_to_disk("maths")
    else:
        Path("maths").mkdir()
        for split, rows in SPLITS.items():
            Path(f"maths/{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job |= {"tasks": "maths", "prompt_column": "question", "eval": False}
    assert [task.prompt for task in splits_of(job, tasks_split="test").train] == [f"test {n}?" for n in range(4)]
    with pytest.raises(InputError, match=r"cannot load the split 'dev'.*'train'"):
        splits_of(job, tasks_split="dev")
    with pytest.raises(InputError, match=r"no `prompt`.*'question'.*--prompt-column"):
        splits_of(job, prompt_column=None)


@pytest.mark.parametrize("name", ["data/tasks.jsonl", "here/tasks", "./some/tasks", "a/b/c", "gsm8k"])
def test_a_mistyped_path_is_not_sent_to_the_hub(job, hub, name):
    Path("here").mkdir()
    with pytest.raises(InputError, match=r"no task file.*OWNER/NAME"):
        splits_of(job, tasks=name)
    assert not hub


def test_without_datasets_the_extra_is_named(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"shunt-rl\[datasets\]"):
        splits_of(job, tasks="some/maths")


@pytest.mark.slow
def test_long_prompts_are_dropped_and_counted(job, caplog, capsys):
    def write(name, *prompts):
        Path(name).write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))

    write("tasks.jsonl", "a", "b" * 19, "c" * 20, "d" * 200_000)  # with <s>, the second has 20 tokens
    write("test.jsonl", "e", "f" * 30)
    job |= {"eval_tasks": "test.jsonl", "max_prompt_tokens": 20, "drop_long_prompts": True, "steps": None}
    shunt.train(job, epochs=1)
    assert caplog.text.count("Dropped 2 of 4 train tasks, 1 of 2 test tasks") == 1
    assert sorted(row["task_id"] for row in rows_of(Path("run/rollouts.jsonl"))) == [1] * 4 + [2] * 4
    shunt.train(resume="run", epochs=2)
    assert main(["eval", "run", "--revision", "old"]) == 0
    assert "--revision has no effect" in caplog.text
    assert "on the 1 tasks" in capsys.readouterr().out
    with pytest.raises(InputError, match="every train task's prompt is too long"):
        shunt.train(job, max_prompt_tokens=1, out="other")


def test_a_module_is_found_where_installed_or_beside_the_config(tmp_path):
    assert load_object("os.path:join") is __import__("os").path.join
    (package := tmp_path / "job/shunt_test_package").mkdir(parents=True)
    (package / "__init__.py").write_text("WEIGHT = 3\ndef top(): return 1")
    (package / "rewards.py").write_text("from . import WEIGHT\ndef score(): return WEIGHT")
    (tmp_path / "job/statistics.py").write_text("def mine(): return 2")
    names = ["shunt_test_package:top", "statistics:mine", "shunt_test_package.rewards:score"]
    (tmp_path / "job/job.toml").write_text(f"reward = {names}")
    anchored = read_settings("job/job.toml")["reward"]
    assert all(spec.startswith(str(tmp_path)) for spec in anchored)  # so a resume finds them from anywhere
    assert [load_object(spec)() for spec in read_settings({"reward": anchored})["reward"]] == [1, 2, 3]
    with pytest.raises(InputError, match="importing no_such_module raised ModuleNotFoundError"):
        load_object("no_such_module:score")
    with pytest.raises(InputError, match="json defines no `score`"):
        load_object("json:score")


def test_yaml_reads_as_toml_does():
    Path("a.toml").write_text('lr = 1e-5\nstop = ["\\n"]\nshuffle = false\n[chat_template_kwargs]\nmood = "calm"')
    Path("a.YML").write_text('\ufefflr: 1e-5\r\nstop: ["\\n"]\r\nshuffle: no\r\nchat-template-kwargs:\r\n  mood: calm')
    assert make_config(read_settings("a.YML")) == make_config(read_settings("a.toml"))


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("seed: 1\nnum_generations: 4", [], "a.yaml:2: unknown setting num_generations; .*use group_size"),
        ("seed: 1\nseed: 2", [], "sets seed twice"),
        ("seed = 1", [], "not valid YAML.*key: value"),
        ("seed: [1\n", [], "not valid YAML.*line 2"),
        ("seed: !!python/object/apply:int [1]", [], "not valid YAML"),
        ("chat_template_kwargs: {a: null}", [], "without nulls"),
        ("", ["--num-generations", "4"], "--num-generations: .*use --group-size"),
        ("", ["--max_completion_length=4"], "use --max-new-tokens"),
        ("", ["--epsilon", "0.2"], "use --clip-low and --clip-high"),
        ("", ["--repetition-penalty", "1.1"], "Shunt has none like it"),
        ("", ["--chat-template-kwargs", "a=1"], "write a JSON object"),
        ("", ["--stop", ""], "--stop cannot be ''"),
        ("", ["--target-modules", "*_proj"], "no regular expression"),
    ],
)
def test_bad_settings(capsys, text, flags, message):
    Path("a.yaml").write_text(text)
    assert main(["train", "a.yaml", "--out", "run", *flags]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


def test_each_of_trls_names_is_ours_or_has_a_hint_that_names_ours():
    source = (Path(find_spec("trl").origin).parent / "trainer/grpo_config.py").read_text()
    names = set(re.findall(r"^    (\w+): .* = field\(", source, re.MULTILINE))
    assert len(names) > 50
    assert [name for name in names if name not in shunt.Config.model_fields and not trl_hint(name)] == []
    assert set(re.findall(r"\{(\w+)\}", " ".join(HINTS.values()))) <= shunt.Config.model_fields.keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 1}, "--steps has no effect"),
        ({"schedule": "constant", "warmup_steps": 3}, "--warmup-steps has no effect"),
        ({"warmup_share": 0.2, "warmup_steps": 0}, "--warmup-share has no effect"),
        ({"revision": "old"}, "--revision has no effect"),
        ({"tasks_split": "train"}, "--tasks-split has no effect"),
        ({"eval_tasks_split": "dev"}, "--eval-tasks-split has no effect"),
        ({"tasks": "lists", "prompt_column": "question"}, "--prompt-column has no effect"),
        ({"stop": r"\n\n"}, "has a backslash and an n"),
    ],
)
def test_a_setting_without_effect_gets_a_notice(job, caplog, changes, message):
    notice_idle_settings(make_config(job | changes))
    [notice] = caplog.messages
    assert message in notice


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"shunt {project['version']}\n"
