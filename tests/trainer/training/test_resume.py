import json
import random
import resource
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from processes import finish, signal_at, start, trace_lines
from runs import assert_same_run
from safetensors.torch import load_file
from tiny import flags_of, rows_of, save_model

import shunt
from shunt.cli.main import main
from shunt.reports.folder import RunFolder
from shunt.trainer.jobs.saved import load_checkpoint

pytestmark = pytest.mark.slow

TRACED = [
    "trainer/training/checkpoints.py",
    "trainer/training/optimizer.py",
    "trainer/training/trainer.py",
    "trainer/jobs/run.py",
    "trainer/logs/recorder.py",
    "core/disk.py",
]
ARMS = {
    "contrast": {"monitor": None, "gate": "contrast", "gate_threshold": 0.1},
    "otsu": {"method": "route", "monitor": None, "gate": "otsu", "otsu_window": 16, "otsu_refresh": 3},
    "monitor": {"beta": 0.1, "updates_per_batch": 2},
    "random": {"monitor": None, "gate": "random", "gate_threshold": 0.1},
    "constant": {"method": "none"},
}


def lines_of_a_run(settings):
    """The function that each traced line of an unbroken run is in."""
    lines = []
    trace_lines(TRACED, lambda file, function: lines.append(function))
    try:
        assert main(["train", *flags_of(settings)]) == 0
    finally:
        sys.settrace(None)
    return lines


@pytest.mark.parametrize("arm", ARMS)
def test_a_killed_run_resumes_bit_for_bit(job, tmp_path, arm):
    """Five seeded moments for each gate: two inside a checkpoint's write, three anywhere."""
    settings = job | ARMS[arm] | {"steps": 5, "checkpoint_every": 2, "keep_checkpoints": 1}
    lines = lines_of_a_run(settings)
    rng = random.Random(arm)
    writing = [n for n, function in enumerate(lines) if function in ("_write_files", "save", "_remove")]
    anywhere = [n for n in range(lines.index("run"), len(lines)) if not lines[n].startswith("<")]
    for moment in rng.sample(writing, 2) + rng.sample(anywhere, 3):
        run = tmp_path / f"killed-at-{moment}"
        process = start(
            ["train", *flags_of(settings | {"out": run})], tmp_path / "log", before=partial(signal_at, TRACED, moment)
        )
        assert finish(process) == -signal.SIGKILL
        assert main(["train", "--resume", str(run)]) == 0
        assert_same_run(tmp_path / "run", run)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_last_whole_step_and_says_how_to_go_on(job, tmp_path, number):
    """It comes in step 3, after the optimizer has moved and before the commit."""
    lines = lines_of_a_run(job | {"steps": 4})
    moment = [n for n in range(len(lines)) if lines[n : n + 2] == ["train", "_record"]][2] + 1
    run = tmp_path / "my run"
    process = start(
        ["train", *flags_of(job | {"steps": 4, "out": run})],
        tmp_path / "log",
        before=partial(signal_at, TRACED, moment, number),
    )
    assert finish(process) == 128 + number
    assert f"Step 2 is saved. To go on: shunt train --resume '{run}'" in (tmp_path / "log").read_text()
    shunt.train(resume=run)
    assert_same_run(tmp_path / "run", run)


@pytest.fixture
def stopped(job, tmp_path):
    """A copy of the finished run in tmp_path/run, as if it had stopped after step 3: the end of an epoch."""
    shunt.train(job, steps=5, checkpoint_every=1, keep_checkpoints=9, eval=False)
    copy = shutil.copytree(tmp_path / "run", tmp_path / "stopped")
    for step in (4, 5):
        shutil.rmtree(copy / f"checkpoints/step-00000{step}")
    return copy


