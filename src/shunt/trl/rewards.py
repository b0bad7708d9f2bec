"""TRL's three kinds of reward (a function, a classifier, a classifier's name), each as a named function."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from shunt.trainer.policy.loading import fetching
from shunt.trl.arguments import ArgumentError

TEXTS_AT_ONCE = 16


class RewardModel:
    """The first logit of a sequence classifier, on the prompt and the completion together."""

    def __init__(self, model: Any, tokenizer: Any, template_arguments: Mapping[str, Any]) -> None:
        name = model.config.name_or_path
        self.__name__ = name.rstrip("/").rpartition("/")[2] or type(model).__name__
        if tokenizer is None:
            with fetching(name):
                tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # It finds a text's last token by this.
        self.model, self.tokenizer, self.template_arguments = model.eval(), tokenizer, template_arguments

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        texts = [self._text(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        scores = []
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            some = texts[start : start + TEXTS_AT_ONCE]
            inputs = self.tokenizer(
                text=some, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt"
            )
            scores += self.model(**inputs.to(self.model.device)).logits[:, 0].tolist()
        return scores

    def _text(self, whole: Any) -> str:
        if isinstance(whole, str):
            return whole
        return self.tokenizer.apply_chat_template(whole, tokenize=False, **self.template_arguments)


def reward_functions(
    rewards: Any, tokenizers: Any, template_arguments: Mapping[str, Any], device: torch.device
) -> list[Callable[..., Any]]:
    rewards = _listed(rewards)
    tokenizers = _listed(tokenizers) or [None] * len(rewards)
    if len(tokenizers) != len(rewards):
        raise ArgumentError("give reward_processing_classes one entry for each reward, with None for a function.")
    functions: list[Callable[..., Any]] = []
    for reward, tokenizer in zip(rewards, tokenizers, strict=True):
        if isinstance(reward, str):
            with fetching(reward):
                reward = transformers.AutoModelForSequenceClassification.from_pretrained(reward, num_labels=1)
        if isinstance(reward, nn.Module):
            reward = RewardModel(reward.to(device), tokenizer, template_arguments)
        elif isinstance(reward, partial) and not hasattr(reward, "__name__"):  # TRL logs it under its function's name
            reward = partial(reward)
            vars(reward)["__name__"] = getattr(reward.func, "__name__", type(reward.func).__name__)
        functions.append(reward)
    return functions


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
