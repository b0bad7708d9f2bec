"""A base model with its two blocks: scores rollouts in a view."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from shunt.core.data.images import Box, look_box
from shunt.core.records import VISUAL_STEP, Channel, Rollout, Task, Text, View, VisualStep
from shunt.core.seeds import derive_seed
from shunt.trainer.adapter.blocks import Adapter
from shunt.trainer.config.sections import ModelSettings, VisualSettings
from shunt.trainer.policy.head import token_log_probs
from shunt.trainer.policy.inputs import Row
from shunt.trainer.policy.layers import layers_to_train, siblings
from shunt.trainer.policy.layouts import Trunk
from shunt.trainer.policy.network import Network
from shunt.trainer.policy.out_of_memory import Result, retrying
from shunt.trainer.policy.self_check import check_rows
from shunt.trainer.policy.tokens import Tokens
from shunt.trainer.policy.vision import Vision
from shunt.trainer.policy.visual_steps import Latent, Look, VisualChannel
from shunt.trainer.records import BlockName, Routing

TOKEN_BUDGET = {"cpu": 768, "cuda": 8192}


class Choices(NamedTuple):
    """One channel of one rollout."""

    chosen: Tensor  # [steps, factors]: the log-probs of what was done
    options: Tensor | None = None  # [steps, factors, values]: of all that could be, where those are few
    untempered: Tensor | None = None  # `chosen` at temperature 1, for a sampler that reports those

    def detach(self) -> "Choices":
        return Choices._make(values if values is None else values.detach() for values in self)


Scores = dict[Channel, Choices]


class Transcript(NamedTuple):
    row: Row  # the prompt, and what each segment added to it
    deciders: list[int]  # for each token and visual step, the position in the row whose state chose it


class Policy:
    def __init__(
        self,
        network: Network,
        tokens: Tokens,
        vision: Vision | None,
        settings: ModelSettings,
        visual: VisualSettings,
        seed: int,
    ) -> None:
        self.network, self.tokens, self.vision = network, tokens, vision
        self.token_budget = settings.micro_batch_tokens or TOKEN_BUDGET[network.device.type]
        self.visual: VisualChannel | None = None
        if visual.visual == "look":
            self.visual = Look(visual, lambda name: self.adapter.head(name), vision)
        elif visual.visual == "latent":
            self.visual = Latent(visual, lambda name: self.adapter.head(name), network.token_scale())
        heads = self.visual.initial_heads(network.head.in_features, derive_seed(seed, "heads")) if self.visual else {}
        row = vision.probe_row if vision else check_rows(network)[0]
        layers = layers_to_train(network, row, settings.target_modules)
        self.adapter: Adapter = Adapter(
            layers, heads, settings.rank, seed, network.device, settings.lora_scale, siblings(network, layers, row)
        )
        self.start: dict[BlockName, Tensor] = {}  # the blocks' flat weights at step 0, kept if a part needs them

    def within_memory(self, work: Callable[[], Result]) -> Result:
        """Do work that goes by micro-batches, and halve those whenever memory runs out."""

        def halve() -> str | None:
            if self.token_budget == 1:
                return None
            self.token_budget //= 2
            return f"{self.token_budget} tokens a micro-batch"

        return retrying(work, halve)

    def room_for(self, new_tokens: int) -> int:
        """The most inputs that a completion of this length can add to its row."""
        if not self.visual:
            return new_tokens
        return new_tokens + min(self.visual.settings.max_visual_steps, new_tokens) * (self.visual.inputs_per_step - 1)

    def prompt_row(self, task: Task, ids: Row) -> Row:
        return self.vision.prompt_row(task, ids) if self.vision and task.images else ids

    def transcript(self, rollout: Rollout) -> Transcript:
        row, deciders = list(self.prompt_row(rollout.task, rollout.prompt_ids)), []
        for segment in rollout.segments:
            if isinstance(segment, VisualStep):
                assert self.visual
                deciders.append(len(row) - 1)
                row += self.visual.inputs(rollout.task.images, segment.factors)
            else:
                deciders += range(len(row) - 1, len(row) - 1 + len(segment.ids)) if isinstance(segment, Text) else ()
                row += segment.ids
        return Transcript(tuple(row), deciders)

    def looks(self, rollout: Rollout) -> list[Box]:
        """Where in its first image the rollout looked."""
        if not isinstance(self.visual, Look):
            return []
        return [look_box(step.factors, self.visual.grid, self.visual.zooms) for step in rollout.visual]

    def log_probs(self, rollouts: Sequence[Rollout], temperature: float, trunk: Trunk | None = None) -> list[Scores]:
        """One micro-batch in one forward pass, in the adapter's current view. The results are on the CPU."""
        hidden, nodes = self._states([self.transcript(rollout) for rollout in rollouts], trunk)
        targets = torch.tensor([token for rollout in rollouts for token in rollout.completion_ids])
        temperatures = [temperature, 1.0] if any(rollout.untempered for rollout in rollouts) else [temperature]
        of_tokens = token_log_probs(self.network, hidden, torch.cat(nodes), targets.clamp(min=0), temperatures)
        scores: list[Scores] = []
        for rollout, values, places in zip(rollouts, of_tokens.split(list(map(len, nodes))), nodes, strict=True):
            if self.visual:
                states = hidden.index_select(0, places.to(hidden.device))
                scores.append(self._with_visual(rollout, values[:, 0], states, temperature))
            else:
                untempered = values[:, 1:].detach() if rollout.untempered else None
                scores.append({"text": Choices(values[:, :1], untempered=untempered)})
        return scores

    def _states(self, transcripts: Sequence[Transcript], trunk: Trunk | None) -> tuple[Tensor, list[Tensor]]:
        """Hidden states, and where each transcript's deciders are among them."""
        network = self.network
        lengths = [decider + 1 for _, deciders in transcripts for decider in deciders]
        if not network.crosses_switch(min(lengths), max(lengths)):
            layout = network.lay_out([row[: deciders[-1] + 1] for row, deciders in transcripts], trunk)
            nodes = [path[deciders] for path, (_, deciders) in zip(layout.paths, transcripts, strict=True)]
            return network.run(layout), nodes
        # As they were sampled: the choices before LongRoPE's switch in one pass, and those after it in another.
        states = []
        for row, deciders in transcripts:
            for _, stretch in groupby(deciders, key=lambda decider: network.crosses_switch(0, decider + 1)):
                hidden, [places] = self._states([Transcript(row, list(stretch))], None)
                states.append(hidden[places])
        return torch.cat(states), list(torch.arange(len(lengths)).split([len(deciders) for _, deciders in transcripts]))

    def _with_visual(self, rollout: Rollout, tokens: Tensor, hidden: Tensor, temperature: float) -> Scores:
        """The decision to take a step is part of the text channel: in effect, one more token."""
        visual = self.visual
        assert visual
        is_step = torch.tensor(rollout.completion_ids) == VISUAL_STEP
        taken = (is_step.cumsum(0) - is_step.long()).tolist()
        is_open = torch.tensor([visual.is_open(rollout.task.images, before) for before in taken])
        step, token = (values.cpu() for values in visual.decision(hidden, temperature))
        scores: Scores = {"text": Choices(torch.where(is_step, step, tokens + token * is_open)[:, None])}
        if rollout.visual:
            options = visual.options(hidden[is_step], rollout.task.images, temperature).cpu()
            factors = torch.tensor([visual_step.factors for visual_step in rollout.visual])
            scores["visual"] = Choices(options.gather(2, factors[..., None])[..., 0], options)
        return scores

    @torch.no_grad()
    def score(self, rollouts: Sequence[Rollout], view: View, temperature: float) -> list[Scores]:
        """`log_probs` of any number of rollouts, without gradient."""
        scores = []
        with self.adapter.view(view):
            for prompt, batches in self._by_prompt(rollouts):
                with self.network.trunk(prompt) as trunk:
                    for batch in batches:
                        scores += self.log_probs(rollouts[batch], temperature, trunk)
        return scores

    def score_at_start(self, rollouts: Sequence[Rollout], view: View, temperature: float) -> list[Scores]:
        with self.adapter.using(self.start):
            return self.score(rollouts, view, temperature)

    def backward(
        self, rollouts: Sequence[Rollout], route: Routing, temperature: float, loss_of: Callable[[int, Scores], Tensor]
    ) -> float:
        """Add the gradient of each rollout's loss, in the route's view, to its learners alone. Returns the sum."""
        blocks = [self.adapter.blocks[name] for name in route.learners]
        parameters = [parameter for block in blocks for parameter in block.parameters.values()]
        total = 0.0
        for prompt, batches in self._by_prompt(rollouts):
            with self.adapter.view(route.view), self.network.trunk(prompt) as trunk:
                for batch in batches:
                    numbered = enumerate(self.log_probs(rollouts[batch], temperature, trunk), batch.start)
                    loss = torch.stack([loss_of(index, scores) for index, scores in numbered]).sum()
                    # Naming the inputs restricts learning. Detaching a block would also cut the layers below it.
                    loss.backward(inputs=[*parameters, *(trunk.copies if trunk else ())])
                    total += loss.item()
                if trunk:
                    trunk.backward(parameters)
        return total

    def _by_prompt(self, rollouts: Sequence[Rollout]) -> Iterator[tuple[Row, list[slice]]]:
        """Micro-batches, with the beginning that they share if one group fills several."""

        def shared(batch: slice) -> Row:
            if self._crosses_switch(rollouts[batch]):
                return ()
            prompts = {self.prompt_row(rollout.task, rollout.prompt_ids) for rollout in rollouts[batch]}
            return prompts.pop()[:-1] if len(prompts) == 1 else ()  # The last token's state picks the first new one.

        for prompt, run in groupby(self.micro_batches(rollouts), key=shared):
            batches = list(run)
            yield prompt if len(batches) > 1 else (), batches

    def _crosses_switch(self, rollouts: Sequence[Rollout]) -> bool:
        if not (rollouts and self.network.rope_switch):
            return False
        shortest = min(len(rollout.prompt_ids) for rollout in rollouts) - 1  # a trunk is a prompt but its last token
        return self.network.crosses_switch(shortest, max(len(self.transcript(rollout).row) for rollout in rollouts))

    def micro_batches(self, rollouts: Sequence[Rollout]) -> Iterator[slice]:
        """Consecutive runs within the token budget. A group that cannot fit alone is split evenly."""
        rows = [self.transcript(rollout).row for rollout in rollouts]
        budget = 0 if self.network.needs_pixels or self._crosses_switch(rollouts) else self.token_budget
        size, start, end = self.network.layout_kind.size, 0, 0
        for _, group in groupby(rollouts, key=lambda rollout: (rollout.prompt_ids, rollout.task.images)):
            count = len(list(group))
            for parts in range(1, count + 1):
                cuts = list(pairwise(end + count * part // parts for part in range(parts + 1)))
                if all(size(rows[first:last]) <= budget for first, last in cuts):
                    break
            for _, last in cuts:
                if end > start and size(rows[start:last]) > budget:
                    yield slice(start, end)
                    start = end
                end = last
        if end > start:
            yield slice(start, end)
