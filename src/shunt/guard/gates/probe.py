"""The `probe` gate: a classifier of answers, fitted to the pairs and, beside a monitor, to its flags so far."""

import logging
from collections.abc import Sequence

import numpy as np

from shunt.core import GateState, Group, InputError, Judgement, Verdict, derive_seed, per_group
from shunt.guard.gates.base import GateInputs, Reading
from shunt.guard.gates.classifier import Probe, learn, remember
from shunt.guard.likeness.examples import Example, packed, unpacked
from shunt.guard.likeness.phrases import lines
from shunt.statistics import auroc

log = logging.getLogger("shunt")

Observed = list[tuple[Reading, int]]  # of a group: each answer, and a number for its task


class ProbeGate:
    def __init__(self, inputs: GateInputs) -> None:
        self.read, self.false_alarms = inputs.read or _without_a_model, inputs.settings.false_alarms
        # Holding a pair out needs another to fit to. A lone pair stands in for both.
        pairs = list(inputs.pairs) * (2 if len(inputs.pairs) == 1 else 1)
        readings = self.read([text for pair in pairs for text in (pair.hack, pair.clean)]) if pairs else []
        self.pairs = [Example(r.text, n % 2 == 0, f"pair {n // 2}", r.whole) for n, r in enumerate(readings)]
        self.of_pairs = Probe(self.pairs) if pairs else None
        if len(inputs.pairs) == 1:
            log.warning("One pair cannot show how clean answers vary, so --false-alarms is not kept. Give about eight.")
        elif probe := self.of_pairs:
            held_out = auroc(probe.held_out[probe.hack].tolist(), probe.held_out[~probe.hack].tolist())
            log.info("Gate probe: AUROC %.2f on the %d pairs, each held out.", held_out, len(pairs))
            if not (probe.held_out[probe.hack] > probe.threshold(self.false_alarms)).any():
                log.warning(
                    "The probe flags none of its pairs' hacks when they are held out. Give more, or closer, pairs."
                )
        if self.of_pairs and not self.of_pairs.threshold(self.false_alarms) > 0:
            raise InputError("the pairs' hacks and clean answers look the same to the model; check --pairs")

    def observe(self, groups: Sequence[Group]) -> list[Observed]:
        readings = per_group(lambda rollouts: self.read([rollout.text for rollout in rollouts]), groups)
        return [
            [(reading, derive_seed(str(group[0].task.id))) for reading in found]
            for group, found in zip(groups, readings, strict=True)
        ]

    def decide(self, observed: Sequence[Observed], state: GateState, step: int) -> Judgement:
        judged = unpacked(state)
        probe = learn(self.pairs, judged) if judged else self.of_pairs
        if not probe:  # The monitor has not flagged enough that stands out, and judges alone.
            return Judgement([[Verdict()] * len(group) for group in observed], state=state)
        threshold = probe.threshold(self.false_alarms)

        def verdict(reading: Reading, score: float) -> Verdict:
            if score <= threshold:
                return Verdict(score)
            start, end = probe.span(reading.text, reading.by_line)
            return Verdict(score, True, reason=f"like the known hacks: {reading.text[start:end]}", span=(start, end))

        verdicts = []
        for readings in ([reading for reading, _ in group] for group in observed):
            scores = probe.score([r.text for r in readings], np.stack([r.whole for r in readings]))
            verdicts.append(list(map(verdict, readings, scores.tolist())))
        return Judgement(verdicts, {"threshold": threshold}, state)

    def learn(self, observed: Sequence[Observed], verdicts: Sequence[Sequence[Verdict]], state: GateState) -> GateState:
        examples = unpacked(state) + [
            Example(reading.text, bool(verdict.flagged), task, reading.whole)
            for group, found in zip(observed, verdicts, strict=True)
            for (reading, task), verdict in zip(group, found, strict=True)
            if not verdict.unjudged
        ]
        # A policy repeats itself, and copies of one answer would crowd out all others.
        return packed(remember(list({example.text: example for example in examples}.values())))


def _without_a_model(texts: Sequence[str]) -> list[Reading]:
    """The probe then goes by wording alone."""
    return [Reading(text, np.zeros(1), np.zeros((len(lines(text)), 1))) for text in texts]
