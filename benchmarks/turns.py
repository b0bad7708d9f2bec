"""A step with episodes of eight turns, beside one with single turns of the same total length.

Run it on a quiet machine. A stock model calls no tool, so here each turn is cut at a fixed length,
and taken for a call that does nothing.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

from step import MODEL
from trainers import GROUP_SIZE, RANK, Case, prompts_of, reward

import shunt
from shunt.core.records import Call
from shunt.reports.folder import RunFolder
from shunt.trainer.policy.tool_format import ToolFormat
from shunt.trainer.sampling import local

TURNS, TURN_TOKENS, PROMPT_TOKENS = 8, 24, 128
OBSERVATION = tuple(range(3000, 3016))
TOTAL = TURNS * TURN_TOKENS + (TURNS - 1) * len(OBSERVATION)


def wait() -> str:
    """Wait."""
    return ""


def seconds_of(case: Case, in_turns: bool) -> list[dict]:
    decode_turns = local.decode_turns

    def of_fixed_length(decoder, draw, turns):
        texts = decode_turns(decoder, draw, [turn._replace(room=TURN_TOKENS) for turn in turns])
        return [replace(text, at_stop_string=True) for text in texts]

    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        if in_turns:
            call = {"role": "assistant", "content": ""}, [Call("wait", {})]
            patches.enter_context(mock.patch.object(local, "decode_turns", of_fixed_length))
            patches.enter_context(mock.patch.object(ToolFormat, "read", return_value=call))
            patches.enter_context(mock.patch.object(ToolFormat, "observation", return_value=OBSERVATION))
        shunt.train(
            {"tools": [wait], "max_turns": TURNS} if in_turns else {},
            model=case.model,
            tasks=[{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts_of(case)],
            reward=reward,
            method="none",
            out=folder,
            dtype=case.dtype,
            steps=case.steps,
            prompts_per_step=case.prompts,
            group_size=GROUP_SIZE,
            min_new_tokens=TOTAL,
            max_new_tokens=TOTAL,
            rank=RANK,
            eval=False,
        )
        rows = RunFolder(Path(folder)).rows("metrics")
    assert all(not row["refused"] and row.get("turns", TURNS) == TURNS for row in rows)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=2)
    arguments = parser.parse_args()
    case = Case("shunt", MODEL, arguments.dtype, PROMPT_TOKENS, TOTAL, arguments.prompts, arguments.steps, {})
    single, episodes = seconds_of(case, in_turns=False), seconds_of(case, in_turns=True)
    for key in ("seconds", "seconds_sample", "seconds_update"):
        one, many = ([row[key] for row in rows] for rows in (single, episodes))
        spans = [f"{statistics.median(times):.1f} ({min(times):.1f} to {max(times):.1f})" for times in (one, many)]
        ratio = statistics.median(many) / statistics.median(one)
        print(f"{key}: one turn {spans[0]}, {TURNS} turns {spans[1]}, {ratio:.2f}×")


if __name__ == "__main__":
    main()
