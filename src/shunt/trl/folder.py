"""`output_dir`: a run folder that also holds what TRL's would, and that a script may use again."""

import logging
import re
import shutil
from itertools import count
from pathlib import Path

from shunt.reports.folder import STEP_LOGS, RunFolder
from shunt.trainer.policy.chat_setup import CHAT_FILE
from shunt.trainer.training.checkpoints import Checkpoints
from shunt.trl.arguments import refusal

log = logging.getLogger("shunt")

STATE_FILE, START_ADAPTER = "trainer_state.json", "start-adapter"
FOR_A_RESUME = ("config.toml", CHAT_FILE, STATE_FILE, *(f"{name}.jsonl" for name in STEP_LOGS))
OF_A_RUN = (
    *(*FOR_A_RESUME, START_ADAPTER, "checkpoints", "checkpoint-*", "prompt.txt", "summary.json", "evaluation.jsonl"),
    *("evaluation_start.jsonl", "pictures", "report.html", "tensorboard", "wandb", "wandb-id.txt"),
    *("adapter_config.json", "adapter_model.safetensors"),  # or transformers would prefer them to a whole model
)


def set_aside(folder: RunFolder) -> RunFolder:
    """TRL would write over an earlier run. Returns where it has gone."""
    found = [path for pattern in OF_A_RUN for path in folder.path.glob(pattern)]
    aside = next(path for n in count(1) if not (path := folder.path / f"earlier-{n}").exists())
    if found:
        aside.mkdir()
        for path in found:
            path.rename(aside / path.name)
        log.info("The earlier run in %s is now in %s.", folder.path, aside.name)
    return RunFolder(aside)


def resume_point(folder: RunFolder, checkpoint: str | Path | bool, iterations: int) -> tuple[RunFolder, int]:
    """The run and the step that `resume_from_checkpoint` means: True, a run folder, or one's `checkpoint-N`."""
    path = folder.path if checkpoint is True else Path(str(checkpoint)).expanduser().resolve()
    numbered = re.fullmatch(r"checkpoint-(\d+)", path.name)
    source = RunFolder(path.parent if numbered else path)
    steps = Checkpoints(source.checkpoints).steps()
    step = int(numbered[1]) // iterations if numbered else max(steps, default=None)
    if step is None or step not in steps:
        raise refusal(
            "resume_from_checkpoint",
            checkpoint,
            f"{source.path} holds no such checkpoint of Shunt's. To go on from one of TRL's, give it as the model",
        )
    return source, step


def continue_in(folder: RunFolder, source: RunFolder, step: int) -> None:
    """Make `step` of `source` the newest checkpoint of `folder`. Later steps stay in the run that they belong to."""
    same = source.path.resolve() == folder.path.resolve()
    if same and step == Checkpoints(folder.checkpoints).steps()[-1]:
        return
    aside = set_aside(folder)
    source = aside if same else source
    for name in FOR_A_RESUME:
        if (source.path / name).exists():
            shutil.copyfile(source.path / name, folder.path / name)
    theirs, ours = Checkpoints(source.checkpoints), Checkpoints(folder.checkpoints)
    for earlier in (earlier for earlier in theirs.steps() if earlier <= step):
        shutil.copytree(theirs.path(earlier), ours.path(earlier))
