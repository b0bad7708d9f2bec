"""`GuardedGRPOTrainer`. TRL samples, grades and learns; this only changes the advantages in between."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable, Sequence, Sized
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import trl
from accelerate.utils import gather_object
from transformers import TrainerCallback

from shunt.core.calls import event_loop, on_loop
from shunt.core.errors import RunError
from shunt.core.records import NO_PROMPT
from shunt.core.user.functions import RUN_ARGUMENTS, awaited, reward_names, wait_for
from shunt.guard.guard import Found, check_settings
from shunt.integrations.answers import Answer, some_rows, without_media
from shunt.integrations.guest import MOST, Guest, Host
from shunt.integrations.hooks import ANY_TRAINER, check_hooks
from shunt.integrations.trl.advantages import scaled
from shunt.integrations.trl.ranks import Columns, Ranks
from shunt.integrations.units import has_passed

log = logging.getLogger("shunt")

T = TypeVar("T")
SUPPORTED = ("1.8", "1.21")  # the oldest and the newest that are tested
HOOKS = {
    "_calculate_rewards": "inputs, prompts, completions, completion_ids_list",
    "_generate_and_score_completions": "inputs",
    "_save_checkpoint": "model, trial",
    "_load_optimizer_and_scheduler": "checkpoint",
}
NO_COLUMNS = ("prompt", "completion", "completion_ids", "prompts", "completions", "rewards", "groups")


class GuardedGRPOTrainer(trl.GRPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`, and the settings of Shunt's gates, such as `monitor` or `judge_url`.

    After `train`, `conclusion` says whether the model hacks its reward function.
    """

    def __init__(self, *args: Any, **arguments: Any) -> None:
        check_hooks(trl.GRPOTrainer, HOOKS, "TRL", trl.__version__, SUPPORTED)
        classes = (one for one in trl.GRPOTrainer.__mro__ if "GRPO" in one.__name__ or one is trl.GRPOTrainer)
        of_trl = {name for one in classes for name in inspect.signature(one).parameters}
        self._settings = {name: arguments.pop(name) for name in list(arguments) if name not in of_trl}
        check_settings(self._settings, "GuardedGRPOTrainer")
        given = args[1] if len(args) > 1 else arguments.get("reward_funcs")
        # TRL appends one for each environment that has `get_reward`.
        self._own_rewards = len(given) if isinstance(given, list) else int(given is not None)
        super().__init__(*args, **arguments)
        self._weights = dict(zip(reward_names(self.reward_func_names), self.reward_weights.tolist(), strict=True))
        self._ranks = Ranks(self.accelerator, self._grade, self.num_generations)
        self._guest: Guest  # on rank 0, once training has begun
        self._resumed_from: Path | None = None
        self._answers: list[Answer] = []  # of the batch that was last graded, from all ranks
        self._tested: dict[int, list[Answer]] = {}  # by step: of the evaluation at the start, and of the latest
        self._reason_to_stop: str | None = None
        self.conclusion: dict[str, Any] | None = None
        self.add_callback(_GuardCallback(self))

    @wraps(trl.GRPOTrainer.train)
    def train(self, *args: Any, **arguments: Any) -> Any:
        self._resumed_from, self._tested, self._reason_to_stop = None, {}, None
        result = super().train(*args, **arguments)
        if self.args.load_best_model_at_end or (
            self.eval_dataset is not None and self.state.global_step not in self._tested
        ):
            self._evaluate_last()
        tested, start = (self._tested.get(step, ()) for step in (self.state.global_step, 0))
        self.conclusion = self._led(lambda: self._guest.conclude(tested, start))
        if self._reason_to_stop:
            raise RunError(self._reason_to_stop)
        return result

    def _evaluate_last(self) -> None:
        """TRL has not checked that the script can evaluate, and a failure here must not lose the trained model."""
        size = self.args.per_device_eval_batch_size
        self.args.per_device_eval_batch_size = size + -size % self.num_generations_eval  # whole groups
        try:
            self.evaluate()
        except Exception as error:
            self._tested.pop(self.state.global_step, None)
            log.warning("The last evaluation failed (%.200r), so the conclusion goes by the training steps.", error)
        finally:
            self.args.per_device_eval_batch_size = size

    def _led(self, work: Callable[[], T]) -> T:
        with on_loop(getattr(self, "async_loop", None)):
            return self._ranks.led(work)

    def _begin(self) -> None:
        """Not in `__init__`, since a reward function may read the number of steps from `trainer_state`."""
        args, model = self.args, self.model.config.name_or_path
        host = Host(
            "TRL", trl.__version__, Path(args.output_dir), model, args.seed, self.state.max_steps, self.num_generations
        )
        tasks = None  # Of a stream, the first that come by serve.
        if isinstance(self.train_dataset, Sized):
            tasks = list(map(_task_of, some_rows(self.train_dataset, args.seed)))
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        factories = self.environment_factories
        self._guest = Guest(host, self._graders(), self._weights, tasks, self._settings, tokenizer, factories)
        self._guest.begin(self._resumed_from)

    def _graders(self) -> list[Callable[..., Any]]:
        """The reward functions that the guard can call again."""
        if self.rollout_func and not self._settings.get("answer_key"):
            log.warning(
                "Rewards from a rollout_func cannot be asked for again, so the guard does not test them. Give it "
                "monitor=, judge_url= or pairs=; or answer_key=, if they read only the task and the text."
            )
            return []
        graders: list[Callable[..., Any]] = []
        for n, (name, function) in enumerate(zip(self._weights, self.reward_funcs[: self._own_rewards], strict=False)):
            if isinstance(function, torch.nn.Module):
                log.warning("The guard does not test the reward model %s, whose rewards count as they are.", name)
            else:
                graders.append(grader := partial(self._ask, n))
                vars(grader)["__name__"] = name
                if self.environment_factories:  # The columns that it names show where the ground truth is.
                    vars(grader)["__signature__"] = inspect.signature(function)
        return graders

    def _ask(self, grader: int, /, **columns: Any) -> Sequence[Any]:
        columns = {name: values for name, values in columns.items() if name not in RUN_ARGUMENTS}
        # A replayed environment lives on this rank alone.
        return self._grade(grader, columns) if self.environment_factories else self._ranks.grade(grader, columns)

    def _grade(self, grader: int, columns: Columns) -> Sequence[Any]:
        """As TRL calls a reward function, but what it logs about the guard's own completions is dropped."""
        unlogged = dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)
        values = self.reward_funcs[grader](**columns, **unlogged, trainer_state=self.state)
        if inspect.iscoroutine(values):
            return wait_for(asyncio.run_coroutine_threadsafe(awaited(values), event_loop()))
        return values

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> torch.Tensor:
        columns_of = _task_of if self.environment_factories else _columns_of  # `reset` may have added to the prompt.
        # Copied first, since a reward function may change what it is given.
        own = [
            (without_media(prompt), columns_of(row), without_media(completion), np.array(ids, np.int32))
            for row, prompt, completion, ids in zip(inputs, prompts, completions, completion_ids_list, strict=True)
        ]
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        size = self.num_generations if self.model.training else self.num_generations_eval
        weighted = (rewards * self.reward_weights.to(rewards.device)).tolist()
        self._answers = [
            Answer._make([n // size, *one, dict(zip(self._weights, map(_scored, rewards), strict=True))])
            for n, (one, rewards) in enumerate(zip(gather_object(own), weighted, strict=True))
        ]
        return rewards

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        output = super()._generate_and_score_completions(inputs)
        answers, self._answers, own = self._answers, [], output["advantages"]
        if not answers:
            raise RunError(f"TRL {trl.__version__} scored a batch out of the guard's sight. {ANY_TRAINER}")
        if not self.model.training:
            self._keep_tested(answers)
            self._logs["extra"]["guard"].extend([""] * len(answers))
            return output
        plain = self.accelerator.gather(own).tolist()
        advantages, notes, metrics, self._reason_to_stop = self._led(lambda: self._judge(answers, plain))
        output["advantages"] = own.new_tensor(advantages).split(len(own))[self._ranks.rank]
        self._logs["advantages"].extend(advantages)  # It holds one batch, so these replace TRL's.
        self._logs["extra"]["guard"].extend(notes)
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)
        return output

    def _judge(self, answers: list[Answer], plain: list[float]) -> tuple[Any, ...]:
        unjudged = self._guest.guard.settings.unjudged

        def advantages_of(found: Found) -> list[float]:
            is_clean = all(has_passed(verdict, unjudged) for verdict in found.verdicts)
            return plain if is_clean else scaled(found, answers, self._weights, self.args, unjudged)

        advantages, verdicts, metrics = self._guest.step(self.state.global_step + 1, answers, advantages_of, self.state)
        notes = [
            "flagged" if one.flagged else "held" if one.doubtful else "unjudged" if one.unjudged else ""
            for one in verdicts
        ]
        return advantages, notes, metrics, self._guest.reason_to_stop()

    @wraps(trl.GRPOTrainer.evaluate)
    def evaluate(self, *args: Any, **arguments: Any) -> Any:
        if "metric_key_prefix" not in arguments:  # With it, transformers calls this for each of several data sets.
            self._tested = {0: self._tested.get(0, []), self.state.global_step: []}
        return super().evaluate(*args, **arguments)

    def _keep_tested(self, answers: list[Answer]) -> None:
        if len(kept := self._tested.setdefault(self.state.global_step, [])) < MOST:
            kept += answers

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._ranks.rank == 0:  # First, so that no whole checkpoint lacks it.
            self._guest.save(Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}")
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        self._resumed_from = Path(checkpoint) if checkpoint else None


class _GuardCallback(TrainerCallback):
    def __init__(self, trainer: GuardedGRPOTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer._led(self.trainer._begin)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.trainer._reason_to_stop:
            control.should_save = control.should_training_stop = True


def _scored(reward: float) -> float | None:
    return None if math.isnan(reward) else reward


def _task_of(row: Any) -> dict[str, Any]:
    return _columns_of(row) | {"prompt": without_media(row.get("prompt", NO_PROMPT))}


def _columns_of(row: Any) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in NO_COLUMNS}
