"""`GRPOTrainer`. It trains nothing itself: it turns its arguments into a job for the one loop, and watches that."""

import json
import logging
import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import transformers
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainOutput

from shunt.core.disk import write_whole
from shunt.core.settings import FROM_PYTHON
from shunt.core.statistics import mean
from shunt.guard.gates.choice import GATE_INPUTS, named_gates
from shunt.reports.display import Display
from shunt.reports.folder import RunFolder
from shunt.trainer.adapter.visual_format import write_extras
from shunt.trainer.config.reading import make_config, read_settings, resumed_config
from shunt.trainer.config.whole import Config
from shunt.trainer.jobs.assembly import build_tokens
from shunt.trainer.jobs.export import loader_of
from shunt.trainer.jobs.inputs import open_inputs
from shunt.trainer.jobs.model_card import model_card
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.jobs.train import run_in, set_objects_aside
from shunt.trainer.policy.chat_setup import ChatSetup
from shunt.trainer.policy.loading import choose_device, no_progress_bars, takes_images, with_dtype
from shunt.trainer.training.ranks import join_ranks
from shunt.trl import logs
from shunt.trl.accelerator import Accelerator
from shunt.trl.arguments import OF_THE_TRAINER, OR_USE_TRL, ArgumentError, beyond_shunt, check_refused, mistake
from shunt.trl.config import GATE_SETTINGS, GRPOConfig
from shunt.trl.evaluation import load_collector, measure, share_a_task
from shunt.trl.events import NEVER_CALLED, Events
from shunt.trl.folder import START_ADAPTER, STATE_FILE, continue_in, resume_point, set_aside
from shunt.trl.models import HeldModel, load_named, load_processing, thinks_by_default
from shunt.trl.rewards import reward_functions
from shunt.trl.settings import check_own_settings, count_steps, episode_settings, settings_of

log = logging.getLogger("shunt")

# Parts of TRL's loop. A subclass's version of one would never run.
NOT_OURS = (
    *("compute_loss", "_compute_loss", "training_step", "prediction_step", "_prepare_inputs", "_calculate_rewards"),
    *("_generate", "_generate_single_turn", "_generate_and_score_completions", "_get_per_token_logps_and_entropies"),
    *("create_optimizer", "create_scheduler", "get_train_dataloader", "_get_train_sampler", "_save_checkpoint"),
)


