"""What turns a trainer of verl's into a guarded one. verl's own estimator still makes the advantages."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
import verl
from omegaconf import OmegaConf

from shunt.core.errors import RunError
from shunt.guard.guard import Found, check_settings
from shunt.integrations.answers import Answer, by_group, some_rows
from shunt.integrations.guest import MOST, Guest, Host
from shunt.integrations.hooks import check_hooks
from shunt.integrations.units import has_passed, in_own_units
from shunt.integrations.verl import queue
from shunt.integrations.verl.grader import WorkerGrader

log = logging.getLogger("shunt")

SUPPORTED = ("0.9", "0.9")
HOOKS = {"_compute_advantage": "batch, metrics", "_validate": "", "_save_checkpoint": ""}
VerlTrainer: Any = Any if TYPE_CHECKING else object  # the class that this is mixed into


class Guarded(VerlTrainer):
    mode: str  # verl's name for that trainer

    def __init__(self, config: Any) -> None:
        check_hooks(type(self).__bases__[-1], HOOKS, "verl", verl.__version__, SUPPORTED)
        self._settings: Any = OmegaConf.to_container(config.get("shunt") or OmegaConf.create(), resolve=True)
        check_settings(self._settings, "`shunt` in verl's config")
        config.trainer.v1.trainer_mode = self.mode  # verl takes any name but `sync` for an asynchronous trainer.
        super().__init__(config)
        self._tested: dict[int, list[Answer]] = {}  # by step: of the validation at the start, and of the latest
        self.conclusion: dict[str, Any] | None = None

    def init(self) -> None:
        super().init()
        config, seed = self.config, self.config.data.get("seed") or 0
        if not (workers := self.get_reward_handles()):
            log.warning("The guard does not test a reward model that shares the actor's GPUs; give it a gate to go by.")
        self._grader = WorkerGrader(workers, self.tokenizer)
        model, size = config.actor_rollout_ref.model.path, config.actor_rollout_ref.rollout.n
        host = Host(
            "verl",
            verl.__version__,
            Path(config.trainer.default_local_dir),
            model,
            seed,
            self.total_training_steps,
            size,
        )
        tasks = list(map(queue.task_of, some_rows(self.train_dataset, seed)))
        self._guest = Guest(host, [self._grader] if workers else [], {}, tasks, self._settings)
        is_named = config.trainer.resume_mode == "resume_path"
        resumed_from = Path(config.trainer.resume_from_path) if is_named else self._checkpoint_folder()
        self._guest.begin(resumed_from if self.global_steps else None)

    def fit(self, agent_loop_manager: Any) -> None:
        super().fit(agent_loop_manager)
        last = max(0, self.global_steps - 1)  # verl has counted on.
        self.conclusion = self._guest.conclude(self._tested.get(last, ()), self._tested.get(0, ()) if last else ())

    def on_step_end(self) -> None:
        if reason := self._guest.reason_to_stop():
            self._save_checkpoint()
            self._guest.conclude()
            raise RunError(reason)
        super().on_step_end()

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        sessions = queue.read_sessions(batch, self.tokenizer)
        texts = [queue.whole_text(answer.completion) for answer in sessions.answers]
        self._grader.tokens = {text: answer.ids for text, answer in zip(texts, sessions.answers, strict=True)}
        self._grader.turns = dict(zip(texts, sessions.turns, strict=True))

        def advantages_of(found: Found) -> list[float]:
            nonlocal batch
            unjudged = self._guest.guard.settings.unjudged
            passed = [has_passed(verdict, unjudged) for verdict in found.verdicts]
            if all(passed):
                batch = super(Guarded, self)._compute_advantage(batch, metrics)
            else:
                own = in_own_units(found, [answer.reward for answer in sessions.answers], unjudged)
                is_scaled = self.config.algorithm.get("norm_adv_by_std_in_grpo", True)
                limits = _limits(sessions.answers, passed, (found if is_scaled else own).advantages)
                batch = self._estimate(batch, metrics, sessions.of_row, own.rewards, limits)
            return _means(batch, sessions)

        metrics.update(self._guest.step(self.global_steps, sessions.answers, advantages_of).metrics)
        return batch

    def _estimate(
        self, batch: Any, metrics: Any, of_row: Sequence[int | None], rewards: Sequence[float], limits: Sequence[float]
    ) -> Any:
        """From the safe rewards. The reward function's own then go back, since verl logs them."""
        scores = queue.read(batch, "rm_scores")
        safe = [torch.zeros_like(row) for row in scores]
        for row, n in zip(safe, of_row, strict=True):
            row[-1] = 0.0 if n is None else rewards[n]
        queue.write(batch, "rm_scores", safe)
        batch = super()._compute_advantage(batch, metrics)
        queue.write(batch, "rm_scores", scores)
        rows = zip(queue.read(batch, "advantages"), queue.read(batch, "response_mask"), of_row, strict=True)
        return queue.write(
            batch, "advantages", [a if n is None else a.clamp(max=limits[n]) * mask for a, mask, n in rows]
        )

    def _validate(self) -> Any:
        """verl clears each batch before it returns, so the completions are read as it draws them."""
        sample, tested = self.replay_buffer.sample, list[Answer]()

        def sample_and_read(*args: Any, **arguments: Any) -> Any:
            batch, metrics = sample(*args, **arguments)
            if len(tested) < MOST and self.get_reward_handles():
                tested.extend(queue.read_sessions(batch, self.tokenizer).answers[:MOST])
            return batch, metrics

        self._tested = {0: self._tested.get(0, []), self.global_steps: tested}
        with patch.object(self.replay_buffer, "sample", sample_and_read):
            return super()._validate()

    def _save_checkpoint(self) -> None:
        self._guest.save(self._checkpoint_folder())  # First, so that no whole checkpoint lacks it.
        super()._save_checkpoint()

    def _checkpoint_folder(self) -> Path:
        return Path(self.config.trainer.default_local_dir) / f"global_step_{self.global_steps}"


def _limits(answers: Sequence[Answer], passed: Sequence[bool], advantages: Sequence[float]) -> list[float]:
    """Whatever the estimator, only a completion that passed may gain. Where none did, no rewards can push one down."""
    limits = [torch.inf if is_passed else 0.0 for is_passed in passed]
    for group in (group for group in by_group(answers) if not any(passed[n] for n in group)):
        for n in group:
            limits[n] = advantages[n]
    return limits


def _means(batch: Any, sessions: queue.Sessions) -> list[float]:
    """Of each completion's advantages, over the tokens that are trained on."""
    means = [0.0] * len(sessions.answers)
    for row, mask, n in zip(
        queue.read(batch, "advantages"), queue.read(batch, "response_mask"), sessions.of_row, strict=True
    ):
        if n is not None and mask.any():
            means[n] = row[mask.bool()].mean().item()
    return means
