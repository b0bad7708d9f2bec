"""Names the settings that were given and have no effect."""

import logging

from shunt.config import SUITES, Config
from shunt.jobs.settings import flag

log = logging.getLogger("shunt")


def idle_settings(config: Config) -> dict[str, str]:
    """Each setting that this run will not heed, with what it needs."""
    gate = config.gate if config.has_gate else None
    reads_features = gate in ("contrast", "otsu", "random")
    wants_priming = config.shields or config.sampling_view == "full"
    pools = config.hack_pool or config.solve_pool
    needs = [
        ("gate monitor unjudged", gate, "--method route, screen or penalty"),
        ("penalty", config.method == "penalty", "--method penalty"),
        ("inoculation", config.method == "inoculate", "--method inoculate"),
        ("shield baseline", config.method == "route", "--method route"),
        ("sample_view quarantine_lr_scale", config.has_quarantine, "--method route or absorb"),
        ("clip_blocks_together old_view", config.has_quarantine, "--method route or absorb"),
        ("prime_steps", wants_priming, "--shield or --sample-view full"),
        ("shield prime_steps", config.has_pairs, "--pairs; the built-in pairs serve coding tasks only"),
        ("shield", config.prime_steps, "--prime-steps above 0"),
        ("pairs", reads_features or config.primes, "a gate that reads pairs, or --shield"),
        ("gate_depth gate_standardize", reads_features, "--gate contrast or otsu"),
        ("gate_threshold", gate in ("contrast", "random"), "--gate contrast"),
        ("otsu_window otsu_refresh", gate == "otsu", "--gate otsu"),
        ("vllm_adapter_dir vllm_timeout", config.sampler == "vllm", "--sampler vllm"),
        ("cuda_graphs", config.sampler == "local" and config.device != "cpu", "the local sampler on a GPU"),
        ("max_visual_steps visual_gain visual_weight visual_ratio", config.visual != "none", "--visual"),
        ("guard_signed_mean", config.visual != "none", "--visual"),
        ("look_grid look_zooms", config.visual == "look", "--visual look"),
        ("latent_factors", config.visual == "latent", "--visual latent"),
        ("warm_start_lr", config.warm_start_steps or config.primes, "--warm-start-steps or --shield"),
        ("divergence", config.beta, "--beta"),
        ("clip_low clip_high", config.updates_per_batch > 1 or config.old_view == "sampled", "--updates-per-batch"),
        ("loophole partition hint_free_share unseen_markers", config.is_coding, "coding tasks and no --reward"),
        ("cpu_seconds unsafe_sandbox", config.is_coding, "coding tasks and no --reward"),
        ("demonstration_steps demonstrations_per_group", pools, "--hack-pool or --solve-pool"),
        ("hack_pool solve_pool", config.demonstration_steps, "--demonstration-steps above 0"),
        ("pool_loopholes", config.hack_pool, "--hack-pool"),
        ("eval_share eval_samples eval_every eval_start unseen_markers", config.eval, "evaluation; drop --no-eval"),
        ("eval_share", config.tasks not in SUITES, "a task file"),
    ]
    return {key: need for keys, is_met, need in reversed(needs) if not is_met for key in keys.split()}


def notice_idle_settings(config: Config) -> None:
    defaults = Config(tasks=config.tasks)
    # A run's own config.toml names every setting. There, only a changed value shows what the user asked for.
    named = config.model_fields_set - SUITES.get(config.tasks, {}).keys()
    named = named if len(named) < len(Config.model_fields) / 2 else set()
    idle = idle_settings(config)
    for key in Config.model_fields:
        asked = (key in named and getattr(config, key)) or getattr(config, key) != getattr(defaults, key)
        if key in idle and asked and (key, config.gate) != ("gate", "monitor"):  # The monitor has its own notice.
            log.warning("%s has no effect here: it needs %s.", flag(key), idle[key])
    if config.sampling_view == "full" and config.prime_steps and not config.has_pairs:
        log.warning("The quarantine is not primed: that needs --pairs; the built-in pairs serve coding tasks only.")
