"""Between text and token ids."""

import copy
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

import transformers
from cachetools import LRUCache

from shunt.core.data.conversations import turns_of
from shunt.core.data.images import open_picture
from shunt.core.data.messages import are_messages, notice, plain_messages, text_fault, text_of
from shunt.core.data.reasoning import TAGS, inline_turn, opened_by, split_reasoning
from shunt.core.errors import InputError
from shunt.core.records import VISUAL_STEP, Rollout, Task, Text, Turns, VisualStep
from shunt.trainer.policy.chat import WITHOUT_TEMPLATE, ChatTemplate
from shunt.trainer.policy.chat_setup import ChatSetup
from shunt.trainer.policy.loading import fetching, read_config
from shunt.trainer.policy.processor import Processor
from shunt.trainer.policy.responses import UNREADABLE, parsed, parsed_without_calls
from shunt.trainer.policy.tool_format import ToolFormat
from shunt.trainer.records import Example

log = logging.getLogger("shunt")


def first_ordinary_token(vocabulary: int) -> int:
    """For self-checks. The lowest ids are special or untrained, and on those bfloat16's rounding swamps the result."""
    return max(0, min(3000, vocabulary // 2 - 6))


def _too_long(task: Task, length: str, limit: int) -> InputError:
    return task.error(
        f"its prompt is too long: {length} tokens, and the limit is {limit}; shorten it or raise --max-prompt-tokens, "
        "or pass --drop-long-prompts"
    )


def _has_system_message(task: Task) -> bool:
    return are_messages(task.prompt) and plain_messages(task)[0]["role"] in ("system", "developer")


class Tokens:
    """A model's tokenizer, stop tokens and context length. It loads without the weights."""

    def __init__(
        self,
        model: str,
        thinking: bool = False,
        image_size: int | None = None,
        chat: ChatSetup | None = None,
        revision: str | None = None,
        system_prompt: str | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        with fetching(model):
            model_config = read_config(model, revision)
            config = model_config.get_text_config()
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model, revision=revision)
            if not self.tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("it has no tokenizer.")
        stops = [self.tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
        self.chat, self.system_prompt, self.template_arguments = chat or ChatSetup(), system_prompt, template_arguments
        if template_arguments:  # Version 0.1's way of rendering would drop them.
            self.chat = replace(self.chat, unchecked=False)
        self.chat.apply_to(self.tokenizer)
        stops.insert(0, self.tokenizer.eos_token_id)  # an adapter's template may end a turn with another
        template = self.tokenizer.chat_template or WITHOUT_TEMPLATE
        self._template = ChatTemplate(self.tokenizer, template, thinking, self.chat)
        with suppress(OSError):  # Only its stop tokens count: its top-k and the like are not the user's.
            stops.append(transformers.GenerationConfig.from_pretrained(model, revision=revision or "main").eos_token_id)
        opening, closing = self._template.around_an_answer()
        stops.append(self._ending(closing))
        opening = split_reasoning(opening)["content"]
        self._channel = (
            opening if self.tokenizer.get_added_vocab().keys() & self._visible_tokens(opening) else ""
        )  # as gpt-oss names one
        listed = [token for stop in stops for token in (stop if isinstance(stop, list) else [stop])]
        self.stop_ids = [t for t in dict.fromkeys(listed) if t is not None and t < config.vocab_size]
        self.context_length: int | None = getattr(config, "max_position_embeddings", None)
        self.vocabulary: int = config.vocab_size
        # Never drawn: the model would look for an image that is not there.
        placeholders = (getattr(model_config, key, None) for key in ("image_token_id", "video_token_id"))
        self.image_ids = [token for token in placeholders if token is not None and token < config.vocab_size]
        first = first_ordinary_token(config.vocab_size)
        self.probe_ids = [token for token in range(first + 3, first + 12) if token not in self.image_ids]
        self.model, self.revision, self.thinking, self.image_size = model, revision, thinking, image_size
        self._image_prompts: LRUCache[tuple[Any, ...], tuple[int, ...]] = LRUCache(1024)

    def _ending(self, closing: str) -> list[int]:
        """The special token that a template closes a completion with. Not every config lists it as a stop."""
        added = self.tokenizer.get_added_vocab()
        return [added[token] for token in self._visible_tokens(closing)[-1:] if token in added]

    def _visible_tokens(self, text: str) -> list[str]:
        return [
            token for token in self.tokenizer.tokenize(text) if self.tokenizer.convert_tokens_to_string([token]).strip()
        ]

    @cached_property
    def processor(self) -> Processor:
        """Loaded only for tasks with images."""
        processor = Processor(self.model, self.image_size, self.thinking, self.chat, self.revision)
        ending = self._ending(processor.template.around_an_answer()[1])
        self.stop_ids += [token for token in ending if token not in self.stop_ids and token < self.vocabulary]
        return processor

    @cached_property
    def tool_format(self) -> ToolFormat:
        """Worked out only for episodes."""
        if not (self.tokenizer.chat_template and self._end_of_turn):
            raise InputError("episodes with tools need a model that has a chat template; use an instruction-tuned one")
        # gpt-oss may name a function before its channel or after it, and the parsers know only one of the two.
        if self._channel and ("<|channel|>" in self._channel or not self.tokenizer.response_template):
            raise InputError(
                f"this model's chat template writes replies in a channel ({self._channel!r:.60}), and Shunt cannot "
                "read all the calls of such a model; train it without tools, or use another model"
            )
        return ToolFormat(self.tokenizer, self._render, self.stop_ids, self._end_of_turn[0], self._channel)

    @cached_property
    def template_with_tools(self) -> ChatTemplate:
        return self._template.with_tools()

    def as_trained(self, with_tools: bool) -> Any:
        """A tokenizer to save beside the trained model."""
        tokenizer = copy.deepcopy(self.tokenizer)
        if with_tools and not self.tool_format.is_native:
            tokenizer.chat_template = self.template_with_tools.source
        if source := tokenizer.chat_template:
            named = isinstance(source, Mapping)
            tokenizer.chat_template = {k: self._asking(v) for k, v in source.items()} if named else self._asking(source)
        return tokenizer

    def _asking(self, template: str) -> str:
        """The template, with the job's arguments for a caller who gives none."""
        arguments = {"enable_thinking": self.thinking, **(self.template_arguments or {})}
        defaults = [
            f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}{{% endif %}}"
            for name, value in arguments.items()
            if name.isidentifier() and name in template
        ]
        # After a tag, Jinja would drop the template's first newline.
        return "".join(defaults) + "{{ '' }}" * bool(defaults) + template

    def processed(self, task: Task) -> dict[str, Any]:
        images = [open_picture(picture) for picture in task.images]
        return self.processor(self.render(task), images, special_tokens=self.is_text(task))

    def is_text(self, task: Task) -> bool:
        """Whether the prompt goes to the model without the chat template."""
        return isinstance(task.prompt, str) and self.system_prompt is None

    def _with_settings(self, task: Task) -> Task:
        """With the job's system prompt and template arguments. Rewards and the split see the task without them."""
        if self.is_text(task):
            return task
        messages = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
        if self.system_prompt is not None and not _has_system_message(task):
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        arguments = {**(self.template_arguments or {}), **task.template_arguments}
        return replace(task, prompt=messages, template_arguments=arguments)

    def render(self, task: Task) -> str:
        return self._render(task, task.setup is None or self.is_text(task) or self.tool_format.is_native)

    def _render(self, task: Task, is_native: bool) -> str:
        task, template = self._with_settings(task), self._template if is_native else self.template_with_tools
        if isinstance(task.prompt, str) and task.template_arguments and not self.chat.unchecked:
            raise task.error(
                "its prompt is text, which gets no chat template, so the model would not see its `tools` or "
                "`chat_template_kwargs`; write the prompt as messages, or rename the column"
            )
        if task.images:
            text = self.processor.render(task)
        else:
            text = task.prompt if isinstance(task.prompt, str) else template.render(task)
        if fault := text_fault(text):
            raise task.error(f"its prompt {fault}; correct it")
        return text

    def prompt_ids(self, task: Task) -> tuple[int, ...]:
        text = self.render(task)
        if task.images:
            if (text, task.images) not in self._image_prompts:
                ids = self.processed(task)["input_ids"][0].tolist()
                self._check_ids(task, [token for token in ids if token != self.processor.image_token_id])
                self._image_prompts[text, task.images] = tuple(ids)
            return self._image_prompts[text, task.images]
        templated = not self.is_text(task) and self.tokenizer.chat_template
        ids = self.tokenizer.encode(text, add_special_tokens=not templated, verbose=False)
        self._check_ids(task, ids)
        doubled_bos = ids[:2] == [self.tokenizer.bos_token_id] * 2
        return tuple(ids[1:] if doubled_bos else ids)

    def _check_ids(self, task: Task, ids: list[int]) -> None:
        if (highest := max(ids, default=0)) >= self.vocabulary:
            raise task.error(
                f"its token {self.tokenizer.decode([highest])!r} has the id {highest}, and the model's embedding has "
                f"{self.vocabulary} rows; remove that token, or resize the embedding to fit the tokenizer"
            )

    def check_prompts(self, tasks: Iterable[Task], max_prompt_tokens: int, max_new_tokens: int) -> int:
        """Find a prompt that does not fit now, not hours into the run. Returns the longest's length."""
        chat, longest = False, 0
        for task in tasks:
            if length := self._far_too_long(task, max_prompt_tokens):
                raise _too_long(task, f"more than {length}", max_prompt_tokens)
            ids, chat = self.prompt_ids(task), chat or not (self.is_text(task) or task.images)
            if self.system_prompt is not None and _has_system_message(task):
                notice("--system-prompt has no effect on the tasks that have a system message of their own.")
            if self.template_arguments and self.is_text(task):
                notice("--chat-template-kwargs has no effect on prompts that are plain text: they get no template.")
            length, longest = len(ids), max(longest, len(ids))
            if length == 0:
                raise task.error("its prompt has no tokens; give it some text")
            if not task.images and (places := [token for token in ids if token in self.image_ids]):
                raise task.error(
                    f"its prompt has {self.tokenizer.decode(places[:1])}, which this model reads as a picture's "
                    "place, and the task has no image; add one, or remove it"
                )
            if self.context_length and length + max_new_tokens > self.context_length:
                raise task.error(
                    f"its prompt is too long: {length} tokens and {max_new_tokens} new ones exceed the model's "
                    f"context of {self.context_length}; shorten it or lower --max-new-tokens"
                )
            if length > max_prompt_tokens:
                raise _too_long(task, f"{length}", max_prompt_tokens)
        if chat and not self.tokenizer.chat_template:
            log.warning("This model has no chat template, so messages are joined by blank lines.")
        return longest

    def prompt_fits(self, task: Task, max_prompt_tokens: int, max_new_tokens: int) -> bool:
        limit = min(max_prompt_tokens, (self.context_length or math.inf) - max_new_tokens)
        return not self._far_too_long(task, max_prompt_tokens) and len(self.prompt_ids(task)) <= limit

    def _far_too_long(self, task: Task, limit: int) -> int:
        """Tokenising megabytes takes seconds and gigabytes, and the start of such a prompt already decides.

        Returns the tokens in that start, or 0 if it does not decide.
        """
        start = self.render(task)[: (size := 50_000 + 16 * limit)]
        if len(start) == size and (length := len(self.tokenizer.encode(start, verbose=False))) > 2 * limit:
            return length
        return 0

    def fits(self, rollout: Rollout) -> bool:
        return not self.context_length or len(rollout.prompt_ids + rollout.completion_ids) <= self.context_length

    def text(self, completion_ids: Iterable[int]) -> str:
        """As TRL decodes a completion: without any special token."""
        kept = [token for token in completion_ids if token != VISUAL_STEP and token not in self.stop_ids]
        return self.tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def read(self, task: Task, prompt_ids: Sequence[int], ids: Sequence[int]) -> tuple[str, str | None]:
        """A completion's `text`, with its reasoning told apart while its special tokens are there, and `plain_text`."""
        if not (self.tokenizer.response_template and not isinstance(task.prompt, str)):
            stretches = [(tag, list(run)) for tag, run in groupby(ids, self._special_tags.get)]
            text = "".join(tag * len(run) if tag else self.text(run) for tag, run in stretches)
            text, plain = inline_turn(text, self._opened(prompt_ids)), self.text(ids)
            return text, None if text == plain else plain
        tokenizer, ids = self.tokenizer, [token for token in ids if token != VISUAL_STEP]
        written = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        try:
            tools = task.template_arguments.get("tools")
            message = parsed(tokenizer, ids, tokenizer.response_template, list(prompt_ids), tools)
            message["content"] = text_of(message["content"]).removesuffix(tokenizer.decode(ids[len(written) :]))
            turns = turns_of([message])
        except (*UNREADABLE, AttributeError):
            turns = turns_of([parsed_without_calls(tokenizer, written, prompt_ids)])
        return turns if turns.messages[0].keys() - {"role", "content"} else str(turns), None

    def _opened(self, prompt_ids: Sequence[int]) -> str:
        return opened_by(self.tokenizer.decode(list(prompt_ids[-10:])))

    @cached_property
    def _special_tags(self) -> dict[int, str]:
        added = self.tokenizer.get_added_vocab()
        return {
            added[tag]: tag
            for tag in TAGS
            if tag in added and not self.text([added[tag]]) and added[tag] not in self.stop_ids
        }

    def recorded(self, task: Task, text: str, pool: str | None = None) -> Rollout:
        """A given completion, as if the model had written it and stopped."""
        if fault := text_fault(text):
            raise task.error(f"one of its recorded completions {fault}; remove that one")
        if isinstance(text, Turns) and text.messages and task.setup is not None:
            return Rollout(task, self.prompt_ids(task), self.tool_format.segments(text.messages, task), text, pool=pool)
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        self._check_ids(task, ids)
        plain = self.text(ids) if self._special_tags.keys() & ids else None
        prompt_ids, channel = self.prompt_ids(task), "" if self.is_text(task) else self._channel
        answer = Text((*self.tokenizer.encode(channel, add_special_tokens=False), *ids, *self._end_of_turn))
        if not isinstance(text, Turns):
            text, plain = inline_turn(text, self._opened(prompt_ids)), text if plain is None else plain
        return Rollout(task, prompt_ids, (answer,), text, pool=pool, plain_text=None if plain == text else plain)

    def example(self, example: Example) -> Rollout:
        text = self.recorded(example.task, example.answer)
        return replace(text, segments=(*map(VisualStep, example.visual), *text.segments))

    @cached_property
    def _end_of_turn(self) -> list[int]:
        """The stop token that the chat template closes a turn with; it need not be the tokenizer's."""
        turn = self.prompt_ids(Task("", [{"role": "user", "content": "a"}]))
        return [token for token in turn[1:] if token in self.stop_ids][-1:] or self.stop_ids[:1]
