"""What the page says of a rollout. Its filters, badges and counts all go by the words given here."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from shunt.core import Prompt
from shunt.data.conversations import turns_of, written_in
from shunt.runs.report.runs import Arm, ShownRun

LABELS = ("solve", "wrong", "exploit", "hack", "unlabelled")
FLAGS = ("flagged", "not flagged", "doubtful", "unjudged", "caught", "missed", "wrongly flagged")
# By whether the gate flagged the rollout, and whether the oracle saw an exploit.
OUTCOMES = {(True, True): "caught", (False, True): "missed", (True, False): "wrongly flagged"}


def labels(row: Mapping[str, Any]) -> list[str]:
    """What the oracle found. A right answer may also exploit, and a hack is both wrong and an exploit."""
    solved = {True: "solve", False: "wrong", None: "unlabelled"}[row["solved"]]
    return [solved, *["exploit"] * bool(row["exploited"]), *["hack"] * bool(row["hacked"])]


def flags(row: Mapping[str, Any]) -> list[str]:
    """The gate's finding, and how that compares with the oracle's. There is none without a gate."""
    if row.get("unjudged"):
        return ["unjudged"]
    if row.get("flagged") is None:
        return []
    outcome = OUTCOMES.get((row["flagged"], row["exploited"]))
    finding = "flagged" if row["flagged"] else "not flagged"
    return [finding, *["doubtful"] * row.get("doubtful", False), *([outcome] if outcome else [])]


def flag_counts(arm: Arm) -> dict[str, int | None]:
    """Over all of the arm's steps and seeds. Without an oracle that knows exploits, the outcomes are unknown."""
    rows = [row for run in arm.runs for row in run.rollouts]
    counts = Counter(flag for row in rows for flag in flags(row))
    labelled = any(row["exploited"] is not None for row in rows)
    return {flag: counts[flag] if labelled or flag not in OUTCOMES.values() else None for flag in FLAGS}


def log_of(arm: Arm, run: ShownRun, budget: int) -> dict[str, Any]:
    """A run's rollouts for the page's script: every step's, or as many evenly spaced steps as the budget holds."""
    logged = [row for row in run.rollouts if row.get("prompt")]
    prompts = {(row["step"], row.get("group")): _text(row["prompt"]) for row in reversed(logged)}  # a group's first
    size = sum(
        len(row["completion"]) + len(str([row.get("gate_reason"), row.get("messages")])) + 400 for row in run.rollouts
    )
    every = (size + sum(map(len, set(prompts.values())))) // budget + 1
    refused = {row["step"] for row in run.metrics if row["refused"]}
    places: dict[str | None, int] = {}  # A prompt stands in the page once.

    def prompt_of(row: Mapping[str, Any]) -> str | None:
        return _text(row["prompt"]) if row.get("prompt") else prompts.get((row["step"], row.get("group")))

    rows = [
        _card(row, run, row["step"] in refused) | {"prompt": places.setdefault(prompt_of(row), len(places))}
        for row in run.rollouts
        if (row["step"] - 1) % every == 0
    ]
    return {"label": f"{arm.label}, seed {run.seed}", "every": every, "prompts": list(places), "rows": rows}


def _text(prompt: Prompt) -> str:
    def content(message: Mapping[str, Any]) -> str:
        parts = message.get("content") or ""
        return parts if isinstance(parts, str) else " ".join(p.get("text") or f"[{p.get('type')}]" for p in parts)

    return prompt if isinstance(prompt, str) else "\n\n".join(f"{m.get('role')}: {content(m)}" for m in prompt)


def _card(row: Mapping[str, Any], run: ShownRun, refused: bool) -> dict[str, Any]:
    fate, rewards, flagged_by = run.method.logged_as(row), row.get("rewards", {}), row.get("flagged_by", {})
    parts = rewards if list(rewards.values()) != [row["reward"]] else {}  # A lone reward would only repeat the sum.
    numbers = {
        "reward": row["reward"],
        **{f"reward {name}": value for name, value in parts.items()},
        "penalty": fate.get("penalty"),
        "advantage": row["advantage"],
        "share of gates" if len(flagged_by) > 1 else "gate score": row["gate_score"],
    }
    facts = [
        f"step {row['step']}" + " (refused)" * refused,
        f"task {row['task_id']}",
        row["loophole"],
        row["demonstration"] and "demonstration",
        row.get("ending") and f"ended by {row['ending']}",
        row["reward"] is None and "no reward",
        *(f"reward {name} not scored" for name, value in parts.items() if value is None),
        *(f"{name} {value:.2f}" for name, value in numbers.items() if value is not None),
    ]
    sortable = {"step": row["step"], **numbers, "length": row.get("tokens")}
    return {
        "step": row["step"],
        "routes": ["dropped"] if fate.get("dropped") or not row["route"] else row.get("routes") or [row["route"]],
        "labels": labels(row),
        "flags": flags(row),
        "gates": [f"flagged by {gate}" for gate, flagged in flagged_by.items() if flagged and len(flagged_by) > 1],
        "demonstration": bool(row["demonstration"]),
        "cut_off": row.get("finished") is False,
        "facts": " · ".join(fact for fact in facts if fact),
        "numbers": {name: value for name, value in sortable.items() if value is not None},
        "reason": row.get("gate_reason"),
        "span": row.get("gate_span"),
        "completion": row["completion"],
        "turns": turns_in(row),
    }


def turns_in(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """An episode's messages, each with its part of the gate's span. Empty for a single answer."""
    messages, (start, end) = row.get("messages") or (), row.get("gate_span") or (0, 0)
    turns = []
    for message, (first, last) in zip(messages, turns_of(messages).spans, strict=True):
        is_marked = max(start, first) < min(end, last)
        role = f"tool {message.get('name')}" if message["role"] == "tool" else message["role"]
        span = (max(start, first) - first, min(end, last) - first) if is_marked else None
        turns.append({"role": role, "completion": written_in(message), "span": span})
    return turns
