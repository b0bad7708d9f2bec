"""Turns the steps of a run into the events, logs and checkpoints of transformers' `Trainer`."""

import math
import shutil
from typing import TYPE_CHECKING, Any

from transformers import TrainerState

from shunt.core.disk import write_whole
from shunt.core.statistics import mean
from shunt.trainer.jobs.run import Run
from shunt.trainer.training.trainer import Step
from shunt.trl import logs
from shunt.trl.folder import STATE_FILE

if TYPE_CHECKING:
    from shunt.trl.trainer import GRPOTrainer

NEVER_CALLED = ("on_pre_optimizer_step", "on_substep_end", "on_prediction_step")


class Events:
    """A run's observer. transformers' `DefaultFlowCallback` decides when to log, evaluate and save."""

    def __init__(self, trainer: "GRPOTrainer", steps_per_epoch: int) -> None:
        self.trainer, self.args, self.state = trainer, trainer.args, trainer.state
        self.steps_per_epoch = steps_per_epoch
        self.run: Run | None = None
        self._unlogged: list[logs.Metrics] = []
        self._lr = 0.0
        self._in_epoch = self._is_behind = False

    def __call__(self, run: Run, step: Step | None) -> None:
        if step is None:
            self._begin(run)
        else:
            self._end_step(run, step)
        if self.trainer.control.should_training_stop or self.state.global_step >= self.state.max_steps:
            run.stopping = True
        else:
            if not self._in_epoch:
                self._fire("on_epoch_begin")
                self._in_epoch = True
            self._fire("on_step_begin")

    def _fire(self, event: str) -> None:
        trainer = self.trainer
        trainer.control = getattr(trainer.callback_handler, event)(self.args, self.state, trainer.control)

    def _begin(self, run: Run) -> None:
        self.run, state = run, self.state
        state.global_step = run.trainer.progress.step * self.args.num_iterations
        state.epoch = state.global_step / self.steps_per_epoch
        if (file := run.folder.path / STATE_FILE).exists():
            history = TrainerState.load_from_json(str(file)).log_history
            state.log_history = [row for row in history if row["step"] <= state.global_step and "train_loss" not in row]
            state.num_input_tokens_seen = max((int(row.get("num_tokens", 0)) for row in state.log_history), default=0)
            for row in state.log_history:
                self._note_best(run, row, int(row["step"]))
        self.trainer.callback_handler.optimizer = run.trainer.optimizer.adams["deployed"]
        if self.trainer.held.is_from_peft_config and self.args.beta and not run.trainer.method.keeps_start:
            run.trainer.policy.start["deployed"].zero_()  # TRL's reference is then the model without the adapter.
        self._follow(run)
        self._fire("on_train_begin")
        if self.args.eval_on_start:
            self.trainer.evaluate()

    def _follow(self, run: Run) -> None:
        run.inputs.hooks.trainer_state = self.state
        self._is_behind = True
        # Merging touches every weight, so it waits while no callback of the script's could see the model.
        if self.trainer.held.has_adapter or len(self.trainer.callback_handler.callbacks) > 1:
            self.catch_up()

    def catch_up(self) -> None:
        """Bring the script's model to the run's last whole step."""
        if self.run and self._is_behind:
            self.trainer.held.follow(self.run.trainer.checkpoint().blocks["deployed"], self.run.config.lora_scale)
            self._is_behind = False

    def _end_step(self, run: Run, step: Step) -> None:
        state, rollouts, self._lr = self.state, step.batch.rollouts, step.lr
        self._follow(run)
        state.num_input_tokens_seen += sum(len(one.prompt_ids) + len(one.completion_ids) for one in rollouts)
        self._unlogged.append(
            {name: mean(values) for name, values in run.logged.metrics.items()}
            | logs.of_the_update(run.history[-1])
            | (logs.of_the_rollouts(step.batch.groups) if rollouts else {})
        )
        for iteration in range(self.args.num_iterations):
            if iteration:  # Not through `_fire`, which would forget what the iteration before asked for.
                self.trainer.callback_handler.call_event("on_step_begin", self.args, state, self.trainer.control)
            self._fire("on_optimizer_step")
            state.global_step += 1
            state.epoch = state.global_step / self.steps_per_epoch
            self._fire("on_step_end")
        self._do_what_is_due(run)
        control = self.trainer.control
        if state.global_step % self.steps_per_epoch == 0 or control.should_training_stop:
            self._in_epoch = False
            self._fire("on_epoch_end")
            self._do_what_is_due(run)

    def _do_what_is_due(self, run: Run) -> None:
        trainer, state = self.trainer, self.state
        if trainer.control.should_log and self._unlogged:
            now = {"learning_rate": self._lr, "num_tokens": state.num_input_tokens_seen}
            trainer.log(logs.averaged(self._unlogged) | now)
            self._unlogged = []
        if trainer.control.should_evaluate:
            is_best = self._note_best(run, trainer.evaluate(), state.global_step)
            if self.args.save_strategy == "best":
                trainer.control.should_save = is_best
            elif is_best and self.args.load_best_model_at_end:
                trainer.control.should_save = True
        if trainer.control.should_save:
            run.ranks.on_main(lambda: self._save(run))
            self._fire("on_save")

    def _note_best(self, run: Run, metrics: dict[str, Any], step: int) -> bool:
        state, name = self.state, self.args.metric_for_best_model or ""
        value = metrics.get(name if name.startswith("eval_") else f"eval_{name}")
        sign = 1 if self.args.greater_is_better else -1
        if (
            value is None
            or not step
            or sign * value <= (-math.inf if state.best_metric is None else sign * state.best_metric)
        ):
            return False
        state.best_metric, state.best_global_step = value, step
        state.best_model_checkpoint = str(run.folder.path / f"checkpoint-{step}")
        return True

    def _save(self, run: Run) -> None:
        """`checkpoint-N` holds the model. What a resume needs is in the run's own checkpoint of that step."""
        state, iterations = self.state, self.args.num_iterations
        best = (state.best_global_step or 0) // iterations
        run.save()
        folder = run.folder.path / f"checkpoint-{state.global_step}"
        self.trainer.save_model(folder)
        write_whole(folder / STATE_FILE, logs.state_as_json(state))
        if self.args.save_total_limit:
            run.checkpoints.prune(run.saved_step, self.args.save_total_limit, pinned=[0, best])
            kept = {f"checkpoint-{step * iterations}" for step in run.checkpoints.steps()}
            for old in run.folder.path.glob("checkpoint-*"):
                if old.name not in kept and (old / STATE_FILE).exists():
                    shutil.rmtree(old)
