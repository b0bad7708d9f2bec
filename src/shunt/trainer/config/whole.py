"""All sections as one flat `Config`, with the rules that span them. Only the code that wires a job imports it."""

import math
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Self

from pydantic import field_validator, model_validator

from shunt.core.settings import KEY_IN_ADDRESS, EpisodeSettings, without_secrets
from shunt.guard.gates.choice import gate_problems, with_gates
from shunt.guard.settings import GateSettings
from shunt.trainer.config import sections
from shunt.trainer.config.catalog import SUITES, VARIANTS, heeds_gate, kinds_of, own_sections, suite_defaults

if TYPE_CHECKING:
    from shunt.trainer.methods.base import Method

    class OwnSections: ...
else:
    OwnSections = type("OwnSections", tuple(reversed(own_sections())), {"__module__": __name__})

FROM_ENVIRONMENT = "<environment>"  # and for tasks where there are none, since the environment's `reset` makes them


def _is_coding(tasks: str, reward: object) -> bool:
    return not reward and (tasks not in SUITES or SUITES[tasks].is_coding)


class Config(  # Pydantic lists the last base's fields first.
    OwnSections,
    sections.EvalSettings,
    sections.CodingSettings,
    sections.ReplaySettings,
    sections.LossSettings,
    sections.OptimizerSettings,
    sections.VisualSettings,
    sections.ModelSettings,
    sections.SamplingSettings,
    GateSettings,
    sections.MethodSettings,
    sections.BatchSettings,
    EpisodeSettings,
    sections.TaskSettings,
    sections.RunSettings,
):
    @property
    def gate_name(self) -> str | None:
        return "+".join(self.gates) or None

    @property
    def stored(self) -> dict[str, Any]:
        """What a run's config.toml holds."""
        return self.model_dump(exclude_none=True, exclude={"out", "accept_changes"})

    @property
    def is_coding(self) -> bool:
        return _is_coding(self.tasks, self.reward or self.has_episodes)

    @property
    def has_pairs(self) -> bool:
        """The built-in ones serve coding tasks only."""
        return bool(self.pairs) or self.is_coding

    def new_method(self) -> "Method":
        kind, *variants = kinds_of(self.method)
        wanted = [resolve_name(code) for key, code in VARIANTS.items() if getattr(self, key)]
        return next((variant for variant in variants if variant in wanted), kind)(self)

    def for_task_count(self, training_tasks: int) -> Self:
        """With the steps that `epochs` comes to."""
        if not self.epochs:
            return self
        steps = round(self.epochs * training_tasks / self.prompts_per_step, 9)  # 1.1 × 100 is a hair above 110
        return self.model_copy(update={"steps": max(1, math.ceil(steps))})

    @model_validator(mode="before")
    @classmethod
    def _fill_dependent_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = {"tasks": FROM_ENVIRONMENT, **given} if given.get("environment") else given
        tasks = str(given.get("tasks", "lists"))
        is_coding = _is_coding(tasks, given.get("reward") or given.get("environment") or given.get("tools"))
        given = {**suite_defaults(tasks), **given}
        default = "decoy" if is_coding or given.get("reward") or given.get("environment") else None
        default = "probe" if is_coding and given.get("method") == "route" else default  # It is primed on the pairs.
        return with_gates(given, default if heeds_gate(given.get("method")) else None)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_boolean_for_number(cls, value: Any, info: Any) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name].annotation is not bool:
            raise ValueError("this setting is not a switch")
        return value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        coding = not (self.reward or self.has_episodes)
        pools = bool(self.hack_pool) + bool(self.solve_pool)
        problems = {
            **gate_problems(self, self.has_pairs),
            **self.new_method().problems(),
            KEY_IN_ADDRESS.format("vllm", "VLLM_API_KEY"): self.vllm_url
            != (self.vllm_url and without_secrets(self.vllm_url)),
            "--answer-key needs a --reward that reads that column": self.answer_key and self.is_coding,
            "--gate oracle needs --oracle FILE.py:FUNCTION": "oracle" in self.gates
            and not (coding or self.oracle or self.environment == "workspace"),
            "--scale-by-batch contradicts --scale-advantages; drop one": self.scale_by_batch and self.scale_advantages,
            "--min-new-tokens exceeds --max-new-tokens; lower it": self.min_new_tokens > self.max_new_tokens,
            "give one --reward-weights value for each --reward": (
                self.reward_weights and len(self.reward_weights) != len(self.reward)
            ),
            "--warm-start-steps needs a built-in suite; start from your own adapter with --adapter": (
                self.warm_start_steps and self.tasks not in SUITES
            ),
            "--oracle goes with --reward; coding tasks have their own": self.oracle and coding,
            "episodes with tools take no visual steps; drop --visual": self.has_episodes and self.visual != "none",
            "a pool holds single completions, not episodes; drop --hack-pool and --solve-pool": self.has_episodes
            and pools,
            "--visual look needs --image-size, such as 256": self.visual == "look" and not self.image_size,
            "--sampler vllm needs --vllm-url http://HOST:PORT": self.sampler == "vllm"
            and not str(self.vllm_url).startswith(("http://", "https://")),
            "--vllm-url has no effect without --sampler vllm": self.vllm_url and self.sampler != "vllm",
            "vLLM cannot take visual steps; use --sampler local": self.sampler == "vllm" and self.visual != "none",
            "a vLLM server would not sample from these 4-bit weights; use --sampler local, or drop --quantize": (
                self.sampler == "vllm" and self.quantize != "none"
            ),
            "vLLM takes adapters up to rank 512, and both blocks go to it as one; lower --rank to 256": (
                self.sampler == "vllm" and self.rank > 256
            ),
            "--look-zooms needs values of 1 or more": min(self.look_zooms, default=0) < 1,
            "--eval-tasks contradicts --no-eval; drop one": self.eval_tasks and not self.eval,
            "demonstrations would fill whole groups; raise --group-size": (
                pools * self.demonstrations_per_group >= self.group_size
            ),
        }
        for message, found in problems.items():
            if found:
                raise ValueError(message)
        return self