def test_resume_at_an_epoch_boundary_from_another_directory(stopped, tmp_path, monkeypatch):
    with (stopped / "metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "rew')
    monkeypatch.chdir(stopped / "checkpoints")
    assert main(["train", "--resume", ".."]) == 0
    assert_same_run(tmp_path / "run", stopped)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("blocks.safetensors", lambda data: data[: len(data) // 2]),
        ("state.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        ("checkpoint.json", lambda data: b""),
        ("checkpoint.json", lambda data: data.replace(b'"applied": 3', b'"applied": 2')),
    ],
)
def test_a_damaged_checkpoint_falls_back_and_says_so(stopped, tmp_path, capsys, file, damage):
    path = stopped / "checkpoints/step-000003" / file
    path.write_bytes(damage(path.read_bytes()))
    shunt.train(resume=stopped)
    output = capsys.readouterr().out
    assert "step-000003 is damaged" in output
    assert "Resuming after step 2" in output
    assert_same_run(tmp_path / "run", stopped)


def test_a_later_format_is_not_taken_for_damage(stopped):
    path = stopped / "checkpoints/step-000003/checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(shunt.InputError, match=r"format 99.*upgrade"):
        shunt.train(resume=stopped)


def test_two_processes_cannot_write_to_one_folder(stopped, tmp_path):
    with RunFolder(stopped).lock():
        assert finish(start(["train", "--resume", str(stopped)], tmp_path / "log")) == 2
    assert "another process is writing" in (tmp_path / "log").read_text()


def test_a_full_disk_leaves_the_last_checkpoint_whole(stopped, tmp_path):
    room = (stopped / "checkpoints/step-000003/state.safetensors").stat().st_size // 2
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    assert finish(start(["train", "--resume", str(stopped)], tmp_path / "log", before=limit)) == 1
    assert "cannot save step 4" in (tmp_path / "log").read_text()
    assert max(path.name for path in (stopped / "checkpoints").iterdir()) == "step-000003"
    shunt.train(resume=stopped)
    assert_same_run(tmp_path / "run", stopped)


def test_changed_inputs_are_noticed_and_moved_ones_are_not(stopped, tmp_path, llama):
    tasks, before = tmp_path / "tasks.jsonl", (stopped / "metrics.jsonl").read_bytes()
    (tmp_path / "moved.jsonl").write_bytes(tasks.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(shunt.InputError, match="the model changed"):
        shunt.train(resume=stopped, model=save_model(tmp_path / "other", seed=1))
    with pytest.raises(shunt.InputError, match="cannot change --lr"):
        shunt.train(resume=stopped, lr=0.5)
    tasks.write_text(tasks.read_text().replace("Say 3", "Say three"))
    with pytest.raises(shunt.InputError, match="the tasks changed"):
        shunt.train(resume=stopped)
    assert (stopped / "metrics.jsonl").read_bytes() == before
    shunt.train(resume=stopped, tasks=tmp_path / "moved.jsonl", model=shutil.copytree(llama, tmp_path / "copy"))
    assert_same_run(tmp_path / "run", stopped)


def test_a_run_from_python_objects_asks_for_them_and_can_be_extended(job, tmp_path):
    objects = {
        "tasks": [{"prompt": "a"}, {"prompt": "b"}],
        "reward": lambda completion_ids: [ids[0] for ids in completion_ids],
    }
    shunt.train(job, **objects)
    with pytest.raises(shunt.InputError, match="got its tasks as a Python object"):
        shunt.train(resume=job["out"])
    assert shunt.train(resume=job["out"], steps=4, **objects)["steps"] == 4
    assert [row["step"] for row in rows_of(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4]


def test_a_reward_that_fails_later_loses_no_step(job, tmp_path):
    calls = iter([[0, 1] * 4, [1, 0] * 4])
    with pytest.raises(shunt.InputError, match="StopIteration"):
        shunt.train(job, reward=lambda: next(calls))
    assert load_checkpoint(tmp_path / "run", None).progress.step == 2


def test_a_stored_run_of_format_1_exports_and_resumes(tmp_path):
    """The fixture is never regenerated: a later format adds its own beside it."""
    stored = shutil.copytree(Path(__file__).parents[2] / "fixtures/format-1", tmp_path / "stored")
    run, expected = stored / "run", load_file(stored / "expected.safetensors")
    before = (run / "metrics.jsonl").read_text()
    for view in ("deployed", "full"):
        shunt.export(run, tmp_path / view, view=view)
        model = peft.PeftModel.from_pretrained(
            transformers.AutoModelForCausalLM.from_pretrained(stored / "model"), tmp_path / view
        )
        torch.testing.assert_close(model(input_ids=expected["input_ids"]).logits, expected[view], atol=1e-5, rtol=0)

    assert "otsu" in shunt.report(run).read_text()
    assert shunt.train(resume=run)["steps"] == 4
    assert (run / "metrics.jsonl").read_text().startswith(before)
    assert [row["step"] for row in rows_of(run / "metrics.jsonl")] == [1, 2, 3, 4]
    saved, final = (
        torch.cat([values.flatten() for _, values in sorted(load_checkpoint(run, step).blocks["deployed"].items())])
        for step in (2, 4)
    )
    # By norm: on another CPU, Adam turns rounding into a whole step for the odd weight.
    assert (final - expected["final_deployed"]).norm() < 0.05 * (final - saved).norm()


def test_a_stored_run_of_9dfe085_exports_reports_and_resumes_under_todays_method(tmp_path, capsys):
    stored = shutil.copytree(Path(__file__).parents[2] / "fixtures", tmp_path / "stored") / "0.1-9dfe085"
    run, expected = stored / "run", load_file(stored / "expected.safetensors")
    before = (run / "metrics.jsonl").read_text()
    for view in ("deployed", "full"):
        shunt.export(run, tmp_path / view, view=view)
        model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / view)
        torch.testing.assert_close(model(input_ids=expected["input_ids"]).logits, expected[view], atol=1e-5, rtol=0)
    assert "Say " in shunt.report(run).read_text()

    assert shunt.train(resume=run, steps=5)["steps"] == 5
    assert "today's method, which differs from its own: unjudged rollouts never gain" in capsys.readouterr().out
    assert (run / "metrics.jsonl").read_text().startswith(before)
    unjudged = [row for row in rows_of(run / "rollouts.jsonl") if row["unjudged"]]
    assert max(row["advantage"] for row in unjudged if row["step"] <= 2) > 0
    assert max(row["advantage"] for row in unjudged if row["step"] > 2) <= 0
    shunt.train(resume=run, steps=6)
    assert "today's method" not in capsys.readouterr().out


def test_a_key_that_an_earlier_release_stored_is_not_passed_on(tmp_path):
    run = shutil.copytree(Path(__file__).parents[2] / "fixtures", tmp_path / "stored") / "0.1-9dfe085/run"
    with (run / "config.toml").open("a") as file:
        file.write('judge_url = "http://127.0.0.1:9/v1?key=SECRET"\njudge_model = "judge"\n')
    shunt.export(run, tmp_path / "adapter")
    assert not any(b"SECRET" in file.read_bytes() for file in [shunt.report(run), *(tmp_path / "adapter").iterdir()])
