"""What the settings of all parts share. A field of a `Section` is a key of a config file and, with dashes, a flag."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
one_or_many = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Names = Annotated[tuple[str, ...], one_or_many]
Numbers = Annotated[tuple[float, ...], one_or_many]
# These settings say how to do the work and what to keep of it, not what to learn.
OF_THE_MACHINE = frozenset(
    {"device", "micro_batch_tokens", "decode_rows", "activation_checkpointing", "rank_timeout", "cuda_graphs"}
    | {"sampler", "vllm_url", "vllm_timeout", "vllm_adapter_dir", "unsafe_sandbox"}
    | {"checkpoint_every", "keep_checkpoints", "save_records", "tracker", "judge_concurrency", "judge_timeout"}
    | {"tool_timeout", "memory_gib"}
)


class Section(BaseModel):
    """A subclass's docstring is its title in `--help`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )

    @classmethod
    def of(cls, settings: BaseModel | Mapping[str, Any]) -> Self:
        """This section of settings that are complete and checked."""
        return cls.model_construct(**{key: value for key, value in dict(settings).items() if key in cls.model_fields})


class EpisodeSettings(Section):
    """Episodes: rollouts of several turns, with tools"""

    environment: str | None = None
    """FILE.py:CLASS, as for TRL's `environment_factory`, or `workspace`. Its public methods are the tools."""
    tools: Names = ()
    """FILE.py:FUNCTION, a tool that needs no environment; may be repeated."""
    max_turns: Count = 8
    """The model's turns in an episode. Calls in the last one are not run."""
    tool_timeout: Positive = 120.0
    """Seconds for one call of a tool, or of the environment's other methods."""
    max_observation_characters: Count = 4000
    """A longer result of a tool loses its middle."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.environment or self.tools)


# These may name a file or a folder, some with ":NAME" after it.
PATHS = frozenset(
    {"model", "adapter", "tasks", "eval_tasks", "pairs", "partition", "hack_pool", "solve_pool"}
    | {"reward", "monitor", "oracle", "loophole", "vllm_adapter_dir", "judge_rubric", "environment", "tools"}
)

FROM_PYTHON = "<python>"  # stands in config.toml for tasks and functions that were passed as objects

KEY_IN_ADDRESS = "--{}-url is stored with the run, so it takes no password and nothing after a ?; put the key in {}"


def without_secrets(url: str) -> str:
    """An address without the parts that a key can travel in."""
    return re.split("[?#]", re.sub("^(.*?//)?.*@", r"\1", url, flags=re.DOTALL))[0]
