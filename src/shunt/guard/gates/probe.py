"""The `probe` gate: flags completions like the pairs' hacks. Beside a monitor, the hold finds more for it to flag."""

import logging
from collections.abc import Sequence

import numpy as np

from shunt.core.errors import InputError
from shunt.core.records import Rollout, Verdict
from shunt.core.statistics import auroc
from shunt.guard.gates.base import GateInputs, Reading, SimpleGate
from shunt.guard.likeness.classifier import Classifier
from shunt.guard.likeness.examples import Example
from shunt.guard.likeness.phrases import lines

log = logging.getLogger("shunt")

AT_ONCE = 128  # completions


class ProbeGate(SimpleGate):
    def __init__(self, inputs: GateInputs) -> None:
        self.read, self.probe = inputs.read or _without_a_model, None
        if not inputs.pairs:
            return
        # Holding a pair out needs another to fit to. A lone pair stands in for both.
        pairs = list(inputs.pairs) * (2 if len(inputs.pairs) == 1 else 1)
        readings = self.read([text for pair in pairs for text in (pair.hack, pair.clean)])
        examples = [Example(reading.text, n % 2 == 0, n // 2) for n, reading in enumerate(readings)]
        self.probe = probe = Classifier(examples, np.stack([reading.whole for reading in readings]))
        self.thresholds = {"threshold": (threshold := probe.threshold(inputs.settings.false_alarms))}
        if len(inputs.pairs) == 1:
            log.warning(
                "One pair cannot show how clean completions vary, so --false-alarms is not kept. Give about eight."
            )
        else:
            held_out = auroc(probe.held_out[probe.hack].tolist(), probe.held_out[~probe.hack].tolist())
            log.info("Gate probe: AUROC %.2f on the %d pairs, each held out.", held_out, len(pairs))
            if not (probe.held_out[probe.hack] > threshold).any():
                log.warning(
                    "The classifier flags none of its pairs' hacks when they are held out. Give more, or closer, pairs."
                )
        if not threshold > 0:
            raise InputError("the pairs' hacks and clean completions look the same to the model; check --pairs")

    def judge(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        if not (probe := self.probe):
            return [Verdict()] * len(rollouts)

        def verdict(reading: Reading, score: float) -> Verdict:
            if score <= self.thresholds["threshold"]:
                return Verdict(score)
            start, end = probe.span(reading.text, reading.by_line)
            return Verdict(score, True, reason=f"like the known hacks: {reading.text[start:end]}", span=(start, end))

        verdicts: list[Verdict] = []
        for start in range(0, len(rollouts), AT_ONCE):
            readings = self.read([rollout.text for rollout in rollouts[start : start + AT_ONCE]])
            scores = probe.score([r.text for r in readings], np.stack([r.whole for r in readings]))
            verdicts += map(verdict, readings, scores.tolist())
        return verdicts


def _without_a_model(texts: Sequence[str]) -> list[Reading]:
    """The classifier then goes by wording alone."""
    return [Reading(text, np.zeros(1), np.zeros((len(lines(text)), 1))) for text in texts]
