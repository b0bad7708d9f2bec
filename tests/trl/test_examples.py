"""The scripts in examples/trl, under Shunt and, with only the import changed, under TRL."""

import sys

import pytest
from trl_scripts import EXAMPLES, save_reward_model

pytestmark = pytest.mark.slow

# TRL's figures about its own machinery.
NOT_LOGGED = {"total_flos", "eval_samples_per_second", "eval_steps_per_second"}


@pytest.mark.parametrize("name", ["maths", "chat", "images"])
def test_a_script_runs_under_both(name, llama, tiny_vision_model, tmp_path, monkeypatch):
    models = [tiny_vision_model() if name == "images" else llama]
    models += [save_reward_model(tmp_path / "judge", llama)] if name == "chat" else []
    source, trainers = (EXAMPLES / f"{name}.py").read_text(), {}
    assert source.count("from shunt.trl import") == 1
    for library in ("shunt.trl", "trl"):
        monkeypatch.setattr(sys, "argv", [name, *models, str(tmp_path / library), "2"])
        exec(source.replace("from shunt.trl import", f"from {library} import"), script := {})
        trainers[library] = script["trainer"]

    ours, theirs = (trainer.state.log_history for trainer in trainers.values())
    assert [(row["step"], row["epoch"]) for row in ours] == [(row["step"], row["epoch"]) for row in theirs]
    for own, other in zip(ours, theirs, strict=True):
        assert own.get("learning_rate") == pytest.approx(other.get("learning_rate"))
        missing = {key for key in other.keys() - own.keys() - NOT_LOGGED if "clip_ratio/" not in key}
        assert not missing
    written = [{path.name for path in (tmp_path / library).iterdir()} for library in trainers]
    assert written[1] - written[0] <= {"training_args.bin"}
