"""The gates and the hold at work on groups of rollouts. `Guard` and the trainer both judge through this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any

from shunt.core.records import NOT_ASKED, Batch, Gate, GateState, Group, GuardState, Judgement, Pair, Task, filled_in
from shunt.guard.catalog import GATES
from shunt.guard.check.flaws import Flaw
from shunt.guard.gates.base import GateInputs
from shunt.guard.verdicts import joined

Observed = Mapping[str, Any]  # of one group, by gate


@dataclass
class Watch:
    """A rollout is flagged if any gate flags it. Judging changes nothing: the caller takes `Batch.guard_state` on."""

    gates: Mapping[str, Gate]
    holds: bool = True
    state: GuardState = field(default_factory=dict)
    pairs: Sequence[Pair] = ()  # They start the hold off.
    false_alarms: float = 0.05  # of the gate `probe`

    @classmethod
    def of(cls, inputs: GateInputs, holds: bool) -> "Watch":
        def given(name: str) -> GateInputs:
            return inputs if name == "oracle" else replace(inputs, true_exploits=None)

        gates = {name: resolve_name(GATES[name].code)(given(name)) for name in inputs.settings.gates}
        return cls(gates, holds, pairs=inputs.pairs, false_alarms=inputs.settings.false_alarms)

    def without(self, name: str) -> "Watch":
        """The other gates, each with its state."""
        rest = replace(self, gates={other: gate for other, gate in self.gates.items() if other != name})
        state = {rest._prefix(one) + key: value for one in rest.gates for key, value in self._state_of(one).items()}
        return replace(rest, state={**self.state, "gate": state})

    @property
    def flaws(self) -> list[Flaw]:
        """The loopholes that the gates found in the reward functions, before step 1."""
        return [flaw for gate in self.gates.values() for flaw in getattr(gate, "flaws", ())]

    def prepare(self) -> None:
        """Lets the gates do now what they would on first use, so that the user hears of it before step 1."""
        for gate in self.gates.values():
            getattr(gate, "prepare", lambda: None)()

    def observe(self, groups: Sequence[Group]) -> list[Observed]:
        """The costly part. Ranks share the groups out."""
        columns = {name: gate.observe(groups) for name, gate in self.gates.items()}
        return [{name: column[n] for name, column in columns.items()} for n in range(len(groups))]

    def decide(self, groups: Sequence[Group], observed: Sequence[Observed], step: int) -> Batch:
        """Sees the whole batch."""
        if not self.gates:
            return Batch(list(groups))
        judgement = self._by_gates(observed, step)
        groups, learned = filled_in(groups, "verdict", judgement.verdicts), self.state.get("telling_words", {})
        false_alarms = self.false_alarms if self.gates.keys() >= {"monitor", "probe"} else None
        if (self.holds or false_alarms) and groups and groups[0][0].verdict != NOT_ASKED:
            from shunt.guard.hold import Lookalikes  # scikit-learn takes a second to load, in each of many workers.

            verdicts, learned = Lookalikes(self._key_of(), self.pairs, self.holds, false_alarms).mark(groups, learned)
            groups = filled_in(groups, "verdict", verdicts)
        return Batch(groups, judgement.thresholds, {"gate": judgement.state, "telling_words": learned})

    def _by_gates(self, observed: Sequence[Observed], step: int) -> Judgement:
        seen = {name: [group[name] for group in observed] for name in self.gates}
        found = {name: gate.decide(seen[name], self._state_of(name), step) for name, gate in self.gates.items()}
        speaking = [name for name in found if any(group[0] != NOT_ASKED for group in found[name].verdicts)]
        groups = zip(*(judgement.verdicts for judgement in found.values()), strict=True)
        return Judgement(
            [[joined(dict(zip(found, each, strict=True))) for each in zip(*group, strict=True)] for group in groups],
            {
                f"{name}_" * (len(speaking) > 1) + key: v
                for name in speaking
                for key, v in found[name].thresholds.items()
            },
            {self._prefix(name) + key: value for name in found for key, value in found[name].state.items()},
        )

    def _key_of(self) -> Callable[[Task], object]:
        """From a gate that knows where a task's ground truth is."""
        return next((gate.key_of for gate in self.gates.values() if hasattr(gate, "key_of")), lambda task: None)

    def _prefix(self, name: str) -> str:
        """Of a gate's keys in a checkpoint. A lone gate needs none."""
        return f"{name}_" if len(self.gates) > 1 else ""

    def _state_of(self, name: str) -> GateState:
        prefix, state = self._prefix(name), self.state.get("gate", {})
        return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
