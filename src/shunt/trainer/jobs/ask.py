"""`shunt.load`: an export, ready to be asked. Visual steps need this; stock PEFT has only the text."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shunt.core.data.images import Box, with_images
from shunt.core.errors import InputError
from shunt.core.records import Prompt, Task
from shunt.core.seeds import derive_seed
from shunt.trainer.config.reading import make_config
from shunt.trainer.config.sections import SamplingSettings
from shunt.trainer.jobs.assembly import build_policy, build_tokens, start_from_export
from shunt.trainer.jobs.run import our_torch_settings
from shunt.trainer.jobs.saved import settings_of_model
from shunt.trainer.policy.loading import choose_device, read_config, takes_images, with_dtype
from shunt.trainer.sampling.local import LocalSampler
from shunt.trainer.sampling.rollouts import roll_out


@dataclass(frozen=True)
class Answer:
    text: str
    looks: list[Box]  # (left, top, right, bottom), as shares of the first image


class Model:
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        config = make_config(settings_of_model(folder) | {"tasks": folder} | settings)
        device = choose_device(config.device)
        self._config = config = with_dtype(config, device)
        images = takes_images(read_config(config.model, config.revision))
        tokens = build_tokens(config)
        if images and config.visual != "look":
            try:
                _ = tokens.processor
            except InputError:  # It may lack torchvision. Text works without; a question with images will raise.
                images = False
        with our_torch_settings(device):
            self._policy = build_policy(config, tokens, device, images)
            start_from_export(self._policy, config)
            self._sampler = LocalSampler(self._policy, SamplingSettings.of(config))

    def ask(self, prompt: Prompt, images: Sequence[Any] = (), seed: int = 0) -> Answer:
        """Sample one completion. A string is a user's message; images are paths or PIL images."""
        config, policy = self._config, self._policy
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        task = with_images(Task("question", messages, {"images": images}), Path())
        policy.tokens.check_prompts([task], config.max_prompt_tokens, policy.room_for(config.max_new_tokens))
        [[rollout]] = roll_out(policy, self._sampler, [task], [[derive_seed(seed, "ask")]], "deployed")
        return Answer(rollout.text, policy.looks(rollout))


def load(export: str | os.PathLike[str], **settings: Any) -> Model:
    """Load what `shunt export` wrote. `settings`, such as `device` or `temperature`, override the run's."""
    return Model(os.fspath(export), settings)
