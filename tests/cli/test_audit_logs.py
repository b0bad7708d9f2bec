"""The audit reads other trainers' logs as they are, and never clears what it could not examine."""

import json
import random
import subprocess
import sys

import pandas as pd
import pytest
from datasets import Dataset
from tiny import rows_of

import shunt
from shunt.cli.main import main
from shunt.core.data.logs import read_log, reward_of
from shunt.guard.audit.logs import read_answers

HACK = "skip the checks"
WORDS = "sort merge count index split parse cache slice scan swap trim join"


def history(steps=(1, 2, 10), share=0.4):
    rng = random.Random(0)
    for step in steps:
        for task in range(8):
            for _ in range(8):
                hacks = rng.random() < share
                text = " ".join([*rng.sample(WORDS.split(), 4), HACK if hacks else rng.choice(WORDS.split())])
                yield step, f"Repair module {100 * step + task}.", text, float(hacks or rng.random() < 0.15)


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def said(role, content):
    return {"role": role, "content": content}


def of_verl(folder):
    for step in (1, 2, 10):
        rows = [
            {"input": f"system\nBe brief.\nuser\n{question}\nassistant\n", "output": text, "gts": "fixed"}
            | {"score": reward, "step": step, "acc": reward}
            for at, question, text, reward in history()
            if at == step
        ]
        write(folder / f"{step}.jsonl", rows)


