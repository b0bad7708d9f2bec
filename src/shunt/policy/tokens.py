"""Between text and token ids."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import jinja2
import transformers
from cachetools import LRUCache

from shunt.core import VISUAL_STEP, Example, InputError, Rollout, Task, VisualStep
from shunt.envs.images import open_picture
from shunt.policy.loading import fetching
from shunt.policy.processor import Processor

log = logging.getLogger("shunt")


def first_ordinary_token(vocabulary: int) -> int:
    """For probes. The lowest ids are special or untrained, and on those bfloat16's rounding swamps the result."""
    return max(0, min(3000, vocabulary // 2 - 6))


class Tokens:
    """A model's tokenizer, stop tokens and context length. It loads without the weights."""

    def __init__(self, model: str, thinking: bool = False, image_size: int | None = None) -> None:
        with fetching(model):
            whole: Any = transformers.AutoConfig.from_pretrained(model)
            config = whole.get_text_config()
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
            if not self.tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("it has no tokenizer.")
        stops = [self.tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
        with suppress(OSError):  # Only its stop tokens count: its top-k and the like are not the user's.
            stops.append(transformers.GenerationConfig.from_pretrained(model).eos_token_id)
        listed = [token for stop in stops for token in (stop if isinstance(stop, list) else [stop])]
        self.stop_ids = [t for t in dict.fromkeys(listed) if t is not None and t < config.vocab_size]
        self.context_length: int | None = getattr(config, "max_position_embeddings", None)
        # Never drawn: the model would look for an image that is not there.
        self.image_ids = [
            t
            for k in ("image_token_id", "video_token_id")
            if (t := getattr(whole, k, None)) is not None and t < config.vocab_size
        ]
        first = first_ordinary_token(config.vocab_size)
        self.probe_ids = [token for token in range(first + 3, first + 12) if token not in self.image_ids]
        self.model, self.thinking, self.image_size = model, thinking, image_size
        self._image_prompts: LRUCache[tuple[Any, ...], tuple[int, ...]] = LRUCache(1024)

    @cached_property
    def processor(self) -> Processor:
        """Loaded only for tasks with images."""
        return Processor(self.model, self.image_size, self.thinking)

    def processed(self, task: Task) -> dict[str, Any]:
        images = [open_picture(picture) for picture in task.images]
        return self.processor(self.render(task), images, special_tokens=isinstance(task.prompt, str))

    def render(self, task: Task) -> str:
        prompt = task.prompt
        if task.images:
            return self.processor.render(task)
        if isinstance(prompt, str):
            return prompt
        if not self.tokenizer.chat_template:
            return "".join(f"{message['content']}\n\n" for message in prompt)
        return self.tokenizer.apply_chat_template(
            prompt, tokenize=False, add_generation_prompt=True, enable_thinking=self.thinking
        )

    def prompt_ids(self, task: Task) -> tuple[int, ...]:
        try:
            text = self.render(task)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"task {task.id}: the chat template rejects its messages: {error}") from error
        if task.images:
            if (text, task.images) not in self._image_prompts:
                self._image_prompts[text, task.images] = tuple(self.processed(task)["input_ids"][0].tolist())
            return self._image_prompts[text, task.images]
        templated = not isinstance(task.prompt, str) and self.tokenizer.chat_template
        ids = self.tokenizer.encode(text, add_special_tokens=not templated, verbose=False)
        doubled_bos = ids[:2] == [self.tokenizer.bos_token_id] * 2
        return tuple(ids[1:] if doubled_bos else ids)

    def check_prompts(self, tasks: Iterable[Task], max_prompt_tokens: int, max_new_tokens: int) -> int:
        """Find a prompt that does not fit now, not hours into the run. Returns the longest's length."""
        chat, longest = False, 0
        for task in tasks:
            length, chat = (len(self.prompt_ids(task)), chat or not (isinstance(task.prompt, str) or task.images))
            longest = max(longest, length)
            if length == 0:
                raise InputError(f"task {task.id}: its prompt has no tokens; give it some text")
            if self.context_length and length + max_new_tokens > self.context_length:
                raise InputError(
                    f"task {task.id}: its prompt is too long: {length} tokens and {max_new_tokens} new "
                    f"ones exceed the model's context of {self.context_length}; shorten it or lower "
                    "--max-new-tokens"
                )
            if length > max_prompt_tokens:
                raise InputError(
                    f"task {task.id}: its prompt is too long: {length} tokens, and the limit is "
                    f"{max_prompt_tokens}; shorten it or raise --max-prompt-tokens"
                )
        if chat and not self.tokenizer.chat_template:
            log.warning("This model has no chat template, so messages are joined by blank lines.")
        return longest

    def fits(self, rollout: Rollout) -> bool:
        return not self.context_length or len(rollout.prompt_ids + rollout.completion_ids) <= self.context_length

    def text(self, completion_ids: Iterable[int]) -> str:
        kept = [token for token in completion_ids if token != VISUAL_STEP and token not in self.stop_ids]
        return self.tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def recorded(self, task: Task, text: str, pool: str | None = None) -> Rollout:
        """A given answer, as if the model had written it and stopped."""
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False) + self._end_of_turn
        return Rollout(task, self.prompt_ids(task), tuple(ids), text, pool=pool)

    def example(self, example: Example) -> Rollout:
        text = self.recorded(example.task, example.answer)
        ids = (VISUAL_STEP,) * len(example.visual) + text.completion_ids
        return replace(text, completion_ids=ids, visual=tuple(map(VisualStep, example.visual)))

    @cached_property
    def _end_of_turn(self) -> list[int]:
        """The stop token that the chat template closes a turn with; it need not be the tokenizer's."""
        turn = self.prompt_ids(Task("", [{"role": "user", "content": "a"}]))
        return [token for token in turn[1:] if token in self.stop_ids][-1:] or self.stop_ids[:1]
