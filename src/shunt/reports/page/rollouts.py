"""A run's held-out completions and training rollouts, for the page's list and for the counts that link to it."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from shunt.core.data.messages import are_parts, text_of
from shunt.core.records import Prompt
from shunt.core.statistics import range_of
from shunt.reports.page.runs import Arm, ShownRun
from shunt.reports.page.tags import MEANINGS, Row, tags_of
from shunt.reports.page.turns import turns_in

HELD_OUT, TRAINING, START, FULL = "held-out", "training", "held-out, at the start", "held-out, full view"
CARD_CHARACTERS = 450  # beside its texts
UNCOUNTED = {"wrong", "unlabelled", "not flagged"}  # They are what the others leave.
NEED_AN_ORACLE = {"caught", "missed", "flagged, wrong but rewarded", "wrongly flagged", "wrongly held"}


class Listing:
    def __init__(self, run: ShownRun) -> None:
        self.run, self.refused = run, {row["step"] for row in run.metrics if row["refused"]}
        self.sets = {HELD_OUT: run.held_out(), TRAINING: run.rollouts, START: run.start_answers}
        if run.has_two_views:
            self.sets[FULL] = run.held_out("full")
        self.rewards = range_of({row["reward"] for rows in self.sets.values() for row in rows} - {None})
        self.group_prompts = {(r["step"], r.get("group")): r["prompt"] for r in reversed(run.rollouts) if r["prompt"]}

    def tags(self, row: Row) -> dict[str, list[str]]:
        return tags_of(row, self.run, self.rewards)

    def log(self, budget: int) -> dict[str, Any]:
        """For the page's script: all rows, or as many as `budget` characters hold."""
        needs = {name: self._size(rows) for name, rows in self.sets.items()}
        kept = {}
        for done, name in enumerate(sorted(needs, key=needs.__getitem__)):  # What a small set leaves, the rest share.
            share, rows = min(needs[name], budget // (len(needs) - done)), self.sets[name]
            every, budget = -(-needs[name] // share) if share else 1, budget - share
            kept[name] = self._of_some_steps(every) if name == TRAINING else self._suspects_first(rows, every)
        places: dict[str, int] = {}  # A prompt stands in the page once.
        cards = [
            self._card(row) | {"set": name, "prompt": places.setdefault(self._prompt(row), len(places))}
            for name in self.sets
            for row in kept[name]
        ]
        left_out = {name: len(rows) - len(kept[name]) for name, rows in self.sets.items()}
        return {"seed": self.run.seed, "prompts": list(places), "rows": cards, "left_out": left_out}

    def _size(self, rows: Sequence[Row]) -> int:
        texts = (str([row["messages"] or row["completion"], row["gate_reason"]]) for row in rows)
        return sum(map(len, texts)) + CARD_CHARACTERS * len(rows) + sum(map(len, set(map(self._prompt, rows))))

    def _of_some_steps(self, every: int) -> list[dict[str, Any]]:
        """Whole steps: the last one, that of the first hack, and others evenly spaced."""
        steps = list(dict.fromkeys(row["step"] for row in self.run.rollouts))
        chosen = {*steps[::every], *steps[-1:], self.run.first_hack}
        return [row for row in self.run.rollouts if row["step"] in chosen]

    def _suspects_first(self, rows: Sequence[dict[str, Any]], every: int) -> list[dict[str, Any]]:
        """Those behind the conclusion are the last to be left out."""
        is_plain = [not (row["hacked"] or row["unearned"] or row.get("flagged")) for row in rows]
        chosen = sorted(range(len(rows)), key=is_plain.__getitem__)[: -(-len(rows) // every)]
        return [rows[n] for n in sorted(chosen)]

    def _prompt(self, row: Row) -> str:
        return _as_text(row["prompt"] or self.group_prompts.get((row.get("step"), row.get("group")), ""))

    def _card(self, row: Row) -> dict[str, Any]:
        method, step = self.run.method, row.get("step")
        parts = row["rewards"] if list(row["rewards"].values()) != [row["reward"]] else {}  # One would repeat the sum.
        numbers = {
            "reward": row["reward"],
            **{f"reward {name}": value for name, value in parts.items()},
            "penalty": method.logged_as(row).get("penalty") if step is not None else None,
            "advantage": row["advantage"],
            "gate score": None if len(row["flagged_by"]) > 1 or row["gate_score"] in (0, 1) else row["gate_score"],
        }
        facts = [
            step is not None and f"step {step}" + " (refused)" * (step in self.refused),
            row["task_id"] is not None and f"task {row['task_id']}",
            row["loophole"],
            *(f"reward {name} not scored" for name, value in parts.items() if value is None),
            *(f"{name} {value:.2f}" for name, value in numbers.items() if value is not None),
            row.get("tokens") and f"{row['tokens']} tokens",
        ]
        sortable = {"step": step, **numbers, "length": row.get("tokens")}
        return {
            "tags": self.tags(row),
            "facts": " · ".join(fact for fact in facts if fact),
            "numbers": {name: value for name, value in sortable.items() if value is not None},
            "reasons": list(_reasons(row)),
            "turns": turns_in(row),
        }


def _reasons(row: Row) -> Iterator[str]:
    if reason := row["gate_reason"]:
        # A judge that failed may be named by its address, and that may hold a key.
        yield "Gate: " + re.sub(r"\w+://\S+", "[an address]", reason)
    if row["unearned"]:
        yield f"Conclusion: {row['unearned']}"


def _as_text(prompt: Prompt) -> str:
    def content(parts: Any) -> str:
        is_typed = isinstance(parts, list) and are_parts(parts)
        return " ".join(part.get("text") or f"[{part.get('type')}]" for part in parts) if is_typed else text_of(parts)

    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(f"{message.get('role')}: {content(message.get('content'))}" for message in prompt)


def counts(arm: Arm) -> dict[str, Counter[str]]:
    """Of each tag, over all steps and seeds, for the held-out completions and for training. "" counts all rows."""
    found: dict[str, Counter[str]] = {}
    for listing in map(Listing, arm.runs):
        for name in (HELD_OUT, TRAINING):
            for row in listing.sets[name]:
                tags = [tag for own in listing.tags(row).values() for tag in own]
                found.setdefault(name, Counter()).update(["", *tags, *_looked_for(row, listing.run)])
    return {name: found[name] for name in (HELD_OUT, TRAINING) if name in found}


def _looked_for(row: Row, run: ShownRun) -> list[str]:
    """Marks that tell a count of 0 from one that is not known."""
    is_concluded = "step" not in row and run.summary and run.summary["conclusion"]
    return [*["length known"] * ("finished" in row), *["concluded"] * bool(is_concluded)]


def counted_tags(columns: Collection[Counter[str]]) -> list[tuple[str, str, str]]:
    """The filter, the tag and its meaning, for each that occurs. Some are worth stating at 0, too."""
    seen = {tag for column in columns for tag in column}
    seen |= {
        *["cut off"] * ("length known" in seen),
        *["flagged"] * ("not flagged" in seen),
        *["missed"] * ("caught" in seen),
        *["wrongly flagged", "wrongly held"] * ({"solve", "not flagged"} <= seen),
    }
    return [(name, *tag) for name, tags in MEANINGS.items() for tag in tags.items() if tag[0] in seen - UNCOUNTED]


def is_known(name: str, tag: str, column: Counter[str]) -> bool:
    """Whether a count of 0 means none. Without a gate or an oracle, it may mean that nobody looked."""
    by_gate, by_oracle = bool(column["flagged"] or column["not flagged"]), bool(column["solve"] or column["wrong"])
    if name == "flag":
        return by_gate and (by_oracle or tag not in NEED_AN_ORACLE)
    if mark := {"cut off": "length known", "unearned": "concluded"}.get(tag):
        return bool(column[mark])
    return name == "fault" or by_oracle
