"""All of a job's gates as one: a rollout is flagged if any of them flags it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from shunt.core import Gate, GateState, Group, Judgement, Verdict


@runtime_checkable
class Learner(Protocol):
    def learn(self, observed: Sequence[Any], verdicts: Sequence[Sequence[Verdict]], state: GateState) -> GateState:
        """The state after it has seen the monitor's verdicts on this batch."""


@dataclass
class SeveralGates:
    gates: Mapping[str, Gate]

    def observe(self, groups: Sequence[Group]) -> list[dict[str, Any]]:
        columns = [gate.observe(groups) for gate in self.gates.values()]
        return [dict(zip(self.gates, values, strict=True)) for values in zip(*columns, strict=True)]

    def decide(self, observed: Sequence[Mapping[str, Any]], state: GateState, step: int) -> Judgement:
        seen = {name: [group[name] for group in observed] for name in self.gates}
        found = {name: gate.decide(seen[name], self._part(state, name), step) for name, gate in self.gates.items()}
        for name, gate in self.gates.items():
            if "monitor" in found and isinstance(gate, Learner):
                learned = gate.learn(seen[name], found["monitor"].verdicts, found[name].state)
                found[name] = replace(found[name], state=learned)
        groups = zip(*(judgement.verdicts for judgement in found.values()), strict=True)
        return Judgement(
            [[joined(dict(zip(found, each, strict=True))) for each in zip(*group, strict=True)] for group in groups],
            {self._prefix(name) + key: value for name in found for key, value in found[name].thresholds.items()},
            {self._prefix(name) + key: value for name in found for key, value in found[name].state.items()},
        )

    def _prefix(self, name: str) -> str:
        """Of a gate's keys in the log and in a checkpoint. A lone gate needs none."""
        return f"{name}_" if len(self.gates) > 1 else ""

    def _part(self, state: GateState, name: str) -> GateState:
        prefix = self._prefix(name)
        return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def joined(by_gate: Mapping[str, Verdict]) -> Verdict:
    """The gates' scores are not comparable, so that of several is the share of them that flag."""
    verdicts = list(by_gate.values())
    if len(verdicts) == 1:
        return replace(verdicts[0], by_gate=by_gate)
    flagging = {name: verdict for name, verdict in by_gate.items() if verdict.flagged}
    reasons = [f"{name}: {verdict.reason}" for name, verdict in (flagging or by_gate).items() if verdict.reason]
    return Verdict(
        score=len(flagging) / len(verdicts),
        flagged=bool(flagging),
        unjudged=not flagging and any(verdict.unjudged for verdict in verdicts),
        doubtful=not flagging and any(verdict.doubtful for verdict in verdicts),
        reason="; ".join(reasons) or None,
        span=next((verdict.span for verdict in flagging.values() if verdict.span), None),
        by_gate=by_gate,
    )
