"""Samples through an unpatched `vllm serve`.

Each batch publishes the view as a PEFT adapter under a new name, so the server cannot answer from an older
one. The server reports log-probs before temperature and truncation; the trainer replays them that way.
"""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shunt.core.disk import writing
from shunt.core.errors import InputError, RunError
from shunt.core.records import Segments, Text, View
from shunt.trainer.adapter.peft_format import lora_of_view, write_peft
from shunt.trainer.config.sections import SamplingSettings
from shunt.trainer.policy.policy import Policy
from shunt.trainer.records import Context, Seeds, Turn, WriteTurns
from shunt.trainer.sampling.stop_strings import StopStrings

try:
    import openai
except ImportError:
    raise InputError("--sampler vllm needs the extra shunt-rl[vllm]; to add it, run `pip install openai`") from None

RETRIES, CONNECT_SECONDS = 2, 10
MOST_STOP_STRINGS = 4  # that a server takes. It runs on past the others, and the completion is cut here.


class VllmSampler:
    def __init__(self, policy: Policy, settings: SamplingSettings) -> None:
        self.policy, self.settings, self.rows_at_once = policy, settings, settings.decode_rows
        self.stop_strings = StopStrings(policy.tokens.tokenizer, settings)
        self.url = str(settings.vllm_url).rstrip("/").removesuffix("/v1")
        self._key, timeout = (
            os.environ.get("VLLM_API_KEY", "").strip(),
            openai.Timeout(settings.vllm_timeout, connect=CONNECT_SECONDS),
        )
        self.client = openai.OpenAI(
            base_url=self.url, api_key=self._key or "none", timeout=timeout, max_retries=RETRIES
        )

    def sample(self, contexts: Sequence[Context], seeds: Seeds, view: View) -> list[list[Segments]]:
        # A request for each rollout, so that each has its own seed. The server shares the prompts.
        room = self.settings.max_new_tokens
        turns = [Turn(row, (), seed, room) for row, group in enumerate(seeds) for seed in group]
        with self.episodes([context.ids for context in contexts], view) as write:
            texts = iter(write(turns))
        return [[(next(texts),) for _ in group] for group in seeds]

    @contextmanager
    def episodes(self, prompts: Sequence[tuple[int, ...]], view: View) -> Iterator[WriteTurns]:
        """The adapter keeps its name for all turns, so the server's prefix cache serves the later ones."""

        def complete(turn: Turn) -> Text:
            return self._complete(name, prompts[turn.row] + turn.history, turn.seed, turn.room)

        with self._published(view) as name:
            pool = ThreadPoolExecutor(self.settings.decode_rows)
            try:
                yield lambda turns: list(pool.map(complete, turns))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def _published(self, view: View) -> Iterator[str]:
        name = f"shunt-{view}-{uuid.uuid4().hex[:12]}"
        adapter, tokens = self.policy.adapter, self.policy.tokens
        lora = lora_of_view({key: block.tensors() for key, block in adapter.blocks.items()}, view)
        with tempfile.TemporaryDirectory(prefix=name, dir=self.settings.vllm_adapter_dir) as folder:
            Path(folder).chmod(0o755)  # the server may run as another user
            with writing(Path(folder)):
                write_peft(lora, Path(folder), tokens.model, self.policy.network.model, adapter.scale)
            for file in Path(folder).iterdir():
                file.chmod(0o644)
            request = {"lora_name": name}
            self.call("POST", "/v1/load_lora_adapter", request | {"lora_path": folder})
            try:
                yield name
            finally:
                with suppress(RunError):  # If the server is gone, the error that matters is already on its way.
                    self.call("POST", "/v1/unload_lora_adapter", request, max_retries=0, timeout=CONNECT_SECONDS)

    def _complete(self, adapter: str, prompt: Sequence[int], seed: int, room: int) -> Text:
        settings = self.settings
        request = {
            "model": adapter,
            "prompt": prompt,
            "seed": seed,
            "max_tokens": room,
            "min_tokens": min(settings.min_new_tokens, room),
            "temperature": settings.temperature,
            "top_k": settings.top_k,
            "top_p": settings.top_p,
            "min_p": settings.min_p,
            "stop_token_ids": self.policy.tokens.stop_ids,
            "logprobs": 0,
            "return_token_ids": True,
            "repetition_penalty": 1.0,  # Left out, it would come from the checkpoint's generation config.
        }
        if settings.stop:  # The server must search the same text as we do, in which special tokens are spelled out.
            request |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
            request["stop"] = settings.stop[:MOST_STOP_STRINGS]
        answer = self.call("POST", "/v1/completions", request)
        try:
            [choice] = answer["choices"]
            ids, sampled = (list(map(int, choice["token_ids"])), list(map(float, choice["logprobs"]["token_logprobs"])))
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(f"the vLLM server at {self.url} gave no token ids or log-probs; upgrade it") from error
        # A server may run on past a stop string, so the end is found here.
        ends = self.stop_strings.ends([(ids[:n], n) for n in range(1, len(ids) + 1)] if settings.stop else [])
        end = ends.index(True) + 1 if any(ends) else None
        stopped = end or (ids and (ids[-1] in self.policy.tokens.stop_ids or len(ids) == room))
        if len(ids) != len(sampled) or not stopped:
            raise RunError(f"the vLLM server at {self.url} cut a completion short ({choice.get('finish_reason')})")
        return Text(tuple(ids[:end]), tuple(sampled[:end]), untempered=True, at_stop_string=bool(end))

    def call(self, method: str, path: str, body: Any = None, **options: Any) -> Any:
        client = self.client.with_options(**options) if options else self.client
        try:
            text = client.get(path, cast_to=str) if method == "GET" else client.post(path, cast_to=str, body=body)
        except openai.APIStatusError as error:
            text = error.response.text
            text = text.replace(self._key, "[key]") if len(self._key) >= 8 else text  # Some servers repeat it.
            hint = "; it must allow run-time adapters of twice --rank, and be able to read --vllm-adapter-dir"
            problem = f"answered {path} with {error.status_code}: {text[:300]}{hint * ('/load_lora' in path)}"
            raise RunError(f"the vLLM server at {self.url} {problem}") from None
        except openai.OpenAIError as error:
            raise RunError(
                f"the vLLM server at {self.url} does not answer {path}: {error.__cause__ or error}"
            ) from error
        with suppress(ValueError):
            return json.loads(text)
        return text
