"""Names the settings that were given and have no effect."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from shunt.core.data.hub import is_dataset
from shunt.guard.catalog import GATES
from shunt.trainer.config.catalog import METHODS, SUITES, heeds_gate, settings_read_by, suite_defaults
from shunt.trainer.config.reading import flag
from shunt.trainer.config.whole import Config

log = logging.getLogger("shunt")


def idle_settings(config: Config) -> dict[str, str]:
    """Each setting that this run will not heed, with what it needs."""
    method = config.new_method()
    read_by_gates = [key for gate in config.gates for key in GATES[gate].settings]
    read_by_gates += ["pairs"] * bool(method.steps_before or (method.holds_lookalikes and config.gates))
    pools = config.hack_pool or config.solve_pool
    template_arguments = config.chat_template_kwargs or {}
    uses_sandbox = config.is_coding or config.environment == "workspace"
    needs = [
        ("unjudged", config.gates and method.heeds_gate, "a gate, and a method that heeds it"),
        *_needs_of("--method", {name: settings_read_by(name) for name in METHODS}, settings_read_by(config.method)),
        *_needs_of("--gate", {name: row.settings for name, row in GATES.items()}, read_by_gates),
        *method.needs(),
        ("vllm_adapter_dir vllm_timeout", config.sampler == "vllm", "--sampler vllm"),
        ("cuda_graphs", config.sampler == "local" and config.device != "cpu", "the local sampler on a GPU"),
        ("max_visual_steps visual_gain visual_weight visual_ratio", config.visual != "none", "--visual"),
        ("guard_signed_mean", config.visual != "none", "--visual"),
        ("look_grid look_zooms", config.visual == "look", "--visual look"),
        ("latent_factors", config.visual == "latent", "--visual latent"),
        ("warm_start_lr", config.warm_start_steps or method.steps_before, "--warm-start-steps"),
        ("steps", not config.epochs or _is_stored(config), "a run without --epochs"),
        ("warmup_share warmup_steps", config.schedule != "constant", "a --schedule other than constant"),
        ("warmup_share", config.warmup_steps is None, "a run without --warmup-steps"),
        ("revision", not Path(config.model).is_dir(), "a --model on the hub, not a folder"),
        ("tasks_split tasks_config", config.tasks not in SUITES and is_dataset(config.tasks), "a data set as --tasks"),
        ("eval_tasks_split eval_tasks_config", is_dataset(config.eval_tasks or ""), "a data set as --eval-tasks"),
        ("prompt_column", config.tasks not in SUITES or config.eval_tasks, "tasks of your own"),
        ("thinking", "enable_thinking" not in template_arguments, "--chat-template-kwargs without enable_thinking"),
        ("divergence", config.beta, "--beta"),
        ("clip_low clip_high", config.updates_per_batch > 1 or method.old_view == "sampled", "--updates-per-batch"),
        ("loophole partition hint_free_share unseen_markers", config.is_coding, "coding tasks and no --reward"),
        ("cpu_seconds unsafe_sandbox", uses_sandbox, "coding tasks and no --reward"),
        ("max_turns tool_timeout max_observation_characters", config.has_episodes, "--environment or --tools"),
        ("demonstration_steps demonstrations_per_group", pools, "--hack-pool or --solve-pool"),
        ("hack_pool solve_pool", config.demonstration_steps, "--demonstration-steps above 0"),
        ("pool_loopholes", config.hack_pool, "--hack-pool"),
        ("eval_start", config.eval or not config.eval_start, "evaluation; drop --no-eval"),
        ("eval_share eval_samples eval_every unseen_markers", config.eval, "evaluation; drop --no-eval"),
        ("eval_share", config.tasks not in SUITES, "a task file"),
    ]
    return {key: need for keys, is_met, need in reversed(needs) if not is_met for key in keys.split()}


def _needs_of(option: str, table: Mapping[str, Sequence[str]], read: Sequence[str]) -> list[tuple[str, bool, str]]:
    readers = {key: [name for name in table if key in table[name]] for keys in table.values() for key in keys}
    return [(key, key in read, f"{option} {' or '.join(names)}") for key, names in readers.items()]


def _is_stored(config: Config) -> bool:
    """A run's own config.toml names every setting. There, only a changed value shows what the user asked for."""
    return len(config.model_fields_set) > len(Config.model_fields) / 2


def notice_idle_flags(config: Config, keys: Collection[str]) -> None:
    idle = idle_settings(config)
    for key in Config.model_fields:
        if key in keys and key in idle:
            log.warning("%s has no effect here: it needs %s.", flag(key), idle[key])


def notice_idle_settings(config: Config) -> None:
    defaults = Config(tasks=config.tasks)
    named = set() if _is_stored(config) else config.model_fields_set - suite_defaults(config.tasks).keys()
    asked = [key for key, value in config if (key in named and value) or value != getattr(defaults, key)]
    notice_idle_flags(config, asked)
    for text in config.stop:
        if re.search(r"\\n(?![a-z])", text):
            log.warning(
                "--stop %s has a backslash and an n. For a line break, write $'\\n', or \"\\n\" in a file.", text
            )
    if config.top_k or config.top_p < 1 or config.min_p:
        log.info("--top-k, --top-p and --min-p bias the gradient. It is unbiased at 0, 1 and 0, their defaults.")
    if config.gates and not heeds_gate(config.method):
        log.info("Under --method %s, the gate only watches: its flags are logged, and change nothing.", config.method)
    if heeds_gate(config.method) and not config.gates:
        log.warning("This run has no gate, so it is plain GRPO. --monitor, --judge-url and --pairs each give it one.")
    for warning in config.new_method().warnings():
        log.warning("%s", warning)


def notice_changed_method(config: Config, format: int) -> None:
    """For a run that an earlier version began. Its config.toml has format 1 from version 0.1, and 2 from 0.2."""
    since_0_1 = {
        "unjudged rollouts never gain": config.unjudged == "hold" and heeds_gate(config.method),
        "the hold learns from the flags in new ways": config.new_method().holds_lookalikes,
        "the gate `probe` also reads wording, and learns from a monitor as the hold does": "probe" in config.gates,
        "flagged rollouts are pushed down whatever their reward, also where all are flagged": config.method == "shunt",
    }
    changes = (since_0_1 if format < 2 else {}) | {
        "the gate `decoy` has other tests": format < 3 and "decoy" in config.gates
    }
    if config.gates and (found := [change for change, applies in changes.items() if applies]):
        log.warning("This run goes on under today's method, which differs from its own: %s.", "; ".join(found))
