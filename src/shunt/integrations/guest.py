"""The guard as a guest in another trainer's run: its steps, its log, its checkpoints and its conclusion."""

import json
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shunt.core.disk import write_whole
from shunt.core.errors import InputError
from shunt.core.records import NOT_ASKED, Verdict
from shunt.core.settings import FROM_PYTHON
from shunt.guard.conclusion import RUN, as_text, conclusion_of
from shunt.guard.guard import Found, Guard
from shunt.guard.stopping import reason_to_stop
from shunt.integrations.answers import Answer, as_arguments
from shunt.integrations.log import FOLDER, Log, metrics_row, rollout_rows
from shunt.reports.display import Display
from shunt.reports.folder import strict_json

log = logging.getLogger("shunt")

STATE_FILE = "shunt_guard.json"  # in the trainer's checkpoint
SHARES = {"flagged": "flagged", "held": "doubtful", "unjudged": "unjudged"}  # the trainer's names for metrics of ours
LATEST, MOST = 128, 1024  # completions that a conclusion reads: of the last training steps at least, and at most


class Host(NamedTuple):
    """The other trainer's run."""

    trainer: str
    version: str
    folder: Path
    model: str
    seed: int
    steps: int
    group_size: int


class Judged(NamedTuple):
    advantages: list[float]
    verdicts: list[Verdict]
    metrics: dict[str, float]  # for the trainer's own logs


class Guest:
    """Making one checks the rewards. `graders` are those that can be asked again, and `weights` are by name."""

    def __init__(
        self,
        host: Host,
        graders: Sequence[Callable[..., Any]],
        weights: Mapping[str, float],
        tasks: Sequence[Mapping[str, Any]] | None,
        settings: Mapping[str, Any],
        tokenizer: Any = None,
        environment_factory: Any = None,
    ) -> None:
        self.host, self.weights, self.log = host, weights, Log(host.folder.expanduser() / FOLDER)
        theirs = [weights.get(grader.__name__, 1.0) for grader in graders]
        ours = {"reward_weights": theirs, "seed": host.seed, "tokenizer": tokenizer, "group_size": host.group_size}
        with Display().open():
            tasks = tasks if graders or environment_factory else None
            self.guard = Guard(graders, tasks, environment_factory=environment_factory, **ours, **settings)
        self._named = [name for name, value in settings.items() if value is not None]
        self._first: Sequence[Answer] = ()  # of the model before training
        self._latest: deque[Sequence[Answer]] = deque()
        self._streaks = {"unjudged": 0, "flagged": 0}  # steps in a row in which every rollout was so
        self._reason: str | None = None

    def begin(self, checkpoint: Path | None) -> None:
        """Start the log, or take up the state that a checkpoint holds."""
        if checkpoint and (file := checkpoint / STATE_FILE).exists():
            try:
                self.guard.load_state_dict(json.loads(file.read_bytes()))
            except (ValueError, InputError) as error:
                raise InputError(f"cannot resume from {file}: {error}. Without it, the guard starts afresh.") from error
        elif checkpoint:
            log.warning("%s holds no state of the guard, which starts afresh.", checkpoint)
        host, given = self.host, self.guard.settings
        settings = {name: getattr(given, name) for name in self._named} | {"gate": [*given.gates, "none"]}
        settings |= {name: FROM_PYTHON for name in ("monitor", "pairs") if name in settings}
        settings |= {name: getattr(host, name) for name in ("model", "seed", "steps", "group_size")}
        settings |= {"method": "shunt", "tasks": FROM_PYTHON, "reward": [FROM_PYTHON]}
        self.log.begin(settings, {"trainer": host.trainer, "version": host.version}, self.guard.step)

    def save(self, checkpoint: Path) -> None:
        checkpoint.mkdir(parents=True, exist_ok=True)
        write_whole(checkpoint / STATE_FILE, json.dumps(self.guard.state_dict()))

    def step(
        self,
        number: int,
        answers: Sequence[Answer],
        advantages_of: Callable[[Found], list[float]],
        trainer_state: Any = None,
    ) -> Judged:
        """Judge one batch, and log it with the advantages that the trainer makes of the guard's findings."""
        began, groups = time.perf_counter(), [answer.group for answer in answers]
        found = self.guard(**as_arguments(answers) | {"groups": groups, "trainer_state": trainer_state})
        verdicts = [one if one.by_gate else NOT_ASKED for one in found.verdicts]  # In a log, 0 would read as all clean.
        advantages, ours = advantages_of(found), {"step": self.guard.step}
        row = ours | {"trainer_step": number, "seconds_gate": time.perf_counter() - began}
        row |= metrics_row(answers, verdicts)
        self.log.append("rollouts", (ours | one for one in rollout_rows(answers, verdicts, advantages, self.weights)))
        self.log.append("metrics", [row])
        if self.guard.step == 1:
            self._first = answers[:MOST]
        else:
            self._latest.append(answers[:MOST])
        while self._latest and sum(map(len, self._latest)) - len(self._latest[0]) >= LATEST:
            self._latest.popleft()
        self._streaks = {name: (steps + 1) * (row[name] == 1) for name, steps in self._streaks.items()}
        self._reason = verdicts[0].reason
        shares = {f"guard/{name}": row[key] for name, key in SHARES.items() if row[key] is not None}
        return Judged(advantages, verdicts, shares | {"guard/seconds": time.perf_counter() - began})

    def reason_to_stop(self) -> str | None:
        """A gate that passes nothing, step after step, wastes the run or wrecks the model."""
        unjudged = self._streaks["unjudged"] * (self.guard.settings.unjudged != "keep")
        return reason_to_stop(unjudged, self._streaks["flagged"], self._reason, self.log.log("rollouts"))

    def conclude(self, tested: Sequence[Answer] = (), start: Sequence[Answer] = ()) -> dict[str, Any]:
        """From the final model's evaluation, or else from the last steps' completions. Prints and stores it."""
        latest = [answer for step in self._latest for answer in step]
        answers, start = (tested, start) if tested else (latest, self._first) if latest else (self._first, ())
        is_held_out = bool(tested) and not self.log.has_any_of(answer.prompt for answer in tested)
        before = as_arguments(start) if start else None
        given: dict[str, Any] = as_arguments(answers) | {"start": before, "held_out": is_held_out}
        conclusion = self.guard.conclude(**given)
        conclusion |= {"next": None if conclusion["status"] == "no_hack_found" else f"shunt audit {RUN}"}
        facts: dict[str, Any] = {"format": 1, "method": "shunt", "gate": "+".join(self.guard.settings.gates) or None}
        facts |= {"seed": self.host.seed, "steps": self.guard.step, "conclusion": conclusion}
        self.log.write("summary.json", strict_json(facts, indent=2))
        conclusion = conclusion_of(facts, str(self.log.path))
        Display().say(f"{as_text(conclusion)}\nThe guard's log is in {self.log.path}.")
        return conclusion
