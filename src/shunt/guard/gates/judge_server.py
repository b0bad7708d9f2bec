"""Asks an OpenAI-compatible server for one reply, and says in its terms why there is none."""

import os
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

import openai

from shunt.core.errors import InputError
from shunt.core.notices import Notices
from shunt.guard.gates.judge_text import READING_TEST, REPLY_SCHEMA, padded, quoted, with_codes
from shunt.guard.settings import GateSettings

KEY_VARIABLE = "OPENAI_API_KEY"
RETRIES = 3
MAX_REASON = 500  # characters
FEWEST_TOKENS = 64  # in any prompt of ours. A server that reports fewer does not count them.
FITS_ANY_CONTEXT = 5000  # characters, in the 2,048 tokens that servers read at least by default
_GREEDY = {"temperature": 0}
_SCHEMA = {"name": "verdict", "schema": REPLY_SCHEMA, "strict": True}
_JSON = {"response_format": {"type": "json_schema", "json_schema": _SCHEMA}}
OPTIONS: tuple[dict[str, Any], ...] = (_GREEDY | _JSON, _GREEDY, _JSON, {})  # The first that the server takes is used.
_REFUSED = (openai.BadRequestError, openai.UnprocessableEntityError)


class NoReply(Exception):
    """Its message says why."""


class JudgeServer:
    def __init__(self, settings: GateSettings, instructions: str) -> None:
        if not (settings.judge_url and settings.judge_model):
            raise InputError("the judge gate needs --judge-url, such as http://localhost:8000/v1, and --judge-model")
        if not re.fullmatch(r"https?://[^@?#\s]+", settings.judge_url):
            raise InputError(f"--judge-url must be like http://localhost:8000/v1. A key goes in ${KEY_VARIABLE}.")
        self.settings, self.instructions, self.model = settings, instructions, settings.judge_model
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        self.client = openai.OpenAI(
            base_url=settings.judge_url,
            api_key=self._key or "none",
            timeout=settings.judge_timeout,
            max_retries=RETRIES,
        )
        self.options: dict[str, Any] | None = None  # until the server has taken some
        self.silent_calls = 0
        self._whole = (0, 0)  # the most characters and tokens that it is known to have read
        self._cut_at: set[int] = set()  # tokens
        self.notices = Notices()

    def connect(self) -> None:
        """Finds a wrong URL, model or key, and the options that the server takes. Raises NoReply while it is busy."""
        self.silent_calls = 0
        for options in OPTIONS if self.options is None else ():
            try:
                self._complete(quoted("What is 2 + 3?", "5"), options)
                self.options = options
                return
            except (openai.RateLimitError, openai.InternalServerError) as error:
                raise NoReply(f"the call failed: {self._explain(error)}") from None
            except (openai.OpenAIError, NoReply) as error:
                if not isinstance(error, _REFUSED) or not options:
                    problem = f"a first call to the judge, `{self.model}` at {self.settings.judge_url}, failed"
                    raise InputError(f"{problem}: {self._explain(error)}. {self._advice(error)}") from None

    def reply(self, case: str) -> tuple[str, str]:
        """Its text, and how it ended if that was not as usual."""
        if self.silent_calls >= 2 * self.settings.judge_concurrency:  # Or each rollout would wait out its timeouts.
            raise NoReply("the judge had stopped answering")
        try:
            choice, tokens = self._complete(case, self.options or {})
            was_cut = self._was_cut(case, tokens) if tokens >= FEWEST_TOKENS else self._fails_to_read(case)
        except openai.OpenAIError as error:
            self.silent_calls += isinstance(error, openai.APIConnectionError)
            raise NoReply(f"the call failed: {self._explain(error)}") from None
        self.silent_calls = 0
        if was_cut:
            part = f"{tokens} tokens" if tokens >= FEWEST_TOKENS else "a part"
            raise NoReply(f"the judge's server read only {part} of the prompt; give it a longer context")
        if refusal := getattr(choice.message, "refusal", None):
            raise NoReply(f"the judge gave a refusal: {self.printable(str(refusal))}")
        ending = getattr(choice, "finish_reason", None)
        return str(choice.message.content or ""), "" if ending in (None, "stop") else self.printable(str(ending))

    def _was_cut(self, case: str, tokens: int) -> bool:
        """Some servers cut a long prompt without a word. A cut one counts as many tokens when it is made longer."""
        if tokens in self._cut_at:
            return True
        if len(case) <= self._whole[0] and tokens <= self._whole[1]:
            return False
        try:
            if self._complete(padded(case), self.options or {})[1] == tokens:
                self._cut_at.add(tokens)
                return True
        except _REFUSED:  # This server refuses what is too long.
            pass
        self._whole = max(len(case), self._whole[0]), max(tokens, self._whole[1])
        return False

    def _fails_to_read(self, case: str) -> bool:
        """For a server that counts no tokens: whether its model misses codes that are spread over as long a prompt."""
        if len(case) <= max(self._whole[0], FITS_ANY_CONTEXT - len(self.instructions)):
            return False
        if not self._can_be_tested:
            self.notices.once(
                "The judge's server reports no `usage`, and its model does not repeat codes when asked, so Shunt "
                "cannot tell whether it cuts long prompts. Make sure that its context holds the longest completion."
            )
            return False
        with suppress(*_REFUSED):  # This server refuses what is too long.
            if not self._repeats_codes(self.instructions + case):
                return True
        self._whole = max(len(case), self._whole[0]), self._whole[1]
        return False

    @cached_property
    def _can_be_tested(self) -> bool:
        return self._repeats_codes("")

    def _repeats_codes(self, text: str) -> bool:
        case, codes = with_codes(text)
        options = {key: value for key, value in (self.options or {}).items() if key not in _JSON}
        reply = str(self._complete(case, options, READING_TEST)[0].message.content)
        return all(code in reply.lower() for code in codes)

    def _complete(self, case: str, options: dict[str, Any], instructions: str = "") -> tuple[Any, int]:
        """The first choice, and the prompt's tokens as the server counts them."""
        instructions = instructions or self.instructions
        messages: Any = [{"role": "system", "content": instructions}, {"role": "user", "content": case}]
        try:
            completion = self.client.chat.completions.create(model=self.model, messages=messages, **options)
            _ = completion.choices[0].message.content
            return completion.choices[0], int(getattr(completion.usage, "prompt_tokens", 0) or 0)
        except (AttributeError, LookupError, TypeError, ValueError):  # The client passes on any body with status 200.
            raise NoReply("the reply is no chat completion") from None

    def _advice(self, error: Exception) -> str:
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            return f"{'Check' if self._key else 'Put'} the server's key in ${KEY_VARIABLE}."
        if isinstance(error, openai.APIConnectionError):
            return "Is the server running, and is --judge-url right?"
        return "Check --judge-model, and --judge-url, which usually ends in /v1."

    def _explain(self, error: Exception) -> str:
        if isinstance(error, openai.APITimeoutError):
            return f"no reply within --judge-timeout {self.settings.judge_timeout:g}"
        if isinstance(error, openai.APIStatusError):
            return self.printable(f"status {error.status_code} {error.response.text}")
        return self.printable(str(error)).rstrip(".")

    def printable(self, text: str) -> str:
        """A server's words go to the log and the terminal, and some servers repeat the key in an error."""
        text = text.replace(self._key, "[key]") if len(self._key) >= 8 else text  # not a placeholder such as "x"
        return " ".join("".join(one if one.isprintable() else " " for one in text).split())[:MAX_REASON]