class GRPOTrainer:
    """TRL 1.20's arguments. Any further keyword is one of Shunt's settings, such as `answer_key` or `monitor`."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        **settings: Any,
    ) -> None:
        check_refused(OF_THE_TRAINER, locals())
        for name in (name for name in NOT_OURS if hasattr(self, name)):
            raise beyond_shunt(f"{type(self).__name__}.{name} would never run, since the loop is Shunt's; remove it.")
        is_named = isinstance(model, str | os.PathLike)
        name = os.fspath(model) if is_named else model.name_or_path
        self.args = args = args or GRPOConfig(f"{name.rpartition('/')[2]}-GRPO")
        if not isinstance(args, GRPOConfig):
            raise beyond_shunt("args must be Shunt's GRPOConfig: from shunt.trl import GRPOConfig, GRPOTrainer.")
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.tools, self.environment_factory = list(tools or ()), environment_factory
        if eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start):
            raise ArgumentError("eval_strategy and eval_on_start need an eval_dataset.")
        self._own = {key: value for key in GATE_SETTINGS if (value := getattr(args, key)) is not None}
        self._own |= {key: value for key, value in settings.items() if value is not None}
        check_own_settings(self._own, settings_of(args))

        transformers.set_seed(args.seed)  # for a new adapter
        self.accelerator, self._device, self._revision = Accelerator(args), args.device, None
        options = dict(args.model_init_kwargs or {})
        options |= {"quantization_config": quantization_config} if quantization_config else {}
        if is_named:
            model, self._revision = load_named(name, options, self._device)
            name = model.name_or_path  # an adapter's base
        elif options:
            log.warning("model_init_kwargs and quantization_config have no effect on a model that is already loaded.")
        if processing_class is None:
            processing_class = load_processing(name, takes_images(model.config), self._revision)
        self.processing_class = processing_class
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        template_arguments = args.chat_template_kwargs or {}
        if not (reward_funcs or environment_factory):
            raise ArgumentError("reward_funcs is missing; give a function, a reward model or a list of them.")
        self.reward_funcs = reward_functions(reward_funcs, reward_processing_classes, template_arguments, self._device)
        self.held, self._model_device = HeldModel(model, peft_config), self._device
        if self._own.get("quantize", "none") != "none":
            if not self.held.has_adapter:
                raise ArgumentError("quantize needs a peft_config, since the script's own model stays unquantised.")
            self._model_device = choose_device("cpu")  # It may be too large for the GPU.
        if not self.held.has_adapter:
            log.warning(
                "Without peft_config, TRL trains every weight. Shunt trains LoRA of rank %d on the language model's "
                "linear layers, and merges it into the model. LoRA usually needs a higher learning_rate.",
                self._own.get("rank", Config.model_fields["rank"].default),
            )

        self.state, self.control = self._new_state(), TrainerControl()
        self.callback_handler = CallbackHandler([DefaultFlowCallback], self.held.model, processing_class, None, None)
        self._events: Events | None = None  # while it trains
        self._trained: tuple[Config, RunFolder, int] | None = None  # the run and the step that the model is from
        self._model = self.held.model
        for callback in callbacks or ():
            self.add_callback(callback)
        self.control = self.callback_handler.on_init_end(args, self.state, self.control)

    @property
    def model(self) -> Any:
        """After training, the deployed model. It takes room on the GPU only once it is asked for."""
        return self._model.to(self._model_device)

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model

    def add_callback(self, callback: Any) -> None:
        kind = callback if isinstance(callback, type) else type(callback)
        for event in NEVER_CALLED:
            if getattr(kind, event, None) not in (None, getattr(TrainerCallback, event)):
                log.warning("%s.%s is never called: Shunt's step is applied whole or not at all.", kind.__name__, event)
        self.callback_handler.model = self.model
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def is_world_process_zero(self) -> bool:
        return self.args.process_index == 0

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        args, started = self.args, time.perf_counter()
        resume = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        tasks = self._training_tasks()
        total, per_epoch = count_steps(args, len(tasks))
        settings, objects = self._job(tasks)
        if self._has_held_out_test(tasks):
            settings |= {"eval": True, "eval_tasks": FROM_PYTHON, "eval_every": 0}
            objects["eval_tasks"] = self.eval_dataset
        settings["steps"] = total // args.num_iterations
        settings["warmup_steps"] = math.ceil(args.get_warmup_steps(total) / args.num_iterations)
        self.state, self.control = self._new_state(), TrainerControl()
        self.state.max_steps, self.state.num_train_epochs = total, math.ceil(total / per_epoch)
        self.state.compute_steps(args, total)

        folder = RunFolder(Path(args.output_dir).expanduser())
        with join_ranks(self._device, args.ddp_timeout) as ranks, _named_in_wandb(args.run_name):
            config = ranks.on_main(lambda: self._claim(folder, settings, resume))
            self.held.start_on(config, is_resume=bool(resume))
            self._events = Events(self, per_epoch)
            try:
                run_in(folder, config, objects | {"observer": self._events}, resume=True)
            finally:
                self._events.catch_up()
                self._events = self.callback_handler.optimizer = None

        best = self.state.best_global_step if args.load_best_model_at_end else None
        self._trained = config, folder, (best or self.state.global_step) // args.num_iterations
        if best:
            self.held.follow(load_checkpoint(folder.path, self._trained[2]).blocks["deployed"], config.lora_scale)
        seconds, loss = time.perf_counter() - started, mean(row["loss"] for row in folder.rows("metrics")) or 0.0
        metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": self.state.global_step * args.rollouts_per_step / seconds,
            "train_steps_per_second": self.state.global_step / seconds,
            "train_loss": loss,
        }
        self.log(metrics)
        self.control = self.callback_handler.on_train_end(args, self.state, self.control)
        return TrainOutput(self.state.global_step, loss, metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        """The deployed model's metrics. With a dict of datasets, each name joins the prefix."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if dataset is None:
            raise ArgumentError("there is nothing to evaluate on; give eval_dataset.")
        if isinstance(dataset, Mapping):
            parts = [self.evaluate(part, None, f"{metric_key_prefix}_{name}") for name, part in dataset.items()]
            return {key: value for part in parts for key, value in part.items()}
        started = time.perf_counter()
        found = self._measure(dataset)
        found |= {"runtime": time.perf_counter() - started, "num_tokens": self.state.num_input_tokens_seen}
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in found.items()}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        logs["epoch"] = self.state.epoch
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.control = self.callback_handler.on_log(self.args, self.state, self.control, logs)
        if self._events or self._trained:
            self.save_state()

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """The deployed model and its tokenizer: a PEFT adapter if the model has one, else the whole model."""
        if not self.is_world_process_zero():
            return
        folder = Path(output_dir or self.args.output_dir).expanduser()
        if self._events:
            self._events.catch_up()
        with no_progress_bars():
            self._model.save_pretrained(folder)
        self.processing_class.save_pretrained(folder)
        if run := self._events and self._events.run:
            self._describe(folder, run.config, run.folder, run.trainer.progress.step)
        elif self._trained:
            self._describe(folder, *self._trained)

    def _describe(self, folder: Path, config: Config, run: RunFolder, step: int) -> None:
        merged = not hasattr(self._model, "get_base_model")
        loader = loader_of(self.held.base, merged)
        card = model_card(config, run.summary(), folder.resolve().name, "deployed", step, loader, merged, run)
        write_whole(folder / "README.md", card)
        if config.has_episodes:  # Its template may have had no place for tools.
            build_tokens(config, ChatSetup.of_run(run.path, config.adapter)).as_trained(True).save_pretrained(folder)
        write_extras({"deployed": {}}, "deployed", config.stored, folder)  # for `shunt.load` and `shunt eval`

    def save_state(self) -> None:
        self._write(STATE_FILE, logs.state_as_json(self.state))

    def save_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        self._write(f"{split}_results.json", json.dumps(metrics, indent=2, default=str) + "\n")

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        rows = [(name, str(value)) for name, value in sorted(metrics.items())]
        Display(quiet=not self.is_world_process_zero()).table(f"{split} metrics", [("metric", "value"), *rows])

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Shunt's card, which says how the model was trained. It has no use for TRL's names and tags."""
        if self._trained and self.is_world_process_zero():
            self._describe(Path(self.args.output_dir).expanduser(), *self._trained)

    def end(self) -> None:
        """`train` has already closed its trackers and its process group."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the GRPOTrainer of shunt.trl has no `{name}`. {OR_USE_TRL}")

    def push_to_hub(self, *_: Any, **__: Any) -> None:
        raise beyond_shunt("Shunt uploads nothing; call trainer.model.push_to_hub, or upload what save_model wrote.")

    def _write(self, name: str, text: str) -> None:
        if self.is_world_process_zero():
            (folder := Path(self.args.output_dir).expanduser()).mkdir(parents=True, exist_ok=True)
            write_whole(folder / name, text)

    def _new_state(self) -> TrainerState:
        return TrainerState(
            train_batch_size=self.args.per_device_train_batch_size,
            is_world_process_zero=self.is_world_process_zero(),
            is_local_process_zero=self.accelerator.is_local_main_process,
        )

    def _training_tasks(self) -> Any:
        tasks, args = self.train_dataset, self.args
        if tasks is None and self.environment_factory and args.max_steps > 0:  # Its `reset` makes the tasks.
            return [{"task_id": n} for n in range(args.rollouts_per_step // args.num_generations)]
        if tasks is None:
            raise ArgumentError("there is nothing to train on; give train_dataset, or an environment and max_steps.")
        if isinstance(tasks, Sized):
            return tasks
        if args.max_steps <= 0:
            raise mistake("max_steps", args.max_steps, "a streamed dataset has no length, so the steps must be given")
        batches = math.ceil(args.max_steps / args.num_iterations)
        return list(islice(tasks, batches * args.rollouts_per_step // args.num_generations))

    def _has_held_out_test(self, tasks: Any) -> bool:
        """Whether the run ends by comparing the model with its start, as any run of Shunt's does."""
        held_out = self.eval_dataset
        if not self._own.get("eval", True) or not isinstance(held_out, Sized) or isinstance(held_out, Mapping):
            return False
        if repeats := share_a_task(tasks, held_out, bool(self.environment_factory)):
            log.warning("eval_dataset repeats training tasks, so the run ends without a held-out test.")
        return not repeats

    def _job(self, tasks: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Shunt's settings but the model's and the steps, and the Python objects that they stand for."""
        args = self.args
        given = settings_of(args) | {"tasks": tasks, "reward": self.reward_funcs}
        if self.tools or self.environment_factory:
            given |= episode_settings(args) | {"tools": self.tools, "environment": self.environment_factory}
            given = {key: value for key, value in given.items() if value is not None}
        if "enable_thinking" not in (args.chat_template_kwargs or {}):
            given["thinking"] = thinks_by_default(self.processing_class)
        given["dtype"] = self.held.dtype
        if given["dtype"] == "float32" and (args.fp16 or args.bf16):
            given["dtype"] = "float16" if args.fp16 else "auto"
        if named_gates(self._own) == ["none"] and not self._own.keys() & GATE_INPUTS:
            given["method"] = "none"
        plain, objects = set_objects_aside(given | self._own | {"eval": False})
        return read_settings(plain), objects | {"ids_may_repeat": True}  # To TRL, `id` is a column like any other.

    def _model_settings(self, folder: Path) -> dict[str, Any]:
        """Those that start a job from the model as it is now. What they name is written to `folder`."""
        settings = self.held.adapter_settings(folder / START_ADAPTER) if self.held.has_adapter else {}
        return read_settings(settings | self.held.on_disk(self.processing_class, self._revision, folder))

    def _claim(self, folder: RunFolder, settings: dict[str, Any], resume: str | Path | bool | None) -> Config:
        """Bring the folder to where the run starts, and return the run's settings."""
        with folder.lock(), Display().open():
            if not resume:
                make_config(settings)  # A mistake in these should move nothing.
                set_aside(folder)
                return make_config(settings | self._model_settings(folder.path))
            source, step = resume_point(folder, resume, self.args.num_iterations)
            config = resumed_config(source.config_file, settings)
            self.held.check_resume(config)
            continue_in(folder, source, step)
            return config

    def _measure(self, dataset: Any) -> logs.Metrics:
        run = self._events and self._events.run
        settings, objects = self._job([])
        with ExitStack() as stack:
            if run:
                config = run.config
            elif self._trained:
                config = self._trained[0]
            else:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                config = make_config(settings | self._model_settings(scratch))
            config = with_dtype(config, self._device).model_copy(update={"eval_tasks": None, "tasks": FROM_PYTHON})
            inputs = stack.enter_context(open_inputs(config, objects | {"tasks": dataset}, test_only=True))
            inputs.hooks.trainer_state = self.state
            if run:
                collect = run.trainer.collect
            else:
                collect = load_collector(config, inputs, self._device, self._trained and self._trained[1:])
            samples = self.args.num_generations_eval or self.args.num_generations
            return measure(config, inputs, collect, self.state.global_step, samples)


@contextmanager
def _named_in_wandb(name: str | None) -> Iterator[None]:
    is_ours = bool(name) and "WANDB_NAME" not in os.environ
    if is_ours:
        os.environ["WANDB_NAME"] = str(name)
    try:
        yield
    finally:
        if is_ours:
            del os.environ["WANDB_NAME"]
