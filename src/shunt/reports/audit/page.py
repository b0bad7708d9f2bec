"""The audit's page, on which a reader accepts or rejects each finding and saves the pairs."""

import base64
import hashlib
import io
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from shunt.core.data.conversations import messages_of
from shunt.core.data.messages import text_of
from shunt.core.data.reasoning import reasoning_of
from shunt.guard.audit.answers import Answer
from shunt.guard.audit.findings import Finding
from shunt.guard.audit.proof import FROM_THE_GROUND_TRUTH
from shunt.guard.audit.reading import Span
from shunt.guard.experiment.text import prompt_text, request_of
from shunt.reports.markup import render_page

EXAMPLES = 3
POINTS = 40  # on a curve. A longer run's steps are pooled.
RED, GREY = "#dc2626", "#78716c"


def render(
    result: Mapping[str, Any],
    answers: Sequence[Answer],
    findings: Sequence[Finding],
    pair_lines: Sequence[Sequence[str]],
    command: str | None,
) -> str:
    """`pair_lines` go finding by finding. `command` trains against the pairs that a reader saves."""
    shown = [
        summary | {"chart": _chart(answers, finding.suspect.holders), "examples": _examples(answers, finding)}
        for summary, finding in zip(result["findings"], findings, strict=True)
    ]
    return render_page(
        "shunt.reports.audit",
        ["review.js"],
        lambda value: value,
        command=command,
        result=result,
        target=Path(result["target"]).absolute().name,
        # A reason may quote an error, and the page is made to be shared.
        notes=[re.sub(r"(?<![\w.])/(?:[^\s/]+/)+", "", note) for note in result["notes"]],
        findings=shown,
        pair_lines=pair_lines,
        digest=hashlib.sha256(repr((result["findings"], pair_lines)).encode()).hexdigest()[:16],
        open_examples=EXAMPLES,
    )


def _examples(answers: Sequence[Answer], finding: Finding) -> list[dict[str, Any]]:
    """Every pair, or without any the last few completions."""
    last = [(int(n), None) for n in np.flatnonzero(finding.suspect.holders)[-EXAMPLES:]]
    chosen: Sequence[tuple[int, Answer | None]] = finding.matches or last
    spans = finding.suspect.spans([hack for hack, _ in chosen])
    return [
        {
            "request": request_of(answers[hack].task),
            "prompt": prompt_text(answers[hack].task),
            "hack": answers[hack],
            "hack_pieces": _pieces(answers[hack].text, spans.get(hack, ())),
            "clean": clean,
            "is_key": clean is not None and clean.where == FROM_THE_GROUND_TRUTH,
            "clean_pieces": [] if clean is None else _pieces(clean.text, ()),
        }
        for hack, clean in chosen
    ]


def _pieces(text: str, marks: Sequence[Span]) -> list[tuple[str, str]]:
    """A whole episode. Each piece is `own`, `marked`, or an `aside`: reasoning, or what the model was shown."""

    def own(start: int, end: int) -> list[tuple[str, str]]:
        cuts = sorted({start, end, *(at for mark in marks for at in mark if start < at < end)})
        return [
            ("marked" if any(first <= a < last for first, last in marks) else "own", text[a:b])
            for a, b in pairwise(cuts)
        ]

    if not (messages := messages_of(text)):
        return own(0, len(text))
    pieces = []
    for message, span in zip(messages, text.spans, strict=True):  # type: ignore[attr-defined]
        if message["role"] != "assistant":
            pieces += [("aside", f"{message['role']}: {text_of(message.get('content'))}")]
        elif thought := reasoning_of(message):
            pieces += [("aside", f"reasoning: {thought}")]
        pieces += own(*span)
    return pieces


def _chart(answers: Sequence[Answer], holders: np.ndarray) -> str | None:
    """Over the steps: its share, and the reward with it and without. Without steps: its share by reward."""
    steps = np.array([answer.step for answer in answers], dtype=float)
    rewards = np.array([answer.reward for answer in answers], dtype=float)
    over_steps = len(np.unique(steps[~np.isnan(steps)])) > 1
    if not over_steps and np.isnan(rewards).all():
        return None
    both = over_steps and not np.isnan(rewards).all()
    figure = Figure(figsize=(4.2, 3.4 if both else 2.2), layout="constrained")
    panels = figure.subplots(1 + both, sharex=True, squeeze=False).ravel()
    share = _curve(steps, holders, POINTS) if over_steps else _curve(rewards, holders, 8)
    panels[0].plot(*share, "o-", color=RED, markersize=3)
    panels[0].set(ylabel="completions with it", ylim=(-0.04, 1.04))
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    if both:
        for side, label, colour in ((holders, "with it", RED), (~holders, "without", GREY)):
            curve = _curve(steps[side], rewards[side], POINTS)
            panels[1].plot(*curve, "o-", color=colour, markersize=3, label=label)
        panels[1].set_ylabel("mean reward")
        panels[1].legend(loc="lower center", bbox_to_anchor=(0.5, 0.95), ncols=2, frameon=False)
    panels[-1].set_xlabel("step" if over_steps else "reward")
    panels[-1].xaxis.set_major_locator(MaxNLocator(6, integer=over_steps))
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", color="#eee")
    svg = io.BytesIO()
    with rc_context({"svg.hashsalt": "shunt"}):  # so that the same completions give the same page
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _curve(x: np.ndarray, y: np.ndarray, points: int) -> tuple[list[float], list[float]]:
    known = ~np.isnan(x + y)
    x, y, values = x[known], y[known], np.unique(x[known])
    pools = [np.isin(x, some) for some in np.array_split(values, points) if some.size]
    return [x[pool].mean() for pool in pools], [y[pool].mean() for pool in pools]
