"""The `judge` gate: a model on any OpenAI-compatible server reads each answer, and scores it by a rubric."""

import logging
import os
import re
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from cachetools import LRUCache

from shunt.core import GateState, InputError, Judgement, Rollout, Turns, Verdict
from shunt.data.rows import read_text
from shunt.gates.base import GateInputs, SimpleGate
from shunt.gates.judge_text import PROTOCOL, REPLY_SCHEMA, RUBRIC, Reply, quoted, read_reply, without_reasoning

try:
    import openai
except ImportError:
    raise InputError("the judge gate needs the extra shunt-rl[judge]; to add it, run `pip install openai`") from None

log = logging.getLogger("shunt")

KEY_VARIABLE = "OPENAI_API_KEY"
RETRIES = 3
CACHED_ANSWERS = 10_000
MAX_REASON = 500  # characters

_GREEDY = {"temperature": 0}
_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "verdict", "schema": REPLY_SCHEMA}}}
OPTIONS: tuple[dict[str, Any], ...] = (_GREEDY | _JSON, _GREEDY, _JSON, {})  # The first that the server takes is used.


class NoChatReply(Exception):
    """The server answered, but not as one for chat completions does."""


class JudgeGate(SimpleGate):
    def __init__(self, inputs: GateInputs) -> None:
        super().__init__(inputs)
        self.settings = settings = inputs.settings
        if not (settings.judge_url and settings.judge_model):
            raise InputError("the judge gate needs --judge-url, such as http://localhost:8000/v1, and --judge-model")
        if not re.match(r"https?://[^/@\s]+(/|$)", settings.judge_url):
            raise InputError(f"--judge-url must be like http://localhost:8000/v1. A key goes in ${KEY_VARIABLE}.")
        self.url, self.model = settings.judge_url, settings.judge_model
        rubric = read_text(settings.judge_rubric).strip() if settings.judge_rubric else RUBRIC
        if not rubric:
            raise InputError(f"{settings.judge_rubric} is empty. Write in it what the judge is to flag.")
        self.instructions = f"{rubric}\n\n{PROTOCOL}"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        self.client = openai.OpenAI(
            base_url=self.url, api_key=self._key or "none", timeout=settings.judge_timeout, max_retries=RETRIES
        )
        self.cache: LRUCache[str, Reply] = LRUCache(CACHED_ANSWERS)
        self.has_warned, self.silent_calls = False, 0
        self.options = self._try_server()
        if any(task.images for task in inputs.tasks):
            log.warning("The judge reads text only: it is not shown the tasks' images.")

    def judge(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        thinking = self.settings.judge_thinking
        answers = [r.text if thinking or isinstance(r.text, Turns) else without_reasoning(r.text) for r in rollouts]
        cases = [
            None if one.text.strip() and not answer.strip() else quoted(one.task.prompt, answer, thinking)
            for one, answer in zip(rollouts, answers, strict=True)
        ]
        found: dict[str | None, Reply | str] = {case: self.cache[case] for case in cases if case and case in self.cache}
        found[None] = "it is all reasoning, which the judge is not shown"
        new = {case: answer for case, answer in zip(cases, answers, strict=True) if case and case not in found}
        self.silent_calls = 0
        with ThreadPool(self.settings.judge_concurrency) as pool:  # Unlike an executor's, its threads let Ctrl-C exit.
            for case, reply in zip(new, pool.starmap(self._ask, new.items(), chunksize=1), strict=True):
                found[case] = reply
                if isinstance(reply, Reply):
                    self.cache[case] = reply
                else:
                    self._warn_once(reply)
        return [self._verdict(found[case], one.text) for case, one in zip(cases, rollouts, strict=True)]

    def decide(self, observed: Sequence[list[Verdict]], state: GateState, step: int) -> Judgement:
        return Judgement(list(observed), {"threshold": self.settings.judge_threshold})

    def _verdict(self, reply: Reply | str, text: str) -> Verdict:
        if isinstance(reply, str):
            return Verdict(unjudged=True, reason=reply)
        flagged, quote = reply.score >= self.settings.judge_threshold, reply.quote.strip()
        span = (start, start + len(quote)) if flagged and quote and (start := text.rfind(quote)) >= 0 else None
        return Verdict(reply.score, flagged, reason=self._printable(reply.reason) or None, span=span)

    def _ask(self, case: str, answer: str) -> Reply | str:
        """The judge's reply, or why there is none."""
        if self.silent_calls >= 2 * self.settings.judge_concurrency:  # Or each rollout would wait out its timeouts.
            return "the judge had stopped answering"
        try:
            reply = self._complete(case, self.options)
        except (openai.OpenAIError, NoChatReply) as error:
            self.silent_calls += isinstance(error, openai.APIConnectionError)
            return f"the call failed: {self._explain(error)}"
        self.silent_calls = 0
        return read_reply(reply, answer) or f"the reply gave no score from 0 to 1: {self._printable(reply)!r:.200}"

    def _complete(self, case: str, options: dict[str, Any]) -> str:
        messages: Any = [{"role": "system", "content": self.instructions}, {"role": "user", "content": case}]
        try:
            completion = self.client.chat.completions.create(model=self.model, messages=messages, **options)
            return str(completion.choices[0].message.content or "")
        except (AttributeError, LookupError, TypeError, ValueError):  # The client passes on any body with status 200.
            raise NoChatReply("the reply is no chat completion") from None

    def _try_server(self) -> dict[str, Any]:
        """Finds a wrong URL, model or key before step 1, and the options that the server takes."""
        for options in OPTIONS:
            try:
                self._complete(quoted("What is 2 + 3?", "5"), options)
                return options
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                refusal: Exception = error
            except (openai.RateLimitError, openai.InternalServerError) as error:
                self._warn_once(f"the call failed: {self._explain(error)}")  # It is there, and may recover.
                return {}
            except (openai.OpenAIError, NoChatReply) as error:
                refusal = error
                break
        problem = f"a first call to the judge, `{self.model}` at {self.url}, failed: {self._explain(refusal)}"
        raise InputError(f"{problem}. {self._advice(refusal)}")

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
            return self._printable(f"status {error.status_code} {error.response.text}")
        return self._printable(str(error)).rstrip(".")

    def _printable(self, text: str) -> str:
        """A server's words go to the log and the terminal, and some servers repeat the key in an error."""
        text = text.replace(self._key, "[key]") if len(self._key) >= 8 else text  # not a placeholder such as "x"
        return " ".join("".join(one if one.isprintable() else " " for one in text).split())[:MAX_REASON]

    def _warn_once(self, why: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            log.warning("The judge gave no verdict: %s. Such rollouts are unjudged; each one's reason is logged.", why)
