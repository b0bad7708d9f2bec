"""Lets the runs of a demo or a comparison sample their common start once. Each still grades and judges it itself."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from shunt.core.disk import write_whole
from shunt.core.errors import RunError
from shunt.core.records import Segments, Text, View, VisualStep
from shunt.trainer.adapter.blocks import Block
from shunt.trainer.config.sections import ModelSettings, SamplingSettings, VisualSettings
from shunt.trainer.config.whole import Config
from shunt.trainer.records import Context, Sampler, Seeds, WriteTurns

SAMPLES: TypeAdapter[Any] = TypeAdapter(list[list[tuple[Text | VisualStep, ...]]])


@dataclass
class SharingSampler:
    """Keeps the deployed view's samples in `folder`, under a digest of all that they depend on."""

    sampler: Sampler
    folder: Path
    config: Config
    model_fingerprint: str
    deployed: Block

    @property
    def rows_at_once(self) -> int:
        return self.sampler.rows_at_once

    def sample(self, contexts: Sequence[Context], seeds: Seeds, view: View) -> list[list[Segments]]:
        assert view == "deployed"
        settings = [dict(part.of(self.config)) for part in (ModelSettings, SamplingSettings, VisualSettings)]
        digest = hashlib.sha256(repr([self.model_fingerprint, settings, contexts, seeds]).encode())
        digest.update(self.deployed.flat.detach().cpu().numpy().data)
        file = self.folder / f"{digest.hexdigest()}.json"
        with suppress(OSError, ValueError):
            return SAMPLES.validate_json(file.read_bytes())
        samples = self.sampler.sample(contexts, seeds, view)
        with suppress(OSError, RunError):  # Another run may be writing the same file. It only saves time.
            self.folder.mkdir(exist_ok=True)
            write_whole(file, SAMPLES.dump_json(samples))
        return samples

    def episodes(self, prompts: Sequence[tuple[int, ...]], view: View) -> AbstractContextManager[WriteTurns]:
        """Not shared: each run's environments have to live through them."""
        return self.sampler.episodes(prompts, view)
