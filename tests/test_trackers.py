import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import rows_of

import shunt
from shunt.audit import trackers


def test_tensorboard_has_each_step_once_after_a_resume_from_an_earlier_checkpoint(job, tmp_path):
    shunt.train(job, tracker="tensorboard", checkpoint_every=1)
    (tmp_path / "run/checkpoints/step-000003/blocks.safetensors").write_bytes(b"damaged")
    shunt.train(resume=job["out"], steps=4)
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    logged = [(row["step"], pytest.approx(row["reward"])) for row in rows_of(tmp_path / "run/metrics.jsonl")]
    assert [(event.step, event.value) for event in events.Scalars("reward")] == logged
    assert [event.step for event in events.Scalars("test/deployed/reward")] == [4]


def test_wandb_gets_the_metrics_offline(job, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    shunt.train(job, tracker="wandb", steps=1)
    import wandb

    wandb.teardown()
    (stored,) = (tmp_path / "run/wandb").glob(f"offline-run-*/run-{(tmp_path / 'run/wandb-id.txt').read_text()}.wandb")
    assert b"test/deployed/reward" in stored.read_bytes()
    assert str(rows_of(tmp_path / "run/metrics.jsonl")[0]["reward"]).encode() in stored.read_bytes()


def test_a_tracker_that_fails_does_not_end_the_run(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trackers.TensorBoard, "write", lambda *_: 1 / 0)
    shunt.train(job, tracker="tensorboard", eval=False)
    assert capsys.readouterr().out.count("Going on without tensorboard") == 1
    assert len(rows_of(tmp_path / "run/metrics.jsonl")) == 3


def test_a_missing_package_is_named_before_the_run(job, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(shunt.InputError, match="pip install wandb"):
        shunt.train(job, tracker="wandb")
    assert not (tmp_path / "run").exists()
