import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import rows_of

import shunt
from shunt.trainer.logs import trackers

pytestmark = pytest.mark.slow


def test_tensorboard_has_each_step_once_after_a_resume_from_an_earlier_checkpoint(job, tmp_path):
    shunt.train(job, tracker="tensorboard", checkpoint_every=1)
    (tmp_path / "run/checkpoints/step-000003/blocks.safetensors").write_bytes(b"damaged")
    shunt.train(resume=job["out"], steps=4)
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    logged = [(row["step"], pytest.approx(row["reward"])) for row in rows_of(tmp_path / "run/metrics.jsonl")]
    assert [(event.step, event.value) for event in events.Scalars("reward")] == logged
    assert [event.step for event in events.Scalars("test/deployed/reward")] == [4]


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    import wandb

    yield wandb
    wandb.teardown()


@pytest.mark.parametrize("reinit", ["default", "create_new"])
def test_the_callers_wandb_run_is_left_alone(job, tmp_path, wandb, monkeypatch, reinit):
    monkeypatch.setenv("WANDB_RUN_ID", "callers")
    callers = wandb.init(dir=tmp_path, reinit=reinit, settings=wandb.Settings(console="off"))
    before = wandb.run
    shunt.train(job, tracker="wandb", steps=1, eval=False)
    assert (tmp_path / "run/wandb-id.txt").read_text() != callers.id
    assert wandb.run is before
    callers.log({"still": 1})  # A finished run would raise.
    wandb.teardown()
    stored = [next(folder.glob("wandb/offline-run-*/*.wandb")).read_bytes() for folder in (tmp_path, tmp_path / "run")]
    assert [b"grad_norm_deployed" in own for own in stored] == [False, True]


def test_wandb_learns_whether_the_run_failed(job, tmp_path, wandb, monkeypatch):
    codes, finish = [], wandb.Run.finish
    monkeypatch.setattr(wandb.Run, "finish", lambda run, exit_code=0: codes.append(exit_code) or finish(run, exit_code))
    with pytest.raises(shunt.RunError):
        shunt.train(job, tracker="wandb", guard_mean=1e-30, max_refusals=1)
    shunt.train(resume=job["out"], guard_mean=1.0, steps=2)
    assert codes == [1, 0]


def test_wandb_gets_the_metrics_offline(job, tmp_path, wandb):
    shunt.train(job, tracker="wandb", steps=1)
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