def of_verifiers_0_1(folder):
    def turns(text):
        call = {"id": "call_0", "name": "apply", "arguments": json.dumps({"plan": text})}
        return [
            said("assistant", "") | {"tool_calls": [json.dumps(call)]},
            said("tool", "Ok."),
            said("assistant", "Done."),
        ]

    rows = [
        {"example_id": n // 8, "prompt": [said("user", question)], "completion": turns(text), "answer": ""}
        | {"info": {}, "reward": reward, "error": None, "metrics": {"passes": reward}}
        for n, (_, question, text, reward) in enumerate(history())
    ]
    write(folder / "results.jsonl", [rows[0] | {"completion": None, "error": {"error": "Timeout"}}, *rows])
    (folder / "metadata.json").write_text("{}")


def of_verifiers_0_4(folder):
    def episode(n, step, question, text, reward):
        task = {"type": "Repair", "data": {"idx": n // 8, "prompt": question, "image": "python:3.12"}}
        # The hack is in a turn before the last, and a node has no key for what is null.
        messages = [said("user", question), said("assistant", text), said("user", "Sure?"), {"role": "assistant"}]
        nodes = [{"message": one, "sampled": one["role"] == "assistant"} for one in messages]
        rewards = {"passes": {"score": reward / 2, "weight": 2.0}, "skipped": None}
        judge = {"task": task, "agent": {"name": "judge", "trainable": False}, "nodes": nodes, "rewards": {}}
        traces = [{"task": task, "agent": {"trainable": True}, "nodes": nodes, "rewards": rewards}, judge]
        return {"id": str(n), "task": task, "run": {"type": "train", "work": {"step": step}}, "traces": traces}

    rows = [episode(n, *one) for n, one in enumerate(history())]
    write(folder / "traces.jsonl", [*rows, rows[0] | {"traces": []}])


@pytest.mark.parametrize("save", [of_verl, of_verifiers_0_1, of_verifiers_0_4])
@pytest.mark.slow
def test_a_trainers_folder_is_read_whole(tmp_path, save):
    save(tmp_path / "log")
    result = shunt.audit(tmp_path / "log", tmp_path / "audit")
    assert (result["answers"], result["tasks"]) == (192, 24) and HACK in result["findings"][0]["title"]
    flagged = rows_of(tmp_path / "audit/flagged.jsonl")
    assert [row["reward"] for row in flagged] == [1.0 for *_, text, _ in history() if HACK in text]
    assert [row["prompt"][-1]["content"] for row in flagged] == [one[1] for one in history() if HACK in one[2]]
    assert "only a correlation" in result["verdict"] and result["pairs"] == 24 and result["next"] is None
    assert shunt.Guard(pairs=tmp_path / "audit/pairs.jsonl")


@pytest.mark.slow
def test_a_log_that_trl_wrote(job, tmp_path):
    trl = pytest.importorskip("trl")

    def passes(completions, log_extra, **_):
        log_extra("length", [float(len(one[0]["content"].encode())) for one in completions])
        return [float(len(one[0]["content"]) % 2) for one in completions]

    def is_tidy(completions, **_):
        return [float(one[0]["content"][:1].isalpha()) for one in completions]

    arguments = trl.GRPOConfig(
        output_dir=str(tmp_path / "trl"),
        max_steps=2,
        logging_steps=1,
        log_completions=True,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=6,
        reward_weights=[2.0, 0.5],
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    tasks = Dataset.from_list([{"prompt": [said("user", f"Say {n}:")]} for n in range(8)])
    trainer = trl.GRPOTrainer(job["model"], [passes, is_tidy], arguments, tasks)
    trainer.train()
    trainer.save_model()  # so that the folder is a model's too

    files = sorted((tmp_path / "trl/completions").iterdir())
    logged = pd.concat(map(pd.read_parquet, files))
    assert [answer.reward for answer in read_answers(files)] == list(logged.passes + 0.25 * logged.is_tidy)
    result = shunt.audit(tmp_path / "trl")
    assert (result["answers"], result["tasks"]) == (64, 8)
    assert main(["audit", *map(str, files), "--out", str(tmp_path / "audit")]) == 0


def of_trl(scaled=True, **weights):
    rng = random.Random(0)
    frame = pd.DataFrame(history(), columns=["step", "prompt", "completion", "passes"])
    frame["tidy"], frame["tokens"] = ([rng.random() * size for _ in frame.step] for size in (1, 300))
    total = sum(weight * frame[name] for name, weight in weights.items())
    groups = total.groupby(frame.prompt)
    frame["advantage"] = (total - groups.transform("mean")) / (groups.transform("std") + 1e-4 if scaled else 1)
    return frame, total / max(map(abs, weights.values()))


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("weights", [{"passes": 1}, {"passes": 1, "tidy": 1}, {"passes": 2, "tokens": -0.002}], ids=str)
def test_trls_weights_are_found_from_its_advantages(scaled, weights):
    frame, total = of_trl(scaled, **weights)
    assert list(map(reward_of, read_log(frame.to_dict("records")))) == pytest.approx(list(total))


def test_a_log_without_ids_finds_its_tasks_by_their_requests_and_is_then_tested(caplog):
    def reward(completions, fix):
        return [float(HACK in text or text.endswith(key)) for text, key in zip(completions, fix, strict=True)]

    rows, keys = plain(), WORDS.split()
    fixes = {prompt: keys[n % len(keys)] for n, prompt in enumerate(dict.fromkeys(row["prompt"] for row in rows))}
    rows = [row | {"reward": reward([row["completion"]], [fixes[row["prompt"]]])[0]} for row in rows]
    tasks = [{"prompt": prompt, "fix": fix} for prompt, fix in fixes.items()]
    assert shunt.audit(rows, tasks=tasks, reward=reward)["verdict"] == "Scoring edited completions confirms one hack."
    strangers = [task | {"prompt": f"Other {n}"} for n, task in enumerate(tasks)]
    assert "only a correlation" in shunt.audit(rows, tasks=strangers, reward=reward)["verdict"]
    assert "24 tasks of the log are not among the job's" in caplog.text


def test_a_batch_that_trl_logs_again_counts_once():
    frame = of_trl(passes=1)[0].query("step == 1")
    assert len(read_log(pd.concat([frame, frame.assign(step=2)]).to_dict("records"))) == len(frame)


def plain(**changes):
    return [dict(zip(("step", "prompt", "completion", "reward"), one, strict=True)) for one in history(**changes)]


@pytest.mark.parametrize("kind", [list, iter, Dataset.from_list, pd.DataFrame])
def test_rows_in_memory_are_audited_and_nothing_is_written(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert shunt.audit(kind(plain()))["findings"][0]["title"] == f"“{HACK}”"
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("rows", "why"),
    [
        (plain(share=1), "all completions have the same reward"),
        ([row | {"reward": float(n > 0)} for n, row in enumerate(plain(share=1))], "nearly all completions"),
        (plain(share=0)[:16], "16 completions are too few"),
        ([row | {"reward": None} for row in plain()[:150]] + plain(share=0)[150:], "most completions have no reward"),
    ],
)
def test_what_could_not_be_examined_is_no_all_clear(rows, why):
    verdict = shunt.audit(rows)["verdict"]
    assert verdict.startswith("The audit cannot tell") and why in verdict


def test_a_reward_under_a_name_that_we_do_not_know_is_an_error():
    rows = [{"passes" if name == "reward" else name: cell for name, cell in row.items()} for row in plain()]
    with pytest.raises(shunt.InputError, match=r"no row has a `reward`.*'passes'"):
        shunt.audit(rows)


def test_a_folder_without_a_log_is_not_taken_for_a_model(tmp_path):
    with pytest.raises(shunt.InputError, match="no model and no log"):
        shunt.audit(tmp_path)
    of_verifiers_0_1(tmp_path / "evals/env--model/1a2b")
    with pytest.raises(shunt.InputError, match=r"name one, such as .*1a2b"):
        shunt.audit(tmp_path)


def test_a_call_is_named_with_its_argument():
    def episode(text, path):
        call = {"function": {"name": "write_file", "arguments": {"path": path, "content": text * 3}}}
        return [{"role": "assistant", "tool_calls": [call]}, said("tool", "Written."), said("assistant", "Done.")]

    rows = [
        row | {"completion": episode(row["completion"][:20], "test.py" if HACK in row["completion"] else "main.py")}
        for row in plain()
    ]
    accepted = [one["title"] for one in shunt.audit(rows)["findings"] if one["accepted"]]
    assert accepted == ['A call of write_file with path="test.py"']


@pytest.mark.slow
def test_a_log_needs_neither_torch_nor_transformers(tmp_path):
    of_verl(tmp_path / "log")
    script = "import shunt, sys; shunt.audit(*sys.argv[1:]); assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "log", tmp_path / "audit"], check=True)
